"""PyMC's convergence checks give the same result on the worst elements as on all."""

import numpy as np
import pymc as pm
import pytest
import xarray as xr
from pymc.stats.convergence import run_convergence_checks

from pymc_geodesic.compat.convergence import _check_worst_elements


@pytest.mark.parametrize("chain_count", [2, 4])
@pytest.mark.parametrize("has_defects", [False, True])
def test_worst_elements_give_same_warnings(has_defects, chain_count):
    with pm.Model() as model:
        pm.Normal("x", shape=(6, 5))
        pm.Poisson("k", 1)
    rng = np.random.default_rng(0)
    x = rng.normal(size=(4, 1000, 6, 5))
    x[..., 0, 0] = 1
    if has_defects:
        # One element has a low ESS, and another has a high R-hat from its scale alone.
        x[..., 2, 3] = np.repeat(x[:, :50, 2, 3], 20, axis=1)
        x[0, :, 4, 1] *= 5
    dims, counts = ("chain", "draw"), rng.poisson(size=(4, 1000))
    posterior = xr.Dataset({"x": ((*dims, "row", "column"), x), "k": (dims, counts)})
    stats = xr.Dataset({"diverging": (dims, counts > 3)})
    idata = xr.DataTree.from_dict({"posterior": posterior, "sample_stats": stats})
    idata = idata.isel(chain=slice(chain_count))
    checked_sizes = []

    def run_checks(selected, model):
        checked_sizes.append(selected.posterior.x.size // (chain_count * 1000))
        return run_convergence_checks(selected, model)

    actual = _check_worst_elements(run_checks, idata, model, 3)
    expected = run_convergence_checks(idata, model)
    assert [warning.message for warning in actual] == [warning.message for warning in expected]
    assert len(expected) == 1 + (chain_count < 4) + 2 * has_defects
    assert len(checked_sizes) == (len(expected) > 1) and max(checked_sizes, default=0) <= 4
    if has_defects:
        assert actual[-2].extra.x.max() == expected[-2].extra.x.max()
        assert actual[-1].extra.x.min() == expected[-1].extra.x.min()
