"""Listeners that name Numba's compilation in the progress line, and let Ctrl-C stop it.

They act only within `report_progress`, that is, during a call of this package.
"""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

from numba.core import event

from pymc_geodesic.common.interrupts import defer_interrupt, raise_if_interrupted
from pymc_geodesic.common.progress import is_reporting_progress, report_progress


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.depth, self.exit_stack = 0, ExitStack()


class _ContextListener(event.Listener):
    """Runs each thread's outermost event within the context ``create_context(event.data)``."""

    def __init__(self, create_context: Callable[[Any], AbstractContextManager[Any]]) -> None:
        self._create_context, self._state = create_context, _ThreadState()

    def on_start(self, started: event.Event) -> None:
        state = self._state
        if state.depth:
            state.depth += 1
        elif is_reporting_progress():
            state.exit_stack.enter_context(self._create_context(started.data))
            state.depth = 1

    def on_end(self, ended: event.Event) -> None:
        state = self._state
        state.depth = max(state.depth - 1, 0)
        if not state.depth:
            state.exit_stack.close()


class _InterruptListener(event.Listener):
    def on_start(self, started: event.Event) -> None:
        raise_if_interrupted()

    def on_end(self, ended: event.Event) -> None:
        pass


def install_listeners() -> None:
    event.register("numba:compile", _ContextListener(_report_compilation))
    # A signal that arrives while LLVM runs is handled in llvmlite's next callback, where ctypes
    # discards the exception and the function is left without machine code.
    event.register("numba:compiler_lock", _ContextListener(lambda _: defer_interrupt()))
    event.register("numba:run_pass", _InterruptListener())


def _report_compilation(details: dict[str, Any]) -> AbstractContextManager[None]:
    if str(details["dispatcher"].py_func.__module__).startswith("pymc_geodesic."):
        return report_progress("Compiling pymc-geodesic's routines, on their first use only")
    return report_progress("Compiling the model")
