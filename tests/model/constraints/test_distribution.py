"""Sampling, log-density and forward draws of `PolytopeUniform`."""

import numpy as np
import pymc as pm
import pytest
from scipy import stats

from pymc_geodesic import GeodesicWalk, Polytope, PolytopeUniform, constrain
from pymc_geodesic.model.graph.evaluation import evaluate_graph
from tests.model.oracles import sample_chains, stack_draws
from tests.montecarlo import assert_converged, assert_mean, assert_moments

SIMPLEX = Polytope(A_eq=np.ones(4), b_eq=1, lb=0)
MARGINAL = stats.beta(1, 3)


def test_single_variable_skips_density_and_presolve():
    with pm.Model() as model:
        PolytopeUniform("w", SIMPLEX)
        step = GeodesicWalk()
    assert step.problem.build_factory().density is None and step.problem.reduced is SIMPLEX.reduced
    idata = sample_chains(model, step=None)
    assert_converged(stack_draws(idata, "w"))
    assert_moments(stack_draws(idata, "w"), MARGINAL.mean(), MARGINAL.std())
    assert (idata.sample_stats.lp == 0).all()


def test_batch_with_additional_constraint():
    with pm.Model() as model:
        w = PolytopeUniform("w", SIMPLEX, shape=(2, 4))
        constrain("increasing", w[0, :-1] <= w[0, 1:])
    w = sample_chains(model, step=None).posterior.w.values
    assert_mean(w[:, :, 0], np.cumsum(1 / np.arange(4, 0, -1)) / 4)
    assert_moments(w[:, :, 1], MARGINAL.mean(), MARGINAL.std())


def test_single_point_polytope():
    with pm.Model() as model:
        PolytopeUniform("w", point := Polytope(A_eq=[1, 1], b_eq=2, ub=1))
    assert (stack_draws(sample_chains(model, 5, tune=5), "w") == 1).all()
    assert (evaluate_graph([PolytopeUniform.dist(point)])[0] == 1).all()


def test_uniform_prior_has_constant_density():
    with pm.Model() as model:
        constrain("c", pm.Uniform("x", 0, 2, shape=2).sum() <= 1)
        step = GeodesicWalk()
    assert step.problem.build_factory().density is None
    _, (statistics,) = step.step(model.initial_point())
    assert step.problem.density.constant == pytest.approx(-np.log(4)) and np.isfinite(
        statistics["lp"]
    )


def test_log_density():
    points = [[0.1, 0.2, 0.3, 0.4], [0.1, 0.2, 0.3, 0.5], [-0.1, 0.4, 0.3, 0.4]]
    (actual,) = evaluate_graph([pm.logp(PolytopeUniform.dist(SIMPLEX), points)])
    assert list(actual) == [0, -np.inf, -np.inf]


def test_forward_draws_are_uniform_independent_and_seeded():
    w = PolytopeUniform.dist(SIMPLEX, size=2)
    draws = pm.draw(w, 1000, random_seed=1)
    assert SIMPLEX.contains(draws).all()
    assert_moments(draws[None], MARGINAL.mean(), MARGINAL.std())
    centred = draws - 0.25
    assert_mean((centred[:, 0] * centred[:, 1])[None], 0.0)
    assert_mean((centred[1:] * centred[:-1])[None], 0.0)
    np.testing.assert_array_equal(draws[:3], pm.draw(w, 3, random_seed=1))
