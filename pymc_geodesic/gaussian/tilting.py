"""Botev's minimax exponential tilting of the sequential proposal for a `Box`.

With ``C = box.factor`` and ``K = C Cᵀ - I``, his saddle point is the root of ``m - mean(K m)``,
where ``mean(s)`` holds the means of standard normals on the intervals ``[lower - s, upper - s]``.
It lies at ``(K + I) m`` in the box. The Jacobian is ``I + D K``, where D is diagonal and holds one
minus the variances on those intervals.
"""

from typing import NamedTuple

import numpy as np

from pymc_geodesic.gaussian.box import Box, BoxGradient, factor_in_place
from pymc_geodesic.gaussian.intervals import (
    LOWER,
    LOWER_HAZARD,
    TABLE_HEIGHT,
    UPPER,
    UPPER_HAZARD,
    WIDTH,
    compute_log_mass,
    measure_intervals,
)
from pymc_geodesic.jit import Matrix, Vector, compiled, compiled_with_runtime
from pymc_geodesic.jit.loops import copy

_MAX_EVALUATIONS = 300
_TOLERANCE = 1e-8
"""For each residual, relative to one plus the size of its mean."""


class Tilt(NamedTuple):
    means: Vector
    """m."""
    saddle: Vector
    variances: Vector
    residual: Vector
    lower_slope: Vector
    """The derivative of each interval's mean in its lower end. With `upper_slope` it sums to D."""
    upper_slope: Vector
    root_slope: Vector
    """The square root of D."""
    coupling: Matrix
    """K."""
    system: Matrix
    """The Cholesky factor of ``I + √D K √D``."""
    table: Matrix


@compiled_with_runtime
def solve_tilt(box: Box) -> tuple[Tilt, float]:
    """The tilt, and the upper bound of the untwisted log-weights, by damped Newton steps.

    The bound is +∞ if they did not converge. Any tilt still gives a consistent estimate.
    """
    size, factor = len(box.lower), box.factor
    vectors, matrices = np.zeros((10, size)), np.empty((2, size, size))
    tilt = Tilt(
        vectors[0],
        vectors[1],
        vectors[2],
        vectors[3],
        vectors[4],
        vectors[5],
        vectors[6],
        matrices[0],
        matrices[1],
        np.empty((TABLE_HEIGHT, size)),
    )
    start, step, correction = vectors[7], vectors[8], vectors[9]
    for i in range(size):
        for j in range(i + 1):
            total = factor[i, j] if j < i else 0.0
            for k in range(j):
                total += factor[i, k] * factor[j, k]
            tilt.coupling[i, j] = tilt.coupling[j, i] = total

    best_norm, step_size, is_converged = np.inf, 1.0, False
    for _ in range(_MAX_EVALUATIONS):
        norm, is_converged = _evaluate_residual(box, tilt)
        if is_converged or norm < (1 - 1e-4 * step_size) * best_norm:
            _factor_jacobian(tilt)
            # The inverse of the Jacobian is I - √D (I + √D K √D)⁻¹ √D K.
            _multiply(tilt.coupling, tilt.residual, correction)
            _solve_scaled_system(tilt, correction)
            for i in range(size):
                start[i], step[i] = tilt.means[i], correction[i] - tilt.residual[i]
            best_norm, step_size = norm, min(4 * step_size, 1.0)
            if is_converged:
                break
        else:
            step_size /= 2
        for i in range(size):
            tilt.means[i] = start[i] + step_size * step[i]

    log_bound = 0.0
    _multiply(tilt.coupling, tilt.means, tilt.saddle)
    for i in range(size):
        log_bound += compute_log_mass(tilt.table, i) - tilt.means[i] * tilt.saddle[i] / 2
        tilt.saddle[i] += tilt.means[i]
    return tilt, log_bound if is_converged else np.inf


@compiled
def _evaluate_residual(box: Box, tilt: Tilt) -> tuple[float, bool]:
    """Write the residual and the slopes. Return its squared norm, and whether it is negligible."""
    table, offsets = tilt.table, tilt.residual
    _multiply(tilt.coupling, tilt.means, offsets)
    for i in range(len(offsets)):
        table[LOWER, i], table[UPPER, i] = box.lower[i] - offsets[i], box.upper[i] - offsets[i]
        table[WIDTH, i] = box.width[i]
    measure_intervals(table, True)
    norm, is_negligible = 0.0, True
    for i in range(len(offsets)):
        lower, upper = table[LOWER, i], table[UPPER, i]
        mean = min(max(table[LOWER_HAZARD, i] - table[UPPER_HAZARD, i], lower), upper)
        tilt.lower_slope[i] = table[LOWER_HAZARD, i] * (mean - lower)
        tilt.upper_slope[i] = table[UPPER_HAZARD, i] * (upper - mean)
        # The upper limit always holds, and removes a narrow interval's round-off.
        variance = 1 - tilt.lower_slope[i] - tilt.upper_slope[i]
        tilt.variances[i] = min(max(variance, 0.0), box.width[i] ** 2 / 12)
        tilt.residual[i] = tilt.means[i] - mean
        norm += tilt.residual[i] ** 2
        is_negligible &= abs(tilt.residual[i]) < _TOLERANCE * (1 + abs(mean))
    return norm, is_negligible


@compiled
def _factor_jacobian(tilt: Tilt) -> None:
    for i in range(len(tilt.means)):
        tilt.root_slope[i] = np.sqrt(1 - tilt.variances[i])
        for j in range(i + 1):
            tilt.system[i, j] = tilt.root_slope[i] * tilt.coupling[i, j] * tilt.root_slope[j]
        tilt.system[i, i] += 1
    factor_in_place(tilt.system)


@compiled
def _solve_scaled_system(tilt: Tilt, vector: Vector) -> None:
    """Multiply ``vector`` by ``√D (I + √D K √D)⁻¹ √D`` in place."""
    system = tilt.system
    for i in range(len(vector)):
        total = tilt.root_slope[i] * vector[i]
        for j in range(i):
            total -= system[i, j] * vector[j]
        vector[i] = total / system[i, i]
    for i in range(len(vector) - 1, -1, -1):
        solution = vector[i] / system[i, i]
        for j in range(i):
            vector[j] -= system[i, j] * solution
        vector[i] = tilt.root_slope[i] * solution


@compiled
def _multiply(matrix: Matrix, vector: Vector, out: Vector) -> None:
    for i in range(len(out)):
        total = 0.0
        for j in range(len(vector)):
            total += matrix[i, j] * vector[j]
        out[i] = total


@compiled_with_runtime
def pull_back_tilt(
    box: Box,
    tilt: Tilt,
    mean_adjoint: Vector,
    saddle_adjoint: Vector,
    variance_adjoint: Vector,
    gradient: BoxGradient,
) -> None:
    """Add the derivatives that act through the tilt, by implicit differentiation."""
    size, factor, means, table = len(mean_adjoint), box.factor, tilt.means, tilt.table
    vectors = np.zeros((4, size))
    offset_adjoint, adjoint, solution, coupled = vectors[0], vectors[1], vectors[2], vectors[3]
    for i in range(size):
        mean, variance = means[i] - tilt.residual[i], tilt.variances[i]
        lower_slope = table[LOWER_HAZARD, i] * (variance - (mean - table[LOWER, i]) ** 2)
        upper_slope = table[UPPER_HAZARD, i] * ((table[UPPER, i] - mean) ** 2 - variance)
        gradient.lower[i] += variance_adjoint[i] * lower_slope
        gradient.upper[i] += variance_adjoint[i] * upper_slope
        offset_adjoint[i] = saddle_adjoint[i] - variance_adjoint[i] * (lower_slope + upper_slope)
    _multiply(tilt.coupling, offset_adjoint, adjoint)
    for i in range(size):
        adjoint[i] += mean_adjoint[i] + saddle_adjoint[i]
    # The solution is D times the multiplier J⁻ᵀ adjoint.
    copy(adjoint, solution)
    _solve_scaled_system(tilt, solution)
    _multiply(tilt.coupling, solution, coupled)
    for i in range(size):
        gradient.lower[i] += (adjoint[i] - coupled[i]) * tilt.lower_slope[i]
        gradient.upper[i] += (adjoint[i] - coupled[i]) * tilt.upper_slope[i]
        offset_adjoint[i] -= solution[i]
    for j in range(size):
        projected_mean = projected_adjoint = 0.0
        for i in range(j, size):
            projected_mean += factor[i, j] * means[i]
            projected_adjoint += factor[i, j] * offset_adjoint[i]
        for i in range(j + 1, size):
            gradient.factor[i, j] += offset_adjoint[i] * projected_mean
            gradient.factor[i, j] += means[i] * projected_adjoint
