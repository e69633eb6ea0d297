"""The warm-up transition, which collects statistics and adapts the step size. It is not exact.

A *transient* chain is still approaching the typical set, and gains more log-density in one
trajectory than a chain in equilibrium ever would. Such trajectories are treated separately.
"""

from pymc_geodesic.adaptation.nonsmooth import SmoothnessPolicy
from pymc_geodesic.adaptation.step_size import StepSizeAdapter, adapt_step_size
from pymc_geodesic.adaptation.window import (
    Window,
    accumulate_step,
    accumulate_transition,
    record_checkpoints,
)
from pymc_geodesic.integrators.lobatto import TOLERANCE
from pymc_geodesic.jit import Matrix, ValueRecord, Vector, compiled, inlined
from pymc_geodesic.kernels.delayed_rejection import needs_retry
from pymc_geodesic.kernels.geodesic import record_transition
from pymc_geodesic.kernels.output import Output
from pymc_geodesic.kernels.trajectory import (
    Trajectory,
    accept_or_reject,
    begin_transition,
    finish_trajectory,
    take_step,
)
from pymc_geodesic.kernels.tuning import AUXILIARY_VARIATE_COUNT, Tuning, choose_trajectory
from pymc_geodesic.metrics.barrier import compute_log_det

_WARM_UP_TOLERANCE = 3e-4
"""Warm-up draws are discarded, so their steps need only be accurate enough for estimation."""
_MAX_LOG_SLACK_DECREASE = 3.0
"""In a transient trajectory, whose velocity would otherwise take a slack far too low.
This matters where no Newton ascent precedes warm-up, as with ``learn_metric=False``."""


class Adapters(ValueRecord):
    """The state that every warm-up transition reads and updates."""

    window: Window
    step_size: StepSizeAdapter
    smoothness: SmoothnessPolicy
    adapts_step_size: bool
    transient_threshold: float


@compiled
def advance_warm_up(
    trajectory: Trajectory, tuning: Tuning, adapters: Adapters, normals: Matrix, output: Output
) -> None:
    """Make and record a transition for each row of ``normals``."""
    window, policy, point = adapters.window, adapters.smoothness, trajectory.point
    trajectory.solver.tolerance, threshold = _WARM_UP_TOLERANCE, adapters.transient_threshold
    for row in range(len(normals)):
        step, step_count, uniform = choose_trajectory(tuning, normals[row])
        if not tuning.fixed_step_count:
            step_count = int(min(step_count, policy.max_step_count))
        momentum_normals = normals[row, AUXILIARY_VARIATE_COUNT:]
        gain = _integrate_and_accumulate(trajectory, adapters, step, step_count, momentum_normals)
        error = finish_trajectory(trajectory, step)
        if gain > threshold:
            # The error is proportional to the gain, and rejecting the gain would not help.
            error /= gain
        error_scale = trajectory.step_count**policy.error_exponent
        accept_or_reject(trajectory, error / error_scale, uniform)

        if adapters.adapts_step_size:
            # An overflow after a large change in log-density is a divergence, and not a boundary.
            is_blocked = trajectory.has_density_failed and abs(gain) < threshold
            # A condition limits the length, whereas the search would shrink the step.
            adapters.step_size.is_searching &= not (is_blocked and trajectory.violates_constraints)
            has_failed = needs_retry(trajectory, tuning, error / error_scale)
            adapt_step_size(adapters.step_size, tuning, error / error_scale, is_blocked, has_failed)
        window.path_count += uniform < trajectory.acceptance and trajectory.step_count == step_count
        window.reflection_count += trajectory.reflection_count
        window.violation_count += trajectory.violates_constraints
        window.undefined_count += trajectory.has_density_failed
        accumulate_transition(window, trajectory.hamiltonian.metric, point)
        tuning.energy_origin += (point.log_det / 2 - tuning.energy_origin) / window.transitions
        record_transition(trajectory, tuning, output)
    trajectory.solver.tolerance = TOLERANCE


@inlined
def _integrate_and_accumulate(
    trajectory: Trajectory, adapters: Adapters, step: float, step_count: int, normals: Vector
) -> float:
    """Take the steps, and return the gain in log-density up to the last successful one."""
    begin_transition(trajectory, step, normals)
    metric, start, gain, decrease = trajectory.hamiltonian.metric, trajectory.start, 0.0, 0.0
    constraint_count = len(metric.weights) + metric.nonlinear.scalar_count
    record_checkpoints(adapters.window, metric, trajectory.point, step, 0, step_count)
    for index in range(1, step_count + 1):
        if not take_step(trajectory, step):
            break
        accumulate_step(adapters.window, metric)
        record_checkpoints(adapters.window, metric, trajectory.point, step, index, step_count)
        previous_gain, gain = gain, trajectory.point.log_density - start.log_density
        if gain > adapters.transient_threshold:
            # A density that is infinite at a bound varies widely, but only as the metric does.
            gain -= max(compute_log_det(metric) - start.log_det, 0.0) / 2
        if gain > adapters.transient_threshold:
            min_log_ratio = 0.0
            for log_ratio in trajectory.solver.log_ratio[:constraint_count]:
                min_log_ratio = min(min_log_ratio, log_ratio)
            decrease -= min_log_ratio
            if gain < previous_gain or decrease > _MAX_LOG_SLACK_DECREASE:
                break
    return gain
