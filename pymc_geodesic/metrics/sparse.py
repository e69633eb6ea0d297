"""The sparse back end, which keeps the equalities and factors the Schur complement ``E C Eᵀ``.

With ``C = 1 / hessian_diagonal`` and ``S = E C Eᵀ``, the inverse metric on the null space of E is
``P = C - C Eᵀ S⁻¹ E C``.
"""

from functools import cache

import numpy as np
from scipy.sparse import csr_array

from pymc_geodesic.common.arrays import Floats
from pymc_geodesic.jit import Record, Vector, compiled, inlined
from pymc_geodesic.jit.loops import SparseOperator, add_product, clear, compute_log_product
from pymc_geodesic.metrics.cholesky import (
    Assembly,
    Cholesky,
    compute_cholesky_log_det,
    factor_and_invert,
    solve_in_place,
)
from pymc_geodesic.metrics.symbolic import Elimination, plan_elimination


class SparseFactor(Record):
    equalities: SparseOperator
    """E, with its rows in elimination order."""
    rhs: Vector
    """f, in the same order."""
    assembly: SparseOperator
    """The map from C to the stored values of S."""
    cholesky: Cholesky
    inverse_diagonal: Vector
    """C."""
    residual: Vector
    """The equality residual for the next solve to cancel. Each solve resets it to zero."""
    multipliers: Vector


def build_sparse_factor(E: csr_array, f: Floats, elimination: Elimination) -> SparseFactor:
    return SparseFactor(
        **(_build_structure(E, elimination) if len(f) else _build_empty_structure()),
        rhs=f[elimination.order],
        inverse_diagonal=np.zeros(E.shape[1]),
        residual=np.zeros(len(f)),
        multipliers=np.zeros(len(f)),
    )


def _build_structure(E: csr_array, elimination: Elimination) -> dict[str, Record]:
    assembly = Assembly.build(E, elimination)
    return {
        "equalities": assembly.build_matrix(),
        "assembly": assembly.build_diagonal_map(),
        "cholesky": Cholesky.build(elimination),
    }


@cache
def _build_empty_structure() -> dict[str, Record]:
    """Without equalities it holds no values, so every factor can share it."""
    return _build_structure(E := csr_array((0, 1)), plan_elimination(E))


def measure_row_dependence(factor: SparseFactor, E: csr_array, elimination: Elimination) -> float:
    """Return the largest ``S[i, i] S⁻¹[i, i]`` as last factored. Nearly dependent rows raise it."""
    inverse = 2 * factor.cholesky.values[elimination.diagonal_indices]
    return np.max((E.power(2) @ factor.inverse_diagonal)[elimination.order] * inverse, initial=1.0)


@compiled
def factor_sparse(factor: SparseFactor, hessian_diagonal: Vector, variance: Vector) -> bool:
    """Factor S and write the diagonal of P to ``variance``. Return False if S is singular."""
    inverse_diagonal, values = factor.inverse_diagonal, factor.cholesky.values
    for i in range(len(inverse_diagonal)):
        inverse_diagonal[i] = 1 / hessian_diagonal[i]
    clear(values)
    add_product(factor.assembly.matrix, inverse_diagonal, values)
    if not factor_and_invert(factor.cholesky):
        return False
    clear(variance)
    add_product(factor.assembly.transposed, values, variance)
    for i in range(len(inverse_diagonal)):
        variance[i] = inverse_diagonal[i] * max(1 - 2 * inverse_diagonal[i] * variance[i], 0.0)
    return True


@compiled
def solve_sparse(factor: SparseFactor, force: Vector, out: Vector) -> None:
    """Compute ``P force`` plus the minimum-norm displacement that cancels ``factor.residual``."""
    inverse_diagonal, multipliers = factor.inverse_diagonal, factor.multipliers
    for i in range(len(out)):
        out[i] = inverse_diagonal[i] * force[i]
    if len(multipliers) == 0:
        return
    residual = factor.residual
    for i in range(len(multipliers)):
        multipliers[i], residual[i] = residual[i], 0.0
    add_product(factor.equalities.matrix, out, multipliers)
    solve_in_place(factor.cholesky, multipliers)
    clear(out)
    add_product(factor.equalities.transposed, multipliers, out)
    for i in range(len(out)):
        out[i] = inverse_diagonal[i] * (force[i] - out[i])


@inlined
def compute_sparse_log_det(factor: SparseFactor) -> float:
    return compute_cholesky_log_det(factor.cholesky) - compute_log_product(factor.inverse_diagonal)


@compiled
def load_sparse_residual(factor: SparseFactor, position: Vector) -> None:
    """Set ``factor.residual = E position - f``."""
    rhs, residual = factor.rhs, factor.residual
    for i in range(len(rhs)):
        residual[i] = -rhs[i]
    add_product(factor.equalities.matrix, position, residual)
