"""Integrate the geodesic equation over one step, by two-node Lobatto collocation in log-slacks.

With y the logarithm of each slack ratio ``s₁ / s₀`` and δ the displacement, the scheme is

    Σ w y a / s₀ + M δ = ε p₀        exp(y) - 1 = aᵀδ / s₀        ε p₁ = Σ w y a / s₁ + M δ

The first equation is the gradient of a convex function whose slope is infinite at the boundary, so
it has exactly one solution, which is strictly feasible. The map is reversible and symplectic at any
step size.

Nonlinear constraints use the same scheme, with their Jacobian at each end point for ``a``. There
may then be no solution or several, so a step succeeds only if it passes a reversibility check.
A matrix inequality keeps the equation convex, and needs no check; see `matrix`.
"""

from collections.abc import Callable

import numpy as np

from pymc_geodesic.integrators.matrix import (
    MatrixWorkspace,
    add_matrix_remainder,
    compute_end_momentum,
    find_matrix_update,
    find_newton_update,
    prepare_newton_step,
    reset_matrix_unknowns,
)
from pymc_geodesic.integrators.nonlinear import (
    MAX_UPDATE,
    NonlinearWorkspace,
    add_nonlinear_forces,
    find_nonlinear_update,
)
from pymc_geodesic.jit import Record, Vector, compiled, inlined
from pymc_geodesic.jit.blas import dot
from pymc_geodesic.jit.calls import call_python
from pymc_geodesic.jit.loops import add_product, add_scaled, clear, copy, expm1
from pymc_geodesic.metrics.barrier import (
    Metric,
    accumulate_bound_values,
    apply_mass_matrix,
    compute_relative_slack_change,
    factor_at_position,
    factor_metric,
    solve_metric,
    solve_with_correction,
)
from pymc_geodesic.metrics.nonlinear import add_scalar_rows
from pymc_geodesic.metrics.woodbury import load_constraint_rows

TOLERANCE = 5e-8
"""The tolerance on each slack's relative error."""
_MIN_LOG_RATIO, _MAX_LOG_RATIO = -35.0, 6.0
"""Below this range a slack is lost to round-off. Above it, the round-off in ``exp(y)`` would remain
in the displacement."""
_MAX_INITIAL_LOG_RATIO = 5.0
"""The limit on the initial guess for y, beyond which the linearisation is unreliable."""
_MAX_FIXED_POINT_ITERATIONS = 40
_MAX_NEWTON_ITERATIONS = 100
_REVERSIBILITY_FACTOR = 200
"""Two solutions count as equal if they differ by less than this multiple of the tolerance."""


class LobattoSolver(Record):
    tolerance: float
    iterations: int
    """The cumulative number of linear solves."""
    external: object
    """None, or a Python function of the step size that replaces this solver."""
    log_ratio: Vector
    """y. Its value from the previous integration step is the initial guess for the next.

    The unknowns of the scalar nonlinear constraints follow, and then those of the matrices.
    """
    forward_log_ratio: Vector
    is_irreversible: bool
    """Whether the last integration step failed the reversibility check."""
    nonlinear: NonlinearWorkspace
    matrices: tuple[MatrixWorkspace, ...]
    displacement: Vector
    """δ."""

    # Workspace with one element per coordinate:
    force: Vector
    response: Vector
    trial_position: Vector

    # Workspace with one element per bound:
    growth: Vector
    """``exp(y) - 1``."""
    applied_remainder: Vector
    bound_force: Vector
    bound_hessian: Vector
    implied_growth: Vector
    """The relative change in each slack under the displacement."""

    # Workspace with the layout of `log_ratio`:
    update: Vector
    update_change: Vector
    last_iterate: Vector

    @classmethod
    def build(
        cls, metric: Metric, external: Callable[[float], bool] | None = None
    ) -> LobattoSolver:
        per_coordinate = ("displacement", "force", "response", "trial_position")
        per_bound = (
            "growth",
            "applied_remainder",
            "bound_force",
            "bound_hessian",
            "implied_growth",
        )
        per_unknown = ("log_ratio", "forward_log_ratio", "update", "update_change", "last_iterate")
        bound_count, barriers = len(metric.weights), metric.nonlinear.matrices
        sizes = [len(barrier.whitener.flat) for barrier in barriers]
        starts = np.cumsum([bound_count + 2 * metric.nonlinear.scalar_count, *sizes])
        unknowns = {name: np.zeros(starts[-1]) for name in per_unknown}
        return cls(
            tolerance=TOLERANCE,
            external=external,
            nonlinear=NonlinearWorkspace.build(metric.nonlinear),
            matrices=[
                MatrixWorkspace.build(barrier, unknowns, start)
                for barrier, start in zip(barriers, starts, strict=False)
            ],
            **{name: np.zeros(len(metric.diagonal)) for name in per_coordinate},
            **{name: np.zeros(bound_count) for name in per_bound},
            **unknowns,
        )


@compiled
def set_initial_guess(solver: LobattoSolver, metric: Metric, velocity: Vector, step: float) -> None:
    """Set the initial guess for the first step of a trajectory by linear extrapolation."""
    y = solver.log_ratio[: len(metric.weights)]
    compute_relative_slack_change(metric, velocity, y)
    for i in range(len(y)):
        y[i] = min(max(step * y[i], -_MAX_INITIAL_LOG_RATIO), _MAX_INITIAL_LOG_RATIO)


@compiled
def integrate_geodesic(
    solver: LobattoSolver, metric: Metric, position: Vector, momentum: Vector, step: float
) -> bool:
    """Advance ``position`` and ``momentum`` by ``step``, and factor ``metric`` at the end point.

    ``metric`` must be factored at ``position``. Return False if the step fails.
    """
    if solver.external:
        return call_python(solver.external, step)
    has_nonlinear = metric.nonlinear.scalar_count > 0
    solver.is_irreversible = False
    if metric.is_constant:
        solver.iterations += 1
        clear(solver.force)
        add_scaled(step, momentum, solver.force)
        solve_with_correction(metric, position, solver.force, solver.displacement)
        add_scaled(1.0, solver.displacement, position)
        return True
    if not _solve_by_fixed_point(solver, metric, position, momentum, step) and (
        has_nonlinear or not solve_by_newton(solver, metric, position, momentum, step)
    ):
        return False
    add_scaled(1.0, solver.displacement, position)
    for j in range(len(solver.matrices)):
        compute_end_momentum(solver.matrices[j])
    if not factor_at_position(metric, position):
        return False
    _compute_scaled_momentum(solver, metric, momentum)
    for i in range(len(momentum)):
        momentum[i] *= 1 / step
    solver.is_irreversible = has_nonlinear and not is_reversible(
        solver, metric, position, momentum, step
    )
    return not solver.is_irreversible


@compiled
def is_reversible(
    solver: LobattoSolver, metric: Metric, position: Vector, momentum: Vector, step: float
) -> bool:
    """Return whether the reversed step restores every slack, and therefore the position."""
    y, forward = solver.log_ratio, solver.forward_log_ratio
    copy(y, forward)
    is_solved, max_error = _solve_by_fixed_point(solver, metric, position, momentum, -step), 0.0
    for i in range(len(metric.weights) + metric.nonlinear.scalar_count):
        max_error = max(max_error, abs(y[i] + forward[i]))
    copy(forward, y)
    return is_solved and max_error < _REVERSIBILITY_FACTOR * solver.tolerance


@compiled
def _compute_scaled_momentum(solver: LobattoSolver, metric: Metric, out: Vector) -> None:
    """Compute ``out = ε p = Σ w y a / s + M δ``, with s where ``metric`` was factored."""
    bound_force, log_ratio = solver.bound_force, solver.log_ratio
    weights, inverse_slack = metric.weights, metric.inverse_slack
    for i in range(len(weights)):
        bound_force[i] = weights[i] * inverse_slack[i] * log_ratio[i]
    apply_mass_matrix(metric, solver.displacement, out)
    accumulate_bound_values(metric, bound_force, -1.0, out)
    if metric.nonlinear.scalar_count:
        add_scalar_rows(metric.nonlinear, log_ratio[len(weights) :], out)
    for j in range(len(solver.matrices)):
        matrix = solver.matrices[j]
        add_product(matrix.barrier.affine.linear.transposed, matrix.momentum.flat, out)


@compiled
def _solve_by_fixed_point(
    solver: LobattoSolver, metric: Metric, position: Vector, momentum: Vector, step: float
) -> bool:
    """Solve by Anderson-accelerated fixed-point iteration, without refactoring ``metric``."""
    displacement, force, response = solver.displacement, solver.force, solver.response
    y, growth, applied = solver.log_ratio, solver.growth, solver.applied_remainder
    bound_force, weights, inverse_slack = solver.bound_force, metric.weights, metric.inverse_slack
    bound_count, has_nonlinear = len(weights), metric.nonlinear.scalar_count > 0
    trial, matrices = solver.trial_position, solver.matrices
    for j in range(len(matrices)):
        reset_matrix_unknowns(matrices[j])
    if has_nonlinear:
        # The reversibility check is valid only if the solution depends on the initial state alone.
        clear(y)
        clear(solver.nonlinear.applied_remainder)
    clear(displacement)
    clear(applied)
    clear(solver.update)
    clear(solver.last_iterate)
    clear(force)
    add_scaled(step, momentum, force)
    for iteration in range(_MAX_FIXED_POINT_ITERATIONS):
        solver.iterations += 1
        # Only the change in the nonlinear term is solved for, so the round-off shrinks with it.
        for i in range(bound_count):
            growth[i] = expm1(y[i])
            remainder = growth[i] - y[i]
            bound_force[i] = weights[i] * inverse_slack[i] * (remainder - applied[i])
            applied[i] = remainder
        accumulate_bound_values(metric, bound_force, -1.0, force)
        if has_nonlinear:
            add_nonlinear_forces(solver.nonlinear, metric, y[bound_count:], force)
        for j in range(len(matrices)):
            if not add_matrix_remainder(matrices[j], force):
                return False
        if iteration == 0:
            solve_with_correction(metric, position, force, response)
        else:
            solve_metric(metric, force, response)
        add_scaled(1.0, response, displacement)
        clear(force)
        compute_relative_slack_change(metric, displacement, solver.implied_growth)
        if len(metric.upper):
            _couple_opposite_bounds(solver, metric)
        has_converged = _compute_bound_update(solver, metric)
        if has_nonlinear:
            copy(position, trial)
            add_scaled(1.0, displacement, trial)
            update, change = solver.update[bound_count:], solver.update_change[bound_count:]
            has_converged &= find_nonlinear_update(
                solver.nonlinear,
                metric,
                trial,
                displacement,
                y[bound_count:],
                update,
                change,
                solver.tolerance,
            )
        for j in range(len(matrices)):
            has_converged &= find_matrix_update(matrices[j], displacement, solver.tolerance)
        if has_converged:
            add_scaled(1.0, solver.update, y)
            return True
        if not _apply_anderson_update(
            solver, bound_count + metric.nonlinear.scalar_count, iteration > 0
        ):
            return False
    return False


@inlined
def _compute_bound_update(solver: LobattoSolver, metric: Metric) -> bool:
    """Compute each bound's Newton step with the others held fixed. Return whether all converged."""
    growth, implied, leverage = solver.growth, solver.implied_growth, metric.leverage
    update, update_change, tolerance = solver.update, solver.update_change, solver.tolerance
    converged_count = 0
    for i in range(len(growth)):
        residual = implied[i] - growth[i]
        converged_count += abs(residual) < tolerance * (1 + growth[i])
        value = min(max(residual / (1 + (1 - leverage[i]) * growth[i]), -MAX_UPDATE), MAX_UPDATE)
        update_change[i] = value - update[i]
        update[i] = value
    return converged_count == len(growth)


@inlined
def _apply_anderson_update(solver: LobattoSolver, constraint_count: int, has_history: bool) -> bool:
    """Add the update to y, with Anderson acceleration of depth one. Return False on NaN."""
    y, last_iterate = solver.log_ratio, solver.last_iterate
    update, change = solver.update, solver.update_change
    mixing = dot(change, update) / (dot(change, change) + 1e-300) if has_history else 0
    for i in range(len(y)):
        iterate = y[i] + update[i]
        y[i] = iterate - mixing * (iterate - last_iterate[i])
        last_iterate[i] = iterate
    for i in range(constraint_count):
        y[i] = min(max(y[i], _MIN_LOG_RATIO), _MAX_LOG_RATIO)
    return not np.isnan(mixing)


@compiled
def _couple_opposite_bounds(solver: LobattoSolver, metric: Metric) -> None:
    """Adjust the residuals of a coordinate's two bounds to give their joint Newton step."""
    bounded_count, implied, growth = len(metric.lower), solver.implied_growth, solver.growth
    leverage, inverse_slack = metric.leverage, metric.inverse_slack
    upper_implied, upper_growth = implied[bounded_count:], growth[bounded_count:]
    upper_leverage, upper_inverse = leverage[bounded_count:], inverse_slack[bounded_count:]
    for i in range(len(upper_implied)):
        lower_slope = inverse_slack[i] * (1 + (1 - leverage[i]) * growth[i])
        upper_slope = upper_inverse[i] * (1 + (1 - upper_leverage[i]) * upper_growth[i])
        lower_to_upper = leverage[i] * growth[i] * upper_inverse[i] / lower_slope
        upper_to_lower = upper_leverage[i] * upper_growth[i] * inverse_slack[i] / upper_slope
        lower_residual = implied[i] - growth[i]
        upper_residual = upper_implied[i] - upper_growth[i]
        scale = 1 / max(1 - upper_to_lower * lower_to_upper, 0.2)
        implied[i] = growth[i] + scale * (lower_residual - upper_to_lower * upper_residual)
        upper_implied[i] = upper_growth[i] + scale * (
            upper_residual - lower_to_upper * lower_residual
        )


@compiled
def solve_by_newton(
    solver: LobattoSolver, metric: Metric, position: Vector, momentum: Vector, step: float
) -> bool:
    """Solve by damped Newton steps, which is slower but globally convergent.

    Rejecting the steps on which the fixed-point iteration fails would break time reversibility.
    """
    displacement, trial = solver.displacement, solver.trial_position
    force, response = solver.force, solver.response
    y, growth, implied = solver.log_ratio, solver.growth, solver.implied_growth
    weights, inverse_slack = metric.weights, metric.inverse_slack
    bound_hessian, hessian_diagonal = solver.bound_hessian, metric.hessian_diagonal
    clear(displacement)
    has_converged, matrices = False, solver.matrices
    for j in range(len(matrices)):
        reset_matrix_unknowns(matrices[j])
    for _ in range(_MAX_NEWTON_ITERATIONS):
        compute_relative_slack_change(metric, displacement, growth)
        for i in range(len(weights)):
            y[i] = np.log1p(growth[i])
            bound_hessian[i] = weights[i] * inverse_slack[i] ** 2 / (1 + growth[i])
        if has_converged:
            return True
        solver.iterations += 1
        for j in range(len(matrices)):
            if not prepare_newton_step(matrices[j], displacement, metric.nonlinear.rows.values):
                return False
        load_constraint_rows(metric.woodbury, metric.nonlinear)
        copy(metric.diagonal, hessian_diagonal)
        accumulate_bound_values(metric, bound_hessian, 1.0, hessian_diagonal)
        if not factor_metric(metric):
            return False
        _compute_scaled_momentum(solver, metric, force)
        for i in range(len(force)):
            force[i] = step * momentum[i] - force[i]
            trial[i] = position[i] + displacement[i]
        solve_with_correction(metric, trial, force, response)
        compute_relative_slack_change(metric, response, implied)
        error, shrinkage = 0.0, 1e-300
        for i in range(len(weights)):
            change = implied[i] / (1 + growth[i])
            error, shrinkage = error + change**2, max(shrinkage, -change)
        # This fraction of the step minimises an upper bound on the convex function.
        fraction = -np.expm1(-min(shrinkage, 5.0)) / shrinkage
        for j in range(len(matrices)):
            matrix_error, max_fraction = find_newton_update(matrices[j], response)
            error, fraction = error + matrix_error, min(fraction, max_fraction)
        if np.isnan(error):
            return False
        add_scaled(fraction, response, displacement)
        for j in range(len(matrices)):
            add_scaled(fraction, matrices[j].update.flat, matrices[j].log_ratio.flat)
        # Convergence is quadratic, so the step just taken squares this error.
        has_converged = error < TOLERANCE / 5
    return False
