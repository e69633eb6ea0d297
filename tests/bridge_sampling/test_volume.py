"""Volumes against exact values, and the calibration of their standard errors."""

import doctest
from math import lgamma, log

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from benchmarks import polytopes
from pymc_geodesic import Estimate, Polytope, UnboundedError
from pymc_geodesic.bridge_sampling import tempering
from pymc_geodesic.bridge_sampling.bridge import estimate_bridge
from tests.montecarlo import FALSE_POSITIVE_RATE, assert_estimate


def build_cross_polytope(n):
    signs = np.array(np.meshgrid(*[[-1, 1]] * n)).reshape(n, -1).T
    return polytopes.build_polytope(n, signs, 1)


EXACT_LOG_VOLUMES = {
    "cube": (lambda: polytopes.build_cube(30), 30 * log(2)),
    "simplex": (lambda: polytopes.build_simplex(30), log(30) / 2 - lgamma(30)),
    "ordering": (lambda: polytopes.build_ordering(30), -lgamma(31)),
    "cross": (lambda: build_cross_polytope(7), 7 * log(2) - lgamma(8)),
    "birkhoff4": (lambda: polytopes.build_birkhoff(4), log(176 / 2835)),
    "birkhoff10": (lambda: polytopes.build_birkhoff(10), log(8.782e-46)),
}


def estimate_volume(polytope, error=0.02, seed=1):
    return polytope.log_volume(error=error, random_seed=seed, progressbar=False)


@pytest.mark.parametrize("name", EXACT_LOG_VOLUMES)
def test_exact_volumes(name):
    build, exact = EXACT_LOG_VOLUMES[name]
    assert_estimate(estimate_volume(build().presolve()), exact, 0.02)


@pytest.mark.parametrize("name", ["cube", "ordering", "cross"])
def test_ill_conditioned_images(name):
    raw, rng = EXACT_LOG_VOLUMES[name][0](), np.random.default_rng(0)
    rotation = stats.ortho_group.rvs(raw.size, random_state=0)
    scales = np.geomspace(1, 1e6, raw.size)
    A, b = raw.stack_inequalities()
    A = A @ (rotation * scales @ rotation.T)
    image = Polytope(A, b + A @ rng.normal(size=raw.size))
    assert_estimate(estimate_volume(image), EXACT_LOG_VOLUMES[name][1] - np.log(scales).sum(), 0.02)


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.integers(0, 10**6), st.integers(1, 5), st.integers(0, 2))
def test_random_embedded_simplices(seed, dim, codim):
    rng = np.random.default_rng(seed)
    vertices = rng.normal(size=(dim + 1, dim + codim)) * 10 ** rng.uniform(-3, 3, dim + codim)
    singular_values = np.linalg.svd(vertices[1:] - vertices[0], compute_uv=False)
    exact = np.log(singular_values).sum() - lgamma(dim + 1)
    assert_estimate(estimate_volume(Polytope.from_vertices(vertices), 0.05), exact, 0.05)


def test_volume_with_many_tempering_stages(monkeypatch):
    monkeypatch.setattr(tempering, "_MIN_OVERLAP", 0.47)
    build, exact = EXACT_LOG_VOLUMES["simplex"]
    assert_estimate(estimate_volume(build().presolve()), exact, 0.02)


@pytest.mark.slow
def test_flux_cap_matches_rejection_sampling():
    from cobra.io import load_model

    model = load_model("textbook")
    uncapped = Polytope.from_cobra(model)
    totals = abs(uncapped.sample(5000, random_seed=1, progressbar=False).posterior["x"].values).sum(
        -1
    )
    total_flux = sum(
        reaction.forward_variable + reaction.reverse_variable for reaction in model.reactions
    )
    model.add_cons_vars(
        model.problem.Constraint(total_flux, ub=(cap := np.median(totals)), name="cap")
    )
    log_fraction = estimate_volume(Polytope.from_cobra(model), 0.05) - estimate_volume(uncapped)
    assert_estimate(log_fraction + Estimate(0, 0.015), log(np.mean(totals < cap)), 0.06)


@pytest.mark.parametrize("name", ["ordering", "birkhoff4"])
def test_standard_errors_are_calibrated(name):
    build, exact = EXACT_LOG_VOLUMES[name]
    polytope = build().presolve()
    estimates = [estimate_volume(polytope, 0.05, seed) for seed in range(30)]
    z_scores = np.array([(estimate.value - exact) / estimate.error for estimate in estimates])
    assert stats.norm.sf(abs(z_scores.sum()) / 30**0.5) > FALSE_POSITIVE_RATE / 2
    assert (
        FALSE_POSITIVE_RATE / 2
        < stats.chi2.cdf(z_scores @ z_scores, 30)
        < 1 - FALSE_POSITIVE_RATE / 2
    )


def test_seed_reproducibility_and_point_volume(capsys):
    square = Polytope(lb=[0, 0], ub=2)
    estimate = square.log_volume(random_seed=3)
    assert estimate == estimate_volume(square, 0.05, 3) != estimate_volume(square, 0.05, 4)
    assert "Estimating the volume" in capsys.readouterr().out
    assert estimate_volume(Polytope(lb=[1, 2], ub=[1, 2])) == Estimate(0, 0)


def test_invalid_input_raises():
    with pytest.raises(UnboundedError, match=r"no finite volume: x\[1\]"):
        Polytope(lb=[0, 0], ub=[1, None]).log_volume()
    with pytest.raises(ValueError, match="error must be a positive number"):
        estimate_volume(Polytope(lb=[0], ub=1), 0)
    with pytest.raises(RuntimeError, match="Pass a larger `error`"):
        estimate_volume(Polytope(lb=[0], ub=1), 1e-7)
    with pytest.raises(ValueError, match="limit is 2,000"):
        estimate_volume(polytopes.build_cube(2001).presolve())


def test_bridge_between_nested_sets_is_inclusion_rate():
    lower = np.where(np.arange(1000) < 250, 0.0, -np.inf)[None]
    for weight in (0.1, 1, 10):
        bridge = estimate_bridge(lower, np.zeros((4, 50)), weight)
        assert bridge.log_ratio == pytest.approx(log(0.25))


def test_estimate_repr_and_arithmetic():
    assert repr(Estimate(-103.746, 0.031)) == "-103.746 ± 0.031 (the log of 8.78e-46)"
    assert repr(Estimate(-2014.285, 0.5)) == "-2014.29 ± 0.50 (the log of 1.61e-875)"
    assert str(Estimate(log(5.19), 0.05)) == "1.647 ± 0.050 (the log of 5.19)"
    assert Estimate(3, 0.3) - Estimate(1, 0.4) + 1 == Estimate(3, 0.5)


def test_estimate_docstring_example():
    (test, *_) = doctest.DocTestFinder().find(Estimate)
    assert test.examples and doctest.DocTestRunner().run(test).failed == 0
