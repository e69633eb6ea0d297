"""The null space of the affine set ``E x = f``, and projection onto it. ``E`` has full rank."""

import numpy as np
from scipy.linalg import qr
from scipy.sparse import csr_array

from pymc_geodesic.common.arrays import Floats
from pymc_geodesic.linalg.conditioning import condition_rows
from pymc_geodesic.linalg.saddle import SaddleSystem


def compute_null_space(E: csr_array, scale: Floats) -> Floats:
    """Return an orthonormal basis, in columns, of the null space of ``E @ diag(scale)``."""
    row_count = E.shape[0]
    if row_count == 0:
        return np.eye(len(scale))
    rows = condition_rows(E, np.zeros(row_count), scale)[0].toarray() * scale
    rows /= np.linalg.norm(rows, axis=1, keepdims=True)
    return qr(rows.T)[0][:, row_count:]


def project_points(E: csr_array, f: Floats, points: Floats, scale: Floats) -> Floats:
    """Project each column of ``points`` onto ``E x = f``, with distances in units of ``scale``."""
    m, n = E.shape
    if m == 0:
        return points
    system = SaddleSystem(E, np.zeros(m, dtype=bool), allow_full_pivoting=True)
    residuals = np.vstack([np.zeros(points.shape), f[:, None] - E @ points])
    return points + system.solve(scale**-2.0, np.zeros(m), scale, residuals)[:n]
