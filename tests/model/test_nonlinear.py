"""Nonlinear constraints under default settings, against rejection or a closed form."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import special, stats

from pymc_geodesic import (
    GeodesicWalk,
    compare_with_nuts,
    constrain,
    plot_polytope,
    pressed_constraints,
    sample_prior_predictive,
    slacks,
    summary,
)
from tests.model.oracles import assert_matches, sample_chains, sample_converged, stack_draws
from tests.montecarlo import assert_mean, assert_moments

pytestmark = pytest.mark.slow
PROPOSAL_COUNT = 1_000_000


def sample_and_check(model, *names, **options):
    return sample_converged(model, *names, **options)[1]


def test_uniform_ball_50d():
    with pm.Model() as model:
        constrain("ball", (pm.Flat("x", shape=50) ** 2).sum() <= 1)
    x = sample_and_check(model, "x")
    assert_moments(x, 0, 52**-0.5)
    assert_moments((x**2).sum(axis=-1) ** 25, 0.5, 12**-0.5)


@pytest.fixture(scope="module")
def annulus_model():
    with pm.Model() as model:
        square = (pm.Uniform("x", -2, 2, shape=2) ** 2).sum()
        constrain("ring", square <= 1, square >= pm.Data("inner", 0.8))
        return model, GeodesicWalk()


def test_uniform_annulus_follows_set_data(annulus_model):
    model, step = annulus_model
    for inner, cores in ((0.2, 1), (0.8, 2)):
        pm.set_data({"inner": inner}, model=model)
        x = sample_and_check(model, "x", step=step, cores=cores)
        assert_moments(x, 0, np.sqrt((1 + inner) / 4))
        assert_moments((x**2).sum(axis=-1), (1 + inner) / 2, (1 - inner) / np.sqrt(12))


def test_diagnostics_include_nonlinear_constraints(annulus_model):
    model, step = annulus_model
    idata = sample_chains(model, 500, step=step)
    square = (idata.posterior["x"].values ** 2).sum(axis=-1)
    np.testing.assert_allclose(slacks(idata, model).posterior["ring.0"], 1 - square)
    assert summary(idata, model).loc["slack of ring.1", "status"] == "ok"
    assert set(pressed_constraints(idata, model).index[:2]) == {"ring.0", "ring.1"}
    assert (
        "omits the nonlinear constraints ring.0, ring.1" in plot_polytope(idata, model).get_title()
    )
    prior = sample_prior_predictive(1000, model, random_seed=1).prior["x"].values
    assert_moments((prior**2).sum(axis=-1), 0.9, 0.2 / np.sqrt(12))


def test_failed_initialization_names_violated_constraints(annulus_model):
    model, step = annulus_model
    pm.set_data({"inner": 9.0}, model=model)
    with pytest.raises(ValueError, match=r"constraints: \['ring\.1'\].*may yet be such a point"):
        sample_chains(model, step=step)
    pm.set_data({"inner": 0.8}, model=model)


def build_hierarchy(y, noise, mean, sd):
    with pm.Model() as model:
        mu, tau = pm.Normal("mu", mean, sd, shape=y.shape[1]), pm.HalfNormal("tau", 0.5)
        f = mu + tau * pm.Normal("z", shape=y.shape)
        constrain("rising", pt.diff(f) >= 0)
        pm.Normal("y", f, noise, observed=y)
    return model


@pytest.mark.parametrize(("noise", "sd"), [(1.0, 0.1), (0.06, 1.0)], ids=["weak", "strong"])
def test_monotone_hierarchy_matches_rejection(noise, sd):
    rng, mean, count = np.random.default_rng(0), np.linspace(0, 3, 10), 200_000
    y = mean + 0.1 * rng.normal(size=(18, 10)) + noise * rng.normal(size=(18, 10))
    # Given tau the rest is Gaussian: draw tau from its marginal on a grid, then the rest; reject.
    grid = np.linspace(1e-4, 1, 5000)[:, None]
    variance = grid**2 + noise**2
    log_density = -2 * grid**2 - 85 * np.log(variance) - ((y - y.mean(0)) ** 2).sum() / variance / 2
    log_density = log_density[:, 0] + stats.norm.logpdf(
        y.mean(0), mean, np.sqrt(sd**2 + variance / 18)
    ).sum(axis=1)
    tau = rng.choice(grid, count, p=special.softmax(log_density))
    precision = 18 / (variance := tau**2 + noise**2) + sd**-2
    mu = rng.normal((y.sum(0) / variance + mean / sd**2) / precision, precision**-0.5)
    is_feasible, shrinkage = np.ones(count, bool), tau**2 / variance
    for group in y:
        is_feasible &= (
            np.diff(rng.normal(mu + shrinkage * (group - mu), noise * np.sqrt(shrinkage))) >= 0
        ).all(1)
    assert is_feasible.mean() < 0.5, "the constraints should reject most proposals"
    assert_matches(
        sample_and_check(build_hierarchy(y, noise, mean, sd), "mu", "tau"),
        np.hstack([mu, tau])[is_feasible],
    )


def test_inactive_constraint_holds_after_resuming():
    with pm.Model() as model:
        constrain("c", pm.Normal("x", shape=2)[0] ** 3 + model["x"][0] <= 18)
        step = GeodesicWalk()
    # A callback selects PyMC's loop, which leaves the last chain in the step.
    x = sample_and_check(model, "x", step=step, callback=lambda trace, draw: None)
    assert step.chain_state[0].manifold.plan.has_nonlinear is False
    edge = np.roots([1, 0, 1, -18]).real.max()
    assert_moments(x[..., 0], *np.array(stats.truncnorm(-np.inf, edge).stats()) ** [1, 0.5])
    step.sampling_state, point = step.sampling_state, {"x": x[-1, -1]}
    resumed_draws = [(point := step.step(point)[0])["x"][0] for _ in range(5000)]
    assert edge - 0.2 < max(*resumed_draws, x[..., 0].max()) < edge


def test_hierarchy_converges_with_all_constraints_active():
    y = np.linspace(0, 1, 10) + np.random.default_rng(0).normal(size=(18, 10))
    sample_and_check(build_hierarchy(y, 1, 0, 1), "mu", "tau", "z")


def test_constraint_follows_changed_index_data():
    rng, y = np.random.default_rng(0), np.array([-0.5, 0.2, 1.5, 0.0, 0.8])
    with pm.Model() as model:
        slope = pm.Normal("mu") + pm.HalfNormal("tau") * pm.Normal("z", shape=5)
        constrain("positive", slope[pm.Data("indices", [0, 1, 2])] >= 0)
        pm.Normal("y", slope, 1, observed=y)
        step = GeodesicWalk()
    exact = rng.normal(size=(PROPOSAL_COUNT, 7))
    exact[:, 1] = np.abs(exact[:, 1])
    slope = exact[:, :1] + exact[:, 1:2] * exact[:, 2:]
    for indices in ([0, 1, 2], [3, 4, 0]):
        pm.set_data({"indices": indices}, model=model)
        is_feasible = (slope[:, indices] >= 0).all(axis=1)
        log_weights = -((slope[is_feasible] - y) ** 2).sum(axis=1) / 2
        assert_matches(
            sample_and_check(model, "mu", "tau", "z", step=step), exact[is_feasible], log_weights
        )


def test_horseshoe_with_sign_constraints():
    rng, y, signs = np.random.default_rng(0), np.array([4, 0, -0.5, 1]), np.array([1, 1, -1, -1])
    with pm.Model() as model:
        scales = pm.HalfCauchy("tau", 1) * pm.HalfCauchy("local", 1, shape=4)
        beta = pm.Deterministic("beta", scales * pm.Normal("z", shape=4))
        constrain("signs", signs * beta >= 0)
        pm.Normal("y", beta, 1, observed=y)
    scales = np.abs(rng.standard_cauchy((PROPOSAL_COUNT, 5)))
    beta = signs * scales[:, :1] * scales[:, 1:] * np.abs(rng.normal(size=(PROPOSAL_COUNT, 4)))
    draws = sample_and_check(model, "beta", "tau", "local")
    draws[..., 4:] = np.log(draws[..., 4:])
    assert_matches(draws, np.hstack([beta, np.log(scales)]), -((beta - y) ** 2).sum(axis=1) / 2)


def test_quadratic_and_linear_constraints_in_compound_step():
    rng = np.random.default_rng(0)
    covariance = np.cov(rng.normal(size=(5, 12)))
    with pm.Model() as model:
        w, other = pm.Dirichlet("w", np.full(5, 2.0)), pm.Normal("other")
        constrain("limits", w @ covariance @ w <= 0.15, w[0] >= w[1])
    exact = rng.dirichlet(np.full(5, 2.0), PROPOSAL_COUNT)
    exact = exact[((exact @ covariance * exact).sum(axis=1) <= 0.15) & (exact[:, 0] >= exact[:, 1])]
    assert_matches(sample_and_check(model, "w"), exact)
    step = [pm.NUTS([other], model=model), GeodesicWalk([w], model=model)]
    assert_matches(stack_draws(sample_chains(model, step=step), "w"), exact)


def test_two_sided_nonlinear_potential():
    spend, rng = np.array([0.5, 2, 8, 0]), np.random.default_rng(0)
    low, high = np.array([0.2, -np.inf, 0.5, 0]), np.array([0.6, 1, 1.2, 1])
    with pm.Model() as model:
        response = pm.HalfNormal("top") * pt.tanh(spend / pm.LogNormal("half"))
        pm.Potential("limits", pt.switch((response >= low) & (response <= high), 0, -np.inf))
    top, half = (
        np.abs(rng.normal(size=(PROPOSAL_COUNT, 1))),
        rng.lognormal(size=(PROPOSAL_COUNT, 1)),
    )
    response = top * np.tanh(spend / half)
    exact = np.hstack([top, half])[((response >= low) & (response <= high)).all(axis=1)]
    assert_matches(sample_and_check(model, "top", "half"), exact)


def test_monotone_hsgp_with_free_hyperparameters():
    grid = np.linspace(-1, 1, 8)[:, None]
    with pm.Model() as model:
        kernel = pm.HalfNormal("eta") ** 2 * pm.gp.cov.Matern52(1, pm.LogNormal("ell", 0, 0.3))
        f = pm.gp.HSGP(m=[10], c=2, cov_func=kernel).prior("f", grid)
        constrain("rising", pt.diff(f) >= 0)
    exact = sample_prior_predictive(5000, model, random_seed=1).prior
    exact = np.column_stack([exact[name].values[0] for name in ("f", "eta", "ell")])
    assert_matches(sample_and_check(model, "f", "eta", "ell"), exact)


def test_convex_latent_gp_with_free_hyperparameters():
    grid = np.linspace(-1, 1, 6)[:, None]
    with pm.Model() as model:
        kernel = pm.HalfNormal("eta") ** 2 * pm.gp.cov.Matern52(1, pm.LogNormal("ell", 0, 0.3))
        constrain("convex", pt.diff(pm.gp.Latent(cov_func=kernel).prior("f", grid), 2) >= 0)
    exact = sample_prior_predictive(4000, model, random_seed=1).prior
    exact = np.column_stack([exact[name].values[0] for name in ("f", "eta", "ell")])
    assert_matches(sample_and_check(model, "f", "eta", "ell"), exact)


def test_uniform_l1_ball_20d():
    with pm.Model() as model:
        constrain("ball", abs(pm.Flat("x", shape=20)).sum() <= 1)
    x, exact = sample_and_check(model, "x"), stats.beta(1, 20)
    assert_mean(x, 0)
    assert_moments(np.abs(x), exact.mean(), exact.std())


def build_total_variation_model():
    with pm.Model() as model:
        x = pm.Flat("x", shape=30)
        pm.Normal("first", x[0], 0.3, observed=0)
        constrain("smooth", abs(pt.diff(x)).sum() <= 3)
    return model


def test_no_chain_stalls_at_nonsmooth_point():
    assert_moments(sample_and_check(build_total_variation_model(), "x", chains=16)[..., 0], 0, 0.3)


def test_total_variation_bound():
    x, exact = sample_and_check(build_total_variation_model(), "x"), stats.beta(1, 29, scale=3)
    assert_moments(x[..., 0], 0, 0.3)
    assert_moments(np.abs(np.diff(x)), exact.mean(), exact.std())


def test_short_l1_norm_of_nonlinear_terms():
    with pm.Model() as model:
        constrain("cap", abs(pm.HalfNormal("s") * pm.Normal("z", shape=2) + 1).sum() <= 1.5)
    exact = np.random.default_rng(0).normal(size=(PROPOSAL_COUNT, 3))
    exact[:, 0] = np.abs(exact[:, 0])
    is_feasible = np.abs(exact[:, :1] * exact[:, 1:] + 1).sum(axis=1) <= 1.5
    assert_matches(sample_and_check(model, "s", "z"), exact[is_feasible])


def test_support_bounds_of_uniform_and_pareto_data():
    y = np.array([1.3, 2.1, 1.7, 4.0])
    with pm.Model() as model:
        pm.Uniform("u", 0, pm.Pareto("top", 3, 1), observed=y)
        pm.Pareto("p", 2, pm.Uniform("minimum", 0, 10), observed=y)
    endpoints = sample_and_check(model, "top", "minimum")
    distributions = stats.pareto(3 + 4, scale=4), stats.beta(1 + 2 * 4, 1, scale=1.3)
    assert_moments(
        np.stack(
            [distribution.cdf(endpoints[..., i]) for i, distribution in enumerate(distributions)],
            -1,
        ),
        0.5,
        12**-0.5,
    )


def test_constraint_limit_applies_only_to_coupled_constraints():
    with pm.Model():
        constrain("c", pt.cumsum(pm.Normal("x", shape=1100) ** 2)[::-1] <= 2000)
        with pytest.raises(
            ValueError, match=r"1,100 nonlinear constraints are coupled.*about \d.* s"
        ):
            GeodesicWalk()
    with pm.Model() as model:
        constrain("c", pm.Normal("x", shape=1100) ** 2 <= 1)
    x = stack_draws(sample_chains(model, 50, tune=100, chains=1), "x")
    assert_moments(x.reshape(1, -1), 0, stats.truncnorm(-1, 1).std())


def test_likelihood_support_is_constraint():
    rng = np.random.default_rng(0)
    y = stats.truncnorm(-np.inf, 0.5, 0, 2).rvs(20, rng)
    with pm.Model() as model:
        loc, edge = pm.Normal("loc"), pm.Normal("edge", 1)
        constrain("order", loc <= edge)
        pm.TruncatedNormal("y", loc, 2, upper=edge, observed=y)
    loc, edge = rng.normal([[0], [1]], size=(2, PROPOSAL_COUNT))
    exact = np.column_stack([loc, edge])[(edge >= y.max()) & (loc <= edge)]
    loc, edge = exact.T
    log_weights = -20 * ((loc - y.mean()) ** 2 / 8 + stats.norm.logcdf(edge, loc, 2))
    assert_matches(sample_and_check(model, "loc", "edge"), exact, log_weights)


def test_nonlinear_bounds_in_prior_and_likelihood():
    rng, y = np.random.default_rng(0), np.array([0.3, 1.1, 0.7])
    with pm.Model() as model:
        a = pm.Normal("a")
        constrain("c", (b := pm.Uniform("b", 0, pt.exp(a))) >= 0.5)
        pm.Uniform("y", 0, b * pt.exp(a), observed=y)
    a = rng.normal(size=PROPOSAL_COUNT)
    b = rng.uniform(0, np.exp(a))
    is_feasible = (b >= 0.5) & (b * np.exp(a) >= y.max())
    exact = np.column_stack([a, b])[is_feasible]
    assert_matches(sample_and_check(model, "a", "b"), exact, -3 * (np.log(b) + a)[is_feasible])


def test_nuts_comparison_keeps_nonlinear_constraint_with_equality():
    with pm.Model() as model:
        x = pm.Normal("x", shape=3)
        constrain("c", pt.eq(x.sum(), 0), (x**2).sum() <= 4)
    for trace in compare_with_nuts(model, random_seed=1).traces.values():
        square = (trace.posterior["x"].values ** 2).sum(axis=-1)
        assert_mean(square, stats.truncexpon(2, scale=2).mean())
