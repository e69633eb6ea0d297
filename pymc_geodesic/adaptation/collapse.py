"""Recognise a step size that has collapsed, and name the likely cause."""

import numpy as np

from pymc_geodesic.adaptation.window import Window
from pymc_geodesic.common.errors import StepSizeCollapseError
from pymc_geodesic.geometry.manifold import Manifold
from pymc_geodesic.linalg.roundoff import SLACK_RESOLUTION

MAX_COLLAPSED_WINDOWS = 4
"""Consecutive ones. An inaccurate initial metric also reduces the step size, for a few windows."""
_MIN_STEP_SIZE = 1e-5
"""The longest trajectory then covers 1% of a standard deviation."""
_MIN_STEP_SIZE_WITHOUT_METRIC = 1e-11
"""With a fixed metric the step has the target's own scale, so only round-off limits it."""


def has_collapsed(step_size: float, adapts_metric: bool) -> bool:
    return step_size < (_MIN_STEP_SIZE if adapts_metric else _MIN_STEP_SIZE_WITHOUT_METRIC)


def explain_collapse(manifold: Manifold, step_size: float, window: Window) -> StepSizeCollapseError:
    """Return the error to raise, with the cause that the latest ``window`` suggests."""
    space, position = manifold.space, manifold.position
    min_slacks = SLACK_RESOLUTION * space.compute_slack_magnitudes(position) + 1e-140
    if window.undefined_count:
        cause = (
            "The log-density is NaN or infinite right beside the chain. State the boundary of its "
            "support with `constrain`, and check for variables that the constraints fix."
        )
    elif np.any(space.compute_slacks(position) < min_slacks):
        cause = (
            "The chain is within round-off of a constraint. The density is probably not integrable "
            "there, or the set is too thin for double precision."
        )
    else:
        cause = (
            "The log-density is probably discontinuous or noisy, or its gradient is wrong, or it "
            "grows without bound, as where the scale of an improper posterior goes to zero."
        )
    return StepSizeCollapseError(
        f"The step size collapsed to {step_size:.0e} in warm-up, so the chain no "
        f"longer moves. {cause}"
    )
