"""The log-probability of a `Box`, with the exact gradient of the computed value."""

import numpy as np

from pymc_geodesic.gaussian.accuracy import (
    BLOCK_SIZE,
    LATTICE_RATE,
    LATTICE_SCALES,
    MAX_LATTICE_DIMENSION,
    MIN_VARIATION,
    SOBOL_EXPONENT,
    SOBOL_SCALE,
    predict_sobol_rate,
    warn_of_excess_error,
)
from pymc_geodesic.gaussian.box import Box, BoxGradient
from pymc_geodesic.gaussian.intervals import (
    LOWER,
    LOWER_HAZARD,
    UPPER,
    UPPER_HAZARD,
    WIDTH,
    compute_log_mass,
    measure_intervals,
)
from pymc_geodesic.gaussian.points import (
    MAX_LEVEL,
    MIN_FRACTION,
    fill_lattice_points,
    fill_sobol_points,
)
from pymc_geodesic.gaussian.proposal import (
    Block,
    Proposal,
    allocate_block,
    allocate_proposal,
    propose_block,
    pull_back_block,
)
from pymc_geodesic.gaussian.special import (
    compute_exp,
    compute_smoothstep,
    prefer_wide_vectors,
    sum_elements,
)
from pymc_geodesic.gaussian.tilting import Tilt, solve_tilt
from pymc_geodesic.gaussian.twisting import build_proposal, pull_back_proposal
from pymc_geodesic.jit import Vector, compiled, compiled_with_runtime
from pymc_geodesic.jit.blas import dot
from pymc_geodesic.jit.loops import add_scaled

_MAX_STEEPNESS = 100
"""Beyond it the error is that of a step function, and no longer increases."""
_MAX_WORK = 2**27
"""Points times coordinates for one box, which take some seconds."""

_STEPS = np.linspace(-2.95, 2.95, 48)
_NODES = 1 / (1 + np.exp(-np.pi * np.sinh(_STEPS)))
_NODE_WEIGHTS = np.cosh(_STEPS) * _NODES * _NODES[::-1]
_NODE_WEIGHTS /= _NODE_WEIGHTS.sum()
"""The tanh-sinh rule on (0, 1), which resolves a singularity or a thin layer at either end."""


@compiled_with_runtime
def integrate_box(box: Box, tolerance: float, seed: int) -> tuple[float, BoxGradient, float]:
    """The log-probability, and its derivatives in the box and in ``tolerance``.

    ``tolerance`` is the root mean square error to aim at, and ``seed`` selects a scrambling.
    """
    size = len(box.lower)
    derivatives = np.zeros((size + 2, size))
    gradient = BoxGradient(derivatives[:size], derivatives[size], derivatives[size + 1])
    tilt, log_bound = solve_tilt(box)
    if _is_diagonal(box):
        _differentiate_diagonal(tilt, gradient)
        return log_bound, gradient, 0.0
    proposal, twist, log_constant = build_proposal(box, tilt, size > 2)
    adjoint, tolerance_slope = allocate_proposal(size), 0.0
    if size == 2:
        log_scale, total, count = _integrate_pair(proposal, adjoint)
    else:
        log_scale, total, count, tolerance_slope = _integrate_sequence(
            box, proposal, tolerance, seed, gradient, adjoint
        )
    for i in range(size):
        for j in range(i):
            adjoint.regression[i, j] /= total
        for vector in (adjoint.shift, adjoint.curvature, adjoint.lower, adjoint.upper):
            vector[i] /= total
    pull_back_proposal(box, tilt, twist, proposal, adjoint, gradient)
    return min(log_constant + log_scale + np.log(total / count), 0.0), gradient, tolerance_slope


@compiled
def _is_diagonal(box: Box) -> bool:
    for i in range(len(box.lower)):
        for j in range(i):
            if box.factor[i, j] != 0:
                return False
    return True


@compiled
def _differentiate_diagonal(tilt: Tilt, gradient: BoxGradient) -> None:
    """The tilt is zero, and its table holds the box's own intervals."""
    for i in range(len(tilt.means)):
        gradient.lower[i] = -tilt.table[LOWER_HAZARD, i]
        gradient.upper[i] = tilt.table[UPPER_HAZARD, i]
        for j in range(i):
            gradient.factor[i, j] = tilt.means[i] * tilt.means[j]


@compiled_with_runtime
def _integrate_pair(proposal: Proposal, adjoint: Proposal) -> tuple[float, float, float]:
    """Quadrature in the first coordinate, split where the second one's mean crosses its bounds.

    Returns the weights' log-scale, their scaled sum, and the sum of the rule's own weights.
    """
    ends = np.array([0.0, 0.0, 0.0, 1.0])
    ends[1], ends[2] = _find_crossings(proposal)
    piece_count = 0
    for piece in range(3):
        if ends[piece + 1] > ends[piece_count]:
            piece_count += 1
            ends[piece_count] = ends[piece + 1]
    block = allocate_block(2, piece_count * len(_NODES))
    for k in range(len(block.weights)):
        piece, node = divmod(k, len(_NODES))
        fraction = ends[piece] + (ends[piece + 1] - ends[piece]) * _NODES[node]
        block.fractions[0, k] = min(max(fraction, MIN_FRACTION), 1 - MIN_FRACTION)
        block.weights[k] = (ends[piece + 1] - ends[piece]) * _NODE_WEIGHTS[node]
    propose_block(proposal, block, 1)
    log_scale = _find_max(block.log_weights)
    total = _scale_weights(block, log_scale, 1.0)
    pull_back_block(proposal, block, adjoint)
    return log_scale, total, 1.0


@compiled_with_runtime
def _find_crossings(proposal: Proposal) -> tuple[float, float]:
    """The fractions of the first coordinate's proposal that lie above each crossing, in order."""
    table, slope, shift = allocate_block(0, 3).table, proposal.regression[1, 0], proposal.shift
    lower, upper = proposal.lower[0] + shift[0], proposal.upper[0] + shift[0]
    for k, bound in enumerate((proposal.lower[1], proposal.upper[1])):
        table[LOWER, k] = min(max(shift[0] - (bound + shift[1]) / slope, lower), upper)
    table[LOWER, 2] = lower
    for k in range(3):
        table[UPPER, k], table[WIDTH, k] = upper, upper - table[LOWER, k]
    measure_intervals(table, True)
    log_total = compute_log_mass(table, 2)
    first = min(np.exp(compute_log_mass(table, 0) - log_total), 1.0) if table[WIDTH, 0] else 0.0
    second = min(np.exp(compute_log_mass(table, 1) - log_total), 1.0) if table[WIDTH, 1] else 0.0
    return min(first, second), max(first, second)


@compiled_with_runtime
def _integrate_sequence(
    box: Box,
    proposal: Proposal,
    tolerance: float,
    seed: int,
    gradient: BoxGradient,
    adjoint: Proposal,
) -> tuple[float, float, float, float]:
    """Return the results of `_integrate_pair`, and the value's derivative in ``tolerance``.

    The error model sets the point count. The weight of the second half of the points rises from 0
    to 1 with the predicted error, so that the value is a smooth function of the box.
    """
    size = len(box.lower)
    pilot = block = allocate_block(size, BLOCK_SIZE)
    _propose_points(proposal, pilot, seed, 0)
    log_scale = _find_max(pilot.log_weights)
    pilot_total = _scale_weights(pilot, log_scale, 1.0)
    square_total = dot(pilot.weights, pilot.weights)
    steepness = _measure_steepness(box)
    saturation = 1 / (1 + steepness / _MAX_STEEPNESS)
    # The elasticities are those of `error_scale`, in the saturated steepness and the second moment.
    if size <= MAX_LATTICE_DIMENSION:
        error_scale = LATTICE_SCALES[size - 3] * (steepness * saturation) ** (size - 1)
        rate, steepness_elasticity, moment_elasticity = LATTICE_RATE, size - 1.0, 0.0
    else:
        second_moment = BLOCK_SIZE * square_total / pilot_total**2
        min_variance = MIN_VARIATION**2 * steepness * saturation
        variance = second_moment - 1 + min_variance
        error_scale = SOBOL_SCALE * (steepness * saturation) ** SOBOL_EXPONENT * np.sqrt(variance)
        rate = predict_sobol_rate(size)
        steepness_elasticity = SOBOL_EXPONENT + min_variance / (2 * variance)
        moment_elasticity = second_moment / (2 * variance)
    count, extra_weight, extra_weight_slope = _choose_point_count(
        size, error_scale / tolerance, rate
    )

    total, extra_total, slope = pilot_total, 0.0, 0.0
    for start in range(BLOCK_SIZE, 2 * count if extra_weight > 0 else count, BLOCK_SIZE):
        if start == BLOCK_SIZE:
            block = allocate_block(size, BLOCK_SIZE)
        _propose_points(proposal, block, seed, start)
        block_total = _scale_weights(block, log_scale, 1.0 if start < count else extra_weight)
        total += block_total
        extra_total += 0.0 if start < count else block_total
        pull_back_block(proposal, block, adjoint)
    if extra_weight > 0:
        # The value also depends on the box through `error_scale`.
        slope = (extra_total / extra_weight - total / (1 + extra_weight)) * extra_weight_slope
        scale = 2 * slope * steepness_elasticity * saturation / (steepness * size * total)
        for i in range(size):
            add_scaled(scale, box.factor[i, :i], gradient.factor[i, :i])
        scale = 2 * slope * moment_elasticity
        for k in range(BLOCK_SIZE):
            pilot.weights[k] *= 1 + scale * (pilot.weights[k] / square_total - 1 / pilot_total)
    pull_back_block(proposal, pilot, adjoint)
    return log_scale, total, count * (1 + extra_weight), -slope / (total * tolerance)


@compiled_with_runtime
def _propose_points(proposal: Proposal, block: Block, seed: int, start: int) -> None:
    """Also writes the rule's own weights."""
    if len(block.draws) <= MAX_LATTICE_DIMENSION:
        fill_lattice_points(block.fractions[:-1], block.weights, seed, start)
    else:
        fill_sobol_points(block.fractions[:-1], seed, start)
        block.weights.fill(1.0)
    propose_block(proposal, block, len(block.draws) - 1)


@compiled
def _measure_steepness(box: Box) -> float:
    total = 0.0
    for element in box.factor.flat:
        total += element**2
    return total / len(box.factor)


@compiled
def _choose_point_count(
    dimension: int, error_ratio: float, rate: float
) -> tuple[int, float, float]:
    """A power of two, the weight of as many more points, and its slope in ``log(error_ratio)``."""
    level = np.log2(error_ratio) / rate
    max_level = min(MAX_LEVEL, int(np.log2(_MAX_WORK / dimension)))
    if not level > np.log2(BLOCK_SIZE):
        return BLOCK_SIZE, 0.0, 0.0
    if level >= max_level:
        if rate * (level - max_level) > 1:
            warn_of_excess_error()
        return 1 << max_level, 0.0, 0.0
    weight, slope = compute_smoothstep(level - int(level))
    return 1 << int(level), weight, slope / (rate * np.log(2))


@compiled
def _scale_weights(block: Block, log_scale: float, multiplier: float) -> float:
    """Multiply the rule's weights by those of the proposal, and return their sum."""
    prefer_wide_vectors()
    for k in range(len(block.weights)):
        block.weights[k] *= multiplier * compute_exp(block.log_weights[k] - log_scale)
    return sum_elements(block.weights)


@compiled
def _find_max(values: Vector) -> float:
    largest = values[0]
    for value in values:
        largest = max(largest, value)
    return largest
