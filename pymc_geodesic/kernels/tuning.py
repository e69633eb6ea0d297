"""The parameters of the geodesic kernel, and the random choice of each trajectory from them."""

import math

from pymc_geodesic.jit import ValueRecord, Vector, compiled, inlined

AUXILIARY_VARIATE_COUNT = 3
"""A transition's normals begin with those for its length, its step size and its Metropolis test."""
_CHECKED_FRACTION = 0.05
"""The fraction of a billiard's transitions whose equality residual is checked. A check can cost as
much as a trajectory, and the residual takes thousands of trajectories to matter."""


class Tuning(ValueRecord):
    """These are constant once warm-up has ended."""

    step_size: float
    step_jitter: float
    """Each trajectory's step differs from `step_size` by up to this fraction."""
    length: float
    length_jitter: float
    length_factor: float
    """The fraction of `length` to integrate. It is below 1 if the density is often not finite."""
    fixed_step_count: int
    """If it is not zero, the number of integration steps in every trajectory."""
    max_step_count: int
    transitions_per_draw: int
    retry_threshold: float
    """The energy error above which a trajectory is retried. It is infinite to disable retries."""
    energy_origin: float
    """Subtracted from the reported energy, so that chains with different bases are comparable."""


@compiled
def choose_trajectory(tuning: Tuning, normals: Vector) -> tuple[float, int, float]:
    """Return the step size, the step count, and the uniform variate for the Metropolis test.

    None of them depends on the position, which keeps the transition exact.
    """
    step = tuning.step_size * compute_jitter(tuning.step_jitter, normals[1])
    uniform = convert_to_uniform(normals[2])
    if tuning.fixed_step_count:
        return step * tuning.length_factor, tuning.fixed_step_count, uniform
    jitter = compute_jitter(tuning.length_jitter, normals[0])
    duration = tuning.length * tuning.length_factor * jitter
    step_count = int(min(max(duration / step + 0.5, 1), tuning.max_step_count))
    return min(step, duration) if tuning.length_factor < 1 else step, step_count, uniform


@inlined
def is_residual_check_due(normals: Vector) -> bool:
    return convert_to_uniform(normals[2]) < _CHECKED_FRACTION


@compiled
def compute_jitter(fraction: float, normal: float) -> float:
    """Map a standard normal to a factor that is uniform within ``fraction`` of 1."""
    return 1 - fraction + 2 * fraction * convert_to_uniform(normal)


@compiled
def convert_to_uniform(normal: float) -> float:
    return math.erfc(-normal / math.sqrt(2)) / 2
