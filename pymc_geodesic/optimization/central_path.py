"""Follow the central path: the maxima of the log-density plus a barrier of decreasing weight.

At weight 1 the maximum is a typical point of the target, where warm-up stops. At weight 0 it is the
mode.
"""

from collections.abc import Callable

import numpy as np

from pymc_geodesic.common.arrays import Floats
from pymc_geodesic.geometry.hamiltonian import compute_transient_threshold
from pymc_geodesic.geometry.manifold import Manifold
from pymc_geodesic.linalg.roundoff import SLACK_RESOLUTION
from pymc_geodesic.metrics.parameters import MetricParameters
from pymc_geodesic.optimization.newton import BarrierObjective, NewtonStep

# Down to weight 1. The first two are in units of the transient threshold.
_MIN_PREDICTED_GAIN = 100
"""Trajectories make a smaller gain as quickly as Newton's method does."""
_MIN_GAIN_TO_CONTINUE = 10
"""After a smaller gain the quadratic model is unreliable, as in the neck of a funnel."""
_MAX_ASCENTS = 30
"""Each ascent has a new estimate of M, and gains orders of magnitude."""
_MAX_WEIGHT, _WEIGHT_INCREASE, _WEIGHT_DECREASE = 1e100, 10, 5
_MAX_ASCENT_STEPS = 150
"""Enough to lower the weight from `_MAX_WEIGHT` to 1."""
_MAX_SLACK_REDUCTION = 2.0
"""The weight is raised until a Newton step consumes no more, and so needs little damping."""
_ASCENT_FRACTION_TO_BOUNDARY = 0.8

# Below weight 1.
_WEIGHTS = 10.0 ** -np.arange(17)
"""The last leaves a slack of 1e-8 standard deviations at a weakly active constraint."""
_MIN_REESTIMATION_WEIGHT = 1e-4
"""At smaller weights the position hardly moves, so M stays accurate."""
_ACTIVE_SLACK = 1e-7
"""A slack below this fraction of its value at weight 1 is left to the final step."""
_SUFFICIENT_WEIGHT = 2e-7
"""If the maximum is a whole face, a sparse factor may exhaust its precision below this weight."""
_CENTERED_DECREMENT, _FAILED_DECREMENT = 0.1, 100
"""Relative to the weight. At the first centering succeeds, and at the second it has failed."""
_TARGET_DECREMENT, _MAX_FINAL_DECREMENT = 1e-19, 1e-13
"""These are squared distances from the mode, in standard deviations."""
_FINAL_MARGIN = 1e-3
"""The fraction of the final step that is not taken."""
_MAX_CENTERING_STEPS, _STEPS_PER_PLAN, _FRACTION_TO_BOUNDARY = 200, 20, 0.95


class NoModeError(RuntimeError):
    """The search for the mode did not converge."""


def approach_typical_set(manifold: Manifold, update_metric: Callable[[], None]) -> None:
    """Move a position that is extremely far from the target to the central path at weight 1.

    A chain that starts millions of standard deviations away would otherwise stall at a constraint.
    ``update_metric`` estimates M at the current position, and is called after each ascent.
    """
    objective = BarrierObjective(manifold)
    threshold = compute_transient_threshold(manifold.space.dim)
    for _ in range(_MAX_ASCENTS):
        weights = _get_metric_weights(manifold)
        if _compute_ascent_step(objective, weights).decrement < _MIN_PREDICTED_GAIN * threshold:
            break
        gain = maximize_barrier_density(manifold)
        update_metric()
        if gain < _MIN_GAIN_TO_CONTINUE * threshold:
            break


def maximize_barrier_density(manifold: Manifold) -> float:
    """Update the position by damped Newton steps, and return the increase in log-density."""
    objective, weights = BarrierObjective(manifold), _get_metric_weights(manifold)
    initial_log_density, factor = manifold.point.log_density, 1.0
    # In equilibrium the log-density lies about half the dimension below its maximum.
    min_gain = manifold.space.dim + 10.0
    while (
        _compute_ascent_step(objective, factor * weights).slack_reduction > _MAX_SLACK_REDUCTION
        and factor < _MAX_WEIGHT
    ):
        factor *= _WEIGHT_INCREASE
    for _ in range(_MAX_ASCENT_STEPS):
        step = _compute_ascent_step(objective, factor * weights)
        fraction, gain = objective.search_line(step, factor * weights, _ASCENT_FRACTION_TO_BOUNDARY)
        # Stopping at small gains also keeps the position out of the neck of a funnel.
        if factor == 1 and not gain > min_gain:
            break
        if not gain > factor * fraction:
            factor = max(factor / _WEIGHT_DECREASE, 1.0)
    objective.factor_metric(weights)
    manifold.evaluate()
    return manifold.point.log_density - initial_log_density


def find_mode(manifold: Manifold, estimate_metric: Callable[[], MetricParameters]) -> list[Floats]:
    """Continue the central path from weight 1 to 0, and return the local mode as x.

    There are up to three forms: on its bounds, just inside them, and at the last centered point.
    The first is the most accurate, and the last is the most certain to be feasible despite
    round-off. ``estimate_metric`` estimates M at the current position. The manifold is left with
    weights that are unsuitable for sampling.
    """
    path, is_found = _FinalPath(manifold, estimate_metric), False
    for weight in _WEIGHTS:
        position, weights = manifold.position.copy(), path.weights
        decrement = path.center(weight)
        if not decrement < max(_FAILED_DECREMENT * weight, _MAX_FINAL_DECREMENT):
            manifold.position[:], path.weights = position, weights
            is_found &= decrement == np.inf
            break
        is_found = weight < _SUFFICIENT_WEIGHT
    if not (is_found and (positions := path.remove_barrier())):
        raise NoModeError(
            "The search for the mode did not converge. The density may grow without bound, as at "
            "the boundary of a Dirichlet with a concentration below 1 or where a centred "
            "hierarchy's scale goes to zero. Or a maximum or a switch may make it nonsmooth at "
            "the mode."
        )
    space = manifold.space
    return [space.offset + space.postsolve_map @ position for position in positions]


def _get_metric_weights(manifold: Manifold) -> Floats:
    return np.append(manifold.metric.weights, manifold.metric.nonlinear.get_weights())


def _compute_ascent_step(objective: BarrierObjective, weights: Floats) -> NewtonStep:
    step = objective.compute_newton_step(weights, weights, is_exact=False)
    return step or NewtonStep(np.zeros(objective.manifold.space.size), 0, 0)


class _FinalPath:
    """The central path below weight 1, on which each active constraint keeps its own weight."""

    def __init__(self, manifold: Manifold, estimate_metric: Callable[[], MetricParameters]) -> None:
        self.manifold, self._estimate_metric = manifold, estimate_metric
        self._objective = BarrierObjective(manifold)
        self.weights = np.ones(len(self._objective.evaluate_slacks(manifold.position)))
        self._min_slacks = np.zeros(len(self.weights))

    def center(self, weight: float) -> float:
        """Lower the barrier to ``weight``, maximize, and return the last Newton decrement."""
        objective, space, position = self._objective, self.manifold.space, self.manifold.position
        # A first step with the previous weights in the Hessian follows the path's tangent.
        hessian_weights = self.weights
        is_lowered = objective.evaluate_slacks(position) > self._min_slacks
        self.weights = np.where(is_lowered, weight, hessian_weights)
        tolerance = _TARGET_DECREMENT if weight == _WEIGHTS[-1] else _CENTERED_DECREMENT * weight
        for iteration in range(_MAX_CENTERING_STEPS):
            if iteration % _STEPS_PER_PLAN == 0:
                self._update_plan(hessian_weights, reestimates=weight > _MIN_REESTIMATION_WEIGHT)
            step = objective.compute_newton_step(self.weights, hessian_weights, is_exact=True)
            if step is None:
                return np.inf
            fraction, _ = objective.search_line(step, self.weights, _FRACTION_TO_BOUNDARY)
            decrement = step.decrement
            if not fraction or decrement < tolerance:
                break
            hessian_weights = self.weights
        if weight == 1:
            self._min_slacks = _ACTIVE_SLACK * objective.evaluate_slacks(position)
            magnitudes = space.compute_slack_magnitudes(position)
            self._min_slacks[: objective.linear_count] += SLACK_RESOLUTION * magnitudes
        return decrement

    def remove_barrier(self) -> list[Floats]:
        """Take a Newton step at weight 0, which closes the slacks of the active constraints.

        Return no position if that step is larger than it would be from the central path.
        """
        objective, space, end = self._objective, self.manifold.space, self.manifold.position
        step = objective.compute_newton_step(0 * self.weights, self.weights, is_exact=True)
        if step is None or not step.decrement <= 2 * self.weights.sum() + _MAX_FINAL_DECREMENT:
            return []
        interior = end + (1 - _FINAL_MARGIN) * step.move
        ratios = objective.evaluate_slacks(interior) / objective.evaluate_slacks(end)
        is_active = ratios[: objective.linear_count] < 2 * _FINAL_MARGIN
        active, bounds = (
            space.bound_coordinates[is_active],
            np.append(space.lower, space.upper)[is_active],
        )
        # A row activity stays inside, since it is a sum that round-off could push over its bound.
        bounds = np.where(space.is_row[active], interior[active], bounds)
        boundary, scale = interior.copy(), self.manifold.metric.hessian_diagonal**-0.5
        boundary[active] = bounds
        scale[active] *= _FINAL_MARGIN
        boundary = space.project(boundary, scale)
        boundary[active] = bounds
        feasible = (x for x in (boundary, interior) if np.all(objective.evaluate_slacks(x) >= 0))
        return [*feasible, end]

    def _update_plan(self, weights: Floats, *, reestimates: bool) -> None:
        """Make the tightest coordinates nonbasic, and with ``reestimates`` also estimate M here."""
        manifold, objective = self.manifold, self._objective
        plan, space, parameters = manifold.plan, manifold.space, manifold.plan.parameters
        if (
            reestimates
            and manifold.density
            and objective.factor_metric(np.ones(len(weights)))
            and manifold.evaluate()
        ):
            parameters = self._estimate_metric()
        linear_weights = weights[: objective.linear_count]
        barrier_diagonal = space.sum_over_bounds(
            linear_weights / space.compute_slacks(manifold.position) ** 2
        )
        scale = (parameters.diagonal + barrier_diagonal) ** -0.5
        parameters = parameters._replace(weights=linear_weights, scale=scale)
        manifold.use_plan(manifold.planner.plan(parameters, plan))
        if not objective.factor_metric(weights):
            manifold.use_plan(plan)
