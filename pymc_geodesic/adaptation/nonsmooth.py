"""The adaptation policy for constraints whose gradient jumps, as that of an absolute value does.

Each nonsmooth point that a trajectory crosses leaves an energy error that no step size avoids.
"""

import numpy as np

from pymc_geodesic.geometry.manifold import Manifold
from pymc_geodesic.jit import ValueRecord
from pymc_geodesic.kernels.geodesic import DIVERGENCE_THRESHOLD
from pymc_geodesic.kernels.tuning import Tuning

_MAX_STEP_COUNT, _TRANSITIONS_PER_DRAW = 20, 5
"""The errors add up with every step, so a draw takes more trajectories, and shorter ones."""


class SmoothnessPolicy(ValueRecord):
    error_exponent: float
    """Warm-up divides an energy error by the step count to this power. Judged by the whole error,
    the step size would shrink without end."""
    max_step_count: float
    """Warm-up has the same limit as sampling, so that it adapts the step size to that length."""
    trusts_gradients: bool
    """Whether a constraint's gradient at the draws describes it nearby. If not, a zero derivative
    still gives its coordinate a mass, and the constraints stay active."""
    expects_divergences: bool
    """Whether a few divergences are normal, and do not indicate a region that is not reached."""


def choose_smoothness_policy(manifold: Manifold) -> SmoothnessPolicy:
    if not _is_nonsmooth(manifold):
        return SmoothnessPolicy(max_step_count=np.inf, trusts_gradients=True)
    return SmoothnessPolicy(
        error_exponent=0.5, max_step_count=_MAX_STEP_COUNT, expects_divergences=True
    )


def limit_nonsmooth_trajectories(manifold: Manifold, tuning: Tuning) -> None:
    """Adjust ``tuning`` at the end of warm-up, unless the user has fixed the step count."""
    if _is_nonsmooth(manifold) and not tuning.fixed_step_count:
        tuning.max_step_count = min(tuning.max_step_count, _MAX_STEP_COUNT)
        tuning.retry_threshold = max(tuning.retry_threshold, DIVERGENCE_THRESHOLD)
        tuning.transitions_per_draw = _TRANSITIONS_PER_DRAW


def _is_nonsmooth(manifold: Manifold) -> bool:
    functions = manifold.constraint_functions
    return functions is not None and functions.is_nonsmooth
