"""CSR operations that SciPy lacks, or whose input checks are too slow for small problems."""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components

from pymc_geodesic.common.arrays import Bools, Floats, Ints
from pymc_geodesic.linalg.roundoff import CANCELLATION_TOLERANCE


def count_row_nonzeros(matrix: csr_array) -> Ints:
    return (matrix.indptr[1:] - matrix.indptr[:-1]).astype(np.int64)


def get_row_indices(matrix: csr_array) -> Ints:
    """Return the row index of each stored nonzero."""
    return np.arange(matrix.shape[0]).repeat(count_row_nonzeros(matrix))


def sum_by_group(groups: Ints, values: Floats | Bools, count: int) -> Floats:
    return np.bincount(groups, values, count).astype(float, copy=False)


def sum_rows(matrix: csr_array, terms: Floats) -> Floats:
    """Sum ``terms``, one for each nonzero, by row.

    Summation is pairwise, so the round-off does not grow with a row's length.
    """
    sums = np.zeros(matrix.shape[0])
    is_nonempty = count_row_nonzeros(matrix) > 0
    sums[is_nonempty] = np.add.reduceat(terms, matrix.indptr[:-1][is_nonempty])
    return sums


def multiply_accurately(matrix: csr_array, vector: Floats) -> Floats:
    """Return ``matrix @ vector``, with pairwise summation in each row."""
    return sum_rows(matrix, matrix.data * vector[matrix.indices])


def max_by_group(groups: Ints, values: Floats, count: int, initial: float = 0.0) -> Floats:
    maxima = np.full(count, initial)
    np.maximum.at(maxima, groups, values)
    return maxima


def argmin_by_group(groups: Ints, cost: Floats) -> Ints:
    """Return the index of the minimum ``cost`` in each group that occurs in ``groups``."""
    order = np.lexsort((cost, groups))
    return order[_mark_run_starts(groups[order])]


def replace_data(matrix: csr_array, data: Floats) -> csr_array:
    return csr_array((data, matrix.indices, matrix.indptr), shape=matrix.shape)


def scale_matrix(matrix: csr_array, rows: Floats, columns: Floats) -> csr_array:
    """Return ``diag(rows) @ matrix @ diag(columns)``."""
    return replace_data(
        matrix, matrix.data * rows[get_row_indices(matrix)] * columns[matrix.indices]
    )


def compute_row_norms(matrix: csr_array, columns: Floats) -> Floats:
    """Return the Euclidean norm of each row of ``matrix @ diag(columns)``."""
    squares = (matrix.data * columns[matrix.indices]) ** 2
    return np.sqrt(sum_by_group(get_row_indices(matrix), squares, matrix.shape[0]))


def locate_row_nonzeros(matrix: csr_array, rows: Ints) -> tuple[Ints, Ints]:
    """For each nonzero of ``matrix[rows]``, return its new row and its index in ``matrix.data``."""
    lengths = count_row_nonzeros(matrix)[rows]
    owner = np.arange(len(rows)).repeat(lengths)
    shift = matrix.indptr[rows] - (lengths.cumsum() - lengths)
    return owner, np.arange(len(owner)) + shift[owner]


def split_rows(matrix: csr_array, point_count: int) -> list[slice]:
    """Return slices of rows whose values at ``point_count`` points take about 16 MB."""
    size = max(2_000_000 // max(point_count, 1), 1)
    return [slice(start, start + size) for start in range(0, matrix.shape[0], size)]


def build_selection_matrix(columns: Ints, column_count: int) -> csr_array:
    """Return the rows ``columns`` of the identity matrix of size ``column_count``."""
    count = len(columns)
    return csr_array((np.ones(count), columns, np.arange(count + 1)), shape=(count, column_count))


def build_from_sorted(
    rows: Ints, columns: Ints, values: Floats, shape: tuple[int, int]
) -> csr_array:
    """Build a matrix from nonzeros that are already sorted by row."""
    return csr_array((values, columns, rows.searchsorted(np.arange(shape[0] + 1))), shape=shape)


def build_from_terms(rows: Ints, columns: Ints, terms: Floats, shape: tuple[int, int]) -> csr_array:
    """Build a matrix by summing unsorted ``terms``, and store no nonzero where they cancel."""
    keys = rows * shape[1] + columns
    order = keys.argsort(kind="stable")
    starts = _mark_run_starts(keys[order]).nonzero()[0]
    terms = terms[order]
    sums = np.add.reduceat(terms, starts)
    is_nonzero = np.abs(sums) > CANCELLATION_TOLERANCE * np.add.reduceat(np.abs(terms), starts)
    first = order[starts[is_nonzero]]
    return build_from_sorted(rows[first], columns[first], sums[is_nonzero], shape)


def multiply_matrices(left: csr_array, right: csr_array) -> csr_array:
    """Return ``left @ right``, with no stored nonzero where the terms cancel."""
    owner, nonzeros = locate_row_nonzeros(right, left.indices)
    terms = left.data[owner] * right.data[nonzeros]
    shape = (left.shape[0], right.shape[1])
    return build_from_terms(get_row_indices(left)[owner], right.indices[nonzeros], terms, shape)


def label_blocks(matrix: csr_array) -> tuple[int, Ints]:
    """Return the number of independent blocks, and the block of each column and then each row."""
    m, n = matrix.shape
    starts = np.concatenate([np.zeros(n, dtype=matrix.indptr.dtype), matrix.indptr])
    graph = csr_array((matrix.data, matrix.indices, starts), shape=(n + m, n + m))
    return connected_components(graph, directed=False)


def _mark_run_starts(values: Ints) -> Bools:
    starts = np.ones(len(values), dtype=bool)
    starts[1:] = values[1:] != values[:-1]
    return starts


class PatternProduct(NamedTuple):
    """The product ``left @ right`` for any data of ``left``.

    Its data are the sums ``data[targets] += factors * left.data[sources]``, on ``pattern``.
    """

    pattern: csr_array
    targets: Ints
    sources: Ints
    factors: Floats


def build_pattern_product(
    left: csr_array, right: csr_array, kept: Bools | None = None
) -> PatternProduct:
    """Precompute ``left @ right`` for the rows in the mask ``kept``, by default all rows."""
    rows, column_count = get_row_indices(left).astype(np.int64), right.shape[1]
    nonzeros = np.arange(left.nnz) if kept is None else np.flatnonzero(kept[rows])
    owner, terms = locate_row_nonzeros(right, left.indices[nonzeros])
    sources = nonzeros[owner]
    keys, targets = np.unique(
        rows[sources] * column_count + right.indices[terms], return_inverse=True
    )
    pattern = build_from_sorted(
        *np.divmod(keys, max(column_count, 1)), np.ones(len(keys)), (left.shape[0], column_count)
    )
    return PatternProduct(pattern, targets, sources, right.data[terms])
