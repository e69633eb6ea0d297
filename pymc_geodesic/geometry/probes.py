"""Probe the density for its curvature, a linear gradient, a singular bound or a heavy tail."""

import numpy as np

from pymc_geodesic.common.arrays import Floats, Ints
from pymc_geodesic.geometry.hamiltonian import Hamiltonian, Point, update_density
from pymc_geodesic.geometry.manifold import Manifold
from pymc_geodesic.geometry.target import evaluate_target
from pymc_geodesic.jit import Matrix, Vector, compiled
from pymc_geodesic.jit.blas import dot
from pymc_geodesic.jit.loops import clear
from pymc_geodesic.metrics.barrier import (
    compute_relative_slack_change,
    count_momentum_variates,
    draw_momentum,
    solve_metric,
)
from pymc_geodesic.metrics.coordinates import BarrierCoordinates

_FAR_FRACTION, _NEAR_FRACTION = 1e-4, 1e-7
"""Of a slack. Between them a power's slope grows a thousandfold, and a smooth density's hardly."""
_MIN_GROWTH, _MIN_POWER = 10.0, 1e-3
_LINEARITY_TOLERANCE = 1e-7
_PROBE_FRACTION = 1e-3
"""A probe's length in the metric, at which the gradient is linear and far above round-off."""
_TAIL_DISTANCE, _MAX_TAIL_POWER = 1e12, 6.0
"""A tail is heavy if the density at this multiple of a coordinate's scale has decayed by less than
this power of it. Student's t with 3 degrees of freedom has the power 4."""


def probe_density(
    manifold: Manifold, origins: Floats, count: int, rng: np.random.Generator
) -> tuple[Floats, Floats]:
    """Return ``count`` random moves of unit scale in the metric, and the gradient's changes.

    The moves are divided among ``origins``. Each change is extrapolated from a far shorter move.
    """
    normals = rng.standard_normal((count, count_momentum_variates(manifold.metric)))
    moves, changes = np.zeros((2, count, manifold.space.size))
    for position, rows in zip(origins, np.array_split(range(count), len(origins)), strict=True):
        origin, probe = Point.from_position(position), Point.from_position(position)
        span = slice(rows[0], rows[-1] + 1)
        _run_probes(manifold.hamiltonian, origin, probe, normals[span], moves[span], changes[span])
    return moves, changes


def has_linear_gradient(manifold: Manifold) -> bool:
    """Test that on the segment from the position to the centre, along which everything varies."""
    start, end = manifold.position, manifold.space.centre
    gradients = np.zeros((3, len(start)))
    for point, gradient in zip([start, (start + end) / 2, end], gradients, strict=True):
        if evaluate_target(manifold.target, point, gradient) == -np.inf:
            return False
    tolerance = _LINEARITY_TOLERANCE * np.abs(gradients).sum(axis=0)
    return bool(np.all((start != end) & (np.abs(np.diff(gradients, 2, axis=0)) <= tolerance)))


def has_singular_bound(manifold: Manifold) -> bool:
    """Return whether the density is zero or infinite at a bound, as a power of its slack is.

    It is probed where the shortest line towards each bound leaves the set.
    """
    if has_linear_gradient(manifold):
        return False
    probe, changes = Point.from_position(manifold.position), np.zeros(len(manifold.metric.weights))
    force, ray = np.zeros((2, manifold.space.size))
    return _probe_bounds(manifold.hamiltonian, manifold.position, probe, force, ray, changes)


def has_heavy_tail(manifold: Manifold) -> bool:
    """Return whether the density decays as a low power of a slack that one variable increases.

    A constant metric then mixes slowly in that tail, whereas the barrier's steps grow with it.
    """
    if has_linear_gradient(manifold):
        return False
    space, gradient = manifold.space, np.empty(manifold.space.size)
    one_sided = np.arange(space.boxed_count, space.bounded_count)
    uncoupled = np.setdiff1d(one_sided, space.E.indices)
    rays = [*((index, index, 1.0) for index in uncoupled), *zip(*find_row_rays(space), strict=True)]
    min_log_density = manifold.point.log_density - _MAX_TAIL_POWER * np.log(_TAIL_DISTANCE)
    for bound, coordinate, rate in rays:
        position = manifold.position.copy()
        distance = _TAIL_DISTANCE * max(position[bound] - space.lower[bound], space.scale[bound])
        position[[bound, coordinate]] += distance, rate * distance
        if evaluate_target(manifold.target, position, gradient) > min_log_density:
            return True
    return False


def find_row_rays(space: BarrierCoordinates) -> tuple[Ints, Ints, Floats]:
    """Find the rows whose slack exactly one variable can increase alone, and without limit.

    An example is the last row of an ordering. Returns the coordinates of those rows and of their
    variables, and each variable's change for a unit of slack.
    """
    E = space.E.tocsc()
    variables = np.flatnonzero((np.diff(E.indptr) == 1) & ~space.is_row)
    entries = E.indptr[variables]
    rows = space.activity_index[E.indices[entries]]
    is_ray = (rows >= space.boxed_count) & (variables >= space.boxed_count)
    rows, variables, entries = rows[is_ray], variables[is_ray], entries[is_ray]
    rates = -E.data[E.indptr[rows]] / E.data[entries]
    is_ray = (rates > 0) | (variables >= space.bounded_count)
    is_ray &= np.bincount(rows, is_ray)[rows] == 1
    return rows[is_ray], variables[is_ray], rates[is_ray]


@compiled
def _run_probes(
    hamiltonian: Hamiltonian,
    origin: Point,
    probe: Point,
    normals: Matrix,
    moves: Matrix,
    changes: Matrix,
) -> None:
    metric, position = hamiltonian.metric, origin.position
    lower, upper, is_defined = metric.lower, metric.upper, update_density(hamiltonian, origin)
    for row in range(len(normals)):
        move, change, fraction = moves[row], changes[row], _PROBE_FRACTION
        draw_momentum(metric, normals[row], change)
        solve_metric(metric, change, move)
        # A metric without a barrier does not keep a move inside.
        for i in range(len(lower)):
            slack = min(
                position[i] - lower[i], upper[i] - position[i] if i < len(upper) else np.inf
            )
            fraction = min(fraction, slack / (2 * abs(move[i])))
        for i in range(len(move)):
            probe.position[i] = position[i] + fraction * move[i]
        if is_defined and update_density(hamiltonian, probe):
            for i in range(len(move)):
                change[i] = (probe.gradient[i] - origin.gradient[i]) / fraction
        else:
            clear(move)
            clear(change)


@compiled
def _probe_bounds(
    hamiltonian: Hamiltonian,
    position: Vector,
    probe: Point,
    force: Vector,
    ray: Vector,
    slack_changes: Vector,
) -> bool:
    metric, bounded_count = hamiltonian.metric, len(hamiltonian.metric.lower)
    for bound in range(len(slack_changes)):
        force[bound % bounded_count] = -1.0 if bound < bounded_count else 1.0
        solve_metric(metric, force, ray)
        force[bound % bounded_count] = 0.0
        compute_relative_slack_change(metric, ray, slack_changes)
        max_decrease = 0.0
        for change in slack_changes:
            max_decrease = max(max_decrease, -change)
        if not max_decrease > 0:
            continue
        for i in range(len(ray)):
            ray[i] /= max_decrease
        slope = _compute_slope(hamiltonian, position, ray, _NEAR_FRACTION, probe)
        if slope * _NEAR_FRACTION > _MIN_POWER and not (
            slope < _MIN_GROWTH * _compute_slope(hamiltonian, position, ray, _FAR_FRACTION, probe)
        ):
            return True
    return False


@compiled
def _compute_slope(
    hamiltonian: Hamiltonian, position: Vector, ray: Vector, fraction: float, probe: Point
) -> float:
    """Return the log-density's absolute slope with this ``fraction`` of ``ray`` remaining."""
    for i in range(len(ray)):
        probe.position[i] = position[i] + (1 - fraction) * ray[i]
    return abs(dot(probe.gradient, ray)) if update_density(hamiltonian, probe) else np.inf
