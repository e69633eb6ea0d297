"""Convert a script of examples/ to a Jupyter notebook."""

import ast
import textwrap


def build_notebook(source, image_name):
    """Return a notebook with the script's docstring, its definitions, and the body of `main`."""
    module, lines = ast.parse(source), source.splitlines()
    (main,) = (node for node in module.body if getattr(node, "name", None) == "main")

    # A cell ends at two blank lines, which the formatter puts around each top-level definition.
    definitions = "\n".join(lines[module.body[0].end_lineno : main.lineno - 1]).split("\n\n\n")

    # A notebook has no command line, so constants replace the statements that parse it.
    parsing = next(node for node in main.body if "parse_args" in ast.unparse(node))
    options = f'args = argparse.Namespace(quick=False, output="{image_name}")'
    body = textwrap.dedent("\n".join(lines[parsing.end_lineno : main.end_lineno]))

    cells = [{"cell_type": "markdown", "source": ast.get_docstring(module)}] + [
        {"cell_type": "code", "source": code.strip(), "execution_count": None, "outputs": []}
        for code in [*definitions, options, body]
    ]
    return {
        "nbformat": 4,
        "nbformat_minor": 5,
        "metadata": {
            "kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"}
        },
        "cells": [cell | {"id": str(index), "metadata": {}} for index, cell in enumerate(cells)],
    }
