"""Alternatives, complements, steps and stationarity against exact answers."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import stats

from pymc_geodesic import (
    GeodesicWalk,
    constrain,
    find_MAP,
    is_stationary,
    log_bayes_factor,
    pressed_constraints,
    sample_prior_predictive,
    slacks,
    summary,
    unconstrain,
)
from pymc_geodesic.common.errors import NoValidPointError
from pymc_geodesic.model.problem import Problem
from tests.model.oracles import (
    REFERENCE_DRAWS,
    assert_matches,
    compute_spectral_radius,
    sample_chains,
    stack_draws,
)
from tests.montecarlo import assert_converged, assert_estimate, assert_mean, assert_moments

ORDERED_DATA = np.array([-0.9, 0.1, 1.3])
SIGNS = np.array([[1, -1, 1], [1, 1, -1], [-1, 1, 1]])


def draw_normals(*shape):
    return np.random.default_rng(0).normal(size=(REFERENCE_DRAWS, *shape))


def sample_defaults(model, max_divergent_fraction=0.005, **options):
    idata = sample_chains(model, 1000, **{"step": None} | options)
    assert idata.sample_stats.diverging.mean() <= max_divergent_fraction
    return idata


@pytest.fixture(scope="module")
def complement():
    """The posterior without the constraint is ``N(0.8 * y, 0.2)``."""
    with pm.Model() as model:
        mu = pm.Normal("mu", shape=3)
        constrain("unordered", ~pt.all(pt.diff(mu) > 0))
        pm.Normal("y", mu, 0.5, observed=ORDERED_DATA)
    exact = 0.8 * ORDERED_DATA + 0.2**0.5 * draw_normals(3)
    return model, sample_defaults(model, 0), exact[~np.all(np.diff(exact) > 0, axis=1)]


def test_complement_of_ordering(complement):
    _, idata, exact = complement
    assert_matches(stack_draws(idata, "mu"), exact)
    assert not idata.sample_stats.invalid_logp.any()


def test_diagnostics_report_slack_of_condition(complement):
    model, idata, _ = complement
    expected = (-np.diff(idata.posterior["mu"].values)).max(axis=-1)
    np.testing.assert_allclose(slacks(idata, model).posterior["unordered"], expected)
    assert summary(idata, model).loc["slack of unordered", "status"] == "ok"
    assert pressed_constraints(idata, model).loc["unordered", "status"] == "pressed"


def test_prior_draws_meet_condition(complement):
    prior = sample_prior_predictive(2000, complement[0], random_seed=1).prior["mu"].values
    assert not np.all(np.diff(prior) > 0, axis=-1).any()
    assert_mean(np.all(np.diff(prior) < 0, axis=-1), 1 / 5)


def test_unconstrain_refuses_condition_by_name(complement):
    with pytest.raises(ValueError, match=r"\['unordered'\] are nonlinear"):
        unconstrain(complement[0])


def test_mode_of_complement_is_on_nearest_face(complement):
    expected = 0.8 * np.array([-0.4, -0.4, 1.3])
    np.testing.assert_allclose(find_MAP(complement[0])["mu"], expected, atol=1e-6)


@pytest.mark.slow
def test_bayes_factor_of_complement(complement):
    model, idata, exact = complement
    estimate = log_bayes_factor(idata, model, random_seed=1, progressbar=False)
    assert_estimate(estimate, np.log(len(exact) / REFERENCE_DRAWS / (5 / 6)), 0.05)


@pytest.mark.slow
def test_complement_with_little_mass_weighs_its_faces():
    """Each face is over four deviations away, and their intersection has no appreciable mass."""
    mean = np.array([0, 6, 12.3])
    with pm.Model() as model:
        constrain("c", ~pt.all(pt.diff(pm.Normal("x", mean)) > 0))
    draws = stack_draws(sample_defaults(model, 0), "x")
    masses = stats.norm.sf(np.diff(mean) / 2**0.5)
    assert_converged(draws)
    assert_mean(np.diff(draws) < 0, masses / masses.sum())


@pytest.mark.slow
@pytest.mark.parametrize("relation", [lambda x: abs(x) > 0.5, lambda x: (x < -0.5) | (x > 0.5)])
def test_effect_outside_interval(relation):
    with pm.Model() as model:
        constrain("large", relation(effect := pm.Normal("effect")))
        pm.Normal("y", effect, 0.5, observed=0.15)
    idata, exact = sample_defaults(model), 0.12 + 0.2**0.5 * draw_normals(1)
    assert_matches(stack_draws(idata, "effect"), exact[abs(exact[:, 0]) > 0.5])
    assert_estimate(log_bayes_factor(idata, model, random_seed=1, progressbar=False), -0.788, 0.05)


def test_parallel_fluxes_do_not_oppose_each_other():
    """The set is two triangles that touch at the origin, with legs of 8 and of 5."""
    with pm.Model() as model:
        v, uptake = pm.Uniform("v", -10, 10, shape=2), pm.Uniform("uptake", -5, 8)
        constrain("balance", pt.eq(v.sum(), uptake))
        constrain("loopless", pt.all(v >= 0) | pt.all(v <= 0))
    draws, forward = stack_draws(sample_defaults(model), "v"), 64 / 89
    assert np.all(draws.prod(axis=-1) >= 0)
    assert_converged(draws)
    assert_mean(draws > 0, forward)
    assert_mean(draws, (8 * forward - 5 * (1 - forward)) / 3)
    assert_mean(draws**2, (64 * forward + 25 * (1 - forward)) / 6)


@pytest.mark.slow
@pytest.mark.parametrize("units", [1, 1e6])
def test_steps_in_potential(units):
    with pm.Model() as model:
        x, y = pm.Normal("x", 0.3 * units, 3 * units), pm.Normal("y")
        is_allowed = pt.eq(pt.floor(x / units) % 2, 0) & ((x > units) | (y > 1))
        pm.Potential("c", pt.switch(is_allowed, 0, -np.inf))
    exact = draw_normals(2) * [3, 1] + [0.3, 0]
    exact = exact[(np.floor(exact[:, 0]) % 2 == 0) & np.any(exact > 1, axis=1)]
    idata = sample_defaults(model, 0, step=GeodesicWalk(model=model))
    assert_matches(stack_draws(idata, "x", "y") / [units, 1], exact)


@pytest.mark.slow
def test_eigenvalues_without_gradient():
    with pm.Model() as model:
        constrain("c", abs(pt.linalg.eig(pm.Normal("F", shape=(2, 2)))[0]) < 1)
    exact = draw_normals(1, 2, 2)
    exact = exact[compute_spectral_radius(exact) < 1].reshape(-1, 4)
    assert_matches(stack_draws(sample_defaults(model, 0), "F"), exact)


@pytest.mark.slow
def test_condition_beside_barrier_guards_density():
    with pm.Model() as model:
        x = pm.Normal("x", shape=2)
        constrain("c", (x**2).sum() <= 4, (x[0] > 0.5) | (x[0] < -1))
        pm.Potential("p", pt.log((x[0] - 0.5) * (x[0] + 1) + 0.2))
    exact = draw_normals(2)
    exact = exact[((exact**2).sum(axis=1) <= 4) & (abs(exact[:, 0] + 0.25) > 0.75)]
    log_weights = np.log((exact[:, 0] - 0.5) * (exact[:, 0] + 1) + 0.2)
    assert_matches(stack_draws(sample_defaults(model), "x"), exact, log_weights)


@pytest.fixture(scope="module")
def remote_model():
    with pm.Model() as model:
        x, bound = pm.Normal("x", shape=20), pm.Data("bound", 20.0)
        pm.HalfNormal("scale")
        constrain("count", (x > 0).sum() >= bound)
        constrain("remote", (x[:3] > 1000) | (x[:3] < -1e5))
    return model, Problem(model)


def test_start_is_found_in_remote_set(remote_model):
    _, problem = remote_model
    for rng in np.random.default_rng(0).spawn(4):
        x = problem.initialize(problem.build_factory(), rng).x
        assert np.all(x[:20] > 0) and np.all(x[:3] > 1000)


@pytest.mark.slow
def test_unsatisfiable_condition_is_named(remote_model):
    model, problem = remote_model
    model.set_data("bound", 21.0)
    problem.sync_with_model()
    with pytest.raises(NoValidPointError, match=r"constraints: \['count'\]"):
        problem.initialize(problem.build_factory(), np.random.default_rng(0))
    model.set_data("bound", 20.0)
    problem.sync_with_model()


@pytest.mark.slow
def test_mode_at_corner_of_alternative():
    with pm.Model() as model:
        x = pm.Normal("x", [-1, -0.5, 0.2])
        constrain("c", pt.all(x[:2] >= 0) | (x[2] ** 2 > 9))
    np.testing.assert_allclose(find_MAP(model)["x"], [0, 0, 0.2], atol=1e-6)


@pytest.mark.slow
def test_mode_refuses_only_an_active_step():
    with pm.Model() as model:
        constrain("step", pt.floor(pm.Normal("x", 0.5)) <= pm.Data("bound", 0.0))
        assert find_MAP()["x"] == pytest.approx(0.5)
        pm.set_data({"bound": -1.0})
    with pytest.raises(ValueError, match="constraint 'step': it has no gradient"):
        find_MAP(model)


def test_predictions_that_violate_condition_raise():
    with pm.Model():
        t, slope = pm.Data("t", np.array([2.0, 3.0])), pm.Normal("slope")
        mu = pm.Deterministic("mu", slope * t)
        constrain("c", (mu < -1) | (mu > 1))
        idata = sample_prior_predictive(20, random_seed=1)
        idata["posterior"] = idata.prior
        pm.set_data({"t": np.array([0.01, 4.0, 5.0])})
        with pytest.raises(ValueError, match="Predictions violate constraint 'c'"):
            pm.sample_posterior_predictive(idata, var_names=["mu"], progressbar=False)


def test_ar2_triangle():
    with pm.Model() as model:
        constrain("stationary", is_stationary(pm.Flat("rho", shape=2)))
    draws = stack_draws(sample_defaults(model), "rho")
    assert_converged(draws)
    assert_moments(draws, [0, -1 / 3], np.sqrt([2 / 3, 2 / 9]))


@pytest.fixture(scope="module")
def var_model():
    with pm.Model() as model:
        mean, deviation = pm.Data("mean", np.zeros((3, 3))), pm.Data("deviation", 1.0)
        constrain("stationary", is_stationary(pm.Normal("A", mean, deviation, shape=(3, 3))))
        return model, GeodesicWalk()


@pytest.mark.parametrize(
    ("mean", "deviation"),
    [
        pytest.param(np.zeros((3, 3)), 0.6, id="wide"),
        pytest.param(np.diag([1.05, 0.9, 0.5]), 0.03, id="unit root", marks=pytest.mark.slow),
        pytest.param(np.eye(3), 0.1, id="random walks", marks=pytest.mark.slow),
    ],
)
def test_var_matches_rejection(var_model, mean, deviation):
    model, step = var_model
    pm.set_data({"mean": mean, "deviation": deviation}, model)
    idata, exact = (
        sample_defaults(model, step=step),
        mean + deviation * draw_normals(1, 3, 3)[:200_000],
    )
    exact = exact[compute_spectral_radius(exact) < 1]
    assert compute_spectral_radius(idata.posterior["A"].values[:, :, None]).max() < 1
    assert_matches(stack_draws(idata, "A"), exact.reshape(-1, 9))
    assert summary(idata, model).loc["slack of stationary", "status"] == "ok"


@pytest.mark.slow
def test_sign_restrictions_with_stationarity():
    with pm.Model() as model:
        A = pm.Normal("A", 0, 0.7, shape=(3, 3))
        constrain("signs", SIGNS * A >= 0)
        constrain("stationary", is_stationary(A))
    idata, exact = sample_defaults(model), 0.7 * SIGNS * abs(draw_normals(1, 3, 3))
    exact = exact[compute_spectral_radius(exact) < 1]
    assert_matches(stack_draws(idata, "A"), exact.reshape(-1, 9))


@pytest.mark.slow
def test_batch_of_ar3_models_with_mode_and_bayes_factor():
    mean = np.array([[0.7, 0.2], [0.3, -0.3], [0.15, 0.1]])
    with pm.Model() as model:
        rho = pm.Normal("rho", shape=(3, 2))
        constrain("stationary", is_stationary(rho[0], rho[1], rho[2]))
        pm.Normal("y", rho, 0.2, observed=1.04 * mean)
    idata, normals = sample_defaults(model), draw_normals(2, 3, 1, 1)[:100_000]
    exact = mean.T[..., None, None] + normals / 26**0.5
    is_inside = compute_spectral_radius(exact) < 1
    assert_matches(stack_draws(idata, "rho"), exact[is_inside.all(1)].swapaxes(1, 2).reshape(-1, 6))
    expected = np.log(is_inside.mean(0) / np.mean(compute_spectral_radius(normals) < 1)).sum()
    assert_estimate(
        log_bayes_factor(idata, model, random_seed=1, progressbar=False), expected, 0.05
    )
    np.testing.assert_allclose(find_MAP(model)["rho"], mean - [0.05, 0], atol=1e-5)


@pytest.mark.slow
def test_var_far_beyond_unit_root():
    """A triangular matrix has its diagonal as eigenvalues, one of them 5 deviations outside."""
    mean = np.array([1.05, 0.5])
    with pm.Model() as model:
        diagonal = pm.Normal("diagonal", mean, 0.01)
        A = pt.diag(diagonal) + pm.Normal("coupling") * np.array([[0, 1], [0, 0]])
        constrain("stationary", is_stationary(A))
    draws, exact = (
        stack_draws(sample_defaults(model), "diagonal"),
        stats.truncnorm(-np.inf, (1 - mean) / 0.01, mean, 0.01),
    )
    assert_converged(draws)
    assert_moments(draws, exact.mean(), exact.std())
    np.testing.assert_allclose(find_MAP(model)["diagonal"], [1, 0.5], atol=1e-6)
