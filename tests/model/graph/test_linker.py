"""The single-pass linker gives PyTensor's results, from fresh, cached and corrupt code."""

import gc

import numba
import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.compile.mode import get_mode

from pymc_geodesic.model.graph import linker
from pymc_geodesic.model.graph.linker import select_mode


def _compile(build):
    x = pt.dvector()
    return pytensor.function([x], build(x), mode=select_mode("NUMBA"))


def test_cache_is_reused_and_repaired(tmp_path, monkeypatch):
    monkeypatch.setattr(linker, "_get_cache_directory", lambda: tmp_path)
    x, hit_counts = np.arange(3.0), []
    for is_corrupt in (False, False, True, False):
        for path in tmp_path.iterdir() if is_corrupt else ():
            path.write_bytes(path.read_bytes()[:100])
        # The two products have one key in PyTensor, and differ in their argument count.
        function = _compile(lambda x: x[0] * x[1] + x[1] * x[2] * pt.exp(x).sum())
        np.testing.assert_allclose(function(x), 2 * np.exp(x).sum())
        hit_counts.append(function.vm.jit_fn.stats.cache_hits.total())
    assert hit_counts == [0, 1, 0, 1]


def test_numba_is_unaffected_after_failed_compilation():
    function = _compile(lambda x: x.cumsum()).vm.jit_fn
    with pytest.raises(numba.TypingError):
        function("not an array")
    assert gc.isenabled()
    np.testing.assert_array_equal(function(np.ones(3))[0], [1, 2, 3])
    # This links the deferred libraries of NumPy's functions into an ordinary one.
    np.testing.assert_array_equal(numba.njit(lambda x: np.cumsum(x))(np.ones(3)), [1, 2, 3])


def test_other_back_ends_are_kept():
    assert select_mode("FAST_COMPILE") is get_mode("FAST_COMPILE")
