"""Variables, data and relations from `pymc.dims`."""

import numpy as np
import pymc as pm
import pymc.dims as pmd
import pytensor.xtensor.math as ptx
import pytest

from pymc_geodesic import constrain, find_MAP, slacks, summary, unconstrain
from pymc_geodesic.model import read_region
from tests.model.oracles import assert_matches, sample_chains, stack_draws
from tests.montecarlo import assert_mean, assert_moments

COORDS = {"c": ["tv", "radio"], "g": ["north", "south", "west"]}
slow = pytest.mark.slow


def test_named_data_in_tensor_relation():
    with pm.Model(coords=COORDS) as model:
        b, w = pm.Uniform("b", 0, 1, dims="c"), pmd.Data("w", [1.0, 2.0], dims="c")
        constrain("cap", b @ (2 * w).values <= 1)
    assert_mean(stack_draws(sample_chains(model), "b"), [1 / 6, 1 / 12])
    pm.set_data({"w": np.array([2.0, 1.0])}, model=model)
    assert_mean(stack_draws(sample_chains(model), "b"), [1 / 12, 1 / 6])


@slow
def test_relations_broadcast_by_name_and_keep_labels():
    with pm.Model(coords=COORDS) as model:
        x = pmd.HalfNormal("x", dims=("g", "c"))
        cap = pmd.Data("limit", np.array([1.0, 2.0, 3.0]), dims="g")
        constrain("cap", (cap >= x) & (x.sum("g") <= 3))
        pmd.Deterministic("fraction", x / cap)
        constrain("order", x.isel(c=0) <= x.isel(c=1))
    idata = sample_chains(model, step=None)
    exact = abs(np.random.default_rng(0).normal(size=(400_000, 3, 2)))
    is_feasible = (exact <= [[1], [2], [3]]).all((1, 2)) & (exact.sum(1) <= 3).all(1)
    exact = exact[is_feasible & (exact[..., 0] <= exact[..., 1]).all(1)].reshape(-1, 6)
    assert_matches(stack_draws(idata, "x"), exact)
    assert "slack of order[south]" in summary(idata, model).index
    assert list(slacks(idata, model).posterior["cap.1"].coords["c"]) == COORDS["c"]
    nuts = sample_chains(unconstrain(model), step=None, nuts_sampler="pymc")
    assert "tree_depth" in nuts.sample_stats
    assert_matches(stack_draws(nuts, "x"), exact)
    prior = pm.sample_prior_predictive(2000, model, random_seed=1).prior["x"].values
    assert_matches(prior.reshape(4, 500, 6), exact)


@slow
def test_all_named_axis_transforms():
    with pm.Model(coords=COORDS) as model:
        ones = pmd.as_xtensor(np.ones(3), dims=("g",))
        w = pmd.Dirichlet("w", ones, core_dims="g", dims=("g", "c"))
        z = pmd.ZeroSumNormal("z", core_dims="g", dims=("g", "c"))
        p = pmd.Beta("p", 1, 1, dims="c")
        u = pmd.Uniform("u", pmd.as_xtensor([1.0, 2.0], dims=("c",)), 4, dims=("c", "g"))
        constrain("all", w.isel(g=0) <= w.isel(g=1), z.isel(g=0) >= 0, ptx.eq(p.sum(), 1), u <= 3)
    idata = sample_chains(model)
    posterior = {name: idata.posterior[name].values for name in "wzpu"}
    assert_mean(posterior["w"], np.array([[1 / 6], [1 / 2], [1 / 3]]))
    assert_mean(posterior["z"], np.sqrt(4 / 3 / np.pi) * np.array([[1], [-0.5], [-0.5]]))
    assert_moments(posterior["p"], 0.5, 12**-0.5)
    assert_mean(posterior["u"], np.array([[2], [2.5]]))


@slow
def test_nonlinear_constraint_draws_and_mode():
    with pm.Model(coords=COORDS) as model:
        x = pmd.Normal("x", pmd.Data("centre", [3.0, 4.0], dims="c"))
        constrain("ball", (x**2).sum("c") <= 4)
    exact = np.random.default_rng(0).uniform(-2, 2, (400_000, 2))
    exact = exact[(exact**2).sum(1) <= 4]
    idata = sample_chains(model)
    assert_matches(stack_draws(idata, "x"), exact, -((exact - [3, 4]) ** 2).sum(1) / 2)
    assert "slack of ball" in summary(idata, model).index
    np.testing.assert_allclose(find_MAP(model)["x"], [1.2, 1.6], atol=1e-6)


def test_potential_and_scaled_relation_are_linear():
    with pm.Model(coords=COORDS):
        tau, z = pmd.HalfNormal("tau"), pmd.Normal("z", dims="c")
        pmd.Potential("upper", ptx.where(z <= 1, 0, -np.inf))
        constrain("sign", tau * z >= 0)
        region = read_region()
    assert [slack.labels[0] for slack in region.slacks] == ["upper[tv]", "sign[tv]"]
    assert not region.nonlinear
