"""Limits that the analytic centre proves unreachable.

Let ``u`` hold each inequality's slack at a point, relative to its slack at the centre. Then ``u >=
0``, and ``u`` sums to the number of inequalities at every point, so it lies in a simplex. One
linear solve expresses a quantity as a weighted sum of ``u``, which the vertices of that simplex
then bound.
"""

from contextlib import suppress

import numpy as np

from pymc_geodesic.common.arrays import Bools, Floats, Ints
from pymc_geodesic.linalg import csr
from pymc_geodesic.linalg.saddle import SaddleSystem
from pymc_geodesic.presolve.centre import Centre
from pymc_geodesic.presolve.system import INWARD, System

_SAFETY_FACTOR = 1.1
"""A margin for the errors in the centre and in the solve."""
_MIN_DISTANCE_PER_LIMIT = 0.1
"""A limit is examined if its distance, in scales, exceeds this times the number of limits."""
_MAX_ELEMENTS = 4_000_000
"""Bounds the memory and time of the solve. The most distant limits come first."""


def find_unreachable_limits(system: System, centre: Centre, candidates: Bools) -> Bools:
    """Return a mask of the ``candidates`` that no point of the set attains."""
    has_limit = system.has_limit
    slack = np.where(
        has_limit, INWARD * (system.evaluate_quantities(centre.point) - system.limits), np.inf
    )
    scale = np.concatenate([centre.scale, csr.compute_row_norms(system.matrix, centre.scale)])
    distance = np.where(candidates, slack, 0.0).max(axis=0) / scale
    targets = (distance > max(3, _MIN_DISTANCE_PER_LIMIT * has_limit.sum())).nonzero()[0]
    targets = targets[(-distance[targets]).argsort()[: _MAX_ELEMENTS // has_limit.size]]
    is_unreachable = np.zeros_like(has_limit)
    if centre.is_bounded and len(targets):
        with np.errstate(all="ignore"), suppress(np.linalg.LinAlgError):
            is_unreachable[:, targets] = slack[:, targets] > _SAFETY_FACTOR * _bound_displacements(
                system, slack, scale, targets
            )
    return is_unreachable & candidates


def _bound_displacements(system: System, slack: Floats, scale: Floats, targets: Ints) -> Floats:
    """Return bounds on the decrease and the increase of each of ``targets`` from the centre."""
    n, is_range = system.n, ~system.is_fixed[system.n :]
    hessian_diagonal = (slack**-2).sum(axis=0)
    inverse_diagonal = np.where(is_range, 1 / hessian_diagonal[n:], 0.0)
    rhs = np.zeros((len(hessian_diagonal), len(targets)))
    rhs[targets, np.arange(len(targets))] = 1
    rhs[n:] *= inverse_diagonal[:, None]
    saddle = SaddleSystem(system.matrix, is_range, allow_full_pivoting=True)
    solution = saddle.solve(hessian_diagonal[:n], inverse_diagonal, scale[:n], rhs)
    solution[n:] = system.matrix @ solution[:n]

    sides, owner = system.has_limit.nonzero()
    weights = solution[owner] * (INWARD[sides, 0] / slack[sides, owner])[:, None]
    extremes = np.array([weights.min(axis=0), weights.max(axis=0)])
    return len(owner) * np.abs(extremes - weights.mean(axis=0))
