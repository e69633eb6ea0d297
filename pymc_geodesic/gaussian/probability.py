"""The log-probabilities of many Gaussian boxes, each packed in a row, and their gradients.

A row holds the mean, the lower and the upper bounds, the flattened covariance and the tolerance.
"""

import numpy as np

from pymc_geodesic.common.arrays import Ints
from pymc_geodesic.gaussian.accuracy import MAX_PLACKETT_DIMENSION
from pymc_geodesic.gaussian.box import (
    Row,
    pull_back_standardisation,
    split_row,
    standardise_box,
)
from pymc_geodesic.gaussian.cubature import integrate_box
from pymc_geodesic.gaussian.ordering import (
    BISECTION_ORDER,
    GREEDY_ORDER,
    bisect_coordinates,
    find_bounded_coordinates,
    sort_coordinates,
)
from pymc_geodesic.gaussian.plackett import integrate_by_plackett
from pymc_geodesic.gaussian.points import MAX_DIMENSION
from pymc_geodesic.gaussian.special import compute_smoothstep
from pymc_geodesic.jit import Vector, compiled_with_runtime

_DIMENSION_MESSAGE = f"A Gaussian box may have at most {MAX_DIMENSION} bounded coordinates."
_MIN_PLACKETT_PROBABILITY, _MAX_TILTED_PROBABILITY = 1e-7, 1e-6
"""Plackett's formula has a small absolute error, and the tilted rules a small relative one. Between
these probabilities their results are blended, so that the function is smooth."""


@compiled_with_runtime
def integrate_rows(elements: Vector, settings: Vector) -> Vector:
    """The log-probability of each row of the flattened ``elements``, then all the rows' gradients.

    ``settings`` holds the order of integration and the length of a row. An empty box gives −∞.
    NaN input, or a covariance that is not positive definite, gives NaN.
    """
    order, length = int(settings[0]), int(settings[1])
    # A row has size * (size + 3) + 1 elements.
    size, count = int(np.sqrt(length)) - 1, len(elements) // length
    results = np.zeros(count + len(elements))
    for index in range(count):
        start, stop = index * length, (index + 1) * length
        row, gradient = elements[start:stop], results[count + start : count + stop]
        results[index] = _integrate_row(row, size, order, index, gradient)
    return results


@compiled_with_runtime
def _integrate_row(
    elements: Vector, size: int, order: int, seed: int, derivatives: Vector
) -> float:
    row, gradient = split_row(elements[:-1], size), split_row(derivatives[:-1], size)
    lower, upper, is_empty = row.lower, row.upper, False
    for i in range(size):
        if np.isnan(lower[i]) or np.isnan(upper[i]):
            return np.nan
        is_empty |= lower[i] >= upper[i]
    if is_empty:
        return -np.inf
    indices = find_bounded_coordinates(lower, upper)
    if len(indices) > MAX_DIMENSION:
        raise ValueError(_DIMENSION_MESSAGE)
    probability = 0.0
    if 2 <= len(indices) <= MAX_PLACKETT_DIMENSION:
        probability = integrate_by_plackett(row, indices, gradient)
    if probability >= _MAX_TILTED_PROBABILITY:
        for i in range(len(derivatives)):
            derivatives[i] *= 1 / probability
        return min(np.log(probability), 0.0)

    tilted = np.zeros(len(derivatives))
    value, tilted[-1] = _integrate_by_tilting(
        row, indices, elements[-1], order, seed, split_row(tilted[:-1], size)
    )
    weight = scale = 0.0
    if probability > _MIN_PLACKETT_PROBABILITY:
        span = np.log(_MAX_TILTED_PROBABILITY / _MIN_PLACKETT_PROBABILITY)
        weight, slope = compute_smoothstep(np.log(probability / _MIN_PLACKETT_PROBABILITY) / span)
        difference = np.log(probability) - value
        value += weight * difference
        scale = (weight + difference * slope / span) / probability
    for i in range(len(derivatives)):
        derivatives[i] = scale * derivatives[i] + (1 - weight) * tilted[i]
    return value


@compiled_with_runtime
def _integrate_by_tilting(
    row: Row, indices: Ints, tolerance: float, order: int, seed: int, gradient: Row
) -> tuple[float, float]:
    """The log-probability and its derivative in ``tolerance``. Adds the others to ``gradient``."""
    if order == GREEDY_ORDER:
        sort_coordinates(row, indices)
    elif order == BISECTION_ORDER:
        bisect_coordinates(indices)
    box, is_valid = standardise_box(row, indices)
    if not is_valid:
        return np.nan, 0.0
    value, adjoint, tolerance_slope = integrate_box(box, tolerance, seed)
    pull_back_standardisation(box, adjoint)
    for k, i in enumerate(indices):
        gradient.lower[i] += adjoint.lower[k]
        gradient.upper[i] += adjoint.upper[k]
        gradient.mean[i] -= adjoint.lower[k] + adjoint.upper[k]
        for m, j in enumerate(indices[: k + 1]):
            gradient.covariance[i, j] += adjoint.factor[k, m] / 2
            gradient.covariance[j, i] += adjoint.factor[k, m] / 2
    return value, tolerance_slope
