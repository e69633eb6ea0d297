"""`compute_mvn_log_probability` as a tensor: batches, derivatives, back ends and refusals."""

import pickle

import numpy as np
import pandas as pd
import pytensor
import pytensor.tensor as pt
import pytest
from pymc.logprob.utils import ParameterValueError
from pytensor.graph.replace import vectorize_graph

from pymc_geodesic import compute_mvn_log_probability
from pymc_geodesic.model.graph.evaluation import evaluate_graph
from tests.gaussian.boxes import build_equicorrelation, integrate_one_factor

COVARIANCE = build_equicorrelation(3, 0.5)


def integrate_exactly(mean, lower, upper):
    return integrate_one_factor(np.full(3, np.sqrt(0.5)), lower - mean, upper - mean, 2001)


def test_arguments_of_any_type_give_the_same_value():
    covariance = [[2, 1, 1], [1, 2, 1], [1, 1, 2]]
    values = evaluate_graph(
        [
            compute_mvn_log_probability(0, covariance, 0),
            compute_mvn_log_probability([0, 0, 0], np.array(covariance), [0], np.inf),
            compute_mvn_log_probability(pd.Series([0, 0, 0]), pd.DataFrame(covariance), 0, None),
        ]
    )
    assert values[0] == values[1] == values[2] == pytest.approx(np.log(1 / 4), abs=1e-5)


def test_none_in_a_list_means_no_bound():
    value = compute_mvn_log_probability(0, COVARIANCE, [0, None, None], [None, None, 0])
    assert evaluate_graph([value])[0] == pytest.approx(np.log(1 / 6))


def test_batch_axes_broadcast():
    means, lower = np.arange(6).reshape(2, 1, 3) / 4, np.array([[0.0], [-np.inf], [1], [2]])
    (values,) = evaluate_graph(
        [compute_mvn_log_probability(means, COVARIANCE, lower, 3, tolerance=1e-5)]
    )
    expected = [[integrate_exactly(mean, bound, 3) for bound in lower] for mean in means]
    np.testing.assert_allclose(values, expected, atol=4e-5)
    assert evaluate_graph([compute_mvn_log_probability(np.zeros((0, 3)), COVARIANCE, 0)])[
        0
    ].shape == (0,)


def test_graph_can_be_vectorised():
    mean, means = pt.vector(shape=(3,)), np.array([[0.0, 0, 0], [1, 0, -1]])
    batched = vectorize_graph(
        compute_mvn_log_probability(mean, COVARIANCE, 0), {mean: pt.as_tensor(means)}
    )
    expected = [integrate_exactly(row, 0, np.inf) for row in means]
    np.testing.assert_allclose(evaluate_graph([batched])[0], expected, atol=1e-4)


def build_derivatives(x):
    """With a variable mean, covariance and bounds, beside infinite ones."""
    covariance = x[3] ** 2 * (x[4] + (1 - x[4]) * np.eye(3))
    lower, upper = pt.stack([x[5], -np.inf, 0.0]), pt.stack([np.inf, x[6], x[6]])
    value = compute_mvn_log_probability(x[:3], covariance, lower, upper, tolerance=1e-3)
    return value, pt.grad(value, x)


POINT = np.array([0.2, -0.4, 0.1, 1.3, 0.4, -0.5, 1.5])


def test_first_and_second_derivatives_match_finite_differences():
    x, direction = pt.vector(shape=(7,)), np.random.default_rng(0).normal(size=7)
    value, gradient = build_derivatives(x)
    found, product = evaluate_graph([gradient, pt.grad(gradient @ direction, x)], {x: POINT})
    after, before = (
        evaluate_graph([value, gradient], {x: POINT + h * direction}) for h in (1e-5, -1e-5)
    )
    assert found @ direction == pytest.approx((after[0] - before[0]) / 2e-5, rel=1e-6)
    np.testing.assert_allclose(product, (after[1] - before[1]) / 2e-5, rtol=1e-4, atol=1e-6)


@pytest.mark.slow
@pytest.mark.filterwarnings("error:.*object mode")
def test_numba_function_matches_python_and_survives_pickling():
    x = pt.vector(shape=(7,))
    outputs = list(build_derivatives(x))
    function = pickle.loads(pickle.dumps(pytensor.function([x], outputs, mode="NUMBA")))
    for found, expected in zip(function(POINT), evaluate_graph(outputs, {x: POINT}), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-10)


@pytest.mark.parametrize(("correlation", "upper"), [(-0.6, 1.0), (0.5, -1.0)])
def test_invalid_symbolic_parameters_raise(correlation, upper):
    covariance, bound = pt.matrix(), pt.scalar()
    values = {covariance: build_equicorrelation(3, correlation), bound: np.array(upper)}
    with pytest.raises(ParameterValueError, match="positive definite cov, lower <= upper"):
        evaluate_graph([compute_mvn_log_probability(0, covariance, 0, bound)], values)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"cov": build_equicorrelation(3, -0.6)}, "positive definite"),
        ({"cov": np.ones((3, 3))}, "positive definite"),
        ({"cov": np.tri(3)}, "symmetric"),
        ({"cov": np.ones(3)}, "square matrix"),
        ({"cov": np.eye(3)[:2]}, "square matrix"),
        ({"cov": np.nan * COVARIANCE}, "NaN"),
        ({"mu": np.zeros(4)}, r"`mu` has shape \(4,\)"),
        ({"mu": np.inf}, "finite"),
        ({"lower": [0, np.nan, 0]}, "`lower` contains NaN"),
        ({"upper": [1, 1]}, r"`upper` has shape \(2,\)"),
        ({"upper": [1, -1, 1]}, r"at index \[1\] they are 0 and -1"),
        ({"mu": np.zeros((2, 3)), "upper": np.ones((5, 3))}, "do not broadcast"),
        ({"tolerance": 0}, "positive number"),
        ({"cov": np.eye(50), "tolerance": 1e-8}, "would take about"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        compute_mvn_log_probability(**{"mu": 0, "cov": COVARIANCE, "lower": 0} | arguments)
