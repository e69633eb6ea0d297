"""One Op that draws several variables: multivariate imputation, and `marginalize`."""

import numpy as np
import pymc as pm
import pytest
from scipy import integrate, stats

from pymc_geodesic import constrain, log_evidence, sample_prior_predictive, unconstrain
from tests.model.oracles import sample_chains, stack_draws
from tests.montecarlo import assert_estimate, assert_mean, assert_moments

pytestmark = pytest.mark.filterwarnings("ignore:Data in .* contains missing values")

CORRELATION = 0.9
CONDITIONAL = stats.norm(CORRELATION, np.sqrt(1 - CORRELATION**2))


def build_imputed(lower, is_joined=False):
    with pm.Model() as model:
        covariance = np.array([[1, CORRELATION], [CORRELATION, 1]])
        z = pm.MvNormal("z", np.zeros(2), covariance, observed=np.array([np.nan, 1.0]))
        constrain("c", (z[0] if is_joined else model["z_unobserved"]) >= lower)
    return model


@pytest.mark.parametrize(
    "draw_prior, lower, is_joined",
    [
        (pm.sample_prior_predictive, -100, False),
        (sample_prior_predictive, 0, True),
        pytest.param(pm.sample_prior_predictive, 4, False, marks=pytest.mark.slow),
    ],
)
def test_prior_draws_keep_correlation(draw_prior, lower, is_joined):
    """The first two cases are drawn by rejection, and the third by MCMC."""
    prior = draw_prior(1000, build_imputed(lower, is_joined), random_seed=1)
    missing, exact = prior.prior["z_unobserved"].values, stats.truncnorm(lower, np.inf)
    assert_moments(missing, exact.mean(), exact.std())
    residual = prior.prior_predictive["z_observed"].values - CORRELATION * missing
    assert_moments(residual, 0, CONDITIONAL.std())


@pytest.mark.slow
def test_unconstrain_and_evidence_of_imputed_variable():
    model = build_imputed(1)
    copy = unconstrain(model)
    idata = sample_chains(copy, 1000, step=None, nuts_sampler="pymc")
    mean, sd = CONDITIONAL.mean(), CONDITIONAL.std()
    exact = stats.truncnorm((1 - mean) / sd, np.inf, mean, sd)
    assert_moments(stack_draws(idata, "z_unobserved"), exact.mean(), exact.std())
    predicted = pm.sample_posterior_predictive(idata, copy, progressbar=False)
    assert predicted.posterior_predictive["z_observed"].shape == (4, 1000, 1)
    expected = stats.norm.logpdf(1) + CONDITIONAL.logsf(1) - stats.norm.logsf(1)
    assert_estimate(log_evidence(idata, model, random_seed=1, progressbar=False), expected, 0.05)


def build_marginalized(observed):
    from pymc_extras.marginal import marginalize

    with pm.Model() as model:
        location = 4.0 * pm.Bernoulli("k", 0.5) - 2
        x = pm.Normal("x", location)
        pm.Normal("y", location, observed=observed)
        constrain("c", x >= -2)
    return marginalize(model, ["k"])


def compute_mean_of_x(weights):
    """Return the mean of x, given the mixture ``weights`` of the locations -2 and 2."""

    def integrate_power(power):
        return integrate.quad(lambda x: x**power * (stats.norm.pdf(x, [-2, 2]) @ weights), -2, 12)

    return integrate_power(1)[0] / integrate_power(0)[0]


@pytest.mark.libraries
@pytest.mark.parametrize("observed", [None, -0.5])
def test_marginalized_model(observed):
    model = build_marginalized(observed)
    prior = pm.sample_prior_predictive(4000, model, random_seed=1)
    x, y = prior.prior["x"], (prior.prior_predictive if observed else prior.prior)["y"]
    feasible_mass = stats.norm.sf(-2, [-2, 2])
    means = stats.truncnorm.mean([0, -4], np.inf, [-2, 2])
    assert_mean((x * y).values, (feasible_mass * means) @ [-2, 2] / feasible_mass.sum())

    idata = sample_chains(unconstrain(model), 4000, step=None, nuts_sampler="pymc")
    weights = stats.norm.pdf(observed, [-2, 2]) if observed else np.ones(2)
    assert_mean(stack_draws(idata, "x"), compute_mean_of_x(weights))
