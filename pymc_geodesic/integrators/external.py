"""Integrate the geodesic with a Python function instead of the compiled solver."""

from collections.abc import Callable

import numpy as np

from pymc_geodesic.common.arrays import Floats
from pymc_geodesic.linalg.subspaces import compute_null_space
from pymc_geodesic.metrics.barrier import Metric, factor_at_position
from pymc_geodesic.metrics.coordinates import BarrierCoordinates

Flow = Callable[[Floats, Floats, Floats, Floats, Floats, float], tuple[Floats, Floats] | None]
"""``(A, slack, weights, M, momentum, step) -> (displacement, momentum)``.

The inequalities on the displacement u are ``A u <= slack``. The result is None if the solve fails.
"""


def integrate_with_flow(
    flow: Flow,
    space: BarrierCoordinates,
    metric: Metric,
    position: Floats,
    momentum: Floats,
    step: float,
) -> bool:
    """Advance ``position`` and ``momentum`` by ``flow``, as `integrate_geodesic` does."""
    scale = metric.hessian_diagonal**-0.5
    basis = scale[:, None] * compute_null_space(space.E, scale)
    normals = np.vstack([-basis[: space.bounded_count], basis[: space.boxed_count]])
    low_rank = metric.low_rank_factor @ basis
    mass_matrix = (basis.T * metric.diagonal) @ basis + low_rank.T @ low_rank
    slack = 1 / metric.inverse_slack
    result = flow(normals, slack, metric.weights, mass_matrix, momentum @ basis, step)
    if result is None:
        return False
    position += basis @ result[0]
    momentum[:] = basis @ result[1] / scale**2
    return factor_at_position(metric, position)
