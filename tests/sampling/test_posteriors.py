"""The geodesic kernel with default settings, against exact moments."""

import numba
import numpy as np
import pytest
from scipy import special, stats

from pymc_geodesic.geometry.target import Density
from pymc_geodesic.sampling.convergence import assess_convergence
from tests.montecarlo import assert_converged, assert_mean, assert_moments
from tests.polytopes import build_ordering, build_simplex
from tests.targets import build_density, draw_random_inequalities, run_chains, start_chain


@numba.njit(cache=True)
def _evaluate_equicorrelated(x, data):
    correlation = data[0]
    shared = correlation * x.sum() / (1 - correlation + correlation * len(x))
    gradient = (shared - x) / (1 - correlation)
    return np.append(np.sum(gradient * x) / 2, gradient)


def sample_converged(constraints, target, **settings):
    x, statistics = run_chains(constraints, target, **settings)
    assert_converged(x)
    assert not statistics["diverging"].any()
    return x


def assert_matches(x, exact):
    """Compare the moments with those of independent exact draws, allowing for their error."""
    for power in (1, 2):
        actual, expected = (((each - exact.mean(0)) / exact.std(0)) ** power for each in (x, exact))
        assert_mean(actual, expected.mean(axis=0), stats.sem(expected))


@pytest.mark.parametrize("backend", ["auto", "dense", "sparse"])
def test_truncated_gaussians(backend):
    mean, sd = np.array([0, 0, 3, -8, 1e3]), np.array([1, 1, 0.5, 1, 1e-3])
    lb, ub = np.array([0, -0.5, -np.inf, 0, 0]), np.array([np.inf, 2, 2, np.inf, np.inf])
    target = build_density(5, B=np.diag(1 / sd), y=mean / sd)
    exact = stats.truncnorm((lb - mean) / sd, (ub - mean) / sd, mean, sd)
    assert_moments(
        sample_converged({"lb": lb, "ub": ub}, target, backend=backend), exact.mean(), exact.std()
    )


@pytest.mark.parametrize("backend", ["dense", "sparse"])
def test_correlated_gaussian_with_general_inequalities(backend):
    rng, constraints = np.random.default_rng(1), draw_random_inequalities(8, 4)
    B = rng.normal(size=(6, 4)) + 3 * rng.normal(size=(6, 1))
    exact = rng.multivariate_normal(np.zeros(4), np.linalg.inv(B.T @ B), 400_000)
    exact = exact[np.all(exact @ constraints["A_ub"].T < constraints["b_ub"], axis=1)]
    assert_matches(sample_converged(constraints, build_density(4, B=B), backend=backend), exact)


@pytest.mark.parametrize(
    "alpha", [[2, 3, 5], [0.3] * 8, [200] * 5, [0.3, 0.3, 1, 1.5, 3, 200, 2000]], ids=str
)
def test_dirichlets(alpha):
    alpha = np.array(alpha, dtype=float)
    x = sample_converged(build_simplex(len(alpha)), build_density(len(alpha), alpha=alpha))
    # Logarithms weigh the corners, where precision is hardest to keep.
    mean = special.digamma(alpha) - special.digamma(alpha.sum())
    variance = special.polygamma(1, alpha) - special.polygamma(1, alpha.sum())
    assert_moments(np.log(x), mean, np.sqrt(variance))
    assert_mean(x, alpha / alpha.sum())


def test_ordered_sparse_dirichlet():
    exact = np.sort(np.random.default_rng(1).dirichlet([0.3] * 5, 100_000))
    x = sample_converged(build_ordering(5) | build_simplex(5), build_density(5, alpha=0.3))
    assert_matches(np.log(x), np.log(exact))


def test_half_cauchy_tails():
    x = sample_converged({"lb": np.zeros(3)}, build_density(3, freedom=1))
    assert_moments(np.log(x), 0, np.pi / 2)


def test_heavy_tail_of_largest_ordered_coordinate():
    size, freedom = 30, 1.5
    cone = {"A_ub": -np.diff(np.eye(size), axis=0, prepend=0), "b_ub": 0}
    x = sample_converged(cone, build_density(size, freedom=freedom), tune=400)
    for probability in (0.1, 0.01):
        quantile = stats.t.isf((1 - (1 - probability) ** (1 / size)) / 2, freedom)
        assert_mean(x[..., -1] > quantile, probability)


@pytest.mark.parametrize("backend", ["dense", "sparse"])
def test_narrow_posterior_in_wide_polytope(backend):
    rng = np.random.default_rng(1)
    B, mean = 1e6 * (rng.normal(size=(20, 8)) + rng.normal(size=(20, 1))), 0.1 * rng.normal(size=8)
    x = sample_converged(
        draw_random_inequalities(30, 8),
        build_density(8, B=B, y=B @ mean),
        tune=300,
        backend=backend,
    )
    assert_moments(x, mean, np.sqrt(np.linalg.inv(B.T @ B).diagonal()))


def test_posterior_concentrated_at_vertex():
    rates = np.array([1e9, 1e6, 1e3, 1.0])
    x = sample_converged({"lb": np.zeros(4)}, build_density(4, slope=-rates), tune=300)
    assert_moments(x, 1 / rates, 1 / rates)


def test_tight_sums_in_high_dimension_enter_low_rank_factor():
    n, rng = 400, np.random.default_rng(1)
    sums = (rng.random((6, n)) < 0.5) * 1.0
    box, target = (
        {"lb": np.zeros(n), "ub": 1},
        build_density(n, B=1e3 * sums, y=500 * sums.sum(axis=1)),
    )
    x, statistics = run_chains(box, target, draws=150, tune=150)
    assert statistics["n_steps"].mean() < 60
    assert_moments(x @ sums.T, sums.sum(axis=1) / 2, 1e-3)
    assert_mean(x, 0.5)


@pytest.mark.slow
@pytest.mark.parametrize("size", [100, 400])
@pytest.mark.parametrize("lower_bound", [-np.inf, 0], ids=["unconstrained", "orthant"])
def test_one_wide_direction_among_hundreds(size, lower_bound):
    """Every pair of coordinates has the correlation 0.9."""
    density = Density(_evaluate_equicorrelated, np.array([0.9]), cost=4 * size)
    x, _ = run_chains(
        {"lb": np.full(size, lower_bound)}, density, draws=500, tune=400, move="geodesic"
    )
    assert assess_convergence(x).ess > 400


def test_nan_inside_the_polytope_is_rejected_and_counted():
    x, statistics = run_chains({"lb": [0, 0], "ub": 1}, build_density(2, nan_above=[0.6, np.inf]))
    assert statistics["invalid_logp"].any()
    assert statistics["n_steps"].mean() < 20
    assert_moments(x, [0.3, 0.5], np.array([0.6, 1]) / np.sqrt(12))


def test_nowhere_finite_density_raises():
    with pytest.raises(ValueError, match="not finite"):
        start_chain({"lb": [0], "ub": 1}, build_density(1, nan_above=-1))
