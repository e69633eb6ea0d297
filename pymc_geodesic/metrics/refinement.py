"""Iterative refinement, which recovers the digits that a solve loses to ill-conditioning."""

import numpy as np

from pymc_geodesic.jit import Matrix, Record, Vector, blas, compiled, inlined
from pymc_geodesic.jit.loops import add_scaled
from pymc_geodesic.metrics.factorization import Factorization
from pymc_geodesic.metrics.nonlinear import (
    NonlinearConstraints,
    add_transposed_jacobian_product,
    multiply_jacobian,
)
from pymc_geodesic.metrics.woodbury import WoodburyCorrection, solve_woodbury


class Refinement(Record):
    iteration_count: int

    # Workspace:
    residual: Vector
    update: Vector
    low_rank_product: Vector
    jacobian_product: Vector


def build_refinement(size: int, rank: int, constraint_count: int) -> Refinement:
    """Allocate for ``size`` coordinates, ``rank`` rows of U and ``constraint_count`` rows of Ĵ."""
    return Refinement(
        residual=np.zeros(size),
        update=np.zeros(size),
        low_rank_product=np.zeros(rank),
        jacobian_product=np.zeros(constraint_count),
    )


@inlined
def set_iteration_count(refinement: Refinement, condition: float) -> None:
    """Choose 0 to 3 iterations for a solve that amplifies round-off by ``condition``."""
    refinement.iteration_count = (condition > 1e7) + (condition > 1e11) + (condition > 1e13)


@compiled
def refine_solution(
    refinement: Refinement,
    woodbury: WoodburyCorrection,
    factorization: Factorization,
    hessian_diagonal: Vector,
    low_rank_factor: Matrix,
    nonlinear: NonlinearConstraints,
    force: Vector,
    solution: Vector,
) -> None:
    """Improve ``solution ≈ P force`` in place, for ``G = diag(hessian_diagonal) + UᵀU + ĴᵀĴ``."""
    for _ in range(refinement.iteration_count):
        residual = refinement.residual
        for i in range(len(solution)):
            residual[i] = force[i] - hessian_diagonal[i] * solution[i]
        blas.add_gram_product(
            -1.0, low_rank_factor, solution, refinement.low_rank_product, residual
        )
        multiply_jacobian(nonlinear, solution, refinement.jacobian_product)
        add_transposed_jacobian_product(nonlinear, -1.0, refinement.jacobian_product, residual)
        solve_woodbury(woodbury, factorization, residual, refinement.update)
        add_scaled(1.0, refinement.update, solution)
