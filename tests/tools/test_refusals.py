"""A tool that does not support constraints raises an error that names an alternative."""

from importlib import import_module

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from pymc.model.transform.optimization import freeze_model

from pymc_geodesic import GeodesicWalk, Polytope, PolytopeUniform, constrain, find_MAP, summary
from pymc_geodesic.model import read_region
from tests.model.oracles import assert_matches, sample_chains, stack_draws
from tests.tools.regression import build_regression, draw_exact_posterior


def build_uniform():
    with pm.Model() as model:
        PolytopeUniform("x", Polytope(A_eq=[1, 1, 1], b_eq=1, lb=0))
    return model


def compute_gradient_directly():
    model = pm.modelcontext(None)
    return pt.grad(pm.pytensorf.rewrite_pregrad(model.logp()), model.value_vars)


TOOLS = {
    "find_MAP": (pm.find_MAP, r"pymc_geodesic\.find_MAP"),
    "Powell": (lambda: pm.find_MAP(method="Powell"), r"pymc_geodesic\.find_MAP"),
    "ADVI": (pm.fit, "unconstrain"),
    "SVGD": (lambda: pm.fit(method="svgd"), "unconstrain"),
    "SMC": (lambda: pm.sample_smc(cores=1), "log_bayes_factor"),
    "nuts_sampler": (lambda: pm.sample(nuts_sampler="nutpie"), "Omit `nuts_sampler`"),
    "nutpie": (
        lambda: import_module("nutpie").compile_pymc_model(pm.modelcontext(None)),
        "unconstrain",
    ),
    "a gradient": (lambda: pm.modelcontext(None).dlogp(), "unconstrain"),
    "an unknown tool": (compute_gradient_directly, "unconstrain"),
}


def build_frozen():
    return freeze_model(build_regression())


@pytest.mark.parametrize(
    "build_model",
    [build_regression, build_uniform, lambda: build_regression().copy(), build_frozen],
)
@pytest.mark.parametrize("tool", TOOLS)
def test_unsupported_tool_raises(tool, build_model):
    run_tool, message = TOOLS[tool]
    with build_model(), pytest.raises(ValueError, match=message):
        run_tool()


@pytest.mark.parametrize("build_model", [build_regression, build_frozen])
def test_gradient_raises_after_step_assignment(build_model):
    with build_model() as model:
        pm.sampling.mcmc.assign_step_methods(model)
        with pytest.raises(ValueError, match="unconstrain"):
            pt.grad(model.logp(), model.value_vars)
        for tool in ("find_MAP", "SMC"):
            with pytest.raises(ValueError, match=TOOLS[tool][1]):
                TOOLS[tool][0]()


def test_frozen_model_enforces_constraints():
    model = build_frozen()
    idata = sample_chains(model, step=None)
    assert_matches(stack_draws(idata, "b"), draw_exact_posterior())
    assert set(summary(idata, model)["status"]) == {"ok"}
    assert pm.sample_prior_predictive(model=model, random_seed=1).prior["b"].min() >= 0
    np.testing.assert_allclose(find_MAP(model)["b"], find_MAP(build_regression())["b"], atol=1e-8)
    with pytest.raises(TypeError, match="before `freeze_model`"):
        constrain("late", model["b"] <= 1, model=model)


def test_all_initial_points_are_checked():
    initial_values = [{"b": sign * np.ones(3)} for sign in (1, -1, 1)]
    with build_regression(), pytest.raises(ValueError, match=r"outside 'signs' in chains \[1\]"):
        pm.sample(step=pm.Slice(), initvals=initial_values, chains=3)


def test_model_without_declared_constraints_is_unaffected():
    with pm.Model():
        x = pm.Normal("x", 2)
        pm.Potential("bound", pt.switch(x >= 0, 0, -np.inf))
        assert pm.find_MAP(progressbar=False)["x"] == pytest.approx(2)
        with pytest.warns(UserWarning, match="Potentials") as caught:
            prior = pm.sample_prior_predictive(random_seed=1)
        assert prior.prior["x"].min() < 0 and caught[0].filename == __file__
        with pytest.raises(ValueError, match="nuts"):
            pm.sample(step=pm.Metropolis(), target_accept=0.9)


@pytest.mark.parametrize("build_model", [lambda: build_regression(equality=True), build_uniform])
def test_other_step_rejects_equality(build_model):
    with build_model(), pytest.raises(ValueError, match="never move along the equality"):
        pm.sample(step=pm.Metropolis())


@pytest.mark.slow
def test_other_step_requires_feasible_initial_point():
    with build_regression() as model:
        step = pm.Slice()
        with pytest.raises(ValueError, match="start outside 'signs'"):
            pm.sample(step=step, initvals={"b": -np.ones(3)})
    idata = sample_chains(model, step=step, initvals={"b": np.ones(3)})
    assert_matches(stack_draws(idata, "b"), draw_exact_posterior())


@pytest.mark.parametrize("is_given", [False, True])
def test_target_accept_reaches_geodesic_step(is_given):
    model = build_regression()
    step = GeodesicWalk(model=model) if is_given else None
    for options, target in (({"target_accept": 0.98}, 0.98), ({}, 0.8)):
        actual = sample_chains(model, 100, step=step, **options)
        expected = sample_chains(model, 100, step=GeodesicWalk(model=model, target_accept=target))
        np.testing.assert_array_equal(stack_draws(actual, "b"), stack_draws(expected, "b"))


@pytest.mark.slow
def test_target_accept_overrides_explicit_nuts_for_one_run():
    with pm.Model() as model:
        constrain("c", (x := pm.Normal("x", shape=3)) >= 0)
        steps = [pm.NUTS([pm.Normal("z", shape=10)], target_accept=0.6), GeodesicWalk([x])]
    overridden, restored = (
        sample_chains(model, 300, step=steps, **options)
        for options in ({"target_accept": 0.98}, {})
    )
    assert overridden.sample_stats["acceptance_rate"].mean() > 0.96
    assert restored.sample_stats["acceptance_rate"].mean() < 0.75


@pytest.mark.slow
def test_target_accept_reaches_geodesic_step_in_compound():
    with pm.Model() as model:
        constrain("c", (x := pm.Normal("x", shape=3)) >= 0)
        pm.Bernoulli("k", 0.5)
    stats = sample_chains(
        model, 500, step=GeodesicWalk([x], model=model), target_accept=0.98
    ).sample_stats
    assert stats["acceptance_rate"].mean() > 0.96


@pytest.mark.filterwarnings("error")
def test_mixtures_cause_no_transform_warning():
    with pm.Model() as model:
        constrain("c", (rate := pm.Normal("rate")) >= 1)
        pm.HurdleGamma("y", 0.5, 2, rate, observed=[0, 1.5])
        components = [pm.Normal.dist(), pm.Exponential.dist(1)]
        pm.Mixture("z", [0.5, 0.5], components, default_transform=None)
    assert read_region(model).constraints.ub_names == ["c"]


def test_uniform_mixture_component_raises():
    components = [PolytopeUniform.dist(Polytope(lb=[0, 0], ub=side)) for side in (1, 2)]
    with pytest.raises(ValueError, match="bias the weights"):
        pm.logp(pm.Mixture.dist([0.5, 0.5], components), np.ones(2))
