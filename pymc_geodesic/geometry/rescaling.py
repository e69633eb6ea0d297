"""Decide when to multiply all coordinates by a power of two, so that slacks do not underflow.

The metric holds squares of slacks, and so only slacks from 1e-150 to 1e150. A sparse Dirichlet has
mass far below that range, and rescaling nearly doubles the number of decades that it can reach.
"""

import numpy as np

from pymc_geodesic.common.arrays import Floats
from pymc_geodesic.metrics.coordinates import BarrierCoordinates
from pymc_geodesic.metrics.parameters import MetricParameters

_MIN_SLACK = 1e-20
"""A smaller slack in warm-up predicts slacks that underflow in a run many times as long."""
_MAX_RESCALED_COORDINATE = 1e135


def choose_rescale_factor(
    space: BarrierCoordinates, parameters: MetricParameters, positions: Floats
) -> float:
    """Return 1 unless ``positions`` come extremely near a bound where the density is infinite."""
    if (
        space.compute_slacks(positions).min(initial=1.0) >= _MIN_SLACK
        or not parameters.is_singular.any()
    ):
        return 1.0
    max_coordinate = max(np.abs(positions).max(), space.scale.max(), 1.0)
    return 2.0 ** np.floor(np.log2(_MAX_RESCALED_COORDINATE / max_coordinate))
