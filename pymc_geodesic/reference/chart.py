"""Coordinates in which a `Polytope` is full-dimensional, so that it has a `Geometry`."""

import numpy as np
from numpy.typing import ArrayLike
from scipy.linalg import qr

from pymc_geodesic.common.arrays import Floats
from pymc_geodesic.linalg.subspaces import compute_null_space
from pymc_geodesic.polytope import Polytope
from pymc_geodesic.reference.geometry import Geometry


class Chart:
    """A parameterisation of a polytope by ``dim`` of its variables, which determine the others.

    Parameters
    ----------
    polytope : Polytope
        The set, which may have equalities.

    Attributes
    ----------
    free : ndarray of shape (dim,)
        The indices of those variables. Without equalities, these are all the variables.
    geometry : Geometry
        The paper's geometry in the coordinates ``x[free]``, for the presolved inequalities.
    centre : ndarray of shape (dim,)
        The centre of the polytope in those coordinates.

    Raises
    ------
    ValueError
        If `polytope` is a single point, or contains a line.

    Examples
    --------
    >>> from pymc_geodesic import Polytope
    >>> chart = Chart(Polytope(A_eq=[1, 1, 1], b_eq=1, lb=0))
    >>> chart.geometry.dim
    2
    >>> chart.lift([0.25, 0.25]).sum().round(6)
    np.float64(1.0)
    """

    def __init__(self, polytope: Polytope):
        if polytope.dim == 0:
            raise ValueError("polytope has dim 0: it is a single point, which has no geometry.")
        reduced = polytope.reduced
        null_basis = reduced.scale[:, None] * compute_null_space(reduced.E, reduced.scale)
        postsolved_basis = reduced.postsolve_map @ null_basis
        _, pivots = qr(_normalize_rows(postsolved_basis).T, mode="r", pivoting=True)
        self.free = np.sort(pivots[: polytope.dim])
        self.centre = polytope.centre[self.free]
        null_basis = np.linalg.solve(postsolved_basis[self.free].T, null_basis.T).T
        self._basis, self._origin = reduced.postsolve_map @ null_basis, polytope.centre

        rows = np.vstack([np.eye(len(null_basis)), reduced.A.toarray()])
        normals = np.vstack([rows, -rows])
        limits = np.r_[reduced.upper, reduced.row_upper, -reduced.lower, -reduced.row_lower]
        is_finite = np.isfinite(limits)
        A = normals[is_finite] @ null_basis
        slacks = (limits - normals @ reduced.centre)[is_finite]
        self.geometry = Geometry(A, slacks + A @ self.centre)

    def lift(self, coordinates: ArrayLike) -> Floats:
        """Map chart coordinates to all the variables of the polytope.

        Parameters
        ----------
        coordinates : array_like of shape (..., dim)
            The values of ``x[free]``, for one point or for several.

        Returns
        -------
        ndarray of shape (..., variable_count)
            The corresponding points.

        Raises
        ------
        ValueError
            If the last axis of `coordinates` does not have length ``dim``.

        Examples
        --------
        >>> from pymc_geodesic import Polytope
        >>> chart = Chart(Polytope(lb=[0, 2], ub=[1, 2]))
        >>> chart.lift([0.25])
        array([0.25, 2.  ])
        """
        if np.shape(coordinates)[-1:] != self.centre.shape:
            raise ValueError(
                f"`coordinates` must have {len(self.centre)} coordinates on its last axis, "
                f"but its shape is {np.shape(coordinates)}."
            )
        return self._origin + (np.asarray(coordinates) - self.centre) @ self._basis.T


def _normalize_rows(matrix: Floats) -> Floats:
    norms = np.linalg.norm(matrix, axis=1, keepdims=True)
    return matrix / np.where(norms > 0, norms, 1)
