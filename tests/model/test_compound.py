"""GeodesicWalk in a compound step with other step methods."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest

from pymc_geodesic import GeodesicWalk, constrain
from tests.model.oracles import REFERENCE_DRAWS, assert_matches, sample_chains, stack_draws


@pytest.fixture(scope="module")
def hierarchy():
    """A model whose default initial point is infeasible, and exact draws from it."""
    with pm.Model() as model:
        mu = pm.Normal("mu")
        x = pm.Normal("x", mu, shape=3)
        constrain("c", x[0] >= 1, pt.eq(x[1], x[2] + 0.1))
    rng = np.random.default_rng(0)
    # Independent normals have a difference that is independent of their mean.
    mu, first, pair_mean = rng.normal(size=(3, REFERENCE_DRAWS))
    pair_mean = mu + pair_mean / np.sqrt(2)
    exact = np.column_stack([mu, mu + first, pair_mean + 0.05, pair_mean - 0.05])
    return model, exact[exact[:, 1] > 1]


@pytest.mark.parametrize("order", [1, pytest.param(-1, marks=pytest.mark.slow)])
def test_compound_with_nuts_in_either_order(hierarchy, order):
    model, exact = hierarchy
    with model:
        steps = [pm.NUTS([model["mu"]]), GeodesicWalk([model["x"]])][::order]
    idata = sample_chains(model, 3000, tune=500, step=steps)
    assert_matches(stack_draws(idata, "mu", "x"), exact)
    for name in ("energy", "diverging", "geodesic_energy", "geodesic_diverging"):
        assert idata.sample_stats[name].shape == (4, 3000)


@pytest.mark.slow
def test_two_geodesic_steps_in_workers_with_progress_bar(hierarchy):
    model, exact = hierarchy
    with model:
        steps = [GeodesicWalk([model["mu"]]), GeodesicWalk([model["x"]])]
    idata = sample_chains(model, 3000, step=steps, cores=2, progressbar=True)
    assert_matches(stack_draws(idata, "mu", "x"), exact)
    assert idata.sample_stats.energy.shape == idata.sample_stats.geodesic_energy.shape == (4, 3000)


@pytest.mark.slow
@pytest.mark.parametrize("order", [1, -1, None])
def test_compound_with_metropolis_and_discrete_dependent_bound(order):
    with pm.Model() as model:
        k = pm.Poisson("k", 2)
        x = pm.Normal("x", k / 2, shape=2)
        constrain("increasing", x[1] >= x[0] + 0.5)
        pm.Potential("discrete_bound", pt.switch(x[0] <= k, 0, -np.inf))
        steps = [pm.Metropolis([k]), GeodesicWalk()][::order] if order else None
    idata = sample_chains(model, 5000, step=steps)
    rng = np.random.default_rng(0)
    k = rng.poisson(2, (REFERENCE_DRAWS, 1))
    x = k / 2 + rng.normal(size=(REFERENCE_DRAWS, 2))
    is_feasible = (x[:, 1] > x[:, 0] + 0.5) & (x[:, 0] < k[:, 0])
    assert_matches(stack_draws(idata, "k", "x"), np.hstack([k, x])[is_feasible])
    assert idata.sample_stats.diverging.shape == (4, 5000)


def test_billiard_in_a_compound_step(hierarchy):
    model, exact = hierarchy
    with model:
        steps = [pm.Slice([model["mu"]]), GeodesicWalk([model["x"]], move="billiard")]
    idata = sample_chains(model, 2000, tune=300, step=steps)
    assert_matches(stack_draws(idata, "mu", "x"), exact)
    assert idata.sample_stats["billiard"].all()
