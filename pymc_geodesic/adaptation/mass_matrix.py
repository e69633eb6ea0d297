"""Estimate the metric's parameters, from a window of draws or from probes around one point."""

from collections.abc import Callable
from functools import partial

import numpy as np

from pymc_geodesic.adaptation.constraint_gradients import compute_constraint_gradients
from pymc_geodesic.adaptation.curvature import (
    compute_gaussian_gradients,
    count_full_rank_samples,
    estimate_curvature,
)
from pymc_geodesic.adaptation.determinants import fit_determinant_powers
from pymc_geodesic.adaptation.nonsmooth import SmoothnessPolicy
from pymc_geodesic.adaptation.tails import (
    compute_deviations,
    find_heavy_tails,
    fit_slack_powers,
)
from pymc_geodesic.adaptation.window import MAX_TABLE_SIZE, Window
from pymc_geodesic.common.arrays import Floats
from pymc_geodesic.geometry.equality_residual import exceeds_residual_tolerance
from pymc_geodesic.geometry.manifold import Manifold
from pymc_geodesic.geometry.probes import probe_density
from pymc_geodesic.metrics.coordinates import BarrierCoordinates
from pymc_geodesic.metrics.parameters import MetricParameters, complete_parameters
from pymc_geodesic.optimization.central_path import approach_typical_set

_MAX_PROBES = 800
"""Enough for a full-rank M in 600 dimensions, beyond which a dense step is too slow."""
_LOW_RANK_PROBES = 140
"""Enough to separate a low-rank factor of the maximum rank from the noise."""
_MIN_POWER = 0.2
"""A factor ``slack ** power`` with a smaller absolute power hardly changes the density.
Below its negative, draws come nearer to the bound than a dense block can resolve."""
_WEIGHT_PER_LEVERAGE = 1.5
"""A bound whose leverage at times reaches two thirds keeps its whole weight."""
_MIN_WEIGHT = 0.5
"""A distant bound may be approached later, and a very weak barrier then causes divergences."""
_MAX_ADDED_WEIGHT = 10
"""What `_MIN_WEIGHT` may add for each dimension. Hundreds of near-parallel rows would add more."""


def count_required_samples(dim: int) -> int:
    """Return the number of draws or probes that an estimate of M should have."""
    count = count_full_rank_samples(dim)
    return count if count <= _MAX_PROBES else _LOW_RANK_PROBES


def try_metric(manifold: Manifold, parameters: MetricParameters, *, is_inactive: bool) -> None:
    """Call `Manifold.use_metric`, and keep the previous plan if the new one cannot be factored."""
    if exceeds_residual_tolerance(manifold.residual_check, manifold.position):
        manifold.project_onto_equalities()
    plan = manifold.plan
    if not manifold.use_metric(parameters, is_inactive=is_inactive):
        manifold.use_plan(plan)


def adapt_metric_locally(manifold: Manifold, rng: np.random.Generator) -> None:
    """Give ``manifold`` a metric that is estimated from probes around its position."""
    parameters = estimate_from_probes(manifold, rng, manifold.estimate_step_cost)
    try_metric(manifold, parameters, is_inactive=manifold.has_inactive_constraints)


def move_to_typical_set(manifold: Manifold, rng: np.random.Generator) -> None:
    """Call `approach_typical_set`, with a metric that is estimated from probes as it moves."""
    approach_typical_set(manifold, partial(adapt_metric_locally, manifold, rng))


def compute_relative_misfit(manifold: Manifold, window: Window) -> float:
    """Return the squared error with which M predicts the gradients of ``window``.

    It is relative to that of the best diagonal, so a low-rank factor is useful only below 1.
    """
    parameters, deviations = (
        manifold.plan.parameters,
        compute_deviations(window.positions, manifold.space),
    )
    moves, gradients = (rows - rows.mean(axis=0) for rows in (window.positions, window.gradients))
    factor, diagonal = parameters.low_rank_factor, gradients.std(axis=0) / deviations
    predictions = moves * parameters.diagonal + moves @ factor.T @ factor, moves * diagonal
    weights = 1 / (diagonal + deviations**-2.0)
    error, reference = (np.sum((gradients + each) ** 2 @ weights) for each in predictions)
    return float(error / max(reference, 1e-100))


def estimate_from_draws(
    manifold: Manifold, window: Window, policy: SmoothnessPolicy, *, is_inactive: bool
) -> MetricParameters:
    """Estimate the barrier's weights and M from the draws and gradients of ``window``.

    With ``is_inactive`` the metric will omit the nonlinear constraints, so M takes all curvature.
    """
    space, constraints, positions = manifold.space, manifold.metric.nonlinear, window.positions
    weights, slacks = estimate_weights(space, window), space.compute_slacks(positions)
    deviations = compute_deviations(positions, space)
    typical_slacks = np.exp(np.log(slacks).mean(axis=0))
    if manifold.density is None and not len(constraints.slack):
        return complete_parameters(space, weights, typical_slacks, deviations, np.zeros(space.size))
    powers, gradients = np.zeros(len(weights)), np.zeros_like(positions)
    matrix_powers, functions = np.zeros(len(constraints.matrices)), manifold.constraint_functions
    if manifold.density:
        has_gradient = manifold.has_gradient
        gradients = (
            window.gradients if has_gradient else compute_gaussian_gradients(space, positions)
        )
        powers, gradients = fit_slack_powers(space, positions, slacks, gradients)
        if functions and constraints.matrices and not is_inactive:
            matrix_powers, gradients = fit_determinant_powers(
                space, functions.matrices, positions, gradients, deviations
            )
        gradients = gradients * ~find_heavy_tails(space, positions, slacks, gradients)
    if constraints.scalar_count:
        gradients += compute_constraint_gradients(constraints, positions, window.nonlinear_slacks)
    weights = np.where(np.abs(powers) > _MIN_POWER, np.maximum(1 + powers, 1), weights)
    barrier = space.sum_over_bounds(weights / typical_slacks**2)
    diagonal, factor = estimate_curvature(
        positions, gradients, deviations, space.dim, manifold.estimate_step_cost, barrier
    )
    # The gradients of a ring's two constraints cancel, and yet a step must resolve its curvature.
    rows = constraints.rows
    involved = rows.columns[(rows.values != 0) | (not policy.trusts_gradients)]
    # Nothing else in the metric shows how narrow a condition makes the target.
    involved = np.union1d(involved, manifold.find_condition_coordinates())
    min_diagonal = deviations[involved] ** -2.0 - np.sum(factor**2, axis=0)[involved]
    diagonal[involved] = np.maximum(diagonal[involved], min_diagonal)
    parameters = complete_parameters(
        space, weights, typical_slacks, deviations, diagonal, factor, powers < -_MIN_POWER
    )
    return parameters._replace(matrix_weights=1 + matrix_powers if matrix_powers.any() else None)


def estimate_weights(space: BarrierCoordinates, window: Window) -> Floats:
    """Lower the weights of bounds whose leverage stays small, such as duplicate or implied ones."""
    peak_leverage = window.leverage[1] / np.maximum(window.leverage[0], 1e-300)
    weights = np.minimum(_WEIGHT_PER_LEVERAGE * peak_leverage, 1.0)
    increases = np.maximum(_MIN_WEIGHT - weights, 0)
    return weights + increases / max(increases.sum() / (_MAX_ADDED_WEIGHT * space.dim), 1)


def estimate_from_probes(
    manifold: Manifold, rng: np.random.Generator, estimate_step_cost: Callable[[int], float]
) -> MetricParameters:
    """Estimate M from gradients at small random moves, for when there are too few draws."""
    space, metric, current = manifold.space, manifold.metric, manifold.plan.parameters
    count = min(count_required_samples(space.dim), max(MAX_TABLE_SIZE // space.size, 4))
    moves, gradients = probe_density(manifold, manifold.position[None], count, rng)
    deviations = np.maximum(moves.std(axis=0), 1e-100 * space.scale)
    barrier = space.sum_over_bounds(metric.bound_hessian)
    diagonal, factor = estimate_curvature(
        moves, gradients, deviations, space.dim, estimate_step_cost, barrier
    )
    # Where the density is locally linear, nothing else gives an unconstrained coordinate a scale.
    is_linear = (np.ptp(gradients, axis=0) == 0) & space.unconstrained
    diagonal[is_linear] = current.diagonal[is_linear]
    slacks = 1 / metric.inverse_slack
    # A coordinate that happens to be near its bound has a larger range than its moves from here.
    is_limited = barrier > diagonal + np.sum(factor**2, axis=0)
    deviations[is_limited] = np.maximum(deviations, space.scale)[is_limited]
    return complete_parameters(space, current.weights, slacks, deviations, diagonal, factor)
