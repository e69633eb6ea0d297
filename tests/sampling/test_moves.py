"""The choice between the barrier walk and the billiard, and both against exact answers."""

import pickle
from unittest.mock import Mock

import numba
import numpy as np
import pytest
from scipy import stats

from pymc_geodesic.adaptation import constant_metric, moves, warmup
from pymc_geodesic.geometry.probes import has_singular_bound
from pymc_geodesic.geometry.target import Density
from pymc_geodesic.sampling.chain import Chain
from pymc_geodesic.sampling.geodesic_factory import GeodesicFactory, Settings
from tests.model.oracles import assert_matches
from tests.montecarlo import assert_converged, assert_mean, assert_moments
from tests.polytopes import build_lattice, build_ordering, build_simplex
from tests.targets import (
    build_density,
    build_shell,
    draw_random_inequalities,
    presolve_constraints,
    run_chains,
    start_chain,
)

DENSE = draw_random_inequalities(60, 20)


def build_regression(size, **terms):
    rng = np.random.default_rng(0)
    return build_density(size, B=rng.normal(size=(2 * size, size)) / 4, y=1, **terms)


def is_billiard_chosen(constraints, density, tune=200, move="auto", **settings):
    chain = start_chain(constraints, density, tune=tune, move=move, **settings)
    return chain.warm_up(tune).step()["billiard"]


@pytest.mark.parametrize("move", ["geodesic", "billiard"])
@pytest.mark.parametrize("backend", ["dense", "sparse"])
def test_both_moves_agree_with_rejection_on_a_student_target(move, backend):
    constraints = draw_random_inequalities(9, 4) | {"lb": [-0.3, -3, -3, -3], "ub": 3}
    rng, B = np.random.default_rng(0), np.array([[1.0, -1, 0, 0], [0, 1, 1, 1]])
    exact = rng.standard_t(2, (400_000, 4))
    is_inside = np.all(exact @ constraints["A_ub"].T < constraints["b_ub"], axis=1)
    is_inside &= np.all((exact > constraints["lb"]) & (exact < 3), axis=1)
    likelihood = np.exp(-np.sum((exact @ B.T - 1) ** 2, axis=1) / 2)
    exact = exact[is_inside & (rng.random(len(exact)) < likelihood)]
    density = build_density(4, freedom=2, B=B, y=1)
    x, statistics = run_chains(constraints, density, tune=400, move=move, backend=backend)
    assert_matches(x, exact)
    assert np.all(statistics["billiard"] == (move == "billiard"))
    assert statistics["reflections"].any() == (move == "billiard")


def test_correlated_orthant_converges():
    size, correlation = 100, 0.9
    root = np.linalg.cholesky(np.linalg.inv((1 - correlation) * np.eye(size) + correlation))
    density = build_density(size, B=root.T)
    x, statistics = run_chains({"lb": np.zeros(size)}, density, draws=500, tune=400, move="auto")
    # The coordinates are independent given their common factor.
    means, sd = np.linspace(-1, 8, 2001) * correlation**0.5, (1 - correlation) ** 0.5
    weights = np.exp(size * stats.norm.logcdf(means / sd) - means**2 / (2 * correlation))
    given_factor = stats.truncnorm(-means / sd, np.inf, means, sd)
    mean, square = np.average([given_factor.moment(1), given_factor.moment(2)], 1, weights)
    assert_moments(x, mean, np.sqrt(square - mean**2))
    assert_converged(x)
    assert statistics["billiard"].all()


def test_billiard_without_a_density():
    x, _ = run_chains(build_ordering(8), draws=1000, tune=200, move="billiard")
    exact = stats.beta(np.arange(1, 9), np.arange(8, 0, -1))
    assert_moments(x, exact.mean(), exact.std())


@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_billiard_on_a_gaussian_far_outside_its_bounds(scale):
    distances = np.array([1e2, 1e3, 1e4])
    density = build_density(3, B=np.eye(3) / scale, y=-distances)
    x, _ = run_chains({"lb": np.zeros(3)}, density, draws=1000, tune=400, move="billiard")
    assert_mean(x / scale, 1 / distances - 2 / distances**3)


def test_cheaper_billiard_is_chosen():
    assert is_billiard_chosen(DENSE, build_regression(20))
    assert is_billiard_chosen(DENSE, build_regression(20, freedom=3))


@pytest.mark.parametrize(
    "options", [{"move": "geodesic"}, {"legs": 3}, {"step_size": 0.3}, {"tune": 50}]
)
def test_options_keep_the_barrier(options):
    assert not is_billiard_chosen(DENSE, build_regression(20), **options)


def test_barrier_is_kept_where_reflections_cost_more():
    density = build_density(400, slope=np.linspace(-1, 1, 400))
    assert not is_billiard_chosen(build_simplex(400), density, tune=100)


@pytest.mark.parametrize(("start", "count"), [(0, 10), (10, 20)])
def test_costly_window_ends_the_trial(start, count):
    chain = start_chain(DENSE, build_regression(20, freedom=3), tune=400, move="auto")
    chain.run(start)
    chain.kernel.geodesic.tuning.step_size = 1e-3
    chain.kernel.state.adapters.step_size.is_searching = False
    assert chain.run(count)[1]["n_steps"].mean() > 500
    assert not chain.kernel.manifold.is_billiard


@numba.njit(cache=True)
def evaluate_student_regression(x, data):
    rows = data.reshape(-1, len(x) + 1)
    design = rows[:, 1:].copy()
    residuals = rows[:, 0] - design @ x
    value = -2.5 * np.log1p(residuals**2 / 4).sum() - x @ x / 2
    return np.append(value, (5 * residuals / (4 + residuals**2)) @ design - x)


@pytest.mark.parametrize("seed", range(3))
def test_first_window_is_cheap_where_the_curvature_is_indefinite(seed):
    size, rng = 60, np.random.default_rng(seed)
    rows = rng.normal(size=(2 * size, size + 1)) * np.r_[3, np.ones(size)]
    density = Density(evaluate_student_regression, rows.ravel(), cost=4 * rows.size)
    constraints = draw_random_inequalities(3 * size, size)
    chain = start_chain(constraints, density, seed, tune=400, move="billiard")
    assert chain.run(10)[1]["n_steps"].mean() < 15


@pytest.mark.parametrize(("fit_cost", "expected_count"), [(0, 5), (np.inf, 1)])
def test_refit_waits_for_trajectories_to_match_its_cost(monkeypatch, fit_cost, expected_count):
    fit = Mock(wraps=moves.fit_billiard)
    monkeypatch.setattr(moves, "fit_billiard", fit)
    monkeypatch.setattr(moves, "estimate_fit_cost", lambda manifold: fit_cost)
    monkeypatch.setattr(warmup, "is_fitted_gaussian", lambda *arguments: False)
    start_chain(DENSE, build_regression(20, freedom=3), tune=400, move="billiard").warm_up(400)
    assert fit.call_count == expected_count


@pytest.mark.parametrize("fits_table", [True, False])
def test_trial_is_skipped_if_the_fit_predicts_costly_reflections(monkeypatch, fits_table):
    if not fits_table:
        monkeypatch.setattr(constant_metric, "MAX_TABULATED_SIZE", 2)
    density = build_density(900, slope=np.linspace(-1, 1, 900))
    chain = start_chain(build_lattice(30), density, tune=400, move="auto")
    assert chain.kernel.manifold.is_billiard == fits_table


@pytest.mark.parametrize("alpha", [0.3, 0.99, 1.5, 200])
def test_singular_density_keeps_the_barrier(alpha):
    constraints, powers = DENSE | {"lb": [0] + [None] * 19}, np.r_[alpha, np.ones(19)]
    assert is_billiard_chosen(constraints, build_regression(20))
    assert not is_billiard_chosen(constraints, build_regression(20, alpha=powers))


@pytest.mark.parametrize("limit", [1e-3, 1, 1e12])
def test_steep_density_is_not_singular(limit):
    chain = start_chain({"lb": np.zeros(5), "ub": limit}, build_regression(5, slope=-1e4))
    assert not has_singular_bound(chain.kernel.manifold)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"move": "bounce"}, "move must be one of"),
        ({"move": "billiard", "legs": 2}, "options of the barrier walk"),
        ({"move": "billiard", "constraint_functions": build_shell(20)}, "only linear constraints"),
    ],
)
def test_invalid_move_raises(options, message):
    with pytest.raises(ValueError, match=message):
        start_chain(DENSE, **options)


@pytest.mark.parametrize("backend", ["dense", "sparse"])
@pytest.mark.parametrize("draw_count", [17, 220])
def test_billiard_resumes_exactly(backend, draw_count):
    settings = Settings(move="billiard", backend=backend)
    factory = GeodesicFactory(
        presolve_constraints(DENSE), build_regression(20, freedom=3), settings
    )
    chain = Chain.start(factory, np.random.default_rng(0), 200)
    chain.run(draw_count)
    if draw_count > 200:
        chain.stop_tuning()
    state, rng = pickle.loads(pickle.dumps((chain.save(), chain.rng)))
    resumed = Chain.resume(factory, rng, state)
    np.testing.assert_array_equal(resumed.run(100)[0], chain.run(100)[0])
    assert resumed.save() == chain.save() != state
