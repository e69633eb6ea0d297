"""Find a position at which every affine matrix is positive definite.

This is the first phase of an interior-point method. It follows the maxima of
``Σ log det(S + t I) + Σ log slack - penalty * t`` as the penalty grows, until the shift t is no
longer needed. The problem is convex, so a failure shows that the set has no interior.
"""

import numpy as np

from pymc_geodesic.common.arrays import Bools, Floats
from pymc_geodesic.common.errors import InfeasibleError
from pymc_geodesic.geometry.manifold import Manifold
from pymc_geodesic.jit.loops import add_product
from pymc_geodesic.metrics.barrier import add_barrier_forces, solve_metric
from pymc_geodesic.metrics.matrix import MatrixInequality, compute_least_eigenvalue
from pymc_geodesic.metrics.nonlinear import linearize_constraints

_MIN_RELATIVE_EIGENVALUE = 1e-9
"""Relative to the terms of the diagonal. The metric holds its square, so cannot resolve less."""
_RELATIVE_MASS = 1e-10
"""As a fraction of the barrier's diagonal. It keeps G regular if variables are redundant."""
_PENALTY_GROWTH, _MAX_ITERATIONS, _MAX_BACKTRACKS = 10.0, 200, 60


def find_definite_position(manifold: Manifold) -> None:
    """Move ``manifold``, whose only nonlinear constraints are matrices, inside them, or raise."""
    functions, constraints, plan = (
        manifold.constraint_functions,
        manifold.constraints,
        manifold.plan,
    )
    assert functions is not None
    is_singular = _find_singular_matrices(manifold)
    shift, penalty = 2 * np.abs(constraints.evaluate_slacks(manifold.position)).max(), 0.0
    shift += 1e-3 * max(np.abs(m.evaluate(manifold.x)).max() for m in functions.matrices) or 1.0
    for _ in range(_MAX_ITERATIONS if manifold.space.dim else 0):
        if not is_singular.any() or not _factor_barrier(manifold, shift, plan.parameters.diagonal):
            break
        shift, penalty = _take_newton_step(manifold, shift, penalty)
        is_singular = _find_singular_matrices(manifold)
    constraints.shift[:] = 0
    manifold.use_plan(plan)
    if is_singular.any():
        slacks = np.where(is_singular, constraints.evaluate_slacks(manifold.position), np.inf)
        name = functions.names[int(slacks.argmin())]
        raise InfeasibleError(
            f"No point within the linear constraints makes {name!r} positive definite together "
            "with any other matrices, so the set has no interior. If a matrix is singular by "
            "construction, as when its rows sum to zero, constrain it without its last row and "
            "column. Otherwise relax the constraints."
        )


def _find_singular_matrices(manifold: Manifold) -> Bools:
    """Return whether each matrix is indefinite, or definite only by round-off."""
    assert manifold.constraint_functions is not None
    x, is_singular = manifold.x, []
    for matrix in manifold.constraint_functions.matrices:
        terms = MatrixInequality(*map(abs, matrix)).evaluate(np.abs(x))
        scale = np.sqrt(np.maximum(terms.diagonal(), 1e-150))
        least = np.linalg.eigvalsh(matrix.evaluate(x) / scale / scale[:, None])[0]
        is_singular.append(not least > _MIN_RELATIVE_EIGENVALUE)
    return np.array(is_singular)


def _factor_barrier(manifold: Manifold, shift: float, initial_mass: Floats) -> bool:
    """Factor the Hessian of the shifted barrier, with almost no mass on the matrices' variables."""
    constraints, parameters = manifold.constraints, manifold.plan.parameters
    constraints.shift[:] = shift
    if not linearize_constraints(constraints, manifold.position):
        return False
    hessian_diagonal = constraints.get_metric_rows().power(2).sum(axis=0)
    mass = np.where(hessian_diagonal > 0, _RELATIVE_MASS * hessian_diagonal, initial_mass)
    return manifold.use_metric(parameters._replace(diagonal=mass))


def _take_newton_step(manifold: Manifold, shift: float, penalty: float) -> tuple[float, float]:
    """Move the position, and return the next shift and penalty. A zero penalty is initialised."""
    metric, position = manifold.metric, manifold.position
    gradient, coupling, move, response = np.zeros((4, len(position)))
    add_barrier_forces(metric, 1.0, metric.weights, gradient)
    shift_gradient = shift_hessian = 0.0
    for matrix in metric.nonlinear.matrices:
        inverse = matrix.whitener.matrix @ matrix.whitener.matrix.T
        add_product(matrix.affine.linear.transposed, inverse.ravel(), gradient)
        add_product(matrix.affine.linear.transposed, (inverse @ inverse).ravel(), coupling)
        shift_gradient, shift_hessian = (
            shift_gradient + inverse.trace(),
            shift_hessian + np.sum(inverse**2),
        )
    penalty = penalty or _PENALTY_GROWTH * shift_gradient
    solve_metric(metric, gradient, move)
    solve_metric(metric, coupling, response)
    schur_complement = max(
        shift_hessian - float(coupling @ response), _RELATIVE_MASS * shift_hessian
    )
    shift_move = float(shift_gradient - penalty - coupling @ move) / schur_complement
    decrement = gradient @ move + schur_complement * shift_move**2
    # Twice the shift is enough to pass zero by the scale of the initial violation.
    fraction = min(1.0, 2 * abs(shift) / max(-shift_move, 1e-300)) if shift > 0 else 1.0
    move -= shift_move * response
    initial_value = _compute_barrier(manifold, position, shift)
    for _ in range(_MAX_BACKTRACKS):
        value = _compute_barrier(
            manifold, position + fraction * move, shift + fraction * shift_move
        )
        if value - penalty * fraction * shift_move > initial_value + 0.1 * fraction * decrement:
            position += fraction * move
            shift += fraction * shift_move
            break
        fraction /= 2
    return shift, penalty * (_PENALTY_GROWTH if decrement < 1 else 1)


def _compute_barrier(manifold: Manifold, position: Floats, shift: float) -> float:
    if not np.all((slacks := manifold.space.compute_slacks(position)) > 0):
        return -np.inf
    value = np.log(slacks).sum()
    for matrix in manifold.constraints.matrices:
        if not compute_least_eigenvalue(matrix.affine, position, shift) > 0:
            return -np.inf
        value -= 2 * np.log(matrix.affine.factor.matrix.diagonal()).sum()
    return value
