"""Approximate a uniform or Gaussian density on a polytope, by expectation propagation.

The bounds of each coordinate are replaced by a Gaussian site. Each site is then refitted to match
the mean and variance that the true bounds would give under the cavity distribution. After about a
dozen factorisations and no draws, the product has nearly the target's mean and covariance.
"""

from typing import NamedTuple

import numpy as np

from pymc_geodesic.common.arrays import Floats
from pymc_geodesic.metrics.barrier import Metric, factor_at_position, factor_metric, solve_metric
from pymc_geodesic.metrics.coordinates import BarrierCoordinates

_MAX_ITERATIONS, _DAMPING = 100, 0.5
_TOLERANCE = 0.1
"""A change in the sites, in standard deviations, that is too small to affect a sampler."""
_MIN_TOTAL_LEVERAGE = 0.3
"""Divided among all the coordinates. A site with less would reduce the accuracy of the solves."""
_MIN_RELATIVE_PRECISION = 1e-4
"""The minimum precision of an unbounded coordinate, relative to its initial Hessian diagonal."""
_MIN_RELATIVE_VARIANCE = 1e-2
"""The minimum ratio of a matched variance to the current one, which limits the overshoot."""
_LOG_DENSITY_RANGE = 16.0
"""The quadrature covers the interval where the log-density is within this of its maximum."""
_SHARPNESS_DISTANCES = 1.1, 1.6
"""The standard deviations from the mean to a bound at which the sharpness is 1 and 0. An
exponential slack has a distance of 1, and a uniform slack 1.7."""
_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(28)


class Preconditioner(NamedTuple):
    hessian_diagonal: Floats
    """The precision of each coordinate's site, plus the density's diagonal curvature."""
    mean: Floats
    sharpness: float
    """From 0 for a ball or a cube, to 1 for a simplex, in which every slack is exponential."""


def fit_preconditioner(
    space: BarrierCoordinates, metric: Metric, origin: Floats, gradient: Floats | None = None
) -> Preconditioner | None:
    """Fit the sites of `space`, overwriting `metric`. Return None if they do not converge.

    The Gaussian has the curvature M, and ``gradient`` at ``origin``. With None, it is uniform.
    """
    if not factor_at_position(metric, origin):
        return None
    bounded, unbounded = slice(space.bounded_count), slice(space.bounded_count, None)
    hessian_diagonal = metric.hessian_diagonal
    bounds = np.array([space.lower, space.padded_upper]) - origin[bounded]
    site_term, mean = np.zeros((2, space.size))
    curvature, density_term = metric.diagonal[bounded], 0 if gradient is None else gradient
    min_leverage = _MIN_TOTAL_LEVERAGE / space.size
    min_precision = hessian_diagonal[unbounded] * (
        _MIN_RELATIVE_PRECISION if gradient is None else 1
    )
    damping, previous_change = _DAMPING, np.zeros(space.bounded_count)
    sd = np.full(space.bounded_count, np.inf)
    for _ in range(_MAX_ITERATIONS):
        previous_mean, previous_sd = mean[bounded].copy(), sd
        solve_metric(metric, site_term + density_term, mean)
        variance = np.maximum(metric.variance, 1e-14 / hessian_diagonal)
        # From here on, each coordinate is standardised by its current mean and `sd`.
        sd = np.sqrt(variance[bounded])
        site_precision = hessian_diagonal[bounded] - curvature
        leverage = site_precision * sd**2
        site_gradient = (site_term[bounded] - site_precision * mean[bounded]) * sd
        cavity_precision = np.maximum(1 - leverage, 1e-6)
        lower, upper = (bounds - mean[bounded]) / sd
        shift, matched_variance = _compute_truncated_moments(
            lower, upper, cavity_precision, -site_gradient
        )
        change = np.maximum(1 / matched_variance - cavity_precision, min_leverage) - leverage
        # Many low-leverage sites may each change little, and together halve the precision or
        # overshoot. If they are parallel, only the previous change in the marginals shows that.
        marginal_change = np.array(
            [(mean[bounded] - previous_mean) / sd, np.log(sd) - np.log(previous_sd)]
        )
        max_change = np.abs([shift, change, *marginal_change * _DAMPING / damping]).max(initial=0)
        if max(max_change, np.abs(change).sum() / space.dim) < _TOLERANCE:
            sharpness = estimate_sharpness(np.minimum(-lower, upper)) @ leverage
            sharpness /= max(leverage.sum(), min_leverage)
            return Preconditioner(hessian_diagonal.copy(), origin + mean, float(sharpness))
        damping = damping / 2 if change @ previous_change < 0 else min(1.2 * damping, _DAMPING)
        previous_change = change
        site_gradient = site_gradient + damping * shift * (cavity_precision + leverage + change)
        site_precision = (leverage + damping * change) / sd**2
        hessian_diagonal[bounded] = curvature + site_precision
        site_term[bounded] = site_gradient / sd + site_precision * mean[bounded]
        hessian_diagonal[unbounded] = np.maximum(min_leverage / variance[unbounded], min_precision)
        if not factor_metric(metric):
            break
    return None


def estimate_sharpness(distance: Floats) -> Floats:
    """Return the sharpness of constraints that are `distance` standard deviations from the mean."""
    return np.interp(distance, _SHARPNESS_DISTANCES, [1, 0])


def _compute_truncated_moments(
    lower: Floats, upper: Floats, precision: Floats, slope: Floats
) -> tuple[Floats, Floats]:
    """Return the mean and variance of ``exp(slope x - precision x² / 2)`` on ``[lower, upper]``.

    Unlike the closed forms, quadrature is accurate for a nearly uniform or exponential density.
    """
    mode = np.clip(slope / precision, lower, upper)
    slope = slope - precision * mode
    root_discriminant = np.sqrt(slope**2 + 2 * precision * _LOG_DENSITY_RANGE)
    radius = 2 * _LOG_DENSITY_RANGE / (np.abs(slope) + root_discriminant)
    start, stop = np.maximum(lower - mode, -radius), np.minimum(upper - mode, radius)
    x = start + (stop - start) * (_NODES[:, None] + 1) / 2
    mass = _WEIGHTS[:, None] * np.exp(x * (slope - precision * x / 2))
    mass /= mass.sum(axis=0)
    mean = np.sum(mass * x, axis=0)
    return mode + mean, np.maximum(np.sum(mass * (x - mean) ** 2, axis=0), _MIN_RELATIVE_VARIANCE)
