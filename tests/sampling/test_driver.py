"""The scheduling of batches, on a kernel that does no work."""

from types import SimpleNamespace

import numpy as np
import pytest

from pymc_geodesic.sampling import driver
from pymc_geodesic.sampling.driver import ChainJob, Driver


class IdleKernel:
    manifold, transitions_per_draw = SimpleNamespace(x=np.zeros(1)), 1

    def __init__(self, transitions_per_call):
        self.transitions_per_call = transitions_per_call

    def advance(self, max_count, rng, output):
        return min(max_count, self.transitions_per_call)

    def finish_adaptation(self):
        return self


def create_jobs(transitions_per_call):
    factory = SimpleNamespace(start=lambda rng, tune: IdleKernel(transitions_per_call))
    return [ChainJob(factory, None, tune=25) for _ in range(3)]


def test_batches_cover_each_chain_and_end_with_warm_up():
    stops = [0] * 3
    with Driver(create_jobs(256), 2) as running:
        for batch in running.run_batches(1000):
            assert batch.start == stops[batch.chain_index] and not batch.start < 25 < batch.stop
            stops[batch.chain_index] = batch.stop
    assert stops == [1000] * 3


@pytest.mark.parametrize(
    ("transitions_per_call", "min_seconds", "expected"), [(1, 1.0, 1), (1, -1.0, 2), (256, 1.0, 2)]
)
def test_short_calls_for_each_draw_use_one_thread(
    transitions_per_call, min_seconds, expected, monkeypatch
):
    monkeypatch.setattr(driver, "_MIN_PARALLEL_CALL_SECONDS", min_seconds)
    jobs = create_jobs(transitions_per_call)
    jobs[0].advance(20)
    with Driver(jobs, 2) as running:
        assert running._choose_worker_count() == expected
