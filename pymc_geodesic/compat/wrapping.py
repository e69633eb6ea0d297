"""Wrap a function of PyMC, and report an incompatible change in its internals."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

import pymc as pm


def wrap_function(owner: Any, name: str, interceptor: Callable[..., Any]) -> None:
    """Redirect calls of ``owner.<name>`` to ``interceptor(original, *args, **kwargs)``."""
    with report_changed_internals("install its patches", name):
        original = getattr(owner, name)

    @wraps(original)
    def call_interceptor(*args: Any, **kwargs: Any) -> Any:
        return interceptor(original, *args, **kwargs)

    setattr(owner, name, call_interceptor)


@contextmanager
def report_changed_internals(action: str, pymc_name: str) -> Iterator[None]:
    """Convert the errors that a change in ``pymc_name`` causes into a `RuntimeError`."""
    try:
        yield
    except (AttributeError, KeyError, TypeError) as error:
        raise RuntimeError(
            f"GeodesicWalk cannot {action} in PyMC {pm.__version__}, whose {pymc_name} has "
            "changed. Upgrade pymc-geodesic, or install an earlier PyMC."
        ) from error
