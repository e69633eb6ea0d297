"""The dense back end, which eliminates a block's equalities with a basis N of their null space.

With ``D = diag(hessian_diagonal)``, the reduced metric is ``G = N D Nᵀ + K = L Lᵀ``, and the
inverse on the block is ``P = Nᵀ G⁻¹ N``. The basis is a tableau, ``N = [I T]``, whose nonbasic
variables are the coordinates of smallest scale. Cholesky factorisation is invariant to the scale of
a nonbasic variable, so G stays well conditioned however small the slacks of those variables become.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy import linalg

from pymc_geodesic.common.arrays import Floats, Ints
from pymc_geodesic.jit import Indices, Matrix, Record, Vector, blas, compiled
from pymc_geodesic.jit.loops import (
    add_column_squares,
    clear,
    compute_log_product,
    copy,
    sum_log_diagonal,
)
from pymc_geodesic.linalg.subspaces import compute_null_space
from pymc_geodesic.metrics.coordinates import BarrierCoordinates

_MAX_DECADES = 14
"""The range of column norms, in powers of ten, that pivoted QR can resolve."""
_COORDINATE_PREFERENCE = 1e3
"""Over a row of U as a pivot, since each nonbasic coordinate removes a column from T."""


class Tableau(NamedTuple):
    nonbasic_indices: Ints
    """The coordinates of the identity in the first rows. Any other rows pivot on a row of U."""
    basic_indices: Ints
    """The other coordinates in increasing order, so that the bounded ones come first."""
    coefficients: Floats
    """T."""


class DenseBlock(Record):
    nonbasic_indices: Indices
    basic_indices: Indices
    coefficients: Matrix
    """T."""
    bounded_coefficients: Matrix
    """The columns of T for bounded coordinates, whose Hessian diagonal depends on the position."""
    constant: Matrix
    """One triangle of K, which holds the terms of the unbounded basic variables and of U."""
    inverse_diagonal: Vector
    """``1 / hessian_diagonal``, shared with the sparse factor, which updates it."""
    inverse_root: Matrix
    """``L⁻¹``."""

    # Workspace:
    scaled_coefficients: Matrix
    reduced_values: Vector
    whitened: Vector
    basic_values: Vector


def build_dense_block(
    tableau: Tableau,
    bounded_count: int,
    diagonal: Floats,
    low_rank_factor: Floats,
    inverse_diagonal: Floats,
) -> DenseBlock:
    """Allocate a block whose constant term includes ``diagonal`` and ``low_rank_factor``."""
    nonbasic, basic, coefficients = tableau
    dim, bounded_basic_count = len(coefficients), np.searchsorted(basic, bounded_count)
    low_rank = low_rank_factor[:, basic] @ coefficients.T
    low_rank[:, : len(nonbasic)] += low_rank_factor[:, nonbasic]
    unbounded = coefficients[:, bounded_basic_count:] * np.sqrt(
        diagonal[basic[bounded_basic_count:]]
    )
    return DenseBlock(
        nonbasic_indices=nonbasic,
        basic_indices=basic,
        coefficients=coefficients,
        bounded_coefficients=coefficients[:, :bounded_basic_count],
        constant=np.triu(low_rank.T @ low_rank + unbounded @ unbounded.T),
        inverse_diagonal=inverse_diagonal,
        inverse_root=np.zeros((dim, dim)),
        scaled_coefficients=np.zeros((dim, bounded_basic_count)),
        reduced_values=np.zeros(dim),
        whitened=np.zeros(dim),
        basic_values=np.zeros(len(basic)),
    )


def compute_block_basis(space: BarrierCoordinates, coordinates: Ints, equalities: Ints) -> Floats:
    """Return rows that span the null space of ``space.E[equalities][:, coordinates]``."""
    block, activity_index = space.E[equalities][:, coordinates], space.activity_index[equalities]
    variables = np.flatnonzero(~space.is_row[coordinates])
    scale = space.scale[coordinates[variables]]
    variable_rows = block[np.flatnonzero(activity_index < 0)][:, variables]
    variable_basis = compute_null_space(variable_rows, scale).T * scale
    basis = np.zeros((len(variable_basis), len(coordinates)))
    basis[:, variables] = variable_basis
    activity_rows = block[np.flatnonzero(activity_index >= 0)]
    activities = np.searchsorted(coordinates, activity_index[activity_index >= 0])
    pivots = activity_rows[:, activities].diagonal()
    basis[:, activities] = -(activity_rows @ basis.T).T / pivots
    return basis


def pivot_tableau(
    coordinates: Ints, basis: Floats, scale: Floats, low_rank_factor: Floats
) -> Tableau:
    """Convert ``basis`` to the tableau that pivots on the largest terms of the metric.

    The candidates are the ``coordinates``, divided by ``scale``, and rows of ``low_rank_factor``.
    """
    scaled_factor = low_rank_factor[:, coordinates] * scale[coordinates]
    if len(basis) == len(coordinates) and np.all(np.abs(scaled_factor) < _COORDINATE_PREFERENCE):
        return Tableau(coordinates, coordinates[:0], basis[:, :0])
    candidates = np.hstack([basis / scale[coordinates], basis @ low_rank_factor[:, coordinates].T])
    candidates[:, len(coordinates) :] /= _COORDINATE_PREFERENCE
    order = linalg.qr(_compress_norms(candidates), mode="r", pivoting=True, check_finite=False)[1]
    pivots = np.sort(order[: len(basis)])
    nonbasic = pivots[pivots < len(coordinates)]
    is_basic = np.ones(len(coordinates), dtype=bool)
    is_basic[nonbasic] = False
    # All columns of a row must use the same combination of the basis, or it violates equalities.
    combinations = np.linalg.solve(candidates[:, pivots].T, np.eye(len(basis))).T
    coefficients: Any = combinations @ basis[:, is_basic]
    coefficients[: len(nonbasic)] /= scale[coordinates[nonbasic], None]
    return Tableau(coordinates[nonbasic], coordinates[is_basic], coefficients)


def compute_dense_root(block: DenseBlock, size: int) -> Floats:
    """Return ``R = L⁻¹ N`` with ``size`` columns, for which ``P = Rᵀ R`` on a factored block."""
    root = np.zeros((len(block.coefficients), size))
    root[np.arange(len(block.nonbasic_indices)), block.nonbasic_indices] = 1
    root[:, block.basic_indices] = block.coefficients
    blas.whiten(block.inverse_root, root)
    return root


def _compress_norms(candidates: Floats) -> Floats:
    """Rescale the columns so that their norms keep their order but span at most `_MAX_DECADES`.

    Otherwise the round-off in a large dependent column would exceed a small independent column.
    """
    norms = np.abs(candidates).max(axis=0)
    is_zero = norms == 0
    power = _MAX_DECADES / max(np.ptp(np.log10(norms[~is_zero])), _MAX_DECADES)
    return candidates * np.where(is_zero, 1, norms) ** (power - 1)


@compiled
def factor_dense(block: DenseBlock, hessian_diagonal: Vector, variance: Vector) -> bool:
    """Factor G, and write the diagonal of P for the nonbasic and the bounded coordinates.

    Return False if G is not numerically positive definite.
    """
    nonbasic, basic, root = block.nonbasic_indices, block.basic_indices, block.inverse_root
    coefficients, scaled = block.bounded_coefficients, block.scaled_coefficients
    values = block.basic_values[: coefficients.shape[1]]
    for i in range(len(values)):
        values[i] = np.sqrt(hessian_diagonal[basic[i]])
    for row in range(len(root)):
        copy(block.constant[row], root[row])
        for i in range(len(values)):
            scaled[row, i] = coefficients[row, i] * values[i]
    for row in range(len(nonbasic)):
        root[row, row] += hessian_diagonal[nonbasic[row]]
    if len(values):
        blas.add_gram(scaled, root)
    if not blas.invert_root(root):
        return False
    for row in range(len(nonbasic)):
        variance[nonbasic[row]] = blas.dot(root[row], root[row])
    if len(values):
        blas.whiten(root, scaled)
        clear(values)
        add_column_squares(1.0, scaled, values)
        for i in range(len(values)):
            variance[basic[i]] = values[i] / hessian_diagonal[basic[i]]
    return True


@compiled
def solve_dense(block: DenseBlock, force: Vector, out: Vector) -> None:
    """Compute ``out = P force`` on the block's coordinates."""
    nonbasic, basic = block.nonbasic_indices, block.basic_indices
    reduced_values, basic_values = block.reduced_values, block.basic_values
    clear(reduced_values)
    for i in range(len(basic)):
        basic_values[i] = force[basic[i]]
    if len(basic):
        blas.multiply(block.coefficients, basic_values, reduced_values)
    for row in range(len(nonbasic)):
        reduced_values[row] += force[nonbasic[row]]
    blas.solve_with_root(block.inverse_root, reduced_values, block.whitened)
    for row in range(len(nonbasic)):
        out[nonbasic[row]] = reduced_values[row]
    if len(basic):
        clear(basic_values)
        blas.add_combination(1.0, reduced_values, block.coefficients, basic_values)
        for i in range(len(basic)):
            out[basic[i]] = basic_values[i]


@compiled
def compute_dense_log_det(block: DenseBlock) -> float:
    """Return ``log det G - log det D``. The sparse factor already counts ``log det D``."""
    total, inverse_diagonal = -2 * sum_log_diagonal(block.inverse_root), block.inverse_diagonal
    for indices, values in (
        (block.nonbasic_indices, block.reduced_values),
        (block.basic_indices, block.basic_values),
    ):
        for i in range(len(indices)):
            values[i] = inverse_diagonal[indices[i]]
        total += compute_log_product(values[: len(indices)])
    return total
