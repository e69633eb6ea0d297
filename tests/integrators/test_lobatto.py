import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import linalg

from pymc_geodesic.geometry.hamiltonian import apply_kick
from pymc_geodesic.integrators.lobatto import LobattoSolver, integrate_geodesic, solve_by_newton
from pymc_geodesic.jit.loops import expm1
from pymc_geodesic.metrics.barrier import (
    compute_log_det,
    count_momentum_variates,
    draw_momentum,
    factor_at_position,
    solve_metric,
)
from tests.polytopes import build_birkhoff
from tests.targets import (
    MIXED,
    build_shell,
    draw_random_inequalities,
    start_untuned_chain,
    use_random_metric,
)

BACKENDS = ["dense", "sparse"]


def build_linear_kernel(constraints, backend, seed=0, rank=2):
    manifold = start_untuned_chain(constraints, backend=backend).kernel.manifold
    manifold.position[:] = manifold.space.centre
    use_random_metric(manifold, seed, rank)
    return manifold


def sample_momentum(manifold, seed):
    metric, momentum = manifold.metric, np.zeros(manifold.space.size)
    normals = np.random.default_rng(seed).normal(size=count_momentum_variates(metric))
    draw_momentum(metric, normals, momentum)
    return momentum


def integrate_steps(manifold, position, momentum, step, step_count=1):
    solver = LobattoSolver.build(manifold.metric)
    position, momentum = (
        np.full(manifold.space.size, value, float) for value in (position, momentum)
    )
    solver.log_ratio[:] = 0
    assert factor_at_position(manifold.metric, position)
    for _ in range(step_count):
        assert integrate_geodesic(solver, manifold.metric, position, momentum, step)
    return position, momentum


def compute_velocity(manifold, momentum):
    solve_metric(manifold.metric, momentum, out := np.zeros(len(momentum)))
    return out


def test_expm1_is_accurate_over_its_range():
    y = np.concatenate([np.linspace(-35, 6, 400), [1e-300, -1e-9]])
    np.testing.assert_allclose([expm1(value) for value in y], np.expm1(y), rtol=1e-13)


@pytest.mark.parametrize("backend", BACKENDS)
def test_orthant_geodesic_is_linear_in_log_coordinates(backend):
    manifold = start_untuned_chain({"lb": np.zeros(3)}, backend=backend).kernel.manifold
    start, log_velocity = np.array([1e-6, 1.0, 300.0]), np.array([1.0, -2.0, 0.5])
    end, momentum = integrate_steps(manifold, start, log_velocity / start, 1.5)
    np.testing.assert_allclose(end, start * np.exp(1.5 * log_velocity), rtol=1e-6)
    np.testing.assert_allclose(momentum * end, log_velocity, rtol=1e-6)


@pytest.mark.parametrize("backend", BACKENDS)
def test_interval_geodesic_converges_at_second_order(backend):
    def compute_arc_length(x):
        root = np.sqrt(1 + x**2)
        return np.sqrt(2) * (np.sqrt(2) * np.arctanh(np.sqrt(2) * x / root) - np.arcsinh(x))

    manifold, start = (
        start_untuned_chain({"lb": [-1], "ub": [1]}, backend=backend).kernel.manifold,
        -0.4,
    )
    unit_momentum = np.hypot(1 / (1 + start), 1 / (1 - start))
    ends = [
        integrate_steps(manifold, start, unit_momentum, 2 / step_count, step_count)[0][0]
        for step_count in (8, 16, 32)
    ]
    errors = np.abs(compute_arc_length(np.array(ends)) - compute_arc_length(start) - 2)
    assert errors[-1] < 1e-3
    np.testing.assert_allclose(np.log2(errors[:-1] / errors[1:]), 2, atol=0.1)


@pytest.mark.parametrize("backend", BACKENDS)
@settings(max_examples=40, derandomize=True, deadline=None)
@given(seed=st.integers(0, 10**6), step=st.floats(0.01, 2.0))
def test_step_is_reversible_at_any_step_size(backend, seed, step):
    manifold = build_linear_kernel(MIXED, backend, seed)
    start, momentum = manifold.space.centre, sample_momentum(manifold, seed)
    expected = compute_velocity(manifold, momentum)
    end, end_momentum = integrate_steps(manifold, start, momentum, step)
    returned, returned_momentum = integrate_steps(manifold, end, -end_momentum, step)
    np.testing.assert_allclose(returned, start, atol=1e-5)
    np.testing.assert_allclose(
        compute_velocity(manifold, -returned_momentum), expected, atol=1e-5 / step
    )


def build_nonlinear_kernel(backend):
    """Return a manifold on the intersection of `MIXED` with a spherical shell."""
    manifold = start_untuned_chain(
        MIXED, constraint_functions=build_shell(6, 0.05), backend=backend, x=[0.3, 0.2, 0, 0, 0, 0]
    ).kernel.manifold
    use_random_metric(manifold)
    return manifold


@pytest.mark.parametrize("backend", BACKENDS)
def test_nonlinear_step_is_reversible(backend):
    manifold = build_nonlinear_kernel(backend)
    for seed in range(10):
        integrate_steps(manifold, manifold.position, 0, 0, step_count=0)
        momentum = sample_momentum(manifold, seed)
        expected = compute_velocity(manifold, momentum)
        end, end_momentum = integrate_steps(
            manifold, manifold.position, momentum, 0.1, step_count=3
        )
        returned, returned_momentum = integrate_steps(
            manifold, end, -end_momentum, 0.1, step_count=3
        )
        assert np.linalg.norm(end - manifold.position) > 0.02
        np.testing.assert_allclose(returned, manifold.position, atol=1e-6)
        np.testing.assert_allclose(
            compute_velocity(manifold, -returned_momentum), expected, atol=1e-5
        )


@pytest.mark.parametrize("backend", BACKENDS)
def test_nonlinear_force_matches_log_det_gradient(backend):
    manifold = build_nonlinear_kernel(backend)
    displacement = compute_velocity(manifold, sample_momentum(manifold, 4))
    force = np.zeros(manifold.space.size)
    apply_kick(manifold.hamiltonian, manifold.point, 1.0, force)
    values = []
    for offset in (1e-6, -1e-6):
        integrate_steps(manifold, manifold.position + offset * displacement, 0, 0, step_count=0)
        values.append(compute_log_det(manifold.metric))
    assert (values[0] - values[1]) / 2e-6 == pytest.approx(-2 * force @ displacement, rel=1e-6)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("is_nonlinear", [False, True])
def test_step_is_symplectic(backend, is_nonlinear):
    manifold, step = (
        (build_nonlinear_kernel(backend), 0.2)
        if is_nonlinear
        else (build_linear_kernel(MIXED, backend), 0.8)
    )
    basis, centre = linalg.null_space(manifold.space.E.toarray()), manifold.position
    dim = basis.shape[1]

    def apply_step(state):
        end, momentum = integrate_steps(
            manifold, centre + basis @ state[:dim], basis @ state[dim:], step
        )
        return np.concatenate([(end - centre) @ basis, momentum @ basis])

    state = np.concatenate([np.zeros(dim), sample_momentum(manifold, 1) @ basis])
    jacobian = (
        np.array([apply_step(state + h) - apply_step(state - h) for h in 1e-3 * np.eye(2 * dim)])
        / 2e-3
    )
    symplectic_form = np.kron([[0, 1], [-1, 0]], np.eye(dim))
    np.testing.assert_allclose(jacobian @ symplectic_form @ jacobian.T, symplectic_form, atol=1e-3)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("step", [0.3, 3.0])
def test_newton_matches_fixed_point_solution(backend, step):
    manifold = build_linear_kernel(MIXED, backend)
    solver, start = LobattoSolver.build(manifold.metric), manifold.space.centre
    momentum = sample_momentum(manifold, 2)
    end, _ = integrate_steps(manifold, start, momentum, step)
    integrate_steps(manifold, start, momentum, step, step_count=0)
    assert solve_by_newton(solver, manifold.metric, start, momentum, step)
    np.testing.assert_allclose(start + solver.displacement, end, atol=1e-6)


@pytest.mark.parametrize("rank", [0, 3])
@pytest.mark.parametrize(
    "constraints", [MIXED, build_birkhoff(4), build_birkhoff(30), draw_random_inequalities(60, 5)]
)
def test_dense_and_sparse_steps_agree(constraints, rank):
    results = []
    for backend in BACKENDS:
        manifold = build_linear_kernel(constraints, backend, rank=rank)
        before = compute_log_det(manifold.metric)
        end, momentum = integrate_steps(
            manifold, manifold.space.centre, sample_momentum(manifold, 3), 0.5, step_count=3
        )
        change = compute_log_det(manifold.metric) - before
        results.append(
            [*end, *compute_velocity(manifold, momentum), *manifold.metric.leverage, change]
        )
        assert bool(manifold.metric.factorization.dense) == (backend == "dense")
    np.testing.assert_allclose(*results, atol=1e-5)


@pytest.mark.parametrize("backend", BACKENDS)
def test_leverage_matches_log_det_gradient(backend):
    manifold = build_linear_kernel(MIXED, backend)
    space, metric = manifold.space, manifold.metric
    displacement = compute_velocity(manifold, sample_momentum(manifold, 4))
    growth = (
        space.compute_slacks(space.centre + displacement) / space.compute_slacks(space.centre) - 1
    )
    expected = -2 * metric.leverage @ growth
    values = []
    for offset in (1e-6, -1e-6):
        integrate_steps(manifold, space.centre + offset * displacement, 0, 0, step_count=0)
        values.append(compute_log_det(metric))
    assert (values[0] - values[1]) / 2e-6 == pytest.approx(expected, rel=1e-6)
