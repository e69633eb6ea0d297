"""Adapt the step size after each transition: a doubling search, then stochastic approximation."""

import numpy as np
from scipy.special import ndtri

from pymc_geodesic.jit import ValueRecord, compiled
from pymc_geodesic.kernels.tuning import Tuning

_MAX_STEP_SIZE = 0.7
"""The target has about unit scale in the metric. Larger steps save little, and occasionally
diverge where a log-slack has an exponential tail."""
_MAX_BILLIARD_STEP_SIZE = 1.6
"""A quarter period. A billiard has no log-slacks, and its flow is exact for a Gaussian."""
_MIN_STEP_SIZE = 1e-12
"""A smaller step would be below the round-off of the position."""
_TARGET_NONFINITE_RATE = 0.3
"""The fraction of trajectories that may reach a non-finite density. A lower rate would require
trajectories that are too short to mix."""
_TARGET_FAILURE_RATE, _FAILURE_BACKOFF = 0.02, 0.9
"""The fraction of trajectories that may need a retry, and the factor that each applies to the step
size. Failures barely affect the mean acceptance, but they mark a region that is hard to reach."""
_MIN_BACKOFF_STEP_SIZE = 0.12
"""Failures that persist at this step size have another cause, such as round-off."""
_RESTART_COUNT = 3
"""The weight, in transitions, that the current step size has when adaptation restarts."""


class StepSizeAdapter(ValueRecord):
    target_accept: float
    step_limit: float
    max_step_size: float
    """The current upper bound, which each failure lowers and which then recovers slowly."""
    is_searching: bool
    """Whether the search is running. It ends when the acceptance first crosses `target_accept`."""
    last_residual: float
    """The acceptance statistic minus `target_accept`, in the search's previous transition."""
    count: float
    """The iteration count of the stochastic approximation."""

    def restart(self, *, search: bool, is_billiard: bool = False) -> None:
        self.is_searching, self.last_residual, self.count = search, 0, _RESTART_COUNT
        self.step_limit = _MAX_BILLIARD_STEP_SIZE if is_billiard else _MAX_STEP_SIZE
        self.max_step_size = self.step_limit


def choose_initial_step_size(dim: int) -> float:
    """Return a step size that scales as ``dim ** -0.25``, since errors add up over dimensions."""
    return min(0.6, 1 / max(dim, 1) ** 0.25)


def compute_retry_threshold(target_accept: float) -> float:
    """Return the energy error that is five standard deviations above the mean.

    The errors are assumed to be normal, with a mean acceptance probability of `target_accept`.
    """
    sd = -2 * ndtri(min(target_accept, 0.8) / 2)
    return sd**2 / 2 + 5 * sd


@compiled
def adapt_step_size(
    adapter: StepSizeAdapter,
    tuning: Tuning,
    energy_error: float,
    is_nonfinite: bool,
    has_failed: bool,
) -> None:
    """Update ``tuning.step_size`` and ``tuning.length_factor`` from one transition.

    `is_nonfinite` means that the trajectory reached a non-finite density, which no smaller step
    would avoid. `has_failed` means that it would need a retry.
    """
    step_size = tuning.step_size
    # This statistic has the same mean as the acceptance probability, and a lower variance.
    residual = 2 / (1 + np.exp(min(abs(energy_error), 500.0))) - adapter.target_accept
    if adapter.is_searching:
        adapter.is_searching = residual * adapter.last_residual >= 0
        adapter.last_residual = residual
    if adapter.is_searching:
        tuning.step_size *= 2.0 if residual > 0 else 0.5
    else:
        adapter.count += 1
        gain = 1 / adapter.count
        length_change = np.exp(4 * gain * (_TARGET_NONFINITE_RATE - is_nonfinite))
        tuning.length_factor = min(tuning.length_factor * length_change, 1.0)
        if not is_nonfinite:
            # This is a Newton step, given that the rejection rate is quadratic in the step size.
            log_change = gain * residual / (2 * (1 - adapter.target_accept))
            tuning.step_size *= np.exp(max(log_change, -1.0))
        if has_failed:
            adapter.max_step_size = max(step_size * _FAILURE_BACKOFF, _MIN_BACKOFF_STEP_SIZE)
        recovered = adapter.max_step_size / _FAILURE_BACKOFF**_TARGET_FAILURE_RATE
        adapter.max_step_size = min(recovered, adapter.step_limit)
    tuning.step_size = max(min(tuning.step_size, adapter.max_step_size), _MIN_STEP_SIZE)
