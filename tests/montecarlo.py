"""Checks of draws shaped (chain, draw, ...) against exact answers, in Monte Carlo errors."""

import numpy as np
from scipy import stats

from pymc_geodesic.sampling.convergence import assess_convergence, compute_ess

# The probability that one call fails on a correct sampler, however many elements it compares.
FALSE_POSITIVE_RATE = 1e-4


def flatten_columns(draws):
    draws = np.asarray(draws, dtype=float)
    return draws.reshape(*draws.shape[:2], -1)


def assert_mean(draws, expected, error=0.0):
    """Assert that each element's mean is `expected`, whose own standard error is `error`."""
    shape, draws = np.shape(draws)[2:], flatten_columns(draws)
    expected, error = (np.broadcast_to(given, shape).ravel() for given in (expected, error))
    mean, is_varying = draws.mean(axis=(0, 1)), np.ptp(draws, axis=(0, 1)) > 0
    np.testing.assert_allclose(mean[~is_varying], expected[~is_varying], rtol=1e-9, atol=1e-12)
    if is_varying.any():
        draws = draws[..., is_varying]
        ess = compute_ess(draws)
        assert ess.min() > 50, f"too few effective draws for the test: {ess.min():.0f}"
        standard_error = np.sqrt(draws.var(axis=(0, 1)) / ess + error[is_varying] ** 2)
        distance = np.abs(mean - expected)[is_varying] / standard_error
        limit = stats.norm.isf(FALSE_POSITIVE_RATE / (2 * is_varying.sum()))
        assert distance.max() < limit, f"a mean is off by {distance.max():.1f} standard errors"


def assert_moments(draws, mean, sd):
    """Assert that each element of `draws` has this `mean` and standard deviation `sd`."""
    draws = np.asarray(draws, dtype=float)
    assert_mean(draws, mean)
    assert_mean((draws - mean) ** 2, np.square(sd))


def assert_converged(draws, min_ess=400):
    """Assert that each varying element has R-hat <= 1.01, and bulk and tail ESS >= `min_ess`."""
    convergence = assess_convergence(flatten_columns(draws))
    assert convergence.r_hat <= 1.01, f"R-hat is {convergence.r_hat:.3f}"
    assert convergence.ess >= min_ess, f"ESS is {convergence.ess:.0f}"


def assert_estimate(estimate, exact, error):
    """Assert that `estimate.error` is at most `error`, and that `estimate` agrees with `exact`."""
    assert 0 < estimate.error <= error, f"the error is {estimate.error}"
    distance = abs(estimate.value - exact) / estimate.error
    assert distance < stats.norm.isf(FALSE_POSITIVE_RATE / 2), (
        f"{estimate} is {distance:.1f} errors off {exact}"
    )
