"""The Riemannian geometry of a polytope's log barrier (Lee and Vempala, section 4)."""

import numpy as np
from numpy.typing import ArrayLike

from pymc_geodesic.common.arrays import Floats
from pymc_geodesic.reference.checks import validate_array
from pymc_geodesic.reference.collocation import CollocationError
from pymc_geodesic.reference.embedding import Embedding
from pymc_geodesic.reference.geodesic import Geodesic

_MAX_ITERATIONS = 50


class Geometry:
    """The interior of ``A x <= b`` with the metric ``G = Âᵀ W Â + M``, where ``Â = A / slack``.

    The defaults, ``W = I`` and ``M = 0``, give the metric of the paper, which writes its
    constraints as ``A x >= b``. For a set with equalities, use `Chart`. The methods raise
    `ValueError` for an array that is not finite or has the wrong shape, and for a point that is not
    strictly interior.

    Parameters
    ----------
    A : array_like of shape (constraint_count, dim)
        The normals of the constraints, as a dense matrix.
    b : array_like of shape (constraint_count,)
        The right-hand sides.
    weights : array_like of shape (constraint_count,), optional
        The positive diagonal of W.
    M : array_like of shape (dim, dim), optional
        A constant, symmetric and positive semidefinite term.
    tolerance : float, default 1e-10
        The tolerance of the differential equations, in the norm of the metric.

    Attributes
    ----------
    A, b : ndarray
        Copies of the arguments.
    dim : int
        The number of variables.

    Raises
    ------
    ValueError
        If an argument is invalid, or the metric is singular because the set contains a line.

    Examples
    --------
    >>> triangle = Geometry([[-1, 0], [0, -1], [1, 1]], [0, 0, 1])
    >>> triangle.metric([0.25, 0.25])
    array([[20.,  4.],
           [ 4., 20.]])
    """

    def __init__(
        self,
        A: ArrayLike,
        b: ArrayLike,
        *,
        weights: ArrayLike | None = None,
        M: ArrayLike | None = None,
        tolerance: float = 1e-10,
    ):
        if np.ndim(A) != 2:
            raise ValueError(
                f"A must be a dense matrix with a row for each constraint, not shape {np.shape(A)}."
            )
        row_count, self.dim = np.shape(A)
        self.A = validate_array(A, "A", (row_count, self.dim))
        self.b = validate_array(b, "b", (row_count,))
        self.tolerance = tolerance
        weights = np.ones(row_count) if weights is None else weights
        weights = validate_array(weights, "weights", (row_count,))
        if np.any(weights <= 0):
            raise ValueError(f"weights must be positive, but the minimum is {weights.min():g}.")
        self._root_weights = np.sqrt(weights)
        self._root_M = np.empty((0, self.dim))
        if M is not None:
            self._root_M = _compute_square_root(validate_array(M, "M", (self.dim, self.dim)))
        if _compute_rank(np.vstack([self.A, self._root_M])) < self.dim:
            raise ValueError(
                "The set contains a whole line, along which the metric is zero. "
                "Add a row to A that bounds it, or pass M."
            )

    def metric(self, x: ArrayLike) -> Floats:
        """Compute ``G(x)``, the Hessian of the weighted barrier plus M.

        Parameters
        ----------
        x : array_like of shape (dim,)
            An interior point.

        Returns
        -------
        ndarray of shape (dim, dim)
            The metric tensor.

        Examples
        --------
        >>> orthant = Geometry(-np.eye(2), [0, 0])
        >>> orthant.metric([1, 2]).diagonal()
        array([1.  , 0.25])
        """
        jacobian = self._compute_jacobian(x)
        return jacobian.T @ jacobian

    def log_det_metric(self, x: ArrayLike) -> float:
        """Compute ``log det G(x)``.

        Parameters
        ----------
        x : array_like of shape (dim,)
            An interior point.

        Returns
        -------
        float
            The log-determinant of the metric.

        Examples
        --------
        >>> orthant = Geometry(-np.eye(2), [0, 0])
        >>> round(orthant.log_det_metric([1, 2]), 4)
        -1.3863
        """
        upper = np.linalg.qr(self._compute_jacobian(x), mode="r")
        return 2 * float(np.log(np.abs(np.diagonal(upper))).sum())

    def norm(self, x: ArrayLike, v: ArrayLike) -> float:
        """Compute the local norm ``√(vᵀ G(x) v)``.

        Parameters
        ----------
        x : array_like of shape (dim,)
            An interior point.
        v : array_like of shape (dim,)
            A tangent vector at `x`.

        Returns
        -------
        float
            The length of `v`.

        Examples
        --------
        >>> orthant = Geometry(-np.eye(2), [0, 0])
        >>> orthant.norm([1, 2], [3, 8])
        5.0
        """
        return float(np.linalg.norm(self._compute_jacobian(x) @ self._validate_vector(v, "v")))

    def frame(self, x: ArrayLike) -> Floats:
        """Compute a basis that is orthonormal in the metric at `x`.

        Parameters
        ----------
        x : array_like of shape (dim,)
            An interior point.

        Returns
        -------
        ndarray of shape (dim, dim)
            The basis, as columns. Its product with a standard normal vector is ``N(0, G⁻¹)``.

        Examples
        --------
        >>> orthant = Geometry(-np.eye(2), [0, 0])
        >>> frame = orthant.frame([1, 2])
        >>> (frame @ frame.T).diagonal()
        array([1., 4.])
        """
        return np.linalg.inv(np.linalg.qr(self._compute_jacobian(x), mode="r"))

    def drift(self, x: ArrayLike) -> Floats:
        """Compute the Langevin drift ``μ = −½ G⁻¹ ∇ log det G`` (Lemma 51).

        Parameters
        ----------
        x : array_like of shape (dim,)
            An interior point.

        Returns
        -------
        ndarray of shape (dim,)
            The drift with which Brownian motion has a uniform stationary distribution.

        Examples
        --------
        >>> orthant = Geometry(-np.eye(2), [0, 0])
        >>> orthant.drift([1, 2])
        array([1., 2.])
        """
        embedding = self._build_embedding(x)
        basis = embedding.compute_tangent_basis(embedding.origin)
        laplacian = embedding.apply_hessian(basis, basis).sum(axis=0)
        return -embedding.pull_back(embedding.origin, laplacian)

    def geodesic(self, x: ArrayLike, v: ArrayLike) -> Geodesic:
        """Integrate the geodesic from `x` with initial velocity `v`, for unit time.

        Parameters
        ----------
        x : array_like of shape (dim,)
            An interior point.
        v : array_like of shape (dim,)
            A tangent vector at `x`.

        Returns
        -------
        Geodesic
            The curve, which can be evaluated at any time in ``[0, 1]``.

        Raises
        ------
        CollocationError
            If a slack falls below round-off along the geodesic.

        Examples
        --------
        >>> orthant = Geometry(-np.eye(2), [0, 0])
        >>> orthant.geodesic([1, 2], [1, 0]).position(0.5).round(4)
        array([1.6487, 2.    ])
        """
        start, velocity = self._validate_vector(x, "x"), self._validate_vector(v, "v")
        return Geodesic(self._build_embedding(start), start, velocity, self.tolerance)

    def exp(self, x: ArrayLike, v: ArrayLike) -> Floats:
        """Compute the exponential map.

        Parameters
        ----------
        x : array_like of shape (dim,)
            An interior point.
        v : array_like of shape (dim,)
            A tangent vector at `x`.

        Returns
        -------
        ndarray of shape (dim,)
            The endpoint of ``geodesic(x, v)``.

        Raises
        ------
        CollocationError
            If a slack falls below round-off along the geodesic.

        Examples
        --------
        >>> orthant = Geometry(-np.eye(2), [0, 0])
        >>> orthant.exp([1, 2], [1, -2]).round(4)
        array([2.7183, 0.7358])
        """
        return self.geodesic(x, v).position()

    def log(self, x: ArrayLike, y: ArrayLike) -> Floats:
        """Invert the exponential map, by Newton's method on the initial velocity.

        Several geodesics may connect distant points, and this method finds one of them.

        Parameters
        ----------
        x, y : array_like of shape (dim,)
            Two interior points.

        Returns
        -------
        ndarray of shape (dim,)
            A velocity ``v`` with ``exp(x, v) = y``.

        Raises
        ------
        CollocationError
            If Newton's method does not converge.

        Examples
        --------
        >>> orthant = Geometry(-np.eye(2), [0, 0])
        >>> orthant.log([1, 1], [2, 4]).round(4)
        array([0.6931, 1.3863])
        """
        x, y = self._validate_vector(x, "x"), self._validate_vector(y, "y")
        self._compute_slacks(y, "y")
        velocity = self._project_chord(x, y)
        for _ in range(_MAX_ITERATIONS):
            path = self.geodesic(x, velocity)
            end = path.position()
            residual = self._project_chord(end, y)
            distance = self.norm(end, residual)
            if distance <= 100 * self.tolerance:
                return velocity
            newton_step = np.linalg.solve(path.differential(), residual)
            velocity = velocity + newton_step / max(1, distance)
        raise CollocationError(
            f"No geodesic from x to y was found in {_MAX_ITERATIONS} Newton iterations."
        )

    def riemann(self, x: ArrayLike, u: ArrayLike, v: ArrayLike, w: ArrayLike) -> Floats:
        """Apply the Riemann curvature tensor (Lemma 48).

        Parameters
        ----------
        x : array_like of shape (dim,)
            An interior point.
        u, v, w : array_like of shape (dim,)
            Tangent vectors at `x`.

        Returns
        -------
        ndarray of shape (dim,)
            The vector ``R(u, v) w = ∇ᵤ∇ᵥ w − ∇ᵥ∇ᵤ w``.

        Examples
        --------
        >>> triangle = Geometry([[-1, 0], [0, -1], [1, 1]], [0, 0, 1])
        >>> triangle.riemann([1 / 3, 1 / 3], [1, 0], [0, 1], [0, 1]).round(4)
        array([ 6., -3.])
        """
        frame = self.frame(x)
        coefficients = np.linalg.solve(frame, self._validate_vector(u, "u"))
        return frame @ (coefficients @ self._compute_curvature(x, v, w))

    def ricci(self, x: ArrayLike, v: ArrayLike) -> float:
        """Compute the Ricci curvature ``Ric(v)``.

        Parameters
        ----------
        x : array_like of shape (dim,)
            An interior point.
        v : array_like of shape (dim,)
            A tangent vector at `x`.

        Returns
        -------
        float
            The curvature, which is positive if nearby geodesics in the direction `v` converge.

        Examples
        --------
        >>> triangle = Geometry([[-1, 0], [0, -1], [1, 1]], [0, 0, 1])
        >>> round(triangle.ricci([1 / 3, 1 / 3], [1, 0]), 4)
        6.0
        """
        return float(np.trace(self._compute_curvature(x, v, v)))

    def _compute_curvature(self, x: ArrayLike, v: ArrayLike, w: ArrayLike) -> Floats:
        """Return ``⟨R(eᵢ, v) w, eⱼ⟩`` over the columns ``e`` of ``frame(x)``."""
        embedding, jacobian = self._build_embedding(x), self._compute_jacobian(x)
        v = jacobian @ self._validate_vector(v, "v")
        w = jacobian @ self._validate_vector(w, "w")
        frame = (jacobian @ self.frame(x)).T
        return embedding.compute_curvature(embedding.origin, frame, v, w)

    def _project_chord(self, x: Floats, y: Floats) -> Floats:
        """Return the tangential component of the ambient chord to `y`, which approximates `log`."""
        embedding = self._build_embedding(x)
        return embedding.pull_back(embedding.origin, embedding.embed_displacement(y - x))

    def _build_embedding(self, x: ArrayLike) -> Embedding:
        normals = self.A / self._compute_slacks(x, "x")[:, None]
        return Embedding(normals, self._root_weights, self._root_M)

    def _compute_jacobian(self, x: ArrayLike) -> Floats:
        embedding = self._build_embedding(x)
        return embedding.compute_jacobian(embedding.origin)

    def _compute_slacks(self, point: ArrayLike, name: str) -> Floats:
        slacks = self.b - self.A @ self._validate_vector(point, name)
        if np.any(slacks <= 0):
            raise ValueError(
                f"{name} must lie strictly inside the polytope, but the slack of row "
                f"{slacks.argmin()} is {slacks.min():.3g}."
            )
        return slacks

    def _validate_vector(self, values: ArrayLike, name: str) -> Floats:
        return validate_array(values, name, (self.dim,))


def _compute_rank(matrix: Floats) -> int:
    """Return the rank of `matrix`, independently of the scaling of its rows and columns."""
    for axis in (1, 0):
        size = np.abs(matrix).max(axis=axis, keepdims=True, initial=0)
        matrix = matrix / np.where(size > 0, size, 1)
    return int(np.linalg.matrix_rank(matrix)) if matrix.size else 0


def _compute_square_root(M: Floats) -> Floats:
    """Return ``L`` with ``LᵀL = M``, with one row for each positive eigenvalue."""
    # Scaling to a unit diagonal makes the eigenvalues independent of the units.
    scale = np.sqrt(np.where(M.diagonal() == 0, 1, np.abs(M.diagonal())))
    scaled = M / np.outer(scale, scale)
    values, vectors = np.linalg.eigh(scaled)
    if not np.allclose(scaled, scaled.T) or np.any(values < -1e-8):
        raise ValueError("M must be symmetric and positive semidefinite.")
    is_positive = values > 0
    return np.sqrt(values[is_positive, None]) * vectors.T[is_positive] * scale
