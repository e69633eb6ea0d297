"""Elimination orders, against the fill of a dense Cholesky factor."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from scipy import sparse

from pymc_geodesic.linalg.ordering import order_by_minimum_degree, order_saddle_system
from tests.linalg.matrices import PROPERTY, RNGS, draw_matrix


def count_fill(graph, order):
    """Return the number of nonzeros that the Cholesky factor adds to the permuted ``graph``."""
    adjacency = (graph.toarray() != 0)[np.ix_(order, order)]
    matrix = np.diag(adjacency.sum(axis=1) + 1.0) - adjacency
    return np.count_nonzero(np.linalg.cholesky(matrix)) - np.count_nonzero(np.tril(matrix))


def build_tree(parents):
    """Return the graph in which node ``i + 1`` is adjacent to ``parents[i]``."""
    size = len(parents) + 1
    edges = sparse.coo_array((np.ones(size - 1), (np.arange(1, size), parents)), (size, size))
    return (edges + edges.T).tocsr()


@PROPERTY
@given(RNGS, st.integers(2, 40))
def test_tree_has_no_fill(rng, size):
    graph = build_tree(rng.integers(0, np.arange(1, size)))
    order = order_by_minimum_degree(graph)
    assert_array_equal(np.sort(order), np.arange(size))
    assert count_fill(graph, order) == 0


def test_grid_has_less_fill_than_banded_order():
    path = build_tree(np.arange(14))
    graph = sparse.kronsum(path, path, format="csr")
    banded_fill = count_fill(graph, np.arange(15**2))
    assert count_fill(graph, order_by_minimum_degree(graph)) < 0.6 * banded_fill


def test_dense_row_is_last():
    assert order_by_minimum_degree(build_tree(np.zeros(2000, int)))[-1] == 0


def test_memory_error_depends_on_fill(monkeypatch):
    for module in ("common.memory", "linalg.ordering"):
        monkeypatch.setattr(f"pymc_geodesic.{module}.get_memory_limit", lambda: 1e8)
    size = 15_000
    edges = sparse.random_array((size, size), density=10 / size, rng=0)
    with pytest.raises(MemoryError, match="couple too many variables"):
        order_by_minimum_degree((edges + edges.T).tocsr())
    assert len(order_by_minimum_degree(build_tree(np.arange(size - 1)))) == size


@PROPERTY
@given(RNGS, st.integers(1, 8), st.integers(1, 16))
def test_saddle_order_starts_with_short_inequalities(rng, m, n):
    dense, is_range = draw_matrix(rng, m, n, 0.7), rng.random(m) < 0.6
    order = order_saddle_system(sparse.csr_array(dense), is_range)
    assert_array_equal(np.sort(order), np.arange(n + m))
    expected = n + np.flatnonzero(is_range & (np.count_nonzero(dense, axis=1) <= 8))
    assert_array_equal(order[: len(expected)], expected)


def test_saddle_order_avoids_fill_from_shared_variable():
    dense = np.c_[np.ones(20), np.eye(20)]
    order = order_saddle_system(sparse.csr_array(dense), np.zeros(20, bool))
    graph = sparse.block_array([[None, sparse.csr_array(dense.T)], [sparse.csr_array(dense), None]])
    assert count_fill(graph, order) == 0
