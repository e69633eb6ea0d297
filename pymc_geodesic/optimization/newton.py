"""Damped Newton steps on the log-density plus a weighted log barrier.

The manifold's metric is the barrier's exact Hessian plus an estimate of the density's, so it is a
good preconditioner however small the slacks are. No step leaves the set, outside which the density
may be undefined, and nothing depends on the units of the variables.
"""

from typing import NamedTuple

import numpy as np

from pymc_geodesic.common.arrays import Floats
from pymc_geodesic.geometry.manifold import Manifold
from pymc_geodesic.geometry.target import evaluate_target
from pymc_geodesic.metrics.barrier import (
    add_barrier_forces,
    compute_relative_slack_change,
    factor_at_position,
    solve_metric,
    solve_with_correction,
)
from pymc_geodesic.metrics.matrix import add_log_det_gradient
from pymc_geodesic.metrics.nonlinear import add_scalar_rows, linearize_constraints

_MAX_CORRECTION = 0.01
"""Removing a step's equality residual may consume at most this fraction of any slack."""
_MAX_BACKTRACKS = 60
_RESIDUAL_TOLERANCE = 1e-10
"""Conjugate gradients stop at this fraction of the initial squared residual."""
_DIFFERENCE_LENGTH, _DIFFERENCE_SLACK_FRACTION = 1e-5, 1e-3
"""The limits on a finite difference of gradients: in the metric, and relative to each slack."""


class NewtonStep(NamedTuple):
    move: Floats
    decrement: float
    """Twice the gain that the quadratic model predicts."""
    slack_reduction: float
    """The largest fraction of any slack that `move` consumes."""


class BarrierObjective:
    """``log π + Σ weights · log slacks``, where a matrix has its determinant for its slack.

    Each vector lists the linear constraints, the scalar nonlinear ones, and then the matrices.
    """

    def __init__(self, manifold: Manifold) -> None:
        self.manifold, self.linear_count = manifold, len(manifold.space.bound_coordinates)

    @property
    def _scalar_count(self) -> int:
        return self.linear_count + self.manifold.metric.nonlinear.scalar_count

    def evaluate_slacks(self, position: Floats) -> Floats:
        """Return the slacks of all the constraints that are in the metric."""
        space, constraints = self.manifold.space, self.manifold.metric.nonlinear
        constraints.shift[:] = 0
        return np.concatenate(
            [space.compute_slacks(position), constraints.evaluate_slacks(position)]
        )

    def evaluate(self, position: Floats, weights: Floats) -> tuple[float, Floats]:
        """Return the objective and its gradient. The value is −∞ outside the set."""
        space, slacks, count = (
            self.manifold.space,
            self.evaluate_slacks(position),
            self.linear_count,
        )
        if not np.all(slacks > 0):
            return -np.inf, np.zeros(len(position))
        multipliers, stop = weights / slacks, self._scalar_count
        value, gradient = self._evaluate_lagrangian(position, multipliers[count:stop])
        value += float(weights[:stop] @ np.log(slacks[:stop]))
        for matrix, weight in zip(
            self.manifold.metric.nonlinear.matrices, weights[stop:], strict=True
        ):
            value += add_log_det_gradient(matrix, position, weight, gradient)
        multipliers[space.bounded_count : count] *= -1
        return value, gradient + space.sum_over_bounds(multipliers[:count])

    def factor_metric(self, weights: Floats) -> bool:
        """Factor the metric at the manifold's position, with these barrier weights."""
        metric, position, count = self.manifold.metric, self.manifold.position, self.linear_count
        constraints, stop = metric.nonlinear, self._scalar_count
        metric.weights[:], slacks = weights[:count], self.evaluate_slacks(position)[count:stop]
        # Scalar constraints share one weight, and a shift of a slack acts as a smaller one.
        constraints.weight = common = weights[count:stop].max(initial=1.0)
        with np.errstate(over="ignore"):
            constraints.shift[: len(slacks)] = slacks * ((weights[count:stop] / common) ** -0.5 - 1)
        for matrix, weight in zip(constraints.matrices, weights[stop:], strict=True):
            matrix.weight = weight
        return factor_at_position(metric, position)

    def compute_newton_step(
        self, weights: Floats, hessian_weights: Floats, *, is_exact: bool
    ) -> NewtonStep | None:
        """Return None if double precision is exhausted.

        The gradient has ``weights``, and the Hessian has ``hessian_weights``. The metric stands for
        the Hessian, unless ``is_exact`` asks for conjugate gradients on the true one.
        """
        metric, position = self.manifold.metric, self.manifold.position
        gradient, slacks = self.evaluate(position, weights)[1], self.evaluate_slacks(position)
        if not self.factor_metric(hessian_weights):
            return None
        if is_exact:
            move, decrement = self._solve_exactly(gradient, hessian_weights, slacks)
        else:
            solve_metric(metric, gradient, move := np.zeros(len(position)))
            decrement = float(move @ gradient)
        # A large gradient leaves round-off that is large compared with the smallest slacks.
        correction = np.zeros(len(position))
        solve_with_correction(metric, position + move, np.zeros(len(position)), correction)
        if is_exact and not np.abs(self._get_change(correction)).max(initial=0) < _MAX_CORRECTION:
            return None
        change = self._get_change(move := move + correction)
        if len(metric.nonlinear.slack) and not is_exact:
            change = np.concatenate([change, metric.nonlinear.get_scaled_jacobian() @ move])
        step = NewtonStep(move, decrement, -change.min(initial=0.0))
        return step if np.isfinite(decrement) else None

    def search_line(
        self, step: NewtonStep, weights: Floats, fraction_to_boundary: float
    ) -> tuple[float, float]:
        """Backtrack along ``step`` and move the position. Return the fraction taken, and the gain.

        Near the maximum a gain is lost in round-off, so there the slope decides.
        """
        position = self.manifold.position
        fraction = 1 / max(step.slack_reduction / fraction_to_boundary, 1.0)
        initial_value = self.evaluate(position, weights)[0]
        roundoff = 1e-11 * (1 + abs(initial_value))
        for _ in range(_MAX_BACKTRACKS):
            value, gradient = self.evaluate(position + fraction * step.move, weights)
            gain = value - initial_value
            # The slope is computed last, since an undefined density may have an infinite gradient.
            if gain > -roundoff and (
                gain > roundoff or gradient @ step.move > -0.9 * step.decrement
            ):
                position += fraction * step.move
                return fraction, gain
            fraction /= 2
        return 0.0, 0.0

    def _get_change(self, move: Floats) -> Floats:
        """Return the relative change that ``move`` makes in each linear slack."""
        change = np.zeros(self.linear_count)
        compute_relative_slack_change(self.manifold.metric, move, change)
        return change

    def _evaluate_lagrangian(self, position: Floats, multipliers: Floats) -> tuple[float, Floats]:
        """Return the log-density, and the gradient of it plus ``multipliers @ slacks``."""
        constraints, gradient = self.manifold.metric.nonlinear, np.zeros(len(position))
        value = evaluate_target(self.manifold.target, position, gradient)
        if len(multipliers):
            if not linearize_constraints(constraints, position):
                return -np.inf, gradient
            coefficients = multipliers * constraints.slack[: len(multipliers)]
            add_scalar_rows(constraints, coefficients / np.sqrt(constraints.weight), gradient)
        return value, gradient

    def _solve_exactly(
        self, gradient: Floats, weights: Floats, slacks: Floats
    ) -> tuple[Floats, float]:
        """Return the move and the decrement, by truncated conjugate gradients.

        The metric must be factored with ``weights``, none of which may exceed 1.
        """
        metric, position, count = self.manifold.metric, self.manifold.position, self.linear_count
        multipliers = (weights / slacks)[count : self._scalar_count]
        rows = metric.nonlinear.get_metric_rows()
        row_scales = 1 / np.sqrt(weights[count:][metric.nonlinear.row_owners])
        initial_gradient = self._evaluate_lagrangian(position, multipliers)[1]

        def multiply_hessian(direction: Floats, length: float) -> Floats:
            change, row_change = self._get_change(direction), rows @ direction
            largest = np.abs(np.concatenate([change, row_change * row_scales])).max(initial=1e-300)
            step = min(_DIFFERENCE_LENGTH / length, _DIFFERENCE_SLACK_FRACTION / largest)
            next_gradient = self._evaluate_lagrangian(position + step * direction, multipliers)[1]
            product = (initial_gradient - next_gradient) / step
            add_barrier_forces(metric, 1.0, metric.weights * change, product)
            return product + row_change @ rows

        move, direction, preconditioned = np.zeros((3, len(position)))
        residual, decrement, initial_norm, previous_norm = gradient, 0.0, 0.0, np.inf
        for _ in range(2 * self.manifold.space.dim + 10):
            # The finite differences have overwritten the Jacobian, which a solve reads.
            metric.nonlinear.rows.values[:] = rows.data
            # The equalities' multipliers can dominate the residual, so they are removed, twice.
            for _ in range(2):
                solve_metric(metric, residual, preconditioned)
                residual = metric.hessian_diagonal * preconditioned + (rows @ preconditioned) @ rows
                residual += (metric.low_rank_factor @ preconditioned) @ metric.low_rank_factor
            norm = float(residual @ preconditioned)
            initial_norm = initial_norm or norm
            if not norm > _RESIDUAL_TOLERANCE * initial_norm:
                break
            direction = preconditioned + norm / previous_norm * direction
            product = multiply_hessian(direction, np.sqrt(norm))
            if not (curvature := float(direction @ product)) > 1e-12 * norm:
                move, decrement = (move, decrement) if decrement else (direction, norm)
                break
            move += norm / curvature * direction
            decrement += norm**2 / curvature
            residual, previous_norm = residual - norm / curvature * product, norm
        return move, decrement if np.isfinite(initial_norm) else np.nan
