"""Linear programs that prove inequalities to be implicit equalities, or the set infeasible.

A Farkas *certificate* weights the inequalities (non-negatively) and the equalities so that their
normals cancel. The weighted sum of their slacks, its *gap*, is then the same at every point. A gap
of zero makes each of its inequalities an implicit equality, and a negative gap makes the set
infeasible. Gaps are checked in full precision, so that the solver's tolerances cannot remove a
dimension from a thin set.
"""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np
from scipy.sparse import csr_array, eye_array, hstack, vstack
from scipy.sparse.linalg import lsmr

from pymc_geodesic.common.arrays import Bools, Floats, Ints
from pymc_geodesic.common.errors import InfeasibleError
from pymc_geodesic.linalg import csr
from pymc_geodesic.linalg.highs import SolverError, solve_lp
from pymc_geodesic.linalg.roundoff import (
    CANCELLATION_TOLERANCE,
    FEASIBILITY_TOLERANCE,
    ZERO_TOLERANCE,
    snap_to_zero,
)
from pymc_geodesic.presolve.system import INWARD, System
from pymc_geodesic.presolve.units import compute_natural_units

_SCALES = 1e-4 ** np.arange(7)
"""The scales, in natural units, at which the neighbourhood of a point is examined in turn."""
_ACTIVE_DISTANCE = 1e-6
"""An inequality within this distance, at the current scale, may be active at the point."""
_MAX_SLACK = 1e9
_REFINEMENT_COUNT = 2
"""Each refinement gains four digits on the solver's weights, whose relative residual is 1e-9."""
_MAX_SMALL_BLOCK = 32
"""So few weights refine to full precision, so any residual shows that normals are not parallel."""


class Faces:
    """Each inequality and equality as ``normal @ u >= rhs`` (or ``==``), in natural units."""

    def __init__(self, system: System) -> None:
        n, units = system.n, compute_natural_units(system)
        is_present = system.has_limit
        is_present[0] |= system.is_fixed
        self.sides, self.owner = is_present.nonzero()
        self.is_equality = system.is_fixed[self.owner]
        factor = INWARD[self.sides, 0] / units[self.owner]
        rows = vstack([eye_array(n, format="csr"), system.matrix], format="csr")
        self.normals = csr.scale_matrix(rows[self.owner], factor, units[:n])
        self.rhs = factor * system.limits[is_present]
        self.magnitudes = np.abs(factor) * system.magnitudes[is_present]
        self.origin = system.project_origin() / units[:n]


def fix_implicit_equalities(system: System) -> bool:
    """Fix the inequalities that are active on the whole set, and return whether there were any."""
    faces = Faces(system)
    for slack, scale, conflict in _reduce_violation(faces):
        if conflict.any():
            raise InfeasibleError
        is_near = faces.is_equality | (slack <= _ACTIVE_DISTANCE * scale)
        is_active = is_near & (
            faces.is_equality | (slack <= 10 * ZERO_TOLERANCE * (faces.magnitudes + scale))
        )
        # The smaller candidate set comes first, because the round-off of a certificate with more
        # members can hide a small gap.
        for members in [is_near] if (is_active == is_near).all() else [is_active, is_near]:
            weights = _find_maximal_certificate(faces, members.nonzero()[0])
            is_member = (weights > 0.5) & ~faces.is_equality
            gap = _compute_relative_gaps(faces, weights, slack)
            is_implicit = is_member & (gap >= -FEASIBILITY_TOLERANCE) & (gap <= ZERO_TOLERANCE)
            if is_implicit.any():
                system.fix_at_limit(faces.sides[is_implicit], faces.owner[is_implicit])
                return True
        if not is_member.any():
            break
    return False


def find_conflict(system: System) -> tuple[Ints, Ints]:
    """Return the sides and the quantities of an irreducible infeasible subset of the limits."""
    faces = Faces(system)
    for slack, _, conflict in _reduce_violation(faces):
        if conflict.any():
            members = _find_irreducible_subset(faces, conflict.nonzero()[0], slack)
            return faces.sides[members], faces.owner[members]
    return faces.sides[:0], faces.owner[:0]


def _reduce_violation(faces: Faces) -> Iterator[tuple[Floats, float, Bools]]:
    """Yield the slacks, the scale and a mask of conflicting faces, at ever smaller violations."""
    point = faces.origin
    slack = faces.normals @ point - faces.rhs
    for scale in _SCALES:
        conflict = np.zeros(len(slack), dtype=bool)
        if _compute_max_violation(faces, slack) > 1e-3 * _ACTIVE_DISTANCE * scale:
            step, weights = _minimize_violation(faces, slack / scale)
            new_slack = faces.normals @ (point + scale * step) - faces.rhs
            # A step can violate an inequality that was omitted from the program.
            if _compute_max_violation(faces, new_slack) < len(slack) * _compute_max_violation(
                faces, slack
            ):
                point, slack = point + scale * step, new_slack
            conflict = _compute_relative_gaps(faces, weights, slack) < -FEASIBILITY_TOLERANCE
        yield slack, scale, conflict


def _compute_max_violation(faces: Faces, slack: Floats) -> float:
    return np.where(faces.is_equality, np.abs(slack), -slack).max(initial=0)


def _minimize_violation(faces: Faces, slack: Floats) -> tuple[Floats, Floats]:
    """Return the step that minimises the total violation, and its certificate of optimality."""
    n = faces.normals.shape[1]
    included = (faces.is_equality | (slack < _MAX_SLACK)).nonzero()[0]
    bounds, weights = (-1.0 * faces.is_equality[included], 1), np.zeros(len(slack))
    try:
        # The dual program has no row for a bound, and its multipliers are the step.
        solution = solve_lp(slack[included], faces.normals[included].T, bounds, (0, 0))
    except SolverError:
        return np.zeros(n), weights
    weights[included] = solution.point
    return -solution.row_duals, weights


def _find_maximal_certificate(faces: Faces, members: Ints) -> Floats:
    """Return a certificate on ``members`` with a weight of at least 1 on the most inequalities."""
    inequalities = members[~faces.is_equality[members]]
    weights = np.zeros(len(faces.owner))
    if not len(inequalities):
        return weights
    # An inequality's weight is a part of at most 1, which the cost rewards, plus any excess.
    columns = np.concatenate([inequalities, members])
    is_rewarded = np.arange(len(columns)) < len(inequalities)
    normals = faces.normals[columns].T
    cost = -is_rewarded.astype(float)
    # Huge weights can make the solver fail. A bound on them can only defer some inequalities to the
    # next round.
    for max_weight in (np.inf, 1e3):
        lower = np.where(faces.is_equality[columns], -max_weight, 0.0)
        with suppress(SolverError):
            solution = solve_lp(
                cost, normals, (lower, np.where(is_rewarded, 1.0, max_weight)), (0, 0)
            )
            return csr.sum_by_group(columns, solution.point, len(weights))
    return weights


def _compute_relative_gaps(faces: Faces, weights: Floats, slack: Floats) -> Floats:
    """Return each face's gap over its magnitude, within its independent block of the certificate.

    The result is NaN where ``weights`` are not a valid certificate.
    """
    n = faces.normals.shape[1]
    weights = snap_to_zero(
        weights, np.minimum(np.abs(weights).max(initial=0), 1e3), FEASIBILITY_TOLERANCE
    )
    members = weights.nonzero()[0]
    normals: csr_array = faces.normals[members]
    weights = weights[members]
    for _ in range(_REFINEMENT_COUNT):
        weights = _refine_weights(normals, weights)
    count, block = csr.label_blocks(normals)
    largest = csr.max_by_group(block[n:], np.abs(weights), count)
    tolerance = np.where(
        np.bincount(block[n:], minlength=count) <= _MAX_SMALL_BLOCK,
        2 * ZERO_TOLERANCE,
        CANCELLATION_TOLERANCE,
    )
    max_residual = tolerance[block[:n]] * (np.abs(weights) @ abs(normals) + largest[block[:n]])
    has_residual = np.abs(weights @ normals) > max_residual
    # Round-off in the slacks would dominate a gap whose right-hand sides are all small.
    direct = csr.sum_by_group(block[n:], -weights * faces.rhs[members], count)
    local = csr.sum_by_group(block[n:], weights * slack[members], count)
    gap = np.where(np.abs(direct) < np.abs(local), direct, local)
    magnitude = csr.sum_by_group(block[n:], np.abs(weights) * faces.magnitudes[members], count)
    relative = gap / np.maximum(magnitude, np.finfo(float).tiny)
    relative[block[:n][has_residual]] = np.nan
    has_wrong_sign = ~faces.is_equality[members] & (
        weights < -FEASIBILITY_TOLERANCE * largest[block[n:]]
    )
    relative[block[n:][has_wrong_sign]] = np.nan
    gaps = np.full(len(slack), np.nan)
    gaps[members] = relative[block[n:]]
    return gaps


def _refine_weights(normals: csr_array, weights: Floats) -> Floats:
    """Return nearby weights with which ``normals`` cancel more exactly."""
    residual = snap_to_zero(weights @ normals, np.abs(weights) @ abs(normals))
    if not residual.any():
        return weights
    size = np.abs(residual).max()
    return weights - size * lsmr(normals.T, residual / size, atol=1e-4, btol=1e-4, maxiter=500)[0]


def _find_irreducible_subset(faces: Faces, members: Ints, slack: Floats) -> Ints:
    """Return an irreducible infeasible subset of ``members``.

    It is the support of a vertex of the certificates with a gap of -1 (Gleeson and Ryan).
    """
    signed = np.concatenate([members, members[faces.is_equality[members]]])
    sign = np.where(np.arange(len(signed)) < len(members), 1.0, -1.0)
    gaps = csr_array(slack[signed, None] / np.abs(slack[signed]).max())
    equations = hstack([faces.normals[signed], gaps]).T * sign
    target = np.zeros(equations.shape[0])
    target[-1] = -1
    try:
        weights = solve_lp(np.ones(len(signed)), equations, (0, np.inf), (target, target)).point
    except SolverError:
        return members
    return np.unique(signed[weights > CANCELLATION_TOLERANCE * weights.max()])
