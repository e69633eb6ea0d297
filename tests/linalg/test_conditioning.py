"""`condition_rows`, against dense condition numbers and null spaces."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.linalg import null_space

from pymc_geodesic.linalg.conditioning import condition_rows
from tests.linalg.matrices import PROPERTY, RNGS


def compute_condition_number(matrix, scale):
    scaled = matrix.toarray() * scale
    return np.linalg.cond(scaled / np.linalg.norm(scaled, axis=1, keepdims=True))


@PROPERTY
@given(RNGS, st.integers(2, 6), st.integers(8, 14))
def test_conditioning_preserves_affine_set(rng, m, decades):
    n = m + 3
    dense, point = rng.normal(size=(m, n)), rng.normal(size=n)
    # Fewer than m columns have a large scale, so the scaled rows are nearly dependent.
    scale = np.where(np.arange(n) < rng.integers(1, m), 10.0**decades, 1)
    E, f = sparse.csr_array(dense), dense @ point
    new_E, new_f = condition_rows(E, f, scale)
    assert compute_condition_number(new_E, scale) < 1e4 < compute_condition_number(E, scale)
    assert_allclose(new_E @ null_space(dense), 0, atol=1e-11)
    assert_allclose(new_E @ point, new_f, atol=1e-11)
    assert_array_equal(np.c_[E.toarray(), f], np.c_[dense, dense @ point])


def test_conditioning_cancels_large_scale_columns_exactly():
    E = sparse.csr_array([[0.1, -0.3, 1, 0, 0], [0.7, -2.1, 0, 1, 1], [0, 0, 1, 2, -1]])
    scale = np.array([1e6, 1e6, 1e-9, 1e-9, 1e-9])
    point = np.arange(1.0, 6)
    E2, f2 = condition_rows(E, E @ point, scale)
    assert compute_condition_number(E, scale) > 1e12
    assert compute_condition_number(E2, scale) < 10
    assert (E2.toarray()[:, :2] != 0).sum() == 2
    assert np.linalg.matrix_rank(np.vstack([E.toarray(), E2.toarray()])) == 3
    assert_allclose(E2 @ point, f2, rtol=1e-13)
