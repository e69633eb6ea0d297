"""Thousands of rows that are nearly parallel, redundant, or tangent to a curved surface."""

from itertools import product
from math import lgamma, log

import numpy as np
import pytest
from scipy import stats
from scipy.spatial import ConvexHull

from pymc_geodesic import Polytope
from pymc_geodesic.adaptation.preconditioner import fit_preconditioner
from pymc_geodesic.bridge_sampling import tempering
from pymc_geodesic.initialization.manifold import build_uniform_manifold, get_planner
from pymc_geodesic.transforms.bijection import EntropicMap
from pymc_geodesic.transforms.evaluator import Evaluator, push_forward
from pymc_geodesic.transforms.gaussian import fit_gaussian
from tests.montecarlo import assert_estimate, assert_moments
from tests.polytopes import build_simplex_with_copies, draw_unit_vectors

QUIET = {"random_seed": 0, "progressbar": False}


def build_cube_with_rows_through_a_vertex(dim, row_count):
    """Return the unit cube, rotated so that presolve cannot drop rows, and the rotation."""
    weights = np.random.default_rng(0).uniform(size=(row_count, dim))
    rotation = stats.ortho_group.rvs(dim, random_state=0)
    A = np.vstack([np.eye(dim), -np.eye(dim), weights]) @ rotation.T
    return Polytope(A, np.r_[np.ones(dim), np.zeros(dim), weights.sum(axis=1)]), rotation


def build_monotone_polynomials(size, grid_size):
    chebyshev = np.polynomial.chebyshev
    slopes = chebyshev.chebvander(np.linspace(-1, 1, grid_size), size - 2)
    first, last = chebyshev.chebvander([-1, 1], size - 1)
    A = np.vstack([-slopes @ chebyshev.chebder(np.eye(size)), -first, last])
    return Polytope(A, np.r_[np.zeros(grid_size + 1), 1])


def draw_uniformly(polytope, count):
    trace = polytope.sample(count, compute_convergence_checks=False, **QUIET)
    return trace.posterior["x"].values


SPHERE_POINTS = draw_unit_vectors(200, 3)
VOLUMES = {
    "hull": (lambda: Polytope.from_vertices(SPHERE_POINTS), log(ConvexHull(SPHERE_POINTS).volume)),
    "cross": (lambda: Polytope(list(product([-1, 1], repeat=10)), 1), 10 * log(2) - lgamma(11)),
    "copies": (lambda: Polytope(*build_simplex_with_copies(4, 1000)), -lgamma(5)),
    "few copies": (lambda: Polytope(*build_simplex_with_copies(2, 45)), -lgamma(3)),
    "vertex": (lambda: build_cube_with_rows_through_a_vertex(6, 2000)[0], 0),
}


@pytest.mark.parametrize("name", VOLUMES)
def test_volumes(name):
    build, expected = VOLUMES[name]
    assert_estimate(build().log_volume(error=0.02, **QUIET), expected, 0.02)


def test_intermediate_stages_start_from_billiards(monkeypatch):
    monkeypatch.setattr(tempering, "_MIN_OVERLAP", 0.49)
    polytope = Polytope(list(product([-1, 1], repeat=7)), 1)
    assert_estimate(polytope.log_volume(error=0.02, **QUIET), 7 * log(2) - lgamma(8), 0.02)


@pytest.mark.parametrize("facet", [0, -1])
def test_billiard_mixes_with_facet_copies(facet):
    x = draw_uniformly(Polytope(*build_simplex_with_copies(4, 3000, facet)), 500)
    assert_moments(x, 1 / 5, stats.beta.std(1, 4))


@pytest.mark.parametrize("row_count", [2000, 6000], ids=["tabulated", "root"])
def test_billiard_mixes_among_rows_through_a_vertex(row_count):
    polytope, rotation = build_cube_with_rows_through_a_vertex(4, row_count)
    assert_moments(draw_uniformly(polytope, 300) @ rotation, 0.5, 12**-0.5)


def test_expectation_propagation_converges_with_facet_copies():
    A, b = build_simplex_with_copies(40, 300, facet=0)
    manifold = build_uniform_manifold(Polytope(A, b).reduced)
    assert fit_preconditioner(manifold.space, manifold.metric, manifold.position)
    sd = np.sqrt(manifold.space.postsolve_map.power(2) @ manifold.metric.variance)
    assert sd[0] > stats.beta.std(1, 40) / 5


def test_geodesic_step_count_with_facet_copies():
    polytope = Polytope(*build_simplex_with_copies(2, 2000))
    trace = polytope.sample(
        200, chains=2, move="geodesic", compute_convergence_checks=False, **QUIET
    )
    assert_moments(trace.posterior["x"].values, 1 / 3, stats.beta.std(1, 2))
    assert trace.sample_stats["n_steps"].mean() < 45


@pytest.mark.parametrize(
    "build",
    [*(build for build, _ in VOLUMES.values()), lambda: build_monotone_polynomials(10, 1000)],
    ids=[*VOLUMES, "grid"],
)
def test_map_inverts_at_three_standard_deviations(build):
    polytope = build()
    planner, size = get_planner(polytope.reduced), len(polytope.names)
    positions = planner.space.to_position(draw_uniformly(polytope, 100).reshape(-1, size))
    evaluator = Evaluator(mapping := EntropicMap.from_draws(planner, positions))
    mean, root = fit_gaussian(mapping, positions, dense=True)
    z = 3 * np.random.default_rng(0).normal(size=(30, polytope.dim))
    results = np.array([push_forward(y, evaluator.handle) for y in mean + z @ root.T])
    x, log_jacobians = results[:, :size], results[:, size]
    assert np.isfinite(log_jacobians).all() and polytope.contains(x).all()
    # This far in the tails, the minimum slack of a point can be below the round-off of x.
    positions = planner.space.to_position(x)
    is_resolved = planner.space.compute_slacks(positions).min(axis=1) > 1e-11
    assert is_resolved.mean() > 0.8
    y = mapping.to_unconstrained(mapping.compute_links(positions[is_resolved]))
    np.testing.assert_allclose(np.linalg.solve(root, (y - mean).T).T, z[is_resolved], atol=1e-4)
