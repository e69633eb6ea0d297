"""The paper's geodesic solver, with the interface of the kernel's external integrators."""

import numpy as np

from pymc_geodesic.common.arrays import Floats
from pymc_geodesic.reference.collocation import CollocationError
from pymc_geodesic.reference.geometry import Geometry


def chebyshev_flow(
    A: Floats, slack: Floats, weights: Floats, M: Floats, momentum: Floats, step: float
) -> tuple[Floats, Floats] | None:
    """Integrate the geodesic from the origin of ``A u <= slack``, by Chebyshev collocation.

    ``GeodesicWalk(integrator="chebyshev")`` calls this function in each integration step.

    Parameters
    ----------
    A : ndarray of shape (constraint_count, dim)
        The normals of the constraints.
    slack : ndarray of shape (constraint_count,)
        The positive slacks at the origin.
    weights : ndarray of shape (constraint_count,)
        The weight of each constraint in the metric.
    M : ndarray of shape (dim, dim)
        The constant term of the metric.
    momentum : ndarray of shape (dim,)
        The initial momentum.
    step : float
        The integration time.

    Returns
    -------
    tuple of ndarray, or None
        The displacement and the final momentum. None, which the kernel counts as a divergence,
        means that `momentum` is not finite or that a slack falls below round-off.

    Examples
    --------
    >>> A, ones = -np.eye(1), np.ones(1)
    >>> displacement, momentum = chebyshev_flow(A, ones, ones, np.zeros((1, 1)), ones, step=1.0)
    >>> displacement.round(4), momentum.round(4)
    (array([1.7183]), array([0.3679]))
    """
    if not np.isfinite(momentum).all():
        return None
    geometry = Geometry(A, slack, weights=weights, M=M)
    origin = np.zeros(geometry.dim)
    frame = geometry.frame(origin)
    try:
        geodesic = geometry.geodesic(origin, step * frame @ (frame.T @ momentum))
        displacement = geodesic.position()
    except CollocationError, np.linalg.LinAlgError:
        return None
    is_interior = np.all(A @ displacement < slack)
    return (displacement, geodesic.momentum() / step) if is_interior else None
