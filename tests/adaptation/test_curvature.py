"""The estimators of the mass matrix, on gradients with a known curvature."""

import numpy as np
import pytest
from scipy import linalg

from pymc_geodesic.adaptation.curvature import (
    compute_gaussian_gradients,
    count_full_rank_samples,
    estimate_curvature,
)
from pymc_geodesic.adaptation.tails import find_heavy_tails, fit_slack_powers
from pymc_geodesic.metrics.coordinates import BarrierCoordinates
from tests.targets import presolve_constraints


@pytest.fixture
def orthant():
    return BarrierCoordinates(presolve_constraints({"lb": np.zeros(3)}))


def test_curvature_recovers_gaussian_precision():
    rng = np.random.default_rng(0)
    root = rng.normal(size=(6, 6)) + 5
    points = rng.exponential(size=(40, 6))
    diagonal, factor = estimate_curvature(
        points, 3 - points @ root @ root.T, points.std(axis=0), 6, lambda rank: 1.0
    )
    np.testing.assert_allclose(np.diag(diagonal) + factor.T @ factor, root @ root.T)


def test_slack_powers_are_fitted_and_removed(orthant):
    alpha = np.array([0.1, 1.0, 3.0])
    x = np.random.default_rng(0).gamma(alpha, size=(300, 3))
    powers, residuals = fit_slack_powers(orthant, x, x, (alpha - 1) / x - 1)
    np.testing.assert_allclose(powers, alpha - 1, atol=1e-6)
    np.testing.assert_allclose(residuals, -1, atol=1e-3)


def test_heavy_tail_requires_small_decaying_gradient(orthant):
    x = np.abs(np.random.default_rng(0).standard_cauchy(size=(300, 3)))
    cauchy = -2 * x / (1 + x**2)
    gradients = np.column_stack([cauchy[:, 0], 1e3 * cauchy[:, 1], -x[:, 2] / 100])
    np.testing.assert_array_equal(find_heavy_tails(orthant, x, x, gradients), [True, False, False])


def test_scale_of_hierarchy_has_heavy_tail_despite_coupling(orthant):
    rng = np.random.default_rng(0)
    x, noise = rng.lognormal(size=(300, 3)), 30 * rng.normal(size=(300, 3))
    gradients = noise / x ** [1, 0, -1]
    np.testing.assert_array_equal(find_heavy_tails(orthant, x, x, gradients), [True, False, False])


def test_expensive_low_rank_factor_is_dropped():
    rng = np.random.default_rng(0)
    root, points = rng.normal(size=(6, 6)) + 5, rng.normal(size=(40, 6))
    gradients = -points @ root @ root.T
    diagonal, factor = estimate_curvature(
        points, gradients, points.std(axis=0), 6, lambda rank: 1 + 1e9 * rank
    )
    assert len(factor) == 0
    np.testing.assert_allclose(diagonal, gradients.std(axis=0) / points.std(axis=0))


def test_low_rank_fit_finds_dominant_eigenvector():
    rng, n = np.random.default_rng(0), 300
    eigenvector = np.ones(n) / np.sqrt(n)
    points = rng.normal(size=(100, n))
    points -= 0.999 * np.outer(points @ eigenvector, eigenvector)
    gradients = -points - 1e6 * np.outer(points @ eigenvector, eigenvector)
    _, factor = estimate_curvature(points, gradients, points.std(axis=0), n, lambda rank: 1.0)
    assert len(factor) == 1
    assert abs(factor[0] @ eigenvector) > 0.99 * np.linalg.norm(factor[0])


def compute_relative_spectrum(positions, precision, step_cost=lambda rank: 1.0):
    """Return the eigenvalues of the estimated M relative to the true `precision`."""
    gradients = -positions @ precision
    diagonal, factor = estimate_curvature(
        positions, gradients, positions.std(axis=0), len(precision), step_cost
    )
    return linalg.eigvalsh(np.diag(diagonal) + factor.T @ factor, precision)


def test_fewer_draws_than_dimensions_find_one_wide_direction():
    rng, size = np.random.default_rng(0), 400
    positions = 3 * rng.normal(size=(150, 1)) + rng.normal(size=(150, size))
    precision = np.linalg.inv(9 + np.eye(size))
    spectrum = compute_relative_spectrum(positions, precision)
    diagonal = compute_relative_spectrum(
        positions, precision, step_cost=lambda rank: 1 + 1e9 * rank
    )
    # The step count grows as the square root of the condition number.
    assert np.sqrt(diagonal[-1] / diagonal[0]) > 10 * np.sqrt(spectrum[-1] / spectrum[0])


def test_isotropic_probes_find_one_wide_direction():
    probes = np.random.default_rng(0).normal(size=(count_full_rank_samples(100), 100))
    spectrum = compute_relative_spectrum(probes, np.linalg.inv(9 + np.eye(100)))
    np.testing.assert_allclose(spectrum, 1, rtol=1e-6)


def test_dominant_barrier_makes_factor_useless():
    positions = np.random.default_rng(0).normal(size=(40, 6))
    arguments = positions, -positions @ (9 + np.eye(6)), positions.std(axis=0), 6, lambda rank: 1.0
    assert len(estimate_curvature(*arguments)[1]) == 6
    assert len(estimate_curvature(*arguments, np.full(6, 1e3))[1]) == 0


def test_gradient_noise_is_not_mistaken_for_coupling():
    positions, noise = np.random.default_rng(0).normal(size=(2, 150, 100))
    _, factor = estimate_curvature(
        positions, noise - positions, positions.std(axis=0), 100, lambda rank: 1.0
    )
    assert len(factor) == 0


def test_gaussian_gradients_match_sample_precision(orthant):
    x = 9 + np.random.default_rng(0).normal(size=(200, 3)) @ np.triu(np.ones((3, 3)))
    expected = -(x - x.mean(axis=0)) @ np.linalg.inv(np.cov(x.T, bias=True))
    np.testing.assert_allclose(compute_gaussian_gradients(orthant, x), expected)
