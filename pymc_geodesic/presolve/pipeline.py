"""The stages of presolve, in order."""

import numpy as np
from scipy.sparse import csr_array

from pymc_geodesic.common.errors import InfeasibleError
from pymc_geodesic.linalg import csr
from pymc_geodesic.presolve.centre import Centre, find_centre
from pymc_geodesic.presolve.certificates import fix_implicit_equalities
from pymc_geodesic.presolve.conflict import describe_conflict
from pymc_geodesic.presolve.constraints import Constraints
from pymc_geodesic.presolve.equalities import drop_nearly_dependent_equalities, resolve_equalities
from pymc_geodesic.presolve.reduced import Reduced
from pymc_geodesic.presolve.redundancy import find_implied_limits
from pymc_geodesic.presolve.simplify import simplify_system
from pymc_geodesic.presolve.substitution import remove_free_variables
from pymc_geodesic.presolve.system import INWARD, System
from pymc_geodesic.presolve.thinness import build_thinness_error, require_resolvable
from pymc_geodesic.presolve.unreachable import find_unreachable_limits

_MAX_REDUNDANCY_ROUNDS = 4
_MIN_UNREACHABLE_FRACTION = 0.05
"""Another round runs if this fraction of the limits was unreachable, as more may now be so."""


def presolve(constraints: Constraints, *, substitute: bool = True) -> Reduced:
    """Rewrite the constraints as a small system with a strict interior.

    Parameters
    ----------
    constraints
        The linear constraints. Any caps are ignored.
    substitute
        Whether to make the system as small as possible. Without it, a variable is replaced only by
        a constant or by a multiple of another, and keeps each bound that the set attains.

    Raises
    ------
    InfeasibleError
        If the set is empty. The message names constraints that conflict.
    FloatingPointError
        If the set is too thin, in some oblique direction, for double precision.
    """
    system, remainders = System.from_constraints(constraints), None
    try:
        if (INWARD * system.limits == np.inf).any():
            raise InfeasibleError
        if constraints.rank_tolerance and len(system.equalities) > 1:
            remainders = drop_nearly_dependent_equalities(system, constraints.rank_tolerance)
        centre = _find_relative_interior(system, substitute)
    except InfeasibleError:
        raise InfeasibleError(describe_conflict(constraints)) from None
    require_resolvable(constraints, system, centre)
    return _build_reduced(system, _remove_redundancy(system, centre, substitute), remainders)


def _find_relative_interior(system: System, substitute: bool) -> Centre:
    """Convert implicit equalities to explicit ones until the set has a centre, and return it."""
    is_exhaustive = False
    while True:
        simplify_system(system, substitute=substitute)
        if resolve_equalities(system):
            continue
        if centre := find_centre(system, is_exhaustive=is_exhaustive):
            return centre
        if not fix_implicit_equalities(system) and is_exhaustive:
            break
        is_exhaustive = True
    raise build_thinness_error(
        "Found neither a point strictly inside the constraints nor proof that there is none"
    )


def _remove_redundancy(system: System, centre: Centre, substitute: bool) -> Centre:
    """Drop redundant limits and the variables that become free, and return the new centre."""
    for _ in range(_MAX_REDUNDANCY_ROUNDS):
        if not system.m:
            break
        kept, limit_count = system.kept, system.has_limit.sum()
        point, scale = np.zeros((2, len(system.offset)))
        point[kept], scale[kept] = centre.point, centre.scale
        implied = find_implied_limits(system, keep_attained_bounds=not substitute)
        unreachable = find_unreachable_limits(system, centre, system.has_limit & ~implied)
        system.drop_limits(implied | unreachable)
        while substitute and remove_free_variables(system, (np.abs(point) + scale)[system.kept]):
            simplify_system(system, substitute=True)
            system.drop_limits(find_implied_limits(system, keep_attained_bounds=False))
        if system.has_limit.sum() == limit_count and system.n == len(kept):
            break
        simplify_system(system, substitute=substitute)
        start = Centre(point[system.kept], scale[system.kept], centre.is_bounded)
        if not (new_centre := find_centre(system, is_exhaustive=True, start=start)):
            return start
        centre = new_centre
        if unreachable.sum() < _MIN_UNREACHABLE_FRACTION * limit_count:
            break
    return centre


def _build_reduced(system: System, centre: Centre, remainders: csr_array | None) -> Reduced:
    n, equalities = system.n, system.equalities
    ranges = (~system.is_fixed[n:]).nonzero()[0]
    lower, upper = system.limits
    return Reduced(
        offset=system.offset,
        postsolve_map=system.postsolve_map,
        restriction=csr.build_selection_matrix(system.kept, len(system.offset)),
        E=system.matrix[equalities],
        f=lower[n + equalities],
        lower=lower[:n].copy(),
        upper=upper[:n].copy(),
        A=system.matrix[ranges],
        row_lower=lower[n + ranges],
        row_upper=upper[n + ranges],
        centre=centre.point,
        scale=centre.scale,
        known_bounded=centre.is_bounded,
        remainders=remainders,
    )
