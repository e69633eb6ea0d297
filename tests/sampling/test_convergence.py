"""The vectorised ESS and R-hat against ArviZ, and on degenerate columns."""

import arviz as az
import numpy as np
import pytest
import xarray as xr
from scipy.signal import lfilter

from pymc_geodesic.sampling.convergence import assess_convergence, compute_column_diagnostics


@pytest.mark.parametrize("autocorrelation", [-0.5, 0.0, 0.6, 0.9])
def test_diagnostics_match_arviz(autocorrelation):
    rng = np.random.default_rng(0)
    draws = np.exp(lfilter([1], [1, -autocorrelation], rng.normal(size=(4, 500, 6)), axis=1))
    draws[:, 1::5] = draws[:, :-1:5]
    dataset = xr.Dataset({"x": (("chain", "draw", "column"), draws)})
    bulk, tail, r_hat = compute_column_diagnostics(draws, np.arange(6))
    np.testing.assert_allclose(bulk, az.ess(dataset)["x"], rtol=0.01)
    np.testing.assert_allclose(
        tail, az.ess(dataset, method="tail", prob=(0.05, 0.95))["x"], rtol=0.03
    )
    np.testing.assert_allclose(r_hat, az.rhat(dataset)["x"], atol=1e-4)


def test_constant_columns_pass_and_stuck_chains_fail():
    draws = np.random.default_rng(0).normal(size=(4, 500, 2))
    draws[..., 1] = 3
    assert assess_convergence(draws).r_hat < 1.01
    draws[..., 1] = np.arange(4)[:, None]
    assert assess_convergence(draws).r_hat > 2
    assert assess_convergence(draws).ess < 20
