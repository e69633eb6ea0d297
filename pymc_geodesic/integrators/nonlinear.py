"""The terms of the nonlinear constraints in the fixed-point iteration of `lobatto`.

A nonlinear constraint has two unknowns. As for a bound, y is the logarithm of its slack ratio. Its
linearisation error ``q = c(x + δ) / c(x) - 1 - Ĵ δ`` would be zero if it were linear. Vectors of
unknowns hold every y and then every q.
"""

import numpy as np

from pymc_geodesic.jit import Record, Vector, compiled
from pymc_geodesic.jit.loops import expm1
from pymc_geodesic.metrics.barrier import Metric
from pymc_geodesic.metrics.nonlinear import (
    NonlinearConstraints,
    add_scalar_rows,
    evaluate_scalar_slacks,
    multiply_jacobian,
)

MAX_UPDATE = 2.0
"""The maximum change in y per iteration, beyond which the linearisation is unreliable."""


class NonlinearWorkspace(Record):
    """Vectors with one element for each scalar constraint."""

    applied_remainder: Vector
    remainder_change: Vector
    trial_slack: Vector
    linear_growth: Vector
    """It has an element for each row of Ĵ."""

    @classmethod
    def build(cls, nonlinear: NonlinearConstraints) -> NonlinearWorkspace:
        names = ("applied_remainder", "remainder_change", "trial_slack")
        vectors = {name: np.zeros(nonlinear.scalar_count) for name in names}
        return cls(linear_growth=np.zeros(len(nonlinear.row_owners)), **vectors)


@compiled
def add_nonlinear_forces(
    workspace: NonlinearWorkspace, metric: Metric, unknowns: Vector, force: Vector
) -> None:
    """Add to ``force`` the change in ``Ĵᵀ (exp(y) - 1 - y - q)`` since the previous call."""
    applied, change = workspace.applied_remainder, workspace.remainder_change
    count = len(applied)
    for j in range(count):
        remainder = expm1(unknowns[j]) - unknowns[j] - unknowns[count + j]
        change[j], applied[j] = remainder - applied[j], remainder
    add_scalar_rows(metric.nonlinear, change, force)


@compiled
def find_nonlinear_update(
    workspace: NonlinearWorkspace,
    metric: Metric,
    end_position: Vector,
    displacement: Vector,
    unknowns: Vector,
    update: Vector,
    update_change: Vector,
    tolerance: float,
) -> bool:
    """Write each constraint's Newton step, with the others held fixed, to ``update``.

    Write its difference from the previous step to ``update_change``. Return whether every residual
    is within ``tolerance``.
    """
    nonlinear, linear_growth = metric.nonlinear, workspace.linear_growth
    count = nonlinear.scalar_count
    evaluate_scalar_slacks(nonlinear, end_position, workspace.trial_slack)
    multiply_jacobian(nonlinear, displacement, linear_growth)
    converged_count = 0
    for j in range(count):
        growth, error = expm1(unknowns[j]), unknowns[count + j]
        complement = 1 - nonlinear.leverage[j]
        residual = linear_growth[j] + error - growth
        error_update = workspace.trial_slack[j] / nonlinear.slack[j] - 1 - linear_growth[j] - error
        converged_count += abs(residual) + abs(error_update) < tolerance * (1 + growth)
        y_update = (residual + complement * error_update) / (1 + complement * growth)
        for index, value in (
            (j, min(max(y_update, -MAX_UPDATE), MAX_UPDATE)),
            (count + j, error_update),
        ):
            update_change[index], update[index] = value - update[index], value
    return converged_count == count
