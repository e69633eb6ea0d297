"""Sets with several connected components, under default settings, against exact answers."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import special, stats

from pymc_geodesic import GeodesicWalk, constrain, find_MAP, log_bayes_factor, log_evidence
from pymc_geodesic.adaptation.jumps import find_reflections
from pymc_geodesic.sampling.convergence import assess_convergence
from tests.model.oracles import REFERENCE_DRAWS, assert_matches, sample_chains, stack_draws
from tests.montecarlo import assert_converged, assert_estimate, assert_mean

pytestmark = pytest.mark.slow
GRID = np.linspace(-60, 60, 1_200_001)


def compute_outside_probability(mean, deviation, radius):
    return stats.norm.sf(radius, mean, deviation) + stats.norm.cdf(-radius, mean, deviation)


def assert_matches_quadrature(draws, is_feasible, mean, deviation):
    """Assert that each coordinate is this Gaussian, restricted to the feasible points of `GRID`."""
    grid = GRID[is_feasible]
    weights = special.softmax(stats.norm.logpdf(grid, mean, deviation))
    assert_converged(draws)
    assert_mean(draws, weights @ grid)
    if (probability := weights @ (grid > 0)) > 1e-3:
        assert_mean(draws > 0, probability)


@pytest.fixture(scope="module")
def square_model():
    with pm.Model() as model:
        x = pm.Normal("x", 2, 2)
        constrain("c", x**2 >= 1)
        pm.Normal("y", x, 0.5, observed=-3.0)
        return model, GeodesicWalk()


def test_data_choose_component_on_every_seed(square_model):
    model, step = square_model
    for seed in range(10):
        draws = stack_draws(sample_chains(model, 1000, step=step, random_seed=seed), "x")
        assert_matches_quadrature(draws, GRID**2 >= 1, -46 / 17, 4.25**-0.5)


def test_chain_leaves_low_mass_initial_component(square_model):
    model, step = square_model
    assert stack_draws(sample_chains(model, 200, step=step, initvals={"x": 1.5}), "x").max() < -1


def test_bayes_factor_counts_both_components(square_model):
    model, step = square_model
    posterior, prior = (
        compute_outside_probability(*parameters, 1)
        for parameters in ((-46 / 17, 4.25**-0.5), (2, 2))
    )
    estimate = log_bayes_factor(
        sample_chains(model, step=step), model, random_seed=1, progressbar=False
    )
    assert_estimate(estimate, np.log(posterior / prior), 0.05)


def test_product_constraint_on_every_seed_and_at_mode():
    with pm.Model() as model:
        a, b = pm.Normal("a", 1), pm.Normal("b", 1)
        constrain("c", a * b >= 1)
        pm.Normal("y", a + b, 1, observed=-4.0)
        step = GeodesicWalk()
    covariance = np.linalg.inv([[2, 1], [1, 2]])
    exact = np.random.default_rng(0).multivariate_normal([-1, -1], covariance, REFERENCE_DRAWS)
    for seed in range(10):
        draws = stack_draws(sample_chains(model, 1000, step=step, random_seed=seed), "a", "b")
        assert_matches(draws, exact[exact.prod(axis=1) >= 1])
    np.testing.assert_allclose(list(find_MAP(model).values()), -1, atol=1e-6)
    np.testing.assert_allclose(list(find_MAP(model, start={"a": 2, "b": 2}).values()), 1, atol=1e-6)


@pytest.mark.parametrize("is_potential", [False, True])
def test_absolute_value_on_every_seed(is_potential):
    radius = 0.1 if is_potential else 1
    with pm.Model() as model:
        x = pm.Normal("x", 0.5)
        if is_potential:
            pm.Potential("c", pt.switch(abs(x) < radius, -np.inf, 0))
        else:
            constrain("c", abs(x) >= radius)
        step = GeodesicWalk()
    for seed in range(10):
        draws = stack_draws(sample_chains(model, 500, step=step, random_seed=seed), "x")
        assert_matches_quadrature(draws, abs(GRID) >= radius, 0.5, 1)


@pytest.mark.parametrize(
    ("condition", "mean", "deviation", "size"),
    [
        pytest.param(lambda x: x**2 >= 1, 0.5, 1, 20, id="a million components"),
        pytest.param(lambda x: x**2 >= 400, 0.02, 1, 1, id="a gap of 40 deviations"),
        pytest.param(lambda x: x**2 >= 0, 0.5, 1, 10, id="ten gaps of no width"),
        pytest.param(lambda x: np.sin(x) >= 0.5, 3, 8, 1, id="periodic"),
        pytest.param(lambda x: (x < -2) | (x > 2), 0.1, 1, 1, id="alternatives"),
    ],
)
def test_components_get_exact_weights(condition, mean, deviation, size):
    with pm.Model() as model:
        x = pm.Normal("x", mean, deviation, shape=size)
        pm.Potential("c", pt.switch(condition(x), 0, -np.inf))
    assert_matches_quadrature(
        stack_draws(sample_chains(model, 1000), "x"), condition(GRID), mean, deviation
    )


def test_components_off_the_gradient_are_found_on_every_seed():
    with pm.Model() as model:
        x = pm.Normal("x", 0.3, shape=3)
        constrain("c", x[0] * x[1] * x[2] >= 1)
        step = GeodesicWalk()
    exact = np.random.default_rng(0).normal(0.3, size=(REFERENCE_DRAWS, 3))
    for seed in range(4):
        draws = stack_draws(sample_chains(model, 500, step=step, random_seed=seed), "x")
        assert_matches(draws, exact[exact.prod(axis=1) >= 1])


def test_draws_do_not_depend_on_cores(square_model):
    model, step = square_model
    first, second = (
        stack_draws(sample_chains(model, 50, step=step, chains=2, cores=n), "x") for n in (1, 2)
    )
    np.testing.assert_array_equal(first, second)


def test_unconnected_components_are_reported():
    with pm.Model() as model:
        constrain("c", (x := pm.Normal("x")) ** 2 >= 1)
        pm.Normal("z", 0, pt.exp(1.5 * pt.tanh(5 * x)), shape=30)
        step = GeodesicWalk()
    for seed in range(3):
        draws = stack_draws(
            sample_chains(model, 200, tune=300, step=step, chains=2, random_seed=seed), "x"
        )
        assert assess_convergence(draws).r_hat > 1.5
    one_sided = sample_chains(model, 500, step=step, initvals={"x": 1.5})
    with pytest.raises(RuntimeError, match="components of its set that are too far apart"):
        log_evidence(one_sided, model, random_seed=1, progressbar=False)


def test_convex_set_runs_no_search():
    with pm.Model() as model:
        constrain("ball", (pm.Normal("x", shape=3) ** 2).sum() <= 1)
        step = GeodesicWalk()
    # A callback selects PyMC's loop, which leaves the last chain in the step.
    sample_chains(model, 10, tune=50, step=step, callback=lambda trace, draw: None)
    assert step.problem.nonconvexity is None
    assert step.chain_state[0].jumps is None


def test_overflow_in_correlation_is_not_gap(monkeypatch):
    with pm.Model():
        sd_dist = pm.HalfNormal.dist(shape=4)
        chol, correlation, _ = pm.LKJCholeskyCov("L", n=4, eta=2, sd_dist=sd_dist)
        y = np.random.default_rng(0).multivariate_normal(np.zeros(4), 0.2 + 0.8 * np.eye(4), 40)
        pm.MvNormal("y", np.zeros(4), chol=chol, observed=y)
        constrain("positive", correlation[np.triu_indices(4, 1)] >= 0)
        problem = GeodesicWalk().problem
    reflections = []
    monkeypatch.setattr(
        "pymc_geodesic.sampling.components.find_reflections",
        lambda *arguments: reflections.extend(find_reflections(*arguments)) or [],
    )
    assert problem.find_components(np.random.default_rng(1)) is None
    assert reflections == []
