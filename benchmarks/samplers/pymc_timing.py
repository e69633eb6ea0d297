"""Split the time of a PyMC model's run into warm-up and sampling, and read its trace."""

import time
from typing import Any

import numpy as np

from benchmarks.measure import CHAINS, Timing
from pymc_geodesic.common.arrays import Floats

QUIET = {"cores": 1, "progressbar": False, "compute_convergence_checks": False}


class SequentialTimer:
    """The CPU time at each count of finished draws, for chains that run one after another."""

    def __init__(self) -> None:
        self._start_time = time.process_time()
        self._counts, self._times = [0], [0.0]

    @property
    def seconds(self) -> float:
        return time.process_time() - self._start_time

    def record_draw_count(self, count: int) -> None:
        """Record that ``count`` draws of all chains are finished, including those of warm-up."""
        if count > self._counts[-1]:
            self._counts.append(count)
            self._times.append(self.seconds)

    def compute_timing(self, tune: int, chain_count: int, draw_count: int) -> Timing:
        """Time the first ``chain_count`` chains, each of which kept ``draw_count`` draws."""
        seconds, ends = self.seconds, (tune + draw_count) * np.arange(1, chain_count + 1)
        end_times, start_times = np.interp([ends, ends - draw_count], self._counts, self._times)
        sampling_seconds = float(np.sum(end_times - start_times))
        # An unfinished later chain is not charged. Each missing chain is charged the mean warm-up.
        is_capped = chain_count < CHAINS or ends[-1] < self._counts[-1]
        used_seconds = float(end_times[-1]) if is_capped and draw_count else seconds
        fixed_seconds = (used_seconds - sampling_seconds) * CHAINS / chain_count
        return Timing(seconds, fixed_seconds, sampling_seconds, bool(is_capped))


def stack_variables(idata: Any, names: tuple[str, ...]) -> Floats:
    """Return the draws of ``names``, shaped (chain, draw, coordinate)."""
    arrays = [idata.posterior[name].values for name in names]
    return np.dstack(
        [array.reshape(*array.shape[:2], np.prod(array.shape[2:], dtype=int)) for array in arrays]
    )


def format_divergences(diverging: Any) -> str:
    fraction = float(np.mean(diverging)) if np.size(diverging) else 0.0
    return f"{100 * fraction:.3g}% divergent" if fraction else ""


def join_notes(*notes: str) -> str:
    return "; ".join(note for note in notes if note)
