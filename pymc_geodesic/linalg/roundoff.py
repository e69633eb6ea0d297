"""Tolerances that distinguish a result from round-off.

Each test compares a result with its *magnitude*, the sum of the absolute values of its terms, so
that no test depends on units.
"""

import numpy as np

from pymc_geodesic.common.arrays import Floats

ZERO_TOLERANCE = 1e-14
"""A gap between opposite limits below this fraction of its magnitude is zero."""
FEASIBILITY_TOLERANCE = 1e-11
"""Opposite limits may cross by this fraction of their magnitude before the set is infeasible."""
CANCELLATION_TOLERANCE = 1e-12
"""A coefficient below this fraction of its magnitude is zero."""
SLACK_RESOLUTION = 1e-13
"""A slack below this fraction of its magnitude is unresolved in double precision."""

EPSILON = float(np.finfo(float).eps)
"""In rows that are known to be independent, only this fraction of a coefficient is round-off."""


def compute_finite_abs(values: Floats) -> Floats:
    """Return the absolute values, with zero for those that are not finite."""
    return np.where(np.isfinite(values), np.abs(values), 0.0)


def snap_to_zero(values: Floats, magnitude: Floats, tolerance: float = ZERO_TOLERANCE) -> Floats:
    """Return ``values``, with zero where they are at most ``tolerance * magnitude``."""
    return np.where(np.abs(values) <= tolerance * magnitude, 0.0, values)
