"""`WarmUp`: a kernel that runs the schedule and applies the estimators to a geodesic kernel."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from pymc_geodesic.adaptation.collapse import MAX_COLLAPSED_WINDOWS, explain_collapse, has_collapsed
from pymc_geodesic.adaptation.constant_metric import is_fitted_gaussian
from pymc_geodesic.adaptation.curvature import count_distinct_rows
from pymc_geodesic.adaptation.inactive_constraints import InactivityPolicy
from pymc_geodesic.adaptation.jumps import Nonconvexity, estimate_jumps
from pymc_geodesic.adaptation.mass_matrix import (
    adapt_metric_locally,
    compute_relative_misfit,
    count_required_samples,
    estimate_from_draws,
    move_to_typical_set,
    try_metric,
)
from pymc_geodesic.adaptation.moves import (
    TRIAL_DRAWS,
    Move,
    MovePolicy,
    estimate_transition_cost,
    should_try_billiard,
)
from pymc_geodesic.adaptation.nonsmooth import (
    choose_smoothness_policy,
    limit_nonsmooth_trajectories,
)
from pymc_geodesic.adaptation.schedule import Schedule
from pymc_geodesic.adaptation.step_size import StepSizeAdapter
from pymc_geodesic.adaptation.trajectory_length import (
    choose_transition_count,
    estimate_correlation,
    estimate_length,
)
from pymc_geodesic.adaptation.transition import Adapters, advance_warm_up
from pymc_geodesic.adaptation.window import Window
from pymc_geodesic.common.arrays import Floats
from pymc_geodesic.common.equality import ComparedByValue
from pymc_geodesic.geometry.hamiltonian import compute_potential, compute_transient_threshold
from pymc_geodesic.geometry.rescaling import choose_rescale_factor
from pymc_geodesic.kernels.geodesic import GeodesicKernel, GeodesicState
from pymc_geodesic.kernels.output import Output
from pymc_geodesic.kernels.protocol import WarmStart
from pymc_geodesic.metrics.planner import MetricPlan

_MIN_DISTINCT_DRAWS = 4
"""With fewer there is no variance to estimate, and the step size must be too large."""
_SMALL_STEP_SIZE = 0.15
"""A step below this, over the fourth root of the dimension, was limited by the previous metric.
Without a new search it would not recover, as for a narrow Laplace density, which probes miss."""
_EXACT_MISFIT = 1e-3
"""A metric that predicts the gradients this much better than a diagonal needs no new probes."""
_JUMP_SWEEPS = 10
"""They run between windows and not within one, which must show a single component's shape."""


class Fallback(NamedTuple):
    """The parameters that were in use before the latest change of metric."""

    plan: MetricPlan
    step_size: float
    length: float


@dataclass(eq=False)
class WarmUpState(ComparedByValue):
    geodesic: GeodesicState
    schedule: Schedule
    adapters: Adapters
    inactivity: InactivityPolicy
    nonconvexity: Nonconvexity | None
    adapts_metric: bool
    transitions_per_draw: int
    transition_count: int = 0
    initial_potential: float = 0.0
    """The potential at the start of the current window."""
    fallback: Fallback | None = None
    is_only_step: bool = True
    """False once another step method has moved the chain or changed its density."""
    correlation: float = 0.0
    """The slowest quantity's lag-1 autocorrelation in the latest window, at the adapted length."""
    earlier_correlation: float = 0.0
    """That before the last change of metric, since one window often misses a slow quantity."""
    collapsed_window_count: int = 0
    """The consecutive windows that ended with a collapsed step size."""
    moves: MovePolicy | None = None
    """None if the move cannot change."""


class WarmUp:
    """A `Kernel` that adapts the tuning and the metric of ``geodesic``, and is not exact."""

    def __init__(self, geodesic: GeodesicKernel, state: WarmUpState) -> None:
        self.geodesic, self.state = geodesic, state
        self.manifold, self.statistic_names = geodesic.manifold, geodesic.statistic_names

    @classmethod
    def begin(
        cls,
        geodesic: GeodesicKernel,
        rng: np.random.Generator,
        *,
        tune: int | None,
        target_accept: float | None,
        adapts_metric: bool,
        transitions_per_draw: int,
        nonconvexity: Nonconvexity | None = None,
        move: Move = "geodesic",
    ) -> Self:
        """Start a warm-up of ``tune`` draws. Without ``target_accept`` the step size is fixed."""
        manifold, tuning = geodesic.manifold, geodesic.tuning
        step_size = StepSizeAdapter(target_accept=target_accept or 0)
        adapters = Adapters(
            window=Window.allocate(manifold.space, 0, has_density=False),
            step_size=step_size,
            smoothness=choose_smoothness_policy(manifold),
            adapts_step_size=target_accept is not None,
            transient_threshold=compute_transient_threshold(manifold.space.dim),
        )
        state = WarmUpState(
            geodesic.state,
            Schedule(tune),
            adapters,
            InactivityPolicy(manifold.has_gradient and adapters.smoothness.trusts_gradients),
            nonconvexity,
            adapts_metric,
            transitions_per_draw,
        )
        warm_up = cls(geodesic, state)
        if move == "billiard" or (move == "auto" and should_try_billiard(manifold, tune)):
            state.moves = MovePolicy(
                move == "billiard", manifold.plan, (tuning.step_size, tuning.length)
            )
            state.moves.begin_trial(manifold, rng)
        if manifold.density and adapts_metric and not manifold.is_billiard:
            adapt_metric_locally(manifold, rng)
        # The initial step size suits a uniform target, and a density may be far narrower.
        step_size.restart(search=manifold.density is not None, is_billiard=manifold.is_billiard)
        warm_up._adapt_jumps(manifold.x, rng)
        tuning.energy_origin = manifold.point.log_det / 2
        warm_up._open_window()
        return warm_up

    @property
    def transitions_per_draw(self) -> int:
        return self.state.transitions_per_draw

    def advance(self, max_count: int, rng: np.random.Generator, output: Output) -> int:
        geodesic, state, schedule = self.geodesic, self.state, self.state.schedule
        if state.transition_count == 0:
            self._approach_typical_set(rng)
        remaining = schedule.window_end * state.transitions_per_draw - state.transition_count
        normals = geodesic.draw_normals(min(max_count, remaining), rng)
        advance_warm_up(geodesic.trajectory, geodesic.tuning, state.adapters, normals, output)
        state.transition_count += len(normals)
        schedule.draws = state.transition_count // state.transitions_per_draw
        if len(normals) == remaining:
            self._close_window(rng)
            self._open_window()
        return len(normals)

    def notify_external_update(self) -> None:
        self.state.is_only_step = False

    def finish_adaptation(self) -> GeodesicKernel:
        manifold, tuning, state = self.manifold, self.geodesic.tuning, self.state
        if state.collapsed_window_count > 1:
            raise explain_collapse(manifold, tuning.step_size, state.adapters.window)
        if state.fallback and state.schedule.is_metric_recent:
            plan, tuning.step_size, tuning.length = state.fallback
            manifold.use_plan(plan)
        limit_nonsmooth_trajectories(manifold, tuning)
        # Among linear constraints a uniform target needs no more than the initial count.
        may_mix_slowly = manifold.density or manifold.constraint_functions
        if may_mix_slowly and state.adapts_metric and not tuning.fixed_step_count:
            length = tuning.length * tuning.length_factor
            step_count = np.clip(length / tuning.step_size, 1, tuning.max_step_count)
            cost = estimate_transition_cost(manifold, step_count, state.adapters.window)
            count = choose_transition_count(max(state.correlation, state.earlier_correlation), cost)
            tuning.transitions_per_draw = max(tuning.transitions_per_draw, count)
        return self.geodesic

    def get_warm_start(self) -> WarmStart | None:
        return self.geodesic.get_warm_start()

    def _open_window(self) -> None:
        manifold, state, schedule = self.manifold, self.state, self.state.schedule
        schedule.window_start, state.initial_potential = (
            schedule.draws,
            compute_potential(manifold.point),
        )
        state.adapters.window = Window.allocate(
            manifold.space,
            (schedule.window_end - schedule.window_start) * state.transitions_per_draw,
            has_density=manifold.density is not None,
            nonlinear_count=len(manifold.metric.nonlinear.slack),
        )

    def _close_window(self, rng: np.random.Generator) -> None:
        manifold, positions = self.manifold, self.state.adapters.window.positions
        self._require_progress()
        self._adapt_to_window(rng)
        space = manifold.space
        mean = space.offset + space.postsolve_map @ positions.mean(axis=0)
        factor = choose_rescale_factor(space, manifold.plan.parameters, positions)
        if factor != 1 and manifold.state.rescale_factor == 1:
            manifold.rescale(factor)
            self.geodesic.use_jumps(None)
            self.state.fallback = None
        self._adapt_jumps(mean, rng)

    def _approach_typical_set(self, rng: np.random.Generator) -> None:
        manifold = self.manifold
        is_possible = manifold.has_gradient and not manifold.has_inactive_constraints
        if is_possible and self.state.adapts_metric and not manifold.is_billiard:
            move_to_typical_set(manifold, rng)
            self.state.initial_potential = compute_potential(manifold.point)

    def _require_progress(self) -> None:
        state, step_size, adapters = self.state, self.geodesic.tuning.step_size, self.state.adapters
        is_collapsed = adapters.adapts_step_size and has_collapsed(step_size, state.adapts_metric)
        state.collapsed_window_count = is_collapsed * (state.collapsed_window_count + 1)
        if state.collapsed_window_count == MAX_COLLAPSED_WINDOWS:
            raise explain_collapse(self.manifold, step_size, adapters.window)

    def _adapt_to_window(self, rng: np.random.Generator) -> None:
        """Update the trajectory length and the metric, and restart the step size's adaptation."""
        manifold, state, tuning = self.manifold, self.state, self.geodesic.tuning
        space, plan, adapters = manifold.space, manifold.plan, state.adapters
        window, state.fallback = adapters.window, None
        if state.inactivity.should_reactivate(manifold, window):
            try_metric(manifold, plan.parameters, is_inactive=False)
            adapters.step_size.restart(search=False)
            return
        if (distinct_count := count_distinct_rows(window.positions)) < _MIN_DISTINCT_DRAWS:
            adapters.step_size.restart(search=True, is_billiard=manifold.is_billiard)
            return
        fallback = Fallback(plan, tuning.step_size, tuning.length)
        gain = state.initial_potential - compute_potential(manifold.point)
        # Such a window shows the approach to the target, and not the target's shape.
        is_transient = gain > adapters.transient_threshold
        is_gaussian, potential = is_fitted_gaussian(manifold, window), plan.parameters.potential
        if is_gaussian and potential and potential.stiffness == 1:
            # The flow is exact, and a quarter period decorrelates every direction.
            tuning.length, state.correlation = np.pi / 2, 0.0
        elif not is_transient:
            self._adapt_length()
        if not (state.adapts_metric and state.schedule.can_update_metric):
            return

        if moves := state.moves:
            arguments = self.geodesic, window, state.schedule, state.correlation, rng
            moves.adapt(*arguments, is_gaussian=is_gaussian, is_transient=is_transient)
        if not manifold.is_billiard:
            self._adapt_barrier_metric(is_transient, distinct_count, rng)
        state.fallback = fallback
        search = is_transient or tuning.step_size < _SMALL_STEP_SIZE / space.dim**0.25
        adapters.step_size.restart(search=search, is_billiard=manifold.is_billiard)

    def _adapt_barrier_metric(
        self, is_transient: bool, distinct_count: int, rng: np.random.Generator
    ) -> None:
        """Use probes if the draws are too few, unless they refute the previous probes' metric."""
        manifold, adapters, misfit = self.manifold, self.state.adapters, np.inf
        if manifold.has_gradient and not is_transient and self._lacks_draws(distinct_count):
            misfit = compute_relative_misfit(manifold, adapters.window)
        if misfit < _EXACT_MISFIT:
            return
        if manifold.has_gradient and (is_transient or misfit < 1):
            adapt_metric_locally(manifold, rng)
            self._approach_typical_set(rng)
        else:
            is_inactive = self.state.inactivity.should_deactivate(manifold, adapters.window)
            parameters = estimate_from_draws(
                manifold, adapters.window, adapters.smoothness, is_inactive=is_inactive
            )
            try_metric(manifold, parameters, is_inactive=is_inactive)

    def _adapt_length(self) -> None:
        tuning, state, window = self.geodesic.tuning, self.state, self.state.adapters.window
        # No transition removes the correlation that another step method causes.
        state.correlation = estimate_correlation(window) if state.is_only_step else 0.0
        if state.schedule.can_update_metric and state.schedule.draws > TRIAL_DRAWS:
            state.earlier_correlation = state.correlation
        if tuning.fixed_step_count or not (length := estimate_length(window)):
            return
        previous_length, tuning.length = tuning.length * tuning.length_factor, length
        if tuning.length_factor < 1:
            tuning.length_factor = min(previous_length / length, 1)
        state.correlation **= length * tuning.length_factor / previous_length

    def _lacks_draws(self, distinct_count: int) -> bool:
        """Return whether probes would estimate the low-rank factor better than the draws."""
        manifold = self.manifold
        coupled_count = int(manifold.plan.parameters.low_rank_factor.any(axis=0).sum())
        # Probes see only the density, and would lose what nonlinear constraints add to M.
        if coupled_count == 0 or len(manifold.metric.nonlinear.slack):
            return False
        return distinct_count < count_required_samples(min(coupled_count, manifold.space.dim))

    def _adapt_jumps(self, typical_x: Floats, rng: np.random.Generator) -> None:
        if nonconvexity := self.state.nonconvexity:
            self.geodesic.use_jumps(estimate_jumps(self.manifold, nonconvexity, typical_x, rng))
            if sampler := self.geodesic.jump_sampler:
                sampler.run_sweeps(rng, _JUMP_SWEEPS)
