"""Draws of a truncated Gaussian against plain rejection and exact moments."""

import numpy as np
import pytest
from scipy import stats

from pymc_geodesic.gaussian import draws as draws_module
from pymc_geodesic.gaussian.draws import draw_truncated_gaussian
from tests.gaussian.boxes import build_equicorrelation, integrate_one_factor
from tests.montecarlo import FALSE_POSITIVE_RATE, assert_mean

MEAN = np.array([0.5, -1.0, 0.0, 2.0])
COVARIANCE = np.array([[1, 0.6, -0.4, 0], [0.6, 2, 0.3, 1], [-0.4, 0.3, 1, 0.2], [0, 1, 0.2, 3]])
LOWER, UPPER = np.array([0, -np.inf, -1, -np.inf]), np.array([np.inf, 0, 0.5, np.inf])


def assert_matches_rejection(draws, lower, upper, matrix):
    proposals = np.random.default_rng(1).multivariate_normal(MEAN, COVARIANCE, 400_000)
    projected = proposals @ matrix.T
    expected = proposals[((lower <= projected) & (projected <= upper)).all(1)]
    assert ((lower <= draws @ matrix.T) & (draws @ matrix.T <= upper)).all()
    found, expected = (
        np.c_[x, np.reshape(x[..., None] * x[:, None], (-1, 16))] for x in (draws, expected)
    )
    assert_mean(found[None], expected.mean(0), stats.sem(expected))


@pytest.mark.parametrize("matrix", [None, np.eye(4) + np.eye(4, k=1), np.diff(np.eye(4), axis=0)])
def test_draws_match_plain_rejection(matrix):
    rows = np.eye(4) if matrix is None else matrix
    bounds, rng = (LOWER[: len(rows)], UPPER[: len(rows)]), np.random.default_rng(0)
    draws = draw_truncated_gaussian(MEAN, COVARIANCE, *bounds, matrix, (40_000,), rng)
    assert_matches_rejection(draws, *bounds, rows)


def test_walk_takes_over_where_rejection_gives_up(monkeypatch):
    monkeypatch.setattr(draws_module, "_MAX_WORK_PER_DRAW", 0)
    draws, repeated = (
        draw_truncated_gaussian(MEAN, COVARIANCE, LOWER, UPPER, None, (5000,), rng)
        for rng in map(np.random.default_rng, [0, 0])
    )
    assert draws_module._tune_walk.cache_info().currsize > 0
    np.testing.assert_array_equal(draws, repeated)
    assert_matches_rejection(draws, LOWER, UPPER, np.eye(4))
    assert abs(np.corrcoef(draws[1:, 3], draws[:-1, 3])[0, 1]) < 4 / np.sqrt(5000)


@pytest.mark.parametrize(("size", "bound"), [(5, 16.0), (100, 0.0)])
def test_mean_in_a_far_tail_and_in_many_dimensions(size, bound):
    covariance, loadings = build_equicorrelation(size, 0.5), np.full(size, np.sqrt(0.5))
    bounds, rng = (np.array([bound]), np.array([np.inf])), np.random.default_rng(0)
    draws = draw_truncated_gaussian(np.zeros(1), covariance, *bounds, None, (4000,), rng)
    after, before = (integrate_one_factor(loadings, bound + h, np.inf, 4001) for h in (1e-4, -1e-4))
    # The mean is the covariance times the gradient of the log-probability in the mean.
    assert_mean(draws.mean(1)[None], covariance[0].sum() * (before - after) / 2e-4 / size)


def test_each_batch_entry_has_its_own_parameters():
    means, rng = np.array([-30.0, 0, 3]).reshape(3, 1, 1), np.random.default_rng(0)
    draws = draw_truncated_gaussian(
        means, np.eye(1), np.zeros(1), np.full(1, 4), None, (900, 3, 2), rng
    )
    for index, mean in enumerate(means.ravel()):
        expected = stats.truncnorm(-mean, 4 - mean, mean)
        assert stats.kstest(draws[:, index].ravel(), expected.cdf).pvalue > FALSE_POSITIVE_RATE


@pytest.mark.parametrize(
    ("correlation", "upper", "message"), [(-0.6, 1, "positive definite"), (0.5, 0, "less than")]
)
def test_invalid_parameters_are_refused(correlation, upper, message):
    parameters = np.zeros(3), build_equicorrelation(3, correlation), np.zeros(3), np.full(3, upper)
    with pytest.raises(ValueError, match=message):
        draw_truncated_gaussian(*parameters, None, None, np.random.default_rng(0))
