"""A chain whose step size collapses raises an error that names the likely cause."""

import numba
import numpy as np
import pytest

from pymc_geodesic.common.errors import StepSizeCollapseError
from pymc_geodesic.geometry.target import Density
from tests.targets import build_density, start_chain


@numba.njit(cache=True)
def evaluate_noisy_density(x, data):
    return np.array([1e3 * np.sin(1e15 * x[0]) - x[0] ** 2 / 2, -x[0]])


@pytest.mark.parametrize("tune", [60, 1000])
def test_noisy_density_stops_chain(tune):
    target, rng = Density(evaluate_noisy_density, np.zeros(1)), np.random.default_rng(0)
    chain = start_chain({"lb": [0]}, target, rng, tune=tune)
    with pytest.raises(StepSizeCollapseError, match=r"collapsed to .*discontinuous or noisy"):
        chain.warm_up(tune)


def test_narrow_posterior_does_not_count_as_collapse():
    target, rng = build_density(2, B=1e9 * np.eye(2), y=[3e9, 5e9]), np.random.default_rng(0)
    chain = start_chain({"lb": [0, 0]}, target, rng, tune=200).warm_up(200)
    assert np.abs(chain.run(100)[0] - [3, 5]).max() < 1e-8
