"""The billiard under a density is exact for any metric, any potential and any step."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from pymc_geodesic.integrators import reflective
from pymc_geodesic.kernels.trajectory import (
    begin_trajectory,
    begin_transition,
    integrate_trajectory,
)
from pymc_geodesic.metrics.parameters import HarmonicPotential
from tests.kernels.test_invariance import (
    BACKENDS,
    assert_dirichlet_invariant,
    assert_gaussian_invariant,
    assert_invariant,
)
from tests.polytopes import build_simplex
from tests.targets import MIXED, build_density, start_untuned_chain, use_random_metric


def use_random_billiard(manifold, stiffness=0.7, seed=0, mass=1.0):
    """Give the manifold a constant metric and a potential that are unrelated to its target."""
    use_random_metric(manifold, seed)
    rng, parameters = np.random.default_rng(seed), manifold.plan.parameters
    force = rng.normal(size=manifold.space.size)
    potential = HarmonicPotential(manifold.position.copy(), force, stiffness, 0 * force)
    assert manifold.use_metric(
        parameters._replace(
            weights=0 * parameters.weights, diagonal=mass * parameters.diagonal, potential=potential
        )
    )


def start_dirichlet_billiard(alpha, backend, **settings):
    density = build_density(len(alpha), alpha=alpha)
    chain = start_untuned_chain(build_simplex(len(alpha)), density, backend=backend, **settings)
    use_random_billiard(chain.kernel.manifold, mass=10)
    assert chain.kernel.trajectory.is_whitened == (backend == "dense")
    return chain


@BACKENDS
@pytest.mark.parametrize("legs", [1, 4])
def test_gaussian_draws_stay_exact_at_large_steps(backend, legs):
    assert_gaussian_invariant(use_random_billiard, legs=legs, step_size=1.3, backend=backend)


@BACKENDS
@pytest.mark.parametrize("retry_threshold", [np.inf, 0.5])
def test_dirichlet_draws_stay_exact_at_large_steps(backend, retry_threshold):
    chain = start_dirichlet_billiard(alpha := [1, 1, 1.5, 3], backend, legs=2, step_size=0.9)
    chain.kernel.tuning.retry_threshold = retry_threshold
    assert_dirichlet_invariant(chain, alpha)


@BACKENDS
def test_draws_stay_exact_if_the_table_does_not_fit(monkeypatch, backend):
    monkeypatch.setattr(reflective, "MAX_TABULATED_SIZE", 2)
    chain = start_dirichlet_billiard(alpha := [1, 1, 1, 2], backend, legs=2, step_size=0.9)
    assert len(chain.kernel.trajectory.billiard[0].reflections.table) < 4
    assert_dirichlet_invariant(chain, alpha)


def test_draws_stay_exact_with_a_triangular_root():
    lower, upper = np.array([0, -1, 0.5, -np.inf]), np.array([1, np.inf, 2, np.inf])
    chain = start_untuned_chain(
        {"lb": lower, "ub": upper},
        build_density(4, B=np.eye(4)),
        backend="dense",
        legs=2,
        step_size=0.9,
    )
    use_random_billiard(chain.kernel.manifold)
    assert chain.kernel.trajectory.billiard[0].is_triangular
    exact = stats.truncnorm.rvs(lower, upper, size=(6000, 4), random_state=1)
    assert_invariant(chain, exact, lambda x: np.hstack([x, x**2, x * np.roll(x, 1, axis=1)]))


@BACKENDS
def test_draws_do_not_depend_on_the_search_horizon(backend):
    """A resumed chain has a new horizon, and a long one omits no reachable bound."""
    draws = []
    for horizon in (0, 1e-3, 1e6):
        chain = start_untuned_chain(MIXED, build_density(6, freedom=4), backend=backend)
        use_random_billiard(chain.kernel.manifold)
        reflection_count = 0
        for _ in range(200):
            chain.kernel.trajectory.billiard[0].reflections.horizon = horizon
            reflection_count += chain.step()["reflections"]
        assert reflection_count > 200
        draws.append(chain.x)
    np.testing.assert_array_equal(draws[1:], draws[:-1])


def test_abandoned_trajectories_are_rejected_without_bias():
    chain = start_dirichlet_billiard(alpha := [1, 1, 1, 2], "dense", legs=2, step_size=0.9)
    chain.kernel.trajectory.billiard[0].max_segment_count = 2
    assert_dirichlet_invariant(chain, alpha)
    assert chain.run(100)[1]["failed_legs"].sum() > 10


def test_incorrect_reflection_is_detected():
    chain = start_dirichlet_billiard(alpha := [1, 1, 1, 1], "dense", legs=2, step_size=0.9)
    assert_dirichlet_invariant(chain, alpha)
    # A reflection now gives the momentum only two thirds of its kick.
    chain.kernel.trajectory.billiard[0].reflections.table[:] *= 1.5
    with pytest.raises(AssertionError, match="standard errors"):
        assert_dirichlet_invariant(chain, alpha)


@BACKENDS
@settings(max_examples=15, deadline=None, derandomize=True, database=None)
@given(
    seed=st.integers(0, 2**32),
    stiffness=st.sampled_from([0, 1e-12, 0.3, 1]),
    step=st.floats(0.5, 2.5),
)
def test_flow_is_reversible(backend, seed, stiffness, step):
    density = build_density(6, freedom=4, slope=0.3)
    kernel = start_untuned_chain(MIXED, density, seed, backend=backend).kernel
    use_random_billiard(manifold := kernel.manifold, stiffness, seed)
    trajectory, start = kernel.trajectory, manifold.position.copy()
    normals = 2 * kernel.draw_normals(1, np.random.default_rng(seed))[0, 3:]
    begin_transition(trajectory, step, normals)
    error = integrate_trajectory(trajectory, step, 3)
    assert np.abs(manifold.position - start).max() > 1e-2
    assert manifold.space.satisfies_equalities(manifold.position)
    trajectory.momentum[:] *= -1
    begin_trajectory(trajectory, step)
    assert integrate_trajectory(trajectory, step, 3) == pytest.approx(-error, abs=1e-6)
    np.testing.assert_allclose(manifold.position, start, atol=1e-6)
