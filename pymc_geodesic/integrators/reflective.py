"""Integrate straight or harmonic motion that reflects at the bounds, under a constant metric.

The flow is exact and needs no factorization: a reflection adds a multiple of one column of the
inverse metric P to the velocity. For the frequency ω, a time t is measured as the *tangent time*
``u = (2 / ω) tan(ω t / 2)``, in which a collision is the root of a quadratic.
"""

from typing import Annotated, NamedTuple

import numpy as np
from scipy import linalg

from pymc_geodesic.common.arrays import Floats, Ints
from pymc_geodesic.common.memory import require_memory
from pymc_geodesic.jit import Indices, Matrix, Record, Vector, compiled, fused_multiply_add, inlined
from pymc_geodesic.jit.blas import multiply
from pymc_geodesic.jit.compiler import count_trailing_zeros
from pymc_geodesic.jit.loops import add_scaled, clear, copy
from pymc_geodesic.metrics.barrier import Metric, solve_metric
from pymc_geodesic.metrics.coordinates import BarrierCoordinates

_INDEX_MASK = 2**24 - 1
"""The low bits of a hitting time, which carry its coordinate's index through the minimization."""
_NO_COLLISION = 2**63 - 1
_HORIZON_RATIO, _MIN_HORIZON = 4.0, 1e-12
"""The horizon's ratio to the mean time between collisions, and an increment that lets a horizon of
zero grow."""
_HORIZON_MEMORY = 10
"""The number of collisions over which that mean is smoothed."""
_HORIZON_PADDING = 1.01
"""It keeps round-off from making a hitting time depend on the horizon."""
MAX_TABULATED_SIZE = 5500
"""The number of bounded coordinates whose table takes 240 MB."""
MAX_ROOT_DIM = 200
"""The dimension limit with more bounded coordinates, where each reflection reads the whole root."""


class InverseMetric(NamedTuple):
    """P in one of two forms, or in both. An absent form has no rows."""

    table: Floats
    """The first elements of the bounded coordinates' columns. Those come first in a position."""
    root: Floats
    """``P = root rootᵀ``, with a row for each coordinate."""
    tabulated: Ints
    """The column in each row of `table`. Column i belongs in row ``i % len(table)``, and one that
    is missing is solved for when it is needed."""


class ReflectionWorkspace(Record):
    lower: Vector
    upper: Vector
    """The bounds of `values`, which may be infinite."""
    boxed_count: int
    table: Matrix
    root: Matrix
    tabulated: Indices
    is_straight: bool
    stiffness: float
    """ω²."""

    values: Vector
    """The first coordinates during a trajectory, which include the bounded ones."""
    acceleration: Vector
    """That of `values`."""
    kick: Vector
    """What the reflections have added to the final momentum."""
    impulse: Vector
    """What they have added to the integral of the momentum over time."""
    inverse_column: Vector
    unit_force: Vector
    horizon: float
    """The tangent time within which harmonic motion searches first. It affects only the speed."""
    is_candidate: Annotated[np.ndarray, np.dtype(np.uint8)]
    candidate_words: Annotated[np.ndarray, np.dtype(np.int64)]
    """A view of `is_candidate`, for skipping eight coordinates at a time."""

    @classmethod
    def build(
        cls, space: BarrierCoordinates, inverse: InverseMetric, stiffness: float | None = None
    ) -> ReflectionWorkspace:
        """Motion is straight without ``stiffness``. With it and a root, `values` is complete."""
        is_complete = stiffness is not None and len(inverse.root) > 0
        value_count = space.size if is_complete else space.bounded_count
        vectors = "kick", "impulse", "inverse_column", "unit_force"
        padding = np.full(value_count - space.bounded_count, np.inf)
        words = np.zeros(-(-value_count // 8), np.int64)
        return cls(
            lower=np.append(space.lower, -padding),
            upper=np.append(space.padded_upper, padding),
            boxed_count=space.boxed_count,
            **inverse._asdict(),
            stiffness=stiffness or 0.0,
            values=np.zeros(value_count),
            acceleration=np.zeros(value_count),
            is_straight=stiffness is None,
            horizon=1.0,
            is_candidate=words.view(np.uint8),
            candidate_words=words,
            **{name: np.zeros(space.size) for name in vectors},
        )


def compute_max_segment_count(dim: int) -> int:
    """Return a limit that only a trajectory caught in a corner by round-off should reach."""
    return 1000 + 100 * dim


def fits_size_limits(space: BarrierCoordinates) -> bool:
    return space.bounded_count <= (_INDEX_MASK if space.dim <= MAX_ROOT_DIM else MAX_TABULATED_SIZE)


def invert_metric(space: BarrierCoordinates, metric: Metric) -> InverseMetric:
    """Return P as a complete table if that fits, and otherwise as a root."""
    if space.bounded_count > MAX_TABULATED_SIZE:
        return tabulate_root(compute_root(metric, space.dim), space.bounded_count)
    inverse = allocate_table(space.bounded_count)
    workspace = ReflectionWorkspace.build(space, inverse)
    for index in range(space.bounded_count):
        _tabulate_column(workspace, metric, index, index)
    return inverse._replace(tabulated=np.arange(space.bounded_count))


def allocate_table(bounded_count: int) -> InverseMetric:
    """Return a table that holds no column yet, and has as many rows as fit."""
    row_count = min(bounded_count, MAX_TABULATED_SIZE**2 // max(bounded_count, 1) + 1)
    table = np.zeros((row_count, bounded_count))
    return InverseMetric(table, np.zeros((0, 0)), np.full(row_count, bounded_count))


def tabulate_root(root: Floats, bounded_count: int, width: int | None = None) -> InverseMetric:
    """Return ``P = rootᵀ root``, with a table of ``width`` columns if that fits."""
    width = width or bounded_count
    row_count = bounded_count if bounded_count * width <= MAX_TABULATED_SIZE**2 else 0
    table = root[:, :row_count].T @ root[:, :width]
    return InverseMetric(table, np.ascontiguousarray(root.T), np.arange(row_count))


def compute_root(metric: Metric, dim: int) -> Floats:
    """Return ``dim`` feasible directions, one in each row, that are orthonormal in the metric."""
    diagonal = metric.hessian_diagonal
    require_memory(24.0 * dim * len(diagonal), "a billiard", 'Use move="geodesic".')
    # The solutions for any ``dim`` independent forces span the directions, and so determine P.
    forces = np.random.default_rng(0).standard_normal((dim, len(diagonal))) * np.sqrt(diagonal)
    directions = np.zeros_like(forces)
    for force, direction in zip(forces, directions, strict=True):
        solve_metric(metric, force, direction)
    lower_root = linalg.cholesky(directions @ forces.T, lower=True)
    return np.ascontiguousarray(linalg.solve_triangular(lower_root, directions, lower=True))


@compiled
def integrate_reflections(
    workspace: ReflectionWorkspace,
    metric: Metric,
    velocity: Vector,
    duration: float,
    max_segment_count: int,
) -> int:
    """Integrate for the tangent time ``duration`` from ``workspace.values``.

    Write ``workspace.kick`` and ``workspace.impulse``, and return the segment count. It is above
    ``max_segment_count`` if the trajectory was abandoned.
    """
    table, root, column = workspace.table, workspace.root, workspace.inverse_column
    stiffness, remaining = workspace.stiffness, duration
    time = multiplier = 0.0
    clear(workspace.kick)
    clear(workspace.impulse)
    for segment_count in range(1, max_segment_count + 1):
        if workspace.is_straight:
            index, time, speed = _advance_straight(workspace, velocity, time, multiplier, column)
        else:
            index, time, speed = _advance_harmonic(
                workspace, velocity, time, multiplier, column, remaining
            )
        if not time < remaining:
            if not workspace.is_straight:
                _, sine, versine = compute_rotation(stiffness, remaining)
                add_scaled(sine, velocity, workspace.values)
                add_scaled(versine, workspace.acceleration, workspace.values)
            return segment_count
        if len(table):
            row = index if index < len(table) else index % len(table)
            if workspace.tabulated[row] != index:
                _tabulate_column(workspace, metric, index, row)
            column = table[row]
        else:
            multiply(root, root[index], column)
        multiplier = -2 * speed / column[index]
        if stiffness:
            remaining = (remaining - time) / (1 + stiffness * remaining * time / 4)
            cosine, sine, _ = compute_rotation(stiffness, remaining)
        else:
            remaining -= time
            cosine, sine = 1.0, remaining
        workspace.kick[index] += cosine * multiplier
        workspace.impulse[index] += sine * multiplier
    return max_segment_count + 1


@compiled
def _tabulate_column(workspace: ReflectionWorkspace, metric: Metric, index: int, row: int) -> None:
    workspace.unit_force[index] = 1.0
    solve_metric(metric, workspace.unit_force, workspace.inverse_column)
    workspace.unit_force[index] = 0.0
    copy(workspace.inverse_column, workspace.table[row])
    workspace.tabulated[row] = index


@compiled
def compute_rotation(stiffness: float, time: float) -> tuple[float, float, float]:
    """Return ``cos ωt``, ``sin ωt / ω`` and ``(1 − cos ωt) / ω²`` for the tangent time ``time``."""
    sine = time / (1 + stiffness * time * time / 4)
    return 1 - stiffness * sine * time / 2, sine, sine * time / 2


@inlined
def _advance_straight(
    workspace: ReflectionWorkspace, velocity: Vector, time: float, multiplier: float, column: Vector
) -> tuple[int, float, float]:
    """Move by ``time``, and add ``multiplier * column`` to ``velocity``.

    Return the coordinate of the next collision, the time until it, and its speed then.
    """
    values, lower, upper = workspace.values, workspace.lower, workspace.upper
    earliest = _NO_COLLISION
    for i in range(len(values)):
        values[i] = value = fused_multiply_add(time, velocity[i], values[i])
        velocity[i] = speed = fused_multiply_add(multiplier, column[i], velocity[i])
        above, below = upper[i] - value, value - lower[i]
        hitting_time = max(above if speed > 0 else below, 0.0) / (abs(speed) + 1e-300)
        earliest = min(earliest, _pack_collision(hitting_time, i))
    index = earliest & _INDEX_MASK
    bound = upper[index] if velocity[index] > 0 else lower[index]
    return index, max((bound - values[index]) / velocity[index], 0.0), velocity[index]


@compiled
def _advance_harmonic(
    workspace: ReflectionWorkspace,
    velocity: Vector,
    time: float,
    multiplier: float,
    column: Vector,
    remaining: float,
) -> tuple[int, float, float]:
    """Do what `_advance_straight` does, under ``workspace.acceleration``.

    A hitting time needs a square root and a division, so it is computed only for the coordinates
    that may reach a bound within a horizon. Any time above ``remaining`` means no collision.
    """
    values, acceleration, stiffness = workspace.values, workspace.acceleration, workspace.stiffness
    lower, upper, is_candidate = workspace.lower, workspace.upper, workspace.is_candidate
    while True:
        horizon = min(workspace.horizon, remaining)
        cosine, sine, versine = compute_rotation(stiffness, time)
        padded_horizon = _HORIZON_PADDING * horizon
        for i in range(len(values)):
            move = fused_multiply_add(sine, velocity[i], versine * acceleration[i])
            speed = fused_multiply_add(cosine, velocity[i], sine * acceleration[i])
            values[i] = value = values[i] + move
            velocity[i] = speed = fused_multiply_add(multiplier, column[i], speed)
            acceleration[i] = force = fused_multiply_add(-stiffness, move, acceleration[i])
            deflection = padded_horizon * padded_horizon / 4 * force
            end = fused_multiply_add(padded_horizon, speed, value) + deflection
            radius = abs(deflection)
            is_candidate[i] = (end - radius < lower[i]) | (end + radius > upper[i])
        index, time = _find_earliest_candidate(workspace, velocity)
        if time < horizon or not horizon < remaining:
            break
        time = multiplier = 0.0
        workspace.horizon = 2 * horizon + _MIN_HORIZON
    if time < horizon:
        workspace.horizon += (_HORIZON_RATIO * time - workspace.horizon) / _HORIZON_MEMORY
    cosine, sine, _ = compute_rotation(stiffness, time)
    return index, time, cosine * velocity[index] + sine * acceleration[index]


@inlined
def _find_earliest_candidate(workspace: ReflectionWorkspace, velocity: Vector) -> tuple[int, float]:
    values, acceleration, stiffness = workspace.values, workspace.acceleration, workspace.stiffness
    lower, upper, words = workspace.lower, workspace.upper, workspace.candidate_words
    index, earliest = 0, np.inf
    for word_index in range(len(words)):
        word = words[word_index]
        while word:
            i = 8 * word_index + (count_trailing_zeros(word) >> 3)
            word &= word - 1
            speed, force = velocity[i], acceleration[i]
            time = _find_hitting_time(values[i] - lower[i], speed, force, stiffness)
            if i < workspace.boxed_count:
                slack = upper[i] - values[i]
                time = min(time, _find_hitting_time(slack, -speed, -force, stiffness))
            if time < earliest:
                index, earliest = i, time
    return index, earliest


@compiled
def _find_hitting_time(slack: float, speed: float, acceleration: float, stiffness: float) -> float:
    """Return the first positive root u of ``slack + speed u + curvature u² / 2``, or infinity."""
    slack = max(slack, 0.0)
    curvature = fused_multiply_add(stiffness / 2, slack, acceleration)
    discriminant = fused_multiply_add(speed, speed, -2 * curvature * slack)
    # This form of the quadratic formula has no cancellation.
    total = abs(speed) + np.sqrt(abs(discriminant))
    time = (2 * slack if speed < 0 else total) / (total if speed < 0 else -curvature)
    return time if (discriminant >= 0) & ((speed < 0) | (curvature < 0)) else np.inf


@compiled
def _pack_collision(time: float, index: int) -> int:
    """Positive floats are ordered as their bits are, and a minimum of integers vectorizes."""
    return int(np.float64(abs(time)).view(np.int64)) & ~_INDEX_MASK | index


@compiled
def add_whitened_force(scale: float, force: Vector, root: Matrix, out: Vector) -> None:
    """``out += scale * force @ root``, reading only the rows where ``force`` is not zero."""
    for row in range(len(force)):
        if force[row]:
            add_scaled(scale * force[row], root[row], out)
