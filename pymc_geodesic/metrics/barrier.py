"""The metric ``G = Σ w a aᵀ / s² + M`` at one position, independent of the back end.

Each inequality has a weight w, a normal a and a slack s. The mass matrix
``M = diag(diagonal) + Uᵀ U`` is constant. P is the inverse of G on the null space of the
equalities. A solve has three stages, each with its own module and state:

1. `factorization` solves with the terms of G that the back ends hold.
2. `woodbury` corrects the solution for the remaining low-rank terms.
3. `refinement` reduces the round-off if G is ill-conditioned.
"""

import numpy as np

from pymc_geodesic.jit import Matrix, Record, Vector, blas, compiled, inlined
from pymc_geodesic.jit.loops import add_scaled, copy
from pymc_geodesic.metrics.factorization import (
    Factorization,
    add_backend_log_det,
    factor_backends,
    has_sparse_equalities,
    load_equality_residual,
)
from pymc_geodesic.metrics.nonlinear import (
    NonlinearConstraints,
    add_transposed_jacobian_product,
    compute_nonlinear_force,
    linearize_constraints,
)
from pymc_geodesic.metrics.refinement import Refinement, refine_solution, set_iteration_count
from pymc_geodesic.metrics.woodbury import (
    WoodburyCorrection,
    compute_jacobian_responses,
    compute_woodbury_log_det,
    factor_woodbury,
    load_constraint_rows,
    solve_woodbury,
)


class Metric(Record):
    """A vector with one element for each bound lists the lower bounds first."""

    # Parameters:
    lower: Vector
    upper: Vector
    weights: Vector
    diagonal: Vector
    low_rank_factor: Matrix
    """U."""
    nonlinear: NonlinearConstraints
    is_constant: bool
    """Whether no inequality has a weight, so that one factor is valid at every position."""
    keeps_factor: bool
    """Whether that factor exists, and no parameter will change."""

    # Values at the last factored position:
    inverse_slack: Vector
    bound_hessian: Vector
    """``w / s²`` for each bound."""
    hessian_diagonal: Vector
    """For each coordinate, `diagonal` plus the `bound_hessian` of its bounds."""
    variance: Vector
    """The diagonal of P. For unbounded basic variables of a dense block, only a bound on it."""
    leverage: Vector
    """``bound_hessian * variance`` for each bound, which lies between 0 and 1."""

    # The stages of a solve:
    factorization: Factorization
    woodbury: WoodburyCorrection
    refinement: Refinement

    # Workspace:
    low_rank_product: Vector
    zero_force: Vector


@compiled
def add_barrier_forces(metric: Metric, scale: float, coefficients: Vector, out: Vector) -> None:
    """Add ``scale * Σ coefficient a / s`` to ``out``, where a is each bound's inward normal."""
    bounded_count, inverse_slack = len(metric.lower), metric.inverse_slack
    for i in range(bounded_count):
        out[i] += scale * coefficients[i] * inverse_slack[i]
    upper_coefficients, upper_inverse = coefficients[bounded_count:], inverse_slack[bounded_count:]
    for i in range(len(upper_coefficients)):
        out[i] -= scale * upper_coefficients[i] * upper_inverse[i]


@compiled
def accumulate_bound_values(metric: Metric, values: Vector, upper_sign: float, out: Vector) -> None:
    """Add each bound's value to its coordinate in ``out``, times ``upper_sign`` if it is upper."""
    bounded_count = len(metric.lower)
    for i in range(bounded_count):
        out[i] += values[i]
    upper_values = values[bounded_count:]
    for i in range(len(upper_values)):
        out[i] += upper_sign * upper_values[i]


@compiled
def compute_relative_slack_change(metric: Metric, displacement: Vector, out: Vector) -> None:
    """Write the change in each bound's slack under ``displacement``, divided by that slack."""
    bounded_count, inverse_slack = len(metric.lower), metric.inverse_slack
    for i in range(bounded_count):
        out[i] = displacement[i] * inverse_slack[i]
    upper_out, upper_inverse = out[bounded_count:], inverse_slack[bounded_count:]
    for i in range(len(upper_out)):
        upper_out[i] = -displacement[i] * upper_inverse[i]


@compiled
def update_inverse_slacks(metric: Metric, position: Vector) -> bool:
    """Fill ``metric.inverse_slack``. Return whether ``position`` is strictly within its bounds."""
    lower, upper, inverse_slack = metric.lower, metric.upper, metric.inverse_slack
    upper_inverse = inverse_slack[len(lower) :]
    for i in range(len(lower)):
        inverse_slack[i] = 1 / (position[i] - lower[i])
    for i in range(len(upper)):
        upper_inverse[i] = 1 / (upper[i] - position[i])
    valid_count = 0
    for i in range(len(inverse_slack)):
        valid_count += (inverse_slack[i] > 0) & (inverse_slack[i] < 1e150)
    return valid_count == len(inverse_slack)


@compiled
def factor_at_position(metric: Metric, position: Vector) -> bool:
    """Evaluate and factor G at ``position``, and compute the leverages.

    Return False if ``position`` is not strictly feasible or G is numerically singular.
    """
    lower, upper, weights = metric.lower, metric.upper, metric.weights
    inverse_slack, leverage, variance = metric.inverse_slack, metric.leverage, metric.variance
    bound_hessian, nonlinear = metric.bound_hessian, metric.nonlinear
    has_nonlinear = len(nonlinear.slack) > 0
    if not update_inverse_slacks(metric, position):
        return False
    if metric.keeps_factor:
        return True
    if has_nonlinear:
        if not linearize_constraints(nonlinear, position):
            return False
        load_constraint_rows(metric.woodbury, nonlinear)
    for i in range(len(weights)):
        bound_hessian[i] = weights[i] * inverse_slack[i] ** 2
    copy(metric.diagonal, metric.hessian_diagonal)
    accumulate_bound_values(metric, bound_hessian, 1.0, metric.hessian_diagonal)
    if not factor_metric(metric):
        return False
    if has_nonlinear:
        compute_jacobian_responses(metric.woodbury, metric.factorization, nonlinear)
        if not compute_nonlinear_force(nonlinear):
            return False
    for i in range(len(lower)):
        leverage[i] = bound_hessian[i] * variance[i]
    upper_leverage, upper_hessian = leverage[len(lower) :], bound_hessian[len(lower) :]
    for i in range(len(upper)):
        upper_leverage[i] = upper_hessian[i] * variance[i]
    return True


@compiled
def factor_metric(metric: Metric) -> bool:
    """Factor G for ``metric.hessian_diagonal``, and fill ``metric.variance``.

    Return False if G is numerically singular.
    """
    factorization, woodbury = metric.factorization, metric.woodbury
    if not factor_backends(factorization, metric.hessian_diagonal, metric.variance):
        return False
    if not factor_woodbury(woodbury, factorization, metric.variance):
        return False
    condition = max(factorization.condition_estimate, woodbury.condition_estimate)
    set_iteration_count(metric.refinement, condition)
    return True


@compiled
def solve_metric(metric: Metric, force: Vector, out: Vector) -> None:
    """Compute ``out = P force``, which solves ``G out = force`` on the equalities' null space."""
    solve_woodbury(metric.woodbury, metric.factorization, force, out)
    if metric.refinement.iteration_count:
        refine_solution(
            metric.refinement,
            metric.woodbury,
            metric.factorization,
            metric.hessian_diagonal,
            metric.low_rank_factor,
            metric.nonlinear,
            force,
            out,
        )


@inlined
def solve_with_correction(metric: Metric, position: Vector, force: Vector, out: Vector) -> None:
    """Compute ``P force`` plus the displacement that cancels ``position``'s equality residual."""
    load_equality_residual(metric.factorization, position)
    solve_metric(metric, force, out)


@inlined
def restore_equalities(metric: Metric, position: Vector, out: Vector) -> None:
    """Copy ``position`` to ``out``, cancelling its residual in the sparse back end's equalities."""
    if has_sparse_equalities(metric.factorization):
        solve_with_correction(metric, position, metric.zero_force, out)
        add_scaled(1.0, position, out)
        # In a metric without a barrier, the correction can cross a nearby bound.
        if _is_within_bounds(metric, out):
            return
    copy(position, out)


@compiled
def _is_within_bounds(metric: Metric, position: Vector) -> bool:
    lower, upper, is_feasible = metric.lower, metric.upper, True
    for i in range(len(lower)):
        is_feasible &= position[i] >= lower[i]
    for i in range(len(upper)):
        is_feasible &= position[i] <= upper[i]
    return is_feasible


@compiled
def compute_log_det(metric: Metric) -> float:
    """Return ``log det G``, up to a constant."""
    return add_backend_log_det(metric.factorization, compute_woodbury_log_det(metric.woodbury))


@compiled
def apply_mass_matrix(metric: Metric, displacement: Vector, out: Vector) -> None:
    """Compute ``out = M displacement``."""
    diagonal = metric.diagonal
    for i in range(len(out)):
        out[i] = diagonal[i] * displacement[i]
    blas.add_gram_product(1.0, metric.low_rank_factor, displacement, metric.low_rank_product, out)


def count_momentum_variates(metric: Metric) -> int:
    """Count the normals for `draw_momentum`: one per coordinate, row of U and row of Ĵ."""
    row_count = len(metric.low_rank_factor) + len(metric.nonlinear.row_owners)
    return len(metric.hessian_diagonal) + row_count


@compiled
def draw_momentum(metric: Metric, normals: Vector, out: Vector) -> None:
    """Transform the standard normal variates ``normals`` into a draw from ``N(0, G)``."""
    hessian_diagonal, rank = metric.hessian_diagonal, len(metric.low_rank_factor)
    for i in range(len(out)):
        out[i] = np.sqrt(hessian_diagonal[i]) * normals[i]
    if rank:
        blas.add_combination(1.0, normals[len(out) :], metric.low_rank_factor, out)
    if len(metric.nonlinear.slack):
        add_transposed_jacobian_product(metric.nonlinear, 1.0, normals[len(out) + rank :], out)
