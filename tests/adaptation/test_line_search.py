"""The line search with which a distant chain approaches the typical set."""

import numba
import numpy as np
import pytest

from pymc_geodesic.geometry.target import Density
from pymc_geodesic.optimization.newton import BarrierObjective, NewtonStep
from tests.targets import start_chain


@numba.njit(cache=True)
def evaluate_poisson_contrast(x, data):
    rate = np.exp(x[0] - x[1])
    return np.array([data[0] * (x[0] - x[1]) - rate, data[0] - rate, rate - data[0]])


@pytest.mark.filterwarnings("error")
def test_overflowing_step_backtracks_without_a_warning():
    density = Density(evaluate_poisson_contrast, np.array([1e3]))
    chain = start_chain({"lb": [0, 0], "ub": 1e5}, density, x=np.ones(2), learn_metric=False)
    objective = BarrierObjective(chain.kernel.manifold)
    fraction, gain = objective.search_line(NewtonStep(np.array([2e3, 1]), 1, 0), np.ones(4), 0.9)
    assert 0 < fraction < 0.01
    assert gain > 0
