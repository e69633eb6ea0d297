"""A short run of simulation-based calibration; examples/calibration.py makes the long one."""

import runpy
from pathlib import Path

import numpy as np
from scipy import stats

from tests.montecarlo import FALSE_POSITIVE_RATE

EXAMPLE = Path(__file__).parents[2] / "examples" / "calibration.py"


def test_ranks_are_uniform():
    example, rounds = runpy.run_path(str(EXAMPLE)), 60
    ranks = example["simulate_ranks"](rounds)
    # A shift shows in the mean rank, and a wrong variance in the mean distance from the middle.
    all_ranks = np.arange(example["DRAW_COUNT"] + 1)
    limit = stats.norm.isf(FALSE_POSITIVE_RATE / (4 * ranks.shape[1]))
    for score in (lambda rank: rank, lambda rank: np.abs(rank - all_ranks.mean())):
        error = score(ranks).mean(axis=0) - score(all_ranks).mean()
        assert (np.abs(error) < limit * score(all_ranks).std() / np.sqrt(rounds)).all()
