"""The shift of a posterior by the cubature's error, at the tolerance that the distributions use.

The shift is linear in the error of the log-likelihood's gradient. The scramblings are unbiased and
independent, so repeated boxes give the root mean square of that error. The error models were not
fitted to these covariances and dimensions.
"""

import numpy as np
import pytest
from scipy import special

from pymc_geodesic.gaussian.accuracy import choose_tolerance, measure_imbalance
from pymc_geodesic.gaussian.draws import draw_truncated_gaussian
from pymc_geodesic.gaussian.ordering import BISECTION_ORDER, GIVEN_ORDER
from tests.gaussian.boxes import integrate, pack_row

MAX_BIAS = 0.1 / np.sqrt(2500)
"""In posterior standard deviations: a tenth of the Monte Carlo error at an ESS of 2,500."""
SLOW = pytest.mark.slow


def build_correlation(family, parameter, size, rng):
    indices = np.arange(size)
    lags = abs(indices - indices[:, None])
    match family:
        case "autoregressive":
            covariance = parameter**lags
        case "squared-exponential":
            covariance = np.exp(-(lags**2) / 8) + parameter * np.eye(size)
        case "random-walk":
            covariance = np.minimum.outer(indices, indices) + parameter
        case "blocks":
            is_same_block = np.equal.outer(indices // 3, indices // 3)
            covariance = parameter * is_same_block + (1 - parameter) * np.eye(size)
        case "Wishart":
            root = rng.normal(size=(size, round(parameter * size)))
            covariance = root @ root.T
    scale = np.sqrt(np.diag(covariance))
    return covariance / np.outer(scale, scale)


def measure_bias(scores, errors, row_count):
    """The largest root mean square shift of a parameter, in its posterior standard deviations.

    ``errors`` are draws of the total gradient's error over ``sqrt(row_count)``. Each parameter has
    a standard normal prior.
    """
    inverse = np.linalg.inv(np.cov(scores.T) + np.eye(scores.shape[1]) / row_count)
    return np.sqrt((np.mean((errors @ inverse) ** 2, axis=0) / np.diag(inverse)).max())


def measure_probit_bias(correlation, means, row_count, tolerance, sample_count, rng):
    """Over the intercepts and the correlations, from the errors of ``sample_count`` rows."""
    size = len(correlation)
    is_positive = means + rng.multivariate_normal(np.zeros(size), correlation, len(means)) > 0
    bounds = np.where(is_positive, 0, -np.inf), np.where(is_positive, np.inf, 0)
    rows = [pack_row(mean, correlation, *pair) for mean, *pair in zip(means, *bounds, strict=True)]
    i, j = np.tril_indices(size, -1)

    def compute_scores(rows, tolerance):
        gradients = integrate(rows, tolerance)[1]
        return np.c_[gradients[:, :size], 2 * gradients[:, 3 * size + size * i + j]]

    first, second = np.split(compute_scores(2 * rows[:sample_count], tolerance), 2)
    return measure_bias(compute_scores(rows, np.inf), (first - second) / np.sqrt(2), row_count)


def choose_probit_tolerance(means, row_count):
    variances = 4 * special.ndtr(means) * special.ndtr(-means)
    imbalance = measure_imbalance(variances.mean(0))
    return choose_tolerance(means.shape[1], row_count, row_count, imbalance)


@pytest.mark.parametrize(
    ("family", "parameter", "size", "row_count", "centre", "spread"),
    [
        ("Wishart", 1.5, 4, 100, 0, 0.7),
        ("autoregressive", -0.9, 4, 20_000, 0, 1),
        pytest.param("autoregressive", 0.7, 6, 100, 0, 0.7, marks=SLOW),
        pytest.param("autoregressive", 0.9, 7, 2000, 0, 0.7, marks=SLOW),
        pytest.param("autoregressive", 0.8, 12, 100, 0, 1, marks=SLOW),
        pytest.param("autoregressive", 0.6, 22, 300, 0, 0.7, marks=SLOW),
        pytest.param("random-walk", 2, 10, 1000, 0, 0.7, marks=SLOW),
        pytest.param("squared-exponential", 0.3, 9, 100, 0.5, 0.7, marks=SLOW),
        pytest.param("blocks", 0.6, 9, 2000, np.linspace(-2, 0, 9), 0.5, marks=SLOW),
        pytest.param("Wishart", 1.5, 6, 100, 0, 0.7, marks=SLOW),
        pytest.param("Wishart", 2.5, 7, 5000, 0, 5, marks=SLOW),
        pytest.param("Wishart", 2.5, 12, 1000, 0, 0.7, marks=SLOW),
    ],
)
def test_probit_bias_is_under_the_limit(family, parameter, size, row_count, centre, spread):
    rng = np.random.default_rng(size)
    correlation = build_correlation(family, parameter, size, rng)
    means = rng.normal(centre, spread, (2000, size))
    tolerance = choose_probit_tolerance(means, row_count)
    assert measure_probit_bias(correlation, means, row_count, tolerance, 60, rng) < MAX_BIAS


@SLOW
def test_bias_is_under_the_limit_where_two_outcomes_almost_never_coincide():
    """The scores of fewer rows would miss those coincidences, and understate the information."""
    rng, row_count = np.random.default_rng(7), 5000
    correlation = build_correlation("autoregressive", -0.6, 7, rng)
    means = rng.normal(-1.6, 0.3, (40_000, 7))
    tolerance = choose_probit_tolerance(means, row_count)
    assert measure_probit_bias(correlation, means, row_count, tolerance, 60, rng) < MAX_BIAS


@pytest.mark.parametrize(("centre", "spread"), [(-2, 0.5), pytest.param(0, 6, marks=SLOW)])
def test_rare_or_predictable_outcomes_need_the_imbalance(centre, spread):
    rng, row_count = np.random.default_rng(0), 10_000
    correlation = build_correlation("Wishart", 3, 6, rng)
    means = rng.normal(centre, spread, (4000, 6))
    tolerances = choose_probit_tolerance(means, row_count), choose_tolerance(6, 1, 1)
    bias, uncorrected_bias = (
        measure_probit_bias(correlation, means, row_count, tolerance, 100, rng)
        for tolerance in tolerances
    )
    assert bias < MAX_BIAS < uncorrected_bias


@pytest.mark.parametrize(
    ("family", "parameter", "size", "row_count", "upper", "order"),
    [
        ("Wishart", 2, 3, 1000, np.inf, BISECTION_ORDER),
        ("autoregressive", 0.9, 4, 100_000, np.inf, BISECTION_ORDER),
        ("Wishart", 3, 6, 1000, np.inf, BISECTION_ORDER),
        pytest.param("autoregressive", 0.9, 7, 100, np.inf, BISECTION_ORDER, marks=SLOW),
        pytest.param("autoregressive", 0.8, 12, 50, 2, BISECTION_ORDER, marks=SLOW),
        pytest.param("autoregressive", -0.5, 9, 300, np.inf, GIVEN_ORDER, marks=SLOW),
        pytest.param("autoregressive", 0.8, 7, 100, np.inf, GIVEN_ORDER, marks=SLOW),
        pytest.param("blocks", 0.4, 6, 30_000, np.inf, BISECTION_ORDER, marks=SLOW),
        pytest.param("squared-exponential", 0.3, 9, 100, 2, BISECTION_ORDER, marks=SLOW),
        pytest.param("Wishart", 2.5, 10, 1000, np.inf, BISECTION_ORDER, marks=SLOW),
        pytest.param("Wishart", 4, 20, 300, np.inf, BISECTION_ORDER, marks=SLOW),
    ],
)
def test_shared_normaliser_bias_is_under_the_limit(
    family, parameter, size, row_count, upper, order
):
    rng = np.random.default_rng(size)
    mean, covariance = rng.normal(0, 0.7, size), build_correlation(family, parameter, size, rng)
    bounds = np.zeros(size), np.full(size, float(upper))
    draws = draw_truncated_gaussian(mean, covariance, *bounds, None, (2000,), rng)
    residuals, (i, j) = np.linalg.solve(covariance, (draws - mean).T).T, np.tril_indices(size)
    # An element off the diagonal stands for its mirror too.
    multiplicities = np.r_[np.ones(size), 2 - (i == j)]
    scores = multiplicities * np.c_[residuals, residuals[:, i] * residuals[:, j] / 2]
    rows = [pack_row(mean, covariance, *bounds)] * 10
    gradients = integrate(rows, choose_tolerance(size, 1, row_count), order)[1]
    gradients = multiplicities * gradients[:, np.r_[:size, 3 * size + size * i + j]]
    errors = (gradients - gradients.mean(0)) * np.sqrt(row_count * len(rows) / (len(rows) - 1))
    assert measure_bias(scores, errors, row_count) < MAX_BIAS
