"""The policy for omitting distant nonlinear constraints from the metric.

An integration step is then many times cheaper. The constraints still hold, since a trajectory that
ends outside them is rejected.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr

from pymc_geodesic.adaptation.window import Window
from pymc_geodesic.geometry.manifold import Manifold

_MAX_PREDICTED_VIOLATIONS, _MAX_OBSERVED_VIOLATIONS = 0.03, 0.15
"""The fractions of trajectories that may end outside. The prediction takes each slack as normal,
and is 0.04 for a uniform slack, whose constraint alone confines the target."""


@dataclass
class InactivityPolicy:
    may_deactivate: bool

    def should_deactivate(self, manifold: Manifold, window: Window) -> bool:
        """Decide whether the next metric omits the constraints, given the latest ``window``."""
        return manifold.has_inactive_constraints or (self.may_deactivate and _are_distant(window))

    def should_reactivate(self, manifold: Manifold, window: Window) -> bool:
        """Decide whether omitting them was a mistake. If so, they are never omitted again."""
        is_often_violated = window.violation_count > _MAX_OBSERVED_VIOLATIONS * window.transitions
        # Beyond a constraint the density may also be undefined.
        is_needed = is_often_violated or window.undefined_count > 0
        if is_mistake := manifold.has_inactive_constraints and is_needed:
            self.may_deactivate = False
        return is_mistake


def _are_distant(window: Window) -> bool:
    slacks = window.nonlinear_slacks
    if slacks.size == 0:
        return False
    distances = 1 / np.maximum(np.std(slacks / slacks.mean(axis=0), axis=0), 1e-100)
    return bool(ndtr(-distances).sum() < _MAX_PREDICTED_VIOLATIONS)
