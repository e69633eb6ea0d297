"""Both back ends of `SaddleSystem`, against a dense solve."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.sparse import csr_array

from pymc_geodesic.linalg import saddle
from tests.linalg.matrices import PROPERTY, RNGS, draw_matrix

BACKENDS = pytest.mark.parametrize("is_dense", [True, False], ids=["dense", "sparse"])


def build_system(dense, is_range, *, is_dense, allow_full_pivoting=True):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(saddle, "_MAX_DENSE_WORK", np.inf if is_dense else 0)
        return saddle.SaddleSystem(
            csr_array(dense), is_range, allow_full_pivoting=allow_full_pivoting
        )


@pytest.mark.parametrize("method", ["dense", "static_pivoting", "full_pivoting"])
@PROPERTY
@given(RNGS, st.integers(0, 4), st.integers(1, 6), st.sampled_from([0, 12]))
def test_solve_matches_dense_in_any_units(method, rng, equality_count, range_count, decades):
    m, n = equality_count + range_count, 6
    # The diagonal makes the equalities independent.
    dense, is_range = draw_matrix(rng, m, n) + 20 * np.eye(m, n), np.arange(m) >= equality_count
    units = 10 ** rng.uniform(-decades, decades, n + m)
    scale, row_units = units[:n], units[n:]
    system = build_system(dense / scale / row_units[:, None], is_range, is_dense=method == "dense")
    if method == "full_pivoting":
        del system._strategies[:-1]
    for _ in range(2):
        hessian, inverse = rng.uniform(0.1, 10, n), is_range * rng.uniform(0.1, 10, m)
        rhs = rng.normal(size=(n + m, 3))
        full = np.block([[np.diag(hessian), dense.T], [dense, -np.diag(inverse)]])
        actual = system.solve(
            hessian / scale**2, inverse / row_units**2, scale, rhs / units[:, None]
        )
        assert_allclose(actual / units[:, None], np.linalg.solve(full, rhs), atol=1e-8)


@BACKENDS
def test_nearly_dependent_equalities_do_not_square_condition_number(is_dense):
    dense = np.array([[1, 2, 3], [1, 2, 3 + 2.0**-23]])
    expected = np.array([1.0, 2, 5])
    system = build_system(dense, np.zeros(2, bool), is_dense=is_dense)
    rhs = np.r_[np.zeros(3), dense @ expected][:, None]
    assert_allclose(system.solve(np.ones(3), np.zeros(2), np.ones(3), rhs)[:3, 0], expected, 1e-6)


@BACKENDS
@pytest.mark.parametrize("allow_full_pivoting", [False, True])
def test_singular_system_raises(is_dense, allow_full_pivoting):
    system = build_system(
        np.ones((2, 4)),
        np.zeros(2, bool),
        is_dense=is_dense,
        allow_full_pivoting=allow_full_pivoting,
    )
    with pytest.raises(np.linalg.LinAlgError):
        system.solve(np.ones(4), np.zeros(2), np.ones(4), np.arange(6.0)[:, None])
