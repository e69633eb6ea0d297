"""Meet the nonlinear constraints by repeated projection onto the linearized violated ones.

No iteration has to improve on the last, so unlike a line search it passes nonsmooth points.
"""

import numpy as np

from pymc_geodesic.common.arrays import Bools, Floats
from pymc_geodesic.geometry.manifold import Manifold
from pymc_geodesic.linalg.csr import compute_row_norms
from pymc_geodesic.metrics.barrier import (
    compute_relative_slack_change,
    factor_at_position,
    solve_with_correction,
)
from pymc_geodesic.metrics.nonlinear import linearize_constraints

_MARGINS = np.geomspace(0.3, 1e-12, 400)
"""The target slack of each iteration, relative to the slack's scale. A thin set needs the last."""
_SUFFICIENT_FRACTION = 0.1
"""The search ends once every slack reaches this fraction of the margin."""
_MIN_INITIAL_MARGIN = 1e-6
"""A position that already has this relative slack is not moved."""
_VIOLATED_SLACK = 1e-3
"""A violated constraint enters the metric with this relative slack, and so dominates it."""
_FRACTION_TO_BOUNDARY = 0.5
"""A step consumes at most this fraction of a linear constraint's slack."""


def find_feasible_position(manifold: Manifold) -> Bools:
    """Search locally from the position, and return the violations at the best iterate."""
    constraints, position = manifold.constraints, manifold.position
    previous, radius = position.copy(), 1.0
    is_violated = np.ones(len(constraints.slack), bool)
    for iteration, margin in enumerate(_MARGINS):
        slacks, scales = _evaluate_slacks_and_scales(manifold)
        is_violated = min(is_violated, ~(slacks > 0), key=np.count_nonzero)
        min_margin = _SUFFICIENT_FRACTION * margin if iteration else _MIN_INITIAL_MARGIN
        if np.all(slacks > min_margin * scales):
            break
        move = _compute_projection(manifold, slacks, margin * scales, scales)
        if move is None and iteration == 0:
            break
        if move is None:
            position[:], radius = (position + previous) / 2, radius / 2
            continue
        # The trust region keeps a step from overshooting where a slack grows exponentially.
        length = max(np.abs(move / manifold.plan.parameters.scale).max() / radius, 1.0)
        previous[:], radius = position, radius * (1.5 if length > 1 else 1)
        change = np.zeros(len(manifold.metric.weights))
        compute_relative_slack_change(manifold.metric, move, change)
        position += move / max(length, -change.min(initial=0.0) / _FRACTION_TO_BOUNDARY)
    constraints.shift[:] = 0
    return is_violated


def _evaluate_slacks_and_scales(manifold: Manifold) -> tuple[Floats, Floats]:
    """A slack's scale is its change under a typical move, or NaN where that is undefined."""
    constraints = manifold.constraints
    constraints.shift[:] = 0
    slacks = constraints.evaluate_slacks(manifold.position)
    constraints.shift[:] = 1 + 2 * np.abs(slacks)
    if not linearize_constraints(constraints, manifold.position):
        return slacks, np.full(len(slacks), np.nan)
    norms = compute_row_norms(constraints.get_scaled_jacobian(), manifold.plan.parameters.scale)
    return slacks, norms * constraints.slack


def _compute_projection(
    manifold: Manifold, slacks: Floats, margins: Floats, scales: Floats
) -> Floats | None:
    """Return the shortest move that brings the linearized slacks up to ``margins``."""
    metric, constraints, is_violated = manifold.metric, manifold.constraints, ~(slacks > margins)
    shifts = _VIOLATED_SLACK * scales - slacks + 1e-12 * np.abs(slacks)
    constraints.shift[:] = np.where(is_violated, shifts, np.inf)
    if not (np.isfinite(scales).all() and factor_at_position(metric, manifold.position)):
        return None
    deficits = np.where(is_violated, (margins - slacks) / constraints.slack, 0)
    force = deficits @ constraints.get_scaled_jacobian()
    solve_with_correction(metric, manifold.position, force, move := np.zeros(len(force)))
    return move if np.isfinite(move).all() else None
