"""Detect when round-off has moved a position off the equalities of the dense blocks.

The sparse back end cancels its residual in every integration step. A dense block moves along a
fixed basis, so its residual accumulates with the length of the run.
"""

import numpy as np

from pymc_geodesic.jit import Indices, Record, Vector, compiled
from pymc_geodesic.jit.loops import SparseRows, multiply_row_with_magnitude
from pymc_geodesic.metrics.coordinates import BarrierCoordinates
from pymc_geodesic.metrics.planner import MetricPlan

# The first two are fractions of the magnitude of a row's terms.
_ROUNDOFF = 8 * np.finfo(float).eps
"""The error of computing a residual."""
_MAX_RELATIVE_RESIDUAL = 1e-12
_MAX_SLACK_FRACTION = 1e-5
"""The residual of a row-activity equality, relative to its typical slack. It binds in thin sets."""


class EqualityResidualCheck(Record):
    rows: SparseRows
    right_hand_sides: Vector
    max_residuals: Vector
    dense_indices: Indices
    """The rows to check."""

    @classmethod
    def build(cls, space: BarrierCoordinates, plan: MetricPlan) -> EqualityResidualCheck:
        limits = _MAX_SLACK_FRACTION * plan.parameters.scale[space.activity_index]
        return cls(
            rows=SparseRows.from_csr(space.E),
            right_hand_sides=space.f,
            max_residuals=np.where(space.activity_index >= 0, limits, np.inf),
            dense_indices=np.delete(np.arange(len(space.f)), plan.equalities.rows),
        )


@compiled
def exceeds_residual_tolerance(check: EqualityResidualCheck, position: Vector) -> bool:
    for row in check.dense_indices:
        value, magnitude = multiply_row_with_magnitude(check.rows, row, position, position)
        limit = min(_MAX_RELATIVE_RESIDUAL * magnitude, check.max_residuals[row])
        if abs(value - check.right_hand_sides[row]) > max(_ROUNDOFF * magnitude, limit):
            return True
    return False
