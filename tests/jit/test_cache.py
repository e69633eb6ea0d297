"""Each test runs a copy of the package, whose source and cache it may modify."""

import shutil

import pytest

from tests.scripts import ROOT, run_python

# `solve_with_root` takes no record, and inlines `clear` in another file.
SOLVE_SCRIPT = """
import numpy as np
from pymc_geodesic.jit.blas import solve_with_root
solve_with_root(np.eye(1), vector := np.ones(1), np.zeros(1))
print(vector[0], sum(solve_with_root.stats.cache_hits.values()))
"""


@pytest.fixture
def solver_script(tmp_path, monkeypatch):
    """A callable that runs the script, which prints the solution and the cache hit count."""
    ignored = shutil.ignore_patterns("__pycache__")
    shutil.copytree(ROOT / "pymc_geodesic", tmp_path / "pymc_geodesic", ignore=ignored)
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "cache"))
    return lambda: run_python("-c", SOLVE_SCRIPT, cwd=tmp_path)


def test_callee_edit_invalidates_cache(solver_script, tmp_path):
    assert [solver_script().stdout.split() for _ in range(2)] == [["1.0", "0"], ["1.0", "1"]]
    file_count = len(list(tmp_path.rglob("*.nbc")))
    loops = tmp_path / "pymc_geodesic" / "jit" / "loops.py"
    loops.write_bytes(loops.read_bytes().replace(b"out[i] = 0.0", b"out[i] = 5.0"))
    assert solver_script().stdout.split() == ["6.0", "0"]
    assert len(list(tmp_path.rglob("*.nbc"))) == file_count


def test_digest_covers_only_imported_layers(solver_script, tmp_path):
    def compute_digest_after_edit(name):
        with (tmp_path / "pymc_geodesic" / name).open("a") as file:
            file.write("# edited\n")
        code = (
            "from pymc_geodesic.jit.cache import compute_source_digest;"
            "print(compute_source_digest('pymc_geodesic.kernels.trajectory'))"
        )
        return run_python("-c", code, cwd=tmp_path).stdout

    names = ["model/step.py", "diagnostics/plots.py", "common/arrays.py"]
    first, second, third = map(compute_digest_after_edit, names)
    assert first == second != third


def test_truncated_file_is_reported_and_replaced(solver_script, tmp_path):
    solver_script()
    for path in tmp_path.rglob("*.nbc"):
        path.write_bytes(path.read_bytes()[:100])
    result = solver_script()
    assert result.stdout.split() == ["1.0", "0"]
    assert f"delete the directory {tmp_path / 'cache'}" in result.stderr
    assert solver_script().stdout.split() == ["1.0", "1"]


def test_compiles_without_writable_directory(solver_script, tmp_path, monkeypatch):
    # A regular file at each directory's path blocks writes even by the superuser.
    for path in (tmp_path / "cache", tmp_path / "pymc_geodesic" / "jit" / "__pycache__"):
        path.touch()
    for variable in ("HOME", "XDG_CACHE_HOME"):
        monkeypatch.setenv(variable, str(tmp_path / "cache"))
    assert [solver_script().stdout.split() for _ in range(2)] == [["1.0", "0"]] * 2
