"""Find the intervals of a line on which a constraint is violated."""

from collections.abc import Callable

import numpy as np
from scipy.optimize import brentq, minimize_scalar

from pymc_geodesic.common.arrays import Floats

Slack = Callable[[float], float]
"""A finite function of the distance along a line, which is positive where a constraint holds."""


def find_gap(slack: Slack, grid: Floats) -> tuple[float, float] | None:
    """Return the ends of the first interval of violation after which the constraint holds again.

    ``grid`` is increasing, and ``slack(grid[0])`` is positive.
    """
    if (entry := find_sign_change(slack, grid)) is None:
        return None
    remaining = np.append(entry[1], grid[grid > entry[1]])
    if (reentry := find_sign_change(lambda distance: -slack(distance), remaining)) is None:
        return None
    start, end = (brentq(slack, *ends, rtol=1e-6, disp=False) for ends in (entry, reentry))
    return start, end


def find_sign_change(slack: Slack, grid: Floats) -> tuple[float, float] | None:
    """Return a bracket of the first distance at which ``slack`` turns negative.

    Each local minimum on ``grid`` is refined, so the negative interval may be far narrower than
    the grid's spacing.
    """
    values = [slack(grid[0])]
    for index in range(1, len(grid)):
        values.append(slack(grid[index]))
        if values[-1] < 0:
            return grid[index - 1], grid[index]
        if index > 1 and values[-3] > values[-2] < values[-1]:
            low, high = grid[index - 2], grid[index]
            options = {"xatol": 1e-9 * (high - low)}
            minimum = minimize_scalar(slack, bounds=(low, high), options=options)
            if minimum.fun < 0:
                return low, minimum.x
    return None
