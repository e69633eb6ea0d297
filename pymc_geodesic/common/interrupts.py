"""Deliver Ctrl-C at safe points: in worker threads, which get no signal, and in foreign code."""

import signal
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar

_interrupt_event: ContextVar[threading.Event | None] = ContextVar("interrupt_event", default=None)


def watch_interrupt_event(event: threading.Event) -> AbstractContextManager[object]:
    """Make `raise_if_interrupted` test ``event`` within the block."""
    return _interrupt_event.set(event)


def is_interrupted() -> bool:
    return (event := _interrupt_event.get()) is not None and event.is_set()


def raise_if_interrupted() -> None:
    if is_interrupted():
        raise KeyboardInterrupt


@contextmanager
def defer_interrupt() -> Iterator[None]:
    """Defer the first Ctrl-C until `raise_if_interrupted` or the end of the block.

    This does nothing in a thread that gets no signals, or if SIGINT has another handler.
    """
    is_main_thread = threading.current_thread() is threading.main_thread()
    if not (is_main_thread and signal.getsignal(signal.SIGINT) is signal.default_int_handler):
        yield
        return
    event = threading.Event()

    def record_interrupt(*_: object) -> None:
        event.set()
        signal.signal(signal.SIGINT, signal.default_int_handler)

    signal.signal(signal.SIGINT, record_interrupt)
    try:
        with watch_interrupt_event(event):
            yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    if event.is_set():
        raise KeyboardInterrupt
