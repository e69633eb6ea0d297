"""The saddle-point system of a Newton step, solved accurately at any combination of scales."""

from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.sparse import csc_array, csr_array
from scipy.sparse.linalg import splu

from pymc_geodesic.common.arrays import Bools, Floats, Ints
from pymc_geodesic.linalg import csr
from pymc_geodesic.linalg.ordering import order_saddle_system

_MAX_DENSE_WORK = 6000
"""Dense algebra is used up to this many multiplications for each nonzero."""
_MIN_CONDENSED = 1e-6
"""A row with a scaled inverse diagonal above this is safely condensed into the Hessian."""
_HESSIAN_FACTOR = 1e-6
"""A Hessian scaled by this is not chosen as a pivot, so no condition number is squared."""


class _Strategy(NamedTuple):
    ordering: str
    pivot_threshold: float
    hessian_factor: float


# The strategies are ordered from minimum fill to maximum accuracy.
_STATIC = _Strategy("NATURAL", 0.0, 1.0)
_THRESHOLD = _Strategy("NATURAL", 0.01, 1.0)
_PIVOTED = _Strategy("COLAMD", 0.5, _HESSIAN_FACTOR)


class SaddleSystem:
    """The matrix ``[[diag(hessian_diagonal), Mᵀ], [M, -diag(inverse_diagonal)]]``.

    ``M`` is fixed, and the diagonals change between solves.
    """

    def __init__(self, matrix: csr_array, is_range: Bools, *, allow_full_pivoting: bool) -> None:
        """Without ``allow_full_pivoting``, a system that needs it is reported as singular."""
        self.matrix = matrix
        m, n = matrix.shape
        self._rows = csr.get_row_indices(matrix)
        self._is_range = is_range
        range_count = int(is_range.sum())
        # Along a chain of inequalities, threshold pivoting can fill the whole matrix.
        self._strategies = (
            [_STATIC] + [_THRESHOLD] * (2 * range_count < m) + [_PIVOTED] * allow_full_pivoting
        )
        work = (n + m - range_count) ** 3 + range_count * n**2
        self._dense = matrix.toarray() if work < _MAX_DENSE_WORK * (matrix.nnz + 50) else None

    def solve(
        self, hessian_diagonal: Floats, inverse_diagonal: Floats, scale: Floats, rhs: Floats
    ) -> Floats:
        """Solve for each column of ``rhs``, with the variables in units of ``scale``.

        Raises `numpy.linalg.LinAlgError` if the system is singular.
        """
        nonzeros = self.matrix.data * scale[self.matrix.indices]
        row_scale = (
            csr.sum_by_group(self._rows, nonzeros**2, len(inverse_diagonal)) + inverse_diagonal
        ) ** -0.5
        hessian_diagonal, inverse_diagonal = (
            hessian_diagonal * scale**2,
            inverse_diagonal * row_scale**2,
        )
        scaling = np.concatenate([scale, row_scale])[:, None]
        if self._dense is not None:
            matrix = self._dense * scale * row_scale[:, None]
            return scaling * _solve_dense(matrix, hessian_diagonal, inverse_diagonal, scaling * rhs)
        nonzeros *= row_scale[self._rows]
        return scaling * self._solve_sparse(
            nonzeros, hessian_diagonal, inverse_diagonal, scaling * rhs
        )

    @cached_property
    def _layout(self) -> tuple[Ints, Ints, csc_array]:
        """The elimination order, its inverse, and the source index of each permuted nonzero."""
        m, n = self.matrix.shape
        diagonal, below = np.arange(n + m), n + self._rows
        rows = np.concatenate([diagonal, below, self.matrix.indices])
        columns = np.concatenate([diagonal, self.matrix.indices, below])
        order = order_saddle_system(self.matrix, self._is_range)
        rank = order.argsort()
        return order, rank, csc_array((np.arange(len(rows)), (rank[rows], rank[columns])))

    def _solve_sparse(
        self, nonzeros: Floats, hessian_diagonal: Floats, inverse_diagonal: Floats, rhs: Floats
    ) -> Floats:
        """Use the cheapest strategy that has not yet proved inaccurate."""
        n = len(hessian_diagonal)
        order, rank, source = self._layout
        while self._strategies:
            ordering, threshold, hessian_factor = strategy = self._strategies[0]
            values = np.concatenate(
                [
                    hessian_factor * hessian_diagonal,
                    -inverse_diagonal / hessian_factor,
                    nonzeros,
                    nonzeros,
                ]
            )
            matrix = csc_array((values[source.data], source.indices, source.indptr), source.shape)
            target = np.concatenate([hessian_factor * rhs[:n], rhs[n:]])[order]
            with suppress(RuntimeError):
                factors = splu(matrix, ordering, threshold, relax=1, panel_size=4)
                solution = factors.solve(target)
                is_accurate = _is_accurate(matrix, solution, target, order < n)
                if not is_accurate:
                    solution += factors.solve(target - matrix @ solution)
                    is_accurate = _is_accurate(matrix, solution, target, order < n)
                if is_accurate or strategy is _PIVOTED:
                    solution = solution[rank]
                    solution[n:] /= hessian_factor
                    return solution
            del self._strategies[0]
        raise np.linalg.LinAlgError


def _is_accurate(matrix: csc_array, solution: Floats, rhs: Floats, is_variable: Bools) -> bool:
    """Test the residual of the last column.

    The tolerance is strict for the rows, which a step must satisfy, and loose for the variables.
    """
    solution, rhs = solution[:, -1], rhs[:, -1]
    magnitude = max(np.abs(solution[is_variable]).max(), np.abs(rhs).max())
    tolerance = np.where(is_variable, 1e-5, 1e-12 * np.sqrt(len(rhs)))
    return bool((np.abs(matrix @ solution - rhs) < tolerance * magnitude).all())


def _solve_dense(
    matrix: Floats, hessian_diagonal: Floats, inverse_diagonal: Floats, rhs: Floats
) -> Floats:
    n = len(hessian_diagonal)
    condensed, explicit = (
        (inverse_diagonal > _MIN_CONDENSED).nonzero()[0],
        (inverse_diagonal <= _MIN_CONDENSED).nonzero()[0],
    )
    root = np.sqrt(inverse_diagonal[condensed])[:, None]
    weighted, condensed_rhs = matrix[condensed] / root, rhs[n + condensed] / root
    square = np.diag(
        np.concatenate(
            [_HESSIAN_FACTOR * hessian_diagonal, -inverse_diagonal[explicit] / _HESSIAN_FACTOR]
        )
    )
    square[:n, :n] += _HESSIAN_FACTOR * (weighted.T @ weighted)
    square[n:, :n] = matrix[explicit]
    square[:n, n:] = square[n:, :n].T
    reduced = np.concatenate(
        [_HESSIAN_FACTOR * (rhs[:n] + weighted.T @ condensed_rhs), rhs[n + explicit]]
    )
    reduced = np.linalg.solve(square, reduced)
    solution = np.empty_like(rhs)
    solution[:n], solution[n + explicit] = reduced[:n], reduced[n:] / _HESSIAN_FACTOR
    solution[n + condensed] = (weighted @ reduced[:n] - condensed_rhs) / root
    return solution
