"""The probability of a box in two or three dimensions, by Plackett's identity.

An orthant's derivative in a correlation is a bivariate density times a conditional probability.
Its integral from independence gives the orthant with a small absolute error, at any correlation.
"""

from math import erfc, pi, sqrt

import numpy as np

from pymc_geodesic.common.arrays import Ints
from pymc_geodesic.gaussian.box import Row
from pymc_geodesic.gaussian.special import (
    SQRT_TWO_PI,
    compute_exp,
    compute_scaled_tail,
    prefer_wide_vectors,
    sum_elements,
)
from pymc_geodesic.jit import Matrix, compiled, compiled_with_runtime

_NODE_COUNT, _PANEL_RATIO = 16, 4
_NODES, _NODE_WEIGHTS = map(np.ascontiguousarray, np.polynomial.legendre.leggauss(_NODE_COUNT))
_MAX_BOUND = 50.0
"""In standard deviations. The density there underflows to zero."""

# The rows of the workspace, which has a column for each node.
_CORRELATION, _COMPLEMENT, _WEIGHT, _ARGUMENT, _TERM = range(5)
# Further rows, with a column for each coordinate. A pair has the column of the third coordinate.
_SCALE, _SIGN, _BOUND, _PAIR, _PAIR_COMPLEMENT, _BOUND_SLOPE, _PAIR_SLOPE = range(5, 12)


@compiled_with_runtime
def integrate_by_plackett(row: Row, indices: Ints, gradient: Row) -> float:
    """The probability, whose derivatives are added to ``gradient``. Zero for invalid parameters.

    ``indices`` holds the bounded coordinates. The box is a signed sum of orthants, one for each
    finite corner. Two dimensions are treated as three, of which the last has no bound.
    """
    table, covariance = np.zeros((_PAIR_SLOPE + 1, _NODE_COUNT)), row.covariance
    scale, sign, two_sided_mask = table[_SCALE], table[_SIGN], 0
    for k, i in enumerate(indices):
        if not (0 < covariance[i, i] < np.inf and np.isfinite(row.mean[i])):
            return 0.0
        scale[k], sign[k] = sqrt(covariance[i, i]), 1.0 if row.upper[i] < np.inf else -1.0
        two_sided_mask |= (row.lower[i] > -np.inf and row.upper[i] < np.inf) << k
        for m, j in enumerate(indices[:k]):
            symmetric = (covariance[i, j] + covariance[j, i]) / 2
            table[_PAIR, 3 - k - m] = symmetric / (sign[k] * scale[k] * sign[m] * scale[m])
    for k in range(3):
        table[_PAIR_COMPLEMENT, k] = np.sqrt((1 - table[_PAIR, k]) * (1 + table[_PAIR, k]))
    product = table[_PAIR_COMPLEMENT, 1] * table[_PAIR_COMPLEMENT, 2]
    partial = table[_PAIR, 0] - table[_PAIR, 1] * table[_PAIR, 2]
    root_determinant = np.sqrt((product - partial) * (product + partial))
    if not (root_determinant > 0 and table[_PAIR_COMPLEMENT, 0] > 0):
        return 0.0

    total, table[_BOUND, 2] = 0.0, _MAX_BOUND
    for corner in range(two_sided_mask + 1):
        if corner & ~two_sided_mask:
            continue
        parity = 1.0
        for k, i in enumerate(indices):
            bound = row.lower[i] if corner >> k & 1 or sign[k] < 0 else row.upper[i]
            standardised = sign[k] * (bound - row.mean[i]) / scale[k]
            table[_BOUND, k] = min(max(standardised, -_MAX_BOUND), _MAX_BOUND)
            parity *= -1.0 if corner >> k & 1 else 1.0
        total += parity * _integrate_orthant(table, root_determinant)
        _differentiate_orthant(table, root_determinant)
        for k, i in enumerate(indices):
            slope = parity * table[_BOUND_SLOPE, k] / scale[k]
            bounds = gradient.lower if corner >> k & 1 or sign[k] < 0 else gradient.upper
            bounds[i] += sign[k] * slope
            gradient.mean[i] -= sign[k] * slope
            gradient.covariance[i, i] -= slope * table[_BOUND, k] / (2 * scale[k])
            for m, j in enumerate(indices):
                if m != k:
                    half = parity * table[_PAIR_SLOPE, 3 - k - m] / (2 * scale[k])
                    gradient.covariance[i, j] += half * sign[k] * sign[m] / scale[m]
                    gradient.covariance[i, i] -= half * table[_PAIR, 3 - k - m] / scale[k]
    return total


@compiled
def _integrate_orthant(table: Matrix, root_determinant: float) -> float:
    """The last coordinate's multiple correlation with the others rises from zero to its value."""
    bound, pair, complement = table[_BOUND], table[_PAIR], table[_PAIR_COMPLEMENT, 2]
    total = _integrate_pair(table, bound[0], bound[1], pair[2], complement)
    total *= _compute_cdf(bound[2])
    for j in range(2):
        # The last coordinate's loadings on coordinate j, and on the other one's residual.
        direct, indirect = pair[1 - j], (pair[j] - pair[2] * pair[1 - j]) / complement
        multiple = sqrt(direct**2 + indirect**2)
        if direct != 0:
            loadings = direct / multiple, indirect / multiple
            bounds = bound[j], (bound[1 - j] - pair[2] * bound[j]) / complement, bound[2]
            end = multiple / (1 + root_determinant / complement)
            total += _integrate_conditional_term(table, bounds, loadings, end)
    return total


@compiled
def _differentiate_orthant(table: Matrix, root_determinant: float) -> None:
    bound, pair, complement = table[_BOUND], table[_PAIR], table[_PAIR_COMPLEMENT]
    for i in range(3):
        j, k, density = (i + 1) % 3, (i + 2) % 3, _compute_density(bound[i])
        if density == 0:
            table[_BOUND_SLOPE, i] = table[_PAIR_SLOPE, k] = 0.0
            continue
        # The orthant of coordinates j and k, given that i is at its bound.
        first = (bound[j] - pair[k] * bound[i]) / complement[k]
        second = (bound[k] - pair[j] * bound[i]) / complement[j]
        product = complement[j] * complement[k]
        partial, residual = (pair[i] - pair[j] * pair[k]) / product, root_determinant / product
        table[_BOUND_SLOPE, i] = density * _integrate_pair(table, first, second, partial, residual)
        last = _compute_cdf((second - partial * first) / residual)
        table[_PAIR_SLOPE, k] = density * _compute_density(first) / complement[k] * last


@compiled
def _integrate_pair(
    table: Matrix, first: float, second: float, correlation: float, complement: float
) -> float:
    """A bivariate orthant. ``complement`` is ``sqrt(1 - correlation**2)``."""
    prefer_wide_vectors()
    direction = 1.0 if correlation > 0 else -1.0
    total, start, end = 0.0, 0.0, abs(correlation) / (1 + complement)
    while start < end:
        start = _fill_panel(table, start, end)
        for k in range(table.shape[1]):
            distance = second - direction * table[_CORRELATION, k] * first
            exponent = (distance / table[_COMPLEMENT, k]) ** 2 + first**2
            table[_TERM, k] = table[_WEIGHT, k] * compute_exp(-0.5 * exponent)
        total += sum_elements(table[_TERM])
    return _compute_cdf(first) * _compute_cdf(second) + direction * total


@compiled
def _integrate_conditional_term(
    table: Matrix, bounds: tuple[float, float, float], loadings: tuple[float, float], end: float
) -> float:
    """The part of a trivariate orthant that is due to the first and last coordinates' correlation.

    ``bounds`` are those of the first coordinate, the second one's residual and the last coordinate.
    """
    prefer_wide_vectors()
    (first, second, last), (direct, indirect) = bounds, loadings
    total, start = 0.0, 0.0
    while start < end:
        start = _fill_panel(table, start, end)
        for k in range(table.shape[1]):
            loading, complement = indirect * table[_CORRELATION, k], table[_COMPLEMENT, k]
            variance = complement**2 + loading**2
            distance = last - direct * table[_CORRELATION, k] * first
            inverse = 1 / (complement * np.sqrt(variance))
            table[_ARGUMENT, k] = (second * variance - loading * distance) * inverse
            ratio = complement**2 * inverse
            table[_WEIGHT, k] *= ratio
            table[_TERM, k] = (distance * complement * inverse) ** 2 + first**2
        for k in range(table.shape[1]):
            table[_WEIGHT, k] *= compute_exp(-0.5 * table[_TERM, k])
        for k in range(table.shape[1]):
            table[_TERM, k] = compute_exp(-0.5 * table[_ARGUMENT, k] ** 2)
        for k in range(table.shape[1]):
            tail = table[_TERM, k] * compute_scaled_tail(abs(table[_ARGUMENT, k]))
            table[_TERM, k] = table[_WEIGHT, k] * (tail if table[_ARGUMENT, k] < 0 else 1 - tail)
        total += sum_elements(table[_TERM])
    return direct * total


@compiled
def _fill_panel(table: Matrix, start: float, end: float) -> float:
    """Write a Gauss rule for ``dθ / 2π`` at the correlation ``sin θ``, and return where it stops.

    The variable is ``tan(θ / 2)``. Panels shrink geometrically towards the singularity at 1. Their
    ends are fixed, so that each appears with zero length and the integral is continuous.
    """
    prefer_wide_vectors()
    stop = min(1 - (1 - start) / _PANEL_RATIO, end)
    half_length = (stop - start) / 2
    for k in range(table.shape[1]):
        tangent = start + half_length * (1 + _NODES[k])
        inverse = 1 / (1 + tangent**2)
        table[_CORRELATION, k] = 2 * tangent * inverse
        table[_COMPLEMENT, k] = (1 - tangent) * (1 + tangent) * inverse
        table[_WEIGHT, k] = half_length * (1 / pi) * _NODE_WEIGHTS[k] * inverse
    # Round-off can put `end` at or above 1, which no panel reaches.
    return stop if stop < 1 - 1e-12 else end


@compiled
def _compute_cdf(x: float) -> float:
    return erfc(-sqrt(0.5) * x) / 2


@compiled
def _compute_density(x: float) -> float:
    return np.exp(-0.5 * x * x) * (1 / SQRT_TWO_PI)
