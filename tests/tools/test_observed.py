"""Constraints that are data, and relations on observed variables."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import stats

from pymc_geodesic import (
    Polytope,
    constrain,
    log_bayes_factor,
    log_evidence,
    log_prior_probability,
    pressed_constraints,
    sample_prior_predictive,
)
from tests.diagnostics.traces import build_trace
from tests.model.oracles import sample_chains, stack_draws
from tests.montecarlo import assert_estimate, assert_mean, assert_moments

pytestmark = pytest.mark.filterwarnings(
    "error:The effect of Potentials", "ignore:Data in .* contains missing values"
)

DATA, WITH_MISSING = np.array([0.5, 1.0, 2.0]), np.array([0.5, np.nan, 2.0])
OPTIONS = {"random_seed": 1, "progressbar": False}


@pytest.mark.parametrize("data", [DATA, WITH_MISSING])
@pytest.mark.parametrize(
    "relation",
    [
        lambda y, mu: y >= 0,
        lambda y, mu: [mu <= 1, y >= 0],
        lambda y, mu: abs(y) <= 5,
        lambda y, mu: pm.Deterministic("scaled", 2 * y) >= 0,
        lambda y, mu: pt.concatenate([y, mu[None]]) >= 0,
    ],
)
def test_relation_on_only_observed_values_raises(relation, data):
    with pm.Model() as model:
        y = pm.Normal("y", mu := pm.Normal("mu"), observed=data)
        with pytest.raises(ValueError, match=r"pm\.Truncated,.*pymc_geodesic\.TruncatedMvNormal"):
            constrain("c", relation(y, mu))
    assert not model.potentials


def test_other_constraints_on_only_observed_values_raise():
    with pm.Model():
        y = pm.Normal("y", pm.Normal("mu"), observed=(data := pm.Data("data", DATA)))
        counts = pm.Poisson("counts", pm.Exponential("rate"), observed=[1, 2])
        for relation in (data >= 0, y @ y <= 9, counts >= 1):
            with pytest.raises(ValueError, match=r"observed variables .* alone"):
                constrain("c", relation, observed=True)
        with pytest.raises(ValueError, match=r"observed variables \['y'\] alone"):
            constrain("c", y, within=Polytope(lb=np.zeros(3), ub=9))
        with pytest.raises(TypeError, match="True or False"):
            constrain("c", y >= 0, observed=DATA)


def test_bound_on_missing_values_restricts_only_their_prior():
    with pm.Model():
        y = pm.Normal("y", observed=WITH_MISSING)
        constrain("censored", y >= [-np.inf, 1, -np.inf])
        prior = pm.sample_prior_predictive(2000, random_seed=1)
    exact = stats.truncnorm(1, np.inf)
    assert_moments(prior.prior["y_unobserved"].values, exact.mean(), exact.std())
    assert_moments(prior.prior_predictive["y_observed"].values, 0, 1)


def test_variable_observed_after_constrain_has_feasible_predictions():
    with pm.Model() as model:
        constrain("c", pm.Normal("x", pm.Normal("mu")) >= 0)
    model, trace = pm.observe(model, {"x": 1.0}), build_trace(mu=np.zeros((2, 500)))
    predicted = pm.sample_posterior_predictive(trace, model, **OPTIONS).posterior_predictive
    assert_moments(predicted["x"].values, stats.halfnorm.mean(), stats.halfnorm.std())


def build_ranking():
    """The prior has ``x[0] >= 0``, and ``x[1] >= x[0]`` is a datum."""
    with pm.Model() as model:
        x = pm.Normal("x", shape=2)
        constrain("sign", x[0] >= 0)
        constrain("ranking", x[1] >= x[0], observed=True)
    return model


@pytest.mark.parametrize("draw_prior", [pm.sample_prior_predictive, sample_prior_predictive])
def test_prior_draws_ignore_observed_constraint(draw_prior):
    model = build_ranking().copy()
    prior = draw_prior(2000, model, random_seed=1)
    mean, sd = stats.halfnorm.mean(), stats.halfnorm.std()
    assert_moments(prior.prior["x"].values, [mean, 0], [sd, 1])
    for draws in (prior, prior.prior):
        assert list(pressed_constraints(draws, model).index) == ["sign"]


def test_redrawn_utilities_ignore_observed_choices():
    with pm.Model() as model:
        utility = pm.Normal("utility", pm.Normal("mu"), shape=3)
        constrain("choices", utility >= 0, observed=True)
    trace = build_trace(mu=np.full((2, 500), 0.5), utility=np.ones((2, 500, 3)))
    predicted = pm.sample_posterior_predictive(trace, model, sample_vars=["utility"], **OPTIONS)
    assert_mean(predicted.posterior_predictive["utility"].values >= 0, stats.norm.cdf(0.5))


def test_observed_constraint_is_not_hypothesis():
    with pm.Model():
        constrain("c", pm.Normal("x") >= 0, observed=True)
        with pytest.raises(ValueError, match="no constraints to test"):
            log_prior_probability()
        with pytest.raises(ValueError, match="observed=True"):
            sample_prior_predictive(potentials=["c"])


@pytest.mark.slow
def test_evidence_counts_observed_inequality_as_likelihood():
    """The ranking has probability 1/4 given the sign, and 1/2 without it."""
    model = build_ranking()
    idata = sample_chains(model, 500, step=None)
    assert np.diff(stack_draws(idata, "x")).min() >= 0
    assert_estimate(log_prior_probability(model, **OPTIONS), np.log(1 / 2), 0.05)
    assert_estimate(log_evidence(idata, model, **OPTIONS), np.log(1 / 4), 0.05)
    assert_estimate(log_bayes_factor(idata, model, **OPTIONS), np.log(1 / 2), 0.05)


@pytest.mark.slow
def test_evidence_of_observed_equality_is_a_density():
    """``3 x[0] + x[2]`` has variance 10, and 5.5 given ``x[0] == x[1]``."""
    with pm.Model() as model:
        x = pm.Normal("x", shape=3)
        constrain("equal", pt.eq(x[0], x[1]))
        constrain("total", pt.eq(3 * x[0] + x[2], 2), observed=True)
    idata = sample_chains(model, 500)
    constrained, unconstrained = stats.norm.logpdf(2, 0, np.sqrt([5.5, 10]))
    options = OPTIONS | {"error": 0.02}
    assert_estimate(log_evidence(idata, model, **options), constrained, 0.02)
    assert_estimate(log_bayes_factor(idata, model, **options), constrained - unconstrained, 0.02)


@pytest.mark.slow
def test_observed_equality_on_a_simplex():
    with pm.Model() as model:
        p = pm.Dirichlet("p", np.full(4, 2.0))
        constrain("order", p[2] <= p[3])
        constrain("margin", pt.eq(p[0] + p[1], 0.3), observed=True)
    assert_estimate(log_prior_probability(model, **OPTIONS), np.log(1 / 2), 0.05)
    estimate = log_evidence(sample_chains(model, 500), model, **OPTIONS)
    assert_estimate(estimate, stats.beta.logpdf(0.3, 4, 4), 0.05)
