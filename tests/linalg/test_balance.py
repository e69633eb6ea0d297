import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import csr_array

from pymc_geodesic.linalg.balance import balance_matrix
from tests.linalg.matrices import PROPERTY, RNGS, draw_matrix


@PROPERTY
@given(RNGS, st.integers(0, 8), st.integers(1, 8))
def test_balance_matches_least_squares_in_logarithms(rng, m, n):
    dense = draw_matrix(rng, m, n, 0.6) * 10 ** rng.uniform(-2, 2, (m, n))
    dense *= np.outer(10 ** rng.uniform(-12, 12, m), 10 ** rng.uniform(-12, 12, n))
    exponents = np.log2(balance_matrix(csr_array(dense)))
    assert np.isfinite(exponents).all()
    assert_array_equal(exponents, exponents.round())
    rows, columns = dense.nonzero()
    design = np.eye(n + m)[n + rows] - np.eye(n + m)[columns]
    expected = np.linalg.lstsq(design, np.log2(np.abs(dense[rows, columns])))[0]
    # Rounding the row's and the column's exponents contributes up to 1.
    assert_allclose(design @ exponents, design @ expected, atol=1.2)
