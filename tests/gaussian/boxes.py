"""Gaussian boxes whose log-probability is known, and a plain interface to the kernel."""

import numpy as np
from scipy import special, stats

from pymc_geodesic.gaussian.ordering import BISECTION_ORDER
from pymc_geodesic.gaussian.probability import integrate_rows


def pack_row(mean, covariance, lower, upper):
    vectors = [np.broadcast_to(vector, len(covariance)) for vector in (mean, lower, upper)]
    return np.concatenate([*vectors, np.ravel(covariance)], dtype=float)


def integrate(rows, tolerance=1e-4, order=BISECTION_ORDER):
    """The log-probability of each row, and its gradient in the row."""
    *batch_shape, length = np.shape(rows)
    packed = np.concatenate([rows, np.full((*batch_shape, 1), tolerance)], axis=-1)
    results = integrate_rows(packed.ravel(), np.array([order, length + 1], float))
    values, gradients = np.split(results, [np.size(rows) // length])
    return values.reshape(batch_shape), gradients.reshape(packed.shape)[..., :-1]


def build_one_factor_covariance(loadings):
    return np.outer(loadings, loadings) + np.diag(1 - np.square(loadings))


def integrate_one_factor(loadings, lower, upper, point_count=20_001):
    """By the trapezoid rule over the factor, given which the coordinates are independent."""
    factor, step = np.linspace(-40, 40, point_count, retstep=True)
    centre, scale = np.outer(factor, loadings), np.sqrt(1 - np.square(loadings))
    low, high = (lower - centre) / scale, (upper - centre) / scale
    near = special.log_ndtr(-np.maximum(low, -high))
    far = special.log_ndtr(-np.maximum(high, -low))
    log_masses = near + np.log(-np.expm1(far - near))
    return special.logsumexp(stats.norm.logpdf(factor) + log_masses.sum(1)) + np.log(step)


def build_equicorrelation(size, correlation):
    return correlation + (1 - correlation) * np.eye(size)
