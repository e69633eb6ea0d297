"""Scaling of a matrix's rows and columns."""

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.linalg import LinearOperator, cg

from pymc_geodesic.common.arrays import Floats
from pymc_geodesic.linalg import csr

_MAX_SCALED_VALUE = 2.0**20
"""A larger value shows that negligible nonzeros have dominated the fit."""
_NEGLIGIBLE_FRACTION = 1e-6
"""Of both the largest value in a nonzero's row and the largest in its column."""


def balance_matrix(matrix: csr_array) -> Floats:
    """Return units for the columns and then the rows of ``matrix``, as powers of two.

    In these units the nonzeros are near 1 in absolute value (Curtis and Reid). That cannot hold
    for the tails of a Gaussian basis function, so if the fit is poor, one without them is tried.
    """
    rows, columns, values = csr.get_row_indices(matrix), matrix.indices, np.abs(matrix.data)

    def compute_max_log_value(units: Floats) -> float:
        logs = np.log2(units)
        return np.max(np.log2(values) + logs[columns] - logs[matrix.shape[1] + rows], initial=0)

    units = _fit_log_units(matrix)
    if compute_max_log_value(units) <= np.log2(_MAX_SCALED_VALUE):
        return units
    row_maxima, column_maxima = (
        csr.max_by_group(indices, values, count)[indices]
        for indices, count in zip((rows, columns), matrix.shape, strict=True)
    )
    is_kept = values >= _NEGLIGIBLE_FRACTION * np.minimum(row_maxima, column_maxima)
    significant = csr.build_from_sorted(
        rows[is_kept], columns[is_kept], values[is_kept], matrix.shape
    )
    return min(units, _fit_log_units(significant), key=compute_max_log_value)


def _fit_log_units(matrix: csr_array) -> Floats:
    m, n = matrix.shape
    rows, columns = csr.get_row_indices(matrix), matrix.indices
    logs = np.log2(np.abs(matrix.data))
    row_counts = np.maximum(csr.count_row_nonzeros(matrix), 1)
    column_counts = np.maximum(np.bincount(columns, minlength=n), 1)
    pattern = csr.replace_data(matrix, np.ones(matrix.nnz))
    transposed = pattern.T
    # This is least squares in the logarithms, with the row units eliminated.
    row_means = csr.sum_by_group(rows, logs, m) / row_counts
    target = csr.sum_by_group(columns, row_means[rows] - logs, n)
    root = np.sqrt(column_counts)

    def apply_normal_matrix(v: Floats) -> Floats:
        return v - transposed @ (pattern @ (v / root) / row_counts) / root

    operator = LinearOperator((n, n), apply_normal_matrix, dtype=float)
    units = cg(operator, target / root, rtol=0, atol=0.05, maxiter=200)[0] / root
    return np.exp2(np.concatenate([units, row_means + pattern @ units / row_counts]).round())
