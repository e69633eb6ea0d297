"""`ForwardFunction`: random draws from a graph, which is compiled only if it is called often."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import pymc as pm
from pytensor.compile.mode import Mode
from pytensor.graph.basic import Variable
from pytensor.graph.rewriting.db import RewriteDatabaseQuery

from pymc_geodesic.model.graph.batching import loops_in_python
from pymc_geodesic.model.graph.linker import select_mode

_MAX_INTERPRETED_CALLS = 12_000
"""Both costs grow with the graph, and this many calls take less time than compiling it."""
_INTERPRETED_MODE = Mode(
    "py", RewriteDatabaseQuery(["fast_run"], exclude=["fusion", "cxx_only", "BlasOpt"])
)


class ForwardFunction:
    """Draws ``outputs`` given the values of ``inputs``, with NumPy at first and then compiled."""

    def __init__(
        self, inputs: Sequence[Variable], outputs: Sequence[Variable], rng: np.random.Generator
    ) -> None:
        options = {"on_unused_input": "ignore", "allow_input_downcast": True}
        self._build, self._rng = partial(pm.compile, inputs, outputs, **options), rng
        self._interpreted = self._build(rng.integers(2**30), mode=_INTERPRETED_MODE)
        is_slow = any(map(loops_in_python, self._interpreted.maker.fgraph.apply_nodes))
        self._remaining_calls = 0 if is_slow else _MAX_INTERPRETED_CALLS
        self._compiled: Any = None

    def __call__(self, *values: Any) -> list[Any]:
        if self._compiled is None:
            if self._remaining_calls:
                self._remaining_calls -= 1
                # NumPy rejects an invalid parameter, which an infeasible proposal may well have.
                with suppress(ValueError, NotImplementedError), np.errstate(all="ignore"):
                    return self._interpreted(*values)
            self._compiled = self._build(self._rng.integers(2**30), mode=select_mode())
        return self._compiled(*values)
