"""Every example runs in its reduced form and saves an image, and converts to a notebook."""

import ast
import symtable

import matplotlib.pyplot as plt
import pytest

from docs.extensions.notebooks import build_notebook
from tests.scripts import ROOT, choose_markers, run_python

EXAMPLES = sorted((ROOT / "examples").glob("*.py"))


@pytest.mark.parametrize(
    "script",
    [
        pytest.param(
            path,
            id=path.stem,
            marks=() if path.stem == "quickstart" else choose_markers(path.read_text("utf-8")),
        )
        for path in EXAMPLES
    ],
)
def test_example_saves_image(script, tmp_path):
    image_path = tmp_path / "picture.png"
    result = run_python(script, "--quick", "--output", image_path, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert plt.imread(image_path).std() > 0.05, "the picture is blank"
    if script.stem == "quickstart":
        assert "r_hat" in result.stdout and "Divergences: 0" in result.stdout
    if script.stem == "before_after":
        assert "NUTS: 100% divergent" in result.stdout
        assert "GeodesicWalk: 0% divergent" in result.stdout


def list_code_cells(script):
    cells = build_notebook(script.read_text("utf-8"), "picture.png")["cells"]
    return [cell["source"] for cell in cells if cell["cell_type"] == "code"]


def list_bound_names(code):
    symbols = symtable.symtable(code, "cell", "exec").get_symbols()
    return {symbol.get_name() for symbol in symbols if symbol.is_local()}


@pytest.mark.parametrize("script", EXAMPLES, ids=lambda path: path.stem)
def test_notebook_has_every_definition_and_rebinds_none(script):
    *definitions, options, body = list_code_cells(script)
    statements = [node for cell in definitions for node in ast.parse(cell).body]
    # The script also has its docstring, `main`, and the call of `main`.
    assert len(statements) == len(ast.parse(script.read_text("utf-8")).body) - 3
    # The local variables of `main` are global in the notebook.
    assert not list_bound_names("\n".join(definitions)) & list_bound_names(f"{options}\n{body}")


def test_notebook_saves_image(tmp_path):
    code = "\n".join(list_code_cells(ROOT / "examples" / "geodesics.py"))
    result = run_python("-c", code, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert plt.imread(tmp_path / "picture.png").std() > 0.05, "the picture is blank"
