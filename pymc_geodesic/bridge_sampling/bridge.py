"""Bennett's bridge estimator of the ratio of two normalising constants."""

from typing import NamedTuple

import numpy as np
from scipy.optimize import brentq
from scipy.special import log_expit

from pymc_geodesic.common.arrays import Floats


class Bridge(NamedTuple):
    log_ratio: float
    """The log of the upper density's integral divided by the lower density's."""
    lower_influence: Floats
    upper_influence: Floats
    """To first order, the error of `log_ratio` is the sum of the errors of these two's means."""
    overlap: float
    """For ``weight = 1``, this ranges from 0 for disjoint densities to ½ for equal ones."""


def estimate_bridge(lower: Floats, upper: Floats, weight: float = 1.0) -> Bridge:
    """Estimate the ratio of two integrals, from draws of a lower and of an upper density.

    `lower` and `upper` hold the log of the upper density divided by the lower one, at the draws of
    each, shaped (chain, draw). The estimate is consistent for any `weight`, and the optimal one is
    the ESS of `lower` divided by that of `upper`.
    """
    if not (np.any(lower > -np.inf) and np.any(upper < np.inf)):
        return Bridge(np.nan, np.zeros(lower.shape), np.zeros(upper.shape), 0.0)

    def compute_log_means(shift: float) -> tuple[float, float]:
        forward, reverse = log_expit(lower - shift), log_expit(shift - upper)
        return _compute_log_mean_exp(forward), _compute_log_mean_exp(reverse)

    def compute_residual(shift: float) -> float:
        return np.subtract(*compute_log_means(shift)) + np.log(weight)

    extremes = np.array([lower.max(), upper.min(), upper[upper < np.inf].max()])
    margin = 50 + 1e-6 * np.abs(extremes).max()
    bracket = extremes.min() - margin, extremes.max() + margin
    shift = brentq(compute_residual, *bracket, xtol=1e-6, maxiter=2000)
    log_forward, log_reverse = compute_log_means(shift)
    return Bridge(
        shift + log_forward - log_reverse,
        np.exp(log_expit(lower - shift) - log_forward),
        -np.exp(log_expit(shift - upper) - log_reverse),
        np.exp(log_forward),
    )


def _compute_log_mean_exp(values: Floats) -> float:
    """SciPy's `logsumexp` has an overhead that would dominate the search for the root."""
    peak = values.max()
    return peak + np.log(np.exp(values - peak).mean())
