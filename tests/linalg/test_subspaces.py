import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

from pymc_geodesic.linalg.subspaces import compute_null_space, project_points


@settings(max_examples=40, derandomize=True, deadline=None)
@given(seed=st.integers(0, 10**6), m=st.integers(0, 6), nullity=st.integers(1, 6))
def test_null_space_and_projection_agree_in_any_units(seed, m, nullity):
    rng, n = np.random.default_rng(seed), m + nullity
    rows, scale = rng.normal(size=(m, n)), 10 ** rng.uniform(-9, 9, n)
    E = sparse.csr_array(rows / scale * 10 ** rng.uniform(-9, 9, (m, 1)))
    basis = compute_null_space(E, scale)
    np.testing.assert_allclose(basis.T @ basis, np.eye(nullity), atol=1e-12)
    np.testing.assert_allclose(rows @ basis, 0, atol=1e-12)
    origin, points = rng.normal(size=(n, 1)), rng.normal(size=(n, 2))
    actual = project_points(E, E @ (scale * origin[:, 0]), scale[:, None] * points, scale)
    expected = origin + basis @ basis.T @ (points - origin)
    np.testing.assert_allclose(actual / scale[:, None], expected, atol=1e-9)


def test_null_space_of_nearly_dependent_rows():
    E = sparse.csr_array([[1.0, 1, 1, 0], [1, 1, 0, 1]])
    basis = compute_null_space(E, np.array([1e10, 1e10, 1e-10, 1e-10]))
    expected = np.array([[1, -1, 0, 0], [0, 0, 1, 1]]) / np.sqrt(2)
    np.testing.assert_allclose(basis @ basis.T, expected.T @ expected, atol=1e-12)
