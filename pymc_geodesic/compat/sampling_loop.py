"""Replace the loop of ``pm.sample`` by threads, where GeodesicWalk is the only step."""

import logging
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack, closing
from contextvars import ContextVar
from functools import partial
from typing import Any

from pymc.backends.ndarray import NDArray
from pymc.progress_bar import MCMCProgressBarManager
from pymc.sampling import mcmc

from pymc_geodesic.common.progress import hide_progress_line, report_progress
from pymc_geodesic.compat.call_stack import get_sample_locals, report_sample_progress
from pymc_geodesic.compat.compound import find_steps
from pymc_geodesic.compat.protocol import ChainProgress, ChainRun, Hooks
from pymc_geodesic.compat.wrapping import report_changed_internals, wrap_function

_has_explicit_mp_ctx = ContextVar("has_explicit_mp_ctx", default=False)
loop_start_listener: ContextVar[Callable[[], None] | None] = ContextVar("listener", default=None)
"""Called once a sequential ``pm.sample`` has built its functions, before the first chain starts."""


class _ThreadedTraces(list[NDArray]):
    """PyMC's ordinary traces, with the run that is to fill them."""

    run: ChainRun


class _BatchProgressBars(MCMCProgressBarManager):
    def advance(self, progress: ChainProgress) -> None:
        """Do what `update` would for each draw of a batch."""
        self.completed_draws += progress.new_count
        task, count = progress.chain_index, progress.draw_count
        if self.combined_progress:
            task, count = 0, self.completed_draws
        is_failing, fields = self._extract_stats([progress.stats])
        fields["draw"] = count if count <= self._tune_total else count - self._tune_total
        update = partial(
            self._backend.update, task, failing=is_failing, stats=fields, total=self.total_draws
        )
        update(advance=progress.new_count, is_last=False)
        if count == self.total_draws:
            update(advance=0, is_last=True)


def patch_sampling_loop(hooks: Hooks) -> None:
    wrap_function(mcmc, "_initialize_multiprocessing_context", _record_mp_ctx)
    wrap_function(mcmc, "init_traces", partial(_initialize_traces, hooks))
    wrap_function(mcmc, "_mp_sample", _sample_chains)
    wrap_function(mcmc, "_sample_many", partial(_sample_sequentially, hooks))
    logging.getLogger(mcmc.__name__).addFilter(_correct_log_record)


def _record_mp_ctx(original: Any, mp_ctx: Any, *args: Any, **kwargs: Any) -> Any:
    """``pm.sample`` overwrites its argument with the default that this returns."""
    _has_explicit_mp_ctx.set(mp_ctx is not None)
    return original(mp_ctx, *args, **kwargs)


def _initialize_traces(hooks: Hooks, original: Any, *args: Any, **kwargs: Any) -> Any:
    """Choose the loop here, since PyMC's traces compile a function that threads never call."""
    if not (geodesic_steps := find_steps(kwargs.get("step"), hooks.step_class)):
        return original(*args, **kwargs)
    with report_sample_progress("Compiling the model"):
        if traces := _create_threaded_traces(hooks, **kwargs):
            return None, traces
        for step in geodesic_steps:
            step.precompile(kwargs["initial_point"])
        return original(*args, **kwargs)


def _create_threaded_traces(hooks: Hooks, **arguments: Any) -> _ThreadedTraces | None:
    """Return None if the call needs PyMC's loop, which also reports invalid draw counts."""
    with report_changed_internals("choose a sampling loop", "init_traces"):
        step, model, variables = arguments["step"], arguments["model"], arguments["trace_vars"]
        length, point = arguments["expected_length"], arguments["initial_point"]
        if (
            not isinstance(step, hooks.step_class)
            or arguments["backend"] is not None
            or get_sample_locals()["callback"] is not None
            or _has_explicit_mp_ctx.get()
            or not (length > 0 and 0 <= arguments["tune"] <= length)
        ):
            return None
    variables = model.unobserved_value_vars if variables is None else variables
    if (run := hooks.plan_threaded_run(step, model, variables, point)) is None:
        return None
    traces = _ThreadedTraces()
    traces.run = run
    for chain_index in range(arguments["chains"]):
        trace = NDArray(
            model=model, vars=variables, fn=False, var_shapes=run.shapes, var_dtypes=run.dtypes
        )
        trace.setup(length, chain_index, arguments["step"].stats_dtypes)
        traces.append(trace)
    return traces


def _correct_log_record(record: logging.LogRecord) -> bool:
    """``pm.sample`` announces its processes before it calls the function that is replaced."""
    if str(record.msg).startswith("Multiprocess sampling") and isinstance(
        get_sample_locals().get("traces"), _ThreadedTraces
    ):
        record.msg = record.msg.replace("Multiprocess", "Multithreaded")
    return True


def _sample_sequentially(hooks: Hooks, original: Any, *args: Any, **kwargs: Any) -> None:
    """In PyMC's loop, each chain's first step runs the searches, which obey ``progressbar``."""
    if listener := loop_start_listener.get():
        listener()
    is_threaded = isinstance(kwargs.get("traces"), _ThreadedTraces)
    if is_threaded or not find_steps(kwargs.get("step"), hooks.step_class):
        return _sample_chains(original, *args, **kwargs)
    with report_sample_progress("Sampling"), hide_progress_line():
        return original(*args, **kwargs)


def _sample_chains(original: Any, *args: Any, **kwargs: Any) -> None:
    if not isinstance(traces := kwargs.get("traces"), _ThreadedTraces):
        return original(*args, **kwargs)
    with report_changed_internals("run its chains in threads", original.__name__):
        tune, total_count, progressbar = kwargs["tune"], kwargs["draws"], kwargs["progressbar"]
        bars = _BatchProgressBars(
            step_method=kwargs["step"],
            chains=len(traces),
            draws=total_count - tune,
            tune=tune,
            progressbar=progressbar,
            progressbar_theme=kwargs["progressbar_theme"],
        )
        batches = traces.run.run_chains(
            kwargs["rngs"],
            kwargs["start"],
            tune=tune,
            total_count=total_count,
            thread_count=max(kwargs["cores"], 1),
            keeps_warm_up=not kwargs["discard_tuned_samples"],
        )
    with report_progress("Sampling", bool(progressbar)):
        _follow_batches(batches, bars)
        with report_progress("Computing the Deterministics"):
            _fill_traces(traces, traces.run)


def _follow_batches(batches: Generator[ChainProgress], bars: _BatchProgressBars) -> None:
    """Consume ``batches``. As in PyMC's loop, Ctrl-C keeps the draws so far, if there are any."""
    try:
        with ExitStack() as stack, closing(batches):
            for progress in batches:
                if not bars.completed_draws:
                    # Until now the progress line has named the compilation and the searches.
                    stack.enter_context(hide_progress_line())
                    stack.enter_context(bars)
                bars.advance(progress)
    except KeyboardInterrupt:
        if not bars.completed_draws:
            raise


def _fill_traces(traces: Sequence[NDArray], run: ChainRun) -> None:
    for chain_index, trace in enumerate(traces):
        with report_changed_internals("record its draws", "NDArray"):
            samples, (stats,) = trace.samples, trace._stats
        trace.draw_idx = run.write_chain(chain_index, samples, stats)
        trace.close()
