"""Uniform draws from a polytope, with no model to compile."""

import os
import time
import warnings
from concurrent.futures import Executor
from contextlib import nullcontext
from typing import Any, get_args

import numpy as np
from rich.progress import Progress

from pymc_geodesic.adaptation.moves import Move
from pymc_geodesic.common.arrays import Floats
from pymc_geodesic.common.counts import require_count
from pymc_geodesic.common.memory import get_memory_limit, require_memory
from pymc_geodesic.common.progress import hide_progress_line, report_progress
from pymc_geodesic.jit.threads import limit_blas_threads
from pymc_geodesic.kernels.output import STATISTICS_ROW
from pymc_geodesic.linalg import csr
from pymc_geodesic.presolve import Constraints, Reduced
from pymc_geodesic.sampling.convergence import (
    MAX_R_HAT,
    MIN_DRAWS,
    MIN_ESS_PER_CHAIN,
    Convergence,
    assess_convergence,
)
from pymc_geodesic.sampling.driver import ChainJob, DrawStore, Driver
from pymc_geodesic.sampling.feasibility import Feasibility
from pymc_geodesic.sampling.product import select_product_kernel
from pymc_geodesic.sampling.traces import make_trace

_TUNE_LENGTH, _TUNE_LENGTH_WITH_CAPS = 100, 1000
"""Linear constraints need only their barrier weights adapted. A cap also needs the mass matrix."""
_SCREENED_DRAWS = 500
"""For each chain. Independent draws of this length pass the convergence check with a margin."""


def sample_uniform(
    constraints: Constraints,
    reduced: Reduced,
    draws: int | None,
    *,
    chains: int,
    tune: int | None,
    thin: int,
    cores: int | None,
    random_seed: Any,
    min_ess: float | None,
    executor: Executor | None,
    progressbar: bool,
    compute_convergence_checks: bool,
    move: Move,
) -> Any:
    """See ``Polytope.sample``."""
    _require_counts(draws=draws, chains=chains, thin=thin, cores=cores)
    _require_counts(minimum=0, tune=tune)
    if min_ess is not None and not 0 < min_ess < np.inf:
        raise ValueError(f"min_ess must be a positive number, not {min_ess!r}")
    if move not in get_args(Move):
        raise ValueError(f"move must be one of {get_args(Move)}, not {move!r}")
    draw_count = draws or (max(50, int(1.5 * min_ess / chains)) if min_ess else 1000)
    bytes_per_draw = chains * (8.0 * len(reduced.offset) + STATISTICS_ROW.itemsize)
    require_memory(draw_count * bytes_per_draw, "the draws", "Reduce draws=, and raise thin=.")

    rngs = np.random.default_rng(np.random.default_rng(random_seed).integers(2**63)).spawn(chains)
    thread_count, start_time = min(cores or os.cpu_count() or 1, chains), time.perf_counter()
    with limit_blas_threads(), report_progress("Planning the linear algebra"):
        factory = select_product_kernel(reduced, move)
    if tune is None:
        tune = choose_tune_length(constraints) // factory.transitions_per_tuning_draw
    feasibility = Feasibility(constraints, reduced)
    jobs = [ChainJob(factory, rng, tune, thin) for rng in rngs]
    store, bar = DrawStore(chains, len(reduced.offset), tune), Progress(disable=not progressbar)
    task = bar.add_task("Warming up", total=chains * (tune + draw_count))
    try:
        with (
            hide_progress_line(),
            bar if progressbar else nullcontext(),
            Driver(jobs, thread_count, executor) as driver,
        ):
            while draw_count > min(store.counts):
                store.reserve(draw_count)
                bar.update(task, total=chains * (tune + draw_count))
                for batch in driver.run_batches(tune + draw_count):
                    if batch.start >= tune:
                        feasibility.require_feasible(batch.draws)
                    # Any remaining violation of a bound is round-off.
                    store.record(batch, (constraints.lb, constraints.ub))
                    description = f"Sampling {chains} chains" if any(store.counts) else None
                    bar.update(task, advance=len(batch.draws), description=description)
                if min_ess:
                    convergence = _assess_draws(constraints, reduced, store.draws)
                    draw_count = _choose_draw_count(
                        draw_count, convergence, min_ess, bytes_per_draw
                    )
    except KeyboardInterrupt:
        if (draw_count := min(store.counts)) == 0:
            raise
        warnings.warn(f"Interrupted: returning {draw_count} draws per chain.", stacklevel=3)
        min_ess = None
    kept, stats = store.draws[:, :draw_count], store.statistics[:, :draw_count]
    if compute_convergence_checks:
        _warn_of_divergences(stats)
        if not min_ess and not _passes_when_thinned(constraints, reduced, kept):
            _warn_of_slow_mixing(_assess_draws(constraints, reduced, kept), *stats.shape)
    return make_trace(
        kept,
        constraints.names,
        {name: stats[name].copy() for name in factory.statistic_names},
        {
            "sampling_time": time.perf_counter() - start_time,
            "tuning_steps": tune,
            "move": factory.name,
        },
    )


def choose_tune_length(constraints: Constraints) -> int:
    return _TUNE_LENGTH_WITH_CAPS if constraints.caps else _TUNE_LENGTH


def _require_counts(minimum: int = 1, **counts: int | None) -> None:
    for name, count in counts.items():
        if count is not None:
            require_count(name, count, minimum)


@report_progress("Checking convergence")
def _assess_draws(constraints: Constraints, reduced: Reduced, draws: Floats) -> Convergence:
    """Assess the coordinates and the slacks, which can stay constant while the coordinates mix."""
    # A multiple of a reduced variable has that variable's ranks.
    is_distinct = np.diff(reduced.postsolve_map.indptr) > 1
    is_distinct[reduced.restriction.indices] = True
    results = [assess_convergence(draws, np.flatnonzero(is_distinct))]
    if constraints.A_ub.shape[0] == 0 and not constraints.caps:
        return results[0]
    points, shape = draws.reshape(-1, draws.shape[2]), (*draws.shape[:2], -1)
    columns = np.ascontiguousarray(points.T)
    round_off = 1e-11 * (abs(constraints.A_ub) @ np.abs(points).max(axis=0))
    for rows in csr.split_rows(constraints.A_ub, len(points)):
        values = (constraints.A_ub[rows] @ columns).T
        varying = np.flatnonzero(np.ptp(values, axis=0) > round_off[rows])
        results.append(assess_convergence(values.reshape(shape), varying))
    if caps := constraints.caps:
        results.append(assess_convergence(caps.compute_slacks(points).reshape(shape)))
    return Convergence(min(each.ess for each in results), max(each.r_hat for each in results))


def _passes_when_thinned(constraints: Constraints, reduced: Reduced, draws: Floats) -> bool:
    """Thinning cannot raise the ESS, and ranking all draws takes longer than making them."""
    if (stride := draws.shape[1] // _SCREENED_DRAWS) < 2:
        return False
    return _assess_draws(constraints, reduced, draws[:, ::stride]).passes_with_margin(len(draws))


def _warn_of_divergences(stats: np.ndarray) -> None:
    if count := int(stats["diverging"].sum()):
        warnings.warn(
            f"There were {count} divergences after tuning. Raise tune=; if they remain, a part of "
            "the set may be too thin for double precision, and is visited too seldom.",
            stacklevel=4,
        )


def _warn_of_slow_mixing(convergence: Convergence, chains: int, draws: int) -> None:
    # In a run that is too short for PyMC's thresholds, only an R-hat beyond its sampling error is
    # informative.
    is_short = draws < MIN_ESS_PER_CHAIN
    if draws >= MIN_DRAWS and convergence.r_hat > (
        1 + MIN_DRAWS / draws if is_short else MAX_R_HAT
    ):
        description = f"R-hat is {convergence.r_hat:.3f}"
    elif not is_short and convergence.ess < MIN_ESS_PER_CHAIN * chains:
        description = f"The ESS is {convergence.ess:.0f}, under {MIN_ESS_PER_CHAIN} for each chain,"
    else:
        return
    warnings.warn(
        f"{description} for the worst coordinate or slack, so the chains may not have converged. "
        "Pass min_ess= to sample until they have.",
        stacklevel=4,
    )


def _choose_draw_count(
    draws: int, convergence: Convergence, min_ess: float, bytes_per_draw: float
) -> int:
    """Return the number of draws for each chain at the next check, or ``draws`` to stop."""
    # Below an ESS of 400, R-hat is too noisy to be held to 1.01.
    excess = (convergence.r_hat - 1) / (0.01 if min_ess >= 400 else 0.05)
    shortfall = max(min_ess / convergence.ess, excess)
    if shortfall <= 1:
        return draws
    # The minimum of many noisy ESS estimates is biased low in a short run, so it grows faster than
    # the number of draws.
    new_count = int(draws * min(max(shortfall**0.6, 1.15), 3.0)) + 1
    if 2 * new_count * bytes_per_draw > get_memory_limit():
        warnings.warn(
            f"Stopped at an ESS of {convergence.ess:.0f} and an R-hat of "
            f"{convergence.r_hat:.3f}: more draws would not fit in memory. Use a larger thin=.",
            stacklevel=4,
        )
        return draws
    return new_count
