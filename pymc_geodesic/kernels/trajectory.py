"""The exact transition: draw a momentum, integrate, and accept or reject.

An integration step is half a kick, a geodesic and half a kick. It is reversible and preserves
volume, so Metropolis's test on the energy leaves the target invariant at any step size. A
trajectory of one step is Lee and Vempala's proposal.
"""

import numpy as np

from pymc_geodesic.geometry.hamiltonian import (
    Hamiltonian,
    Point,
    apply_kick,
    compute_energy,
    copy_point,
    update_density,
)
from pymc_geodesic.integrators.harmonic import (
    HarmonicFlow,
    apply_whitened_kick,
    begin_harmonic_flow,
    integrate_harmonic_flow,
)
from pymc_geodesic.integrators.lobatto import LobattoSolver, integrate_geodesic, set_initial_guess
from pymc_geodesic.jit import Record, Vector, compiled, inlined
from pymc_geodesic.jit.loops import copy
from pymc_geodesic.metrics.barrier import (
    compute_log_det,
    draw_momentum,
    factor_at_position,
    solve_metric,
    update_inverse_slacks,
)
from pymc_geodesic.metrics.nonlinear import is_strictly_feasible


class Trajectory(Record):
    """The state of one transition, and its diagnostics."""

    hamiltonian: Hamiltonian
    solver: LobattoSolver
    billiard: tuple[HarmonicFlow, ...]
    """Zero or one flow, which replaces `solver`."""
    point: Point
    """It moves along the trajectory. Between transitions it is the chain's state."""
    start: Point
    proposal: Point
    """The end point of a retry."""
    momentum: Vector
    is_whitened: bool
    """Whether `momentum` is in the coordinates of the billiard's root."""
    velocity: Vector
    workspace: Vector

    # These counts cover the whole transition, including a retry.
    step_count: int
    failed_step_count: int
    irreversible_step_count: int
    reflection_count: int

    # The remaining fields describe the latest trajectory.
    has_started: bool
    has_solver_failed: bool
    has_density_failed: bool
    violates_constraints: bool
    """Whether the end point violates an inactive constraint, or a step violates a condition."""
    start_energy: float
    energy: float
    """The energy at `point`, once the trajectory has ended."""
    energy_error: float
    acceptance: float


@inlined
def run_transition(
    trajectory: Trajectory, step: float, step_count: int, normals: Vector, uniform: float
) -> None:
    """Move ``trajectory.point``, with ``normals`` for the momentum and ``uniform`` for the test."""
    begin_transition(trajectory, step, normals)
    accept_or_reject(trajectory, integrate_trajectory(trajectory, step, step_count), uniform)


@compiled
def begin_transition(trajectory: Trajectory, step: float, normals: Vector) -> None:
    trajectory.step_count = trajectory.solver.iterations = trajectory.reflection_count = 0
    trajectory.failed_step_count = trajectory.irreversible_step_count = 0
    copy_point(trajectory.point, trajectory.start)
    refresh_momentum(trajectory, normals)
    begin_trajectory(trajectory, step)


@compiled
def begin_trajectory(trajectory: Trajectory, step: float) -> None:
    """Start a trajectory from the current point and momentum."""
    metric = trajectory.hamiltonian.metric
    trajectory.has_started = trajectory.violates_constraints = False
    trajectory.has_solver_failed = trajectory.has_density_failed = False
    trajectory.start_energy = _compute_energy(trajectory)
    if len(trajectory.billiard):
        begin_harmonic_flow(trajectory.billiard[0], metric, trajectory.point.position)
    else:
        set_initial_guess(trajectory.solver, metric, trajectory.velocity, step)


@compiled
def integrate_trajectory(trajectory: Trajectory, step: float, step_count: int) -> float:
    """Take ``step_count`` integration steps of size ``step``, and return the energy error."""
    for _ in range(step_count):
        if not take_step(trajectory, step):
            break
    return finish_trajectory(trajectory, step)


@inlined
def take_step(trajectory: Trajectory, step: float) -> bool:
    """Return whether the step succeeds. Its first half kick is merged with the previous one."""
    hamiltonian, point, momentum = trajectory.hamiltonian, trajectory.point, trajectory.momentum
    solver, metric = trajectory.solver, hamiltonian.metric
    _apply_kick(trajectory, step if trajectory.has_started else step / 2)
    trajectory.step_count, trajectory.has_started = trajectory.step_count + 1, True
    if len(trajectory.billiard):
        flow = trajectory.billiard[0]
        is_solved = integrate_harmonic_flow(flow, metric, point.position, momentum, step)
        trajectory.reflection_count += flow.reflection_count
    else:
        is_solved = integrate_geodesic(solver, metric, point.position, momentum, step)
    if not is_solved:
        trajectory.has_solver_failed = True
        trajectory.failed_step_count += not solver.is_irreversible
        trajectory.irreversible_step_count += solver.is_irreversible
    elif not update_density(hamiltonian, point):
        trajectory.has_density_failed = True
        trajectory.violates_constraints = hamiltonian.target.violates_conditions
    return not (trajectory.has_solver_failed or trajectory.has_density_failed)


@compiled
def finish_trajectory(trajectory: Trajectory, step: float) -> float:
    """Apply the last half kick and return the energy error, which is infinite after a failure."""
    if trajectory.has_solver_failed or trajectory.has_density_failed:
        return np.inf
    hamiltonian, point = trajectory.hamiltonian, trajectory.point
    is_feasible = is_strictly_feasible(hamiltonian.inactive_constraints, point.position)
    trajectory.violates_constraints = not is_feasible
    _apply_kick(trajectory, step / 2)
    if not hamiltonian.metric.is_constant:
        point.log_det = compute_log_det(hamiltonian.metric)
    trajectory.energy = _compute_energy(trajectory)
    return np.inf if np.isnan(trajectory.energy) else trajectory.energy - trajectory.start_energy


@inlined
def refresh_momentum(trajectory: Trajectory, normals: Vector) -> None:
    if trajectory.is_whitened:
        copy(normals, trajectory.momentum)
    else:
        draw_momentum(trajectory.hamiltonian.metric, normals, trajectory.momentum)


@inlined
def _apply_kick(trajectory: Trajectory, time: float) -> None:
    point, momentum = trajectory.point, trajectory.momentum
    if trajectory.is_whitened:
        apply_whitened_kick(trajectory.billiard[0], time, point.gradient, momentum)
    else:
        apply_kick(trajectory.hamiltonian, point, time, momentum)


@inlined
def _compute_energy(trajectory: Trajectory) -> float:
    """Return H. Unless the momentum is whitened, also write ``trajectory.velocity``."""
    momentum = velocity = trajectory.momentum
    if not trajectory.is_whitened:
        velocity = trajectory.velocity
        solve_metric(trajectory.hamiltonian.metric, momentum, velocity)
    return compute_energy(trajectory.point, momentum, velocity)


@inlined
def compute_density_ratio(trajectory: Trajectory, energy_error: float) -> float:
    return 0.0 if trajectory.violates_constraints else np.exp(-energy_error)


@compiled
def accept_or_reject(trajectory: Trajectory, energy_error: float, uniform: float) -> None:
    """Apply Metropolis's test, and restore the start if it rejects the end point."""
    trajectory.energy_error = energy_error
    trajectory.acceptance = min(compute_density_ratio(trajectory, energy_error), 1.0)
    if not uniform < trajectory.acceptance:
        trajectory.energy = trajectory.start_energy
        restore_point(trajectory, trajectory.start)


@inlined
def restore_point(trajectory: Trajectory, point: Point) -> None:
    copy_point(point, trajectory.point)
    metric = trajectory.hamiltonian.metric
    if metric.is_constant:
        update_inverse_slacks(metric, point.position)
    else:
        factor_at_position(metric, point.position)
