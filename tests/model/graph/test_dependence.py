"""A Jacobian's pattern contains all its nonzeros."""

import numpy as np
import pytensor.tensor as pt
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

from pymc_geodesic.linalg.colouring import colour_columns
from pymc_geodesic.model.graph.dependence import find_jacobian_pattern
from pymc_geodesic.model.graph.evaluation import evaluate_graph

DIFFERENCE_MATRIX = np.diff(np.eye(3), axis=0)
# Each expression, with the expected nonzero count of its pattern.
EXPRESSIONS = {
    "hierarchy": (lambda z, m: pt.diff(m + m[0] ** 2 * z), 8 * 2 + 4 * 5),
    "differences by a matrix": (lambda z, m: pt.exp(z) @ DIFFERENCE_MATRIX.T, 16),
    "signs that would cancel": (lambda z, m: pt.stack([m[0] ** 2, m[0] ** 3]) @ [1.0, -1.0], 1),
    "product of two": (lambda z, m: z @ m, 24),
    "repeated index": (lambda z, m: pt.zeros(2)[[0, 0, 1]].inc(m**2), 3),
    "softmax": (lambda z, m: pt.special.softmax(z, axis=1), 36),
    "maximum": (lambda z, m: z.max(axis=0) * m, 15),
    "cumulative product": (lambda z, m: pt.cumprod(m), 9),
    "cholesky": (lambda z, m: pt.linalg.cholesky(pt.eye(3) + pt.outer(m, m)) @ z[0], 18),
    "batched solve": (
        lambda z, m: pt.linalg.solve(np.eye(3) + 0.3 * np.ones((4, 3, 3)), z**2, b_ndim=1),
        36,
    ),
}


@pytest.mark.parametrize("name", EXPRESSIONS)
def test_pattern_contains_nonzero_finite_differences(name):
    build, nonzero_count = EXPRESSIONS[name]
    z, m = pt.tensor(shape=(4, 3), dtype="float64"), pt.tensor(shape=(3,), dtype="float64")
    output, x = build(z, m).ravel(), np.random.default_rng(0).normal(size=15)

    def evaluate_at(graph, x):
        return evaluate_graph([graph], {z: x[:12].reshape(4, 3), m: x[12:]})[0]

    expected = (
        np.transpose(
            [evaluate_at(output, x + h) - evaluate_at(output, x - h) for h in 1e-6 * np.eye(15)]
        )
        / 2e-6
    )
    pattern = find_jacobian_pattern(output, [z, m], [], {})
    assert not np.any(expected[pattern.toarray() == 0].round(7))
    assert pattern.nnz == nonzero_count


def test_conditioned_index_gives_dense_pattern():
    x, index = pt.tensor(shape=(3,), dtype="float64"), pt.tensor(shape=(2,), dtype="int64")
    assert find_jacobian_pattern(x[index] ** 2, [x], [index], {}).nnz == 6
    assert find_jacobian_pattern(
        x[index] ** 2, [x], [], {index: np.array([2, 0])}
    ).indices.tolist() == [2, 0]


@settings(derandomize=True, deadline=None)
@given(seed=st.integers(0, 10**6), density=st.floats(0, 0.6))
def test_colours_are_unique_within_rows(seed, density):
    pattern = sparse.csr_array(np.random.default_rng(seed).random((12, 9)) < density)
    colours = colour_columns(pattern)
    assert (pattern.astype(int) @ (colours[:, None] == np.arange(9)).astype(int)).max() <= 1
