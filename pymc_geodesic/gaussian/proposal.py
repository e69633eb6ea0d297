"""Genz's separation of variables for a `Proposal`: from the unit cube to weighted draws."""

from typing import NamedTuple

import numpy as np

from pymc_geodesic.gaussian.intervals import (
    INFINITY,
    INVERSE_DENSITY,
    LOG_SCALE,
    LOWER,
    LOWER_HAZARD,
    MASS,
    QUANTILE,
    TABLE_HEIGHT,
    UPPER,
    UPPER_HAZARD,
    WIDTH,
    invert_intervals,
    measure_intervals,
)
from pymc_geodesic.gaussian.special import (
    compute_log,
    prefer_wide_vectors,
    split_exponent,
    sum_elements,
)
from pymc_geodesic.jit import Matrix, Vector, compiled, compiled_with_runtime, fused_multiply_add
from pymc_geodesic.jit.blas import add_products
from pymc_geodesic.jit.loops import add_scaled, clear


class Proposal(NamedTuple):
    """A sequence of truncated normals with unit variance, or the derivatives in their parameters.

    With ``offset = regression @ v``, each element of a draw v has the mean ``-offset - shift``
    before truncation. Up to a constant, the log-weight is the sum over them of the interval's
    log-mass and ``offset * (shift + curvature * offset / 2)``.
    """

    regression: Matrix
    """Only its strict lower triangle counts."""
    shift: Vector
    curvature: Vector
    lower: Vector
    upper: Vector
    width: Vector


class Block(NamedTuple):
    """Points that are processed together. Matrices have a row for each coordinate."""

    fractions: Matrix
    """The points in the open unit cube."""
    draws: Matrix
    """Their images v."""
    offsets: Matrix
    lower_hazard: Matrix
    upper_hazard: Matrix
    inverse_density: Matrix
    offset_adjoint: Matrix
    """Workspace of the reverse pass, as are `weights` and `table`."""
    log_weights: Vector
    weights: Vector
    table: Matrix


@compiled_with_runtime
def allocate_proposal(size: int) -> Proposal:
    rows = np.zeros((size + 5, size))
    return Proposal(
        rows[:size], rows[size], rows[size + 1], rows[size + 2], rows[size + 3], rows[size + 4]
    )


@compiled_with_runtime
def allocate_block(dimension: int, point_count: int) -> Block:
    matrices = np.zeros((7, dimension, point_count))
    table = np.empty((TABLE_HEIGHT + 3, point_count))
    return Block(
        matrices[0],
        matrices[1],
        matrices[2],
        matrices[3],
        matrices[4],
        matrices[5],
        matrices[6],
        table[TABLE_HEIGHT],
        table[TABLE_HEIGHT + 1],
        table,
    )


@compiled
def propose_block(proposal: Proposal, block: Block, draw_count: int) -> None:
    """Write the log-weights, the hazards, and the first ``draw_count`` coordinates of the draws.

    The weights do not depend on the last coordinate.
    """
    prefer_wide_vectors()
    table, draws, log_weights = block.table, block.draws, block.log_weights
    # The product of the masses, whose exponent is moved to `log_weights` after each factor.
    count, mantissas = len(log_weights), table[TABLE_HEIGHT + 2]
    for k in range(count):
        log_weights[k], mantissas[k] = 0.0, 1.0
    for i in range(len(draws)):
        shift, half_curvature = proposal.shift[i], proposal.curvature[i] / 2
        lower, upper = proposal.lower[i] + shift, proposal.upper[i] + shift
        width, offsets = proposal.width[i], block.offsets[i]
        clear(offsets)
        _add_rows(proposal.regression[i], draws, 0, i, offsets)
        for k in range(count):
            offset = offsets[k]
            table[LOWER, k], table[UPPER, k], table[WIDTH, k] = (
                lower + offset,
                upper + offset,
                width,
            )
            log_weights[k] += offset * fused_multiply_add(half_curvature, offset, shift)
        measure_intervals(table, width < INFINITY)
        if i < draw_count:
            invert_intervals(table, block.fractions[i])
            for k in range(count):
                draws[i, k] = table[QUANTILE, k] - shift - offsets[k]
                block.inverse_density[i, k] = table[INVERSE_DENSITY, k]
        for k in range(count):
            mantissas[k], log_scale = split_exponent(mantissas[k] * table[MASS, k])
            log_weights[k] += log_scale + table[LOG_SCALE, k]
        for k in range(count):
            block.lower_hazard[i, k] = table[LOWER_HAZARD, k]
            block.upper_hazard[i, k] = table[UPPER_HAZARD, k]
    for k in range(count):
        log_weights[k] += compute_log(mantissas[k])


@compiled
def pull_back_block(proposal: Proposal, block: Block, adjoint: Proposal) -> None:
    """Add the derivatives of ``weights @ log_weights``, with the weights held fixed."""
    prefer_wide_vectors()
    size, weights, offset_adjoint = len(proposal.shift), block.weights, block.offset_adjoint
    draw_adjoint, lower_adjoint, upper_adjoint = block.table[0], block.table[1], block.table[2]
    square_adjoint, count = block.table[3], len(weights)
    for i in range(size - 1, -1, -1):
        shift, curvature = proposal.shift[i], proposal.curvature[i]
        clear(draw_adjoint)
        _add_rows(proposal.regression[:, i], offset_adjoint, i + 1, size, draw_adjoint)
        for k in range(count):
            fraction, slope = block.fractions[i, k], draw_adjoint[k] * block.inverse_density[i, k]
            lower_adjoint[k] = block.lower_hazard[i, k] * (fraction * slope - weights[k])
            upper_adjoint[k] = block.upper_hazard[i, k] * ((1 - fraction) * slope + weights[k])
        for k in range(count):
            offset, total = block.offsets[i, k], lower_adjoint[k] + upper_adjoint[k]
            total -= draw_adjoint[k]
            offset_adjoint[i, k] = total + weights[k] * (shift + curvature * offset)
            draw_adjoint[k] = total + weights[k] * offset
            square_adjoint[k] = weights[k] * offset**2
        adjoint.lower[i] += sum_elements(lower_adjoint)
        adjoint.upper[i] += sum_elements(upper_adjoint)
        adjoint.shift[i] += sum_elements(draw_adjoint)
        adjoint.curvature[i] += sum_elements(square_adjoint) / 2
    add_products(offset_adjoint, block.draws, adjoint.regression)


@compiled
def _add_rows(coefficients: Vector, rows: Matrix, start: int, stop: int, out: Vector) -> None:
    """``out += coefficients[start:stop] @ rows[start:stop]``, four rows in each pass."""
    prefer_wide_vectors()
    split = stop - (stop - start) % 4
    for j in range(start, split, 4):
        a, b, c, d = coefficients[j], coefficients[j + 1], coefficients[j + 2], coefficients[j + 3]
        for k in range(len(out)):
            partial = fused_multiply_add(
                b, rows[j + 1, k], fused_multiply_add(a, rows[j, k], out[k])
            )
            out[k] = fused_multiply_add(
                d, rows[j + 3, k], fused_multiply_add(c, rows[j + 2, k], partial)
            )
    for j in range(split, stop):
        add_scaled(coefficients[j], rows[j], out)
