"""The sparse factor agrees with dense linear algebra, on simplicial columns and supernodes."""

import numpy as np
from hypothesis import example, given, settings
from hypothesis import strategies as st
from scipy import sparse

from pymc_geodesic.metrics.cholesky import compute_cholesky_log_det, solve_in_place
from pymc_geodesic.metrics.sparse import build_sparse_factor, factor_sparse
from pymc_geodesic.metrics.symbolic import plan_elimination


def build_grid_matrix(side, grid_count):
    """Return a row per node of disjoint square grids, and a column per node and per cell."""
    differences = sparse.diags_array([1.0, -0.5], offsets=[0, 1], shape=(side - 1, side))
    grid = sparse.hstack([sparse.eye_array(side**2), sparse.kron(differences, differences).T])
    return sparse.block_diag([grid] * grid_count, format="csr")


def test_large_grid_has_supernodes_with_panels():
    elimination = plan_elimination(build_grid_matrix(28, 1))
    assert elimination.simplicial_count > 0
    assert np.count_nonzero(np.diff(elimination.supernode_starts)) > 5


@settings(max_examples=12, derandomize=True, deadline=None)
@given(seed=st.integers(0, 10**6), side=st.integers(2, 20), grid_count=st.integers(1, 2))
@example(seed=0, side=28, grid_count=1)
@example(seed=0, side=22, grid_count=2)
def test_sparse_factor_matches_dense_reference(seed, side, grid_count):
    rng, E = np.random.default_rng(seed), build_grid_matrix(side, grid_count)
    elimination, inverse_diagonal = plan_elimination(E), rng.lognormal(size=E.shape[1])
    factor, variance = (
        build_sparse_factor(E, np.zeros(E.shape[0]), elimination),
        np.zeros(E.shape[1]),
    )
    # The second factorisation must not depend on state from the first.
    assert factor_sparse(factor, inverse_diagonal, variance)
    assert factor_sparse(factor, 1 / inverse_diagonal, variance)

    rows = E[elimination.order].toarray()
    matrix, vector = (rows * inverse_diagonal) @ rows.T, rng.normal(size=len(rows))
    quadratic_forms = np.sum(rows * np.linalg.solve(matrix, rows), axis=0)
    np.testing.assert_allclose(
        variance, inverse_diagonal * (1 - inverse_diagonal * quadratic_forms), rtol=1e-8
    )
    np.testing.assert_allclose(
        compute_cholesky_log_det(factor.cholesky), np.linalg.slogdet(matrix)[1]
    )
    solve_in_place(factor.cholesky, solution := vector.copy())
    np.testing.assert_allclose(matrix @ solution, vector, atol=1e-10)
