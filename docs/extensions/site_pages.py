"""A Sphinx extension that makes pages from the README, the changelog and examples/.

The Markdown files link to each other by their paths in the repository, so that they can be read
without the site. This extension redirects those links to the pages. It runs no example.
"""

import ast
import json
import os
import re
from pathlib import Path

from notebooks import build_notebook

ROOT = Path(__file__).resolve().parents[2]
DOCS = ROOT / "docs"
GENERATED = DOCS / "generated"
SCRIPTS = sorted((ROOT / "examples").glob("*.py"))
PAGE_BY_SOURCE = {
    ROOT / "README.md": DOCS / "index.md",
    ROOT / "CHANGELOG.md": GENERATED / "changelog.md",
    ROOT / "CONTRIBUTING.md": GENERATED / "contributing.md",
} | {script: GENERATED / "examples" / f"{script.stem}.md" for script in SCRIPTS}
NAVIGATION_BAR = [
    "tutorial",
    "generated/guide",
    "recipes",
    "generated/gallery",
    "api",
    "generated/changelog",
]
LINK_PATH = re.compile(r"(?<=\]\()(?!https?:)[\w./-]+(?=[#)])")


def redirect_links(text, source, page):
    """Rewrite the relative links in `text`, from the file `source`, for its copy in `page`."""

    def redirect(match):
        target = (source.parent / match[0]).resolve()
        return Path(os.path.relpath(PAGE_BY_SOURCE.get(target, target), page.parent)).as_posix()

    return LINK_PATH.sub(redirect, text)


def format_toctree(entries):
    return "\n".join(["", "```{toctree}", ":hidden:", "", *entries, "```", ""])


def format_guide(readme):
    """Format the README's table of pages, and make it the parent of those pages."""
    table = re.search(r"^## Manual\n(.*?)(?=^## |\Z)", readme, re.MULTILINE | re.DOTALL)[1]
    names = LINK_PATH.findall(redirect_links(table, ROOT / "README.md", DOCS / "index.md"))
    children = [
        f"/{name}"
        for name in dict.fromkeys(name.removesuffix(".md") for name in names)
        if name not in [*NAVIGATION_BAR, "examples"]
    ]
    body = redirect_links(table, ROOT / "README.md", GENERATED / "guide.md")
    return f"# User guide\n{body}{format_toctree(children)}"


def read_docstring(script):
    return ast.get_docstring(ast.parse(script.read_text("utf-8")))


def find_image(script):
    """Return the site's path of the committed picture of `script`, or None if it has none."""
    path = f"images/{script.stem}.png"
    return f"/{path}" if (DOCS / path).exists() else None


def format_example(script):
    image = find_image(script)
    parts = [
        f"# {script.name}",
        read_docstring(script),
        image and f"![The picture that {script.name} saves]({image})",
        f"Download the {{download}}`notebook <{script.stem}.ipynb>` or the "
        f"{{download}}`script </../examples/{script.name}>`.",
        f"```{{literalinclude}} /../examples/{script.name}\n:start-at: import argparse\n```\n",
    ]
    return "\n\n".join(filter(None, parts))


def format_card(script):
    image = find_image(script)
    parts = [
        f"```{{grid-item-card}} {script.name}",
        f":link: examples/{script.stem}\n:link-type: doc",
        image and f":img-top: {image}",
        f"\n{read_docstring(script).splitlines()[0]}\n```",
    ]
    return "\n".join(filter(None, parts))


def format_gallery():
    scripts = sorted(
        SCRIPTS, key=lambda script: (script.stem != "quickstart", not find_image(script))
    )
    cards = "\n".join(map(format_card, scripts))
    return (
        "# Gallery\n\nEach example has its code, and a notebook to download. "
        "[Examples](../examples.md) says how to run them, and what they find.\n\n"
        f"````{{grid}} 1 2 2 3\n:gutter: 3\n\n{cards}\n````\n"
        + format_toctree(["/examples", *(f"examples/{script.stem}" for script in scripts)])
    )


def write_if_changed(path, text):
    """Write `text` to `path`, unless it is there already, since Sphinx rebuilds by time stamps."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if not path.exists() or path.read_text("utf-8") != text:
        path.write_text(text, "utf-8")


def write_pages(app, config):
    for source, page in PAGE_BY_SOURCE.items():
        text = source.read_text("utf-8")
        if source in SCRIPTS:
            notebook = build_notebook(text, f"{source.stem}.png")
            write_if_changed(page.with_suffix(".ipynb"), json.dumps(notebook, indent=1))
            write_if_changed(page, format_example(source))
        elif source.name == "README.md":
            write_if_changed(
                page, redirect_links(text, source, page) + format_toctree(NAVIGATION_BAR)
            )
            write_if_changed(GENERATED / "guide.md", format_guide(text))
        else:
            write_if_changed(page, redirect_links(text, source, page))
    write_if_changed(GENERATED / "gallery.md", format_gallery())


def redirect_page_links(app, name, contents):
    page = DOCS / f"{name}.md"
    if page.parent == DOCS:
        contents[0] = redirect_links(contents[0], page, page)


def setup(app):
    app.connect("config-inited", write_pages)
    app.connect("source-read", redirect_page_links)
    return {"parallel_read_safe": True}
