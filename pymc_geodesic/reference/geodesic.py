"""A geodesic, and the two linear equations along it: parallel transport and the Jacobi equation."""

from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from pymc_geodesic.common.arrays import Floats
from pymc_geodesic.reference.checks import validate_array
from pymc_geodesic.reference.collocation import Solution, solve_first_order, solve_second_order
from pymc_geodesic.reference.embedding import Embedding

_MAX_PIECES = 200
"""Each piece covers a distance of order one, so this many reach slacks below round-off."""


class Geodesic:
    """The curve ``γ(t) = exp_x(t v)`` for ``0 <= t <= 1``.

    `Geometry.geodesic` constructs it. All results are in the polytope's coordinates.

    Parameters
    ----------
    embedding : Embedding
        The embedding of the polytope, with its base point at `start`.
    start, velocity : ndarray of shape (dim,)
        The values of ``γ(0)`` and ``γ'(0)``.
    tolerance : float
        The tolerance of the differential equations.

    Raises
    ------
    CollocationError
        If a slack falls below round-off along the curve.

    Examples
    --------
    >>> from pymc_geodesic.reference import Geometry
    >>> path = Geometry([[-1]], [0]).geodesic([1], [1])  # γ(t) = exp(t), on x > 0
    >>> path.position([0.0, 1.0]).round(4)
    array([[1.    ],
           [2.7183]])
    """

    def __init__(self, embedding: Embedding, start: Floats, velocity: Floats, tolerance: float):
        self._embedding = embedding
        self._start = start
        self._tolerance = tolerance
        self._jacobian = embedding.compute_jacobian(embedding.origin)

        def compute_acceleration(_: Floats, point: Floats, rate: Floats) -> Floats:
            return embedding.compute_transport_rate(point, rate, rate[:, None])[:, 0]

        self._path, self._rate = solve_second_order(
            compute_acceleration,
            embedding.origin,
            self._jacobian @ velocity,
            tolerance=tolerance,
            vectorized=True,
            max_pieces=_MAX_PIECES,
        )

    def position(self, t: ArrayLike = 1.0) -> Floats:
        """Evaluate ``γ(t)``.

        Parameters
        ----------
        t : array_like, default 1.0
            One time or an array of times, in ``[0, 1]``.

        Returns
        -------
        ndarray of shape (*t.shape, dim)
            The point at each time.

        Examples
        --------
        >>> from pymc_geodesic.reference import Geometry
        >>> path = Geometry([[-1]], [0]).geodesic([1], [1])  # γ(t) = exp(t), on x > 0
        >>> path.position(0.5).round(4)
        array([1.6487])
        """
        return self._start + self._embedding.compute_displacement(self._path(t))

    def velocity(self, t: ArrayLike = 1.0) -> Floats:
        """Evaluate ``γ'(t)``.

        Parameters
        ----------
        t : array_like, default 1.0
            One time or an array of times, in ``[0, 1]``.

        Returns
        -------
        ndarray of shape (*t.shape, dim)
            The velocity at each time.

        Examples
        --------
        >>> from pymc_geodesic.reference import Geometry
        >>> path = Geometry([[-1]], [0]).geodesic([1], [1])  # γ(t) = exp(t), on x > 0
        >>> path.velocity().round(4)
        array([2.7183])
        """
        return self._embedding.pull_back(self._path(t), self._rate(t))

    def momentum(self, t: ArrayLike = 1.0) -> Floats:
        """Evaluate ``G(γ(t)) γ'(t)``.

        Parameters
        ----------
        t : array_like, default 1.0
            One time or an array of times, in ``[0, 1]``.

        Returns
        -------
        ndarray of shape (*t.shape, dim)
            The momentum at each time.

        Examples
        --------
        >>> from pymc_geodesic.reference import Geometry
        >>> path = Geometry([[-1]], [0]).geodesic([1], [1])  # γ(t) = exp(t), on x > 0
        >>> path.momentum().round(4)
        array([0.3679])
        """
        jacobian = self._embedding.compute_jacobian(self._path(t))
        return (self._rate(t)[..., None, :] @ jacobian)[..., 0, :]

    def frame(self, t: ArrayLike = 1.0) -> Floats:
        """Compute the parallel transport of an orthonormal frame at ``γ(0)``.

        Parameters
        ----------
        t : array_like, default 1.0
            One time or an array of times, in ``[0, 1]``.

        Returns
        -------
        ndarray of shape (*t.shape, dim, dim)
            The frame at each time, as columns.

        Examples
        --------
        >>> from pymc_geodesic.reference import Geometry
        >>> path = Geometry([[-1]], [0]).geodesic([1], [1])  # γ(t) = exp(t), on x > 0
        >>> abs(path.frame()).round(4)
        array([[2.7183]])
        """
        return self._embedding.pull_back(self._path(t)[..., None, :], self._frame(t)).mT

    def transport(self, vector: ArrayLike, t: ArrayLike = 1.0) -> Floats:
        """Compute the parallel transport of `vector` from ``γ(0)`` to ``γ(t)``.

        Parameters
        ----------
        vector : array_like of shape (dim,)
            A tangent vector at ``γ(0)``.
        t : array_like, default 1.0
            One time or an array of times, in ``[0, 1]``.

        Returns
        -------
        ndarray of shape (*t.shape, dim)
            The transported vector at each time.

        Examples
        --------
        >>> from pymc_geodesic.reference import Geometry
        >>> path = Geometry([[-1]], [0]).geodesic([1], [1])  # γ(t) = exp(t), on x > 0
        >>> path.transport([2]).round(4)
        array([5.4366])
        """
        return self.frame(t) @ self._express_in_frame(vector, "vector")

    def jacobi_field(self, value: ArrayLike, rate: ArrayLike, t: ArrayLike = 1.0) -> Floats:
        """Solve the Jacobi equation along the geodesic.

        The field is the first-order displacement of ``γ(t)`` when the start moves by `value` and
        the initial velocity changes by `rate`.

        Parameters
        ----------
        value, rate : array_like of shape (dim,)
            The field and its covariant derivative at ``t = 0``.
        t : array_like, default 1.0
            One time or an array of times, in ``[0, 1]``.

        Returns
        -------
        ndarray of shape (*t.shape, dim)
            The field at each time.

        Examples
        --------
        >>> from pymc_geodesic.reference import Geometry
        >>> path = Geometry([[-1]], [0]).geodesic([1], [1])  # γ(t) = exp(t), on x > 0
        >>> path.jacobi_field([0], [1], 0.5).round(4)
        array([0.8244])
        """
        start = (
            self._express_in_frame(value, "value")[:, None],
            self._express_in_frame(rate, "rate")[:, None],
        )
        return (self.frame(t) @ self._solve_jacobi(*start)(t))[..., 0]

    def differential(self) -> Floats:
        """Compute the differential of the exponential map.

        Returns
        -------
        ndarray of shape (dim, dim)
            The Jacobian of ``γ(1)`` with respect to ``γ'(0)``.

        Examples
        --------
        >>> from pymc_geodesic.reference import Geometry
        >>> path = Geometry([[-1]], [0]).geodesic([1], [1])  # γ(t) = exp(t), on x > 0
        >>> path.differential().round(4)
        array([[2.7183]])
        """
        return self.frame() @ self._frame_differential @ self._frame(0.0) @ self._jacobian

    def log_det_differential(self) -> float:
        """Compute ``log |det d exp|`` with respect to orthonormal frames.

        Returns
        -------
        float
            The log-determinant, which is zero if the curvature is.

        Examples
        --------
        >>> from pymc_geodesic.reference import Geometry
        >>> path = Geometry([[-1]], [0]).geodesic([1], [1])  # γ(t) = exp(t), on x > 0
        >>> abs(path.log_det_differential()) < 1e-9
        True
        """
        return float(np.linalg.slogdet(self._frame_differential).logabsdet)

    @cached_property
    def _frame(self) -> Solution:
        """The transported frame in the ambient space, as rows."""

        def compute_rate(t: Floats, frame: Floats) -> Floats:
            return self._embedding.compute_transport_rate(self._path(t), self._rate(t), frame)

        return solve_first_order(
            compute_rate,
            self._embedding.compute_tangent_basis(self._embedding.origin),
            tolerance=self._tolerance,
            vectorized=True,
        )

    @cached_property
    def _frame_differential(self) -> Floats:
        """``d exp`` in the transported frame (Lemma 34)."""
        identity = np.eye(len(self._start))
        return self._solve_jacobi(0 * identity, identity).end

    def _solve_jacobi(self, values: Floats, rates: Floats) -> Solution:
        """Solve ``u'' + R(u, γ') γ' = 0`` in the transported frame for each column (Lemma 49)."""

        def compute_acceleration(t: Floats, fields: Floats, _: Floats) -> Floats:
            point, rate, frame = self._path(t), self._rate(t), self._frame(t)
            return -self._embedding.compute_curvature(point, frame, rate, rate) @ fields

        fields, _ = solve_second_order(
            compute_acceleration, values, rates, tolerance=self._tolerance, vectorized=True
        )
        return fields

    def _express_in_frame(self, vector: ArrayLike, name: str) -> Floats:
        return self._frame(0.0) @ self._jacobian @ validate_array(vector, name, self._start.shape)
