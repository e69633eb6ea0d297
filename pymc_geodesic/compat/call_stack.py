"""Read the call stack, for values that PyMC passes to no function that can be wrapped."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any

from pymc_geodesic.common.progress import report_progress


def iterate_callers() -> Iterator[tuple[str, FrameType]]:
    """Yield each frame's module name and the frame, from the innermost call outwards."""
    frame = inspect.currentframe()
    while frame is not None:
        yield str(frame.f_globals.get("__name__")), frame
        frame = frame.f_back


def is_in_package(module: str, package: str) -> bool:
    """Return whether the dotted name ``module`` is ``package`` or one of its submodules."""
    return f"{module}.".startswith(f"{package}.")


def get_caller_locals(package: str, *function_names: str) -> Mapping[str, Any]:
    """Return the locals of the innermost call of one of ``function_names`` in ``package``.

    The result is empty if there is no such call on the stack.
    """
    for module, frame in iterate_callers():
        if frame.f_code.co_name in function_names and is_in_package(module, package):
            return frame.f_locals
    return {}


def get_sample_locals() -> Mapping[str, Any]:
    """Return the locals of the ``pm.sample`` call in progress, or an empty mapping."""
    return get_caller_locals("pymc.sampling.mcmc", "sample")


def report_sample_progress(description: str) -> AbstractContextManager[None]:
    """Call `report_progress` with the ``progressbar`` of ``pm.sample``, which ``quiet`` clears."""
    progressbar = get_sample_locals().get("progressbar")
    return report_progress(description, None if progressbar is None else bool(progressbar))
