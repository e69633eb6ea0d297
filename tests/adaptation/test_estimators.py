"""The warm-up's estimators, on synthetic input.

The assertions are fixed points, invariances and comparisons between inputs, so that they hold for
any reasonable values of the tuning constants.
"""

import numpy as np
import pytest
from scipy import stats

from pymc_geodesic.adaptation.mass_matrix import estimate_from_probes, estimate_weights
from pymc_geodesic.adaptation.step_size import StepSizeAdapter, adapt_step_size
from pymc_geodesic.adaptation.window import Window
from pymc_geodesic.kernels.tuning import Tuning
from pymc_geodesic.metrics.coordinates import BarrierCoordinates
from pymc_geodesic.optimization.central_path import maximize_barrier_density
from tests.targets import build_density, presolve_constraints, start_untuned_chain


def run_step_size_adaptation(simulate, step_size=0.5, target_accept=0.8, search=True):
    """Return the tuning after 4,000 transitions, whose outcomes ``simulate(tuning)`` returns."""
    adapter, tuning = StepSizeAdapter(target_accept=target_accept), Tuning(step_size=step_size)
    tuning.length_factor = 1
    adapter.restart(search=search)
    for _ in range(4000):
        adapt_step_size(adapter, tuning, *simulate(tuning))
    return tuning


@pytest.fixture(scope="module")
def max_step_size():
    """The adapted step size when the integrator has no error."""
    return run_step_size_adaptation(lambda tuning: (0.0, False, False), search=False).step_size


@pytest.mark.parametrize("step_size", [1e-6, 0.5])
@pytest.mark.parametrize("target_accept", [0.6, 0.8, 0.95])
def test_step_size_reaches_target_acceptance(step_size, target_accept):
    """In many dimensions the energy error is N(sd² / 2, sd²), with sd quadratic in the step."""
    rng = np.random.default_rng(0)

    def simulate(tuning):
        sd = (tuning.step_size / 0.01) ** 2
        return rng.normal(sd**2 / 2, sd), False, False

    sd = (run_step_size_adaptation(simulate, step_size, target_accept).step_size / 0.01) ** 2
    # This is four standard errors of a mean of 4,000 probabilities, whose sd is at most 0.3.
    assert 2 * stats.norm.cdf(-sd / 2) == pytest.approx(target_accept, abs=0.02)


def test_step_size_stays_within_stability_limit(max_step_size):
    # The leapfrog integrator is unstable on a unit Gaussian from a step size of 2.
    assert 0.1 < max_step_size < 2


def adapt_with_failures(onset):
    """Return the adapted step size if a tenth of the trajectories fail above the size `onset`."""
    rng = np.random.default_rng(0)

    def simulate(tuning):
        has_failed = tuning.step_size > onset and rng.random() < 0.1
        return np.inf if has_failed else 0.0, False, has_failed

    return run_step_size_adaptation(simulate, search=False).step_size


@pytest.mark.parametrize("fraction", [0.45, 0.7])
def test_step_size_converges_to_failure_onset(max_step_size, fraction):
    onset = fraction * max_step_size
    assert adapt_with_failures(onset) == pytest.approx(onset, rel=0.25)


def test_unavoidable_failures_do_not_collapse_step_size(max_step_size):
    assert max_step_size / 30 < adapt_with_failures(0.0) < max_step_size / 2


def test_nonfinite_density_reduces_length_but_not_step_size(max_step_size):
    def adapt_nonfinite_rate(hazard):
        """Return the final rate, for non-finite values at the rate `hazard` per unit length."""
        rng = np.random.default_rng(0)

        def simulate(tuning):
            is_nonfinite = rng.random() < 1 - np.exp(-hazard * tuning.length_factor)
            return np.inf if is_nonfinite else 0.0, is_nonfinite, False

        tuning = run_step_size_adaptation(simulate, search=False)
        assert tuning.step_size == max_step_size
        return 1 - np.exp(-hazard * tuning.length_factor)

    rate = adapt_nonfinite_rate(2)
    assert 0.05 < rate < 0.6
    assert adapt_nonfinite_rate(6) == pytest.approx(rate, abs=0.04)


def estimate_orthant_weights(leverages, dim):
    space = BarrierCoordinates(presolve_constraints({"lb": np.zeros(len(leverages))}))
    window, space.dim = Window.allocate(space, 1, has_density=False), dim
    window.leverage[:] = np.power(leverages, [[2], [3]])
    return estimate_weights(space, window)


def test_weights_decrease_with_leverage_down_to_minimum():
    essential, duplicated, distant = estimate_orthant_weights([1.0, 0.5, 1e-4], dim=2)
    assert essential == pytest.approx(1)
    assert 0.1 < distant < duplicated < essential


def test_total_weight_does_not_grow_with_redundant_bounds():
    few, many = (estimate_orthant_weights(np.full(n, 1 / n), dim=2).sum() for n in (300, 3000))
    assert many == pytest.approx(few)


def test_probes_recover_gaussian_precision():
    B = 30 * (np.random.default_rng(0).normal(size=(4, 4)) + 3)
    manifold = start_untuned_chain(
        {"names": list("abcd")}, build_density(4, B=B), learn_metric=False
    ).kernel.manifold
    parameters = estimate_from_probes(manifold, np.random.default_rng(0), lambda rank: 1.0)
    factor = parameters.low_rank_factor
    np.testing.assert_allclose(factor.T @ factor, B.T @ B, rtol=1e-6)


def test_newton_ascent_reaches_typical_set():
    target = build_density(3, B=1e6 * np.eye(3), y=1e6 * np.array([0.1, 0.5, 0.9]))
    manifold = start_untuned_chain({"lb": np.zeros(3), "ub": 1}, target).kernel.manifold
    initial_log_density = manifold.point.log_density
    assert initial_log_density < -1e9
    assert maximize_barrier_density(manifold) == pytest.approx(-initial_log_density)
    np.testing.assert_allclose(manifold.x, [0.1, 0.5, 0.9], atol=1e-5)
