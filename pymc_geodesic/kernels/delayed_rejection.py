"""Delayed rejection: retry a trajectory that has a large energy error with a much smaller step.

Otherwise a chain would freeze wherever the adapted step is too large, as in the neck of a funnel.
The retry is exact if it is accepted only when the reverse move would also have needed one.
"""

from pymc_geodesic.geometry.hamiltonian import copy_point
from pymc_geodesic.jit import Vector, compiled, inlined
from pymc_geodesic.kernels.trajectory import (
    Trajectory,
    begin_trajectory,
    compute_density_ratio,
    integrate_trajectory,
    refresh_momentum,
    restore_point,
)
from pymc_geodesic.kernels.tuning import Tuning

_REFINEMENT = 4
"""A retry divides the step size and multiplies the step count by this. With a shorter length, a
chain would stay too long at the far end of a funnel."""


@inlined
def needs_retry(trajectory: Trajectory, tuning: Tuning, energy_error: float) -> bool:
    """Return False where the density is not finite, since no smaller step would avoid that."""
    return energy_error > tuning.retry_threshold and not trajectory.has_density_failed


@compiled
def retry_transition(
    trajectory: Trajectory,
    tuning: Tuning,
    step: float,
    step_count: int,
    normals: Vector,
    uniform: float,
) -> None:
    """Make the second proposal after `run_transition` with these arguments was rejected."""
    fine_step, momentum = step / _REFINEMENT, trajectory.momentum
    fine_step_count = min(_REFINEMENT * step_count, tuning.max_step_count)
    refresh_momentum(trajectory, normals)
    begin_trajectory(trajectory, fine_step)
    trajectory.energy_error = integrate_trajectory(trajectory, fine_step, fine_step_count)
    start_energy, end_energy = trajectory.start_energy, trajectory.energy
    has_density_failed = trajectory.has_density_failed
    # The first test has consumed the part of the uniform below its acceptance probability.
    remainder = uniform - trajectory.acceptance
    ratio = compute_density_ratio(trajectory, trajectory.energy_error)
    is_accepted = remainder < ratio
    if is_accepted:
        copy_point(trajectory.point, trajectory.proposal)
        for i in range(len(momentum)):
            momentum[i] = -momentum[i]
        begin_trajectory(trajectory, step)
        reverse_error = integrate_trajectory(trajectory, step, step_count)
        ratio *= 1 - compute_density_ratio(trajectory, reverse_error)
        is_accepted = needs_retry(trajectory, tuning, reverse_error) and remainder < ratio
    restore_point(trajectory, trajectory.proposal if is_accepted else trajectory.start)
    trajectory.energy = end_energy if is_accepted else start_energy
    trajectory.has_density_failed = has_density_failed
