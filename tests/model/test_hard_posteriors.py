"""Posteriors with difficult geometry, sampled with default settings."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import special, stats

from pymc_geodesic import Polytope, PolytopeUniform, constrain
from pymc_geodesic.model.problem import Problem
from tests.model.oracles import REFERENCE_DRAWS, assert_matches, sample_chains, stack_draws
from tests.montecarlo import assert_converged, assert_mean, assert_moments

pytestmark = pytest.mark.slow


def assert_few_divergences(idata):
    assert idata.sample_stats.diverging.mean() <= 0.002


def test_singular_boundary_density_with_sharp_mode():
    with pm.Model() as model:
        sparse, sharp = (
            pm.Dirichlet("sparse", np.full(5, 0.3)),
            pm.Dirichlet("sharp", np.full(5, 200)),
        )
        gamma = pm.Gamma("gamma", 0.3, 1, shape=3)
        constrain("c", sparse[0] <= sparse[1], sharp <= 0.9, gamma <= 100)
    idata = sample_chains(model)
    exact = np.random.default_rng(0).dirichlet(np.full(5, 0.3), REFERENCE_DRAWS)
    exact = exact[exact[:, 0] < exact[:, 1]]
    assert_matches(stack_draws(idata, "sparse"), exact)
    # Logarithms show whether the chains sample the singularities at the boundary.
    assert_matches(np.log(stack_draws(idata, "sparse")), np.log(exact))
    assert_moments(
        np.log(stack_draws(idata, "gamma")), special.digamma(0.3), special.polygamma(1, 0.3) ** 0.5
    )
    assert_moments(stack_draws(idata, "sharp"), 0.2, stats.beta.std(200, 800))
    assert_converged(stack_draws(idata, "sharp", "gamma"))
    assert_few_divergences(idata)


def test_singular_potential_on_polytope_uniform():
    pairs = Polytope([[1, -1, 0, 0, 0], [0, 0, 0, -1, 1]], 0, np.ones(5), 1, lb=0)
    with pm.Model() as model:
        pm.Potential("singular", -0.7 * pt.log(PolytopeUniform("w", pairs)))
    exact = np.random.default_rng(0).dirichlet(np.full(5, 0.3), REFERENCE_DRAWS)
    assert_matches(
        np.log(stack_draws(sample_chains(model), "w")), np.log(exact[pairs.contains(exact)])
    )


def test_heavy_tails_on_cone():
    with pm.Model() as model:
        x = pm.StudentT("x", 3, shape=4)
        constrain("cone", x[0] >= 0, pt.diff(x) >= 0)
    idata = sample_chains(model)
    exact = np.sort(np.abs(np.random.default_rng(0).standard_t(3, (REFERENCE_DRAWS, 4))))
    assert_matches(np.log(stack_draws(idata, "x")), np.log(exact))
    assert_few_divergences(idata)


def test_heavy_tail_of_many_ordered_coordinates_keeps_barrier():
    with pm.Model() as model:
        x = pm.StudentT("x", 3, shape=30)
        constrain("cone", x[0] >= 0, pt.diff(x) >= 0)
    idata = sample_chains(model)
    assert not idata.sample_stats.billiard.any()
    for probability in (0.5, 0.1, 0.01):
        quantile = stats.t.isf((1 - (1 - probability) ** (1 / 30)) / 2, 3)
        assert_mean(stack_draws(idata, "x")[..., -1] > quantile, probability)


def test_every_chain_adapts_from_distant_start():
    """With unknown noise, trajectories alone would take the whole warm-up to reach the mode."""
    rng = np.random.default_rng(0)
    design, truth = rng.normal(size=(400, 30)), np.repeat([0.0, 30, 200], 10)
    with pm.Model() as model:
        x = pm.Normal("x", 0, 100, shape=30)
        constrain("rising", x[0] >= 0, pt.diff(x) >= 0)
        pm.Normal("y", design @ x, pm.HalfNormal("noise"), observed=rng.normal(design @ truth, 0.1))
    idata = sample_chains(model, 400, chains=12)
    assert idata.sample_stats.step_size.min() > 0.1
    assert_converged(stack_draws(idata, "x", "noise"))


def test_posterior_much_narrower_than_polytope():
    truth = np.array([0.1, 0.15, 0.3, 0.45])
    with pm.Model() as model:
        x = pm.Flat("x", shape=4)
        constrain("simplex", x >= 0, pt.eq(x.sum(), 1))
        pm.Normal("y", x, 1e-6, observed=truth)
    idata = sample_chains(model)
    assert_converged(stack_draws(idata, "x"))
    assert_moments(stack_draws(idata, "x"), truth, 1e-6 * np.sqrt(3 / 4))
    assert_few_divergences(idata)


def test_posterior_concentrated_at_vertex():
    y = -np.array([1.0, 2, 5, 10, 50])
    with pm.Model() as model:
        x = pm.Flat("x", shape=5)
        constrain("box", x >= 0, x <= 1)
        pm.Normal("y", x, 0.01, observed=y)
    idata = sample_chains(model)
    # A hundred standard deviations out, a normal's tail is exponential to one part in 5,000.
    assert_converged(stack_draws(idata, "x"))
    assert_moments(stack_draws(idata, "x"), 1e-4 / -y, 1e-4 / -y)
    assert_few_divergences(idata)


def test_noncentered_hierarchy_with_ordered_offsets():
    rng = np.random.default_rng(0)
    y = np.linspace(-1, 1, 3) + 0.7 * rng.normal(size=(3, 3))
    with pm.Model() as model:
        mean, scale = pm.Normal("mean"), pm.HalfNormal("scale")
        z = pm.Normal("z", shape=(3, 3))
        constrain("rising", pt.diff(z, axis=1) >= 0)
        pm.Normal("y", mean + scale * z, 1.0, observed=y)
    idata = sample_chains(model)
    mean, scale = rng.normal(size=(2, REFERENCE_DRAWS, 1))
    z = np.sort(rng.normal(size=(REFERENCE_DRAWS, 3, 3))).reshape(-1, 9)
    log_likelihood = -((mean + abs(scale) * z - y.ravel()) ** 2).sum(1) / 2
    assert_matches(
        stack_draws(idata, "mean", "scale", "z"), np.hstack([mean, abs(scale), z]), log_likelihood
    )
    assert_few_divergences(idata)


def test_unconstrained_model():
    """Eight schools, against quadrature over the scale."""
    y = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])
    sd = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])
    with pm.Model() as model:
        mu, tau = pm.Normal("mu", 0, 5), pm.HalfCauchy("tau", 5)
        pm.Normal("y", mu + tau * pm.Normal("z", shape=8), sd, observed=y)
    idata = sample_chains(model)
    grid = np.exp(np.linspace(-10, 6, 400))
    evidence = [stats.multivariate_normal.pdf(y, cov=np.diag(sd**2 + t**2) + 25) for t in grid]
    weights = evidence * stats.halfcauchy.pdf(grid, scale=5) * grid
    assert_converged(stack_draws(idata, "mu", "tau", "z"))
    assert_mean(np.log(stack_draws(idata, "tau")), np.average(np.log(grid), weights=weights))
    assert_few_divergences(idata)


@pytest.mark.parametrize("seed", range(4))
def test_heavy_tailed_scale_of_positive_normals(seed):
    with pm.Model() as model:
        constrain("positive", pm.Normal("x", 0, pm.HalfCauchy("tau", 1), shape=5) >= 0)
    idata = sample_chains(model, 4000, random_seed=seed)
    assert_converged(stack_draws(idata, "tau", "x"), min_ess=2000)
    for probability in (0.05, 0.95, 0.99):
        assert_mean(stack_draws(idata, "tau") < stats.halfcauchy.ppf(probability), probability)


@pytest.mark.parametrize("prior_mean", [0.1, 0], ids=["valid origin", "no gradient there"])
def test_initial_points_avoid_unstable_recurrence(prior_mean):
    """A moving average of order 1, whose errors grow without bound beyond ``|theta| = 1``."""
    noise = np.random.default_rng(0).normal(size=201)
    lags = np.subtract.outer(np.arange(200), np.arange(200))
    y = noise[1:] + 0.3 * noise[:-1]
    with pm.Model() as model:
        theta = pm.Normal("theta", prior_mean, 2)
        powers = pt.concatenate([[1.0], pt.cumprod(pt.full(199, -theta))])
        errors = np.where(lags >= 0, y[lags], 0) @ powers
        pm.Potential("y", pm.logp(pm.Normal.dist(0, pm.HalfCauchy("sigma", 2.5)), errors))
    problem = Problem(model)
    starts = [problem.create_chain(rng, 100).x for rng in np.random.default_rng(0).spawn(100)]
    assert np.abs(starts)[:, 0].max() < 1.1
    assert np.std(starts, axis=0).min() > 0.1


def test_sparse_bounded_weights_with_sharp_likelihood():
    rng = np.random.default_rng(0)
    design, truth = rng.normal(size=(200, 50)), np.r_[np.full(5, 0.2), np.zeros(45)]
    with pm.Model() as model:
        w = pm.Dirichlet("w", np.full(50, 0.1))
        constrain("cap", w <= 0.3)
        pm.Normal("y", design @ w, 0.01, observed=rng.normal(design @ truth, 0.01))
    idata = sample_chains(model)
    assert_converged(stack_draws(idata, "w"))
    assert_few_divergences(idata)


def test_weights_spanning_hundreds_of_orders_of_magnitude():
    with pm.Model() as model:
        constrain("cap", pm.Dirichlet("w", np.full(4, 0.02)) <= 2)
    idata = sample_chains(model)
    logs = np.log(stack_draws(idata, "w"))
    assert_mean(logs, special.digamma(0.02) - special.digamma(0.08))
    assert_mean(logs < np.log(1e-100), stats.beta.cdf(1e-100, 0.02, 0.06))
    assert logs.min() < np.log(1e-160)
    np.testing.assert_allclose(np.log(idata.sample_stats.min_slack), logs.min(axis=2), atol=1e-6)
    assert idata.sample_stats.diverging.mean() < 5e-4
