"""PyMC's own predictive calls satisfy the constraints."""

import warnings

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
import xarray as xr
from pymc import sample_prior_predictive
from scipy import stats

from pymc_geodesic import constrain
from tests.diagnostics.traces import build_tree
from tests.montecarlo import assert_moments
from tests.tools.regression import X, build_regression

MEANS = np.random.default_rng(0).normal(size=(2, 300))


def predict(model, name):
    """Return posterior predictions of ``name``, from a trace that has only `mu`."""
    coords = {"chain": range(2), "draw": range(300)}
    trace = build_tree(posterior=xr.Dataset({"mu": (tuple(coords), MEANS)}, coords))
    idata = pm.sample_posterior_predictive(
        trace, model, var_names=[name], random_seed=1, progressbar=False
    )
    return idata.posterior_predictive[name].values


def assert_uniform(ranks):
    assert_moments(ranks, 0.5, 12**-0.5)


def test_prior_draws_are_feasible_and_reproducible():
    with build_regression(), warnings.catch_warnings():
        warnings.filterwarnings("error", "The effect of Potentials")
        first_run, second_run = (sample_prior_predictive(2000, random_seed=1) for _ in range(2))
    b = first_run.prior["b"].values
    assert np.array_equal(b, second_run.prior["b"].values)
    assert_moments(b, *np.sqrt([2 / np.pi, 1 - 2 / np.pi]))
    assert_moments(first_run.prior_predictive["y"].values - b @ X.T, 0, 1)


@pytest.mark.slow
def test_prior_draws_with_equality_warn_of_other_potentials():
    with pm.Model():
        constrain("sum", pt.eq((x := pm.Normal("x", shape=3)).sum(), 3))
        pm.Potential("likelihood", -(x[0] ** 2))
        with pytest.warns(UserWarning, match="Potentials"):
            draws = pm.sample_prior_predictive(1000, random_seed=1).prior["x"].values
    np.testing.assert_allclose(draws.sum(axis=-1), 3)
    assert_moments(draws, 1, np.sqrt(2 / 3))


@pytest.mark.parametrize("group_count", [2, pytest.param(40, marks=pytest.mark.slow)])
def test_new_groups_follow_truncated_conditional(group_count):
    """Two groups are drawn by rejection, and forty mostly by MCMC."""
    with pm.Model() as model:
        constrain("positive", pm.Normal("new", pm.Normal("mu"), shape=group_count) >= 0)
    draws, mu = predict(model, "new"), MEANS[..., None]
    assert draws.min() >= 0
    assert_uniform(stats.truncnorm.cdf(draws, -mu, np.inf, mu))


@pytest.mark.slow
def test_forecast_is_conditioned_on_trace():
    with pm.Model() as model:
        mu, future = pm.Normal("mu"), pm.Normal("future", shape=3)
        constrain("path", future[0] >= mu, pt.eq(future[1] + future[2], mu))
        pm.Deterministic("all", pt.concatenate([mu[None], future]))
    mu, first, second, third = np.moveaxis(predict(model, "all"), -1, 0)
    np.testing.assert_allclose([mu, second + third], [MEANS, MEANS], atol=1e-9)
    assert_uniform(stats.truncnorm.cdf(first, MEANS, np.inf))
    assert_moments(second - third, 0, np.sqrt(2))


def test_constraint_on_trace_variable_is_not_imposed():
    with pm.Model() as model:
        constrain("positive", (mu := pm.Normal("mu")) >= 0)
        pm.Normal("new", mu)
    assert_moments(predict(model, "new") - MEANS, 0, 1)
