import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from scipy.sparse import csr_array

from pymc_geodesic.linalg.colouring import colour_columns
from tests.linalg.matrices import PROPERTY, RNGS, draw_matrix


@PROPERTY
@given(RNGS, st.integers(0, 12), st.integers(1, 90), st.sampled_from([0.1, 0.9, 1]))
def test_compressed_product_recovers_jacobian(rng, m, n, density):
    jacobian = draw_matrix(rng, m, n, density)
    colours = colour_columns(csr_array(jacobian))
    compressed = jacobian @ np.eye(colours.max() + 1)[colours]
    assert_array_equal(np.where(jacobian != 0, compressed[:, colours], 0), jacobian)


def test_banded_pattern_uses_bandwidth_colours():
    pattern = sum(np.eye(30, k=offset) for offset in (-1, 0, 1))
    assert_array_equal(colour_columns(csr_array(pattern)), np.arange(30) % 3)
