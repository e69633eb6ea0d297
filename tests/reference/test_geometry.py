"""Each formula of the geometry against finite differences of the metric, or a closed form."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.integrate import solve_ivp

from pymc_geodesic.reference import Geometry, chebyshev_flow
from tests.reference.shapes import TRIANGLE, differentiate, draw_constraints, draw_metric_options

X = np.array([0.1, -0.05, 0.08])
U, V, W = 0.4 * np.random.default_rng(0).normal(size=(3, 3))


@pytest.fixture(params=["paper", "weighted"])
def geometry(request):
    rng = np.random.default_rng(1)
    A, b = draw_constraints(rng)
    return Geometry(A, b, **(draw_metric_options(rng, A) if request.param == "weighted" else {}))


def compute_christoffel(geometry, x):
    """Return ``Γ[k, i, j]`` at `x`, from finite differences of the metric."""
    d = differentiate(geometry.metric, x)
    lowered = (d + d.transpose(0, 2, 1) - d.transpose(2, 0, 1)) / 2
    return np.einsum("kl,lij->kij", np.linalg.inv(geometry.metric(x)), lowered)


def compute_riemann_tensor(geometry, x):
    """Return ``R[l, i, j, k]``, the components of ``R(eᵢ, eⱼ) eₖ``, from finite differences."""
    gamma = compute_christoffel(geometry, x)
    derivative = differentiate(lambda y: compute_christoffel(geometry, y), x, 1e-4)
    half = np.einsum("ljki->lijk", derivative)
    half += np.einsum("lim,mjk->lijk", gamma, gamma)
    return half - half.transpose(0, 2, 1, 3)


def test_metric_is_barrier_hessian():
    rng = np.random.default_rng(2)
    A, b = draw_constraints(rng)
    options = draw_metric_options(rng, A)

    def evaluate_barrier(x):
        return -options["weights"] @ np.log(b - A @ x) + x @ options["M"] @ x / 2

    hessian = differentiate(lambda x: differentiate(evaluate_barrier, x, 1e-4), X, 1e-4)
    geometry = Geometry(A, b, **options)
    assert_allclose(geometry.metric(X), hessian, rtol=1e-5)
    assert geometry.log_det_metric(X) == pytest.approx(np.linalg.slogdet(hessian)[1], abs=1e-5)


def test_drift_is_half_divergence_of_inverse_metric(geometry):
    derivative = differentiate(lambda x: np.linalg.inv(geometry.metric(x)), X)
    assert_allclose(geometry.drift(X), np.einsum("ijj->i", derivative) / 2, atol=1e-8)


def test_geodesic_and_transport_solve_christoffel_equations(geometry):
    def evaluate_field(t, state):
        x, velocity, transported = state.reshape(3, 3)
        connection = -compute_christoffel(geometry, x) @ velocity
        return np.r_[velocity, connection @ velocity, connection @ transported]

    t = np.linspace(0, 1, 5)
    expected = solve_ivp(
        evaluate_field, (0, 1), np.r_[X, V, W], "DOP853", t, rtol=1e-9, atol=1e-10
    ).y.T
    path = geometry.geodesic(X, V)
    actual = np.c_[path.position(t), path.velocity(t), path.transport(W, t)]
    assert_allclose(actual, expected, atol=1e-7)
    assert_allclose(path.momentum(), geometry.metric(path.position()) @ path.velocity(), atol=1e-8)


def test_orthant_geodesics_are_exponential():
    x, v = np.array([1e-9, 2.0, 1e9]), np.array([3e-9, -24.0, 1e9])
    assert_allclose(Geometry(-np.eye(3), np.zeros(3)).exp(x, v), x * np.exp(v / x), rtol=1e-9)


def test_transport_preserves_orthonormality(geometry):
    path = geometry.geodesic(X, 2 * V)
    t = np.linspace(0, 1, 7)
    for x, frame in zip(path.position(t), path.frame(t), strict=True):
        assert_allclose(frame.T @ geometry.metric(x) @ frame, np.eye(3), atol=1e-8)


def test_curvature_matches_finite_differences(geometry):
    tensor = compute_riemann_tensor(geometry, X)
    expected = np.einsum("lijk,i,j,k->l", tensor, U, V, W)
    assert np.abs(expected).max() > 1e-3
    assert_allclose(geometry.riemann(X, U, V, W), expected, atol=1e-6)
    assert geometry.ricci(X, V) == pytest.approx(np.einsum("iijk,j,k", tensor, V, V), abs=1e-6)


def test_lemma_48_statement_holds_and_proof_formula_fails():
    geometry = Geometry(*draw_constraints(np.random.default_rng(1)))
    scaled = -geometry.A / (geometry.b - geometry.A @ X)[:, None]
    inverse = np.linalg.pinv(scaled)
    P = scaled @ inverse
    u, v, w = scaled @ U, scaled @ V, scaled @ W
    stated = inverse @ (v * (P @ (w * u)) - (P @ (v * w)) * u)
    rewritten = inverse @ (w * (P @ (v * u)) - (P @ (v * w)) * u)
    assert_allclose(geometry.riemann(X, U, V, W), stated, atol=1e-12)
    assert not np.allclose(stated, rewritten, atol=1e-4)
    assert geometry.ricci(X, U) == pytest.approx(u @ P**2 @ u - P.diagonal() @ P @ u**2)


def test_box_has_zero_curvature():
    box = Geometry(np.r_[np.eye(3), -np.eye(3)], np.ones(6))
    assert_allclose(box.riemann(X, U, V, W), 0, atol=1e-14)
    assert box.geodesic(X, V).log_det_differential() == pytest.approx(0, abs=1e-9)


def test_jacobi_field_matches_finite_differences(geometry):
    t = np.array([0.3, 1.0])
    velocity_change = W - compute_christoffel(geometry, X) @ U @ V

    def integrate_perturbed(s):
        return geometry.geodesic(X + s * U, V + s * velocity_change).position(t)

    expected = differentiate(integrate_perturbed, np.zeros(1), 1e-4)[..., 0]
    assert_allclose(geometry.geodesic(X, V).jacobi_field(U, W, t), expected, atol=1e-6)


def test_differential_matches_finite_differences(geometry):
    path = geometry.geodesic(X, V)
    derivative = differentiate(lambda v: geometry.exp(X, v), V, 1e-4)
    assert_allclose(path.differential(), derivative, atol=1e-6)
    volumes = (geometry.log_det_metric(path.position()) - geometry.log_det_metric(X)) / 2
    expected = np.linalg.slogdet(derivative)[1] + volumes
    assert path.log_det_differential() == pytest.approx(expected, abs=1e-5)


@settings(derandomize=True, deadline=None, max_examples=15)
@given(st.integers(0, 10**6), st.integers(1, 4), st.floats(0.1, 3))
def test_geodesic_speed_reversal_and_inversion(seed, dim, speed):
    rng = np.random.default_rng(seed)
    geometry = Geometry(*draw_constraints(rng, dim))
    x, v = np.zeros(dim), rng.normal(size=dim)
    v *= speed / geometry.norm(x, v)
    path = geometry.geodesic(x, v)
    y = path.position()
    assert geometry.norm(y, path.velocity()) == pytest.approx(speed, rel=1e-8)
    assert_allclose(geometry.exp(y, -path.velocity()), x, atol=1e-8)
    assert_allclose(geometry.exp(x, geometry.log(x, y)), y, atol=1e-7)


def test_exp_is_invariant_to_ill_conditioned_linear_map():
    rng = np.random.default_rng(3)
    A, b = draw_constraints(rng)
    change = rng.normal(size=(3, 3)) * [1e-8, 1, 1e8]
    x, v = np.linalg.solve(change, np.c_[X, V]).T
    assert_allclose(change @ Geometry(A @ change, b).exp(x, v), Geometry(A, b).exp(X, V), atol=1e-9)


def test_unconstrained_flow_is_linear():
    M = np.diag([1.0, 4.0, 9.0])
    displacement, momentum = chebyshev_flow(np.empty((0, 3)), np.empty(0), np.empty(0), M, V, 0.5)
    assert_allclose(displacement, 0.5 * V / M.diagonal())
    assert_allclose(momentum, V)


@pytest.mark.parametrize("magnitude", [1e3, 1e200, np.nan])
def test_flow_returns_none_on_failure(magnitude):
    A, b = draw_constraints(np.random.default_rng(4))
    assert chebyshev_flow(A, b, np.ones(len(b)), np.zeros((3, 3)), magnitude * V, 1.0) is None


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: TRIANGLE.metric([0.5, 0.5]), "slack of row 2 is 0"),
        (lambda: TRIANGLE.log([0.2, 0.2], [2, 2]), "y must lie strictly inside"),
        (lambda: TRIANGLE.exp([0.2, 0.2], [1, 2, 3]), r"v must have shape \(2,\)"),
        (lambda: TRIANGLE.drift([0.2, np.nan]), "x contains NaN"),
        (lambda: Geometry([1, 2], [1]), "A must be a dense matrix"),
        (lambda: Geometry([[1, 0], [-1, 0]], [1, 1]), "whole line"),
        (lambda: Geometry([[1, 3], [-0.7, -2.1]], [1, 1]), "whole line"),
        (lambda: Geometry([[1]], [1], weights=[0]), "weights must be positive"),
        (lambda: Geometry([[1]], [1], M=[[-1]]), "positive semidefinite"),
    ],
)
def test_invalid_input_raises(call, message):
    with pytest.raises(ValueError, match=message):
        call()
