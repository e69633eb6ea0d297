import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.tensor.blockwise import Blockwise

from pymc_geodesic.model.graph.traversal import rebuild_graph, sort_nodes
from pymc_geodesic.model.graph.vector_ops import TriangularVectorSolve, rewrite_vector_operations


@pytest.mark.parametrize("mode", ["NUMBA", "FAST_COMPILE"])
def test_triangular_solves_read_one_triangle_in_any_layout(mode):
    matrix, vector = pt.tensor(shape=(8, 8)), pt.tensor(shape=(4,))
    solutions = [
        pt.linalg.solve_triangular(view, right, lower=lower, b_ndim=right.ndim)
        for view in (matrix[:4, :4].copy(), matrix[:4, :4].copy().T, matrix[::2, ::2])
        for right, lower in ((vector, True), (vector[:, None], False))
    ]
    solutions.append(pt.linalg.solve_triangular(matrix[None, :4, :4], vector[None], b_ndim=1))
    rewritten = rebuild_graph(solutions, rewrite_vector_operations)
    assert sum(isinstance(node.op, TriangularVectorSolve) for node in sort_nodes(rewritten)) == 7
    rng = np.random.default_rng(0)
    values = rng.normal(size=(8, 8)), rng.normal(size=4)
    expected = pytensor.function([matrix, vector], solutions, mode="FAST_COMPILE")(*values)
    actual = pytensor.function([matrix, vector], rewritten, mode=mode)(*values)
    for result, solution in zip(actual, expected, strict=True):
        np.testing.assert_allclose(result, solution, rtol=1e-10, strict=True)


@pytest.mark.parametrize(
    ("left_shape", "right_shape", "is_fused"),
    [
        ((6, 5, 3), (6, 3, 1), True),
        ((2, 1, 2, 3), (1, 4, 3, 2), True),
        ((6, 5, 3), (1, 3, 1), False),
        ((2, 20, 20), (2, 20, 1), False),
    ],
)
def test_small_batched_products_are_fused(left_shape, right_shape, is_fused):
    left, right = pt.tensor(shape=left_shape), pt.tensor(shape=right_shape)
    (product,) = rebuild_graph([left @ right], rewrite_vector_operations)
    assert any(isinstance(node.op, Blockwise) for node in sort_nodes([product])) != is_fused
    values = list(map(np.random.default_rng(0).standard_normal, (left_shape, right_shape)))
    actual = pytensor.function([left, right], product, mode="FAST_COMPILE")(*values)
    np.testing.assert_allclose(actual, np.matmul(*values), rtol=1e-10, strict=True)
