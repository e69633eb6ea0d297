"""The performance measure for every sampler: CPU seconds of a whole call to a target ESS."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from benchmarks.moments import Moments, find_varying_columns
from benchmarks.polytopes import RawPolytope, multiply_draws
from pymc_geodesic.common.arrays import Floats
from pymc_geodesic.sampling.convergence import MIN_DRAWS, Convergence, assess_convergence

TARGET_ESS = 1000
CHAINS = 4
_MIN_ESS_TO_EXTRAPOLATE = 40
_MAX_R_HAT_TO_EXTRAPOLATE = 1.2
"""Many chains that have not mixed have an ESS of about their number, so the ESS is not enough."""
_MIN_ESS_FOR_MOMENTS = 400
"""With fewer effective draws, the Monte Carlo errors are too unreliable for a comparison."""
_MAX_SECONDS_TO_REPEAT = 2.0
"""A first call loads code lazily, which is a significant part of a call shorter than this."""


@dataclass(frozen=True)
class Budget:
    """The length and the time limit of one sampler's run with one seed."""

    time_limit: float = 60.0
    """CPU seconds, without compilation, after which a run is stopped."""
    target_ess: int = TARGET_ESS
    draws: int = 1000
    """The kept draws in each of `CHAINS` chains."""
    tune: int | None = None
    """The warm-up draws in each chain of a PyMC model, or None for the sampler's default."""


@dataclass(frozen=True)
class Timing:
    """The CPU seconds of one call, without compilation."""

    seconds: float
    """The time that the call took."""
    fixed_seconds: float
    """Set-up and the warm-up of every chain, including chains that a capped run did not start."""
    sampling_seconds: float
    """The time that is proportional to the number of kept draws."""
    is_capped: bool = False


@dataclass(frozen=True)
class Run:
    """One sampler on one problem with one seed."""

    timing: Timing
    target_ess: int
    ess: float = 0.0
    r_hat: float | None = None
    moments: Moments | None = None
    compile_seconds: float = 0.0
    note: str = ""

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        moments = fields["moments"] and Moments.from_json(fields["moments"])
        return cls(**fields | {"timing": Timing(**fields["timing"]), "moments": moments})

    @property
    def is_lower_bound(self) -> bool:
        """Whether the ESS is too small to estimate, so that `seconds_to_target` is a bound."""
        return self.ess < _MIN_ESS_TO_EXTRAPOLATE or self.r_hat > _MAX_R_HAT_TO_EXTRAPOLATE

    @property
    def is_extrapolated(self) -> bool:
        return self.timing.is_capped or self.ess < self.target_ess

    @property
    def seconds_to_target(self) -> float:
        """The fixed cost in full, and the sampling time scaled to the target ESS."""
        scale = self.target_ess / max(self.ess, _MIN_ESS_TO_EXTRAPOLATE)
        return self.timing.fixed_seconds + scale * self.timing.sampling_seconds


def measure_cpu_time[T](work: Callable[[], T]) -> tuple[T, float]:
    """Return the result of ``work``, and the CPU seconds of all this process's threads."""
    start_time = time.process_time()
    return work(), time.process_time() - start_time


def assess_draws(
    polytope: RawPolytope, draws: Floats, max_columns: int | None = None
) -> Convergence:
    """Return the worst ESS and R-hat over the coordinates and slacks that are not constant.

    The slack of a bound needs no column, since it mixes as its coordinate does. With
    ``max_columns``, only that many evenly spaced columns are assessed.
    """
    columns = np.concatenate([draws, multiply_draws(polytope.A_ub, draws)], axis=2)
    indices = np.flatnonzero(find_varying_columns(columns))
    if len(indices) == 0:
        return Convergence(1.0, np.inf)
    stride = -(-len(indices) // max_columns) if max_columns else 1
    return assess_convergence(columns, indices[::stride])


def summarize_run(
    polytope: RawPolytope, draws: Floats | None, timing: Timing, budget: Budget, note: str = ""
) -> Run:
    """Assess ``draws``, which are None or shaped (chain, draw, coordinate)."""
    if draws is None or draws.shape[1] < MIN_DRAWS:
        return Run(timing, budget.target_ess, note=note)
    # A chain that has not mixed is slow to assess, and a few of its columns show that.
    run = Run(timing, budget.target_ess, *assess_draws(polytope, draws, max_columns=20), note=note)
    if run.is_lower_bound:
        return run
    ess, r_hat = assess_draws(polytope, draws)
    moments = Moments.build(draws) if ess >= _MIN_ESS_FOR_MOMENTS else None
    return Run(timing, budget.target_ess, ess, r_hat, moments, note=note)


def run_seeds(
    candidates: Sequence[Callable[[int], Run]], seeds: range, compile_seconds: float = 0.0
) -> Iterator[Run]:
    """Yield the fastest run of ``candidates`` for each seed. A short first call is repeated."""
    for seed in seeds:
        runs = [time_call(seed) for time_call in candidates]
        if seed == seeds[0] and runs[0].timing.seconds < _MAX_SECONDS_TO_REPEAT:
            runs[0] = candidates[0](seed)
        fastest = min(runs, key=lambda run: run.seconds_to_target)
        yield replace(fastest, compile_seconds=compile_seconds)
