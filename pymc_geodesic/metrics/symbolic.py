"""The symbolic analysis of ``E C Eᵀ``, which is done once and is valid for any diagonal C.

Rows are put in minimum-degree order. The first columns of the factor are simplicial: they are
sparse, and each of their updates is listed in advance. The others form supernodes. The last one,
the root supernode, absorbs columns that are nearly dense. All values share one array: the
simplicial pivots, the simplicial columns, and then each supernode's diagonal block and panel.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from pymc_geodesic.common.arrays import Floats, Ints
from pymc_geodesic.jit import compiled
from pymc_geodesic.linalg import csr
from pymc_geodesic.linalg.ordering import order_by_minimum_degree
from pymc_geodesic.metrics import costs

_MIN_SUPERNODE_SPEEDUP = 1.2
"""A margin, since all ancestors of a supernode in the elimination tree must be supernodes too."""


class Elimination(NamedTuple):
    order: Ints
    """The rows of E in elimination order."""
    starts: Ints
    rows: Ints
    """With `starts`, the pattern of the simplicial columns below the diagonal, in CSC format."""
    supernode_columns: Ints
    """The first column of each supernode, followed by the number of columns."""
    supernode_starts: Ints
    supernode_rows: Ints
    """With `supernode_starts`, the rows below each supernode, in CSC format."""

    @classmethod
    def build_dense(cls, size: int) -> Elimination:
        """Return the elimination whose ``size`` columns form one supernode."""
        empty, zeros = np.zeros(0, int), np.zeros(2, int)
        return cls(np.arange(size), zeros[:1], empty, np.array([0, size]), zeros, empty)

    @property
    def simplicial_count(self) -> int:
        return int(self.supernode_columns[0])

    @property
    def columns(self) -> Ints:
        """The column of each nonzero in `rows`."""
        return _expand_pointers(self.starts)

    @property
    def max_supernode_width(self) -> int:
        return int(np.diff(self.supernode_columns).max(initial=0))

    @property
    def offsets(self) -> Ints:
        """The index of each supernode's first value, followed by the number of values."""
        widths = np.diff(self.supernode_columns)
        sizes = widths * (widths + np.diff(self.supernode_starts))
        return np.cumsum([self.simplicial_count + len(self.rows), *sizes])

    @property
    def dense_value_count(self) -> int:
        return int(np.ptp(self.offsets))

    @property
    def column_costs(self) -> Floats:
        """The cost of each column per integration step."""
        widths, heights = np.diff(self.supernode_columns), np.diff(self.supernode_starts)
        dense_costs = np.repeat(costs.estimate_supernode_cost(widths, heights) / widths, widths)
        return np.concatenate([costs.estimate_column_cost(np.diff(self.starts)), dense_costs])

    @property
    def levels(self) -> Ints:
        """For each column, the length of the longest path of simplicial columns it depends on."""
        _compute_levels(self.rows, self.columns, levels := np.zeros(len(self.order), int))
        return levels

    @property
    def diagonal_indices(self) -> Ints:
        """The indices of the diagonal in the array of values."""
        return self.locate_values(index := np.arange(len(self.order)), index)

    def locate_values(self, row: Ints, column: Ints) -> Ints:
        """Return the indices in the array of values of the nonzeros at ``row >= column``."""
        size, is_dense = len(self.order), column >= self.simplicial_count
        nonzero = np.searchsorted(self.columns * size + self.rows, column * size + row)
        indices = np.where(row == column, column, self.simplicial_count + nonzero)
        row, column, starts = row[is_dense], column[is_dense], self.supernode_starts
        node = np.searchsorted(self.supernode_columns, column, side="right") - 1
        first = self.supernode_columns[node]
        width, height = np.diff(self.supernode_columns)[node], np.diff(starts)[node]
        keys = _expand_pointers(starts) * size + self.supernode_rows
        panel_row = np.searchsorted(keys, node * size + row) - starts[node]
        block_index = (column - first) * width + row - first
        panel_index = width**2 + (column - first) * height + panel_row
        local_index = np.where(row < first + width, block_index, panel_index)
        indices[is_dense] = self.offsets[node] + local_index
        return indices


def plan_elimination(E: sparse.csr_array) -> Elimination:
    """Compute the ordering, the pattern and the supernodes of the factor of ``E C Eᵀ``."""
    size, empty = E.shape[0], np.zeros(0, int)
    if size <= 1:
        starts = np.zeros(size + 1, int)
        return Elimination(np.arange(size), starts, empty, np.array([size]), starts[:1], empty)
    pattern = csr.replace_data(E, np.ones(E.nnz))
    graph = pattern @ pattern.T
    order = order_by_minimum_degree(graph)
    counts, parent = _compute_factor_pattern(graph, order, np.zeros(size, int), empty)
    labels = _label_supernodes(counts, parent)
    # No supernode is a descendant of a simplicial column, so this permutation adds no fill-in.
    permutation = np.argsort(labels >= 0, kind="stable")
    order, counts, labels = order[permutation], counts[permutation], labels[permutation]
    supernode_columns = np.append(np.flatnonzero(np.diff(labels, prepend=-1)), size)
    simplicial_count, root_column = supernode_columns[0], supernode_columns[-2:][0]
    starts = np.concatenate([[0], np.cumsum(counts)])
    _compute_factor_pattern(graph, order, starts[:-1], rows := np.zeros(starts[root_column], int))
    last_columns = supernode_columns[1:] - 1
    panel_rows = [rows[starts[column] : starts[column + 1]] for column in last_columns]
    return Elimination(
        order=order,
        starts=starts[: simplicial_count + 1],
        rows=rows[: starts[simplicial_count]].copy(),
        supernode_columns=supernode_columns,
        supernode_starts=np.cumsum([0, *counts[last_columns]]),
        supernode_rows=np.concatenate([empty, *panel_rows]),
    )


def _label_supernodes(counts: Ints, parent: Ints) -> Ints:
    """Return nondecreasing labels for columns that are cheaper in a supernode, and -1 otherwise."""
    size = len(counts)
    joins_next = (parent[:-1] == np.arange(1, size)) & (counts[:-1] == counts[1:] + 1)
    labels = np.concatenate([[0], np.cumsum(~joins_next)])
    widths, simplicial_costs = np.bincount(labels), costs.estimate_column_cost(counts)
    last = np.cumsum(widths) - 1
    dense_costs = costs.estimate_supernode_cost(widths, counts[last])
    is_dense = _MIN_SUPERNODE_SPEEDUP * dense_costs < np.bincount(labels, simplicial_costs)
    # A supernode can update only other supernodes.
    for node in np.flatnonzero(is_dense):
        while parent[last[node]] >= 0 and not is_dense[node := labels[parent[last[node]]]]:
            is_dense[node] = True
    column_costs = np.where(is_dense[labels], (dense_costs / widths)[labels], simplicial_costs)
    prefix_costs = np.append(0, np.cumsum(column_costs))
    may_start_root = np.concatenate([[True], ~(joins_next & is_dense[labels[1:]]), [True]])
    total_costs = prefix_costs + costs.estimate_supernode_cost(np.arange(size, -1, -1), 0)
    root_column = np.argmin(np.where(may_start_root, total_costs, np.inf))
    return np.where(np.arange(size) >= root_column, size, np.where(is_dense[labels], labels, -1))


def _compute_factor_pattern(
    graph: sparse.csr_array, order: Ints, starts: Ints, rows: Ints
) -> tuple[Ints, Ints]:
    """Write each column's pattern to ``rows`` at ``starts``. Return the ends and the parents."""
    lower = sparse.tril(graph[order][:, order], -1, format="csr")
    ends, (parent, last_row) = starts.copy(), np.full((2, len(order)), -1)
    indptr, indices = lower.indptr.astype(int), lower.indices.astype(int)
    _traverse_row_subtrees(indptr, indices, parent, last_row, ends, rows)
    return ends, parent


def _expand_pointers(starts: Ints) -> Ints:
    """Return the column of each nonzero, given the column pointers ``starts``."""
    return np.repeat(np.arange(len(starts) - 1), np.diff(starts))


@compiled
def _traverse_row_subtrees(
    indptr: Ints, indices: Ints, parent: Ints, last_row: Ints, ends: Ints, rows: Ints
) -> None:
    """Append each row of the factor to its columns at ``ends``, writing only within ``rows``.

    A row's nonzeros lie on the paths up the elimination tree from its nonzeros in the matrix. The
    pattern of a numerical factor is no substitute, because it omits the values that underflow.
    """
    for row in range(len(parent)):
        last_row[row] = row
        for column in indices[indptr[row] : indptr[row + 1]]:
            while last_row[column] != row:
                last_row[column] = row
                if ends[column] < len(rows):
                    rows[ends[column]] = row
                ends[column] += 1
                if parent[column] < 0:
                    parent[column] = row
                column = parent[column]


@compiled
def _compute_levels(rows: Ints, columns: Ints, levels: Ints) -> None:
    for i in range(len(rows)):
        levels[rows[i]] = max(levels[rows[i]], levels[columns[i]] + 1)


def list_column_pairs(starts: Ints) -> tuple[Ints, Ints]:
    """Return the indices ``i >= j`` of every pair of nonzeros in one column, column by column.

    Nonzero i gives the row, and nonzero j the column, of their term in the outer product.
    """
    nonzeros = np.arange(starts[-1])
    first = np.repeat(starts[:-1], np.diff(starts))
    counts = nonzeros - first + 1
    i = np.repeat(nonzeros, counts)
    return i, np.arange(len(i)) + np.repeat(first + counts - np.cumsum(counts), counts)
