"""`BatchedFunction`, against NumPy and SciPy."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from scipy import sparse, special

from pymc_geodesic.model.graph import batching
from pymc_geodesic.model.graph.batching import BatchedFunction

DRAWS = np.random.default_rng(0).normal(size=(7, 3))
MATRIX = np.arange(6.0).reshape(2, 3)


def assert_outputs(x, expected_by_output):
    function = BatchedFunction(pm.Model(), [x], list(expected_by_output), [DRAWS[0]])
    types = zip(function.shapes, function.dtypes, strict=True)
    targets = [np.empty((len(DRAWS), *shape), dtype) for shape, dtype in types]
    function.evaluate_into([DRAWS], targets)
    for actual, expected in zip(targets, expected_by_output.values(), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-12, strict=True)


@pytest.mark.parametrize("chunk_bytes", [1, 1000, 1e9])
def test_broadcastable_graphs_are_not_compiled(chunk_bytes, monkeypatch):
    monkeypatch.setattr(batching, "_CHUNK_BYTES", chunk_bytes)
    monkeypatch.setattr(pm, "compile", lambda *_, **__: pytest.fail("a function was compiled"))
    x = pt.vector()
    expected_by_output = {
        x: DRAWS,
        pytensor.shared(MATRIX) @ x: DRAWS @ MATRIX.T,
        # Without PyTensor's rewrites this overflows.
        pt.log(pt.exp(1000 * x).sum()): special.logsumexp(1000 * DRAWS, axis=1),
        x[np.array([2, 2, 0])].cumsum(): DRAWS[:, [2, 2, 0]].cumsum(axis=1),
        x[0].set(1): np.c_[np.ones(7), DRAWS[:, 1:]],
        x.argmax(): DRAWS.argmax(axis=1),
        x > 0: DRAWS > 0,
        pt.ones(2) * x.shape[0]: np.full((7, 2), 3.0),
    }
    assert_outputs(x, expected_by_output)


def test_other_graphs_run_in_compiled_loop():
    x = pt.vector()
    sums = pytensor.scan(lambda a, b: a + b, [x], [pt.zeros(())], return_updates=False)
    expected_by_output = {
        x: DRAWS,
        sums: DRAWS.cumsum(axis=1),
        pm.logp(pm.Exponential.dist(x[0]), 0.0): [
            np.log(rate) if rate > 0 else -np.inf for rate in DRAWS[:, 0]
        ],
        pt.ones(2): np.ones((7, 2)),
    }
    assert_outputs(x, expected_by_output)


@pytest.mark.slow
def test_sparse_product():
    import pytensor.sparse

    x = pt.vector()
    product = pytensor.sparse.structured_dot(sparse.csr_matrix(MATRIX), x[:, None])
    assert_outputs(x, {product[:, 0]: DRAWS @ MATRIX.T})
