"""Helpers that run `GeodesicWalk`, and independent reference distributions to compare it with."""

import numpy as np
import pymc as pm
from scipy import linalg, optimize, stats

from pymc_geodesic import GeodesicWalk
from tests.montecarlo import assert_converged, assert_mean

REFERENCE_DRAWS = 400_000


def sample_chains(model, draws=2000, **options):
    """Run four seeded chains with a default `GeodesicWalk`. ``step=None`` lets PyMC choose."""
    if "step" not in options:
        options["step"] = GeodesicWalk(model=model)
    defaults = {"chains": 4, "cores": 1, "random_seed": 1, "progressbar": False}
    return pm.sample(
        draws, model=model, **defaults | {"compute_convergence_checks": False} | options
    )


def stack_draws(idata, *names):
    """Concatenate the variables `names` into an array shaped (chain, draw, coordinate)."""
    arrays = [idata.posterior[name].values for name in names]
    return np.concatenate([array.reshape(*array.shape[:2], -1) for array in arrays], axis=-1)


def sample_converged(model, *names, **options):
    """Return a trace and its draws of `names`, which must converge with few divergences."""
    idata = sample_chains(model, 1000, **options)
    assert idata.sample_stats["diverging"].mean() < 0.005
    assert_converged(draws := stack_draws(idata, *names))
    return idata, draws


def assert_matches(draws, reference, log_weights=None):
    """Assert that `draws` converged, with the means and variances of the weighted `reference`."""
    assert_converged(draws)
    weights = (
        np.ones(len(reference)) if log_weights is None else np.exp(log_weights - log_weights.max())
    )
    weights /= weights.sum()
    assert 1 / (weights @ weights) > 2000, "the effective size of `reference` is too small"
    centre = weights @ reference
    for power in (1, 2):
        values = (reference - centre) ** power
        expected = weights @ values
        error = np.sqrt(weights**2 @ (values - expected) ** 2)
        assert_mean((draws - centre) ** power, expected, error)


def draw_gaussian_posterior(X, y, prior_sd, noise_sd):
    """Draw the coefficients of an unconstrained regression with known noise."""
    covariance = np.linalg.inv(X.T @ X / noise_sd**2 + np.eye(X.shape[1]) / prior_sd**2)
    mean = covariance @ X.T @ y / noise_sd**2
    return np.random.default_rng(0).multivariate_normal(mean, covariance, REFERENCE_DRAWS)


def draw_regression_posterior(X, y, prior_sd):
    """Draw (coefficients, noise) without constraints, for a standard half-normal noise prior.

    The noise is drawn from its marginal on a fine grid, and the coefficients given it.
    """
    rng = np.random.default_rng(0)
    grid = np.linspace(0.002, 6, 3000)[:, None]
    U, singular, Vt = np.linalg.svd(X)
    k, rotated = len(singular), U.T @ y
    marginal_sd = np.hypot(np.pad(prior_sd * singular, (0, len(y) - k)), grid)
    log_marginal = stats.norm.logpdf(rotated, scale=marginal_sd).sum(1) - grid[:, 0] ** 2 / 2
    marginal = np.exp(log_marginal - log_marginal.max())
    noise = rng.choice(grid, REFERENCE_DRAWS, p=marginal / marginal.sum())
    precision = (singular / noise) ** 2 + prior_sd**-2.0
    coefficients = rng.normal(singular * rotated[:k] / noise**2 / precision, precision**-0.5) @ Vt
    return np.hstack([coefficients, noise])


def draw_uniform_points(A_eq, b_eq, lb, ub):
    """Draw uniformly from a small polytope, by rejection from a box in its affine hull."""
    origin, basis = np.linalg.lstsq(A_eq, b_eq)[0], linalg.null_space(A_eq)
    A_ub, b_ub = np.vstack([basis, -basis]), np.concatenate([ub - origin, origin - lb])
    low, high = (
        [
            sign * optimize.linprog(sign * axis, A_ub, b_ub, bounds=(None, None)).fun
            for axis in np.eye(basis.shape[1])
        ]
        for sign in (1, -1)
    )
    x = origin + np.random.default_rng(0).uniform(low, high, (REFERENCE_DRAWS, len(low))) @ basis.T
    return x[((x > lb) & (x < ub)).all(axis=1)]


def compute_spectral_radius(lags):
    """Return that of the companion matrix of `lags`, shaped (..., lag, series, series)."""
    *batch_shape, lag_count, series_count, _ = lags.shape
    size = lag_count * series_count
    companion = np.tile(np.eye(size, k=-series_count), (*batch_shape, 1, 1))
    companion[..., :series_count, :] = lags.swapaxes(-3, -2).reshape(*batch_shape, -1, size)
    return np.abs(np.linalg.eigvals(companion)).max(axis=-1)
