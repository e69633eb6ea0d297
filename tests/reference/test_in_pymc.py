"""The paper's algorithm as a PyMC step method."""

import numpy as np
import pymc as pm
import pytest
from scipy.stats import truncnorm

from pymc_geodesic import GeodesicWalk, constrain
from tests.montecarlo import assert_moments


@pytest.mark.slow
def test_chebyshev_integrator_samples_posterior():
    with pm.Model():
        pair = pm.Normal("pair", [0.5, 0], 1)
        constrain("ordered", pair[0] <= pair[1])
        step = GeodesicWalk(legs=1, integrator="chebyshev")
        idata = pm.sample(
            2000, tune=300, chains=2, cores=1, step=step, random_seed=0, progressbar=False
        )
    assert np.all(idata.sample_stats["n_steps"] == 1)
    assert not idata.sample_stats["diverging"].any()
    first, second = np.moveaxis(idata.posterior["pair"].values, -1, 0)
    # The sum and the difference are independent, and only the difference is truncated.
    sd = np.sqrt(2)
    difference = truncnorm(0.5 / sd, np.inf, loc=-0.5, scale=sd)
    assert_moments(second - first, difference.mean(), difference.std())
    assert_moments(second + first, 0.5, sd)
