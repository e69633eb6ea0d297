"""Run a peer that has no warm-up, with thinning that increases until its draws mix."""

import math
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, Protocol

import numpy as np

from benchmarks.measure import (
    CHAINS,
    Budget,
    Run,
    Timing,
    assess_draws,
    measure_cpu_time,
    run_seeds,
    summarize_run,
)
from benchmarks.polytopes import RawPolytope
from pymc_geodesic.common.arrays import Floats

type Advance = Callable[[int, int], Floats]
"""Continue each chain by a number of draws with a thinning, and return those draws."""

_BURN_IN = 0.1
_MIN_ESS_PER_DRAW = 0.25
"""Thinning stops at this efficiency. More would discard information that the peer paid for."""
_MAX_THINNING_GROWTH = 8
_BATCH_SECONDS = 0.25


class PeerSettings(Protocol):
    """One configuration of a peer. Its `str` is shown in the table."""

    chain_count: int
    thinning: int
    """The initial thinning."""

    def prepare(self, problem: Any) -> Callable[[int], Advance]:
        """Do the uncharged set-up, and return a function that starts the chains for a seed."""


def sample_fastest(
    problem: Any, seeds: range, budget: Budget, *, candidates: Sequence[PeerSettings]
) -> Iterator[Run]:
    """Yield the fastest of ``candidates`` for each seed."""
    polytope = problem if isinstance(problem, RawPolytope) else problem.polytope
    runners = [
        partial(_run_chains, polytope, settings, settings.prepare(problem), budget)
        for settings in candidates
    ]
    return run_seeds(runners, seeds)


def _run_chains(
    polytope: RawPolytope,
    settings: PeerSettings,
    start_chains: Callable[[int], Advance],
    budget: Budget,
    seed: int,
) -> Run:
    advance, set_up_seconds = measure_cpu_time(lambda: start_chains(seed))
    length = math.ceil(CHAINS * budget.draws / settings.chain_count / (1 - _BURN_IN))
    draws, thinning = np.empty((settings.chain_count, 0, polytope.size)), settings.thinning
    seconds = 0.0
    while True:
        new_draws, new_seconds = _draw_batches(
            advance, length - draws.shape[1], thinning, budget.time_limit - seconds
        )
        draws, seconds = np.concatenate([draws, *new_draws], axis=1), seconds + new_seconds
        kept = draws[:, int(_BURN_IN * draws.shape[1]) :]
        if is_capped := draws.shape[1] < length:
            break
        ess = assess_draws(polytope, kept, max_columns=50).ess
        growth = math.ceil(_MIN_ESS_PER_DRAW * CHAINS * budget.draws / ess)
        if growth == 1:
            break
        growth = min(growth, _MAX_THINNING_GROWTH)
        draws, thinning = draws[:, (length - 1) % growth :: growth], thinning * growth
    timing = Timing(set_up_seconds + seconds, set_up_seconds, seconds, is_capped)
    return summarize_run(polytope, kept, timing, budget, f"{settings}, thinning {thinning:,}")


def _draw_batches(
    advance: Advance, count: int, thinning: int, time_limit: float
) -> tuple[list[Floats], float]:
    """Return batches with ``count`` draws in all, or fewer after ``time_limit``, and their time."""
    batches, batch_size, start_time = [], 1, time.process_time()
    with suppress(TimeoutError), _limit_cpu_time(time_limit + _BATCH_SECONDS):
        while count > 0 and time.process_time() - start_time < time_limit:
            batch_start_time = time.process_time()
            batches.append(advance(min(batch_size, count), thinning))
            count -= batch_size
            if time.process_time() - batch_start_time < _BATCH_SECONDS / 4:
                batch_size *= 4
    return batches, time.process_time() - start_time


@contextmanager
def _limit_cpu_time(seconds: float) -> Iterator[None]:
    """Raise `TimeoutError` after ``seconds`` of CPU time, since one draw can take minutes."""

    def raise_timeout(*_: Any) -> None:
        raise TimeoutError

    signal.signal(signal.SIGPROF, raise_timeout)
    signal.setitimer(signal.ITIMER_PROF, max(seconds, _BATCH_SECONDS))
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
