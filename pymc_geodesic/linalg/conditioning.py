"""Reformulation of equalities that are nearly dependent at the scale of the variables."""

import numpy as np
from scipy.sparse import csr_array, eye_array
from scipy.sparse.linalg import splu

from pymc_geodesic.common.arrays import Floats, Ints
from pymc_geodesic.linalg import csr
from pymc_geodesic.linalg.echelon import reduce_to_echelon
from pymc_geodesic.linalg.roundoff import EPSILON

_MIN_SINGULAR_VALUE = 2e-4
_REMAINDER_THRESHOLDS = (1e-2, 1e-1, 0.5)
"""In successive attempts, rows that elimination reduces below this norm are replaced."""
_MIN_SINGLETON = 1e-2
"""A row with a nonzero this large in a singleton column is far from the span of the other rows."""


def condition_rows(E: csr_array, f: Floats, scale: Floats) -> tuple[csr_array, Floats]:
    """Rewrite ``E x = f`` so that the rows of ``E @ diag(scale)`` are well conditioned.

    ``E`` must have full row rank. The same object is returned if it needs no change.
    """
    matrix = csr_array(E)
    # Scaling by powers of two causes no round-off.
    scale = np.exp2(np.log2(scale).round())
    for threshold in _REMAINDER_THRESHOLDS:
        norms = np.exp2(np.log2(csr.compute_row_norms(matrix, scale)).round())
        normalized = csr.scale_matrix(matrix, 1 / norms, scale)
        rows = _find_coupled_rows(normalized)
        block = normalized[rows]
        if not len(rows) or _is_well_conditioned(block):
            break
        echelon = reduce_to_echelon(
            block, (f / norms)[rows], np.zeros(len(rows)), cancellation_tolerance=EPSILON
        )
        remainder_norms = np.array([np.linalg.norm(list(row.values())) for row in echelon.rows])
        small = ((remainder_norms > 0) & (remainder_norms < threshold)).nonzero()[0]
        if len(small):
            remainders = [echelon.rows[i] for i in small]
            factors = norms[rows[small]]
            matrix = _replace_rows(matrix, rows[small], remainders, factors, scale)
            f = f.copy()
            f[rows[small]] = np.array(echelon.rhs)[small] * factors
            E = matrix
    return E, f


def _find_coupled_rows(normalized: csr_array) -> Ints:
    """Return the indices of the rows that could take part in a near dependence."""
    column_counts = np.bincount(normalized.indices, minlength=normalized.shape[1])
    is_singleton = (column_counts[normalized.indices] == 1) & (
        np.abs(normalized.data) >= _MIN_SINGLETON
    )
    return (
        csr.sum_by_group(csr.get_row_indices(normalized), is_singleton, normalized.shape[0]) == 0
    ).nonzero()[0]


def _is_well_conditioned(normalized: csr_array) -> bool:
    """Estimate the smallest singular value by inverse iteration."""
    m = normalized.shape[0]
    min_eigenvalue = _MIN_SINGULAR_VALUE**2
    gram = (normalized @ normalized.T + 1e-4 * min_eigenvalue * eye_array(m)).tocsc()
    factors = splu(gram, "MMD_AT_PLUS_A", diag_pivot_thresh=0, options={"SymmetricMode": True})
    vector = np.random.default_rng(0).standard_normal(m)
    for _ in range(3):
        vector = factors.solve(vector / np.linalg.norm(vector))
    return bool(np.linalg.norm(vector) * min_eigenvalue < 1)


def _replace_rows(
    matrix: csr_array, rows: Ints, remainders: list[dict], factors: Floats, scale: Floats
) -> csr_array:
    old_rows = csr.get_row_indices(matrix)
    kept = ~np.isin(old_rows, rows)
    lengths = [len(row) for row in remainders]
    columns = np.array([j for row in remainders for j in row])
    values = np.array([a.real for row in remainders for a in row.values()])
    return csr.build_from_terms(
        np.concatenate([old_rows[kept], rows.repeat(lengths)]),
        np.concatenate([matrix.indices[kept], columns]),
        np.concatenate([matrix.data[kept], values * factors.repeat(lengths) / scale[columns]]),
        matrix.shape,
    )
