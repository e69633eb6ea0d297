"""`unconstrain` preserves the posterior, for every inference tool."""

import gc
import warnings

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest

from pymc_geodesic import Polytope, PolytopeUniform, constrain, unconstrain
from tests.model.oracles import (
    assert_matches,
    draw_regression_posterior,
    sample_chains,
    stack_draws,
)
from tests.montecarlo import assert_converged, assert_moments
from tests.tools.regression import X, Y, assert_approximates, build_regression, draw_exact_posterior


def sample_nuts(model, **options):
    return sample_chains(model, step=None, nuts_sampler="pymc", **options)


def test_nuts_with_equality():
    idata = sample_nuts(unconstrained := unconstrain(build_regression(equality=True)))
    assert [rv.name for rv in unconstrained.free_RVs] == ["unconstrained"]
    assert list(idata.posterior["b"].coords["term"]) == ["a", "b", "c"]
    assert_matches(stack_draws(idata, "b"), draw_exact_posterior(equality=True))


@pytest.mark.slow
@pytest.mark.parametrize("pilot", [True, False])
def test_threaded_nutpie_with_joint_constraints(pilot):
    import nutpie

    with pm.Model() as model:
        b, noise = pm.Normal("b", shape=3), pm.HalfNormal("noise")
        constrain("c", pt.diff(b) >= 0, b[2] <= noise)
        pm.Normal("y", X @ b, noise, observed=Y)
    compiled = nutpie.compile_pymc_model(unconstrain(model, pilot=pilot))
    gc.collect()
    idata = nutpie.sample(compiled, draws=3000, chains=4, cores=4, seed=1, progress_bar=False)
    exact = draw_regression_posterior(X, Y, 1)
    assert_matches(stack_draws(idata, "b", "noise"), exact[(np.diff(exact) >= 0).all(axis=1)])


@pytest.mark.slow
def test_other_variables_and_potentials_are_kept_in_spawned_workers():
    with pm.Model() as model:
        mu, k = pm.Normal("mu", initval=0.3), pm.Bernoulli("k", 0.3)
        x, scale = pm.Normal("x", mu), pm.HalfNormal("scale")
        pm.Deterministic("twice", 2 * x)
        pm.Potential("tilt", pt.switch(x >= 0, -(scale**2) / 2 + 0 * k, -np.inf))
        PolytopeUniform("w", Polytope(A_eq=[1, 1, 1], b_eq=1, lb=0))
    idata = sample_nuts(unconstrain(model), cores=2, mp_ctx="spawn")
    np.testing.assert_allclose(stack_draws(idata, "twice"), 2 * stack_draws(idata, "x"))
    assert_moments(stack_draws(idata, "mu"), np.pi**-0.5, np.sqrt(1 - 1 / np.pi))
    assert_moments(stack_draws(idata, "scale"), np.pi**-0.5, np.sqrt(0.5 - 1 / np.pi))
    assert_moments(stack_draws(idata, "w"), 1 / 3, 18**-0.5)


@pytest.mark.slow
@pytest.mark.parametrize("equality", [False, True])
def test_advi(equality):
    with unconstrain(build_regression(equality)):
        approximation = pm.fit(random_seed=1, progressbar=False)
        assert_approximates(
            approximation.sample(4000, random_seed=1).posterior["b"].values, equality
        )


@pytest.mark.slow
def test_advi_with_minibatches():
    with pm.Model() as model:
        constrain("signs", (b := pm.Normal("b", shape=3)) >= 0)
        rows, observed = pm.Minibatch(X, Y, batch_size=10)
        pm.Normal("y", rows @ b, 1, observed=observed, total_size=len(Y))
    with unconstrain(model):
        idata = pm.fit(40_000, random_seed=1, progressbar=False).sample(4000, random_seed=1)
    draws, exact = idata.posterior["b"].values[0], draw_exact_posterior()
    assert draws.min() >= 0
    np.testing.assert_array_less(abs(draws.mean(0) - exact.mean(0)), 0.5 * exact.std(0))


@pytest.mark.slow
def test_hessian_matches_finite_differences():
    unconstrained = unconstrain(build_regression(equality=True), pilot=False)
    gradient, z = unconstrained.compile_dlogp(), np.array([0.3, -0.5])

    def compute_gradient(z):
        return gradient({"unconstrained": z})

    expected = [
        (compute_gradient(z + h) - compute_gradient(z - h)) / 2e-5 for h in 1e-5 * np.eye(2)
    ]
    actual = unconstrained.compile_d2logp(negate_output=False)({"unconstrained": z})
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-7)


@pytest.mark.slow
def test_new_predictors_work_and_new_bounds_raise():
    unconstrained = unconstrain(model := build_regression(), pilot=False)
    idata, logp = sample_nuts(unconstrained, draws=200, chains=2), unconstrained.compile_logp()
    pm.set_data({"X": 100 * X}, model=unconstrained)
    assert np.array_equal(model["X"].get_value(), X)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The effect of Potentials")
        predicted = pm.sample_posterior_predictive(
            idata, unconstrained, random_seed=1, progressbar=False
        )
    residuals = predicted.posterior_predictive["y"].values - stack_draws(idata, "b") @ (100 * X.T)
    assert_moments(residuals, 0, 1)
    pm.set_data({"floor": 0.1}, model=unconstrained)
    with pytest.raises(ValueError, match="'floor', which has changed"):
        logp(unconstrained.initial_point())
    with pytest.raises(ValueError, match="original model"), pytest.warns(UserWarning):
        pm.sample_prior_predictive(model=unconstrained)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["convex", "inequalities", "fluxes"])
def test_nuts_converges_on_general_polytopes(name):
    from cobra.io import load_model

    from benchmarks import polytopes, posteriors

    if name == "fluxes":
        c = Polytope.from_cobra(load_model("textbook")).constraints
        raw = polytopes.RawPolytope(c.A_ub, c.b_ub, c.A_eq, c.b_eq, c.lb, c.ub)
        posterior = posteriors.build_flux_posterior(raw, 10)
    else:
        posterior = (
            posteriors.build_convex_curve(30)
            if name == "convex"
            else posteriors.build_dense_regression(20)
        )
    model = posterior.build_constrained_model()
    idata = sample_chains(unconstrain(model), step=None, nuts_sampler="nutpie")
    expected = stack_draws(sample_chains(model, 10_000), "x")
    is_varying = np.ptp(expected, axis=(0, 1)) > 1e-6
    assert_converged(draws := stack_draws(idata, "x")[..., is_varying])
    assert_matches(draws, np.concatenate(expected[:, ::4, is_varying]))


def test_nonlinear_constraint_raises():
    with pm.Model():
        constrain("ball", (pm.Normal("x", shape=2) ** 2).sum() <= 1)
        with pytest.raises(ValueError, match=r"\['ball'\] are nonlinear"):
            unconstrain()


def test_single_point_and_model_without_constraints():
    with pm.Model() as model:
        x, _ = pm.Normal("x"), pm.HalfNormal("s")
        assert [rv.name for rv in unconstrain().free_RVs] == ["x", "s"]
        constrain("fixed", pt.eq(x, 2))
    assert unconstrain(model)["x"].eval() == 2
