"""The evidence of alternatives, stationarity and definiteness, with default settings."""

from math import log, pi

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import stats
from scipy.special import betaln

from pymc_geodesic import (
    Estimate,
    compare_hypotheses,
    constrain,
    is_positive_definite,
    is_stationary,
    log_bayes_factor,
    log_evidence,
    log_prior_probability,
)
from tests.evidence.test_evidence import build_normal_means, compute_exact_log_bayes_factor
from tests.model.oracles import sample_chains
from tests.montecarlo import assert_estimate

slow = pytest.mark.slow
OPTIONS = {"random_seed": 1, "progressbar": False}


def test_complement_of_ordering():
    model = build_normal_means(lambda mu: [~pt.all(pt.diff(mu) >= 0)])
    ordered_probability = np.exp(compute_exact_log_bayes_factor("ordered")) / 6
    estimate = log_bayes_factor(sample_chains(model), model, **OPTIONS)
    assert_estimate(estimate, log((1 - ordered_probability) * 6 / 5), 0.05)


def test_effect_outside_interval():
    with pm.Model() as model:
        constrain("large", abs(effect := pm.Normal("effect")) > 0.5)
        pm.Normal("y", effect, 0.5, observed=0.15)
    assert_estimate(log_bayes_factor(sample_chains(model), model, **OPTIONS), -0.788, 0.05)


@slow
@pytest.mark.parametrize("case", ["distant tails", "step", "narrow intervals", "narrow steps"])
def test_prior_probability_of_rare_condition(case):
    """The reference has little mass in the narrow sets, so their conditions are relaxed."""
    narrow = log(np.diff(stats.norm.cdf([[1, 1.01], [-0.5, -0.49]])).sum())
    with pm.Model():
        x = pm.Normal("x")
        relation, exact = {
            "distant tails": ((x > 4) | (x < -4.2), log(stats.norm.sf([4, 4.2]).sum())),
            "step": (pt.eq(pt.floor(x), 4), log(stats.norm.sf(4) - stats.norm.sf(5))),
            "narrow intervals": (pt.any(abs(x - np.array([1.005, -0.495])) < 0.005), narrow),
            "narrow steps": (pt.any(pt.eq(pt.floor(100 * x), np.array([100, -50]))), narrow),
        }[case]
        constrain("c", relation)
        assert_estimate(log_prior_probability(**OPTIONS), exact, 0.05)


def build_correlation_matrix(entries, size):
    upper = pt.zeros((size, size))[np.triu_indices(size, 1)].set(entries)
    return upper + upper.T + pt.eye(size)


def compute_log_correlation_volume(size):
    return sum(k * (k * log(2) + betaln((k + 1) / 2, (k + 1) / 2)) for k in range(1, size))


@pytest.mark.parametrize("size", [3, pytest.param(8, marks=slow)])
def test_volume_of_correlation_matrices(size):
    """Size 3 is counted, and size 8 is bridged."""
    assert compute_log_correlation_volume(3) == pytest.approx(log(pi**2 / 2))
    entry_count = size * (size - 1) // 2
    with pm.Model():
        entries = pm.Uniform("r", -1, 1, shape=entry_count)
        constrain("definite", is_positive_definite(build_correlation_matrix(entries, size)))
        volume = log_prior_probability(**OPTIONS) + entry_count * log(2)
    assert_estimate(volume, compute_log_correlation_volume(size), 0.05)


@slow
def test_evidence_of_flat_correlation_matrix():
    """The likelihood fails outside the cone, and one entry has a Beta(3/2, 3/2) marginal."""
    y = np.array([[0.9, 1.2], [-1.1, -0.4], [0.3, 0.8], [-1.5, -1.9]])
    with pm.Model() as model:
        matrix = build_correlation_matrix(pm.Flat("r", shape=3), 3)
        constrain("definite", is_positive_definite(matrix))
        pm.MvNormal("y", np.zeros(2), matrix[:2, :2], observed=y)
    grid = 2 * stats.beta.ppf(np.arange(0.5, 2000) / 2000, 1.5, 1.5) - 1
    likelihoods = [stats.multivariate_normal(cov=[[1, r], [r, 1]]).pdf(y).prod() for r in grid]
    estimate = log_evidence(sample_chains(model), model, **OPTIONS)
    assert_estimate(estimate, log(np.mean(likelihoods)), 0.05)


@pytest.mark.parametrize(
    ("lag_count", "bound", "volume"),
    [(2, 2, 4), pytest.param(2, 30, 4, marks=slow), pytest.param(3, 30, 16 / 3, marks=slow)],
)
def test_prior_probability_of_stationarity(lag_count, bound, volume):
    """The AR(2) triangle has area 4. The small box is counted, and the large ones are bridged."""
    with pm.Model():
        constrain("stationary", is_stationary(pm.Uniform("phi", -bound, bound, shape=lag_count)))
        estimate = log_prior_probability(**OPTIONS)
    assert_estimate(estimate, log(volume) - lag_count * log(2 * bound), 0.05)


@slow
def test_comparison_of_matrix_hypotheses():
    with pm.Model():
        entries = pm.Uniform("r", -1, 1, shape=3)
        hypotheses = {
            "definite": lambda p: is_positive_definite(build_correlation_matrix(entries, 3)),
            "indefinite": lambda p: ~is_positive_definite(build_correlation_matrix(entries, 3)),
            "stationary": lambda p: is_stationary(3 * p["r"]),
        }
        table = compare_hypotheses(hypotheses, **OPTIONS)
    for name, exact in zip(hypotheses, [pi**2 / 16, 1 - pi**2 / 16, 16 / 3 / 216], strict=True):
        for column in ("fit", "complexity"):
            error = table.loc[name, "error"]
            assert_estimate(Estimate(log(table.loc[name, column]), error), log(exact), 0.05)


@slow
def test_evidence_with_alternatives_in_potential():
    with pm.Model() as model:
        effect = pm.Normal("effect")
        pm.Potential("large", pt.switch((effect > 0.5) | (effect < -0.5), 0, -np.inf))
        pm.Normal("y", effect, 0.5, observed=0.15)
    exact = stats.norm.logpdf(0.15, 0, np.hypot(1, 0.5)) - 0.788
    assert_estimate(log_evidence(sample_chains(model), model, **OPTIONS), exact, 0.05)
