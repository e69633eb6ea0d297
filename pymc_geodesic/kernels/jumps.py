"""Metropolis jumps between the connected components of a set, which no trajectory can leave.

A jump moves along a fixed direction. It either reflects the position in a fixed hyperplane or takes
a uniform step. Both proposals are symmetric and preserve volume, so the ratio of the densities at
the two ends is an exact test, whatever lies between them.

A relaxed trajectory ignores some constraints, and is rejected if its end point violates one. Unlike
a straight jump, it bends around all the other constraints.
"""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from pymc_geodesic.common.arrays import Floats, Ints
from pymc_geodesic.geometry.hamiltonian import Point, copy_point
from pymc_geodesic.geometry.manifold import Manifold
from pymc_geodesic.geometry.target import Target, evaluate_target, meets_conditions
from pymc_geodesic.jit import Matrix, Record, Vector, compiled
from pymc_geodesic.jit.loops import SparseRows, copy, multiply_row_with_magnitude
from pymc_geodesic.kernels.output import Output
from pymc_geodesic.kernels.trajectory import Trajectory, restore_point, run_transition
from pymc_geodesic.kernels.tuning import (
    AUXILIARY_VARIATE_COUNT,
    Tuning,
    choose_trajectory,
    compute_jitter,
    convert_to_uniform,
)
from pymc_geodesic.metrics.barrier import count_momentum_variates
from pymc_geodesic.metrics.nonlinear import NonlinearConstraints, evaluate_nonlinear_slacks
from pymc_geodesic.metrics.postsolve import postsolve_position

_ATTEMPTS_PER_JUMP, _MAX_ATTEMPTS = 2, 128
"""In one sweep. The maximum costs about as much as a trajectory among nonlinear constraints."""
_SPECULATIVE_FRACTION = 0.05
"""The fraction of transitions that get a relaxed trajectory where no second component is known."""
_ALL_ROWS_FRACTION, _GAPPED_ROW_FRACTION = 0.2, 0.6
"""Fractions of the relaxed trajectories. The rest ignore any one row. An end point rarely meets
many rows at once, but some components can be reached in no other way."""
_MAX_SWEEPS_PER_DRAW = 3
"""A draw with more transitions has sweeps only before some of them."""
_MIN_RELAXED_LENGTH, _LENGTH_TAIL_INDEX = 1.2, 1.75
"""The length of a trajectory that ignores the conditions has a Pareto distribution, since the
metric may fit only one narrow component."""


class JumpTable(NamedTuple):
    """One row for each jump, whose hyperplane is ``normal @ position = offset``."""

    directions: csr_array
    normals: csr_array
    """Scaled so that ``normal @ direction`` is 1, which makes the reflection an involution."""
    offsets: Floats
    max_steps: Floats
    """The largest multiple of the direction that a uniform step takes."""
    nonconvex_rows: Ints
    gapped_rows: Ints
    """The nonlinear constraints that are not proven convex, and those in which a gap was found."""

    def choose_relaxed_rows(self, rng: np.random.Generator) -> Ints:
        """Return the constraints that a relaxed trajectory ignores, or none if it is skipped."""
        rows = self.nonconvex_rows
        if not (len(self.offsets) or rng.random() < _SPECULATIVE_FRACTION) or not len(rows):
            return rows[:0]
        choice = rng.random()
        if choice < _ALL_ROWS_FRACTION:
            return rows
        if choice < _ALL_ROWS_FRACTION + _GAPPED_ROW_FRACTION and len(self.gapped_rows):
            rows = self.gapped_rows
        return rows[rng.integers(len(rows), size=1)]


class _Workspace(Record):
    directions: SparseRows
    normals: SparseRows
    offsets: Vector
    max_steps: Vector
    lower: Vector
    upper: Vector
    constraints: NonlinearConstraints
    target: Target
    proposal: Point
    slacks: Vector


class JumpSampler:
    """Attempts the jumps of ``table`` from the position of ``manifold``."""

    def __init__(self, manifold: Manifold, table: JumpTable) -> None:
        self._manifold, self.table = manifold, table
        self._has_conditions = manifold.has_conditions
        self._workspace = _Workspace(
            directions=SparseRows.from_csr(table.directions),
            normals=SparseRows.from_csr(table.normals),
            offsets=table.offsets,
            max_steps=table.max_steps,
            lower=manifold.space.lower,
            upper=manifold.space.upper,
            constraints=manifold.constraints,
            target=manifold.target,
            proposal=Point.from_position(manifold.position),
            slacks=np.zeros(len(manifold.constraints.slack)),
        )

    def advance(
        self, trajectory: Trajectory, tuning: Tuning, rng: np.random.Generator, output: Output
    ) -> int:
        """Make the moves that are due, and return the number of transitions until the next ones."""
        count = tuning.transitions_per_draw
        index, period = output.transition_count % count, -(-count // _MAX_SWEEPS_PER_DRAW)
        if index % period == 0:
            self.run_sweeps(rng)
            step_count = self.run_relaxed_transitions(trajectory, tuning, rng)
            if step_count:
                draw_index = output.transition_count // output.transitions_per_draw
                output.statistics["n_steps"][draw_index] += step_count
        return min(period - index % period, count - index)

    def run_relaxed_transitions(
        self, trajectory: Trajectory, tuning: Tuning, rng: np.random.Generator
    ) -> int:
        """Relax some nonlinear constraints and then the conditions, and count the steps."""
        manifold, rows, total = self._manifold, self.table.choose_relaxed_rows(rng), 0
        if len(rows) and not manifold.has_inactive_constraints:
            origin, shifts = manifold.position.copy(), manifold.constraints.shift[rows]
            manifold.constraints.shift[rows] = np.inf
            if manifold.evaluate():
                normals = self._draw_normals(rng)
                step, step_count, uniform = choose_trajectory(tuning, normals)
                momentum_normals = normals[AUXILIARY_VARIATE_COUNT:]
                run_transition(trajectory, step, step_count, momentum_normals, uniform)
                total += trajectory.step_count
            manifold.constraints.shift[rows] = shifts
            manifold.evaluate_or_restore(origin)
        if self._has_conditions:
            total += _run_transition_without_conditions(trajectory, tuning, self._draw_normals(rng))
        return total

    def _draw_normals(self, rng: np.random.Generator) -> Floats:
        momentum_count = count_momentum_variates(self._manifold.metric)
        return rng.standard_normal(AUXILIARY_VARIATE_COUNT + momentum_count)

    def run_sweeps(
        self, rng: np.random.Generator, sweep_count: int = 1, *, is_greedy: bool = False
    ) -> None:
        """With ``is_greedy``, accept only the jumps that increase the density."""
        attempt_count = min(_ATTEMPTS_PER_JUMP * len(self.table.offsets), _MAX_ATTEMPTS)
        if attempt_count == 0:
            return
        manifold, uniforms = self._manifold, rng.random((sweep_count * attempt_count, 3))
        if is_greedy:
            uniforms[:, 2] = 1
        origin = manifold.position.copy()
        if _attempt_jumps(self._workspace, manifold.point, uniforms):
            manifold.evaluate_or_restore(origin)


@compiled
def _run_transition_without_conditions(
    trajectory: Trajectory, tuning: Tuning, normals: Vector
) -> int:
    """Make a transition that tests the conditions only at its end, and return its step count."""
    target, point = trajectory.hamiltonian.target, trajectory.point
    step = tuning.step_size * compute_jitter(tuning.step_jitter, normals[1])
    length = max(tuning.length * tuning.length_factor, _MIN_RELAXED_LENGTH)
    length *= convert_to_uniform(normals[0]) ** (-1 / _LENGTH_TAIL_INDEX)
    step_count = int(min(length / step + 1, tuning.max_step_count))
    target.ignores_conditions = True
    uniform = convert_to_uniform(normals[2])
    run_transition(trajectory, step, step_count, normals[AUXILIARY_VARIATE_COUNT:], uniform)
    target.ignores_conditions = False
    postsolve_position(target.postsolve_map, point.position, target.x)
    if uniform < trajectory.acceptance and not meets_conditions(target, target.x):
        restore_point(trajectory, trajectory.start)
    return trajectory.step_count


@compiled
def _attempt_jumps(workspace: _Workspace, point: Point, uniforms: Matrix) -> bool:
    """Attempt one jump for each row of ``uniforms``, and return whether ``point`` has moved.

    The three columns choose the jump, choose its step, and decide Metropolis's test.
    """
    proposal, directions, has_moved = workspace.proposal, workspace.directions, False
    for attempt in range(len(uniforms)):
        index, choice = int(uniforms[attempt, 0] * len(workspace.offsets)), uniforms[attempt, 1]
        step = workspace.max_steps[index] * (4 * choice - 3)
        if choice < 0.5:
            projection, _ = multiply_row_with_magnitude(
                workspace.normals, index, point.position, point.position
            )
            step = 2 * (workspace.offsets[index] - projection)
        copy(point.position, proposal.position)
        for nonzero in range(directions.starts[index], directions.starts[index + 1]):
            proposal.position[directions.columns[nonzero]] += step * directions.values[nonzero]
        if _is_feasible(workspace, proposal.position):
            proposal.log_density = evaluate_target(
                workspace.target, proposal.position, proposal.gradient
            )
            if uniforms[attempt, 2] < np.exp(proposal.log_density - point.log_density):
                copy_point(proposal, point)
                has_moved = True
    return has_moved


@compiled
def _is_feasible(workspace: _Workspace, position: Vector) -> bool:
    lower, upper, slacks, met_count = workspace.lower, workspace.upper, workspace.slacks, 0
    for i in range(len(lower)):
        met_count += position[i] > lower[i]
    for i in range(len(upper)):
        met_count += position[i] < upper[i]
    if met_count < len(lower) + len(upper):
        return False
    if len(slacks):
        evaluate_nonlinear_slacks(workspace.constraints, position, slacks)
    for i in range(len(slacks)):
        met_count += slacks[i] > 0
    return met_count == len(lower) + len(upper) + len(slacks)
