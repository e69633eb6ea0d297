"""Meet the conditions by a random search on their slacks, which may have no gradient."""

import numpy as np

from pymc_geodesic.common.arrays import Bools, Floats
from pymc_geodesic.geometry.manifold import Manifold
from pymc_geodesic.geometry.target import meets_conditions
from pymc_geodesic.metrics.barrier import (
    compute_relative_slack_change,
    factor_at_position,
    solve_with_correction,
)

_MIN_FAILURES, _FAILURES_PER_COORDINATE = 300, 10
"""The search ends after this many consecutive moves that do not improve."""
_TRIALS_PER_FAILURE = 20
"""The total number of moves is limited to this multiple, in case each improves too little."""
_MIN_DECADES, _MAX_DECADES = 0.5, 9.0
"""A step is within this many powers of ten of the last successful one. Failures widen the range."""
_FRACTION_TO_BOUNDARY = 0.7
_MAX_HALVINGS = 40


def search_conditions(manifold: Manifold, rng: np.random.Generator) -> Bools:
    """Move within the other constraints until the conditions hold, and return their violations."""
    position, metric = manifold.position, manifold.metric
    coordinates = manifold.find_condition_coordinates()
    max_failures = _MIN_FAILURES + _FAILURES_PER_COORDINATE * len(coordinates)
    violation, radius, failure_count = _measure_violation(manifold), 1.0, 0
    for _ in range(_TRIALS_PER_FAILURE * max_failures * bool(len(coordinates))):
        is_finished = violation == (0, 0) or failure_count == max_failures
        if is_finished or not factor_at_position(metric, position):
            break
        decades = np.interp(failure_count / max_failures, [0, 1], [_MIN_DECADES, _MAX_DECADES])
        step, origin = radius * 10 ** rng.uniform(-decades, decades), position.copy()
        # Subsets of all sizes serve coordinates of any scale, and conditions that conflict.
        subset = rng.choice(coordinates, round(len(coordinates) ** rng.random()), replace=False)
        force, direction = np.zeros((2, len(position)))
        force[subset] = rng.standard_normal(len(subset)) * metric.hessian_diagonal[subset] ** 0.5
        solve_with_correction(metric, position, force, direction)
        step = min(step, _find_max_step(manifold, direction))
        best, best_step, failure_count = violation, 0.0, failure_count + 1
        # The shortest of equally good steps keeps the position near its origin.
        for _ in range(_MAX_HALVINGS):
            position[:] = origin + step * direction
            if (trial := _measure_violation(manifold)) >= violation or trial > best:
                break
            best, best_step, step = trial, step, step / 2
        position[:] = origin + best_step * direction
        if best_step:
            violation, radius, failure_count = best, 1.5 * np.sqrt(radius * best_step), 0
    return ~(_evaluate_slacks(manifold) >= 0)


def _find_max_step(manifold: Manifold, direction: Floats) -> float:
    change = np.zeros(len(manifold.metric.weights))
    compute_relative_slack_change(manifold.metric, direction, change)
    return _FRACTION_TO_BOUNDARY / -change.min(initial=-1e-100)


def _measure_violation(manifold: Manifold) -> tuple[float, float]:
    """Return the number of undefined slacks, and the sum of the other violations."""
    if not np.all(manifold.constraints.evaluate_slacks(manifold.position) > 0):
        return np.inf, 0
    violations = -np.minimum(_evaluate_slacks(manifold), 0)
    is_finite = np.isfinite(violations)
    return int(np.count_nonzero(~is_finite)), violations[is_finite].sum()


def _evaluate_slacks(manifold: Manifold) -> Floats:
    meets_conditions(manifold.target, manifold.x)
    return manifold.target.condition_slacks
