"""Run each sampler from given initial points, and measure all of them in the same way."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import cycle
from typing import Any, NamedTuple

import numpy as np
import pymc as pm
from pymc.blocking import PointType
from pytensor.graph.basic import Variable

from pymc_geodesic.compat.sampling_loop import loop_start_listener
from pymc_geodesic.diagnostics.null_space import AUXILIARY_PREFIX
from pymc_geodesic.jit.threads import limit_blas_threads
from pymc_geodesic.model import GeodesicWalk
from pymc_geodesic.model.graph.evaluation import evaluate_graph


@dataclass(frozen=True)
class RunSettings:
    """The arguments that every sampler receives."""

    draws: int
    tune: int
    chains: int
    target_accept: float
    seed: int
    progressbar: bool


class Run(NamedTuple):
    idata: Any
    seconds: float
    """The CPU time of warm-up and draws, excluding compilation."""

    @property
    def gradient_count(self) -> int:
        """The gradient evaluations in warm-up and draws, which is one per integration step."""
        groups = self.idata.warmup_sample_stats, self.idata.sample_stats
        return sum(int(stats["n_steps"].sum()) for stats in groups)

    @property
    def divergence_count(self) -> int:
        return int(self.idata.sample_stats["diverging"].sum())


InitialPoints = list[PointType] | None
"""A point for each chain, or None for the sampler's own initialisation."""


def find_initial_points(step: GeodesicWalk, settings: RunSettings) -> list[PointType]:
    """Return the jittered interior point from which ``step`` would start each chain."""
    initial_points = []
    for rng in np.random.default_rng(settings.seed).spawn(settings.chains):
        step.setup_chain(rng, settings.tune)
        initial_points.append(step.ensure_feasible(step.problem.default_point))
    return initial_points


def run_walk(
    step: GeodesicWalk, model: pm.Model, initial_points: list[PointType], settings: RunSettings
) -> Run:
    """Run the walk without a callback, which would replace its threads by PyMC's slower loop."""
    if set(step.vars) != set(model.value_vars):
        return _run_step(step, model, initial_points, settings)
    # Routines are compiled when first called, so an untimed warm-up excludes their compilation.
    _sample(step, model, initial_points[:1], replace(settings, chains=1, draws=1), quiet=True)
    start_times: list[float] = []
    with loop_start_listener.set(lambda: start_times.append(time.process_time())):
        idata = _sample(step, model, initial_points, settings)
    return Run(idata, time.process_time() - start_times[0])


def _run_step(
    step: Any, model: pm.Model, initial_points: InitialPoints, settings: RunSettings
) -> Run:
    """Run a PyMC step method. Timing starts after the first draw, to exclude compilation."""
    start_times: list[float] = []

    def start_timer(**_: Any) -> None:
        if not start_times:
            start_times.append(time.process_time())

    idata = _sample(step, model, initial_points, settings, callback=start_timer)
    return Run(idata, time.process_time() - start_times[0])


def _sample(
    step: Any, model: pm.Model, initial_points: InitialPoints, settings: RunSettings, **options: Any
) -> Any:
    with limit_blas_threads():
        idata = pm.sample(
            settings.draws,
            tune=settings.tune,
            chains=settings.chains,
            cores=1,
            step=step,
            initvals=_build_initvals(model, initial_points),
            model=model,
            var_names=_list_recorded_names(model),
            random_seed=settings.seed,
            progressbar=settings.progressbar,
            discard_tuned_samples=False,
            compute_convergence_checks=False,
            **options,
        )
    sizes = idata["posterior"].sizes if "posterior" in idata else {"chain": 0, "draw": 0}
    if sizes["chain"] * sizes["draw"] < settings.chains * settings.draws:
        # PyMC catches KeyboardInterrupt and returns a partial trace, which cannot be compared.
        raise KeyboardInterrupt
    return idata


def _run_pymc_nuts(model: pm.Model, initial_points: InitialPoints, settings: RunSettings) -> Run:
    if model.discrete_value_vars:
        step = pm.NUTS(model=model, target_accept=settings.target_accept)
        return _run_step(step, model, initial_points, settings)
    points, step = pm.init_nuts(
        init="adapt_diag" if initial_points else "jitter+adapt_diag",
        chains=settings.chains,
        model=model,
        random_seed=settings.seed,
        initvals=_build_initvals(model, initial_points),
        target_accept=settings.target_accept,
    )
    return _run_step(step, model, points, settings)


def require_nonzero_gradient(model: pm.Model, initial_points: InitialPoints) -> None:
    """Raise if the gradient has a zero, where nutpie crashes computing its initial scales."""
    if (
        initial_points
        and not _evaluate_at_point([model.dlogp()], model, initial_points[0])[0].all()
    ):
        raise ValueError(
            "nutpie cannot start where the density is flat in some direction, so that the gradient "
            'has a zero element, as for a uniform density. Pass nuts_sampler="pymc".'
        )


def _run_nutpie(model: pm.Model, initial_points: InitialPoints, settings: RunSettings) -> Run:
    import nutpie

    compiled = nutpie.compile_pymc_model(model, var_names=_list_recorded_names(model))
    if initial_points:
        # The arguments of `nutpie.sample` accept only one initial point for all chains.
        vectors = cycle(
            np.concatenate([point[value.name].ravel() for value in model.value_vars], dtype=float)
            for point in initial_points
        )
        compiled = replace(compiled, initial_point_func=lambda seed: next(vectors))
    common_options = {"chains": settings.chains, "cores": 1, "seed": settings.seed}
    with limit_blas_threads():
        # A short untimed run excludes the one-time costs from the measurement.
        nutpie.sample(
            compiled, draws=settings.chains, tune=20, progress_bar=False, **common_options
        )
        start_time = time.process_time()
        idata = nutpie.sample(
            compiled,
            draws=settings.draws,
            tune=settings.tune,
            target_accept=settings.target_accept,
            progress_bar=settings.progressbar,
            **common_options,
        )
    return Run(idata, time.process_time() - start_time)


def _build_initvals(model: pm.Model, initial_points: InitialPoints) -> InitialPoints:
    """Untransform ``initial_points``, since PyMC rejects transformed values with random bounds."""
    if initial_points is None:
        return None
    names, graphs = [rv.name for rv in model.free_RVs], model.replace_rvs_by_values(model.free_RVs)
    return [
        dict(zip(names, _evaluate_at_point(graphs, model, point), strict=True))
        for point in initial_points
    ]


def _evaluate_at_point(graphs: list[Variable], model: pm.Model, point: PointType) -> list[Any]:
    return evaluate_graph(graphs, {value: point[value.name] for value in model.value_vars})


def _list_recorded_names(model: pm.Model) -> list[str]:
    names = [variable.name for variable in model.free_RVs + model.deterministics]
    return [name for name in names if not name.startswith(AUXILIARY_PREFIX)]


NUTS_RUNNERS: dict[str, tuple[str, Callable[[pm.Model, InitialPoints, RunSettings], Run]]] = {
    "pymc": ("NUTS", _run_pymc_nuts),
    "nutpie": ("nutpie", _run_nutpie),
}
"""For each value of ``nuts_sampler``, the name of its row and the function that runs it."""
