"""Relax a set with many rows to a superset with few, on which the reference is defined.

The sum of thousands of links is nearly linear, so they would be expensive and barely change the
map. The target density is zero at a draw of the reference that violates an omitted row.
"""

from dataclasses import replace

import numpy as np

from pymc_geodesic.common.arrays import Bools, Floats
from pymc_geodesic.linalg import csr
from pymc_geodesic.presolve import Reduced

_MAX_DISTANCE = 3.0
"""In standard deviations from the mean. Few draws of a Gaussian violate a more distant row."""
_MAX_CORRELATION = 0.8
_MAX_ROWS_PER_DIMENSION = 6


def select_rows(reduced: Reduced, draws: Floats) -> Reduced:
    """Return `reduced` with only the rows nearest to `draws` of x, without nearly parallel ones."""
    z = draws @ reduced.restriction.T
    mean = z.mean(axis=0)
    normals = reduced.A @ np.linalg.qr((z - mean) / np.sqrt(len(z)), mode="r").T
    sd = np.maximum(np.linalg.norm(normals, axis=1), np.finfo(float).tiny)
    activity = reduced.A @ mean
    lower_slack, upper_slack = activity - reduced.row_lower, reduced.row_upper - activity
    normals *= (np.where(lower_slack < upper_slack, 1, -1) / sd)[:, None]
    slack = np.minimum(lower_slack, upper_slack)
    candidates = np.flatnonzero(slack < _MAX_DISTANCE * sd)
    candidates = candidates[np.argsort(slack[candidates] / sd[candidates])]
    is_kept = np.zeros(len(slack), dtype=bool)
    for _ in range(_MAX_ROWS_PER_DIMENSION * reduced.dim):
        if not len(candidates):
            break
        is_kept[candidates[0]] = True
        candidates = candidates[normals[candidates] @ normals[candidates[0]] < _MAX_CORRELATION]
    lower, upper = reduced.row_lower[is_kept], reduced.row_upper[is_kept]
    return replace(reduced, A=reduced.A[is_kept], row_lower=lower, row_upper=upper)


def violates_rows(reduced: Reduced, x: Floats) -> Bools:
    """Return whether each point, a row of `x`, violates a general row of `reduced`."""
    z, is_violated = x @ reduced.restriction.T, np.zeros(len(x), dtype=bool)
    for rows in csr.split_rows(reduced.A, len(x)):
        values = z @ reduced.A[rows].T
        is_violated |= np.any(values <= reduced.row_lower[rows], axis=1)
        is_violated |= np.any(values >= reduced.row_upper[rows], axis=1)
    return is_violated
