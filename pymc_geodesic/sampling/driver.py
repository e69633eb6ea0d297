"""Advance several chains in batches, on threads or on any executor."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Executor, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from contextvars import copy_context
from threading import Event
from typing import Any, NamedTuple, Self

import numpy as np

from pymc_geodesic.common.arrays import Floats
from pymc_geodesic.common.interrupts import watch_interrupt_event
from pymc_geodesic.jit.threads import limit_blas_threads
from pymc_geodesic.kernels.output import STATISTICS_ROW
from pymc_geodesic.kernels.protocol import Kernel, KernelFactory
from pymc_geodesic.sampling.chain import Chain

_BATCH_SECONDS = 0.1
"""Chains report this often, so that the progress bar moves and Ctrl-C loses little."""
_REMOTE_BATCH_SECONDS = 3.0
_INITIAL_BATCH_SIZE = 16
_MAX_GROWTH = 4
"""Of the batch size. A kernel that buffers its draws may return one batch in no time."""
_MIN_PARALLEL_CALL_SECONDS = 3e-4
"""If Python runs for each draw, and more often than this, handing over the GIL costs more than a
second thread gains. That is so for the jumps of a small nonconvex model."""


class ChainJob:
    """A chain that can be sent to another process, and continues there as it would here.

    ``start_kernel(rng, tune)`` replaces ``factory.start``, and like it runs in a worker.
    """

    def __init__(
        self,
        factory: KernelFactory,
        rng: np.random.Generator,
        tune: int,
        thin: int = 1,
        start_kernel: Callable[[np.random.Generator, int], Kernel] | None = None,
    ) -> None:
        self.factory, self.rng, self.tune, self.thin = factory, rng, tune, thin
        self._start_kernel = start_kernel or factory.start
        self.draw_count = 0
        """The draws so far, including those of warm-up."""
        self.is_gil_bound = False
        """Whether the latest batch returned to Python too often to share the GIL."""
        self.chain: Chain | None = None
        self._saved_state: Any = None

    def __getstate__(self) -> dict[str, Any]:
        state = self.chain.save() if self.chain else self._saved_state
        return vars(self) | {"chain": None, "_saved_state": state}

    @property
    def is_tuning(self) -> bool:
        return self.draw_count < self.tune

    @property
    def current_thin(self) -> int:
        return 1 if self.is_tuning else self.thin

    def advance(self, count: int) -> tuple[ChainJob, Floats, np.ndarray]:
        """Make ``count`` draws, or the rest of warm-up if that is fewer, with their statistics."""
        with limit_blas_threads():
            self.chain = chain = self.chain or self._open_chain()
            if self.is_tuning:
                count = min(count, self.tune - self.draw_count)
            else:
                chain.stop_tuning()
            start_time = time.thread_time()
            draws, statistics = chain.run(count, self.current_thin)
            call_seconds = (time.thread_time() - start_time) / chain.call_count
        runs_python_per_draw = chain.call_count >= count * self.current_thin >= _INITIAL_BATCH_SIZE
        self.is_gil_bound = runs_python_per_draw and call_seconds < _MIN_PARALLEL_CALL_SECONDS
        self.draw_count += count
        return self, draws, statistics

    def _open_chain(self) -> Chain:
        if self._saved_state is None:
            return Chain(self._start_kernel(self.rng, self.tune), self.rng)
        return Chain.resume(self.factory, self.rng, self._saved_state)


class Batch(NamedTuple):
    """Consecutive draws of one chain, either all within warm-up or all after it."""

    chain_index: int
    start: int
    """The index of the first draw, counted from the start of warm-up."""
    draws: Floats
    statistics: np.ndarray

    @property
    def stop(self) -> int:
        return self.start + len(self.draws)


class Driver:
    """A context manager that runs ``jobs`` on ``thread_count`` threads, or else on ``executor``.

    The kernels release the GIL. The size of a batch follows the clock, but no draw depends on it.
    """

    def __init__(
        self, jobs: list[ChainJob], thread_count: int, executor: Executor | None = None
    ) -> None:
        self.jobs, self._is_remote = jobs, executor is not None
        self._thread_count = thread_count
        self._executor = executor or ThreadPoolExecutor(thread_count, thread_name_prefix="chain")
        self._batch_seconds = _REMOTE_BATCH_SECONDS if self._is_remote else _BATCH_SECONDS
        self._batch_sizes = [_INITIAL_BATCH_SIZE] * len(jobs)
        """The draws in each chain's next batch, before thinning."""
        self._running: dict[Future, tuple[int, float]] = {}
        """The chain index and the start time of each unfinished batch."""
        self._interrupt_event, self._exit_stack = Event(), ExitStack()

    def __enter__(self) -> Self:
        # A worker restores the limit that it found, which must not lift the limit of another.
        self._exit_stack.enter_context(limit_blas_threads())
        if not self._is_remote:
            self._exit_stack.enter_context(self._executor)
        return self

    def __exit__(self, *exception: object) -> None:
        """Stop and join the threads, since Ctrl-C reaches only the main one."""
        with self._exit_stack:
            self._interrupt_event.set()
            for future in self._running:
                future.cancel()

    def run_batches(self, total_count: int) -> Iterator[Batch]:
        """Advance each chain to ``total_count`` draws, including warm-up, and yield its batches."""
        self._submit_batches(total_count)
        while self._running:
            # On Windows, Ctrl-C does not interrupt a wait that has no timeout.
            finished, _ = wait(self._running, _BATCH_SECONDS, FIRST_COMPLETED)
            batches = list(map(self._collect_batch, finished))
            self._submit_batches(total_count)
            yield from batches

    def _submit_batches(self, total_count: int) -> None:
        """Give each free worker the idle chain with the fewest draws, so that all end together."""
        running_indices = {index for index, _ in self._running.values()}
        idle = sorted(
            (job.draw_count, index)
            for index, job in enumerate(self.jobs)
            if index not in running_indices and job.draw_count < total_count
        )
        for draw_count, index in idle[: max(self._choose_worker_count() - len(self._running), 0)]:
            job, start_time = self.jobs[index], time.perf_counter()
            count = max(self._batch_sizes[index] // job.current_thin, 1)
            count = min(count, total_count - draw_count)
            if self._is_remote:
                future = self._executor.submit(ChainJob.advance, job, count)
            else:
                with watch_interrupt_event(self._interrupt_event):
                    context = copy_context()
                future = self._executor.submit(context.run, job.advance, count)
            self._running[future] = index, start_time

    def _choose_worker_count(self) -> int:
        if self._is_remote:
            return len(self.jobs)
        return 1 if any(job.is_gil_bound for job in self.jobs) else self._thread_count

    def _collect_batch(self, future: Future) -> Batch:
        index, start_time = self._running.pop(future)
        job, draws, statistics = future.result()
        self.jobs[index], start = job, job.draw_count - len(draws)
        unthinned_count = len(draws) * (1 if start < job.tune else job.thin)
        seconds = time.perf_counter() - start_time
        size = int(unthinned_count * self._batch_seconds / seconds)
        self._batch_sizes[index] = max(min(size, _MAX_GROWTH * self._batch_sizes[index]), 1)
        return Batch(index, start, draws, statistics)


class DrawStore:
    """The draws and statistics of all chains, without the first ``discarded_count`` of each."""

    def __init__(self, chain_count: int, variable_count: int, discarded_count: int) -> None:
        self.discarded_count = discarded_count
        self.draws = np.empty((chain_count, 0, variable_count))
        self.statistics = np.empty((chain_count, 0), STATISTICS_ROW)
        self.counts = [0] * chain_count
        """The number of stored draws of each chain."""

    def reserve(self, count: int) -> None:
        """Allocate storage for ``count`` draws in each chain."""
        for name in ("draws", "statistics"):
            previous = getattr(self, name)
            resized = np.empty((len(previous), count, *previous.shape[2:]), previous.dtype)
            resized[:, : previous.shape[1]] = previous
            setattr(self, name, resized)

    def record(self, batch: Batch, bounds: tuple[Any, Any] = (None, None)) -> None:
        """Store ``batch``, clipped to ``bounds``. It must be wholly discarded or wholly kept."""
        if batch.start >= self.discarded_count:
            span = slice(batch.start - self.discarded_count, batch.stop - self.discarded_count)
            np.clip(batch.draws, *bounds, out=self.draws[batch.chain_index, span])
            self.statistics[batch.chain_index, span] = batch.statistics
            self.counts[batch.chain_index] = span.stop
