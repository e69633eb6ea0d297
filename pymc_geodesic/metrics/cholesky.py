"""The sparse Cholesky factor of ``E C Eᵀ``, and the selected inverse on the factor's pattern."""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from pymc_geodesic.common.arrays import Floats, Ints
from pymc_geodesic.jit import Indices, Record, Vector, compiled, fused_multiply_add, inlined
from pymc_geodesic.jit.loops import (
    SparseOperator,
    add_scattered,
    compute_log_product,
    sum_log_diagonal,
)
from pymc_geodesic.metrics.supernode import (
    Supernode,
    build_supernodes,
    eliminate_supernode,
    invert_supernode,
    solve_backward,
    solve_forward,
)
from pymc_geodesic.metrics.symbolic import Elimination, list_column_pairs


class SolveSchedule(Record):
    """A level-scheduled triangular solve with the simplicial columns.

    Few updates in this order depend on the preceding one, so the processor can overlap them.
    """

    nonzero_indices: Indices
    """For each update, its nonzero in the simplicial columns."""
    targets: Indices
    sources: Indices
    multipliers: Vector

    @classmethod
    def build(cls, targets: Ints, sources: Ints, levels: Ints) -> SolveSchedule:
        """Order the updates by ``levels``, so that each row is final before it is a source."""
        order = np.lexsort((sources, levels[sources]))
        return cls(
            nonzero_indices=order,
            targets=targets[order],
            sources=sources[order],
            multipliers=np.zeros(len(order)),
        )


class Cholesky(Record):
    starts: Indices
    """The column pointers of the simplicial columns."""
    update_indices: Indices
    """For each pair of nonzeros in a simplicial column, the value that their product updates."""
    supernodes: tuple[Supernode, ...]
    forward: SolveSchedule
    backward: SolveSchedule

    values: Vector
    """One triangle of the matrix, overwritten by its factor and then by its selected inverse."""
    inverse_pivots: Vector
    multipliers: Vector
    """The negated simplicial columns of the unit triangular factor."""

    @classmethod
    def build(cls, elimination: Elimination) -> Cholesky:
        pair_rows, pair_columns = list_column_pairs(elimination.starts)
        rows, columns, levels = elimination.rows, elimination.columns, elimination.levels
        values = np.zeros(elimination.offsets[-1])
        return cls(
            starts=elimination.starts,
            update_indices=elimination.locate_values(rows[pair_rows], rows[pair_columns]),
            supernodes=build_supernodes(elimination, values),
            forward=SolveSchedule.build(rows, columns, levels),
            backward=SolveSchedule.build(columns, rows, -levels),
            values=values,
            inverse_pivots=np.zeros(elimination.simplicial_count),
            multipliers=np.zeros(len(rows)),
        )


class Assembly(NamedTuple):
    """``E C Eᵀ`` as a sum of terms ``E[i, k] C[k] E[j, k]`` with ``i >= j``."""

    rows: Ints
    columns: Ints
    values: Floats
    """With `rows` and `columns`, the nonzeros of E. Rows are numbered in elimination order."""
    pair_rows: Ints
    pair_columns: Ints
    """For each term, the indices of the nonzeros ``E[i, k]`` and ``E[j, k]``."""
    product_indices: Ints
    """For each term, the index of the stored value that it is added to."""

    @classmethod
    def build(cls, E: csr_array, elimination: Elimination) -> Assembly:
        ordered = E[elimination.order].tocsc()
        ordered.sort_indices()
        rows = ordered.indices.astype(int)
        columns = np.repeat(np.arange(E.shape[1]), np.diff(ordered.indptr))
        pair_rows, pair_columns = list_column_pairs(ordered.indptr.astype(int))
        product_indices = elimination.locate_values(rows[pair_rows], rows[pair_columns])
        return cls(rows, columns, ordered.data, pair_rows, pair_columns, product_indices)

    def build_matrix(self) -> SparseOperator:
        """Return E with its rows in elimination order."""
        return SparseOperator.from_coo(self.rows, self.columns, self.values)

    def build_diagonal_map(self) -> SparseOperator:
        """Return the linear map from C to the stored values."""
        products = self.values[self.pair_rows] * self.values[self.pair_columns]
        return SparseOperator.from_coo(self.product_indices, self.columns[self.pair_rows], products)


@compiled
def factor_and_invert(factor: Cholesky) -> bool:
    """Replace ``factor.values`` by the selected inverse. Return False if not positive definite.

    The diagonal is halved, so that twice a sum over the stored triangle is the sum over the matrix.
    """
    values, nodes = factor.values, factor.supernodes
    if not _eliminate_simplicial(factor):
        return False
    for index in range(len(nodes)):
        if not eliminate_supernode(nodes[index], values):
            return False
    for index in range(len(nodes) - 1, -1, -1):
        invert_supernode(nodes[index], values)
    _invert_simplicial(factor)
    for i in range(len(factor.inverse_pivots)):
        values[i] *= 0.5
    for index in range(len(nodes)):
        block = nodes[index].diagonal_block
        for i in range(len(block)):
            block[i, i] *= 0.5
    _gather_multipliers(factor.multipliers, factor.forward)
    _gather_multipliers(factor.multipliers, factor.backward)
    return True


@compiled
def _gather_multipliers(multipliers: Vector, schedule: SolveSchedule) -> None:
    indices, gathered = schedule.nonzero_indices, schedule.multipliers
    for i in range(len(indices)):
        gathered[i] = multipliers[indices[i]]


@compiled
def _eliminate_simplicial(factor: Cholesky) -> bool:
    values, starts, targets = factor.values, factor.starts, factor.update_indices
    inverse_pivots, multipliers = factor.inverse_pivots, factor.multipliers
    off_diagonal = values[len(inverse_pivots) :]
    update = np.uint64(0)
    for column in range(len(inverse_pivots)):
        if not values[column] > 0:
            return False
        inverse_pivots[column] = inverse = 1 / values[column]
        for i in range(starts[column], starts[column + 1]):
            multipliers[i] = multiplier = -off_diagonal[i] * inverse
            for j in range(starts[column], i + 1):
                values[targets[update]] = fused_multiply_add(
                    multiplier, off_diagonal[j], values[targets[update]]
                )
                update += np.uint64(1)
    return True


@compiled
def _invert_simplicial(factor: Cholesky) -> None:
    """Compute the selected inverse on the simplicial columns by Takahashi's recurrence."""
    values, starts, sources = factor.values, factor.starts, factor.update_indices
    inverse_pivots, multipliers = factor.inverse_pivots, factor.multipliers
    off_diagonal = values[len(inverse_pivots) :]
    first_update = np.uint64(len(sources))
    for column in range(len(inverse_pivots) - 1, -1, -1):
        start, stop = starts[column], starts[column + 1]
        count = np.uint64(stop - start)
        first_update -= count * (count + np.uint64(1)) >> np.uint64(1)
        update = first_update
        for i in range(start, stop):
            total, multiplier = 0.0, multipliers[i]
            for j in range(start, i):
                inverse_value = values[sources[update]]
                total = fused_multiply_add(inverse_value, multipliers[j], total)
                off_diagonal[j] = fused_multiply_add(inverse_value, multiplier, off_diagonal[j])
                update += np.uint64(1)
            off_diagonal[i] = total + values[sources[update]] * multiplier
            update += np.uint64(1)
        total = inverse_pivots[column]
        for nonzero in range(start, stop):
            total += multipliers[nonzero] * off_diagonal[nonzero]
        values[column] = total


@inlined
def solve_in_place(factor: Cholesky, vector: Vector) -> None:
    """Overwrite ``vector``, which is in elimination order, with ``(E C Eᵀ)⁻¹ vector``."""
    forward, backward, nodes = factor.forward, factor.backward, factor.supernodes
    inverse_pivots = factor.inverse_pivots
    add_scattered(forward.targets, forward.sources, forward.multipliers, vector, vector)
    for i in range(len(inverse_pivots)):
        vector[i] *= inverse_pivots[i]
    for index in range(len(nodes)):
        solve_forward(nodes[index], vector)
    for index in range(len(nodes) - 1, -1, -1):
        solve_backward(nodes[index], vector)
    add_scattered(backward.targets, backward.sources, backward.multipliers, vector, vector)


@compiled
def compute_cholesky_log_det(factor: Cholesky) -> float:
    total = -compute_log_product(factor.inverse_pivots)
    for index in range(len(factor.supernodes)):
        total -= 2 * sum_log_diagonal(factor.supernodes[index].inverse_root)
    return total
