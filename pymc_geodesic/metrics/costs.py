"""A cost model, in nanoseconds per integration step, for choosing back ends and metrics.

The coefficients are constants rather than timings, so that seeded draws do not depend on the load.
"""

from typing import Any

import numpy as np

from pymc_geodesic.common.arrays import Floats, Ints

SOLVES_PER_STEP = 8
SIMPLICIAL_UPDATE_COST = 0.6
"""The cost of one operation with indirect addressing."""
_FLOP_COST = 0.04
"""The cost of one flop in a matrix-matrix product."""
_ELEMENT_COST = 0.07
"""The cost of one matrix element in a matrix-vector product."""


def _estimate_inversion_cost(size: Any) -> Any:
    return np.where(size > 0, 200 + 2.7 * size**2 + 0.15 * _FLOP_COST * size**3.0, 0.0)


def estimate_column_cost(counts: Ints) -> Floats:
    """Estimate the cost of each simplicial column from its count of nonzeros."""
    return 4 + SIMPLICIAL_UPDATE_COST * (1.5 * counts**2.0 + 2 * SOLVES_PER_STEP * counts)


def estimate_supernode_cost(width: Ints, height: Any) -> Floats:
    """Estimate the cost of a supernode with ``width`` columns and ``height`` rows below them."""
    block_solve = 60 * (width > 0) + 2 * _ELEMENT_COST * width**2.0
    block = 1.3 * _estimate_inversion_cost(width) + SOLVES_PER_STEP * block_solve
    products = (
        _FLOP_COST * width * height * (3.0 * height + 4 * width)
        + 2 * SIMPLICIAL_UPDATE_COST * height**2.0
    )
    solves = SOLVES_PER_STEP * (80 + 2 * height * (SIMPLICIAL_UPDATE_COST + _ELEMENT_COST * width))
    return block + (height > 0) * (400 + products + solves)


def estimate_assembly_cost(counts: Any) -> Any:
    """Estimate each coordinate's cost in the sparse back end from its count of equalities."""
    return SIMPLICIAL_UPDATE_COST * (counts * (counts + 1.0) + 2 * SOLVES_PER_STEP * counts)


def estimate_sparse_constraint_cost(counts: Any) -> Any:
    """Estimate each constraint's cost in a sparse primal factor from its count of nonzeros."""
    return SIMPLICIAL_UPDATE_COST * 2 * counts * (counts + 1.0)


def estimate_dense_constraint_cost(count: int, dim: int) -> float:
    """Estimate the cost of ``count`` nonlinear constraints in a dense primal factor."""
    return count * dim * (1 + 2 * _FLOP_COST * dim)


def estimate_dense_cost(size: Any, dim: Any) -> Any:
    """Estimate the cost of each dense block with ``size`` coordinates and dimension ``dim``."""
    tableau_size = 1.0 * (size - dim) * dim
    solves = SOLVES_PER_STEP * (100 + size + 2 * _ELEMENT_COST * (tableau_size + dim**2.0))
    return _estimate_inversion_cost(dim) + tableau_size * (1.3 * _FLOP_COST * dim + 0.3) + solves


def estimate_solve_cost(size: int, sparse_count: int, dense_count: int) -> float:
    """Estimate the cost of one solve with ``sparse_count`` nonzeros and ``dense_count`` values."""
    products = SIMPLICIAL_UPDATE_COST * sparse_count + _ELEMENT_COST * dense_count
    return 30 + 0.3 * size + 2 * products


def estimate_low_rank_cost(rank: int, size: int, solve_cost: float) -> float:
    """Estimate the cost of a Woodbury correction from that of one uncorrected solve."""
    return float(rank * solve_cost + estimate_dense_cost(size + rank, rank)) if rank else 0.0


def estimate_step_cost(size: int, gradient_flops: float) -> float:
    """Estimate the part of an integration step's cost that is independent of the back end."""
    iteration_cost = 1500 + (SOLVES_PER_STEP - 1) * 3.0 * size
    return iteration_cost + estimate_unconstrained_step_cost(size, gradient_flops)


def estimate_unconstrained_step_cost(size: int, gradient_flops: float) -> float:
    """Estimate the same cost as `estimate_step_cost` when there are no inequalities."""
    return 500 + 3.0 * size + 2 * _ELEMENT_COST * gradient_flops


def estimate_reflection_cost(bounded_count: int, root_size: int) -> float:
    """Estimate the cost of finding a billiard's next collision and reflecting there.

    ``root_size`` is the number of matrix elements that a reflection reads if it is not tabulated.
    """
    return 30 + 0.65 * bounded_count + 2 * _ELEMENT_COST * root_size


def estimate_harmonic_reflection_cost(value_count: int) -> float:
    """Estimate the same for harmonic motion that updates ``value_count`` coordinates."""
    return 50 + 0.75 * value_count
