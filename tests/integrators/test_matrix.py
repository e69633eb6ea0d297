import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from scipy import linalg

from pymc_geodesic.geometry.hamiltonian import apply_kick
from pymc_geodesic.integrators.lobatto import LobattoSolver, integrate_geodesic, solve_by_newton
from pymc_geodesic.metrics.barrier import compute_log_det
from tests.integrators.test_lobatto import compute_velocity, integrate_steps, sample_momentum
from tests.matrices import build_inequality, build_matrix_functions, draw_random_inequality
from tests.targets import MIXED, build_shell, start_untuned_chain, use_random_metric

BACKENDS = pytest.mark.parametrize("backend", ["auto", "dense", "sparse"])
MATRICES = draw_random_inequality(3, 6), draw_random_inequality(4, 6, seed=1)


def build_manifold(backend="auto", seed=0, constraints=MIXED, scalars=None):
    """Return a manifold with two weighted matrix inequalities, and every part of a metric."""
    functions = build_matrix_functions(*MATRICES, scalars=scalars)
    manifold = start_untuned_chain(
        constraints, constraint_functions=functions, backend=backend, x=[0.2, 0.1, 0, 0, 0, 0]
    ).kernel.manifold
    use_random_metric(manifold, seed)
    assert manifold.use_metric(manifold.plan.parameters._replace(matrix_weights=[0.4, 2.0]))
    return manifold


def assert_reversible(manifold, momentum, step, step_count=1):
    expected = compute_velocity(manifold, momentum)
    end, end_momentum = integrate_steps(manifold, manifold.position, momentum, step, step_count)
    returned, returned_momentum = integrate_steps(manifold, end, -end_momentum, step, step_count)
    assert np.linalg.norm(end - manifold.position) > 0.01 * step
    np.testing.assert_allclose(returned, manifold.position, atol=1e-5)
    np.testing.assert_allclose(
        compute_velocity(manifold, -returned_momentum), expected, atol=1e-5 / step
    )


@pytest.mark.parametrize("step", [0.3, 8.0])
def test_geodesic_of_whole_cone_is_matrix_exponential(step):
    basis = np.array([[[1, 0], [0, 0]], [[0, 1], [1, 0]], [[0, 0], [0, 1]]], float)
    functions = build_matrix_functions(build_inequality(np.zeros((2, 2)), basis))
    chain = start_untuned_chain(
        {"lb": np.full(3, -np.inf)}, constraint_functions=functions, x=[2, 0.5, 1]
    )
    manifold = chain.kernel.manifold
    assert manifold.use_metric(manifold.plan.parameters._replace(diagonal=np.full(3, 1e-13)))
    root, log_velocity = linalg.sqrtm([[2, 0.5], [0.5, 1]]), np.array([[0.7, 0.3], [0.3, -0.6]])
    momentum = np.tensordot(basis, np.linalg.solve(root, np.linalg.solve(root, log_velocity).T))
    end, _ = integrate_steps(manifold, [2, 0.5, 1], momentum, step)
    expected = root @ linalg.expm(step * log_velocity) @ root
    np.testing.assert_allclose(np.tensordot(end, basis, 1), expected, rtol=1e-5)


@BACKENDS
@settings(max_examples=25, derandomize=True, deadline=None)
@given(seed=st.integers(0, 10**6), step=st.floats(0.01, 2.5))
def test_step_is_reversible_at_any_step_size(backend, seed, step):
    manifold = build_manifold(backend, seed)
    momentum, solver = sample_momentum(manifold, seed), LobattoSolver.build(manifold.metric)
    assert solve_by_newton(solver, manifold.metric, manifold.position, momentum, step)
    # G holds the square of an eigenvalue's ratio, and cannot be factored below about 1e-8.
    assume(min(np.linalg.eigvalsh(part.log_ratio.matrix)[0] for part in solver.matrices) > -12)
    assert manifold.evaluate()
    assert_reversible(manifold, momentum, step)


@BACKENDS
def test_step_is_reversible_beside_scalar_nonlinear_constraints(backend):
    manifold = build_manifold(backend, scalars=build_shell(6, 0.01))
    assert_reversible(manifold, sample_momentum(manifold, 0), 0.1, step_count=3)


@BACKENDS
def test_newton_solver_agrees_with_fixed_point(backend):
    manifold = build_manifold(backend)
    momentum, solver = sample_momentum(manifold, 3), LobattoSolver.build(manifold.metric)
    assert solve_by_newton(solver, manifold.metric, manifold.position, momentum, 0.5)
    end, _ = integrate_steps(manifold, manifold.position, momentum, 0.5)
    np.testing.assert_allclose(manifold.position + solver.displacement, end, atol=1e-6)


@pytest.mark.parametrize("step", [0.3, 1.5])
def test_step_preserves_volume(step):
    manifold = build_manifold(constraints={"lb": [-1, -1, None, None, None, None]})
    solver = LobattoSolver.build(manifold.metric)
    solver.tolerance = 1e-11

    def take_step(state):
        position, momentum = integrate_steps(manifold, *np.split(state, 2), 0, step_count=0)
        assert integrate_geodesic(solver, manifold.metric, position, momentum, step)
        return np.append(position, momentum)

    state = np.append(manifold.position, sample_momentum(manifold, 0))
    jacobian = np.array([take_step(state + h) - take_step(state - h) for h in 1e-4 * np.eye(12)])
    assert np.linalg.det(jacobian[:6, :6] / 2e-4) != pytest.approx(1, abs=0.02)
    assert np.linalg.det(jacobian / 2e-4) == pytest.approx(1, abs=1e-4)


@BACKENDS
@pytest.mark.parametrize("scalars", [None, build_shell(6, 0.01)], ids=["alone", "shell"])
def test_force_matches_log_det_gradient(backend, scalars):
    manifold = build_manifold(backend, scalars=scalars)
    displacement = compute_velocity(manifold, sample_momentum(manifold, 4))
    force, values = np.zeros(manifold.space.size), []
    apply_kick(manifold.hamiltonian, manifold.point, 1.0, force)
    for offset in (1e-6, -1e-6):
        integrate_steps(manifold, manifold.position + offset * displacement, 0, 0, step_count=0)
        values.append(compute_log_det(manifold.metric))
    assert (values[0] - values[1]) / 2e-6 == pytest.approx(-2 * force @ displacement, rel=1e-5)
