"""The terms of a matrix inequality in the solvers of `lobatto`.

The scheme is that of a bound, with the matrix logarithm ``Y = log(I + Â₀ δ)`` for y:

    w Â₀ᵀ Y + M δ = ε p₀        ε p₁ = w Â₀ᵀ (Y exp(-Y)) + M δ

The first equation is the gradient of a von Neumann entropy, so it too has exactly one solution,
which is inside the cone.
"""

import numpy as np

from pymc_geodesic.jit import Record, Vector, blas, compiled
from pymc_geodesic.jit.loops import add_product, add_scaled, clear, copy
from pymc_geodesic.jit.square import Square, allocate_squares, transform_congruently, transpose
from pymc_geodesic.metrics.matrix import MatrixBarrier, write_matrix_rows

_MAX_LOG_RATIO = 5.0
"""For a larger eigenvalue of Y, the fixed-point iteration's preconditioner is too inaccurate."""
_MAX_TAYLOR_NORM = 0.4
"""The Taylor polynomial of degree 8 is then accurate to 1e-9."""


class MatrixWorkspace(Record):
    barrier: MatrixBarrier

    # Views of the solver's vectors with these names:
    log_ratio: Square
    """Y."""
    update: Square
    update_change: Square

    growth: Square
    """``exp(Y) - I``."""
    applied_remainder: Square
    square: Square
    """``Y²``."""
    momentum: Square
    """The matrix that ``S′ᵀ`` maps to this barrier's part of ``ε p``."""
    residual: Square
    """``I + Â₀ δ - exp(Y)``."""

    # Newton's method works in the eigenvectors of Y:
    eigenvalues: Vector
    eigenvectors: Square
    basis: Square
    """W₀ times the eigenvectors."""
    slopes: Square
    """The divided differences of the logarithm at the eigenvalues of ``exp(Y)``."""

    # Workspace:
    operand: Square
    product: Square

    @classmethod
    def build(
        cls, barrier: MatrixBarrier, unknowns: dict[str, Vector], start: int
    ) -> MatrixWorkspace:
        """Allocate a workspace whose part of the solver's ``unknowns`` begins at ``start``."""
        order = len(barrier.whitener.matrix)
        return cls(
            barrier=barrier,
            eigenvalues=np.zeros(order),
            **{
                name: Square.from_buffer(unknowns[name][start : start + order**2], order)
                for name in ("log_ratio", "update", "update_change")
            },
            **allocate_squares(order, "growth", "applied_remainder", "square", "momentum"),
            **allocate_squares(order, "residual", "eigenvectors", "basis", "slopes"),
            **allocate_squares(order, "operand", "product"),
        )


@compiled
def reset_matrix_unknowns(workspace: MatrixWorkspace) -> None:
    """Start from Y = 0, since the previous step's Y is in another basis."""
    clear(workspace.log_ratio.flat)
    clear(workspace.applied_remainder.flat)


@compiled
def add_matrix_remainder(workspace: MatrixWorkspace, force: Vector) -> bool:
    """Add to ``force`` the change in ``w Â₀ᵀ (exp(Y) - I - Y)`` since the previous call.

    Return False if Y is too large for the fixed-point iteration.
    """
    barrier, operand = workspace.barrier, workspace.operand
    if not _compute_growth(workspace, 1.0) < _MAX_LOG_RATIO:
        return False
    y, growth = workspace.log_ratio.flat, workspace.growth.flat
    applied, change = workspace.applied_remainder.flat, operand.flat
    for i in range(len(y)):
        remainder = growth[i] - y[i]
        change[i], applied[i] = remainder - applied[i], remainder
    unwhitener = barrier.transposed_whitener
    transform_congruently(barrier.weight, unwhitener, operand, workspace.product, operand)
    add_product(barrier.affine.linear.transposed, change, force)
    return True


@compiled
def find_matrix_update(workspace: MatrixWorkspace, displacement: Vector, tolerance: float) -> bool:
    """Write an approximate Newton step for Y, and return whether it is within ``tolerance``.

    A row with leverage 1 takes the residual R as its step. One with leverage 0 takes the relative
    residual ``H R H``, where H approximates ``exp(-Y / 2)``.
    """
    barrier, residual, relative = workspace.barrier, workspace.residual, workspace.momentum
    _whiten_move(workspace, barrier.whitener, displacement, residual)
    add_scaled(-1.0, workspace.growth.flat, residual.flat)
    half, y, square = workspace.operand, workspace.log_ratio.flat, workspace.square.flat
    for i in range(len(y)):
        half.flat[i] = square[i] / 8 - y[i] / 2
    for i in range(len(half.matrix)):
        half.matrix[i, i] += 1
    transform_congruently(1.0, half, residual, workspace.product, relative)
    update, change = workspace.update.matrix, workspace.update_change.matrix
    leverage, has_converged = barrier.leverage.matrix, True
    # One triangle gives both, so that round-off cannot make Y asymmetric.
    for i in range(len(update)):
        for j in range(i + 1):
            value = relative.matrix[i, j]
            has_converged &= abs(value) < tolerance
            value += leverage[i, j] * (residual.matrix[i, j] - value)
            change[i, j] = change[j, i] = value - update[i, j]
            update[i, j] = update[j, i] = value
    return has_converged


@compiled
def prepare_newton_step(workspace: MatrixWorkspace, displacement: Vector, values: Vector) -> bool:
    """Linearise ``exp(Y) = I + Â₀ δ`` at Y, and set `momentum` for δ = ``displacement``.

    Y is an unknown of its own, since steps in δ alone stall at the boundary when an eigenvector
    must rotate. The rows of the entropy's Hessian replace those of Â among the ``values`` of Ĵ.
    """
    barrier, vectors, logs = workspace.barrier, workspace.eigenvectors, workspace.eigenvalues
    basis, product, slopes = workspace.basis, workspace.product, workspace.slopes.matrix
    copy(workspace.log_ratio.flat, vectors.flat)
    if not blas.decompose_symmetric(vectors.matrix, logs, barrier.affine.lapack_workspace):
        return False
    transpose(vectors.matrix, product.matrix)
    blas.multiply_matrices(1.0, barrier.whitener.matrix, product.matrix, basis.matrix)
    residual, momentum = workspace.residual, workspace.momentum
    _whiten_move(workspace, basis, displacement, residual)
    for i in range(len(logs)):
        residual.matrix[i, i] -= np.expm1(logs[i])
        for j in range(i + 1):
            gap = logs[i] - logs[j]
            slopes[i, j] = slopes[j, i] = np.exp(-logs[j]) * (gap / np.expm1(gap) if gap else 1.0)
            barrier.row_scales[i * (i + 1) // 2 + j] = slopes[i, j]
            linearized = slopes[i, j] * residual.matrix[i, j] + (i == j) * logs[i]
            momentum.matrix[i, j] = momentum.matrix[j, i] = linearized
    write_matrix_rows(barrier, basis.matrix, values)
    transpose(basis.matrix, workspace.operand.matrix)
    transform_congruently(barrier.weight, workspace.operand, momentum, product, momentum)
    return True


@compiled
def find_newton_update(workspace: MatrixWorkspace, move: Vector) -> tuple[float, float]:
    """Write the change in Y that goes with the Newton step ``move`` to `update`.

    Return the squared relative change in ``exp(Y)``, and the fraction of the step that is safe.
    """
    update, logs, error = workspace.update, workspace.eigenvalues, 0.0
    _whiten_move(workspace, workspace.basis, move, update)
    add_scaled(1.0, workspace.residual.flat, update.flat)
    for i in range(len(logs)):
        for j in range(len(logs)):
            error += update.matrix[i, j] ** 2 * np.exp(-logs[i] - logs[j])
            update.matrix[i, j] *= workspace.slopes.matrix[i, j]
    transform_congruently(1.0, workspace.eigenvectors, update, workspace.product, update)
    norm = np.sqrt(blas.dot(update.flat, update.flat)) + 1e-300
    return error, np.log1p(norm) / norm


@compiled
def compute_end_momentum(workspace: MatrixWorkspace) -> None:
    """Set `momentum` to ``w W₀ Y exp(-Y) W₀ᵀ``, while the barrier is still linearised at W₀."""
    barrier, y, momentum = workspace.barrier, workspace.log_ratio, workspace.momentum
    _compute_growth(workspace, -1.0)
    blas.multiply_matrices(1.0, y.matrix, workspace.growth.matrix, momentum.matrix)
    add_scaled(1.0, y.flat, momentum.flat)
    unwhitener = barrier.transposed_whitener
    transform_congruently(barrier.weight, unwhitener, momentum, workspace.product, momentum)


@compiled
def _whiten_move(workspace: MatrixWorkspace, basis: Square, move: Vector, out: Square) -> None:
    """Compute ``out = basisᵀ S′[move] basis``."""
    clear(out.flat)
    add_product(workspace.barrier.affine.linear.matrix, move, out.flat)
    transform_congruently(1.0, basis, out, workspace.product, out)


@compiled
def _compute_growth(workspace: MatrixWorkspace, sign: float) -> float:
    """Write ``Y²`` and ``exp(sign Y) - I``, and return a bound on the eigenvalues of Y.

    Scaling and squaring takes a few products, which cost far less than an eigendecomposition.
    """
    y, square, growth = workspace.log_ratio, workspace.square, workspace.growth
    product = workspace.product
    blas.multiply_matrices(1.0, y.matrix, y.matrix, square.matrix)
    norm = np.sqrt(np.sqrt(blas.dot(square.flat, square.flat)))
    scale, squaring_count = sign, 0
    while _MAX_TAYLOR_NORM < abs(scale) * norm < np.inf:
        scale, squaring_count = scale / 2, squaring_count + 1
    # Horner's rule in Y², on the pairs of terms of degrees 7 and 8, 5 and 6, 3 and 4, 1 and 2.
    clear(product.flat)
    factorial = 40320.0
    for degree in range(8, 0, -2):
        even, odd = 1 / factorial * scale**2, degree / factorial * scale
        for i in range(len(y.flat)):
            growth.flat[i] = product.flat[i] + odd * y.flat[i] + even * square.flat[i]
        if degree > 2:
            blas.multiply_matrices(scale**2, square.matrix, growth.matrix, product.matrix)
        factorial /= degree * (degree - 1)
    for _ in range(squaring_count):
        blas.multiply_matrices(1.0, growth.matrix, growth.matrix, product.matrix)
        add_scaled(2.0, growth.flat, product.flat)
        copy(product.flat, growth.flat)
    return norm
