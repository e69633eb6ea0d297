"""Fit a billiard's constant metric and harmonic potential to a density within linear constraints.

The density's curvature comes from draws or probes, and that of the bounds from expectation
propagation.
"""

from functools import partial

import numpy as np
from scipy import linalg

from pymc_geodesic.adaptation.curvature import (
    count_distinct_rows,
    count_full_rank_samples,
    estimate_curvature,
    solve_geometric_mean,
)
from pymc_geodesic.adaptation.mass_matrix import count_required_samples
from pymc_geodesic.adaptation.preconditioner import fit_preconditioner
from pymc_geodesic.adaptation.tails import compute_deviations
from pymc_geodesic.adaptation.window import Window
from pymc_geodesic.common.arrays import Floats
from pymc_geodesic.common.memo import LatestResult
from pymc_geodesic.geometry.hamiltonian import compute_transient_threshold
from pymc_geodesic.geometry.manifold import Manifold
from pymc_geodesic.geometry.probes import has_linear_gradient, probe_density
from pymc_geodesic.initialization.manifold import build_manifold
from pymc_geodesic.integrators.reflective import MAX_TABULATED_SIZE
from pymc_geodesic.metrics import costs
from pymc_geodesic.metrics.barrier import (
    apply_mass_matrix,
    factor_metric,
    solve_metric,
)
from pymc_geodesic.metrics.parameters import HarmonicPotential, complete_parameters
from pymc_geodesic.metrics.planner import MetricPlan

_MAX_FULL_RANK_DIM = 2000
"""Beyond it, the cubic cost of fitting a dense curvature exceeds that of sampling."""
_MAX_FULL_RANK_COST = 4
"""A dense curvature is fitted unless it makes a step this many times as costly."""
_MIN_SAMPLES = 16
"""Enough for a diagonal curvature."""
_NEGLIGIBLE_FRACTION = 1e-4
"""Of a precision. It keeps the metric definite, and affects no step."""
_STEP_COUNT_FACTOR = 2.5
"""Measured on Gaussians at an acceptance rate of 0.8."""
_FIT_STEPS_PER_RANK = 4
"""A dense fit takes as long as this many steps for each row of its factor, in 500 dimensions."""
_RIDGE = 1e-11
"""Relative to the Gram matrix of standardised probes, and far above its round-off."""
_MAX_SQUARED_RESIDUAL = 0.1
"""A smaller error in the predicted gradient, in the metric, affects no step."""
_GAUSSIAN_PLANS: LatestResult[MetricPlan] = LatestResult()


def fit_billiard_locally(manifold: Manifold, rng: np.random.Generator) -> None:
    """Fit a billiard without any draws, and move a distant chain to the fitted mean.

    A Gaussian gives the same fit everywhere, so all chains share one from the set's centre.
    """

    def fit_at_centre() -> MetricPlan:
        central = build_manifold(planner, planner.space.centre, density, needs_mass=True)
        fit_billiard(
            central, central.position[None], None, np.random.default_rng(0), is_gaussian=True
        )
        return central.plan

    planner, density = manifold.planner, manifold.density
    if has_linear_gradient(manifold):
        key = density and (manifold.target.address, density.data.copy())
        if (plan := _GAUSSIAN_PLANS.get(planner, key, fit_at_centre)).parameters.potential:
            manifold.use_plan(plan)
    else:
        fit_billiard(manifold, manifold.position[None], None, rng)
    if potential := manifold.plan.parameters.potential:
        gain = manifold.compute_log_density(potential.centre) - manifold.point.log_density
        if gain > compute_transient_threshold(manifold.space.dim):
            manifold.position[:] = potential.centre
            manifold.evaluate()


def fit_billiard(
    manifold: Manifold,
    positions: Floats,
    gradients: Floats | None,
    rng: np.random.Generator,
    *,
    is_gaussian: bool = False,
) -> None:
    """Make ``manifold`` a billiard that fits ``positions``, or keep its plan if that fails.

    Without their ``gradients`` the positions are not typical draws, so the potential is centred on
    the fitted mean and not on theirs.
    """
    space, previous = manifold.space, manifold.plan
    origin = positions.mean(axis=0)
    gradient = manifold.point.gradient.copy() if gradients is None else gradients.mean(axis=0)
    diagonal, factor, spread = _estimate_density_curvature(
        manifold, positions, gradients, rng, is_gaussian
    )
    # Nothing but its spread gives a scale to a coordinate in which the density is linear.
    is_linear = space.unconstrained & (diagonal == 0) & ~factor.any(axis=0)
    weights, slacks = np.ones(len(space.bound_coordinates)), space.compute_slacks(origin)
    spread = np.where(is_linear, spread, spread / np.sqrt(_NEGLIGIBLE_FRACTION))
    parameters = complete_parameters(space, weights, slacks, spread, diagonal, factor)
    if manifold.use_metric(parameters):
        metric = manifold.metric
        fit = fit_preconditioner(space, metric, origin, gradient)
        centre = fit.mean if fit and gradients is None else origin
        total = fit.hessian_diagonal if fit else parameters.scale**-2.0
        # At one point the curvature may vanish in some direction, which only the sites then limit.
        needs_sites = gradients is None and not is_gaussian
        sites, stiffness = _choose_sites(manifold, diagonal, total, needs_sites=needs_sites)
        metric.diagonal = diagonal
        apply_mass_matrix(metric, origin - centre, force := np.empty(space.size))
        potential = HarmonicPotential(centre, force + gradient, stiffness, sites)
        parameters = parameters._replace(
            weights=0 * weights, diagonal=diagonal + sites, scale=total**-0.5, potential=potential
        )
        manifold.use_plan(manifold.plan._replace(parameters=parameters))
        if manifold.metric.keeps_factor:
            return
    manifold.use_plan(previous)


def _choose_sites(
    manifold: Manifold, diagonal: Floats, total: Floats, *, needs_sites: bool
) -> tuple[Floats, float]:
    """Return what the bounds add to the density's ``diagonal``, and the resulting stiffness.

    With the sites of expectation propagation, ``total - diagonal``, the metric fits the target and
    there are few reflections. Without them the potential fits the density and there are few steps.
    """
    space, metric, bounded = manifold.space, manifold.metric, slice(manifold.space.bounded_count)

    def factor_with(sites: Floats) -> Floats:
        metric.hessian_diagonal[:] = diagonal + sites
        return metric.variance[bounded].copy() if factor_metric(metric) else np.inf + sites[bounded]

    sites, no_sites = total - diagonal, total - diagonal
    no_sites[bounded] *= _NEGLIGIBLE_FRACTION
    variance = factor_with(sites)
    leverage = sites[bounded] * variance
    stiffness = float(np.clip(1 - leverage.sum() / space.dim, 0, 1))
    if needs_sites:
        return sites, stiffness
    # A bound is hit at a rate that is proportional to its leverage and to the speed towards it.
    reflection_count = leverage.sum() / 2
    added_count = leverage @ np.sqrt(factor_with(no_sites) / variance) / 2 - reflection_count
    # Each reflection adds an energy error that is proportional to the residual force and the step.
    step_count = _STEP_COUNT_FACTOR * np.sqrt(reflection_count * stiffness * (1 - stiffness))
    step_cost, reflection_cost = estimate_billiard_costs(manifold)
    if added_count * reflection_cost < step_count * step_cost:
        return no_sites, 1.0
    return sites, stiffness


def estimate_billiard_costs(manifold: Manifold) -> tuple[float, float]:
    """Estimate the nanoseconds of a step and of a reflection, on the current back ends."""
    space, plan, density = manifold.space, manifold.plan, manifold.density
    rank = len(plan.parameters.low_rank_factor)
    solve_cost = manifold.planner.estimate_constant_step_cost(rank, 0)
    width = space.size if plan.is_single_block else space.bounded_count
    miss_rate = max(1 - MAX_TABULATED_SIZE**2 / max(space.bounded_count * width, 1), 0)
    return (
        manifold.planner.estimate_constant_step_cost(rank, density.cost if density else 0),
        costs.estimate_harmonic_reflection_cost(width) + miss_rate * solve_cost,
    )


def estimate_fit_cost(manifold: Manifold) -> float:
    """Estimate the nanoseconds of the probes and decompositions for a fit like the current one."""
    rank = len(manifold.plan.parameters.low_rank_factor)
    return _FIT_STEPS_PER_RANK * rank * estimate_billiard_costs(manifold)[0]


def _estimate_density_curvature(
    manifold: Manifold,
    positions: Floats,
    gradients: Floats | None,
    rng: np.random.Generator,
    is_gaussian: bool,
) -> tuple[Floats, Floats, Floats]:
    """Return the density's curvature as a diagonal and a factor, and the spread of its samples."""
    space, density = manifold.space, manifold.density
    moves, changes = probe_density(manifold, positions[-1:], 2, rng)
    estimate_cost = partial(
        manifold.planner.estimate_constant_step_cost, gradient_flops=density.cost if density else 0
    )
    count, is_full_rank = _MIN_SAMPLES, False
    if not np.allclose(changes[0] * moves[1], changes[1] * moves[0], rtol=0.1, atol=0):
        is_cheap = estimate_cost(space.dim) < _MAX_FULL_RANK_COST * estimate_cost(0)
        is_full_rank = is_cheap and space.dim <= _MAX_FULL_RANK_DIM
        count = (count_full_rank_samples if is_full_rank else count_required_samples)(space.dim)
    if gradients is not None and count_distinct_rows(positions) >= count:
        moves, changes = positions, gradients
    else:
        origins = positions[:: -(-len(positions) // _MIN_SAMPLES)]
        moves, changes = probe_density(manifold, origins, max(count, _MIN_SAMPLES), rng)
    spread = compute_deviations(moves, space)
    if is_full_rank:
        support = np.flatnonzero(np.ptp(changes, axis=0))
        moves = ((moves - moves.mean(axis=0)) / spread)[:, support]
        changes = ((changes - changes.mean(axis=0)) * spread)[:, support]
        if is_gaussian:
            root = _solve_for_hessian_root(moves, changes)
        else:
            root = np.matmul(*solve_geometric_mean(moves, changes)[:2])
        diagonal, factor = np.zeros(space.size), np.zeros((len(root), space.size))
        factor[:, support] = root / spread[support]
    else:
        diagonal, factor = estimate_curvature(moves, changes, spread, space.dim, estimate_cost)
    return diagonal, factor, spread


def _solve_for_hessian_root(moves: Floats, changes: Floats) -> Floats:
    """Return U with ``changes = -moves Uᵀ U``, by Cholesky factors alone."""
    gram = moves.T @ moves
    # With equalities the moves span only a subspace, and both solves project onto it.
    factor = linalg.cho_factor(gram + _RIDGE * len(moves) * np.eye(len(gram)))
    hessian = linalg.cho_solve(factor, gram @ linalg.cho_solve(factor, -moves.T @ changes).T)
    root, pivots, rank, _ = linalg.lapack.dpstrf((hessian + hessian.T) / 2)
    return np.triu(root)[:rank, np.argsort(pivots)]


def is_fitted_gaussian(manifold: Manifold, window: Window) -> bool:
    """Return whether there is a billiard whose fit predicts the last gradients of ``window``."""
    if (potential := manifold.plan.parameters.potential) is None or window.undefined_count:
        return False
    force, response = np.zeros((2, manifold.space.size))
    for position, gradient in zip(window.positions[-4:], window.gradients[-4:], strict=False):
        offset = position - potential.centre
        apply_mass_matrix(manifold.metric, offset, force)
        force += gradient - potential.force - potential.site_precision * offset
        solve_metric(manifold.metric, force, response)
        if not force @ response < _MAX_SQUARED_RESIDUAL:
            return False
    return True
