"""Imports run one way: a module imports only earlier layers, and its own without cycles."""

import ast
from graphlib import CycleError, TopologicalSorter

import pytest

from tests.scripts import ROOT

PACKAGE = "pymc_geodesic"
# A layer is a package or a single module. A module belongs to the longest name that matches.
LAYERS = [
    "common",
    "linalg",
    "presolve",
    "jit",
    "metrics",
    "geometry",
    "integrators",
    "initialization",
    "optimization",
    "kernels",
    "adaptation",
    "sampling",
    "gaussian",
    "transforms",
    "bridge_sampling",
    "polytope",
    "reference",
    "compat",
    "model.graph",
    "model.distributions",
    "model.constraints",
    "model.density",
    "model.libraries",
    "model",
    "diagnostics",
    "evidence",
]


def read_imports(root):
    """Map each module of the package in `root` to the modules that it imports, in functions too."""
    paths = {
        ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__"): path
        for path in (root / PACKAGE).rglob("*.py")
    }
    imports = {module: set() for module in paths}
    for module, path in paths.items():
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                imports[module] |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{module} has a relative import"
                names = (f"{node.module}.{alias.name}" for alias in node.names)
                imports[module] |= {name if name in paths else node.module for name in names}
    return imports


def find_layer(module, layers):
    """Return the element of `layers` that contains `module`, or None."""
    matches = [layer for layer in layers if f"{module}.".startswith(f"{PACKAGE}.{layer}.")]
    return max(matches, key=len, default=None)


def find_upward_imports(imports, layers):
    """List the pairs of a module and a module of a later layer that it imports.

    The top-level package exports every layer, so it counts as the last one.
    """

    def get_rank(module):
        return [*layers, None].index(find_layer(module, layers))

    return sorted(
        (module, imported)
        for module in imports
        for imported in imports[module] & imports.keys()
        if get_rank(imported) > get_rank(module)
    )


def find_cycle(imports):
    """Return the modules of one import cycle, each importing the next, or None."""
    try:
        TopologicalSorter(imports).prepare()
    except CycleError as error:
        return error.args[1][::-1]
    return None


@pytest.fixture(scope="module")
def imports():
    return read_imports(ROOT)


def test_layers_cover_modules(imports):
    assert [module for module in imports if find_layer(module, LAYERS) is None] == [PACKAGE]
    assert [layer for layer in LAYERS if f"{PACKAGE}.{layer}" not in imports] == []


def test_modules_import_only_earlier_layers(imports):
    assert sum(len(imported & imports.keys()) for imported in imports.values()) > 100
    assert find_upward_imports(imports, LAYERS) == []


def test_imports_are_acyclic(imports):
    assert find_cycle(imports) is None


@pytest.mark.parametrize(
    ("libraries", "first_layer"), [({"numba"}, "jit"), ({"pymc", "pytensor"}, "compat")]
)
def test_first_layer_to_import_library(imports, libraries, first_layer):
    layers = {
        find_layer(module, LAYERS)
        for module, imported in imports.items()
        if libraries & {name.partition(".")[0] for name in imported}
    }
    assert min(layers, key=LAYERS.index) == first_layer


def read_example_imports(root, sources):
    """Write a package with the given source for each path to `root`, and return its imports."""
    for name, source in ({"__init__.py": "", "model/__init__.py": ""} | sources).items():
        path = root / PACKAGE / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(source)
    return read_imports(root)


@pytest.mark.parametrize(
    ("statement", "imported"),
    [
        ("import pymc_geodesic.model.step", "pymc_geodesic.model.step"),
        ("from pymc_geodesic.model import step", "pymc_geodesic.model.step"),
        ("def load(): from pymc_geodesic.model.step import Step", "pymc_geodesic.model.step"),
        ("from pymc_geodesic import Step", "pymc_geodesic"),
    ],
)
def test_upward_import_from_single_module_layer_is_detected(tmp_path, statement, imported):
    imports = read_example_imports(tmp_path, {"model/base.py": statement, "model/step.py": ""})
    violations = find_upward_imports(imports, ["model.base", "model"])
    assert violations == [("pymc_geodesic.model.base", imported)]


def test_cycle_within_layer_is_detected(tmp_path):
    sources = {
        "model/first.py": "from pymc_geodesic.model.second import value",
        "model/second.py": "def load(): from pymc_geodesic.model import first",
    }
    imports = read_example_imports(tmp_path, sources)
    assert find_upward_imports(imports, ["model"]) == []
    assert set(find_cycle(imports)) == {"pymc_geodesic.model.first", "pymc_geodesic.model.second"}
