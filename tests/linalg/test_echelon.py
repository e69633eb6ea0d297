"""Sparse elimination, against ranks and null spaces from the SVD."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.linalg import null_space
from scipy.sparse import csr_array

from pymc_geodesic.linalg.echelon import (
    find_null_vector,
    find_particular_solution,
    reduce_to_echelon,
)
from tests.linalg.matrices import PROPERTY, RNGS, draw_matrix


def reduce_system(dense, rhs, **options):
    return reduce_to_echelon(csr_array(dense), rhs, np.abs(rhs), **options)


def assert_solves_system(rng, dense, decades):
    """Check the rank and both solutions, after scaling the rows so that round-off occurs."""
    m, n = dense.shape
    rhs, row_units = dense @ rng.normal(size=n), 10 ** rng.uniform(-decades, decades, m)
    echelon = reduce_system(row_units[:, None] * dense, row_units * rhs)
    basis = null_space(dense, rcond=1e-11)
    assert len(echelon.pivots) == sum(map(bool, echelon.rows)) == n - basis.shape[1]

    vector = find_null_vector(echelon, n)
    assert_allclose(dense @ vector, 0, atol=1e-9)
    assert_array_equal(vector == 0, np.linalg.norm(basis, axis=1) < 1e-9)

    solution, magnitudes = find_particular_solution(echelon, n)
    assert_allclose(dense @ solution, rhs, atol=1e-9)
    assert not np.delete(solution, [column for _, column in echelon.pivots]).any()
    assert (np.abs(solution) <= 2**n * magnitudes).all()


@PROPERTY
@given(RNGS, st.integers(1, 9), st.integers(1, 9), st.integers(1, 9))
def test_sparse_elimination_matches_svd(rng, m, max_rank, n):
    assert_solves_system(rng, draw_matrix(rng, m, max_rank) @ draw_matrix(rng, max_rank, n), 12)


@pytest.mark.parametrize("rank", [12, 45])
def test_dense_elimination_matches_svd(rank):
    rng = np.random.default_rng(rank)
    assert_solves_system(rng, rng.normal(size=(50, rank)) @ rng.normal(size=(rank, 60)), 6)


def test_dependent_row_keeps_inconsistency_and_magnitude():
    echelon = reduce_system(np.array([[1.0, 2], [3, 6]]), np.array([100.0, 1]))
    assert (echelon.rows[1], echelon.rhs[1], echelon.magnitudes[1]) == ({}, -299, 300)


def test_solution_magnitude_records_cancellation():
    echelon = reduce_system(np.array([[0.0, 1], [2, 2]]), np.array([1e9, 2e9 + 2]))
    assert_allclose(find_particular_solution(echelon, 2), [[1, 1e9], [1e9 + 1, 1e9]], rtol=1e-15)


@pytest.mark.parametrize(("tolerance", "rank"), [(1e-12, 2), (1e-8, 1)])
def test_cancellation_tolerance_sets_rank(tolerance, rank):
    dense = np.array([[1, 1], [1, 1 + 1e-10]])
    assert len(reduce_system(dense, np.zeros(2), cancellation_tolerance=tolerance).pivots) == rank


@pytest.mark.parametrize(("m", "rank", "n"), [(6, 3, 8), (30, 15, 60)], ids=["sparse", "dense"])
def test_row_error_recovers_rank_of_float32_matrix(m, rank, n):
    rng = np.random.default_rng(0)
    dense = np.float32(rng.normal(size=(m, rank)) @ rng.normal(size=(rank, n))).astype(float)
    assert len(reduce_system(dense, np.zeros(m)).pivots) == m
    echelon = reduce_system(dense, np.zeros(m), row_error=1e-6)
    assert (len(echelon.pivots), len(echelon.remainders)) == (rank, m - rank)
    for index, remainder in echelon.remainders.items():
        assert 0 < max(map(abs, remainder.values())) <= echelon.get_tolerance(index) < 1e-3
