"""A BART variable is assigned its own step method, whichever package is imported first."""

import numpy as np
import pymc as pm
import pytest

from pymc_geodesic import GeodesicWalk, constrain, log_prior_probability
from tests.model.oracles import sample_chains

pytestmark = pytest.mark.libraries


@pytest.mark.parametrize("is_step_given", [False, True])
def test_bart_variable_keeps_its_step(is_step_given):
    import pymc_bart as pmb

    rng = np.random.default_rng(0)
    X, z = rng.uniform(-3, 3, (100, 1)), rng.normal(size=100)
    signal = 3 * np.sin(X[:, 0])
    y = signal + rng.normal(0, 0.3, 100)
    with pm.Model() as model:
        constrain("positive", (slope := pm.Normal("slope")) >= 0)
        pm.Normal("y", pmb.BART("f", X, y, m=20) + slope * z, pm.HalfNormal("sd"), observed=y)
        step = GeodesicWalk() if is_step_given else None
    posterior = sample_chains(model, 200, tune=300, chains=1, step=step).posterior
    assert posterior["slope"].min() >= 0
    assert np.std(posterior["f"].mean(("chain", "draw")).values - signal) < 0.3
    with pytest.raises(ValueError, match="step method of their own"):
        log_prior_probability(model)
