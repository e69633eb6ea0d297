"""The choice between the barrier walk and the billiard, by the work that warm-up counts.

Each window runs one move, and records its cost. Until the barrier walk has run, it is credited with
its cost on an ideal target, so the billiard must prove itself against the walk at its best.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from pymc_geodesic.adaptation.constant_metric import (
    estimate_billiard_costs,
    estimate_fit_cost,
    fit_billiard,
    fit_billiard_locally,
)
from pymc_geodesic.adaptation.mass_matrix import adapt_metric_locally, move_to_typical_set
from pymc_geodesic.adaptation.schedule import Schedule
from pymc_geodesic.adaptation.step_size import choose_initial_step_size
from pymc_geodesic.adaptation.trajectory_length import INITIAL_LENGTH
from pymc_geodesic.adaptation.window import Window
from pymc_geodesic.common.equality import ComparedByValue
from pymc_geodesic.geometry.manifold import Manifold
from pymc_geodesic.geometry.probes import has_heavy_tail, has_singular_bound
from pymc_geodesic.kernels.geodesic import GeodesicKernel
from pymc_geodesic.metrics.planner import MetricPlan

Move = Literal["auto", "geodesic", "billiard"]

_MIN_SPEEDUP = 2.0
"""The barrier copes with more targets, so it is kept unless the billiard is this much cheaper."""
_IDEAL_CORRELATION = 0.5
"""That of either move's transitions on an easy target, with the noise of its estimate."""
_MIN_GEODESIC_COST = 15_000
"""In nanoseconds for a trajectory. Below it, the fixed cost of `pm.sample` dominates a call."""
TRIAL_DRAWS, _MAX_EARLY_SLOWDOWN = 100, 4.0
"""Earlier windows are noisy, so they end the billiard's trial only if it costs this many times the
ideal. The barrier walk then needs the remaining windows. A shorter warm-up has no trial."""


@dataclass(eq=False)
class MovePolicy(ComparedByValue):
    is_forced: bool
    """Whether the user asked for the billiard."""
    barrier_plan: MetricPlan
    """The latest one, to return to."""
    inactive_tuning: tuple[float, float]
    """The step size and the trajectory length of the move that is not in use."""
    geodesic_cost: float | None = None
    """The nanoseconds of a trajectory in the move's latest window, scaled up if it mixed slowly."""
    billiard_cost: float = 0.0
    cost_until_refit: float = 0.0
    """The nanoseconds of trajectories that must run before the billiard is fitted again. Refits
    then cost about as much as trajectories at most, and a poor fit is replaced sooner."""

    def begin_trial(self, manifold: Manifold, rng: np.random.Generator) -> None:
        """Fit a billiard, and keep it unless the fit predicts that reflections are too costly."""
        fit_billiard_locally(manifold, rng)
        if self.is_forced or not (potential := manifold.plan.parameters.potential):
            return
        # A trajectory has about half a reflection for each dimension that the bounds confine.
        dim, rank = manifold.space.dim, len(manifold.metric.low_rank_factor)
        cost = dim * (1 - potential.stiffness) / 2 * estimate_billiard_costs(manifold)[1]
        ideal_cost = estimate_ideal_cost(dim, manifold.estimate_step_cost(rank))
        if cost > _MAX_EARLY_SLOWDOWN * ideal_cost:
            self.billiard_cost = cost
            manifold.use_plan(self.barrier_plan)

    def adapt(
        self,
        kernel: GeodesicKernel,
        window: Window,
        schedule: Schedule,
        correlation: float,
        rng: np.random.Generator,
        *,
        is_gaussian: bool,
        is_transient: bool,
    ) -> None:
        """Choose the next window's move, and fit its metric if it is the billiard.

        ``correlation`` is that of the slowest quantity in ``window``.
        """
        manifold, tuning, was_billiard = kernel.manifold, kernel.tuning, kernel.manifold.is_billiard
        # A Gaussian that the fit reproduces mixes well under either move, and needs no new fit.
        if is_gaussian:
            step_count, correlation = INITIAL_LENGTH / tuning.step_size, _IDEAL_CORRELATION
        else:
            step_count = window.step_count / window.transitions
        cost = estimate_transition_cost(manifold, step_count, window)
        self.cost_until_refit -= cost * window.transitions
        # Only then is it known that the barrier walk would need the same low-rank factor.
        rank = is_gaussian * len(manifold.metric.low_rank_factor)
        ideal_cost = estimate_ideal_cost(manifold.space.dim, manifold.estimate_step_cost(rank))
        is_early = schedule.draws < TRIAL_DRAWS and schedule.has_later_update
        if not was_billiard:
            self.barrier_plan = manifold.plan
            # Without bounds both moves are alike on a hard target, and would differ only by noise.
            if manifold.space.bounded_count:
                self.geodesic_cost = cost * _compute_slowdown(correlation)
        elif not is_early or cost > _MAX_EARLY_SLOWDOWN * ideal_cost:
            self.billiard_cost = cost * _compute_slowdown(correlation)

        if self.is_forced or _MIN_SPEEDUP * self.billiard_cost < (self.geodesic_cost or ideal_cost):
            if is_transient:
                # Newton's method needs the barrier, and trajectories alone approach too slowly.
                manifold.use_plan(self.barrier_plan)
                adapt_metric_locally(manifold, rng)
                move_to_typical_set(manifold, rng)
                fit_billiard_locally(manifold, rng)
                self.cost_until_refit = 0.0
            elif not is_gaussian and (self.cost_until_refit <= 0 or not was_billiard):
                gradients = window.gradients if manifold.density else None
                fit_billiard(manifold, window.positions, gradients, rng)
                self.cost_until_refit = estimate_fit_cost(manifold)
        elif was_billiard:
            manifold.use_plan(self.barrier_plan)
            # Without leverages from a barrier, every bound keeps its whole weight.
            window.leverage[:] = 1
        if manifold.is_billiard != was_billiard:
            previous = tuning.step_size, tuning.length
            (tuning.step_size, tuning.length), self.inactive_tuning = self.inactive_tuning, previous


def should_try_billiard(manifold: Manifold, tune: int | None) -> bool:
    """``manifold`` has a barrier metric, only linear constraints, and a smooth density or none."""
    space, estimate_cost = manifold.space, manifold.estimate_step_cost
    return (
        (tune is None or tune >= TRIAL_DRAWS)
        and estimate_ideal_cost(space.dim, estimate_cost(0)) > _MIN_GEODESIC_COST
        # Without bounds a billiard saves only gradients, so they must be most of the work.
        and (space.bounded_count > 0 or estimate_cost(space.dim) < _MIN_SPEEDUP * estimate_cost(0))
        and not has_singular_bound(manifold)
        and not has_heavy_tail(manifold)
    )


def estimate_transition_cost(manifold: Manifold, step_count: float, window: Window) -> float:
    """Estimate the nanoseconds of ``step_count`` steps, with the reflection rate of ``window``."""
    if not manifold.is_billiard:
        return step_count * manifold.estimate_step_cost(len(manifold.metric.low_rank_factor))
    step_cost, reflection_cost = estimate_billiard_costs(manifold)
    step_cost += reflection_cost * window.reflection_count / max(window.step_count, 1)
    return step_count * step_cost


def estimate_ideal_cost(dim: int, step_cost: float) -> float:
    """Estimate the nanoseconds of the barrier walk's trajectory, if its metric fits perfectly."""
    return INITIAL_LENGTH / choose_initial_step_size(dim) * step_cost


def _compute_slowdown(correlation: float) -> float:
    """Return the factor by which ``correlation`` slows mixing, relative to an easy target."""
    return max((1 - _IDEAL_CORRELATION) / (1 - correlation), 1.0)
