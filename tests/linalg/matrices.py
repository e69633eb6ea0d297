"""Seeded random matrices, and the hypothesis settings that these tests share."""

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st

PROPERTY = settings(max_examples=40, derandomize=True, deadline=None, database=None)
RNGS = st.integers(0, 2**32).map(np.random.default_rng)


def draw_matrix(rng, row_count, column_count, density=0.4):
    """Return a dense array of small integers and zeros, on which arithmetic is exact."""
    shape = (row_count, column_count)
    return rng.choice([-3.0, -2, -1, 1, 2, 3], shape) * (rng.random(shape) < density)
