"""`BilliardKernel`: the geodesic walk on a uniform target, as the barrier's weights go to zero.

The metric is then constant, and a geodesic is a straight line that reflects at each constraint.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from pymc_geodesic.common.equality import ComparedByValue
from pymc_geodesic.geometry.equality_residual import (
    EqualityResidualCheck,
    exceeds_residual_tolerance,
)
from pymc_geodesic.geometry.hamiltonian import Hamiltonian, Point
from pymc_geodesic.geometry.manifold import Manifold, ManifoldState
from pymc_geodesic.integrators.reflective import (
    InverseMetric,
    ReflectionWorkspace,
    add_whitened_force,
    integrate_reflections,
)
from pymc_geodesic.jit import Matrix, Record, ValueRecord, Vector, compiled
from pymc_geodesic.jit.blas import dot, multiply
from pymc_geodesic.jit.loops import add_scaled, copy
from pymc_geodesic.kernels.output import (
    STATISTICS,
    Output,
    allocate_variates,
    count_transition,
    write_draw,
)
from pymc_geodesic.kernels.tuning import (
    AUXILIARY_VARIATE_COUNT,
    compute_jitter,
    is_residual_check_due,
)
from pymc_geodesic.metrics.barrier import (
    draw_momentum,
    solve_metric,
    solve_with_correction,
    update_inverse_slacks,
)

_DURATION_JITTER = 0.5


class BilliardTuning(ValueRecord):
    mean_duration: float
    """In standard deviations of the target."""
    max_segment_count: int
    transitions_per_draw: int


@dataclass(eq=False)
class BilliardState(ComparedByValue):
    manifold: ManifoldState
    tuning: BilliardTuning


class _Trajectory(Record):
    hamiltonian: Hamiltonian
    point: Point
    reflections: ReflectionWorkspace
    momentum: Vector
    """It is whitened if the inverse metric has a root."""
    velocity: Vector
    end: Vector
    segment_count: int
    has_failed: bool
    energy: float


class BilliardKernel:
    """A `Kernel` for a manifold with no density, whose plan gives the barrier no weight."""

    statistic_names = tuple(STATISTICS)
    """All of them, so that a trace of `Polytope.sample` has the same fields for either move."""

    def __init__(self, manifold: Manifold, tuning: BilliardTuning, inverse: InverseMetric) -> None:
        self.manifold, self.tuning = manifold, tuning
        self.state, size = BilliardState(manifold.state, tuning), manifold.space.size
        reflections = ReflectionWorkspace.build(manifold.space, inverse)
        self._trajectory = _Trajectory(
            hamiltonian=manifold.hamiltonian,
            point=manifold.point,
            reflections=reflections,
            momentum=np.zeros(inverse.root.shape[1] or size),
            velocity=np.zeros(size),
            end=np.zeros(size),
        )
        self._normals = allocate_variates(AUXILIARY_VARIATE_COUNT + len(self._trajectory.momentum))

    @property
    def transitions_per_draw(self) -> int:
        return self.tuning.transitions_per_draw

    def advance(self, max_count: int, rng: np.random.Generator, output: Output) -> int:
        normals, row = rng.standard_normal(out=self._normals[:max_count]), 0
        arguments = self._trajectory, self.tuning, self.manifold.residual_check, normals
        while (row := _run_transitions(*arguments, row, output)) < len(normals):
            self.manifold.project_onto_equalities()
            _record_transition(self._trajectory, self.tuning, output)
            row += 1
        return len(normals)

    def notify_external_update(self) -> None:
        pass

    def finish_adaptation(self) -> Self:
        return self

    def get_warm_start(self) -> None:
        return None


@compiled
def _run_transitions(
    trajectory: _Trajectory,
    tuning: BilliardTuning,
    residual_check: EqualityResidualCheck,
    normals: Matrix,
    first_row: int,
    output: Output,
) -> int:
    """Return the row count, or the first row whose end point must be projected."""
    for row in range(first_row, len(normals)):
        duration = tuning.mean_duration * compute_jitter(_DURATION_JITTER, normals[row, 1])
        momentum_normals = normals[row, AUXILIARY_VARIATE_COUNT:]
        _run_transition(trajectory, duration, tuning.max_segment_count, momentum_normals)
        is_checked = is_residual_check_due(normals[row])
        if is_checked and exceeds_residual_tolerance(residual_check, trajectory.point.position):
            return row
        _record_transition(trajectory, tuning, output)
    return len(normals)


@compiled
def _run_transition(
    trajectory: _Trajectory, duration: float, max_segment_count: int, normals: Vector
) -> None:
    """Reject only an end point that round-off puts outside, or too many reflections."""
    metric, position, end = trajectory.hamiltonian.metric, trajectory.point.position, trajectory.end
    reflections, velocity = trajectory.reflections, trajectory.velocity
    momentum, impulse, root = trajectory.momentum, reflections.impulse, reflections.root
    if len(root):
        copy(normals, momentum)
        multiply(root, momentum, velocity)
        trajectory.energy = dot(normals, normals) / 2
    else:
        draw_momentum(metric, normals, momentum)
        solve_metric(metric, momentum, velocity)
        trajectory.energy = dot(momentum, velocity) / 2
    copy(position, reflections.values)
    segment_count = integrate_reflections(
        reflections, metric, velocity, duration, max_segment_count
    )
    # One solve for the whole move keeps the round-off of the reflections out of the equalities.
    if len(root):
        for i in range(len(momentum)):
            momentum[i] *= duration
        add_whitened_force(1.0, impulse, root, momentum)
        multiply(root, momentum, end)
    else:
        add_scaled(duration, momentum, impulse)
        solve_with_correction(metric, position, impulse, end)
    add_scaled(1.0, position, end)
    is_accepted = segment_count <= max_segment_count and update_inverse_slacks(metric, end)
    trajectory.segment_count, trajectory.has_failed = segment_count, not is_accepted
    if is_accepted:
        copy(end, position)
    else:
        update_inverse_slacks(metric, position)


@compiled
def _record_transition(trajectory: _Trajectory, tuning: BilliardTuning, output: Output) -> None:
    row, is_complete = count_transition(output)
    statistics = output.statistics[row]
    statistics["acceptance_rate"] += (1.0 - trajectory.has_failed) / output.transitions_per_draw
    statistics["n_steps"] += trajectory.segment_count
    statistics["reflections"] += trajectory.segment_count - 1
    statistics["billiard"] = True
    statistics["failed_legs"] += trajectory.has_failed
    if is_complete:
        write_draw(output, row, trajectory.hamiltonian, trajectory.point, trajectory.end)
        statistics["energy"] = trajectory.energy
        statistics["step_size"] = tuning.mean_duration
