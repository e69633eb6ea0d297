"""Express the effect of nonlinear constraints as a gradient, from which M can be estimated.

The metric contains a nonlinear constraint's Jacobian but not its curvature. On average, a
constraint acts as a term ``λ c(x)`` of the log-density, where λ is its Lagrange multiplier. For a
linear constraint that term has no curvature, and a matrix's curvature is in its barrier.
"""

import numpy as np

from pymc_geodesic.common.arrays import Floats
from pymc_geodesic.metrics.nonlinear import (
    NonlinearConstraints,
    add_scalar_rows,
    linearize_constraints,
)


def compute_constraint_gradients(
    constraints: NonlinearConstraints, positions: Floats, slacks: Floats
) -> Floats:
    """Return ``Jᵀ λ`` at each row of `positions`, with λ estimated from their `slacks`.

    `constraints` is left linearised at the last position.
    """
    # λ is the density of the slack at zero. The estimate is exact for an exponential slack, and
    # tends to 0 for a distant constraint.
    mean_slack = slacks.mean(axis=0)
    multipliers = np.minimum(np.var(slacks / mean_slack, axis=0), 1) / mean_slack
    gradients = np.zeros_like(positions)
    for position, gradient in zip(positions, gradients, strict=True):
        linearize_constraints(constraints, position)
        add_scalar_rows(constraints, multipliers * constraints.slack, gradient)
    return gradients
