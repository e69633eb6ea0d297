"""Estimate the log of an integral over a set, by bridge sampling along a tempering schedule.

The first stage is the reference, whose integral is 1, and the last is the target. A stage is
inserted wherever adjacent stages overlap too little. Further draws are then allocated to reach the
requested error at the minimum cost.
"""

import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
from rich.progress import Progress

from pymc_geodesic.adaptation.nonsmooth import choose_smoothness_policy
from pymc_geodesic.bridge_sampling.bridge import estimate_bridge
from pymc_geodesic.bridge_sampling.estimate import Estimate
from pymc_geodesic.bridge_sampling.pilot import require_same_distribution, run_pilot
from pymc_geodesic.bridge_sampling.reference import Reference, SlackScales
from pymc_geodesic.bridge_sampling.stages import Stage
from pymc_geodesic.common.arrays import Floats
from pymc_geodesic.common.errors import INTERNAL_FILE_PREFIXES, UnreliableError
from pymc_geodesic.common.progress import hide_progress_line
from pymc_geodesic.geometry.manifold import Manifold
from pymc_geodesic.geometry.target import Density, meets_conditions
from pymc_geodesic.initialization.manifold import get_planner
from pymc_geodesic.jit.threads import limit_blas_threads
from pymc_geodesic.kernels.protocol import Kernel
from pymc_geodesic.presolve import Reduced
from pymc_geodesic.sampling.chain import Chain
from pymc_geodesic.sampling.convergence import compute_ess
from pymc_geodesic.sampling.geodesic_factory import GeodesicFactory, start_warm

MAX_DIM = 2000
"""The Gaussian fit is dense, so its cost is cubic in the dimension."""
CHAIN_COUNT, _INITIAL_DRAWS = 4, 1000
_BRANCHED_CHAIN_TUNE, _NEW_CHAIN_TUNE = 60, 200
_MIN_OVERLAP = 0.06
"""Below this overlap another stage lowers the cost. Above it, the initial draws suffice."""
_FEASIBLE_FRACTION = 0.15
"""The fraction of a stage's draws that satisfy the next stage's nonlinear constraints."""
_BELOW_ONE = 1 - 1e-12
"""A stage excludes a violation equal to its relaxation, which a step function's slack attains."""
_MAX_STAGES = 80
_MIN_ESS, _MIN_ESS_PER_DRAW = 200, 1 / 500
"""A stage's error estimate is reliable from this ESS on. Below both values, it does not mix."""
_MAX_DRAWS = 20_000_000
_MAX_DIVERGENCE_RATE = 0.01


@dataclass(frozen=True)
class Integrand:
    name: str
    reduced: Reduced
    create_chain: Callable[[np.random.Generator, int], Chain]
    """Returns the warmed-up chain on the target that has the given index."""
    sign: int = 1
    """The sign of its log-integral in the sum: -1 if the integral is a divisor."""
    pilot: Floats | None = None
    """The user's draws of x from the target, not yet verified, shaped (chain, draw, variable)."""
    is_nonconvex: bool = False
    """Whether the chains may be in separate components, so that convergence must be checked."""


def require_error(error: Any) -> None:
    if not (isinstance(error, int | float | np.number) and 0 < error < np.inf):
        raise ValueError(f"error must be a positive number, not {error!r}.")


def estimate_log_integrals(
    integrands: Sequence[Integrand], error: float, rng: np.random.Generator, progressbar: bool
) -> Estimate:
    """Estimate the signed sum of the log-integrals, with a standard error of at most `error`."""
    require_error(error)
    if (dim := max((integrand.reduced.dim for integrand in integrands), default=0)) > MAX_DIM:
        raise ValueError(f"The set has {dim:,} dimensions, and the limit is {MAX_DIM:,}.")
    total = Estimate(0.0, 0.0)
    bar = Progress(disable=not progressbar)
    with limit_blas_threads(), ExitStack() as display:
        if progressbar:
            display.enter_context(hide_progress_line())
            display.enter_context(bar)
        for index, integrand in enumerate(integrands):
            task = bar.add_task(f"Estimating {integrand.name}", total=None)
            update_progress = partial(bar.update, task)
            error_budget = np.sqrt((error**2 - total.error**2) / (len(integrands) - index))
            estimate = _estimate_log_integral(integrand, error_budget, rng, update_progress)
            total += estimate if integrand.sign > 0 else -estimate
            update_progress(total=1, completed=1)
    return total


def warn_of_divergences(name: str, rate: float, manifold: Manifold) -> None:
    if rate > _MAX_DIVERGENCE_RATE and not choose_smoothness_policy(manifold).expects_divergences:
        warnings.warn(
            f"{rate:.0%} of the draws for {name} diverged. The estimate omits any mass that the "
            "chains could not reach, as in the neck of a funnel.",
            skip_file_prefixes=INTERNAL_FILE_PREFIXES,
        )


def _estimate_log_integral(
    integrand: Integrand,
    error: float,
    rng: np.random.Generator,
    update_progress: Callable[..., None],
) -> Estimate:
    chains = [integrand.create_chain(child, i) for i, child in enumerate(rng.spawn(CHAIN_COUNT))]
    if integrand.reduced.dim == 0:
        return Estimate(chains[0].step()["lp"], 0.0)
    schedule = _TemperingSchedule(integrand, chains, rng)
    while True:
        schedule.insert_stages()
        estimate, required_counts = schedule.compute_estimate(error)
        draw_counts = [stage.draw_count for stage in schedule.stages]
        if np.all(required_counts <= draw_counts):
            target_stage = schedule.stages[-1]
            rate = target_stage.divergence_count / target_stage.draw_count
            warn_of_divergences(integrand.name, rate, chains[0].kernel.manifold)
            return estimate
        if required_counts.max() > _MAX_DRAWS:
            raise UnreliableError(
                f"The standard error of {integrand.name} is {estimate.error:.2g}, and reaching "
                f"{error:.2g} would take over {_MAX_DRAWS:,} draws. Pass a larger `error`."
            )
        costs = np.array([stage.cost / stage.draw_count for stage in schedule.stages])
        total_cost = costs @ np.maximum(required_counts, draw_counts)
        update_progress(completed=costs @ draw_counts, total=total_cost)
        for stage, required in zip(schedule.stages, required_counts, strict=True):
            if required > (count := stage.draw_count):
                schedule.add_draws(stage, int(np.clip(required - count, count / 10, 2 * count)))


class _TemperingSchedule:
    """The stages from the reference to `integrand`, whose target `chains` sample."""

    def __init__(self, integrand: Integrand, chains: list[Chain], rng: np.random.Generator) -> None:
        self._name, self._rng = integrand.name, rng
        self._manifold = manifold = chains[0].kernel.manifold
        self._reduced, trace_draws = integrand.reduced, integrand.pilot
        pilot = run_pilot(self._name, chains, self._reduced, trace_draws, integrand.is_nonconvex)
        self._reference = Reference(self._reduced, manifold.target, pilot)
        self._slack_scales = self._estimate_slack_scales(pilot[:: len(pilot) // 100][:100])

        # Without a spawned generator, a set built from the same seed would have the draws as rows.
        draw_exactly = partial(self._reference.draw_points, rng=rng.spawn(1)[0])
        reference_stage, target_stage = Stage(0, np.inf, [], draw_exactly), Stage(1, 0, chains)
        self.stages = [reference_stage, target_stage]
        self.add_draws(reference_stage, _INITIAL_DRAWS)
        draws = self.add_draws(target_stage, _INITIAL_DRAWS, keep=trace_draws is not None)
        if trace_draws is not None:
            require_same_distribution(trace_draws, draws, self._compute_log_densities)

    def add_draws(self, stage: Stage, count: int, keep: bool = False) -> Floats:
        return stage.add_draws(count, len(self._manifold.space.offset), self._evaluate_points, keep)

    def insert_stages(self) -> None:
        """Insert stages until every adjacent pair overlaps sufficiently."""
        index = 0
        while index + 1 < len(self.stages):
            lower, upper = self.stages[index : index + 2]
            if (parameters := _choose_intermediate_stage(lower, upper)) is None:
                index += 1
                continue
            if len(self.stages) == _MAX_STAGES or parameters == (lower.power, lower.relaxation):
                raise UnreliableError(
                    f"No tempering schedule of at most {_MAX_STAGES} stages connects a Gaussian to "
                    f"{self._name}. It may be improper, or have a region that is far narrower than "
                    f"the rest{self._describe_conditions()}."
                )
            self.stages.insert(index + 1, self._create_stage(*parameters, upper))

    def compute_estimate(self, error: float) -> tuple[Estimate, Floats]:
        """Return the current estimate, and the draw count that each stage needs for `error`."""
        influences, value = [np.zeros(stage.log_weights.shape) for stage in self.stages], 0.0
        for index, (lower, upper) in enumerate(pairwise(self.stages)):
            forward, reverse = (stage.compute_log_ratios(lower, upper) for stage in (lower, upper))
            unweighted = estimate_bridge(forward, reverse)
            lower_ess = _compute_stage_ess(lower, unweighted.lower_influence)
            upper_ess = _compute_stage_ess(upper, unweighted.upper_influence)
            bridge = estimate_bridge(forward, reverse, lower_ess / upper_ess)
            value += bridge.log_ratio
            influences[index] += bridge.lower_influence
            influences[index + 1] += bridge.upper_influence

        draw_counts, costs = np.transpose([(stage.draw_count, stage.cost) for stage in self.stages])
        ess = np.array(list(map(_compute_stage_ess, self.stages, influences, strict=True)))
        if np.any(is_stuck := (ess < _MIN_ESS_PER_DRAW * draw_counts) & (ess < _MIN_ESS)):
            raise UnreliableError(
                f"The chains for {self._name} do not mix: the ESS is {ess[is_stuck][0]:.0f} after "
                f"{draw_counts[is_stuck][0]:,.0f} draws. It may have separate modes, or a funnel "
                "that needs a non-centred parameterisation."
            )
        variances = np.array([influence.var() for influence in influences]) / ess
        growth = _MIN_ESS / ess
        if variances.sum() > error**2:
            # This allocation minimises the cost for a given sum of variances.
            optimal = np.sqrt(variances / costs) * np.sqrt(variances * costs).sum() / error**2
            growth = np.maximum(growth, 1.03 * optimal)
        return Estimate(float(value), float(np.sqrt(variances.sum()))), draw_counts * growth

    def _describe_conditions(self) -> str:
        if not ((density := self._manifold.density) and density.conditions):
            return ""
        names = list(density.conditions.names[:3])
        return f", or have too many step functions among conditions such as {names}"

    def _estimate_slack_scales(self, draws: Floats) -> SlackScales:
        manifold, nonlinear, conditions = self._manifold, [], []
        positions = get_planner(self._reduced).space.to_position(draws)
        for x, position in zip(draws, positions, strict=True):
            nonlinear.append(manifold.constraints.evaluate_slacks(position))
            meets_conditions(manifold.target, x)
            conditions.append(manifold.target.condition_slacks.copy())
        medians = (np.nanmedian(np.abs(slacks), axis=0) for slacks in (nonlinear, conditions))
        # The slack of a step function may be zero throughout the set.
        return SlackScales(*(np.where(m > 0, np.minimum(m, 1e100), 1.0) for m in medians))

    def _compute_log_densities(self, x: Floats) -> Floats:
        positions = np.ascontiguousarray(self._manifold.space.to_position(x))
        return np.array([self._manifold.compute_log_density(row) for row in positions])

    def _evaluate_points(self, x: Floats) -> Floats:
        x = np.ascontiguousarray(x)
        return self._reference.evaluate_points(x, self._manifold.constraints, self._slack_scales)

    def _create_stage(self, power: float, relaxation: float, upper: Stage) -> Stage:
        """Create a stage whose chains continue those of `upper`, which satisfy its constraints."""
        shifts, condition_shifts = (relaxation * scales for scales in self._slack_scales)
        density = self._reference.build_tempered_density(
            power, self._manifold.density, _BELOW_ONE * condition_shifts
        )
        chains = [
            self._branch_chain(chain.kernel, density, shifts, rng)
            for chain, rng in zip(upper.chains, self._rng.spawn(CHAIN_COUNT), strict=True)
        ]
        self.add_draws(stage := Stage(power, relaxation, chains), _INITIAL_DRAWS)
        return stage

    def _branch_chain(
        self, kernel: Kernel, density: Density, shifts: Floats, rng: np.random.Generator
    ) -> Chain:
        """Return a tuned chain on `density`, with `shifts` added to the nonlinear slacks."""
        if (warm_start := kernel.get_warm_start()) is None:
            factory, tune = GeodesicFactory(self._reduced, density), _NEW_CHAIN_TUNE
            branch = factory.start(rng, tune, factory.initialize(rng, kernel.manifold.x))
        else:
            manifold, tune = kernel.manifold.copy_with_density(density), _BRANCHED_CHAIN_TUNE
            manifold.constraints.shift[:] = shifts
            branch = start_warm(manifold, warm_start, rng, tune)
        return Chain(branch, rng).warm_up(tune)


def _choose_intermediate_stage(lower: Stage, upper: Stage) -> tuple[float, float] | None:
    """Return the power and relaxation of a stage between the two, or None if none is needed."""
    forward = lower.compute_log_ratios(lower, upper)
    overlap = estimate_bridge(forward, upper.compute_log_ratios(lower, upper)).overlap
    if overlap >= _MIN_OVERLAP:
        return None
    violations = lower.violations[lower.violations < np.inf]
    if np.mean(violations < upper.relaxation) < 0.5:
        # A step function gives many draws the same violation, so take the next larger one.
        quantile = np.quantile(violations, _FEASIBLE_FRACTION, method="lower")
        if len(larger := violations[violations > quantile]):
            return 0.0, max(larger.min(), upper.relaxation)
    if not np.any(forward > -np.inf):
        return lower.power, lower.relaxation
    # No intermediate power recovers the draws at which the target density is zero.
    if overlap > _MIN_OVERLAP * np.mean(forward > -np.inf):
        return None
    return (lower.power + upper.power) / 2, 0.0


def _compute_stage_ess(stage: Stage, values: Floats) -> float:
    """Return the ESS of `values`, one for each draw of `stage`. Exact draws are independent."""
    if not stage.chains:
        return stage.draw_count
    return min(float(compute_ess(values[..., None])[0]), stage.draw_count)
