"""Which coordinates of a box to integrate, and in which order."""

import numpy as np

from pymc_geodesic.common.arrays import Ints
from pymc_geodesic.gaussian.box import Row
from pymc_geodesic.gaussian.intervals import (
    INFINITY,
    LOWER,
    LOWER_HAZARD,
    TABLE_HEIGHT,
    UPPER,
    UPPER_HAZARD,
    WIDTH,
    compute_log_mass,
    measure_intervals,
)
from pymc_geodesic.jit import Vector, compiled_with_runtime

GIVEN_ORDER, GREEDY_ORDER, BISECTION_ORDER = range(3)
"""Only the greedy order depends on the box's parameters, and so makes the value discontinuous."""

_TIE_BREAK = 1e-4
"""Keeps a symmetric problem away from the discontinuity at which two coordinates swap."""


@compiled_with_runtime
def find_bounded_coordinates(lower: Vector, upper: Vector) -> Ints:
    """The others integrate to one."""
    indices, count = np.empty(len(lower), np.int64), 0
    for i in range(len(lower)):
        if lower[i] > -np.inf or upper[i] < np.inf:
            indices[count] = i
            count += 1
    return indices[:count]


@compiled_with_runtime
def bisect_coordinates(indices: Ints) -> None:
    """Permute ``indices`` as for a Brownian bridge: the midpoint, then those of both halves.

    If neighbours are positively correlated, the first coordinates then determine most of a weight,
    and they are the ones in which the points are the most uniform.
    """
    original, ranges, count = indices.copy(), np.empty((len(indices) + 1, 2), np.int64), 1
    ranges[0, 0], ranges[0, 1] = 0, len(indices)
    for k in range(len(indices)):
        middle = (ranges[k, 0] + ranges[k, 1]) // 2
        indices[k] = original[middle]
        for start, stop in (ranges[k, 0], middle), (middle + 1, ranges[k, 1]):
            if start < stop:
                ranges[count, 0], ranges[count, 1] = start, stop
                count += 1


@compiled_with_runtime
def sort_coordinates(row: Row, indices: Ints) -> None:
    """Permute ``indices`` by the greedy rule of Genz and Bretz, within a pivoted Cholesky.

    Next comes the coordinate that is least likely to meet its bounds, with the earlier ones at
    their truncated means.
    """
    mean, covariance, lower, upper = row
    factor, table = np.empty((len(mean), len(indices))), np.empty((TABLE_HEIGHT, len(indices)))
    means, variances = mean.copy(), np.empty(len(mean))
    for i in indices:
        variances[i] = covariance[i, i]
    for step in range(len(indices) - 1):
        for k, i in enumerate(indices):
            scale = np.sqrt(variances[i])
            table[LOWER, k] = max((lower[i] - means[i]) / scale, -INFINITY)
            table[UPPER, k] = min((upper[i] - means[i]) / scale, INFINITY)
            table[WIDTH, k] = min((upper[i] - lower[i]) / scale, INFINITY)
        measure_intervals(table, True)
        best, best_score = step, np.inf
        for k in range(step, len(indices)):
            score = compute_log_mass(table, k) * (1 - _TIE_BREAK * indices[k] / len(mean))
            if score < best_score:
                best, best_score = k, score
        truncated_mean = table[LOWER_HAZARD, best] - table[UPPER_HAZARD, best]
        pivot = indices[best]
        indices[step], indices[best] = pivot, indices[step]
        for i in indices[step + 1 :]:
            total = covariance[i, pivot]
            for j in range(step):
                total -= factor[i, j] * factor[pivot, j]
            factor[i, step] = total / np.sqrt(variances[pivot])
            means[i] += factor[i, step] * truncated_mean
            variances[i] -= factor[i, step] ** 2
