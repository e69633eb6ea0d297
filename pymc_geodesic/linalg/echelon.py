"""Sparse Gaussian elimination that distinguishes exact zeros from small numbers.

Each nonzero is a complex number whose imaginary part is a tiny random perturbation. Arithmetic
propagates it as a complex-step derivative, which estimates the nonzero's round-off.
"""

import heapq
from collections import defaultdict
from itertools import pairwise
from math import hypot, log2
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from pymc_geodesic.common.arrays import Floats
from pymc_geodesic.linalg import csr
from pymc_geodesic.linalg.roundoff import CANCELLATION_TOLERANCE

type Row = dict[int, complex]

_PERTURBATION = 1e-30
_PERTURBATION_GAIN = 10 / _PERTURBATION
"""Converts a perturbation to a magnitude, with a margin because it can be small by chance."""
_MIN_PIVOT = 0.25
"""The minimum ratio of a pivot to the largest nonzero in its row."""
_MIN_DENSE_LENGTH = 40
"""Once the shortest row has this many nonzeros, a dense remainder is eliminated as an array."""
_ERROR_SAMPLE_COUNT = 16


class Echelon(NamedTuple):
    """The result of elimination. ``rows`` holds each reduced row, empty if it is dependent."""

    rows: list[Row]
    rhs: list[float]
    magnitudes: list[float]
    """The magnitude of the terms of each right-hand side."""
    pivots: list[tuple[int, int]]
    """The row and column of each pivot, in the order of elimination."""
    errors: Floats
    """Random samples of each row's input error, which the row operations propagate."""
    remainders: dict[int, Row]
    """The remainder of each row that is dependent only to within that error."""
    cancellation_tolerance: float

    def get_tolerance(self, index: int) -> float:
        """Return the threshold below which all nonzeros of row ``index`` must be for dependence."""
        return hypot(*self.errors[index].tolist())


def reduce_to_echelon(
    matrix: csr_array,
    rhs: Floats,
    magnitudes: Floats,
    *,
    cancellation_tolerance: float = CANCELLATION_TOLERANCE,
    row_error: float = 0.0,
) -> Echelon:
    """Reduce ``matrix x = rhs`` by eliminating short rows first, on large pivots in short columns.

    Parameters
    ----------
    magnitudes
        The magnitude of the terms of each element of ``rhs``.
    cancellation_tolerance
        A nonzero that cancels to this fraction of its terms is zero.
    row_error
        The error of each input row, relative to its largest nonzero. Rows in which cancellation has
        amplified it are postponed, so that a dependent row is a small combination of pivot rows.
    """
    values, columns = _perturb_values(matrix.data), matrix.indices.tolist()
    starts = matrix.indptr.tolist()
    rows = [
        dict(zip(columns[start:stop], values[start:stop], strict=True))
        for start, stop in pairwise(starts)
    ]
    errors = _sample_errors(matrix, row_error)
    echelon = Echelon(
        rows, rhs.tolist(), magnitudes.tolist(), [], errors, {}, cancellation_tolerance
    )

    def get_priority(index: int) -> tuple[int, int, int]:
        row, amplification_level = rows[index], 0
        if row_error and row:
            error = echelon.get_tolerance(index) / max(map(abs, row.values()))
            amplification_level = int(log2(error / row_error) / 2)
        return amplification_level, len(row), index

    column_rows: dict[int, set[int]] = defaultdict(set)
    for i, row in enumerate(rows):
        for j in row:
            column_rows[j].add(i)
    pending = set(range(len(rows)))
    queue = [get_priority(i) for i in range(len(rows))]
    heapq.heapify(queue)
    while queue:
        _, length, i = priority = heapq.heappop(queue)
        row = rows[i]
        if i not in pending or priority != get_priority(i):
            continue
        if length >= max(_MIN_DENSE_LENGTH, len(column_rows) / 5) and len(pending) > 8:
            _eliminate_dense(echelon, sorted(pending), list(column_rows))
            break
        pending.remove(i)
        for j in row:
            column_rows[j].discard(i)
        if (largest := max(map(abs, row.values()), default=0.0)) <= echelon.get_tolerance(i):
            echelon.remainders[i], rows[i] = row, {}
            continue
        min_pivot = _MIN_PIVOT * largest
        column = min(
            (len(column_rows[j]), -abs(a), j) for j, a in row.items() if abs(a) >= min_pivot
        )[2]
        echelon.pivots.append((i, column))
        rest = [(j, a) for j, a in row.items() if j != column]
        for k in column_rows.pop(column):
            factor = rows[k].pop(column) / row[column]
            _subtract_row(echelon, k, factor, rest, column_rows)
            _propagate_row_operation(echelon, k, factor.real, i)
            heapq.heappush(queue, get_priority(k))
    return echelon


def find_null_vector(echelon: Echelon, column_count: int) -> Floats:
    """Return a random null vector, which is zero exactly where every null vector is."""
    vector = _perturb_values(np.random.default_rng(1).uniform(1, 2, column_count))
    for i, column in reversed(echelon.pivots):
        row = echelon.rows[i]
        terms = [a * vector[j] for j, a in row.items() if j != column]
        total = sum(terms, 0j)
        round_off = echelon.cancellation_tolerance * max(
            sum(map(abs, terms)), _PERTURBATION_GAIN * abs(total.imag)
        )
        vector[column] = -total / row[column] if abs(total.real) > round_off else 0j
    return np.array(vector).real


def find_particular_solution(echelon: Echelon, column_count: int) -> tuple[Floats, Floats]:
    """Return the solution whose nonbasic variables are zero, and the magnitudes of its terms."""
    values, magnitudes = [0.0] * column_count, [0.0] * column_count
    for i, column in reversed(echelon.pivots):
        row = echelon.rows[i]
        pivot = row[column].real
        magnitude = max(echelon.magnitudes[i], *(abs(a) * magnitudes[j] for j, a in row.items()))
        values[column] = (echelon.rhs[i] - sum(a.real * values[j] for j, a in row.items())) / pivot
        magnitudes[column] = magnitude / abs(pivot)
    return np.array(values), np.array(magnitudes)


def _sample_errors(matrix: csr_array, row_error: float) -> Floats:
    """Draw random errors of relative size ``row_error`` for each row of ``matrix``.

    Unlike bounds, samples cancel as the true errors do, and so do not grow exponentially.
    """
    row_count = matrix.shape[0]
    if not row_error:
        return np.zeros((row_count, 0))
    largest = csr.max_by_group(csr.get_row_indices(matrix), np.abs(matrix.data), row_count)
    samples = np.random.default_rng(2).standard_normal((row_count, _ERROR_SAMPLE_COUNT))
    return samples * (row_error * largest / np.linalg.norm(samples, axis=1))[:, None]


def _perturb_values(values: Floats) -> list[complex]:
    noise = np.random.default_rng(0).uniform(-1, 1, len(values))
    return (values * (1 + 1j * _PERTURBATION * noise)).tolist()


def _subtract_row(
    echelon: Echelon,
    index: int,
    factor: complex,
    other: list[tuple[int, complex]],
    column_rows: dict[int, set],
) -> None:
    row, cancellation_tolerance = echelon.rows[index], echelon.cancellation_tolerance
    for j, a in other:
        old = row.get(j)
        if old is None:
            row[j] = -factor * a
            column_rows[j].add(index)
            continue
        new = old - factor * a
        if abs(new.real) > cancellation_tolerance * (
            abs(old.real) + _PERTURBATION_GAIN * abs(new.imag)
        ):
            row[j] = new
        else:
            del row[j]
            column_rows[j].remove(index)


def _propagate_row_operation(echelon: Echelon, target: int, factor: float, source: int) -> None:
    """Apply a row operation to the right-hand side, its magnitude and the error samples."""
    echelon.rhs[target] -= factor * echelon.rhs[source]
    echelon.magnitudes[target] = max(
        echelon.magnitudes[target], abs(factor) * echelon.magnitudes[source]
    )
    if echelon.errors.size:
        echelon.errors[target] -= factor * echelon.errors[source]


def _eliminate_dense(echelon: Echelon, indices: list[int], columns: list[int]) -> None:
    position = {j: p for p, j in enumerate(columns)}
    block = np.zeros((len(indices), len(columns)), dtype=complex)
    for dense_row, i in zip(block, indices, strict=True):
        dense_row[[position[j] for j in echelon.rows[i]]] = list(echelon.rows[i].values())
    magnitude = np.abs(block.real)
    for done, dense_row in enumerate(block, start=1):
        if echelon.errors.size:
            _swap_in_most_accurate(echelon, indices, block, magnitude, done - 1)
        i = indices[done - 1]
        echelon.rows[i] = {j: a for j, a in zip(columns, dense_row.tolist(), strict=True) if a}
        if np.abs(dense_row.real).max() <= echelon.get_tolerance(i):
            echelon.remainders[i], echelon.rows[i] = echelon.rows[i], {}
            continue
        pivot = np.abs(dense_row.real).argmax()
        echelon.pivots.append((i, columns[pivot]))
        below = done + block[done:, pivot].nonzero()[0]
        factors = block[below, pivot] / dense_row[pivot]
        new = block[below] - np.outer(factors, dense_row)
        magnitude[below] = np.maximum(magnitude[below], np.abs(new.real))
        new[
            np.abs(new.real)
            <= echelon.cancellation_tolerance
            * (magnitude[below] + _PERTURBATION_GAIN * np.abs(new.imag))
        ] = 0
        block[below] = new
        for k, factor in zip(below.tolist(), factors.real.tolist(), strict=True):
            _propagate_row_operation(echelon, indices[k], factor, i)


def _swap_in_most_accurate(
    echelon: Echelon, indices: list[int], block: np.ndarray, magnitude: Floats, first: int
) -> None:
    """Swap the row of minimum relative error, among those from ``first`` on, with ``first``."""
    errors = np.linalg.norm(echelon.errors[indices[first:]], axis=1)
    best = first + int(np.argmax(np.abs(block[first:].real).max(axis=1) / errors))
    indices[first], indices[best] = indices[best], indices[first]
    for array in (block, magnitude):
        array[[first, best]] = array[[best, first]]
