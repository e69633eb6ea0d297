"""Constraints on Bambi's parameters, as it reports them."""

import numpy as np
import pandas as pd
import pytensor.tensor as pt
import pytest
from scipy import optimize, stats

from pymc_geodesic import Estimate, constrain, find_MAP, log_bayes_factor, slacks, summary
from pymc_geodesic.sampling.convergence import compute_ess
from tests.model.oracles import REFERENCE_DRAWS, assert_matches, stack_draws
from tests.montecarlo import assert_converged, assert_estimate

pytestmark = pytest.mark.libraries

rng = np.random.default_rng(0)
DATA = pd.DataFrame({"x": rng.normal(3, 1, 60), "g": list("abcd") * 15, "f": list("uvw") * 20})
DATA["y"] = DATA["x"] - 0.4 + rng.normal(size=60)
DESIGN = np.column_stack([np.ones(60), DATA["x"]])


@pytest.fixture
def bmb():
    import bambi

    return bambi


def fit_model(model, draws=2000, **options):
    return model.fit(draws, chains=4, cores=1, random_seed=1, progressbar=False, **options)


def build_linear_model(bmb):
    normal = bmb.Prior("Normal", mu=0, sigma=5)
    model = bmb.Model("y ~ x", DATA, priors={"Intercept": normal, "x": normal, "sigma": 1})
    constrain("origin", lambda p: [p["Intercept"] >= 0], model=model)
    return model


def compute_prior_precision(sd):
    """Return the prior precision of the reported intercept and the slope.

    Bambi's prior, with standard deviations ``sd``, is on the intercept at the mean of x.
    """
    centred = np.array([[1, DATA["x"].mean()], [0, 1]]) / np.array(sd)[:, None]
    return centred.T @ centred


def draw_reference(precision, linear_term):
    covariance = np.linalg.inv(precision)
    draws = np.random.default_rng(1).multivariate_normal(
        covariance @ linear_term, covariance, REFERENCE_DRAWS
    )
    return draws[draws[:, 0] >= 0]


def test_reported_intercept_is_constrained_after_set_priors(bmb):
    model = build_linear_model(bmb)
    model.set_priors({"x": bmb.Prior("Normal", mu=0, sigma=0.5)})
    model.set_alias({"x": "slope"})
    idata, precision = (
        fit_model(model, target_accept=0.9),
        compute_prior_precision([5, 0.5]) + DESIGN.T @ DESIGN,
    )
    assert_matches(
        stack_draws(idata, "Intercept", "slope"), draw_reference(precision, DESIGN.T @ DATA["y"])
    )

    model.predict(idata, data=pd.DataFrame({"x": [0.0]}))
    assert idata.posterior["mu"].min() >= 0
    for source in (model, model.backend.model):
        slack = slacks(idata, source).posterior["origin"]
        np.testing.assert_allclose(slack, idata.posterior["Intercept"], atol=1e-12)

    cholesky_factor = np.linalg.cholesky(precision).T
    target, bounds = (
        np.linalg.solve(cholesky_factor.T, DESIGN.T @ DATA["y"]),
        ([0, -np.inf], np.inf),
    )
    mode = find_MAP(model)
    expected = optimize.lsq_linear(cholesky_factor, target, bounds, method="bvls").x
    np.testing.assert_allclose([mode["Intercept"], mode["slope"]], expected, atol=1e-6)


def test_prior_draws(bmb):
    model = build_linear_model(bmb)
    prior = model.prior_predictive(4000, random_seed=1).prior
    draws = np.stack([prior["Intercept"].values, prior["x"].values], axis=-1).reshape(4, -1, 2)
    assert_matches(draws, draw_reference(compute_prior_precision([5, 5]), np.zeros(2)))
    intercept_prior = model.prior_predictive(var_names=["Intercept"], random_seed=1).prior
    assert (
        list(intercept_prior.data_vars) == ["Intercept"] and intercept_prior["Intercept"].min() >= 0
    )


def test_group_effects_factors_and_splines(bmb):
    model = bmb.Model("y ~ bs(x, df=4) + f + (0 + f | g)", DATA)
    constrain("increasing", lambda p: pt.diff(p["bs(x, df=4)"]) >= 0, model=model)
    constrain("order", lambda p: [p["f"][0] <= p["f"][1], p["f|g"][2, 0] >= 0.1], model=model)
    idata = fit_model(model)
    posterior = idata.posterior
    assert np.diff(posterior["bs(x, df=4)"]).min() >= 0 and np.diff(posterior["f"]).min() >= 0
    assert posterior["f|g"].values[:, :, 2, 0].min() >= 0.1
    assert_converged(stack_draws(idata, "f", "f|g", "bs(x, df=4)"))
    assert "slack of increasing[0]" in summary(idata, model).index
    slack = slacks(idata, model).posterior["order.1"]
    np.testing.assert_allclose(slack, posterior["f|g"].values[:, :, 2, 0] - 0.1, atol=1e-12)


def test_categorical_response_intercepts(bmb):
    model = bmb.Model("f ~ x + g", DATA, family="categorical")
    constrain("c", lambda p: [p["Intercept"] >= [0, 1], p["g"][1, 2] <= 0], model=model)
    posterior = fit_model(model, 300).posterior
    assert (posterior["Intercept"].values >= [0, 1]).all()
    assert posterior["g"].values[:, :, 1, 2].max() <= 0


def test_errors_leave_model_unchanged(bmb):
    model = build_linear_model(bmb)
    with pytest.raises(KeyError, match="Did you mean 'Intercept'"):
        constrain("typo", lambda p: [p["intercept"] >= 0], model=model)
    with pytest.raises(TypeError, match="give a function"):
        constrain("tensor", model.backend.model["x"] >= 0, model=model)
    model.build()
    assert {"origin", "typo", "tensor"} & set(model.backend.model.named_vars) == {"origin"}
    for method in ("vi", "laplace", "nutpie"):
        with pytest.raises(ValueError, match="pymc_geodesic"):
            model.fit(inference_method=method)


def test_bayes_factor(bmb):
    model = build_linear_model(bmb)
    covariance = np.linalg.inv(compute_prior_precision([5, 5]) + DESIGN.T @ DESIGN)
    log_probability = stats.norm.logsf(
        0, (covariance @ DESIGN.T @ DATA["y"])[0], covariance[0, 0] ** 0.5
    )
    estimate = log_bayes_factor(fit_model(model, 500), model, random_seed=1, progressbar=False)
    assert_estimate(estimate, log_probability + np.log(2), 0.05)


def test_bayes_factor_with_group_effects(bmb):
    model = bmb.Model("y ~ x + (1 | g)", DATA)
    unconstrained_draws = fit_model(model, 5000, target_accept=0.95).posterior["1|g"].values
    constrain("order", lambda p: [p["1|g"][0] <= p["1|g"][1]], model=model)
    estimate = log_bayes_factor(fit_model(model, 1000), model, random_seed=1, progressbar=False)
    is_feasible = (unconstrained_draws[..., :1] <= unconstrained_draws[..., 1:2]).astype(float)
    error = np.sqrt((1 / is_feasible.mean() - 1) / compute_ess(is_feasible)[0])
    assert_estimate(estimate + Estimate(0, error), np.log(2 * is_feasible.mean()), 0.06)


@pytest.mark.parametrize("observed", [False, True])
def test_mean_constraint_at_new_data(bmb, observed):
    model = bmb.Model("y ~ x", DATA)
    constrain("floor", lambda p: p["mu"] >= 0, observed=observed, model=model)
    constrain("fitted", lambda p: [p["mu"].sum() >= 0, p["mu"][40] >= 0], model=model)
    model.build()
    idata = fit_model(model, 100)
    model.predict(idata, data=pd.DataFrame({"x": [3.0, 4.0]}))
    assert idata.posterior["mu"].min() >= 0
    prior = model.prior_predictive(200, var_names=["mu"], random_seed=1).prior
    assert (prior["mu"].min() < 0) == observed
    extrapolation_data = pd.DataFrame({"x": [3.0, -50.0]})
    if observed:
        assert (
            model.predict(idata, data=extrapolation_data, inplace=False).posterior["mu"].min() < 0
        )
    else:
        with pytest.raises(ValueError, match=r"violate constraint 'floor'.* 50% of the predicted"):
            model.predict(idata, data=extrapolation_data, inplace=False)
