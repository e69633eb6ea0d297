"""Prior draws of funnels and of very many constraints are exact."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import stats

from pymc_geodesic import constrain
from pymc_geodesic.common.equality import have_equal_values
from pymc_geodesic.model import read_region
from pymc_geodesic.model.prior_rewrites import merge_linear_constraints, noncenter_prior
from tests.montecarlo import assert_mean, assert_moments


def estimate_scale_mean(group_count, point_count):
    """Return the prior mean of tau and its error, by rejection from an exponential proposal."""
    rng, count = np.random.default_rng(0), 1_000_000
    mu, tau = rng.normal(size=(count, point_count)), rng.exponential(0.1, (count, 1))
    for _ in range(group_count):
        is_kept = (np.diff(rng.normal(mu, tau)) >= 0).all(axis=1)
        mu, tau = mu[is_kept], tau[is_kept]
    weights = stats.halfnorm.pdf(tau) / stats.expon.pdf(tau, scale=0.1)
    mean = np.average(tau, weights=weights)
    return mean, np.linalg.norm(weights * (tau - mean)) / weights.sum()


@pytest.mark.slow
def test_centered_hierarchy_has_exact_prior_draws():
    with pm.Model():
        x = pm.Normal("x", pm.Normal("mu", shape=5), pm.HalfNormal("tau"), shape=(20, 5))
        constrain("rising", pt.diff(x) >= 0)
        prior = pm.sample_prior_predictive(random_seed=1).prior
    assert np.diff(prior["x"]).min() >= 0
    assert_mean(prior["tau"].values, *estimate_scale_mean(20, 5))


@pytest.mark.slow
def test_thousand_scalar_constraints_have_exact_prior_draws():
    with pm.Model():
        x, signs = pm.Normal("x", shape=1000), np.resize([1, -1], 1000)
        for index, sign in enumerate(signs):
            constrain(f"sign {index}", sign * x[index] >= 0)
        draws = pm.sample_prior_predictive(random_seed=1).prior["x"].values * signs
    assert_moments(draws.reshape(1, -1, 10), stats.halfnorm.mean(), stats.halfnorm.std())


def test_merging_keeps_linear_system_and_other_relations():
    with pm.Model() as model:
        x, y = pm.Normal("x", shape=30), pm.HalfNormal("y")
        for index in range(29):
            constrain(f"c{index}", x[index] <= 2 * x[index + 1] + y + index)
        constrain("rest", pt.eq(x.sum(), 1), x[0] ** 2 <= 4, y <= pm.Data("cap", 3.0))
    merged = merge_linear_constraints(model)
    assert len(merged.potentials) == 3
    before, after = read_region(model), read_region(merged)
    assert len(after.nonlinear) == 1
    for region in (before, after):
        assert sorted(region.constraints.b_ub) == sorted([*range(29), 3, 0])
    assert have_equal_values(before.constraints.A_eq, after.constraints.A_eq)
    rows = [sorted(region.constraints.A_ub.toarray().tolist()) for region in (before, after)]
    assert rows[0] == rows[1]


@pytest.mark.parametrize(
    ("family", "shapes"),
    [
        (pm.Normal, {}),
        (pm.StudentT, {"nu": 3}),
        (pm.Laplace, {}),
        (pm.Logistic, {}),
        (pm.Cauchy, {}),
    ],
)
def test_noncentering_keeps_density_of_nested_hierarchy(family, shapes):
    keywords = {pm.Laplace: ("mu", "b"), pm.Logistic: ("mu", "s"), pm.Cauchy: ("alpha", "beta")}
    location, scale = keywords.get(family, ("mu", "sigma"))
    with pm.Model() as model:
        tau = pm.HalfNormal("tau")
        mu = pm.Normal("mu", 1, tau)
        family("x", **shapes, **{location: mu, scale: 2 * tau}, shape=2)
    noise = np.array([0.3, -1.2])
    centered = {"tau_log__": np.log(3), "mu": 2.5, "x": 2.5 + 6 * noise}
    standardized = {"tau_log__": np.log(3), "mu (standardized)": 0.5, "x (standardized)": noise}
    before, after = (
        variant.compile_logp(mode="FAST_COMPILE")(point)
        for variant, point in ((model, centered), (noncenter_prior(model), standardized))
    )
    assert after == pytest.approx(before + np.log(3) + 2 * np.log(6))
