"""`GeodesicWalk` and `Polytope.sample`."""

import time
from collections.abc import Iterator
from functools import partial
from typing import Any
from unittest.mock import patch

import pymc as pm
from numba.core import event

import pymc_geodesic as pg
from benchmarks.measure import (
    CHAINS,
    Budget,
    Run,
    Timing,
    measure_cpu_time,
    run_seeds,
    summarize_run,
)
from benchmarks.polytopes import RawPolytope
from benchmarks.posteriors import Posterior
from benchmarks.samplers.pymc_timing import QUIET, format_divergences, join_notes, stack_variables
from pymc_geodesic.sampling.driver import ChainJob


class _SamplingClock(event.Listener):
    """CPU time outside Numba's compiler. A kernel compiles each branch when it first takes it."""

    def __init__(self) -> None:
        self._depth, self._pause_time, self._start_time = 0, 0.0, time.process_time()

    @property
    def seconds(self) -> float:
        return time.process_time() - self._start_time

    def on_start(self, _: event.Event) -> None:
        self._depth += 1
        if self._depth == 1:
            self._pause_time = time.process_time()

    def on_end(self, _: event.Event) -> None:
        self._depth -= 1
        if self._depth == 0:
            self._start_time += time.process_time() - self._pause_time


def sample_posterior(
    posterior: Posterior, seeds: range, budget: Budget, **step_options: Any
) -> Iterator[Run]:
    """Time ``pm.sample`` with ``GeodesicWalk(**step_options)``, together with its presolve."""

    def compile_step() -> pg.GeodesicWalk:
        model = posterior.build_constrained_model()
        step = pg.GeodesicWalk(model=model, **step_options)
        pm.sample(2, tune=2, chains=1, step=step, model=model, random_seed=0, **QUIET)
        return step

    def run_seed(seed: int) -> Run:
        idata, timing = _time_call(step, seed, budget)
        if idata is None:
            return summarize_run(posterior.polytope, None, timing, budget, "stopped in warm-up")
        draws = stack_variables(idata, posterior.names)
        return summarize_run(posterior.polytope, draws, timing, budget, _describe_trace(idata))

    step, compile_seconds = measure_cpu_time(compile_step)
    return run_seeds([run_seed], seeds, compile_seconds)


def _time_call(step: pg.GeodesicWalk, seed: int, budget: Budget) -> tuple[Any, Timing]:
    """Return the trace, or None if the time limit expired before every chain kept a draw."""
    advance, clock = ChainJob.advance, _SamplingClock()
    sampling_seconds, is_capped = 0.0, False

    # A callback would select PyMC's slow loop, so the batches of the fast loop are timed instead.
    def advance_with_timer(job: ChainJob, *arguments: Any) -> Any:
        nonlocal sampling_seconds, is_capped
        if is_capped := clock.seconds > budget.time_limit:
            raise KeyboardInterrupt  # PyMC's way to stop and keep the draws so far.
        is_tuning, start_seconds = job.is_tuning, clock.seconds
        result = advance(job, *arguments)
        sampling_seconds += 0.0 if is_tuning else clock.seconds - start_seconds
        return result

    # This repeats the presolve and discards what earlier calls cached, except the compiled density.
    step.problem = step.problem.restrict([])
    options = {"step": step, "model": step.problem.model, "random_seed": seed, **QUIET}
    try:
        with (
            patch.object(ChainJob, "advance", advance_with_timer),
            event.install_listener("numba:compiler_lock", clock),
        ):
            idata = pm.sample(budget.draws, tune=budget.tune, chains=CHAINS, **options)
    except KeyboardInterrupt, ValueError:
        if not is_capped:
            raise
        idata = None
    if not (sampling_seconds or is_capped):
        raise RuntimeError("pm.sample did not call ChainJob.advance, so its warm-up is not timed.")
    seconds = clock.seconds
    return idata, Timing(seconds, seconds - sampling_seconds, sampling_seconds, is_capped)


def _describe_trace(idata: Any) -> str:
    statistics = idata.sample_stats
    fraction = float(statistics["billiard"].mean())
    move = {0.0: "geodesic", 1.0: "billiard"}.get(fraction, f"{fraction:.0%} billiard")
    return join_notes(move, format_divergences(statistics["diverging"].values))


def sample_uniform(raw: RawPolytope, seeds: range, budget: Budget) -> Iterator[Run]:
    """Time `Polytope.sample` with its presolve. A call with one draw gives the fixed cost."""

    def time_call(draws: int, seed: int) -> tuple[Any, float]:
        sample = partial(pg.Polytope.sample, chains=CHAINS, random_seed=seed, **QUIET)
        return measure_cpu_time(lambda: sample(raw.presolve(), draws))

    def run_seed(seed: int) -> Run:
        (_, fixed_seconds), (trace, seconds) = time_call(1, seed), time_call(budget.draws, seed)
        timing = Timing(seconds, min(fixed_seconds, seconds), max(seconds - fixed_seconds, 0.0))
        draws, move = trace.posterior["x"].values, trace.posterior.attrs["move"]
        return summarize_run(raw, draws, timing, budget, move)

    _, compile_seconds = time_call(1, 0)
    return run_seeds([run_seed], seeds, compile_seconds)
