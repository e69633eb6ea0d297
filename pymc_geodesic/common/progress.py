"""A progress line, which names the current task once a call has run for two seconds."""

import logging
import multiprocessing
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from threading import Event, Lock, Thread
from typing import TextIO

_DELAY_SECONDS = 2.0
_REFRESH_SECONDS = 0.1
_SWITCH_REFRESH_COUNT = 6
"""A task replaces the shown one after this many refreshes, so that short gaps do not flicker."""


class _ProgressLine:
    """Shows the innermost task: in place in a terminal or a notebook, or else as appended lines."""

    def __init__(self, *, is_enabled: bool) -> None:
        self._is_enabled = is_enabled
        self._tasks: list[str] = []
        self._lock, self._closed = Lock(), Event()
        self._stream = _get_stream()
        self._description = self._visible_text = ""
        self._stale_count = 0
        self._appended_tasks: set[str] = set()
        self._elapsed_seconds = self._appended_at_seconds = 0.0

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Make this the current line, and refresh it from a thread that ends with the block."""
        thread = Thread(target=self._refresh_until_closed, name="progress-line", daemon=True)
        try:
            if self._is_enabled:
                thread.start()
            with _current_line.set(self):
                yield
        finally:
            self._closed.set()
            if thread.is_alive():
                thread.join()

    @contextmanager
    def add_task(self, description: str) -> Iterator[None]:
        """Show ``description`` within the block. An empty one hides the line."""
        with self._lock:
            self._tasks.append(description)
            if not description:
                self._description = ""
                self._overwrite("")
        try:
            yield
        finally:
            with self._lock:
                # The tasks of several threads do not end in reverse order.
                del self._tasks[-1 - self._tasks[::-1].index(description)]

    def _refresh_until_closed(self) -> None:
        previous_time = time.monotonic()
        # A closed stream must not fail the computation.
        with suppress(OSError, ValueError):
            while not self._closed.wait(_REFRESH_SECONDS):
                interval = time.monotonic() - previous_time
                previous_time += interval
                with self._lock:
                    self._refresh(interval)
            self._overwrite("")

    def _refresh(self, interval: float) -> None:
        description = self._update_description()
        self._elapsed_seconds += interval if description else 0
        stream = _get_stream()
        if not description or self._elapsed_seconds < _DELAY_SECONDS:
            self._overwrite("")
        # While a Rich progress bar is live, it owns the cursor and prints lines above itself.
        elif _is_interactive(stream) and not hasattr(stream, "rich_proxied_file"):
            self._overwrite(f"{description}... {self._elapsed_seconds:.0f} s")
        elif (
            description not in self._appended_tasks
            and self._elapsed_seconds >= self._appended_at_seconds + _DELAY_SECONDS
        ):
            self._appended_tasks.add(description)
            self._appended_at_seconds = self._elapsed_seconds
            print(f"{description}...", file=stream, flush=True)

    def _update_description(self) -> str:
        innermost = self._tasks[-1] if self._tasks else ""
        self._stale_count = 0 if innermost == self._description else self._stale_count + 1
        if self._stale_count >= _SWITCH_REFRESH_COUNT or not (innermost and self._description):
            self._description, self._stale_count = innermost, 0
        return self._description

    def _overwrite(self, text: str) -> None:
        """Leave the cursor in the first column, so that a warning replaces the line."""
        if text != self._visible_text:
            padded = text.ljust(len(self._visible_text))[: shutil.get_terminal_size().columns - 1]
            print(f"\r{padded}\r", end="", file=self._stream, flush=True)
            self._visible_text = text


_current_line: ContextVar[_ProgressLine | None] = ContextVar("progress_line", default=None)


@contextmanager
def report_progress(description: str, progressbar: bool | None = None) -> Iterator[None]:
    """Name the task of a block or of a decorated function, as in ``"Presolving the constraints"``.

    Blocks nest, and the outermost decides whether the line is shown, except that
    ``progressbar=False`` always hides the tasks of its block. None is for a call without that
    option: the line is then shown only where it can be erased, and neither in a worker process nor
    if the level of the ``pymc`` logger is above INFO.
    """
    line = _current_line.get()
    activation: AbstractContextManager[None] = nullcontext()
    if line is None or not (progressbar is None or progressbar):
        if progressbar is None:
            progressbar = (
                _is_interactive(_get_stream())
                and multiprocessing.parent_process() is None
                and logging.getLogger("pymc").level <= logging.INFO
            )
        line = _ProgressLine(is_enabled=bool(progressbar))
        activation = line.activate()
    with activation, line.add_task(description):
        yield


def hide_progress_line() -> AbstractContextManager[None]:
    """Hide the enclosing tasks while a progress bar is live. In a pipe, no bar is live."""
    line = _current_line.get()
    return line.add_task("") if line and _is_interactive(sys.stdout) else nullcontext()


def is_reporting_progress() -> bool:
    """Return whether the caller is within `report_progress`, even if the line is hidden."""
    return _current_line.get() is not None


def _get_stream() -> TextIO:
    # A notebook renders standard error as a warning.
    return sys.stdout if _is_notebook(sys.stdout) else sys.stderr


def _is_notebook(stream: TextIO) -> bool:
    stream = getattr(stream, "rich_proxied_file", stream)
    return any(base.__module__.startswith("ipykernel") for base in type(stream).__mro__)


def _is_interactive(stream: TextIO) -> bool:
    # A replaced stream may be None, closed, or without `isatty`.
    with suppress(AttributeError, ValueError):
        return _is_notebook(stream) or stream.isatty()
    return False
