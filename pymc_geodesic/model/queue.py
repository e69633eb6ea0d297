"""Draws that are computed in batches for PyMC's own loop, which takes them one at a time."""

import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from pymc.blocking import PointType

from pymc_geodesic.common.arrays import Floats
from pymc_geodesic.kernels.output import STATISTICS
from pymc_geodesic.model.problem import Problem
from pymc_geodesic.sampling.chain import Chain

# Batches are small, since part of the last is discarded and the progress bar waits for each.
_MAX_BATCH_SIZE = 40
_TARGET_BATCH_SECONDS = 0.01


class Draw(NamedTuple):
    values: PointType
    value_bytes: list[bytes]
    """A copy of ``values``, to detect whether another step method changes them."""
    statistics: dict[str, Any]


class DrawQueue:
    """The batch size adapts to the elapsed time, but a chain's draws do not depend on it."""

    def __init__(self, pending: Iterable[Draw] = ()) -> None:
        self.pending = list(pending)
        """The draws in reverse order, so that ``pop`` returns the next one."""
        self._batch_size = 1

    def fill(
        self,
        problem: Problem,
        chain: Chain,
        max_count: float,
        check_draws: Callable[[Floats], None] | None,
    ) -> None:
        """Replace `pending` by at most ``max_count`` new draws of ``chain``."""
        count = int(min(self._batch_size, max_count, _MAX_BATCH_SIZE))
        start_time = time.perf_counter()
        draws, statistics = chain.run(count)
        is_fast = time.perf_counter() - start_time < _TARGET_BATCH_SECONDS
        self._batch_size = 2 * count if is_fast else count // 2 + 1
        if check_draws:
            check_draws(draws)
        values, lp_offsets = problem.transform_draws(draws)
        statistics["lp"] += lp_offsets
        points = [{key: values[key][row, ...] for key in values} for row in range(count)]
        self.pending = [
            Draw(point, serialize_values(point), dict(zip(STATISTICS, row, strict=True)))
            for point, row in zip(points[::-1], statistics[::-1].tolist(), strict=True)
        ]


def serialize_values(values: PointType) -> list[bytes]:
    return [value.tobytes() for value in values.values()]
