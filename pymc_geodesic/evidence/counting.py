"""Estimate the log-probability of a set by counting the draws that are in it."""

from collections.abc import Callable
from math import log, sqrt
from typing import NamedTuple

from pymc_geodesic.bridge_sampling.estimate import Estimate

_INITIAL_DRAWS = 4000
_MIN_HITS = 40
"""With fewer effective draws in the set, the estimate of the variance is unreliable."""
_ADDED_MISSES = 4
"""In the variance only, so that the error still covers the truth if nearly every draw is a hit."""


class Tally(NamedTuple):
    hit_count: int
    draw_count: int
    ess: float
    """The effective sample size of the set's indicator."""


def estimate_log_fraction(
    count_hits: Callable[[int], Tally], error: float, max_draws: float
) -> Estimate | None:
    """Return an estimate within ``error``, or None if that would take over ``max_draws``.

    ``count_hits(n)`` extends its sample to at least n draws, and returns the tally of all of them.
    """
    requested_count = _INITIAL_DRAWS
    while True:
        hit_count, draw_count, ess = count_hits(requested_count)
        effective_hits = max(hit_count, 1) * ess / draw_count
        variance = (1 - hit_count / draw_count + _ADDED_MISSES / ess) / effective_hits
        growth = max(variance / error**2, _MIN_HITS / effective_hits)
        if growth <= 1:
            return Estimate(log(hit_count / draw_count), sqrt(variance))
        if growth * draw_count > max_draws:
            return None
        requested_count = int(draw_count * min(max(growth, 1.05), 4))
