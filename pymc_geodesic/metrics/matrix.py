"""Matrix inequalities ``S(x) ≻ 0`` with S affine in x, and their log-determinant barrier.

Let W be a whitener, so that ``Wᵀ S W = I``, and let ``Â δ = Wᵀ S′[δ] W``. The Hessian of
``-log det S`` is then ``Âᵀ Â``, which adds a row to Ĵ for each element in a triangle of S. The
columns of W are eigenvectors of S, so the last of these rows is the gradient of the logarithm of
the least eigenvalue. To all other code, that eigenvalue is the slack of a nonlinear constraint.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array, vstack

from pymc_geodesic.common.arrays import Floats, Ints
from pymc_geodesic.jit import Indices, Matrix, Record, Vector, blas, compiled, compiled_with_runtime
from pymc_geodesic.jit.loops import (
    SparseOperator,
    SparseRows,
    add_product,
    all_finite,
    clear,
    copy,
)
from pymc_geodesic.jit.square import Square, allocate_squares, transform_congruently, transpose
from pymc_geodesic.linalg.csr import build_selection_matrix, scale_matrix
from pymc_geodesic.metrics.coordinates import BarrierCoordinates

_TINY = 1e-300


class MatrixInequality(NamedTuple):
    """The symmetric matrix ``offset + (linear @ x).reshape(offset.shape)`` is positive definite."""

    offset: Floats
    linear: csr_array

    @property
    def row_count(self) -> int:
        """The number of rows that its barrier adds to Ĵ."""
        return len(self.offset) * (len(self.offset) + 1) // 2

    @property
    def variable_indices(self) -> Ints:
        return np.unique(self.linear.indices)

    def to_position(self, space: BarrierCoordinates) -> MatrixInequality:
        """Return the same inequality on the position, in place of x."""
        return MatrixInequality(self.evaluate(space.offset), self.linear @ space.postsolve_map)

    def evaluate(self, x: Floats) -> Floats:
        """Return the matrix at ``x``, which may have a leading batch axis."""
        return self.offset + (x @ self.linear.T).reshape(*x.shape[:-1], *self.offset.shape)


def list_row_owners(scalar_count: int, matrices: Sequence[MatrixInequality]) -> Ints:
    """Return the constraint of each row of Ĵ. The rows that have a slack come first."""
    indices = np.arange(scalar_count + len(matrices))
    other_counts = np.array([matrix.row_count - 1 for matrix in matrices], int)
    return np.append(indices, np.repeat(indices[scalar_count:], other_counts))


def stack_row_patterns(
    scalar_pattern: csr_array, matrices: Sequence[MatrixInequality]
) -> csr_array:
    """Return the pattern in x of Ĵ. Each row of a matrix involves all its variables."""
    if not matrices:
        return scalar_pattern
    size = scalar_pattern.shape[1]
    selections = [build_selection_matrix(matrix.variable_indices, size) for matrix in matrices]
    patterns = [csr_array(np.ones((1, rows.shape[0]))) @ rows for rows in selections]
    pattern = vstack([scalar_pattern, *patterns], format="csr").sorted_indices()
    return pattern[list_row_owners(scalar_pattern.shape[0], matrices)]


class AffineMatrix(Record):
    """S as a function of the position."""

    offset: Vector
    linear: SparseOperator

    # Workspace:
    value: Square
    factor: Square
    eigenvalues: Vector
    lapack_workspace: Vector

    @classmethod
    def build(cls, space: BarrierCoordinates, inequality: MatrixInequality) -> AffineMatrix:
        offset, matrix = inequality.to_position(space)
        order, linear = len(offset), matrix.tocoo()
        return cls(
            offset=offset.ravel(),
            linear=SparseOperator.from_coo(linear.row, linear.col, linear.data),
            eigenvalues=np.zeros(order),
            lapack_workspace=np.zeros(3 * order),
            **allocate_squares(order, "value", "factor"),
        )


class MatrixBarrier(Record):
    affine: AffineMatrix
    weight: float
    row_starts: Indices
    """For each element of the lower triangle of S, the first nonzero of its row in Ĵ."""
    terms: SparseRows
    """For each nonzero of such a row, the triangle of ``∂S`` with its diagonal halved."""

    # Values at the last linearised position:
    whitener: Square
    """W."""
    transposed_whitener: Square
    leverage: Square
    """The leverage of each element's row."""

    # Workspace:
    row_scales: Vector
    packed: Vector
    product: Square

    @classmethod
    def build(
        cls,
        space: BarrierCoordinates,
        inequality: MatrixInequality,
        rows: SparseRows,
        row_indices: Ints,
    ) -> MatrixBarrier:
        """Allocate for some ``rows`` of Ĵ with one pattern. The first of them has the slack."""
        order, row_starts = len(inequality.offset), rows.starts[np.roll(row_indices, -1)]
        columns = rows.columns[row_starts[-1] : rows.starts[row_indices[0] + 1]]
        triangle = (np.tri(order) - np.eye(order) / 2).ravel()
        linear = inequality.to_position(space).linear[:, columns]
        terms = scale_matrix(linear, triangle, np.ones(len(columns))).T.tocsr()
        terms.eliminate_zeros()
        return cls(
            affine=AffineMatrix.build(space, inequality),
            weight=1,
            row_starts=row_starts,
            terms=SparseRows.from_csr(terms),
            row_scales=np.zeros(len(row_starts)),
            packed=np.zeros(len(row_starts)),
            **allocate_squares(order, "whitener", "transposed_whitener", "leverage", "product"),
        )


@compiled
def decompose_matrix(
    value: Matrix, factor: Matrix, eigenvalues: Vector, lapack_workspace: Vector
) -> float:
    """Return the least eigenvalue of the symmetric ``value``, which is overwritten.

    It is positive exactly if Cholesky's factorisation succeeds, and is then accurate however the
    rows are scaled. In that case ``factor @ value.T`` is a whitener with orthogonal columns, the
    last of which belongs to that eigenvalue. Otherwise the first row of ``value`` is its
    eigenvector.
    """
    order = len(value)
    for i in range(order):
        for j in range(order):
            factor[i, j] = value[i, j] if i <= j else 0.0
    if blas.invert_root(factor):
        blas.multiply_transposed(factor, factor, value)
        is_solved = blas.decompose_symmetric(value, eigenvalues, lapack_workspace)
        return 1 / eigenvalues[order - 1] if is_solved else np.nan
    is_solved = blas.decompose_symmetric(value, eigenvalues, lapack_workspace)
    return min(eigenvalues[0], -_TINY) if is_solved else np.nan


@compiled
def _evaluate_matrix(affine: AffineMatrix, position: Vector, shift: float) -> bool:
    """Write ``S + shift I`` to ``affine.value``, and return whether it is finite."""
    copy(affine.offset, affine.value.flat)
    add_product(affine.linear.matrix, position, affine.value.flat)
    for i in range(len(affine.eigenvalues)):
        affine.value.matrix[i, i] += shift
    return all_finite(affine.value.flat)


@compiled
def is_definite(affine: AffineMatrix, position: Vector, shift: float) -> bool:
    """Return whether ``S + shift I`` is positive definite at ``position``."""
    if shift == np.inf:
        return True
    return _evaluate_matrix(affine, position, shift) and blas.factor_root(affine.value.matrix)


@compiled
def compute_least_eigenvalue(affine: AffineMatrix, position: Vector, shift: float) -> float:
    """Apply `decompose_matrix` to ``S + shift I`` at ``position``."""
    if not _evaluate_matrix(affine, position, shift):
        return shift if shift == np.inf else np.nan
    return decompose_matrix(
        affine.value.matrix, affine.factor.matrix, affine.eigenvalues, affine.lapack_workspace
    )


@compiled
def add_log_det_gradient(
    barrier: MatrixBarrier, position: Vector, scale: float, out: Vector
) -> float:
    """Add ``scale ∇ log det S`` to ``out``, and return ``scale log det S``, for a definite S."""
    affine, log_det = barrier.affine, 0.0
    compute_least_eigenvalue(affine, position, 0.0)
    root, inverse = affine.factor.matrix, affine.value.matrix
    transpose(root, barrier.product.matrix)
    blas.multiply_matrices(scale, root, barrier.product.matrix, inverse)
    add_product(affine.linear.transposed, affine.value.flat, out)
    for i in range(len(root)):
        log_det -= 2 * np.log(root[i, i])
    return scale * log_det


@compiled
def linearize_matrix(
    barrier: MatrixBarrier, position: Vector, shift: float, values: Vector
) -> float:
    """Write ``sqrt(weight) Â`` among the ``values`` of Ĵ, and return the least eigenvalue.

    An infinite ``shift`` makes those rows zero. They are not written unless S is definite.
    """
    affine, whitener = barrier.affine, barrier.whitener.matrix
    slack = compute_least_eigenvalue(affine, position, shift)
    if not slack > 0:
        return slack
    if shift == np.inf:
        clear(barrier.whitener.flat)
    else:
        transpose(affine.value.matrix, barrier.product.matrix)
        blas.multiply_matrices(1.0, affine.factor.matrix, barrier.product.matrix, whitener)
    transpose(whitener, barrier.transposed_whitener.matrix)
    for row in range(len(barrier.row_scales)):
        barrier.row_scales[row] = 1.0
    write_matrix_rows(barrier, whitener, values)
    return slack


@compiled
def write_matrix_rows(barrier: MatrixBarrier, basis: Matrix, values: Vector) -> None:
    """Write the rows ``sqrt(weight * row_scales) * basisᵀ S′ basis``, overwriting the scales."""
    order, terms, packed, scales = len(basis), barrier.terms, barrier.packed, barrier.row_scales
    # An element below the diagonal stands for two.
    for i in range(order):
        for j in range(i + 1):
            row = i * (i + 1) // 2 + j
            scales[row] = np.sqrt(barrier.weight * scales[row] * (1 + (i != j)))
    for column in range(len(terms.starts) - 1):
        clear(packed)
        for term in range(terms.starts[column], terms.starts[column + 1]):
            element, coefficient = np.int64(terms.columns[term]), terms.values[term]
            left, right = basis[element // order], basis[element % order]
            for i in range(order):
                out = packed[i * (i + 1) // 2 :]
                left_scale, right_scale = coefficient * right[i], coefficient * left[i]
                for j in range(i + 1):
                    out[j] += left_scale * left[j] + right_scale * right[j]
        for row in range(len(packed)):
            values[barrier.row_starts[row] + column] = scales[row] * packed[row]


@compiled
def add_matrix_force(
    barrier: MatrixBarrier, values: Vector, responses: Vector, force: Vector
) -> float:
    """Add the barrier's part of ``-∇ ½ log det G`` to ``force``, and update its leverages.

    That part is ``Âᵀ Σ``, with ``Σ = weight Σₖₗ Pₖₗ Âₖ Âₗ``. ``values`` and ``responses`` are the
    nonzeros of Ĵ and of ``Ĵ P``. Return the variance under P of the least eigenvalue's logarithm.
    """
    affine, leverage, starts = barrier.affine, barrier.leverage.matrix, barrier.row_starts
    order, length, total = len(leverage), len(barrier.terms.starts) - 1, affine.factor.matrix
    for i in range(order):
        for j in range(i + 1):
            element = 0.0
            for k in range(order):
                left, right = starts[_get_packed_index(i, k)], starts[_get_packed_index(k, j)]
                product = blas.dot(values[left:][:length], responses[right:][:length])
                element += product * (1.0 if k == i else 0.5**0.5) * (1.0 if k == j else 0.5**0.5)
                if i == j:
                    leverage[i, k] = product
            total[i, j] = total[j, i] = element
    transform_congruently(
        1.0, barrier.transposed_whitener, affine.factor, barrier.product, affine.value
    )
    add_product(affine.linear.transposed, affine.value.flat, force)
    return leverage[order - 1, order - 1] / barrier.weight


@compiled
def _get_packed_index(i: int, j: int) -> int:
    return max(i, j) * (max(i, j) + 1) // 2 + min(i, j)


@compiled_with_runtime
def compute_least_eigenpair(elements: Vector, unused_data: Vector) -> Vector:
    """Return the least eigenvalue of a flattened matrix's symmetric part, and its eigenvector."""
    order = round(len(elements) ** 0.5)
    value, factor = np.empty((order, order)), np.empty((order, order))
    result, workspace = np.full(1 + order, np.nan), np.empty(4 * order)
    if not all_finite(elements):
        return result
    for i in range(order):
        for j in range(order):
            value[i, j] = (elements[i * order + j] + elements[j * order + i]) / 2
    result[0] = decompose_matrix(value, factor, workspace[:order], workspace[order:])
    if result[0] > 0:
        blas.multiply(factor, value[order - 1], result[1:])
        for i in range(order):
            result[1 + i] *= np.sqrt(result[0])
    else:
        copy(value[0], result[1:])
    return result
