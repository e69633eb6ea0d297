"""The arithmetic behind the published comparison."""

import numpy as np
import pytest

from benchmarks.measure import Run, Timing
from benchmarks.orthants import build_equicorrelated_orthant
from benchmarks.samplers.pymc_timing import SequentialTimer
from benchmarks.summaries import SamplerSummary, compute_speed_up


def build_run(fixed_seconds, sampling_seconds, ess, r_hat=1.0):
    timing = Timing(fixed_seconds + sampling_seconds, fixed_seconds, sampling_seconds)
    return Run(timing, 1000, ess, r_hat)


def compare_runs(ours, peer, agrees=True):
    summaries = {
        "default": SamplerSummary([ours], [agrees], ""),
        "hopsy": SamplerSummary([peer], [True], ""),
    }
    return compute_speed_up(summaries, "hopsy")


def test_only_the_sampling_time_is_scaled():
    assert build_run(3, 2, ess=4000).seconds_to_target == 3.5
    assert build_run(3, 2, ess=500).seconds_to_target == 7


def test_run_that_has_not_mixed_gives_a_lower_bound():
    run = build_run(3, 2, ess=5)
    assert run.is_lower_bound and run.seconds_to_target == 53
    assert build_run(3, 2, ess=90, r_hat=2.5).is_lower_bound


def test_speed_up_is_unknown_unless_the_faster_time_is_measured():
    bound = build_run(10, 0, ess=0)
    fast, slow = build_run(1, 1, ess=1000), build_run(10, 10, ess=1000)
    assert compare_runs(fast, bound) == 5
    assert compare_runs(bound, fast) == 0.2
    assert compare_runs(slow, bound) is None
    assert compare_runs(bound, slow) is None
    assert compare_runs(fast, slow, agrees=False) is None


@pytest.mark.parametrize(
    ("finished_count", "chain_count", "draw_count", "expected"),
    [
        (120, 4, 20, Timing(120, 40, 80)),
        (75, 2, 20, Timing(75, 40, 40, is_capped=True)),
        (25, 1, 15, Timing(25, 40, 15, is_capped=True)),
        (7, 1, 0, Timing(7, 28, 0, is_capped=True)),
    ],
)
def test_capped_run_is_charged_the_warm_up_of_four_chains(
    monkeypatch, finished_count, chain_count, draw_count, expected
):
    """Each draw takes one second, and each chain has 10 warm-up draws and 20 kept draws."""
    timer = SequentialTimer()
    monkeypatch.setattr(SequentialTimer, "seconds", finished_count)
    timer.record_draw_count(finished_count)
    assert timer.compute_timing(10, chain_count, draw_count) == expected


def test_orthant_reference_agrees_with_rejection():
    problem = build_equicorrelated_orthant(5)
    draws = np.random.default_rng(0).multivariate_normal(np.zeros(5), problem.covariance, 200_000)
    kept = draws[(draws > 0).all(axis=1), 0]
    error = kept.std() / np.sqrt(len(kept))
    assert problem.reference.values[:, 0] == pytest.approx([kept.mean(), kept.std()], abs=4 * error)
