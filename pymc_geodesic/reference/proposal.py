"""The paper's proposal for a uniform target, with every term computed: Lemma 27 and Algorithm 2."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from pymc_geodesic.common.arrays import Floats
from pymc_geodesic.reference.checks import validate_array
from pymc_geodesic.reference.geodesic import Geodesic
from pymc_geodesic.reference.geometry import Geometry


@dataclass(frozen=True)
class Proposal:
    """A proposed transition from ``x`` to ``y``, as returned by `propose`.

    Attributes
    ----------
    y : ndarray of shape (dim,)
        The proposed point.
    reverse_noise : ndarray of shape (dim,)
        The noise ``w'`` that proposes ``x`` from ``y``.
    log_forward : float
        ``log p(x → y)``, including the Jacobi determinant.
    log_backward : float
        ``log p(y → x)``, from a separate integration along the reversed geodesic.

    Examples
    --------
    >>> half_line = Geometry([[-1]], [0])
    >>> proposal = propose(half_line, [1], [0.5], h=0.25)
    >>> propose(half_line, proposal.y, proposal.reverse_noise, h=0.25).y.round(4)
    array([1.])
    """

    y: Floats
    reverse_noise: Floats
    log_forward: float
    log_backward: float

    @property
    def log_ratio(self) -> float:
        """The log Metropolis ratio. The acceptance probability is ``min(1, exp(log_ratio))``."""
        return self.log_backward - self.log_forward


def propose(geometry: Geometry, x: ArrayLike, noise: ArrayLike, h: float) -> Proposal:
    """Compute the proposal ``y = exp_x(√h w + h μ / 2)`` of Algorithm 2.

    Parameters
    ----------
    geometry : Geometry
        The polytope and its metric.
    x : array_like of shape (dim,)
        The current point.
    noise : array_like of shape (dim,)
        The vector ``w``, a draw from ``N(0, G(x)⁻¹)``.
    h : float
        The step size, which is the square of the integration time.

    Returns
    -------
    Proposal
        The proposed point and the proposal densities in both directions.

    Raises
    ------
    ValueError
        If `h` is not positive and finite, `x` is not interior, or an array is invalid.
    CollocationError
        If a slack falls below round-off along the geodesic.

    Examples
    --------
    >>> half_line = Geometry([[-1]], [0])
    >>> propose(half_line, [1], [0.5], h=0.25).y.round(4)
    array([1.455])
    """
    _validate_step_size(h)
    noise = validate_array(noise, "noise", (geometry.dim,))
    forward = geometry.geodesic(x, np.sqrt(h) * noise + h / 2 * geometry.drift(x))
    backward = geometry.geodesic(forward.position(), -forward.velocity())
    return Proposal(
        y=forward.position(),
        # The text sets w' = −γ'(1), but that is the reverse velocity, including drift and √h.
        reverse_noise=_recover_noise(geometry, forward.position(), -forward.velocity(), h),
        log_forward=_compute_log_density(geometry, forward, h),
        log_backward=_compute_log_density(geometry, backward, h),
    )


def log_step_density(geometry: Geometry, x: ArrayLike, y: ArrayLike, h: float) -> float:
    """Compute the log-density of proposing `y` from `x` (Lemma 27).

    The lemma sums over all geodesics from `x` to `y`. This is the term of the one that
    `Geometry.log` finds. For steps that are short enough to be accepted, the others are negligible.

    Parameters
    ----------
    geometry : Geometry
        The polytope and its metric.
    x, y : array_like of shape (dim,)
        Two interior points.
    h : float
        The step size, which is the square of the integration time.

    Returns
    -------
    float
        The log-density, with respect to Lebesgue measure.

    Raises
    ------
    ValueError
        If `h` is not positive and finite, or `x` or `y` is not an interior point.
    CollocationError
        If no geodesic from `x` to `y` is found.

    Examples
    --------
    >>> half_line = Geometry([[-1]], [0])
    >>> round(log_step_density(half_line, [1], [1], h=1.0), 4)
    -1.0439
    """
    _validate_step_size(h)
    return _compute_log_density(geometry, geometry.geodesic(x, geometry.log(x, y)), h)


def _compute_log_density(geometry: Geometry, geodesic: Geodesic, h: float) -> float:
    x = geodesic.position(0.0)
    noise = _recover_noise(geometry, x, geodesic.velocity(0.0), h)
    log_gaussian = -(geometry.norm(x, noise) ** 2 + geometry.dim * np.log(2 * np.pi * h)) / 2
    log_volume = geometry.log_det_metric(geodesic.position()) / 2
    return float(log_gaussian + log_volume - geodesic.log_det_differential())


def _recover_noise(geometry: Geometry, x: Floats, velocity: Floats, h: float) -> Floats:
    return (velocity - h / 2 * geometry.drift(x)) / np.sqrt(h)


def _validate_step_size(h: float) -> None:
    if not 0 < h < np.inf:
        raise ValueError(f"The step size h must be positive and finite, not {h}.")
