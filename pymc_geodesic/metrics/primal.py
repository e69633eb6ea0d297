"""The primal back end, which factors ``G = Bᵀ (D + Ĵᵀ Ĵ) B`` on a sparse null-space basis B.

Here ``D = diag(hessian_diagonal)``. Nonlinear constraints often share a few variables, such as the
scale of a hierarchical model. That couples every pair of constraints, but adds only a few dense
rows to this factor, so its cost stays linear. The factor is also the smaller one when linear rows
outnumber their variables, as on a lattice.
"""

import numpy as np

from pymc_geodesic.common.arrays import Floats
from pymc_geodesic.jit import (
    Indices,
    Matrix,
    Record,
    Vector,
    blas,
    compiled,
    fused_multiply_add,
    inlined,
)
from pymc_geodesic.jit.loops import SparseOperator, add_product, clear, copy
from pymc_geodesic.linalg import csr
from pymc_geodesic.metrics.cholesky import (
    Assembly,
    Cholesky,
    compute_cholesky_log_det,
    factor_and_invert,
    solve_in_place,
)
from pymc_geodesic.metrics.primal_plan import PrimalPlan


class PrimalFactor(Record):
    basis_transposed: SparseOperator
    assembly: SparseOperator
    """The map from D to the stored values of G."""
    constant: Vector
    """The contribution of U to those values, if the factor includes U."""
    jacobian_values: Vector
    """The nonzeros of Ĵ, shared with the `NonlinearConstraints`, which update them."""
    jacobian_map: SparseOperator
    """The map from the nonzeros of Ĵ to those of ``Ĵ B``."""
    pair_rows: Indices
    pair_columns: Indices
    product_indices: Indices
    """For each pair of nonzeros in a row of ``Ĵ B``: their indices, and their product's in G."""
    diagonal_indices: Indices
    cholesky: Cholesky
    condition_estimate: float
    """The largest ``G[i, i] G⁻¹[i, i]``, by which a solve amplifies round-off."""

    # Workspace:
    diagonal: Vector
    row_values: Vector
    """The nonzeros of ``Ĵ B``."""
    row_responses: Vector
    """``Ĵ B G⁻¹`` on the same pattern."""
    dense_values: Matrix
    dense_responses: Matrix
    """In a dense plan, views of `row_values` and `row_responses` with a column per constraint."""
    reduced_values: Vector


def build_primal_factor(
    plan: PrimalPlan, low_rank_factor: Floats, jacobian_values: Floats
) -> PrimalFactor:
    """Allocate a factor that includes ``low_rank_factor``, which needs a dense plan unless empty.

    Each factorisation reads the nonzeros of Ĵ from the array ``jacobian_values``.
    """
    elimination, constraint_count = plan.elimination, len(plan.is_included)
    dim, cholesky = plan.basis.shape[1], Cholesky.build(elimination)
    basis_assembly = Assembly.build(plan.basis.T.tocsr(), elimination)
    pattern, targets, sources, factors = csr.build_pattern_product(
        plan.jacobian_pattern, plan.basis, plan.is_included
    )
    if plan.is_dense:
        targets = (pattern.indices * constraint_count + csr.get_row_indices(pattern))[targets]
        pattern = pattern[:0]
    numbered = csr.replace_data(pattern, 1.0 + np.arange(pattern.nnz))
    jacobian_assembly = Assembly.build(numbered.T.tocsr(), elimination)
    nonzero_indices = jacobian_assembly.values.astype(int) - 1
    dense_values, dense_responses = np.zeros((2, dim * plan.is_dense, constraint_count))
    values, responses = (
        (dense_values, dense_responses) if plan.is_dense else np.zeros((2, pattern.nnz))
    )
    constant = np.zeros_like(cholesky.values)
    if len(low_rank_factor):
        reduced_factor = low_rank_factor @ plan.basis
        constant = np.triu(reduced_factor.T @ reduced_factor).ravel()
    return PrimalFactor(
        basis_transposed=basis_assembly.build_matrix(),
        assembly=basis_assembly.build_diagonal_map(),
        constant=constant,
        jacobian_values=jacobian_values,
        jacobian_map=SparseOperator.from_coo(targets, sources, factors),
        pair_rows=nonzero_indices[jacobian_assembly.pair_rows],
        pair_columns=nonzero_indices[jacobian_assembly.pair_columns],
        product_indices=jacobian_assembly.product_indices,
        diagonal_indices=elimination.diagonal_indices,
        cholesky=cholesky,
        diagonal=np.zeros(dim),
        row_values=values.ravel(),
        row_responses=responses.ravel(),
        dense_values=dense_values,
        dense_responses=dense_responses,
        reduced_values=np.zeros(dim),
    )


@compiled
def factor_primal(factor: PrimalFactor, hessian_diagonal: Vector, variance: Vector) -> bool:
    """Factor G and write the diagonal of P to ``variance``. Return False if G is singular."""
    values, row_values, diagonal = factor.cholesky.values, factor.row_values, factor.diagonal
    pair_rows, pair_columns, targets = factor.pair_rows, factor.pair_columns, factor.product_indices
    copy(factor.constant, values)
    add_product(factor.assembly.matrix, hessian_diagonal, values)
    clear(row_values)
    add_product(factor.jacobian_map.matrix, factor.jacobian_values, row_values)
    for pair in range(len(targets)):
        values[targets[pair]] = fused_multiply_add(
            row_values[pair_rows[pair]], row_values[pair_columns[pair]], values[targets[pair]]
        )
    if len(factor.dense_values):
        blas.add_gram(factor.dense_values, factor.cholesky.supernodes[0].diagonal_block)
    for i in range(len(diagonal)):
        diagonal[i] = values[factor.diagonal_indices[i]]
    if not factor_and_invert(factor.cholesky):
        return False
    condition = 1.0
    for i in range(len(diagonal)):
        condition = max(condition, 2 * diagonal[i] * values[factor.diagonal_indices[i]])
    factor.condition_estimate = condition
    clear(variance)
    add_product(factor.assembly.transposed, values, variance)
    for i in range(len(variance)):
        variance[i] = max(2 * variance[i], 0.0)
    return True


@compiled
def solve_primal(factor: PrimalFactor, force: Vector, out: Vector) -> None:
    """Compute ``out = P force``, where ``P = B G⁻¹ Bᵀ``."""
    clear(factor.reduced_values)
    add_product(factor.basis_transposed.matrix, force, factor.reduced_values)
    solve_in_place(factor.cholesky, factor.reduced_values)
    clear(out)
    add_product(factor.basis_transposed.transposed, factor.reduced_values, out)


@inlined
def compute_primal_log_det(factor: PrimalFactor) -> float:
    return compute_cholesky_log_det(factor.cholesky)


@compiled
def compute_primal_responses(factor: PrimalFactor, out: Vector) -> None:
    """Compute ``out = Ĵ P`` on the pattern of Ĵ, for the constraints in this factor."""
    inverse, row_values, responses = factor.cholesky.values, factor.row_values, factor.row_responses
    pair_rows, pair_columns, sources = factor.pair_rows, factor.pair_columns, factor.product_indices
    clear(responses)
    for pair in range(len(sources)):
        i, j, inverse_value = pair_rows[pair], pair_columns[pair], inverse[sources[pair]]
        responses[j] = fused_multiply_add(inverse_value, row_values[i], responses[j])
        responses[i] = fused_multiply_add(inverse_value, row_values[j], responses[i])
    if len(factor.dense_values):
        copy(row_values, responses)
        root = factor.cholesky.supernodes[0].inverse_root
        blas.whiten(root, factor.dense_responses)
        blas.unwhiten_last_rows(root, factor.dense_responses)
    clear(out)
    add_product(factor.jacobian_map.transposed, responses, out)
