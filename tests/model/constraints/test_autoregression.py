"""`is_stationary` against the eigenvalues of the companion matrix."""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest

from pymc_geodesic.model import constrain, is_stationary, read_region
from pymc_geodesic.model.graph.evaluation import evaluate_graph
from pymc_geodesic.model.graph.stationarity import build_stationarity_slack
from tests.model.oracles import compute_spectral_radius

SHAPES = [(1, 1), (2, 1), (5, 1), (1, 3), (3, 2)]


def evaluate(graph):
    return evaluate_graph([graph])[0]


def evaluate_slack(lags):
    return evaluate(build_stationarity_slack(pt.as_tensor(lags)))


def draw_lags(count, lag_count, series_count):
    shape = count, lag_count, series_count, series_count
    return np.random.default_rng(0).normal(0, 0.8 / np.sqrt(lag_count * series_count), shape)


@pytest.mark.parametrize(("lag_count", "series_count"), SHAPES)
def test_relation_holds_where_spectral_radius_is_below_one(lag_count, series_count):
    lags = draw_lags(200, lag_count, series_count)
    expected = compute_spectral_radius(lags) < 1
    assert 0.1 < expected.mean() < 0.9
    np.testing.assert_array_equal(evaluate(is_stationary(*lags.swapaxes(0, 1))), expected)


@pytest.mark.parametrize(("lag_count", "series_count"), SHAPES)
def test_gradient_matches_differences_inside_and_outside(lag_count, series_count):
    lags = pt.as_tensor(values := draw_lags(20, lag_count, series_count))
    gradient = evaluate(pt.grad(build_stationarity_slack(lags).sum(), lags))
    move = 1e-7 * np.random.default_rng(1).normal(size=values.shape)
    expected = (evaluate_slack(values + move) - evaluate_slack(values - move)) / 2
    np.testing.assert_allclose((gradient * move).sum(axis=(1, 2, 3)), expected, 1e-4, 1e-13)


def test_slack_is_independent_of_units():
    lags, units = draw_lags(20, 2, 3), np.array([1e-6, 1, 1e7])
    np.testing.assert_allclose(evaluate_slack(lags * units[:, None] / units), evaluate_slack(lags))


def test_slack_at_repeated_and_unit_roots():
    jordan_block = np.array([[[0.5, 1], [0, 0.5]]])
    np.testing.assert_allclose(evaluate_slack(jordan_block), 1 / (1 + 4 * 0.25 / 0.75))
    assert evaluate_slack(np.zeros((3, 2, 2))) == 1
    assert not evaluate(is_stationary(np.eye(2)))
    assert not evaluate(is_stationary(np.full((2, 2), np.nan)))


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ((0.5,), True),
        ((1,), False),
        ((1.2, -0.5), True),
        (([1.2, -0.5],), True),
        ((pd.Series([0.5, 0.3, 0.3]),), False),
        (([1.2, 0.6, 0.1], [-0.5, 0.6, 0.1]), [True, False, True]),
        (([1.2, 0.6], 0, -0.3), [True, True]),
        (([[0, 2], [0, 0]],), True),
        ((pd.DataFrame([[0, 2], [1, 0]]),), False),
        (([0.5 * np.eye(2), 0.6 * np.eye(2)],), False),
        ((np.array([0.5, 0.7])[:, None, None] * np.eye(2), 0.4 * np.eye(2)), [True, False]),
    ],
)
def test_argument_forms(arguments, expected):
    assert evaluate(is_stationary(*arguments)).tolist() == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((), "at least one lag"),
        ((np.zeros((4, 2)),), r"square matrices.*\(4, 2\)"),
        ((np.eye(2), np.eye(3)), "square matrices of one size"),
        ((np.eye(2), 0.5), "square matrices of one size"),
        ((np.zeros(2), np.zeros(3)), "different shapes"),
        ((np.zeros(0),), "empty"),
        ((np.eye(101), np.eye(101)), "at most 200"),
    ],
)
def test_invalid_arguments_raise(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        is_stationary(*arguments)


def test_low_orders_are_linear_and_others_are_conditions():
    with pm.Model(coords={"lag": [1, 2]}):
        constrain("ar", is_stationary(pm.Normal("rho", dims="lag")))
        constrain("var", is_stationary(pm.Normal("A", shape=(3, 2, 2))))
        region = read_region()
    assert [slack.name for slack in region.slacks] == ["ar.0", "ar.1", "ar.2"]
    assert region.conditions[0].labels == ["var[0]", "var[1]", "var[2]"]
