"""The draws and statistics that warm-up has collected since its last update."""

import numpy as np

from pymc_geodesic.common.arrays import Floats
from pymc_geodesic.geometry.hamiltonian import Point
from pymc_geodesic.jit import Matrix, ValueRecord, Vector, compiled
from pymc_geodesic.jit.loops import copy
from pymc_geodesic.metrics.barrier import Metric
from pymc_geodesic.metrics.coordinates import BarrierCoordinates

MAX_TABLE_SIZE = 5_000_000
"""The number of values in any one table of draws that warm-up keeps, which is 40 MB."""
_MIN_ROWS = 30
"""This many draws are kept however large the problem is."""
_EXTRA_ROWS = 300
"""At most this many draws are kept beyond two for each dimension, and this many trajectories."""
_CHECKPOINT_COUNT = 7
"""The points that are kept of a trajectory, with both ends. Their times grow quadratically, so that
they locate a length that is far shorter than the current one, as well as a similar one."""


class Window(ValueRecord):
    transitions: int
    step_count: int
    reflection_count: int
    violation_count: int
    """The trajectories whose end point violated an inactive constraint."""
    undefined_count: int
    """The trajectories that met a density that is not finite."""
    positions: Matrix
    """A ring buffer of the latest transitions, as are the next two."""
    gradients: Matrix
    nonlinear_slacks: Matrix
    leverage: Matrix
    """The sums over integration steps of each bound's leverage to the powers 2 and 3."""
    path_count: int
    """The accepted trajectories."""
    checkpoints: Matrix
    """A ring buffer of those, with the position and the nonlinear slacks of one point in a row."""
    checkpoint_times: Vector

    @classmethod
    def allocate(
        cls,
        space: BarrierCoordinates,
        transitions: int,
        *,
        has_density: bool,
        nonlinear_count: int = 0,
    ) -> Window:
        max_row_count = max(MAX_TABLE_SIZE // (space.size + nonlinear_count), _MIN_ROWS)
        row_count = min(transitions, max_row_count, _EXTRA_ROWS + 2 * space.dim)
        path_count = min(
            transitions + 1, max(max_row_count // _CHECKPOINT_COUNT, _MIN_ROWS), _EXTRA_ROWS
        )
        checkpoint_count = path_count * _CHECKPOINT_COUNT
        return cls(
            positions=np.zeros((row_count, space.size)),
            gradients=np.zeros((row_count if has_density else 0, space.size)),
            nonlinear_slacks=np.zeros((row_count, nonlinear_count)),
            leverage=np.zeros((2, len(space.bound_coordinates))),
            checkpoints=np.zeros((checkpoint_count, space.size + nonlinear_count)),
            checkpoint_times=np.zeros(checkpoint_count),
        )

    def get_paths(self) -> tuple[Floats, Floats]:
        """Return values shaped (trajectory, checkpoint, quantity), and the mean elapsed times.

        The times omit the first checkpoint, which is the start.
        """
        times = self.checkpoint_times.reshape(-1, _CHECKPOINT_COUNT)
        # The next slot may hold part of a rejected trajectory.
        slots = np.arange(max(self.path_count - len(times) + 1, 0), self.path_count) % len(times)
        paths = self.checkpoints.reshape(*times.shape, -1)[slots]
        return paths, times[slots, 1:].sum(axis=0) / max(len(slots), 1)


@compiled
def accumulate_step(window: Window, metric: Metric) -> None:
    leverage, squares, cubes = metric.leverage, window.leverage[0], window.leverage[1]
    window.step_count += 1
    for i in range(len(leverage)):
        squares[i] += leverage[i] ** 2
        cubes[i] += leverage[i] ** 3


@compiled
def record_checkpoints(
    window: Window, metric: Metric, point: Point, step: float, index: int, step_count: int
) -> None:
    """Store ``point`` in each checkpoint that falls on step ``index`` of ``step_count``."""
    first_row = window.path_count * _CHECKPOINT_COUNT % len(window.checkpoints)
    for checkpoint in range(_CHECKPOINT_COUNT):
        if np.ceil(step_count * (checkpoint / (_CHECKPOINT_COUNT - 1)) ** 2) == index:
            values = window.checkpoints[first_row + checkpoint]
            copy(point.position, values[: len(point.position)])
            copy(metric.nonlinear.slack, values[len(point.position) :])
            window.checkpoint_times[first_row + checkpoint] = index * step


@compiled
def accumulate_transition(window: Window, metric: Metric, point: Point) -> None:
    row = window.transitions % len(window.positions)
    copy(point.position, window.positions[row])
    copy(metric.nonlinear.slack, window.nonlinear_slacks[row])
    if len(window.gradients):
        copy(point.gradient, window.gradients[row])
    window.transitions += 1
