"""Column colouring of a sparse Jacobian, so that one derivative evaluates a whole group."""

import numpy as np
from scipy.sparse import csr_array

from pymc_geodesic.common.arrays import Ints
from pymc_geodesic.linalg.csr import count_row_nonzeros


def colour_columns(pattern: csr_array) -> Ints:
    """Return a colour for each column, distinct within every row (Curtis, Powell and Reid)."""
    by_column = pattern.tocsc()
    colours = np.zeros(pattern.shape[1], dtype=np.int64)
    if count_row_nonzeros(pattern).max(initial=0) == len(colours):
        return np.arange(len(colours))
    # Each row has a bit mask of the colours that its columns have so far.
    row_masks = [0] * pattern.shape[0]
    for column, rows in enumerate(np.split(by_column.indices, by_column.indptr[1:-1])):
        forbidden = 0
        for row in rows.tolist():
            forbidden |= row_masks[row]
        lowest_free = ~forbidden & (forbidden + 1)
        colours[column] = lowest_free.bit_length() - 1
        for row in rows.tolist():
            row_masks[row] |= lowest_free
    return colours
