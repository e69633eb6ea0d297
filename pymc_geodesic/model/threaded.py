"""`ThreadedRun`: the chains of one ``pm.sample`` call, run in threads and recorded in bulk."""

import sys
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import pymc as pm
from pymc.blocking import PointType
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import graph_inputs
from pytensor.tensor.random.type import RandomType
from pytensor.tensor.type import TensorType

from pymc_geodesic.compat.protocol import ChainProgress
from pymc_geodesic.jit.calls import DOMAIN_ERRORS
from pymc_geodesic.jit.threads import limit_blas_threads
from pymc_geodesic.kernels.output import STATISTICS
from pymc_geodesic.model.graph.batching import BatchedFunction
from pymc_geodesic.model.graph.traversal import to_tensor
from pymc_geodesic.model.step import GeodesicWalk
from pymc_geodesic.sampling.driver import Batch, ChainJob, DrawStore, Driver
from pymc_geodesic.sampling.feasibility import Feasibility

_TRACE_FUNCTIONS: WeakKeyDictionary[GeodesicWalk, tuple[Any, BatchedFunction]] = WeakKeyDictionary()
"""For each step, the signature and the function of its latest trace."""


def plan_threaded_run(
    step: GeodesicWalk, model: pm.Model, variables: Sequence[Variable], point: PointType
) -> ThreadedRun | None:
    """Return a run that records ``variables``, or None if only PyMC's loop can do that."""
    # A subclass that overrides `step` expects it to be called.
    if type(step).step is not GeodesicWalk.step or set(step.vars) != set(model.value_vars):
        return None
    is_random = any(isinstance(leaf.type, RandomType) for leaf in graph_inputs(variables))
    is_dense = all(type(to_tensor(variable).type) is TensorType for variable in variables)
    if is_random or not is_dense:
        return None
    step.problem.sync_with_model()
    return None if _holds_gil(step) else ThreadedRun(step, model, variables, point)


class ThreadedRun:
    """Makes the same draws and statistics as PyMC's loop over `GeodesicWalk.step`."""

    _store: DrawStore

    def __init__(
        self, step: GeodesicWalk, model: pm.Model, variables: Sequence[Variable], point: PointType
    ) -> None:
        self._problem, self._settings = step.problem, step.settings
        self._keys = [value.name for value in model.value_vars]
        examples = [point[key] for key in self._keys]
        self._function = _get_trace_function(step, model, variables, examples)
        self._names = [variable.name for variable in variables]
        self.shapes = dict(zip(self._names, self._function.shapes, strict=True))
        self.dtypes = dict(zip(self._names, self._function.dtypes, strict=True))

    def run_chains(
        self,
        rngs: Sequence[np.random.Generator],
        starts: Sequence[PointType],
        *,
        tune: int,
        total_count: int,
        thread_count: int,
        keeps_warm_up: bool,
    ) -> Generator[ChainProgress]:
        """Make ``total_count`` draws in each chain, including warm-up, and report each batch."""
        problem, self._tune = self._problem, tune
        self._store = store = DrawStore(
            len(rngs), len(problem.reduced.offset), 0 if keeps_warm_up else tune
        )
        store.reserve(total_count - store.discarded_count)
        feasibility = Feasibility(problem.region.constraints, problem.reduced)
        divergence_counts = [0] * len(rngs)
        # PyTensor is not thread-safe, so only the calling thread evaluates graphs.
        with limit_blas_threads():
            jobs = list(map(self._create_job, rngs, starts, strict=True))
        with Driver(jobs, thread_count) as driver:
            for batch in driver.run_batches(total_count):
                index, chain = batch.chain_index, jobs[batch.chain_index].chain
                if chain and batch.start == tune:
                    problem.check_precision(chain.kernel.manifold)
                if batch.start >= tune:
                    feasibility.require_feasible(batch.draws)
                    divergence_counts[index] += int(batch.statistics["diverging"].sum())
                store.record(batch)
                yield _describe_progress(batch, divergence_counts[index])

    def _create_job(self, rng: np.random.Generator, start: PointType) -> ChainJob:
        factory, manifold = self._problem.initialize_chain(rng, start, settings=self._settings)
        return ChainJob(
            factory, rng, self._tune, start_kernel=partial(factory.start, manifold=manifold)
        )

    def write_chain(
        self, index: int, samples: Mapping[str, np.ndarray], stats: Mapping[str, np.ndarray]
    ) -> int:
        """Fill the rows of a chain's stored draws, and return the index after the last."""
        store = self._store
        count, start = store.counts[index], store.discarded_count
        if count == 0:
            return 0
        span, statistics = slice(start, start + count), store.statistics[index, :count]
        with limit_blas_threads():
            values, lp_offsets = self._problem.transform_draws(store.draws[index, :count])
            self._function.evaluate_into(
                [values[key] for key in self._keys], [samples[name][span] for name in self._names]
            )
        for name in STATISTICS:
            stats[name][span] = statistics[name]
        stats["lp"][span] += lp_offsets
        stats["divergences"][self._tune : span.stop] = np.cumsum(
            stats["diverging"][self._tune : span.stop]
        )
        return span.stop


def _get_trace_function(
    step: GeodesicWalk, model: pm.Model, variables: Sequence[Variable], examples: list[np.ndarray]
) -> BatchedFunction:
    """PyMC clones ``variables`` for each call, so they are identified by their names."""
    names = [variable.name for variable in variables]
    signature = model, model.check_bounds, names, list(map(np.shape, examples))
    previous_signature, function = _TRACE_FUNCTIONS.get(step, (None, None))
    if function is None or previous_signature != signature:
        function = BatchedFunction(model, model.value_vars, variables, examples)
        _TRACE_FUNCTIONS[step] = signature, function
    else:
        function.update_shapes(examples)
    return function


def _describe_progress(batch: Batch, divergence_count: int) -> ChainProgress:
    stats = dict(zip(STATISTICS, batch.statistics[-1].item(), strict=True))
    stats["divergences"] = divergence_count
    return ChainProgress(batch.chain_index, len(batch.draws), batch.stop, stats)


def _holds_gil(step: GeodesicWalk) -> bool:
    """Return whether a transition runs Python code, which may not even be thread-safe."""
    factory = step.problem.build_factory(step.settings)
    x, calls = step.problem.reduced.postsolved_centre, []
    if density := factory.density:
        calls.append(partial(density.function, density.get_example_x(x), density.data))
    if density and (conditions := density.conditions):
        calls.append(partial(conditions.slacks, x, conditions.data))
    if (constraints := factory.constraint_functions) and constraints.slacks:
        calls.append(partial(constraints.slacks, x, constraints.data))
    return factory.settings.flow is not None or any(map(_calls_python, calls))


def _calls_python(compiled_call: Callable[[], Any]) -> bool:
    """Detect Numba's object mode by its effect, since cached code carries no record of it."""
    modules = set()

    def record_module(frame: FrameType, event: str, argument: Any) -> None:
        if event == "call":
            modules.add(str(frame.f_globals.get("__name__")).partition(".")[0])

    # The first call compiles, and looks up the addresses of LAPACK's routines.
    with suppress(*DOMAIN_ERRORS):
        compiled_call()
    previous_profiler = sys.getprofile()
    sys.setprofile(record_module)
    try:
        compiled_call()
    except DOMAIN_ERRORS:
        pass
    finally:
        sys.setprofile(previous_profiler)
    # Numba itself runs Python to raise an exception.
    return bool(modules - {"numba"})
