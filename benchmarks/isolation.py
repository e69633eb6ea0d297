"""Run work in a process of its own, so that a crash or a hang loses nothing else."""

import logging
import multiprocessing
import resource
import sys
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any


@dataclass(frozen=True)
class Failure:
    reason: str


def run_isolated(work: Callable[[], Any], *, timeout: float, spawn: bool = True) -> Iterator[Any]:
    """Yield the result of ``work``, or each item that it yields, and a `Failure` if it fails.

    ``timeout`` is the limit in seconds for each result. With ``spawn=False`` the process is
    forked, and inherits the imported modules.
    """
    context = multiprocessing.get_context("spawn" if spawn else "fork")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_send_results, args=(work, sender))
    process.start()
    sender.close()
    try:
        while receiver.poll(timeout):
            if (result := receiver.recv()) is None:
                return
            yield result
        yield Failure(f"no result in {timeout:.0f} s")
    except EOFError:
        process.join()
        yield Failure(f"crashed with exit code {process.exitcode}")
    finally:
        process.join(timeout=1)
        process.kill()
        process.join()


def _send_results(work: Callable[[], Any], sender: Connection) -> None:
    # Work that starts processes should use the platform's default start method.
    multiprocessing.set_start_method(None, force=True)
    logging.disable(logging.WARNING)
    try:
        outcome = work()
        for result in outcome if isinstance(outcome, Iterator) else [outcome]:
            sender.send(result)
    except Exception as error:
        traceback.print_exc()
        first_line = str(error).partition("\n")[0]
        sender.send(Failure(f"{type(error).__name__}: {first_line[:80]}"))
    sender.send(None)


def get_peak_megabytes() -> float:
    """Return the peak resident memory of this process."""
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6
