"""Elimination of variables by solving equalities for them, many at a time."""

import numpy as np

from pymc_geodesic.common.arrays import Floats, Ints
from pymc_geodesic.linalg import csr
from pymc_geodesic.linalg.roundoff import compute_finite_abs
from pymc_geodesic.presolve.system import System

_MAX_FILL = 4
"""The maximum number of nonzeros that eliminating one variable may add to the matrix."""
_MAX_LENGTH = 12
"""The maximum length of an equality that is substituted into other rows."""
_MIN_PIVOT = 1e-3
"""The minimum ratio of an eliminated variable's term to the largest term in its row."""


def remove_fixed_variables(system: System) -> bool:
    """Move the fixed variables into the offset, and return whether there were any."""
    n = system.n
    fixed = system.is_fixed[:n]
    if not fixed.any():
        return False
    free = (~fixed).nonzero()[0]
    basis = csr.build_from_sorted(free, np.arange(len(free)), np.ones(len(free)), (n, len(free)))
    value = np.where(fixed, system.limits[0, :n], 0.0)
    system.change_variables(~fixed, value, fixed * system.magnitudes[0, :n], basis)
    return True


def aggregate_doubletons(system: System, *, homogeneous_only: bool) -> bool:
    """Eliminate one variable of each doubleton equality, and transfer its bounds to the other."""
    n, matrix = system.n, system.matrix
    is_doubleton = system.is_fixed[n:] & (csr.count_row_nonzeros(matrix) == 2)
    if homogeneous_only:
        is_doubleton &= system.limits[0, n:] == 0
    rows = is_doubleton.nonzero()[0]
    if not len(rows):
        return False
    nonzeros = matrix.indptr[rows] + np.array([[0], [1]])
    columns = matrix.indices[nonzeros]
    # A variable that is computed as the difference of two much larger terms loses precision.
    largest = compute_finite_abs(system.limits[:, :n]).max(axis=0)[columns] * np.abs(
        matrix.data[nonzeros]
    )
    is_small = largest < _MIN_PIVOT * np.abs(system.limits[0, n + rows])
    precision_penalty = is_small * np.isfinite(system.limits[:, columns]).sum(axis=0)
    cost = np.bincount(matrix.indices, minlength=n)[columns] + precision_penalty * matrix.nnz
    pivots = np.where(cost[0] < cost[1], nonzeros[0], nonzeros[1])
    rows, pivots = _choose_independent_pivots(system, rows, pivots, np.zeros(len(rows)))

    others = 2 * matrix.indptr[rows] + 1 - pivots
    removed, weight = matrix.indices[pivots], matrix.data[pivots]
    limits = system.limits[:, removed] - system.limits[0, n + rows] / weight
    magnitudes = system.magnitudes[:, removed] + system.magnitudes[0, n + rows] / np.abs(weight)
    magnitudes[np.isinf(limits)] = 0.0
    system.tighten_limits(matrix.indices[others], limits, magnitudes, -matrix.data[others] / weight)
    _eliminate_variables(system, rows, pivots)
    return True


def remove_free_variables(system: System, magnitude: Floats) -> bool:
    """Eliminate free variables, where that keeps the matrix sparse and loses little precision."""
    n, matrix = system.n, system.matrix
    rows, columns = csr.get_row_indices(matrix), matrix.indices
    free = np.isinf(system.limits[0, :n]) & np.isinf(system.limits[1, :n])
    nonzeros = (free[columns] & system.is_fixed[n + rows]).nonzero()[0]
    if not len(nonzeros):
        return False
    terms = np.abs(matrix.data) * magnitude[columns]
    is_stable = (
        terms[nonzeros] >= _MIN_PIVOT * csr.max_by_group(rows, terms, system.m)[rows[nonzeros]]
    )
    length = csr.count_row_nonzeros(matrix)[rows[nonzeros]]
    column_length = np.bincount(columns, minlength=n)[columns[nonzeros]]
    fill = (length - 2) * (column_length - 2) - 2.0
    is_usable = is_stable & (fill <= _MAX_FILL) & ((length <= _MAX_LENGTH) | (column_length == 1))
    nonzeros, fill = nonzeros[is_usable], fill[is_usable]
    if not len(nonzeros):
        return False
    best = csr.argmin_by_group(rows[nonzeros], fill)
    _eliminate_variables(
        system,
        *_choose_independent_pivots(system, rows[nonzeros[best]], nonzeros[best], fill[best]),
    )
    return True


def _choose_independent_pivots(
    system: System, rows: Ints, pivots: Ints, cost: Floats
) -> tuple[Ints, Ints]:
    """Choose pivots of low ``cost`` such that no chosen row contains another's pivot column."""
    matrix, n, count = system.matrix, system.n, len(rows)
    # Equal costs are ordered quasi-randomly, so that a long chain shrinks by a constant factor in
    # each round.
    priority = -cost - np.arange(count) * 0.6180339887498949 % 1
    owner, nonzeros = csr.locate_row_nonzeros(matrix, rows)
    columns, pivot_columns = matrix.indices[nonzeros], matrix.indices[pivots]
    chosen, available = np.zeros(count, dtype=bool), np.ones(count, dtype=bool)

    def compute_max_conflicting_priority(priority: Floats) -> Floats:
        as_pivot = csr.max_by_group(pivot_columns, priority, n, -np.inf)
        as_member = csr.max_by_group(columns, priority[owner], n, -np.inf)
        return np.maximum(
            as_member[pivot_columns], csr.max_by_group(owner, as_pivot[columns], count, -np.inf)
        )

    for _ in range(3):
        chosen |= available & (
            priority >= compute_max_conflicting_priority(np.where(available, priority, -np.inf))
        )
        available &= np.isinf(compute_max_conflicting_priority(np.where(chosen, 0.0, -np.inf)))
        if not available.any():
            break
    return rows[chosen], pivots[chosen]


def _eliminate_variables(system: System, rows: Ints, pivots: Ints) -> None:
    """Solve each of ``rows`` for the variable of its pivot, and remove both."""
    n, matrix = system.n, system.matrix
    removed, weight = matrix.indices[pivots], matrix.data[pivots]
    keep = np.ones(n, dtype=bool)
    keep[removed] = False
    kept, position = keep.nonzero()[0], keep.cumsum() - 1
    owner, nonzeros = csr.locate_row_nonzeros(matrix, rows)
    others = nonzeros != pivots[owner]
    owner, nonzeros = owner[others], nonzeros[others]
    basis = csr.build_from_terms(
        np.concatenate([kept, removed[owner]]),
        position[np.concatenate([kept, matrix.indices[nonzeros]])],
        np.concatenate([np.ones(len(kept)), -matrix.data[nonzeros] / weight[owner]]),
        (n, len(kept)),
    )
    shift, shift_magnitudes = np.zeros((2, n))
    shift[removed] = system.limits[0, n + rows] / weight
    shift_magnitudes[removed] = system.magnitudes[0, n + rows] / np.abs(weight)
    system.drop_rows(rows)
    system.change_variables(keep, shift, shift_magnitudes, basis)
