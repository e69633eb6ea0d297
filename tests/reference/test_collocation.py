"""The collocation solver against closed forms and SciPy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_allclose
from scipy.integrate import solve_ivp
from scipy.linalg import expm

from pymc_geodesic.reference import (
    CollocationError,
    collocate,
    solve_first_order,
    solve_second_order,
)


def evaluate_tangent_field(t, u):
    return 1 + u**2


@pytest.mark.parametrize(
    ("field", "exact", "duration"),
    [
        (lambda t, u: -u, lambda t: np.exp(-t), 30.0),
        (lambda t, u: u * np.cos(t), lambda t: np.exp(np.sin(t)), 20.0),
        (lambda t, u: u * (1 - u), lambda t: 1 / (1 + 9 * np.exp(-t)), 10.0),
        (evaluate_tangent_field, np.tan, 1.5),
    ],
)
@pytest.mark.parametrize("vectorized", [False, True])
def test_dense_output_matches_closed_forms(field, exact, duration, vectorized):
    solution = solve_first_order(field, exact(0.0), duration, vectorized=vectorized)
    times = np.linspace(0, duration, 101)
    assert_allclose(solution(times), exact(times), rtol=1e-8, atol=1e-9)
    assert_allclose(solution.end, solution(duration), atol=1e-14)


def test_second_order_matches_damped_oscillator():
    u, rate = solve_second_order(lambda t, u, rate: -2 * rate - 10 * u, 0.0, 3.0, 5.0)
    t = np.linspace(0, 5, 101)
    assert_allclose(u(t), np.exp(-t) * np.sin(3 * t), atol=1e-9)
    assert_allclose(rate(t), np.exp(-t) * (3 * np.cos(3 * t) - np.sin(3 * t)), atol=1e-9)


def test_eccentric_orbit_matches_scipy():
    def compute_gravity(t, u, rate):
        return -u / np.linalg.norm(u) ** 3

    times = np.linspace(0, 6, 50)
    expected = solve_ivp(
        lambda t, y: np.r_[y[2:], compute_gravity(t, y[:2], y[2:])],
        (0, 6),
        [1, 0, 0, 0.6],
        method="DOP853",
        t_eval=times,
        rtol=1e-13,
        atol=1e-13,
    )
    u, rate = solve_second_order(compute_gravity, [1, 0], [0, 0.6], 6.0, tolerance=1e-12)
    assert_allclose(np.c_[u(times), rate(times)], expected.y.T, atol=1e-8)


@settings(derandomize=True, deadline=None, max_examples=25)
@given(arrays(float, (3, 3), elements=st.floats(-2, 2)), st.floats(0.01, 2))
def test_linear_system_matches_matrix_exponential(matrix, duration):
    solution = solve_first_order(lambda t, u: matrix @ u, np.eye(3), duration, vectorized=True)
    expected = expm(duration * matrix)
    assert_allclose(solution.end, expected, atol=1e-8 * np.abs(expected).max() + 1e-9)


def test_convergence_rate_and_error_estimate():
    times = np.linspace(0, 1, 201)
    degrees = np.arange(4, 20, 2)
    solutions = [collocate(evaluate_tangent_field, 0.0, degree=degree) for degree in degrees]
    errors = np.array([np.abs(u(times) - np.tan(times)).max() for u in solutions])
    # The largest Bernstein ellipse that excludes the pole at π/2 determines the rate.
    pole = np.pi - 1
    rate = -np.polyfit(degrees, np.log(errors), 1)[0]
    assert rate == pytest.approx(np.log(pole + np.sqrt(pole**2 - 1)), rel=0.05)
    estimates = np.array([u.error for u in solutions]) * (1 + np.tan(1))
    assert np.all((errors < estimates) & (estimates < 10 * errors))


def test_noncontracting_interval_is_split():
    with pytest.raises(CollocationError, match="does not contract"):
        collocate(lambda t, u: -40 * u, 1.0)
    solution = solve_first_order(lambda t, u: -40 * u, 1.0)
    assert len(solution.breaks) > 2
    assert solution(0.1) == pytest.approx(np.exp(-4), abs=1e-10)


def test_discontinuous_field_is_resolved():
    solution = solve_first_order(lambda t, u: float(t > 0.3), 0.0, tolerance=1e-8)
    assert solution.end == pytest.approx(0.7, abs=1e-6)


@pytest.mark.parametrize(
    "field",
    [
        evaluate_tangent_field,
        lambda t, u: np.sqrt(1 - t),
        lambda t, u: u * np.nan,
        lambda t, u: -1e9 * u + 1,
    ],
    ids=["singular", "undefined", "nan", "stiff"],
)
def test_unsolvable_equation_raises(field):
    with pytest.raises(CollocationError, match="stalled at t"):
        solve_first_order(field, 0.0, 2.0, vectorized=True, max_pieces=100)


def test_evaluations_are_counted():
    calls = []
    solution = solve_first_order(lambda t, u: calls.append(t) or -9 * u, 1.0)
    assert solution.evaluations == len(calls)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: solve_first_order(evaluate_tangent_field, np.nan), "NaN"),
        (lambda: solve_first_order(evaluate_tangent_field, 0.0, -1.0), "duration"),
        (lambda: solve_first_order(evaluate_tangent_field, 0.0, degree=2.5), "degree"),
        (lambda: solve_first_order(evaluate_tangent_field, 0.0, tolerance=0), "tolerance"),
        (lambda: solve_first_order(lambda t, u: 1.0, [0, 0]), "returned shape"),
        (lambda: solve_second_order(lambda t, u, v: u, [0, 0], [1]), "velocity has"),
        (lambda: solve_first_order(evaluate_tangent_field, 0.0)(1.1), "known only"),
    ],
)
def test_invalid_input_raises(call, message):
    with pytest.raises(ValueError, match=message):
        call()
