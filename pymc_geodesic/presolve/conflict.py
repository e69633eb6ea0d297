"""The error message that names the conflicting constraints of an infeasible set."""

import numpy as np

from pymc_geodesic.presolve.certificates import find_conflict
from pymc_geodesic.presolve.constraints import Constraints
from pymc_geodesic.presolve.system import System

_MAX_LISTED = 12


def describe_conflict(constraints: Constraints) -> str:
    system = System.from_constraints(constraints)
    lower, upper = system.limits
    is_unsatisfiable = (lower == np.inf) | (upper == -np.inf)
    if is_unsatisfiable.any():
        first = int(is_unsatisfiable.argmax())
        limits = [(int(upper[first] == -np.inf), first)]
    elif (lower > upper).any():
        limits = [(side, int((lower > upper).argmax())) for side in (0, 1)]
    else:
        limits = list(zip(*find_conflict(system), strict=True))
        # In a long list, nonzero limits and inequalities are the most informative, so they go
        # first.
        limits.sort(
            key=lambda index: (system.limits[index] == 0, system.is_fixed[index[1]], index[1])
        )
    labels = [_format_limit(constraints, system, side, quantity) for side, quantity in limits]
    if not labels:
        return "No point meets all the constraints. The violation is little more than round-off."
    if len(labels) == 1:
        return f"No point meets the constraint {labels[0]}. Correct or remove it."
    listed = ", ".join(labels[:_MAX_LISTED])
    if len(labels) > _MAX_LISTED:
        listed += f" and {len(labels) - _MAX_LISTED} more"
    return f"No point meets all the constraints. These conflict: {listed}. Relax or remove one."


def _format_limit(constraints: Constraints, system: System, side: int, quantity: int) -> str:
    row = quantity - system.n
    if row >= len(constraints.b_ub):
        return constraints.eq_names[row - len(constraints.b_ub)]
    if row >= 0:
        return constraints.ub_names[row]
    limit = system.limits[side, quantity]
    relation = "==" if system.is_fixed[quantity] and np.isfinite(limit) else (">=", "<=")[side]
    return f"{constraints.names[quantity]} {relation} {limit:.15g}"
