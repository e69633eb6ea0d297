"""Natural units for the variables and rows, whatever units they were written in."""

import numpy as np

from pymc_geodesic.common.arrays import Floats
from pymc_geodesic.linalg import csr
from pymc_geodesic.linalg.balance import balance_matrix
from pymc_geodesic.linalg.roundoff import snap_to_zero
from pymc_geodesic.presolve.system import INWARD, System

_MAX_DISTANCE_RATIO = 1e15
"""A limit this many times farther than the nearest is ignored in estimating the set's size."""


def compute_natural_units(system: System) -> Floats:
    """Return a unit for each quantity, in which nonzeros and distances to limits are near 1."""
    units = balance_matrix(system.matrix)
    count, block = csr.label_blocks(system.matrix)
    origin = system.project_origin()
    magnitudes = system.magnitudes + np.concatenate(
        [np.abs(origin), abs(system.matrix) @ np.abs(origin)]
    )
    slack = (
        snap_to_zero(INWARD * (system.evaluate_quantities(origin) - system.limits), magnitudes)
        / units
    )
    sides, quantities = (np.isfinite(slack) & (slack != 0)).nonzero()
    slack, owner = slack[sides, quantities], block[quantities]
    nearest = -csr.max_by_group(owner, -np.abs(slack), count, -np.inf)
    is_near = np.abs(slack) < _MAX_DISTANCE_RATIO * nearest[owner]
    logs = csr.sum_by_group(owner[is_near], np.log2(np.abs(slack[is_near])), count)
    typical = np.exp2(logs / np.maximum(np.bincount(owner[is_near], minlength=count), 1))
    size = np.maximum(typical, csr.max_by_group(owner, -slack, count))
    return units * np.exp2(np.log2(size).round())[block]
