"""Compiled vector and sparse-matrix operations that several layers share."""

import numpy as np
from scipy.sparse import csr_array

from pymc_geodesic.jit.compiler import compiled, fused_multiply_add, inlined
from pymc_geodesic.jit.record import Indices, Matrix, Record, Vector

_MIN_LONG_ROW_LENGTH = 16


class SparseNonzeros(Record):
    """A sparse matrix stored for fast matrix-vector products.

    Long rows are summed one at a time. The nonzeros of short rows form one COO list, which avoids
    a branch misprediction for each row.
    """

    rows: Indices
    columns: Indices
    values: Vector
    long_rows: Indices
    long_starts: Indices
    long_columns: Indices
    long_values: Vector

    @classmethod
    def from_coo(cls, rows: np.ndarray, columns: np.ndarray, values: Vector) -> SparseNonzeros:
        order, counts = np.argsort(rows, kind="stable"), np.bincount(rows)
        rank = np.arange(len(rows)) - np.repeat(np.cumsum(counts) - counts, counts)
        is_long = counts[rows[order]] >= _MIN_LONG_ROW_LENGTH
        long, short = order[is_long], order[~is_long]
        # Neighbouring rows are interleaved, so that consecutive additions are independent.
        keys = rows[short] // 64 * _MIN_LONG_ROW_LENGTH + rank[~is_long]
        short = short[np.argsort(keys, kind="stable")]
        return cls(
            rows=rows[short],
            columns=columns[short],
            values=values[short],
            long_rows=np.flatnonzero(counts >= _MIN_LONG_ROW_LENGTH),
            long_starts=np.concatenate([[0], np.cumsum(counts[counts >= _MIN_LONG_ROW_LENGTH])]),
            long_columns=columns[long],
            long_values=values[long],
        )


class SparseOperator(Record):
    """A sparse matrix and its transpose, each stored for matrix-vector products."""

    matrix: SparseNonzeros
    transposed: SparseNonzeros

    @classmethod
    def from_coo(cls, rows: np.ndarray, columns: np.ndarray, values: Vector) -> SparseOperator:
        return cls(
            matrix=SparseNonzeros.from_coo(rows, columns, values),
            transposed=SparseNonzeros.from_coo(columns, rows, values),
        )


class SparseRows(Record):
    """A sparse matrix in CSR format."""

    starts: Indices
    columns: Indices
    values: Vector

    @classmethod
    def from_csr(cls, matrix: csr_array) -> SparseRows:
        return cls(starts=matrix.indptr, columns=matrix.indices, values=matrix.data)


@compiled
def multiply_row_with_magnitude(
    matrix: SparseRows, row: int, vector: Vector, magnitudes: Vector
) -> tuple[float, float]:
    """Return ``matrix[row] @ vector`` and ``abs(matrix[row]) @ abs(magnitudes)``."""
    value, magnitude, columns, values = 0.0, 0.0, matrix.columns, matrix.values
    for nonzero in range(matrix.starts[row], matrix.starts[row + 1]):
        value = fused_multiply_add(values[nonzero], vector[columns[nonzero]], value)
        magnitude += abs(values[nonzero] * magnitudes[columns[nonzero]])
    return value, magnitude


@compiled
def multiply_rows(matrix: SparseRows, vector: Vector, out: Vector) -> None:
    """``out = matrix @ vector``"""
    starts, columns, values = matrix.starts, matrix.columns, matrix.values
    for row in range(len(starts) - 1):
        total = 0.0
        for nonzero in range(starts[row], starts[row + 1]):
            total += values[nonzero] * vector[columns[nonzero]]
        out[row] = total


@compiled
def add_row_combination(scale: float, vector: Vector, matrix: SparseRows, out: Vector) -> None:
    """``out += scale * vector @ matrix``"""
    starts, columns, values = matrix.starts, matrix.columns, matrix.values
    for row in range(len(starts) - 1):
        weight = scale * vector[row]
        for nonzero in range(starts[row], starts[row + 1]):
            out[columns[nonzero]] = fused_multiply_add(
                weight, values[nonzero], out[columns[nonzero]]
            )


@inlined
def add_scattered(
    targets: Indices, sources: Indices, values: Vector, vector: Vector, out: Vector
) -> None:
    """``out[targets] += values * vector[sources]``, applied sequentially."""
    for nonzero in range(len(values)):
        target = targets[nonzero]
        out[target] = fused_multiply_add(values[nonzero], vector[sources[nonzero]], out[target])


@inlined
def add_product(matrix: SparseNonzeros, vector: Vector, out: Vector) -> None:
    """``out += matrix @ vector``"""
    add_scattered(matrix.rows, matrix.columns, matrix.values, vector, out)
    if len(matrix.long_rows):
        _add_long_row_products(matrix, vector, out)


@compiled
def _add_long_row_products(matrix: SparseNonzeros, vector: Vector, out: Vector) -> None:
    rows, starts = matrix.long_rows, matrix.long_starts
    columns, values = matrix.long_columns, matrix.long_values
    for row in range(len(rows)):
        terms = values[starts[row] : starts[row + 1]]
        indices = columns[starts[row] : starts[row + 1]]
        even, odd = 0.0, len(indices) % 2 * terms[-1] * vector[indices[-1]]
        for pair in range(len(indices) // 2):
            even = fused_multiply_add(terms[2 * pair], vector[indices[2 * pair]], even)
            odd = fused_multiply_add(terms[2 * pair + 1], vector[indices[2 * pair + 1]], odd)
        out[rows[row]] += even + odd


@inlined
def copy(source: Vector, out: Vector) -> None:
    for i in range(len(out)):
        out[i] = source[i]


@inlined
def clear(out: Vector) -> None:
    for i in range(len(out)):
        out[i] = 0.0


@inlined
def add_scaled(scale: float, vector: Vector, out: Vector) -> None:
    """``out += scale * vector``"""
    for i in range(len(out)):
        out[i] = fused_multiply_add(scale, vector[i], out[i])


@compiled
def all_finite(vector: Vector) -> bool:
    finite_count = 0
    for i in range(len(vector)):
        finite_count += abs(vector[i]) < np.inf
    return finite_count == len(vector)


@compiled
def add_column_squares(scale: float, matrix: Matrix, out: Vector) -> None:
    """``out += scale * (matrix**2).sum(axis=0)``"""
    for row in range(len(matrix)):
        for i in range(len(out)):
            out[i] += scale * matrix[row, i] ** 2


@compiled
def compute_log_product(values: Vector) -> float:
    """Return ``sum(log(values))``, taking a logarithm only to avoid overflow or underflow."""
    total, product = 0.0, 1.0
    for i in range(len(values)):
        if 1e-100 < product < 1e100 and 1e-200 < values[i] < 1e200:
            product *= values[i]
        else:
            total += np.log(product)
            product = values[i]
    return total + np.log(product)


@compiled
def sum_log_diagonal(matrix: Matrix) -> float:
    total = 0.0
    for i in range(len(matrix)):
        total += np.log(matrix[i, i])
    return total


@compiled
def expm1(y: float) -> float:
    """Return ``exp(y) - 1`` for ``|y| <= 40`` by scaling and squaring, which vectorises."""
    x = y * (1 / 128)
    square = x * x
    value = fused_multiply_add(x, 1 / 39916800, 1 / 3628800)
    value = fused_multiply_add(square, value, fused_multiply_add(x, 1 / 362880, 1 / 40320))
    value = fused_multiply_add(square, value, fused_multiply_add(x, 1 / 5040, 1 / 720))
    value = fused_multiply_add(square, value, fused_multiply_add(x, 1 / 120, 1 / 24))
    value = fused_multiply_add(square, value, fused_multiply_add(x, 1 / 6, 1 / 2))
    value = fused_multiply_add(square, value, x)
    for _ in range(7):
        value = fused_multiply_add(value, value, value + value)
    return value
