"""Warm-up recovers from an initial metric that is wrong by orders of magnitude."""

import numba
import numpy as np

from pymc_geodesic.geometry.target import Density
from tests.montecarlo import assert_converged, assert_moments
from tests.targets import run_chains


@numba.njit(cache=True)
def evaluate_laplace_density(x, rates):
    return np.append(-np.sum(rates * np.abs(x)), -rates * np.sign(x))


def test_narrow_laplace_density_whose_probes_show_no_curvature():
    density = Density(evaluate_laplace_density, np.full(3, 1e4))
    x, _ = run_chains({"lb": [-5, None, None]}, density, draws=1000, tune=400)
    assert_converged(x)
    assert_moments(1e4 * x, 0, np.sqrt(2))
