"""Plan the primal factor: its null-space basis, and the nonlinear constraints that it includes."""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array, hstack, vstack

from pymc_geodesic.common.arrays import Bools
from pymc_geodesic.linalg import csr
from pymc_geodesic.metrics import costs
from pymc_geodesic.metrics.coordinates import BarrierCoordinates
from pymc_geodesic.metrics.dense import compute_block_basis, pivot_tableau
from pymc_geodesic.metrics.symbolic import Elimination, plan_elimination

_MAX_TERMS = 2e7
"""The maximum length of a list of operations. Planning takes about 60 bytes per operation."""
_SHORT_ROW_LENGTH = 100
"""A constraint on at most this many variables is always included in the factor."""


class PrimalPlan(NamedTuple):
    basis: csr_array
    """B, with a row for each coordinate."""
    jacobian_pattern: csr_array
    """The sparsity pattern of Ĵ."""
    is_included: Bools
    """For each nonlinear constraint, whether it is in this factor rather than a Woodbury row."""
    elimination: Elimination
    is_dense: bool
    """Whether the factor is dense. BLAS then adds the constraints, and U is included too."""
    factor_cost: float
    """The cost per integration step, excluding the Woodbury correction."""

    @property
    def coupled_count(self) -> int:
        """The number of Woodbury rows plus the width of the widest supernode."""
        return int(np.sum(~self.is_included)) + self.elimination.max_supernode_width

    def estimate_cost(self, rank: int) -> float:
        """Estimate the cost of an integration step's linear algebra when U has ``rank`` rows."""
        elimination, size = self.elimination, self.basis.shape[0]
        woodbury_rank = 0 if self.is_dense else rank + int(np.sum(~self.is_included))
        sparse_count = self.basis.nnz + len(elimination.rows) + self.jacobian_pattern.nnz
        solve_cost = costs.estimate_solve_cost(size, sparse_count, elimination.dense_value_count)
        return self.factor_cost + costs.estimate_low_rank_cost(woodbury_rank, size, solve_cost)


def list_primal_plans(
    space: BarrierCoordinates, jacobian_pattern: csr_array, budget: float
) -> list[PrimalPlan]:
    """Return a sparse and a dense plan, omitting any that is too large or far over ``budget``."""
    max_terms = min(budget / costs.SIMPLICIAL_UPDATE_COST, _MAX_TERMS)
    if (basis := _build_sparse_basis(space, max_terms)) is None:
        return []
    basis_counts = csr.count_row_nonzeros(basis)
    if max(np.sum(basis_counts**2) / 2, basis_counts[jacobian_pattern.indices].sum()) > max_terms:
        return []

    def build_plan(
        is_included: Bools, elimination: Elimination, constraint_cost: float, *, is_dense: bool
    ) -> PrimalPlan:
        assembly_cost = costs.estimate_assembly_cost(basis_counts).sum()
        cost = elimination.column_costs.sum() + assembly_cost + constraint_cost
        return PrimalPlan(basis, jacobian_pattern, is_included, elimination, is_dense, float(cost))

    constraint_count, dim = jacobian_pattern.shape[0], space.dim
    plans, reduced_pattern = [], jacobian_pattern @ abs(basis)
    lengths = csr.count_row_nonzeros(reduced_pattern)
    # A constraint on most of the variables would make the factor dense.
    is_included = lengths <= max(_SHORT_ROW_LENGTH, 4 * np.sqrt(dim))
    if np.sum(lengths[is_included] ** 2) / 2 <= max_terms:
        pattern = hstack([basis.T, reduced_pattern[np.flatnonzero(is_included)].T], format="csr")
        cost = costs.estimate_sparse_constraint_cost(lengths[is_included]).sum()
        plans.append(build_plan(is_included, plan_elimination(pattern), cost, is_dense=False))
    if (constraint_count + dim) * dim <= _MAX_TERMS:
        is_included = np.ones(constraint_count, bool)
        cost = costs.estimate_dense_constraint_cost(constraint_count, dim)
        plans.append(build_plan(is_included, Elimination.build_dense(dim), cost, is_dense=True))
    return plans


def _build_sparse_basis(space: BarrierCoordinates, max_terms: float) -> csr_array | None:
    """Return a null-space basis of ``space.E``, or None if it needs more than ``max_terms``.

    A variable in no stated equality gets a unit vector, and each block of equalities a tableau.
    The components on row activities follow from those on the variables.
    """
    is_activity, variables = space.activity_index >= 0, np.flatnonzero(~space.is_row)
    equalities = np.flatnonzero(~is_activity)
    block_count, labels = csr.label_blocks(space.E[equalities])
    coordinate_labels, row_labels = labels[: space.size], labels[space.size :]
    row_counts = np.bincount(row_labels, minlength=block_count)
    dims = np.bincount(coordinate_labels, minlength=block_count) - row_counts
    if np.sum(row_counts * dims**2.0) > 2 * max_terms:
        return None
    free_variables = variables[row_counts[coordinate_labels[variables]] == 0]
    blocks = [csr.build_selection_matrix(free_variables, space.size)]
    for label in np.flatnonzero(row_counts):
        coordinates = np.flatnonzero(coordinate_labels == label)
        block_basis = compute_block_basis(space, coordinates, equalities[row_labels == label])
        if len(block_basis):
            nonbasic, basic, coefficients = pivot_tableau(
                coordinates, block_basis, space.scale, np.zeros((0, space.size))
            )
            tableau = csr_array(np.hstack([np.eye(len(nonbasic)), coefficients]))
            columns = np.concatenate([nonbasic, basic])
            blocks.append(tableau @ csr.build_selection_matrix(columns, space.size))
    basis = vstack(blocks, format="csr").T.tocsr()
    activity_rows = space.E[np.flatnonzero(is_activity)]
    activities = space.activity_index[is_activity]
    activity_basis = csr.scale_matrix(
        activity_rows @ basis, -1 / activity_rows[:, activities].diagonal(), np.ones(space.dim)
    )
    return (basis + csr.build_selection_matrix(activities, space.size).T @ activity_basis).tocsr()
