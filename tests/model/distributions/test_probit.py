"""The probits' probabilities against simulation, and their posteriors against exact ones."""

import json
import runpy
from itertools import product

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import special, stats

from pymc_geodesic import GeodesicWalk, MultinomialProbit, MultivariateProbit
from pymc_geodesic.model.distributions.box_op import BoxLogProbability
from pymc_geodesic.model.graph.evaluation import evaluate_graph
from pymc_geodesic.model.graph.traversal import sort_nodes
from tests.gaussian.boxes import build_equicorrelation
from tests.montecarlo import assert_mean, assert_moments
from tests.scripts import ROOT

MEAN = np.array([0.5, -0.3, 0.0])
COVARIANCE = np.array([[1, 0.6, -0.4], [0.6, 2, 0.3], [-0.4, 0.3, 1]])
PATTERNS = np.array(list(product([0, 1], repeat=3)))
QUIET = {"cores": 1, "progressbar": False, "compute_convergence_checks": False}


def compute_probabilities(rv, values):
    return np.exp(evaluate_graph([pm.logp(rv, values)])[0])


def test_sign_probabilities_match_draws():
    rv = MultivariateProbit.dist(MEAN, COVARIANCE, shape=(50_000, 3))
    draws = pm.draw(rv, random_seed=0, mode="FAST_COMPILE")
    probabilities = compute_probabilities(MultivariateProbit.dist(MEAN, COVARIANCE), PATTERNS)
    assert probabilities.sum() == pytest.approx(1, abs=1e-5)
    assert probabilities[-1] == pytest.approx(
        stats.multivariate_normal.cdf(MEAN, cov=COVARIANCE, rng=0), abs=3e-5
    )
    assert_mean((draws[:, None] == PATTERNS).all(-1)[None], probabilities)


@pytest.mark.parametrize(
    "covariance",
    [COVARIANCE, COVARIANCE * np.outer([1, 0, 1], [1, 0, 1]), np.stack([np.eye(3), COVARIANCE])],
)
def test_choice_probabilities_match_draws(covariance):
    rv = MultinomialProbit.dist(MEAN, covariance, shape=(30_000, 2))
    draws = pm.draw(rv, random_seed=0, mode="FAST_COMPILE")
    options = np.arange(3)[:, None]
    probabilities = compute_probabilities(MultinomialProbit.dist(MEAN, covariance), options)
    np.testing.assert_allclose(probabilities.sum(0), 1, atol=1e-8)
    assert_mean((draws[:, None] == options)[None], probabilities)


def test_choice_among_two_and_among_many_options():
    found = compute_probabilities(MultinomialProbit.dist([0, 1], np.eye(2)), [-1, 0, 1, 2])
    np.testing.assert_allclose(found, [0, *special.ndtr(np.array([-1, 1]) / np.sqrt(2)), 0])
    found = compute_probabilities(MultinomialProbit.dist(0, np.eye(7)), np.arange(7))
    np.testing.assert_allclose(found, 1 / 7, rtol=1e-3)


def build_likelihood(scale, size):
    """Of a probit whose outcomes are more predictable as ``scale`` grows."""
    rng = np.random.default_rng(0)
    mean, outcomes = scale * rng.normal(size=(400, size)), rng.integers(2, size=(400, size))
    return pm.logp(MultivariateProbit.dist(mean, build_equicorrelation(size, 0.1)), outcomes).sum()


def test_tolerance_falls_as_outcomes_become_predictable():
    scale = pt.scalar()
    nodes = sort_nodes([build_likelihood(scale, 5)])
    (node,) = [node for node in nodes if isinstance(node.op, BoxLogProbability)]
    loose, tight = (evaluate_graph(node.inputs, {scale: np.array(x)})[0][0, -1] for x in (0.0, 2.0))
    # The mean of 4 p (1 - p) for a normal predictor with variance 4.
    assert tight / loose == pytest.approx(2 / np.pi * np.arccos(4 / 5), rel=0.1)


def test_gradient_includes_the_change_of_the_tolerance():
    scale = pt.scalar()
    total = build_likelihood(scale, 5)
    (found,) = evaluate_graph([pt.grad(total, scale)], {scale: np.array(1.5)})
    after, before = (evaluate_graph([total], {scale: np.array(1.5 + h)})[0] for h in (1e-5, -1e-5))
    assert found == pytest.approx((after - before) / 2e-5, abs=1e-5)


INCOMPLETE = np.array([[1, np.nan, 0], [np.nan, np.nan, np.nan], [np.nan, 1, np.nan]])


@pytest.mark.parametrize(
    "convert",
    [
        np.array,
        np.ndarray.tolist,
        np.ma.masked_invalid,
        pd.DataFrame,
        lambda values: pd.DataFrame(values).astype("boolean"),
        lambda values: pm.Data("data", np.nan_to_num(values, nan=-1)),
    ],
)
def test_missing_outcomes_are_integrated_out(convert):
    with pm.Model() as model:
        MultivariateProbit("y", MEAN, COVARIANCE, observed=convert(INCOMPLETE))
    assert not model.free_RVs
    complete = compute_probabilities(MultivariateProbit.dist(MEAN, COVARIANCE), PATTERNS)
    expected = (np.isnan(INCOMPLETE[:, None]) | (INCOMPLETE[:, None] == PATTERNS)).all(
        -1
    ) @ complete
    np.testing.assert_allclose(
        np.exp(evaluate_graph(model.logp(sum=False))[0]), expected, atol=1e-5
    )


def test_free_variable_cannot_be_missing():
    value = pt.vector(dtype="int64")
    term = pm.logp(MultivariateProbit.dist(MEAN, COVARIANCE), value)
    assert evaluate_graph([term], {value: np.array([1, -1, 0])})[0] == -np.inf


@pytest.mark.parametrize(
    ("distribution", "arguments", "message"),
    [
        (MultivariateProbit, {"observed": [[0, 1, 2]]}, r"index \[0, 2\] is 2"),
        (MultivariateProbit, {"observed": [[0, 1, 0.5]]}, "is 0.5"),
        (MultivariateProbit, {"observed": [[-1, 1, 1]]}, "Code the outcomes as 0 and 1"),
        (MultivariateProbit, {"observed": [[0, 1]]}, "last axis must have length 3"),
        (MultivariateProbit, {"cov": np.ones((3, 3))}, "positive definite"),
        (MultivariateProbit, {"mu": np.zeros((4, 3)), "observed": np.ones((5, 3))}, "broadcast"),
        (MultinomialProbit, {"observed": [1, 2, 3]}, "integers from 0 to 2"),
        (MultinomialProbit, {"observed": [1, np.nan]}, "missing"),
        (MultinomialProbit, {"observed": pd.Series(["air", "bus"])}, "labels to integers"),
        (MultinomialProbit, {"observed": np.eye(3)[[0, 2, 2, 1]]}, "one-hot"),
        (MultinomialProbit, {"mu": np.zeros((4, 3)), "observed": [0, 1]}, "broadcast"),
        (MultinomialProbit, {"mu": np.zeros((4, 3)), "observed": np.eye(4, 3)}, "broadcast"),
        (MultinomialProbit, {"cov": np.ones((3, 3))}, "differences of the utilities"),
        (MultinomialProbit, {"cov": np.eye(2)}, r"`mu` has shape \(3,\)"),
    ],
)
def test_bad_arguments_are_refused(distribution, arguments, message):
    with pm.Model(), pytest.raises(ValueError, match=message):
        distribution("y", **{"mu": MEAN, "cov": COVARIANCE} | arguments)


def test_cholesky_factor_of_a_correlation_is_refused_as_cov():
    with pm.Model(), pytest.raises(ValueError, match="Pass a Cholesky factor as `chol`"):
        MultivariateProbit("y", MEAN, pm.LKJCorr("L", n=3, eta=2), observed=PATTERNS)


def test_unaffordable_model_is_refused_with_its_cost():
    with pm.Model(), pytest.raises(ValueError, match=r"5,000 rows in 20 dimensions.*CPU hours"):
        MultivariateProbit("y", pm.Normal("mu"), np.eye(20), observed=np.ones((5000, 20)))


@pytest.mark.slow
@pytest.mark.parametrize("sampler", ["pymc", "nutpie"])
def test_posterior_loo_and_prediction_under_nuts(sampler):
    rng, covariance = np.random.default_rng(0), build_equicorrelation(3, 0.5)
    x = rng.normal(size=(20, 3))
    outcomes = 1.0 * (x + rng.multivariate_normal(np.zeros(3), covariance, 20) > 0)
    outcomes[rng.random((20, 3)) < 0.2] = np.nan
    with pm.Model():
        mean = pm.Normal("slope") * pm.Data("x", x)
        MultivariateProbit("y", mean, covariance, observed=outcomes, shape=mean.shape)
        idata = pm.sample(tune=300, chains=2, nuts_sampler=sampler, random_seed=0, **QUIET)
        pm.compute_log_likelihood(idata, progressbar=False)
        pm.set_data({"x": np.array([[0.0, 1, -2]])})
        predicted = pm.sample_posterior_predictive(idata, random_seed=0, progressbar=False)

    # Given the slope and the common factor, the outcomes are independent.
    slopes, (factors, weights) = np.linspace(-2, 5, 281), special.roots_hermitenorm(60)
    latent = np.sqrt(2) * slopes[:, None, None, None] * x + factors[:, None, None]
    masses = np.where(np.isnan(outcomes), 1, special.ndtr((2 * outcomes - 1) * latent)).prod(-1)
    likelihoods = np.einsum("sfr,f->sr", masses, weights / weights.sum())
    posterior = stats.norm.pdf(slopes) * likelihoods.prod(1)
    posterior /= posterior.sum()
    expected = posterior @ slopes
    assert_moments(
        idata.posterior["slope"], expected, np.sqrt(posterior @ (slopes - expected) ** 2)
    )
    # The exact leave-one-out density is the harmonic mean of a row's likelihood.
    elpd = -np.log(posterior @ (1 / likelihoods)).sum()
    assert az.loo(idata).elpd == pytest.approx(elpd, abs=0.2)
    shares = posterior @ special.ndtr(np.outer(slopes, [0, 1, -2]))
    assert_mean(predicted.posterior_predictive["y"], shares[None])


@pytest.mark.slow
def test_travel_posterior_agrees_with_the_latent_model():
    """The latent model needs minutes, so its moments come from `python -m benchmarks.gaussian`."""
    travel = runpy.run_path(str(ROOT / "benchmarks" / "travel.py"))
    results = json.loads((ROOT / "benchmarks" / "results" / "gaussian.json").read_text())
    latent = results["latent"]["result"]
    with travel["build_marginal_probit"]():
        idata = pm.sample(chains=1, step=GeodesicWalk(), random_seed=0, **QUIET)
    assert_mean(travel["join_parameters"](idata), latent["mean"], latent["mean_error"])
