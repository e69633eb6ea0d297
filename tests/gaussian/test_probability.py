"""The probability of a Gaussian box against exact answers, and its gradient."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import linalg, special, stats

from pymc_geodesic.gaussian import special as own_special
from pymc_geodesic.gaussian.ordering import (
    BISECTION_ORDER,
    GIVEN_ORDER,
    GREEDY_ORDER,
    bisect_coordinates,
)
from pymc_geodesic.gaussian.points import fill_sobol_points
from tests.gaussian.boxes import (
    build_equicorrelation,
    build_one_factor_covariance,
    integrate,
    integrate_one_factor,
    pack_row,
)

# The tolerance is a root mean square error, so a single error may be a few times as large.
MAX_ERROR_RATIO = 4
ORDERS = [GIVEN_ORDER, GREEDY_ORDER, BISECTION_ORDER]


def draw_covariance(size, rng):
    root = rng.normal(size=(size, 2 * size))
    covariance = root @ root.T
    return covariance / np.sqrt(np.outer(np.diag(covariance), np.diag(covariance)))


def test_special_functions_match_scipy():
    x = np.r_[np.linspace(0, 40, 200), np.logspace(2, 9, 10)]
    found = [own_special.compute_scaled_tail(value) for value in x]
    np.testing.assert_allclose(found, special.erfcx(x / np.sqrt(2)) / 2, rtol=1e-13)
    radii = np.linspace(1.17, 100, 500)
    found = [own_special.compute_tail_quantile(radius, np.log(radius)) for radius in radii]
    np.testing.assert_allclose(found, -special.ndtri_exp(-(radii**2) / 2), rtol=0, atol=1e-10)


def test_scrambled_points_are_stratified_in_each_coordinate():
    first, second = np.empty((2, 50, 64))
    fill_sobol_points(first, 7, 0)
    fill_sobol_points(second, 7, 64)
    cells = np.sort((128 * np.hstack([first, second])).astype(int), axis=1)
    assert (cells == np.arange(128)).all()


@pytest.mark.parametrize("size", [1, 2, 3, 5, 10, 30, 100])
def test_orthant_at_correlation_one_half(size):
    tolerance = 1e-4 if size <= 10 else 2e-3
    value, _ = integrate(pack_row(0, build_equicorrelation(size, 0.5), 0, np.inf), tolerance)
    assert abs(value + np.log(size + 1)) < MAX_ERROR_RATIO * tolerance


@pytest.mark.parametrize("order", ORDERS)
def test_genz_example(order):
    covariance = np.array([[1, 3 / 5, 1 / 3], [3 / 5, 1, 11 / 15], [1 / 3, 11 / 15, 1]])
    value, _ = integrate(pack_row(0, covariance, -np.inf, [1, 4, 2]), 1e-6, order)
    expected = stats.multivariate_normal.cdf([1, 4, 2], cov=covariance, abseps=1e-7, rng=0)
    assert np.exp(value) == pytest.approx(expected, abs=4e-6)
    assert np.exp(value) == pytest.approx(0.82798, abs=1e-5)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("size", [3, 5, 10, 30])
def test_one_factor_errors_meet_the_tolerance(size, order):
    rng, rows, expected = np.random.default_rng(size), [], []
    for _ in range(12):
        loadings = rng.uniform(-0.95, 0.95, size)
        lower = rng.normal(rng.choice([-1, 0, 3]), 0.7, size)
        upper = lower + rng.choice([0.5, 3, np.inf], size)
        lower[rng.random(size) < 0.2] = -np.inf
        upper[np.isinf(lower) & np.isinf(upper)] = 1
        rows.append(pack_row(0, build_one_factor_covariance(loadings), lower, upper))
        expected.append(integrate_one_factor(loadings, lower, upper, 4001))
    errors = integrate(rows, 1e-3, order)[0] - expected
    assert np.sqrt(np.mean(errors**2)) < 1e-3


@pytest.mark.parametrize("size", [4, 10])
def test_point_count_follows_the_correlation(size):
    """At correlation 0.99 a count that suits 0.1 would miss the tolerance severalfold."""
    loadings, lower = np.full(size, np.sqrt(0.99)), np.linspace(-1, 1, size)
    row = pack_row(0, build_one_factor_covariance(loadings), lower, np.inf)
    errors = integrate([row] * 30, 2e-3)[0] - integrate_one_factor(loadings, lower, np.inf)
    assert np.sqrt(np.mean(errors**2)) < 2 * 2e-3


@pytest.mark.parametrize(("size", "bound"), [(1, 21.3), (2, 18.3), (5, 16.2), (20, 14.7)])
def test_tail_near_1e_minus_100(size, bound):
    loadings = np.full(size, np.sqrt(0.5))
    expected = integrate_one_factor(loadings, bound, np.inf)
    assert -105 < expected / np.log(10) < -95
    covariance = build_one_factor_covariance(loadings)
    rows = [pack_row(0, covariance, bound, np.inf), pack_row(0, covariance, -np.inf, -bound)]
    np.testing.assert_allclose(integrate(rows, 2e-4)[0], expected, atol=MAX_ERROR_RATIO * 2e-4)


@pytest.mark.parametrize("correlation", [-0.9999, -0.9, 0.3, 0.99, 0.9999])
def test_two_dimensions_ignore_the_tolerance(correlation):
    loadings = np.sqrt(abs(correlation)) * np.array([1, np.sign(correlation)])
    for lower, upper in [([0, 0], np.inf), ([-1, 0.5], np.inf), ([-2, -0.3], [1, 0.4])]:
        value, _ = integrate(pack_row(0, build_one_factor_covariance(loadings), lower, upper), 1.0)
        assert value == pytest.approx(integrate_one_factor(loadings, lower, upper), abs=1e-6)


@pytest.mark.parametrize("correlation", [0.1, 0.9, 0.999, 0.999999])
def test_three_dimensions_ignore_the_tolerance(correlation):
    loadings = np.sqrt(correlation) * np.array([1, -1, 1])
    covariance = build_one_factor_covariance(loadings)
    for lower, upper in [([0, -0.5, 0.2], np.inf), (-np.inf, [0, 1, 0]), (-1, [0.3, 2, np.inf])]:
        value, _ = integrate(pack_row(0, covariance, lower, upper), 1.0)
        expected = integrate_one_factor(loadings, lower, upper, 200_001)
        assert value == pytest.approx(expected, abs=1e-9)


def test_trivariate_orthant_matches_its_closed_form():
    rng = np.random.default_rng(0)
    roots = rng.normal(size=(200, 3, 3))
    roots /= np.linalg.norm(roots, axis=2, keepdims=True)
    correlations, (i, j) = roots @ roots.mT, np.triu_indices(3, 1)
    values, _ = integrate([pack_row(0, matrix, 0, np.inf) for matrix in correlations])
    expected = 1 / 8 + np.arcsin(correlations[:, i, j]).sum(1) / (4 * np.pi)
    np.testing.assert_allclose(np.exp(values), expected, rtol=0, atol=1e-12)


@pytest.mark.parametrize("size", [2, 3])
def test_value_is_smooth_where_tilting_replaces_the_exact_formula(size):
    covariance, path = build_equicorrelation(size, 0.6), np.linspace(3.3, 4.8, 1501)
    results = [integrate(pack_row(0, covariance, bound, np.inf), 1.0) for bound in path]
    values, gradients = map(np.array, zip(*results, strict=True))
    assert values[0] > np.log(1e-6) and values[-1] < np.log(1e-7)
    slopes = gradients[:, size : 2 * size].sum(1)
    assert np.abs(np.diff(values) - np.diff(path) * (slopes[1:] + slopes[:-1]) / 2).max() < 1e-10


@pytest.mark.parametrize(("size", "max_error"), [(10, 2e-3), (30, 8e-3)])
def test_twist_makes_the_minimum_point_count_accurate(size, max_error):
    """With Botev's tilt alone, the errors are 0.006 and 0.018."""
    differences = np.diff(np.eye(size + 1), axis=0)
    rows = [pack_row(0, differences @ differences.T, 0, np.inf)] * 30
    values, _ = integrate(rows, 1.0, GIVEN_ORDER)
    assert np.sqrt(np.mean((values + special.gammaln(size + 2)) ** 2)) < max_error


@pytest.mark.parametrize("expected", [[0], [1, 0], [3, 1, 5, 0, 2, 4, 6], [3, 1, 5, 0, 2, 4]])
def test_bisection_visits_midpoints_first(expected):
    indices = 10 + np.arange(len(expected))
    bisect_coordinates(indices)
    assert (indices - 10).tolist() == expected


def test_bisection_lowers_the_error_of_an_autoregression():
    rng, covariance = np.random.default_rng(0), linalg.toeplitz(0.8 ** np.arange(10))
    rows = [[pack_row(mean, covariance, 0, np.inf)] * 20 for mean in rng.normal(0, 0.7, (10, 10))]
    given_error, bisection_error = (
        stats.gmean(integrate(rows, 10.0, order)[0].std(1))
        for order in (GIVEN_ORDER, BISECTION_ORDER)
    )
    assert bisection_error < given_error


def test_diagonal_covariance_is_exact_far_below_underflow():
    lower = np.array([-3.0, 0, 40, 1e4])
    value, _ = integrate(pack_row(0, np.eye(4), lower, np.inf), 1.0)
    assert value == pytest.approx(special.log_ndtr(-lower).sum(), rel=1e-13)


@pytest.mark.parametrize("width", [1e-4, 1e-7, 1e-12])
def test_narrow_box_is_its_volume_times_the_density(width):
    covariance, mean = build_equicorrelation(3, 0.6), np.array([1.0, -2, 0.5])
    value, _ = integrate(pack_row(mean, covariance, -width / 2, width / 2))
    expected = stats.multivariate_normal.logpdf(np.zeros(3), mean, covariance) + 3 * np.log(width)
    assert value == pytest.approx(expected, abs=1e-6)


def test_unbounded_coordinates_are_marginalised():
    covariance = build_equicorrelation(5, 0.5)
    rows = [pack_row(0, covariance, [-np.inf, 0, -np.inf, 0, -np.inf], np.inf)]
    rows += [pack_row(0, covariance, -np.inf, np.inf)]
    np.testing.assert_allclose(integrate(rows, 1.0)[0], [np.log(1 / 3), 0], atol=1e-10)


def test_invalid_rows_leave_the_others_alone():
    valid, indefinite = build_equicorrelation(3, 0.5), build_equicorrelation(3, -0.6)
    boxes = [(0, indefinite, 0, 1), (np.nan, valid, 0, 1), (0, valid, np.nan, 1), (0, valid, 1, 1)]
    values, _ = integrate([pack_row(*box) for box in [*boxes, (0, valid, 0, np.inf)]])
    np.testing.assert_allclose(values, [np.nan, np.nan, np.nan, -np.inf, -np.log(4)], atol=4e-4)


def test_unreachable_tolerance_warns():
    with pytest.warns(RuntimeWarning, match="maximum point count"):
        integrate(pack_row(0, build_equicorrelation(3, 0.5), 9, np.inf), 1e-16)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    st.integers(1, 6),
    st.integers(0, 2**32),
    st.sampled_from([1e-2, 1e-3, 1e-4]),
    st.sampled_from(ORDERS),
)
def test_gradient_matches_finite_differences(size, seed, tolerance, order):
    rng = np.random.default_rng(seed)
    lower, upper = rng.choice([-np.inf, -1, 0.3], size), rng.choice([0.5, 2, np.inf], size)
    row = pack_row(rng.normal(0, 2, size), draw_covariance(size, rng), lower, upper)
    _, gradient = integrate(row, tolerance, order)
    for direction in rng.normal(size=(3, len(row))):
        after, before = (
            integrate(row + step * direction, tolerance, order)[0] for step in (1e-5, -1e-5)
        )
        assert (after - before) / 2e-5 == pytest.approx(gradient @ direction, rel=1e-6, abs=1e-6)


def test_gradient_at_a_diagonal_covariance_is_the_limit():
    mean = [0.3, -1, 2]
    rows = [
        pack_row(mean, build_equicorrelation(3, value), 0, [1, np.inf, 4]) for value in (0, 1e-9)
    ]
    exact, nearby = integrate(rows, 1e-6)[1]
    np.testing.assert_allclose(exact, nearby, atol=1e-4)


@pytest.mark.parametrize("size", [4, 5])
def test_value_is_continuous_where_the_point_count_changes(size):
    """Each increment along a path matches the integral of the gradient, far below the tolerance."""
    path = np.linspace(0.05, 0.9, 400)
    rows = np.array(
        [pack_row(np.cos(np.arange(size)), build_equicorrelation(size, r), 0, np.inf) for r in path]
    )
    values, gradients = zip(*(integrate(row, 5e-4) for row in rows), strict=True)
    slopes = np.array(gradients)[:, 3 * size :] @ (1 - np.eye(size)).ravel()
    assert np.abs(np.diff(values) - np.diff(path) * (slopes[1:] + slopes[:-1]) / 2).max() < 1e-5


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.integers(1, 6), st.integers(0, 2**32))
def test_value_does_not_depend_on_units(size, seed):
    rng = np.random.default_rng(seed)
    mean, covariance = rng.normal(size=size), draw_covariance(size, rng)
    units = 10 ** rng.uniform(-9, 9, size)
    scaled = pack_row(units * mean, covariance * np.outer(units, units), -units, 2 * units)
    assert integrate(scaled)[0] == pytest.approx(integrate(pack_row(mean, covariance, -1, 2))[0])
