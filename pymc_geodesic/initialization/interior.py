"""Move a given point strictly inside the linear constraints."""

import numpy as np

from pymc_geodesic.common.arrays import Floats
from pymc_geodesic.geometry.target import Target, evaluate_target
from pymc_geodesic.metrics.coordinates import BarrierCoordinates

_NEAR_FRACTIONS = [1e-3]
_ALL_FRACTIONS = [1.0, 0.5, 0.1, 1e-2, 1e-4, 1e-6]
"""The candidates lie at these fractions of the way from the boundary to the centre."""


def move_inside(
    space: BarrierCoordinates, target: Target, x: Floats, *, stays_near: bool
) -> Floats:
    """Return the position of ``x``, moved towards the centre if it is not strictly feasible."""
    position = space.to_position(np.asarray(x, float))
    if not space.satisfies_equalities(position):
        position = space.project(position, space.scale)
    slacks, central_slacks = space.compute_slacks(position), space.compute_slacks(space.centre)
    # Round-off can leave a point that was meant to be on the boundary just inside it.
    is_tight = slacks <= 1e-14 * space.compute_slack_magnitudes(position) + 1e-100 * central_slacks
    if not is_tight.any():
        return position
    fraction = np.min(central_slacks[is_tight] / (central_slacks[is_tight] - slacks[is_tight]))
    boundary = space.centre + fraction * (position - space.centre)
    fractions = _NEAR_FRACTIONS if stays_near else _ALL_FRACTIONS
    candidates = [boundary + fraction * (space.centre - boundary) for fraction in fractions]
    return max(candidates, key=lambda candidate: _evaluate_with_barrier(space, target, candidate))


def _evaluate_with_barrier(space: BarrierCoordinates, target: Target, position: Floats) -> float:
    """Return the log-density plus the log barrier, whose maximum is a typical point."""
    slacks = space.compute_slacks(position)
    if not np.all(slacks > 0):
        return -np.inf
    return evaluate_target(target, position, np.empty(space.size)) + np.log(slacks).sum()
