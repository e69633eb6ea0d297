"""The manual's code runs, its links resolve, and its API page matches the package."""

import re

import pytest

import pymc_geodesic
from pymc_geodesic import reference
from tests.scripts import ROOT, choose_markers, extract_code, run_python

README = ROOT / "README.md"
# The site's build writes index.md from the README.
PAGES = [README, *sorted(page for page in (ROOT / "docs").glob("*.md") if page.stem != "index")]


def read_page(page):
    return page.read_text(encoding="utf-8")


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", read_page(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(
    "code",
    [
        pytest.param(code, id=page.stem, marks=() if page == README else choose_markers(code))
        for page in PAGES
        # tests/test_recipes.py runs these two, and checks their results.
        if page.stem not in ("recipes", "tutorial")
        and (code := extract_code(read_page(page))).strip()
    ],
)
def test_page_code_runs(code, tmp_path):
    result = run_python("-c", code, cwd=tmp_path)
    assert result.returncode == 0, result.stderr


def test_links_resolve():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https?:)([\w./-]*)#?([\w-]*)\)", read_page(page)):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name} links to {path}"
            assert not anchor or anchor in list_anchors(target), f"{page.name} links to #{anchor}"


def test_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in read_page(README)] == []


def test_api_page_lists_every_export():
    names = re.findall(r"^   (\w+)$", read_page(ROOT / "docs" / "api.md"), re.MULTILINE)
    assert sorted(names) == sorted([*pymc_geodesic.__all__, *reference.__all__])
