"""PyMC's NUTS and nutpie, with their default warm-up."""

import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from benchmarks.measure import CHAINS, Budget, Run, measure_cpu_time, run_seeds, summarize_run
from benchmarks.posteriors import Posterior
from benchmarks.samplers.full_dimensional import FullDimensionalPolytope, eliminate_equalities
from benchmarks.samplers.pymc_timing import (
    QUIET,
    SequentialTimer,
    format_divergences,
    join_notes,
    stack_variables,
)
from pymc_geodesic import unconstrain
from pymc_geodesic.common.arrays import Floats

_PYMC_TUNE = 1000
_METRICS = ("diag", "low_rank")
_PROGRESS_MILLISECONDS = 10


def sample_transformed(posterior: Posterior, seeds: range, budget: Budget) -> Iterator[Run]:
    model = posterior.build_transformed_model()
    return _run_pymc_nuts(posterior, seeds, budget, model=model)


def sample_with_potential(posterior: Posterior, seeds: range, budget: Budget) -> Iterator[Run]:
    """Run NUTS with the inequalities as a Potential, in the null space of any equalities."""
    region = eliminate_equalities(posterior.polytope)
    with pm.Model() as model:
        z = pm.Flat("z", shape=region.A.shape[1], initval=_choose_initial_point(region))
        x = pm.Deterministic("x", region.shift + region.basis @ z)
        pm.Potential("constraints", pt.switch(pt.all(region.A @ z <= region.b), 0, -np.inf))
        if posterior.prior_sd:
            pm.Potential("prior", -0.5 * pt.sum((x / posterior.prior_sd) ** 2))
        posterior.likelihood(x)
    # The default jitter would leave the polytope.
    return _run_pymc_nuts(posterior, seeds, budget, model=model, init="adapt_diag")


def _choose_initial_point(region: FullDimensionalPolytope) -> Floats:
    """Return PyMC's default, the prior mean of zero, if it is well inside, or else the centre."""
    origin = np.linalg.lstsq(region.basis, -region.shift)[0]
    return origin if np.all(region.A @ origin < 0.99 * region.b) else np.zeros_like(origin)


def _run_pymc_nuts(
    posterior: Posterior, seeds: range, budget: Budget, **options: Any
) -> Iterator[Run]:
    return (_time_pymc_nuts(posterior, budget, random_seed=seed, **options) for seed in seeds)


def _time_pymc_nuts(posterior: Posterior, budget: Budget, **options: Any) -> Run:
    """Time a call from its first draw, since it compiles the model during its set-up."""
    timer, tune, start_time = None, budget.tune or _PYMC_TUNE, time.process_time()

    def record_draw(trace: Any, draw: Any) -> None:
        nonlocal timer
        timer = timer or SequentialTimer()
        timer.record_draw_count(draw.chain * (tune + budget.draws) + draw.draw_idx + 1)
        # Stop only between chains, since pm.sample truncates chains of unequal length.
        if timer.seconds > budget.time_limit and draw.draw_idx == 0:
            raise KeyboardInterrupt

    idata = pm.sample(
        budget.draws,
        tune=tune,
        chains=CHAINS,
        nuts_sampler="pymc",
        callback=record_draw,
        **QUIET,
        **options,
    )
    compile_seconds = time.process_time() - start_time - timer.seconds
    run = _summarize_trace(posterior, idata, timer, tune, budget)
    return replace(run, compile_seconds=compile_seconds)


def sample_with_nutpie(posterior: Posterior, seeds: range, budget: Budget) -> Iterator[Run]:
    return _run_nutpie(posterior, posterior.build_transformed_model, seeds, budget)


def sample_unconstrained(posterior: Posterior, seeds: range, budget: Budget) -> Iterator[Run]:
    """Run nutpie on `unconstrain(model)`. The pilot run that fits the map counts as compilation."""
    return _run_nutpie(
        posterior, lambda: unconstrain(posterior.build_constrained_model()), seeds, budget
    )


def _run_nutpie(
    posterior: Posterior, build_model: Callable[[], pm.Model], seeds: range, budget: Budget
) -> Iterator[Run]:
    """Yield the run of the faster metric for each seed. Both share one compiled model."""
    import nutpie

    def compile_model() -> Any:
        compiled = nutpie.compile_pymc_model(build_model(), var_names=list(posterior.names))
        # Its function for starting points is compiled at the first call.
        nutpie.sample(compiled, draws=1, tune=2, chains=1, maxdepth=1, seed=0, progress_bar=False)
        return compiled

    def run_seed(metric: str, seed: int) -> Run:
        timer, chain_lengths = SequentialTimer(), []

        def record_progress(chains: list[Any]) -> None:
            chain_lengths[:] = [chains[0].total_draws]
            timer.record_draw_count(sum(chain.finished_draws for chain in chains))

        sampler = nutpie.sample(
            compiled,
            draws=budget.draws,
            tune=budget.tune,
            chains=CHAINS,
            cores=1,
            seed=seed,
            adaptation=metric,
            save_warmup=False,
            progress_bar=False,
            progress_callback=record_progress,
            progress_rate=_PROGRESS_MILLISECONDS,
            blocking=False,
        )
        idata = None
        while idata is None and timer.seconds < budget.time_limit:
            with suppress(TimeoutError):
                idata = sampler.wait(timeout=0.1)
        idata = sampler.abort() if idata is None else idata
        run = _summarize_trace(posterior, idata, timer, chain_lengths[0] - budget.draws, budget)
        return replace(run, note=join_notes(metric, run.note))

    compiled, compile_seconds = measure_cpu_time(compile_model)
    return run_seeds([partial(run_seed, metric) for metric in _METRICS], seeds, compile_seconds)


def _summarize_trace(
    posterior: Posterior, idata: Any, timer: SequentialTimer, tune: int, budget: Budget
) -> Run:
    """Assess the longest chains of ``idata``. nutpie pads the shorter ones with NaN."""
    draws = stack_variables(idata, posterior.names)
    if draws.shape[1] == 0:
        timing = timer.compute_timing(tune, chain_count=1, draw_count=0)
        return summarize_run(posterior.polytope, None, timing, budget, "stopped in warm-up")
    is_longest = ~np.isnan(draws[:, -1, 0])
    timing = timer.compute_timing(tune, int(is_longest.sum()), draws.shape[1])
    note = format_divergences(idata.sample_stats["diverging"].values[is_longest])
    return summarize_run(posterior.polytope, draws[is_longest], timing, budget, note)
