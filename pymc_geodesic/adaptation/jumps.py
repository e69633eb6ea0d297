"""Choose the jumps of a chain: across the gaps in its constraints, and between known components."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import sparse

from pymc_geodesic.adaptation.gaps import find_gap
from pymc_geodesic.common.arrays import Floats, Ints
from pymc_geodesic.geometry.manifold import Manifold
from pymc_geodesic.kernels.jumps import JumpTable
from pymc_geodesic.metrics.barrier import solve_metric
from pymc_geodesic.metrics.nonlinear import linearize_constraints

_GRID = np.append(0.0, np.geomspace(0.1, 1e6, 60))
"""Distances in the metric. Near an active constraint, even a small gap is wide in these units."""
_SAMPLED_ROWS = 8
"""The number of rows of a group that are searched without a gap before the rest are skipped."""
_BOTTLENECK = 1e-6
"""A slack that falls to this fraction of its value counts as a gap: no trajectory crosses it."""
_MAX_SLACK_RATIO = 1e100
"""Ratios of slacks are clipped to this magnitude, so that the root finders stay finite."""
_NEGLIGIBLE_LOG_RATIO = -30.0
"""No jump is proposed across a gap beyond which the log-density is this much lower, since a
known gap adds a relaxed trajectory to every transition."""
_STEP_MARGIN = 3.0
"""A uniform step reaches this far, in the metric, beyond the reflection of a typical point."""


class Nonconvexity(NamedTuple):
    """What may split a set into several components."""

    constraint_groups: list[Ints]
    """For each relation that is not proven convex, its rows among the nonlinear constraints."""
    variable_groups: list[Ints]
    """For each variable in a constraint that has no barrier, its indices in x."""
    component_pairs: tuple[tuple[Floats, Floats], ...] = ()
    """Typical values of x in two different components."""


class _Jump(NamedTuple):
    direction: sparse.csr_array
    normal: sparse.csr_array
    offset: float
    max_step: float
    log_ratio: float = 0.0
    """Roughly, of the density beyond its gap to that at the origin of the search."""
    row: int = -1
    """The nonlinear constraint whose gap it crosses, if any."""


def estimate_jumps(
    manifold: Manifold, nonconvexity: Nonconvexity, typical_x: Floats, rng: np.random.Generator
) -> JumpTable | None:
    """Search from ``typical_x``, or from the manifold's position if that point is not feasible."""
    position = manifold.position.copy()
    manifold.position[:] = manifold.space.to_position(typical_x)
    manifold.evaluate_or_restore(position)
    jumps = [
        jump
        for jump in _find_gap_jumps(manifold, nonconvexity, rng)
        if not -np.inf < jump.log_ratio < _NEGLIGIBLE_LOG_RATIO
    ]
    jumps += [_connect_points(manifold, *pair) for pair in nonconvexity.component_pairs]
    manifold.position[:] = position
    manifold.evaluate()
    jumps = [jump for jump in jumps if np.isfinite(jump.offset)]
    has_barriers = nonconvexity.constraint_groups and not manifold.has_inactive_constraints
    if not (jumps or has_barriers or manifold.has_conditions):
        return None
    empty = sparse.csr_array((0, manifold.space.size))
    return JumpTable(
        sparse.vstack([empty, *(jump.direction for jump in jumps)], format="csr"),
        sparse.vstack([empty, *(jump.normal for jump in jumps)], format="csr"),
        np.array([jump.offset for jump in jumps]),
        np.array([jump.max_step for jump in jumps]),
        np.concatenate([np.zeros(0, int), *nonconvexity.constraint_groups]),
        np.unique(np.array([jump.row for jump in jumps if jump.row >= 0], int)),
    )


def find_reflections(
    manifold: Manifold, nonconvexity: Nonconvexity, rng: np.random.Generator
) -> Iterator[Floats]:
    """Yield the reflection of the manifold's x about each gap, however low the density is there."""
    for jump in _find_gap_jumps(manifold, nonconvexity, rng):
        yield manifold.x + manifold.space.postsolve_map @ jump.direction.toarray()[0]


def evaluate_relative_slack(
    manifold: Manifold, rows: Ints, slacks: Floats, position: Floats
) -> float:
    """Return the min ratio of these rows' slacks to ``slacks``, negative at a bottleneck too."""
    with np.errstate(over="ignore"):
        ratio = np.min(
            manifold.constraints.evaluate_slacks(position)[rows] / slacks[rows],
            initial=_MAX_SLACK_RATIO,
        )
    return max(float(ratio), -_MAX_SLACK_RATIO) - _BOTTLENECK if ratio == ratio else -1.0


def _find_gap_jumps(
    manifold: Manifold, nonconvexity: Nonconvexity, rng: np.random.Generator
) -> Iterator[_Jump]:
    def test_density(position: Floats) -> float:
        return 1.0 if manifold.compute_log_density(position) > -np.inf else -1.0

    def cross_constraint(row: int) -> list[_Jump]:
        rows = np.array([row])
        slack = partial(evaluate_relative_slack, manifold, rows, slacks)
        jumps = _cross_gaps(manifold, jacobian[rows].toarray()[0], slack)
        return [jump._replace(row=row) for jump in jumps if not ends_in_overflow(jump, slack)]

    def ends_in_overflow(jump: _Jump, slack: Callable[[Floats], float]) -> bool:
        """Overflow can turn a slack into ``0 >= 0``, which is vacuous, as in a correlation."""
        reflection = manifold.position + jump.direction.toarray()[0]
        return jump.log_ratio == -np.inf and slack(reflection) >= _MAX_SLACK_RATIO

    def cross_condition(index: int) -> list[_Jump]:
        return _cross_gaps(
            manifold, manifold.space.postsolve_map[[index]].toarray()[0], test_density
        )

    yield from _search_groups(nonconvexity.variable_groups, cross_condition, rng)
    if nonconvexity.constraint_groups and linearize_constraints(
        manifold.constraints, manifold.position
    ):
        jacobian, slacks = (
            manifold.constraints.get_scaled_jacobian(),
            manifold.constraints.slack.copy(),
        )
        yield from _search_groups(nonconvexity.constraint_groups, cross_constraint, rng)


def _search_groups(
    groups: list[Ints], search_row: Callable[[int], list[_Jump]], rng: np.random.Generator
) -> Iterator[_Jump]:
    """The rows of a group have one form, so a few of them show whether it has gaps."""
    for group in groups:
        has_gaps = False
        for count, row in enumerate(rng.permutation(group)):
            if count == _SAMPLED_ROWS and not has_gaps:
                break
            yield from (jumps := search_row(row))
            has_gaps |= bool(jumps)


def _cross_gaps(
    manifold: Manifold, normal: Floats, slack: Callable[[Floats], float]
) -> list[_Jump]:
    """Reflect about the nearest gap on each side, along the slack's gradient in the metric."""
    solve_metric(manifold.metric, normal, direction := np.zeros(len(normal)))
    if not 0 < (squared_length := direction @ normal) < np.inf:
        return []
    unit = direction / np.sqrt(squared_length)
    return [jump for side in (-unit, unit) if (jump := _cross_gap(manifold, side, normal, slack))]


def _cross_gap(
    manifold: Manifold, unit: Floats, normal: Floats, slack: Callable[[Floats], float]
) -> _Jump | None:
    origin = manifold.position
    if (gap := find_gap(lambda distance: slack(origin + distance * unit), _GRID)) is None:
        return None
    start, end = gap
    nearer, reflection = (origin + (end + distance) * unit for distance in (start / 2, start))
    highest = max(manifold.compute_log_density(nearer), manifold.compute_log_density(reflection))
    jump = _reflect_between(origin, reflection, normal, _STEP_MARGIN / (start + end))
    return jump._replace(log_ratio=highest - manifold.point.log_density)


def _connect_points(manifold: Manifold, first: Floats, second: Floats) -> _Jump:
    space, parameters = manifold.space, manifold.plan.parameters
    start, end = (space.project(space.to_position(x), parameters.scale) for x in (first, second))
    # Orthogonality in the metric maps a component of the metric's shape onto one of that shape.
    move, factor = end - start, parameters.low_rank_factor
    normal = move / parameters.scale**2 + (factor @ move) @ factor
    with np.errstate(divide="ignore", invalid="ignore"):
        return _reflect_between(start, end, normal, float(_STEP_MARGIN / np.sqrt(normal @ move)))


def _reflect_between(start: Floats, end: Floats, normal: Floats, margin: float) -> _Jump:
    """Return the jump that exchanges two positions, with ``end - start`` as its direction."""
    normal = normal / (normal @ (end - start))
    direction = sparse.csr_array((end - start)[None])
    return _Jump(
        direction, sparse.csr_array(normal[None]), float(normal @ (start + end) / 2), 1 + margin
    )
