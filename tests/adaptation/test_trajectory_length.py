"""The length criterion and the transition count, on the exact trajectories of Gaussians."""

from types import SimpleNamespace

import numpy as np
import pytest
from scipy import signal

from pymc_geodesic.adaptation.trajectory_length import (
    choose_transition_count,
    estimate_correlation,
    estimate_length,
)

QUARTER_PERIOD = np.pi / 2
"""The time after which a unit Gaussian's exact trajectory is uncorrelated with its start."""


def simulate_window(scales, length, transform=lambda paths: paths, count=200):
    """Return a window of exact transitions, for standard deviations `scales` and a unit metric."""
    rng, scales = np.random.default_rng(0), np.asarray(scales, float)
    fractions = np.linspace(0, 1, 7) ** 2
    position, paths = rng.normal(size=len(scales)), []
    for duration in length * rng.uniform(0.7, 1.3, count):
        phases = duration * fractions[:, None] / scales
        paths.append(position * np.cos(phases) + rng.normal(size=len(scales)) * np.sin(phases))
        position = paths[-1][-1]
    values = transform(scales * np.array(paths))
    return SimpleNamespace(
        get_paths=lambda: (values, length * fractions[1:]), path_count=count, transitions=count
    )


def adapt_length(scales, length, **options):
    for _ in range(5):
        length = estimate_length(simulate_window(scales, length, **options))
    return length


@pytest.mark.parametrize("initial_length", [0.05, 2, 200])
@pytest.mark.parametrize("size", [1, 3, 300])
def test_length_converges_to_quarter_period(size, initial_length):
    # The checkpoints near the end of a trajectory are 44% apart.
    assert 1 / 1.44 < adapt_length(np.ones(size), initial_length) / QUARTER_PERIOD < 1.44


@pytest.mark.parametrize("is_rotated", [False, True])
def test_one_slow_direction_determines_length(is_rotated):
    """After the rotation, that direction has a third of the variance of each coordinate."""
    rotation = np.fft.fft(np.eye(200), norm="ortho")
    rotation = rotation.real + rotation.imag if is_rotated else np.eye(200)
    length = adapt_length(np.r_[10, np.ones(199)], 2, transform=lambda paths: paths @ rotation)
    # At half its quarter period, it mixes about as slowly as the squares of the other directions.
    assert 1 / 2 < length / (10 * QUARTER_PERIOD) < 1.44


@pytest.mark.parametrize("transform", [np.exp, lambda paths: paths + 1e9], ids=["slack", "offset"])
def test_length_is_invariant_under_monotone_transforms(transform):
    expected = estimate_length(simulate_window([1, 3], 2))
    assert estimate_length(simulate_window([1, 3], 2, transform)) == pytest.approx(expected, 1e-3)


def test_correlation_that_no_length_removes_does_not_increase_length():
    levels = 2 * np.random.default_rng(1).normal(size=(200, 1, 3))
    assert adapt_length(np.ones(3), 2, transform=lambda paths: paths + levels) < 2 * QUARTER_PERIOD


def test_length_needs_accepted_trajectories():
    assert estimate_length(simulate_window([1], 2, count=2)) is None
    assert estimate_length(simulate_window([1], 2, np.zeros_like)) is None


@pytest.mark.parametrize("expected", [0.0, 0.5, 0.9])
def test_correlation_matches_autoregression_in_ring_buffer(expected):
    noise = np.random.default_rng(0).normal(size=(1000, 1))
    positions = np.roll(signal.lfilter([1], [1, -expected], noise, axis=0), 300, axis=0)
    window = SimpleNamespace(positions=positions, nonlinear_slacks=noise[:, :0], transitions=1300)
    standard_error = np.sqrt((1 - expected**2) / len(noise))
    assert estimate_correlation(window) == pytest.approx(expected, abs=4 * standard_error)


def test_transition_count_increases_with_correlation_and_decreases_with_cost():
    counts = np.array(
        [
            [choose_transition_count(correlation, cost) for cost in (1e2, 1e5, 1e8)]
            for correlation in (0.0, 0.5, 0.9)
        ]
    )
    assert np.all(np.diff(counts, axis=0) >= 0) and np.all(np.diff(counts, axis=1) <= 0)
    assert np.all(counts[1:, -1] < counts[1:, 0]) and counts[0, 0] < counts[-1, 0]


def test_slow_cheap_chain_gets_enough_transitions_for_ess_400():
    correlation = 0.98 ** choose_transition_count(0.98, cost=1e5)
    assert 4000 * (1 - correlation) / (1 + correlation) > 400
    assert choose_transition_count(1 - 1e-9, cost=1e2) <= 100
