"""Exact draws stay exact under one transition, however large its step."""

import numpy as np
import pytest
from scipy import linalg

from pymc_geodesic import Polytope
from pymc_geodesic.geometry import hamiltonian, manifold
from pymc_geodesic.integrators import lobatto
from pymc_geodesic.kernels import delayed_rejection, geodesic, trajectory
from tests.montecarlo import assert_mean
from tests.polytopes import build_simplex
from tests.targets import MIXED, build_density, build_shell, start_untuned_chain, use_random_metric

BACKENDS = pytest.mark.parametrize("backend", ["dense", "sparse"])


def disable_compilation(monkeypatch, module, *names):
    """Run these functions in Python, so that their callees can be replaced."""
    for name in names:
        monkeypatch.setattr(module, name, getattr(module, name).py_func)


def assert_invariant(chain, exact, features):
    """The change in each feature has mean zero if the distribution of ``exact`` is preserved.

    The chain is reversible, so that holds for the longest moves alone too.
    """
    after = np.empty_like(exact)
    for row, point in enumerate(exact):
        chain.move_to(point)
        chain.step()
        after[row] = chain.x
    assert np.mean(np.any(np.abs(after - exact) > 1e-9, axis=1)) > 0.2
    change, distance = features(after) - features(exact), np.linalg.norm(after - exact, axis=1)
    is_long = distance[:, None] > np.quantile(distance, 0.9)
    assert_mean(np.hstack([change, change * is_long])[None], 0)


def assert_dirichlet_invariant(chain, alpha):
    exact = np.random.default_rng(1).dirichlet(alpha, 6000)
    assert_invariant(chain, exact, lambda x: np.hstack([np.log(x), x**2]))


def assert_gaussian_invariant(use_metric=use_random_metric, **settings):
    """A correlated Gaussian in `MIXED`, under a metric with every part that can be adapted."""
    rng, polytope = np.random.default_rng(1), Polytope(**MIXED)
    B, c = rng.normal(size=(8, 6)) / 2, polytope.constraints
    basis, origin = linalg.null_space(MIXED["A_eq"]), polytope.centre
    covariance = np.linalg.inv((B @ basis).T @ (B @ basis))
    mean = -covariance @ (B @ basis).T @ B @ origin
    exact = origin + rng.multivariate_normal(mean, covariance, 200_000) @ basis.T

    def compute_slacks(x):
        values = np.hstack([polytope.slacks(x), x - c.lb, c.ub - x])
        return values[:, np.isfinite(values[0])]

    exact = exact[(compute_slacks(exact) > 0).all(axis=1)][:6000]
    assert len(exact) == 6000
    chain = start_untuned_chain(MIXED, build_density(6, B=B), **settings)
    use_metric(chain.kernel.manifold)
    assert bool(chain.kernel.manifold.metric.factorization.dense) == (
        settings["backend"] == "dense"
    )
    assert_invariant(chain, exact, lambda x: np.hstack([np.log(compute_slacks(x)), x, x**2]))


@BACKENDS
@pytest.mark.parametrize("legs", [1, 4])
@pytest.mark.parametrize("alpha", [[1, 1, 1, 1], [0.7, 1, 2, 3]])
def test_dirichlet_draws_stay_exact(backend, legs, alpha):
    chain = start_untuned_chain(
        build_simplex(4), build_density(4, alpha=alpha), legs=legs, step_size=1.0, backend=backend
    )
    assert_dirichlet_invariant(chain, alpha)


@BACKENDS
@pytest.mark.parametrize("legs", [1, 4])
def test_invariance_with_weights_and_low_rank_factor(backend, legs):
    assert_gaussian_invariant(legs=legs, step_size=1.3, backend=backend)


@pytest.mark.parametrize(
    "check",
    [
        lambda: assert_dirichlet_invariant(
            start_untuned_chain(build_simplex(4), legs=4, step_size=1.0), np.ones(4)
        ),
        lambda: assert_gaussian_invariant(legs=4, step_size=1.3, backend="sparse"),
    ],
    ids=["simplex", "general"],
)
def test_wrong_log_determinant_is_detected(monkeypatch, check):
    disable_compilation(monkeypatch, geodesic, "_run_transitions", "run_transition")
    disable_compilation(monkeypatch, manifold, "evaluate_point")
    disable_compilation(monkeypatch, trajectory, "integrate_trajectory", "finish_trajectory")
    check()
    log_det = trajectory.compute_log_det
    for module in (trajectory, hamiltonian):
        monkeypatch.setattr(module, "compute_log_det", lambda metric: 0.5 * log_det(metric))
    with pytest.raises(AssertionError, match="standard errors"):
        check()


@BACKENDS
def test_large_steps_never_leave_the_set(backend):
    constraints = {"A_ub": np.ones(4), "b_ub": 1, "lb": 0}
    chain = start_untuned_chain(
        constraints, legs=1, step_size=1.5, learn_metric=False, backend=backend
    )
    x, _ = chain.run(100_000)
    assert x.min() > 0
    assert x.sum(axis=1).max() < 1
    space = chain.kernel.manifold.space
    assert np.abs(space.E @ chain.kernel.manifold.position - space.f).max() < 1e-11


def assert_ring_invariant(count, retry_threshold=np.inf, is_inactive=False, **settings):
    """The part of a ring, which is not convex, that lies above a linear constraint."""
    rng = np.random.default_rng(1)
    squares, angles = rng.uniform(0.8, 1, count), rng.uniform(0, np.pi, count)
    exact = np.sqrt(squares)[:, None] * np.column_stack([np.cos(angles), np.sin(angles)])
    chain = start_untuned_chain(
        {"lb": [None, 0]}, constraint_functions=build_shell(2, 0.8), **settings
    )
    chain.kernel.tuning.retry_threshold = retry_threshold
    if is_inactive:
        parameters = chain.kernel.manifold.plan.parameters._replace(diagonal=np.full(2, 100.0))
        assert chain.kernel.manifold.use_metric(parameters, is_inactive=True)

    def compute_features(x):
        square = (x**2).sum(axis=1, keepdims=True)
        return np.hstack([x, x**2, square, np.log([1 - square, square - 0.8, x[:, 1:]])[..., 0].T])

    assert_invariant(chain, exact, compute_features)


@BACKENDS
@pytest.mark.parametrize(("legs", "step_size"), [(1, 1.0), (4, 0.6)])
def test_invariance_with_nonlinear_constraints(backend, legs, step_size):
    assert_ring_invariant(20_000, legs=legs, step_size=step_size, backend=backend)


def test_invariance_with_inactive_constraints():
    assert_ring_invariant(20_000, retry_threshold=0.1, is_inactive=True, legs=2, step_size=0.8)


@pytest.mark.slow
def test_missing_reversibility_check_is_detected(monkeypatch):
    assert_ring_invariant(100_000, legs=1, step_size=1.5)
    disable_compilation(monkeypatch, geodesic, "_run_transitions", "run_transition")
    names = "integrate_trajectory", "take_step", "integrate_geodesic"
    disable_compilation(monkeypatch, trajectory, *names)
    monkeypatch.setattr(lobatto, "is_reversible", lambda *arguments: True)
    with pytest.raises(AssertionError, match="standard errors"):
        assert_ring_invariant(100_000, legs=1, step_size=1.5)


def test_invariance_with_delayed_rejection():
    alpha = [0.7, 1, 2, 3]
    chain = start_untuned_chain(
        build_simplex(4), build_density(4, alpha=alpha), legs=3, step_size=1.3
    )
    chain.kernel.tuning.retry_threshold = 1.0
    assert_dirichlet_invariant(chain, alpha)


def test_retry_without_reverse_trajectory_is_detected(monkeypatch):
    assert_ring_invariant(20_000, retry_threshold=1.0, legs=2, step_size=1.0)
    disable_compilation(monkeypatch, geodesic, "_run_transitions", "retry_transition")
    # The reverse trajectory is the one with the full step. Make it always fail.
    integrate = delayed_rejection.integrate_trajectory
    monkeypatch.setattr(
        delayed_rejection,
        "integrate_trajectory",
        lambda state, step, count: integrate(state, step, count) if step < 1 else np.inf,
    )
    with pytest.raises(AssertionError, match="standard errors"):
        assert_ring_invariant(20_000, retry_threshold=1.0, legs=2, step_size=1.0)
