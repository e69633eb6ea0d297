"""Tests specific to the billiard. `test_uniform` compares both moves with exact results."""

import pickle

import numpy as np
import pytest
from scipy import stats

from pymc_geodesic import Polytope
from pymc_geodesic.adaptation.preconditioner import fit_preconditioner
from pymc_geodesic.initialization.manifold import build_uniform_manifold
from pymc_geodesic.integrators import reflective
from pymc_geodesic.sampling import billiard_factory, selection
from pymc_geodesic.sampling.chain import Chain
from tests.montecarlo import assert_mean, assert_moments
from tests.polytopes import build_birkhoff, build_ordering, build_simplex
from tests.targets import draw_random_inequalities

QUIET = {"random_seed": 0, "progressbar": False, "compute_convergence_checks": False}


def get_selected_move(polytope, **options):
    return polytope.sample(1, chains=1, tune=1, **QUIET, **options).posterior.attrs["move"]


def test_estimated_cost_selects_move():
    assert get_selected_move(Polytope(**build_birkhoff(5))) == "billiard"
    assert get_selected_move(Polytope(**build_simplex(5000))) == "geodesic"
    assert get_selected_move(Polytope(**build_birkhoff(5)), move="geodesic") == "geodesic"


def test_oversized_billiard_raises():
    with pytest.raises(ValueError, match="at most 5,500"):
        get_selected_move(Polytope(**build_simplex(6000)), move="billiard")


def test_missing_preconditioner_selects_geodesic(monkeypatch):
    monkeypatch.setattr(billiard_factory, "fit_preconditioner", lambda *arguments: None)
    assert get_selected_move(Polytope(**build_simplex(4))) == "geodesic"
    with pytest.raises(FloatingPointError, match="no constant metric"):
        get_selected_move(Polytope(**build_simplex(4)), move="billiard")


@pytest.mark.parametrize(
    ("constraints", "sd", "sharpness"),
    [
        ({"lb": 0, "ub": np.geomspace(1e-6, 1e6, 9)}, np.geomspace(1e-6, 1e6, 9) / 12**0.5, 0),
        (build_simplex(40), stats.beta.std(1, 39), 1),
        (build_ordering(200), stats.beta.std(np.arange(1, 201), np.arange(200, 0, -1)), 1),
    ],
    ids=["box", "simplex", "ordering"],
)
def test_preconditioner_estimates_standard_deviations(constraints, sd, sharpness):
    manifold = build_uniform_manifold(Polytope(**constraints).reduced)
    preconditioner = fit_preconditioner(manifold.space, manifold.metric, manifold.position)
    actual = np.sqrt(manifold.space.postsolve_map.power(2) @ manifold.metric.variance)
    np.testing.assert_allclose(actual, sd, rtol=0.25)
    assert preconditioner.sharpness == pytest.approx(sharpness, abs=0.1)


@pytest.mark.parametrize("tabulated", [True, False])
def test_tabulated_and_factored_inverse_metrics_are_exact(monkeypatch, tabulated):
    monkeypatch.setattr(reflective, "MAX_TABULATED_SIZE", 10**6 * tabulated)
    trace = Polytope(**build_ordering(12)).sample(4000, move="billiard", **QUIET)
    x, exact = trace.posterior["x"].values, stats.beta(np.arange(1, 13), np.arange(12, 0, -1))
    assert_moments(x, exact.mean(), exact.std())
    assert_mean(x < exact.ppf(0.02), 0.02)
    assert trace.sample_stats["acceptance_rate"].mean() == pytest.approx(1)


def test_many_inequalities_in_low_dimension():
    polytope = Polytope(**draw_random_inequalities(6000, 6))
    trace = polytope.sample(300, **QUIET)
    slacks = polytope.slacks(trace.posterior["x"].values)
    gauge = np.max(1 - slacks / polytope.slacks(polytope.centre), axis=-1)
    assert trace.posterior.attrs["move"] == "billiard"
    assert_moments(gauge**6, 0.5, 12**-0.5)


def test_truncated_trajectories_are_rejected_without_bias():
    factory = selection.select_kernel(Polytope(**build_simplex(6)).reduced, "billiard")
    chains = [Chain.start(factory, rng, 0) for rng in np.random.default_rng(0).spawn(4)]
    for chain in chains:
        chain.kernel.tuning.max_segment_count = 5
    x, statistics = map(np.array, zip(*(chain.run(5000) for chain in chains), strict=True))
    assert 0.2 < statistics["acceptance_rate"].mean() < 0.8
    assert_moments(x, 1 / 6, stats.beta.std(1, 5))


def test_incorrect_reflection_is_detected():
    factory = selection.select_kernel(Polytope(**build_simplex(6)).reduced, "billiard")
    table = factory.inverse_metric.table
    table += 0.1 * np.diag(np.diag(table))
    x = np.array(
        [Chain.start(factory, rng, 0).run(5000)[0] for rng in np.random.default_rng(0).spawn(4)]
    )
    with pytest.raises(AssertionError, match="standard errors"):
        assert_moments(x, 1 / 6, stats.beta.std(1, 5))


def test_inverse_metric_is_not_pickled():
    factory = selection.select_kernel(Polytope(**build_simplex(500)).reduced, "billiard")
    pickled = pickle.dumps(factory)
    assert len(pickled) < factory.inverse_metric.table.nbytes / 5
    np.testing.assert_array_equal(
        pickle.loads(pickled).inverse_metric.table, factory.inverse_metric.table
    )
