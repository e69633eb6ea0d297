"""Evidence and Bayes factors against closed forms and quadrature."""

from math import lgamma, log

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import integrate, stats

from pymc_geodesic import (
    Polytope,
    PolytopeUniform,
    constrain,
    log_bayes_factor,
    log_evidence,
    log_prior_probability,
)
from pymc_geodesic.sampling.chain import Chain
from tests.diagnostics.write_guard import forbid_writes
from tests.model.oracles import sample_chains
from tests.montecarlo import assert_estimate, assert_moments

slow = pytest.mark.slow
OPTIONS = {"error": 0.02, "random_seed": 1, "progressbar": False}
Y, NOISE, COUNTS = np.array([-0.6, 0.1, 0.7]), 0.5, np.array([3, 9, 11])
MEAN, SD = Y / (1 + NOISE**2), NOISE / np.sqrt(1 + NOISE**2)
UNCONSTRAINED_EVIDENCE = stats.norm.logpdf(Y, 0, np.hypot(1, NOISE)).sum()


def build_normal_means(relations=None, y=Y, prior_sd=1.0):
    with pm.Model() as model:
        mu = pm.Normal("mu", 0, prior_sd, shape=len(y))
        if relations:
            constrain("hypothesis", *relations(mu))
        pm.Normal("y", mu, NOISE, observed=y)
    return model


def order_means(mu):
    return [pt.diff(mu) >= 0]


def compute_log_order_probability(distributions, grid):
    """Return the log-probability that independent values increase, by repeated quadrature."""
    cumulative = np.ones(len(grid))
    for distribution in distributions:
        cumulative = integrate.cumulative_trapezoid(
            cumulative * distribution.pdf(grid), grid, initial=0
        )
    return log(cumulative[-1])


def compute_exact_log_bayes_factor(name):
    log_density_ratio = stats.norm.logpdf(0, MEAN[0] - MEAN[1], SD * 2**0.5) - stats.norm.logpdf(
        0, 0, 2**0.5
    )
    return {
        "ordered": compute_log_order_probability(
            [stats.norm(m, SD) for m in MEAN], np.linspace(-6, 6, 9999)
        )
        + log(6),
        "equal": log_density_ratio,
        "both": log_density_ratio
        + stats.norm.logcdf(MEAN[2], MEAN[:2].mean(), SD * 1.5**0.5)
        + log(2),
    }[name]


HYPOTHESES = {
    "ordered": order_means,
    "equal": lambda mu: [pt.eq(3 * mu[0], 3 * mu[1])],
    "both": lambda mu: [pt.eq(mu[0], mu[1]), mu[1] <= mu[2]],
}


@pytest.mark.parametrize(
    "name", ["ordered", pytest.param("equal", marks=slow), pytest.param("both", marks=slow)]
)
def test_normal_means(name):
    idata, exact = (
        sample_chains(model := build_normal_means(HYPOTHESES[name]), 500),
        compute_exact_log_bayes_factor(name),
    )
    pm.sample_posterior_predictive(idata, model, progressbar=False)
    assert_estimate(log_bayes_factor(idata, model, **OPTIONS), exact, 0.02)
    assert_estimate(log_evidence(idata, model, **OPTIONS), UNCONSTRAINED_EVIDENCE + exact, 0.02)


@slow
@pytest.mark.parametrize("name", HYPOTHESES)
def test_multinomials(name):
    with pm.Model() as model:
        constrain("hypothesis", *HYPOTHESES[name](p := pm.Dirichlet("p", np.ones(3))))
        pm.Multinomial("y", COUNTS.sum(), p, observed=COUNTS)
    unconstrained = -log((COUNTS.sum() + 1) * (COUNTS.sum() + 2) / 2)
    if name == "ordered":
        gammas = [stats.gamma(count + 1) for count in COUNTS]
        exact = (
            unconstrained + compute_log_order_probability(gammas, np.linspace(0, 60, 9999)) + log(6)
        )
    else:
        upper = 1 / 2 if name == "equal" else 1 / 3
        pmf = stats.multinomial.pmf
        exact = log(
            integrate.quad(lambda t: pmf(COUNTS, 23, [t, t, 1 - 2 * t]), 0, upper)[0] / upper
        )
    idata = sample_chains(model, 500)
    assert_estimate(log_evidence(idata, model, **OPTIONS), exact, 0.02)
    assert_estimate(log_bayes_factor(idata, model, **OPTIONS), exact - unconstrained, 0.02)


@slow
@pytest.mark.parametrize("is_centred", [True, False])
def test_ordering_of_exchangeable_values(is_centred):
    with pm.Model():
        mu, tau = pm.Normal("mu"), pm.HalfNormal("tau")
        x = pm.Normal("x", mu, tau, shape=30) if is_centred else mu + tau * pm.Normal("z", shape=30)
        constrain("order", pt.diff(x) >= 0)
        # In the non-centred model the constraints are nonlinear, and far more expensive.
        error = 0.05 if is_centred else 0.15
        estimate = log_prior_probability(**OPTIONS | {"error": error})
    assert_estimate(estimate, -lgamma(31), error)


@slow
@pytest.mark.parametrize(
    "case", ["tail", "heavy", "ball", "many nonlinear", "two components", "uniform"]
)
def test_prior_probabilities(case):
    with pm.Model():
        if case == "tail":
            relation, exact = pm.Normal("x") >= 11.5, stats.norm.logsf(11.5)
        elif case == "heavy":
            relation, exact = pt.diff(pm.HalfCauchy("x", 1, shape=10)) >= 0, -lgamma(11)
        elif case == "ball":
            relation, exact = (pm.Normal("x", shape=20) ** 2).sum() <= 1, stats.chi2.logcdf(1, 20)
        elif case == "many nonlinear":
            discs = (pm.Normal("x", shape=(30, 2)) ** 2).sum(1)
            relation, exact = discs <= 1, 30 * stats.chi2.logcdf(1, 2)
        elif case == "two components":
            relation, exact = pm.Normal("x") ** 2 >= 1, stats.chi2.logsf(1, 1)
        else:
            x = PolytopeUniform("x", Polytope(A_eq=np.ones(6), b_eq=7, lb=0))
            relation, exact = pt.diff(x) >= 0, -lgamma(7)
        constrain("c", relation)
        assert_estimate(log_prior_probability(random_seed=1, progressbar=False), exact, 0.05)


@slow
def test_unconstrained_evidence_from_nuts_trace():
    with pm.Model() as model:
        rate, angle = pm.Gamma("rate", 2, 1), pm.VonMises("angle", 0, 1)
        pm.Dirichlet("w", [2, 3, 4])
        pm.Poisson("y", rate, observed=4)
        pm.Potential("extra", log(3) + 0 * angle)
    idata, exact = (
        sample_chains(model, step=None, nuts_sampler="nutpie"),
        stats.nbinom.logpmf(4, 2, 0.5),
    )
    assert_estimate(log_evidence(idata, model, **OPTIONS), exact + log(3), 0.02)
    assert_estimate(log_evidence(idata, model, potentials=["extra"], **OPTIONS), exact, 0.02)


@slow
@pytest.mark.parametrize("prior", ["PolytopeUniform", "Flat", "transform"])
def test_prior_is_normalized_over_feasible_set(prior):
    with pm.Model() as model:
        if prior == "transform":
            transform = pm.distributions.transforms.ordered
            mu = pm.Normal("mu", shape=3, transform=transform, initval=[-1, 0, 1])
        elif prior == "Flat":
            constrain("box", abs(mu := pm.Flat("mu", shape=3)) <= 1)
        else:
            mu = PolytopeUniform("mu", Polytope(lb=-np.ones(3), ub=1))
        pm.Normal("y", mu, NOISE, observed=Y)
    exact = np.log(np.diff(stats.norm.cdf([[-1], [1]], Y, NOISE), axis=0) / 2).sum()
    exact = (
        UNCONSTRAINED_EVIDENCE + compute_exact_log_bayes_factor("ordered")
        if prior == "transform"
        else exact
    )
    assert_estimate(log_evidence(sample_chains(model), model, **OPTIONS), exact, 0.02)


@slow
def test_nonlinear_constraint_uses_recorded_data():
    with pm.Model() as model:
        constrain("ball", ((mu := pm.Normal("mu", shape=3)) ** 2).sum() <= pm.Data("size", 0.5))
        pm.Normal("y", mu, NOISE, observed=Y)
    idata = sample_chains(model)
    pm.set_data({"size": 9.0}, model=model)
    exact = stats.ncx2.logcdf(0.5 / SD**2, 3, MEAN @ MEAN / SD**2) - stats.chi2.logcdf(0.5, 3)
    with forbid_writes(model):
        assert_estimate(log_bayes_factor(idata, model, **OPTIONS), exact, 0.02)


def test_evidence_never_writes_to_model():
    with pm.Model() as model:
        constrain("floor", (mu := pm.Normal("mu")) >= pm.Data("lower", 0.0))
        pm.Normal("y", mu, NOISE, observed=pm.Data("data", Y[:1]))
    idata = sample_chains(model, 500)
    pm.set_data({"lower": 1.0, "data": Y}, model=model)
    with forbid_writes(model):
        evidence = log_evidence(idata, model, **OPTIONS)
        probability = log_prior_probability(model, **OPTIONS)
    marginal = stats.norm.logpdf(Y[0], 0, np.hypot(1, NOISE))
    assert_estimate(evidence, marginal + stats.norm.logsf(0, MEAN[0], SD) + log(2), 0.02)
    assert_estimate(probability, stats.norm.logsf(1), 0.02)


@slow
def test_many_linear_rows_with_nonlinear_constraint():
    angles = np.linspace(0, 2 * np.pi, 1000, endpoint=False)
    with pm.Model():
        x = pm.Normal("x", shape=3)
        constrain("c", np.c_[np.cos(angles), np.sin(angles)] @ x[:2] <= 1, x[2] ** 2 <= 1)
        estimate = log_prior_probability(**OPTIONS)
    assert_estimate(estimate, stats.chi2.logcdf(1, 2) + stats.chi2.logcdf(1, 1), 0.02)


def test_mismatched_traces_raise():
    idata = sample_chains(model := build_normal_means(order_means), 500)
    others = {
        "other observations": build_normal_means(order_means, y=Y + 0.1),
        "outside this model's constraints": build_normal_means(lambda mu: [pt.diff(mu) <= 0]),
        "differs from fresh draws": build_normal_means(order_means, prior_sd=0.3),
    }
    for message, other in others.items():
        with pytest.raises(ValueError, match=message):
            log_evidence(idata, other, **OPTIONS)
    with pytest.raises(ValueError, match="has not converged"):
        log_evidence(idata.isel(draw=slice(10)), model, **OPTIONS)
    with pytest.raises(TypeError, match="trace with a posterior"):
        log_evidence(model, idata)
    with model, pytest.raises(ValueError, match="lacks the free variable 'extra'"):
        pm.Normal("extra")
        log_evidence(idata)


@slow
def test_correct_trace_with_many_variables_is_accepted():
    """The reference, fitted to the trace, has a higher density on it than on new draws."""
    y = np.random.default_rng(0).normal(size=100)
    estimate = log_evidence(sample_chains(model := build_normal_means(y=y), 300), model, **OPTIONS)
    assert_estimate(estimate, stats.norm.logpdf(y, 0, np.hypot(1, NOISE)).sum(), 0.02)


def test_unsupported_models_raise():
    with pm.Model():
        constrain("c", pm.Flat("x") >= 0)
        with pytest.raises(ValueError, match=r"prior of \['x'\] is improper"):
            log_prior_probability()
        pm.Poisson("k", 1)
        with pytest.raises(ValueError, match=r"\['k'\] are discrete"):
            log_prior_probability()
    with pytest.raises(ValueError, match="no constraints to test"):
        log_prior_probability(build_normal_means())
    for relations in (HYPOTHESES["equal"], lambda mu: [mu[0] <= mu[1], mu[1] <= mu[0]]):
        with pytest.raises(ValueError, match="probability is zero"):
            log_prior_probability(build_normal_means(relations))


@slow
def test_separate_modes_raise():
    with pm.Model():
        x = pm.NormalMixture("x", [0.5, 0.5], [-3, 3], 0.1, shape=6, initval=np.zeros(6))
        constrain("rare", pm.Normal("z", 0 * x.sum()) >= 5)
        with pytest.raises(RuntimeError, match="separate modes"):
            log_prior_probability(**OPTIONS)


@slow
def test_evidence_and_prior_draws_use_the_billiard(monkeypatch):
    moves, run = [], Chain.run

    def record_move(chain, *arguments):
        moves.append(chain.kernel.manifold.is_billiard)
        return run(chain, *arguments)

    monkeypatch.setattr(Chain, "run", record_move)
    model = build_normal_means(order_means, y := np.linspace(-2, 2, 40))
    posteriors = [stats.norm(mean, SD) for mean in y / (1 + NOISE**2)]
    exact = compute_log_order_probability(posteriors, np.linspace(-6, 6, 19999)) + lgamma(41)
    exact += stats.norm.logpdf(y, 0, np.hypot(1, NOISE)).sum()
    assert_estimate(
        log_evidence(sample_chains(model, 500), model, **OPTIONS | {"error": 0.05}), exact, 0.05
    )
    assert any(moves)

    moves.clear()
    prior = pm.sample_prior_predictive(1000, model, ["mu"], random_seed=1).prior["mu"].values
    ranks = stats.beta(np.arange(1, 41), np.arange(40, 0, -1))
    assert_moments(stats.norm.cdf(prior), ranks.mean(), ranks.std())
    assert moves[-1]
