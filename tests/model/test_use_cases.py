"""Typical use cases, written as users would write them, against independent references."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import stats

from pymc_geodesic import Polytope, PolytopeUniform, constrain
from tests.model.oracles import (
    REFERENCE_DRAWS,
    assert_matches,
    draw_gaussian_posterior,
    draw_regression_posterior,
    draw_uniform_points,
    sample_chains,
    stack_draws,
)
from tests.montecarlo import assert_moments


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def test_regression_with_signed_sums_in_existing_potentials(rng):
    X = rng.normal(size=(30, 4))
    y = X @ [0.1, 0.0, 0.3, -0.3] + rng.normal(size=30)
    with pm.Model() as model:
        beta = pm.Normal("beta", 0, 3, shape=4)
        pm.Potential("first", pm.math.switch(beta[0] >= 0, 0, -np.inf))
        pm.Potential("pair", pt.switch(beta[2] + beta[3] > 0, -np.inf, 0))
        pm.Potential("three", pm.math.log(pm.math.switch(beta[:3].sum() >= 0.2, 1, 0)))
        pm.Normal("y", pm.math.dot(X, beta), pm.HalfNormal("sigma"), observed=y)
    b = draw_regression_posterior(X, y, 3)
    is_feasible = (b[:, 0] > 0) & (b[:, 2] + b[:, 3] < 0) & (b[:, :3].sum(1) > 0.2)
    assert_matches(stack_draws(sample_chains(model), "beta", "sigma"), b[is_feasible])


@pytest.mark.slow
def test_grouped_shape_constraints_on_uneven_grid(rng):
    dose = np.array([0, 1, 3, 4.5])
    y = np.outer([1, 0.6], dose**2 / 20) + 0.1 * rng.normal(size=(2, 4))
    with pm.Model(coords={"group": ["a", "b"], "dose": dose}) as model:
        curve = pm.Normal("curve", dims=("group", "dose"))
        slope = pm.Deterministic("slope", pt.diff(curve, axis=1) / np.diff(dose))
        constrain("shape", slope >= 0, pt.diff(slope) >= 0, curve <= 1)
        pm.Normal("y", curve, 0.1, observed=y)
    f = draw_gaussian_posterior(np.eye(8), y.ravel(), 1, 0.1)
    slopes = np.diff(f.reshape(-1, 2, 4)) / np.diff(dose)
    is_feasible = (np.diff(slopes, prepend=0) > 0).all((1, 2)) & (f < 1).all(1)
    assert_matches(stack_draws(sample_chains(model, step=None), "curve"), f[is_feasible])


@pytest.mark.slow
def test_marketing_mix_with_contribution_ranges_from_data(rng):
    spend = rng.gamma(2, 1, (26, 3))
    sales = spend @ [0.2, 0.5, 0.1] + 0.5 * rng.normal(size=26)
    low, high = np.array([5, 10, 0.0]), np.array([20, 25, np.inf])
    with pm.Model() as model:
        data = pm.Data("spend", spend)
        effect = pm.HalfNormal("effect", shape=3)
        contribution = (data * effect).sum(axis=0)
        constrain(
            "lift", contribution >= pm.Data("low", low), contribution <= pm.Data("high", high)
        )
        pm.Normal("sales", data @ effect, pm.HalfNormal("sigma"), observed=sales)
    b = draw_regression_posterior(spend, sales, 1)
    totals = b[:, :3] * spend.sum(0)
    is_feasible = ((totals > low) & (totals < high)).all(1)
    assert_matches(stack_draws(sample_chains(model, step=None), "effect", "sigma"), b[is_feasible])


def test_portfolio_with_target_return_and_bounds():
    a, returns = np.array([1, 2, 3, 1.5, 1]), np.array([0.01, 0.03, 0.05, 0.08, 0.12])
    with pm.Model() as model:
        w = pm.Dirichlet("w", a)
        constrain("mandate", pt.eq(w @ returns, 0.06), w <= 0.4)
    x = draw_uniform_points([np.ones(5), returns], [1, 0.06], 0, 0.4)
    draws = stack_draws(sample_chains(model, step=None), "w")
    np.testing.assert_allclose(draws @ returns, 0.06, rtol=1e-12)
    assert_matches(draws, x, np.log(x) @ (a - 1))


@pytest.mark.slow
def test_table_with_known_margins():
    rows, columns = np.array([6.0, 4]), np.array([2.0, 3, 5])
    with pm.Model(coords={"party": ["D", "R"], "vote": list("abc")}) as model:
        T = pm.Gamma("T", 2, 1, dims=("party", "vote"))
        constrain("margins", pt.eq(T.sum(1), rows), pt.eq(T.sum(0), columns))
        pm.Poisson("seen", T[0, 0], observed=3)
    sums = np.vstack([np.kron(np.eye(2), np.ones(3)), np.tile(np.eye(3), 2)])
    x = draw_uniform_points(sums, [*rows, *columns], 0, 10)
    log_density = stats.gamma.logpdf(x, 2).sum(1) + stats.poisson.logpmf(3, x[:, 0])
    assert_matches(stack_draws(sample_chains(model, step=None), "T"), x, log_density)


@pytest.mark.slow
def test_fluxes_with_extra_constraint_and_student_t_noise():
    cobra = pytest.importorskip("cobra")
    network = cobra.Model()
    equations = {
        "in": "--> a",
        "ab": "a <=> b",
        "ac": "a --> c",
        "bc": "b <=> c",
        "b_out": "b -->",
        "c_out": "c -->",
    }
    network.add_metabolites([cobra.Metabolite(name) for name in "abc"])
    for name, equation in equations.items():
        network.add_reactions([reaction := cobra.Reaction(name)])
        reaction.reaction = equation
        reaction.bounds = (-5 if "<" in equation else 0, 10)
    ab, ac = (network.reactions.get_by_id(name).flux_expression for name in ("ab", "ac"))
    network.add_cons_vars(network.problem.Constraint(ab - ac, ub=1))

    with pm.Model() as model:
        flux = PolytopeUniform("flux", Polytope.from_cobra(network), dims="reaction")
        pm.StudentT("measured", 3, mu=flux[[0, 4]], sigma=1, observed=[7, 2])
    idata = sample_chains(model, step=None)
    assert list(idata.posterior.reaction.values) == list(equations)
    S = cobra.util.create_stoichiometric_matrix(network)
    x = draw_uniform_points(S, np.zeros(3), np.array([0, -5, 0, -5, 0, 0]), 10)
    x = x[x[:, 1] - x[:, 2] < 1]
    assert_matches(stack_draws(idata, "flux"), x, stats.t.logpdf(x[:, [0, 4]] - [7, 2], 3).sum(1))


@pytest.mark.slow
def test_orderings_on_transformed_priors(rng):
    counts = np.array([2, 5, 4, 9])
    with pm.Model() as model:
        p = pm.Dirichlet("p", np.ones(4))
        effect = pm.ZeroSumNormal("effect", shape=4)
        cut = pm.Normal("cut", shape=3, transform=pm.distributions.transforms.ordered)
        constrain("order", pt.diff(p) >= 0, p <= 0.45, effect[0] <= effect[1:3], cut[0] >= -1)
        pm.Multinomial("counts", counts.sum(), p, observed=counts)
    idata = sample_chains(model, step=None)
    p = rng.dirichlet(counts + 1, REFERENCE_DRAWS)
    assert_matches(stack_draws(idata, "p"), p[(np.diff(p) > 0).all(1) & (p < 0.45).all(1)])
    z = rng.normal(size=(REFERENCE_DRAWS, 4))
    effect, cut = z - z.mean(1, keepdims=True), np.sort(z[:, :3])
    assert_matches(stack_draws(idata, "effect"), effect[(effect[:, :1] < effect[:, 1:3]).all(1)])
    assert_matches(stack_draws(idata, "cut"), cut[cut[:, 0] > -1])


@pytest.mark.slow
def test_bounds_depending_on_other_parameters(rng):
    with pm.Model() as model:
        alpha = pm.Beta("alpha", 2, 3)
        beta = pm.Uniform("beta", 0, 1 - alpha)
        x, y = pm.Exponential("x", 1), pm.TruncatedNormal("y", 1, 1, lower=0, upper=2)
        free = pm.Uniform("free", 0, x)
        constrain("limits", beta >= 0.2, pm.Deterministic("total", x + y) <= 2)
        mu = pm.Normal("mu")
        constrain("positive", pm.Normal("child", mu) >= 0)
    idata = sample_chains(model, step=None)
    alpha, x = rng.beta(2, 3, REFERENCE_DRAWS), rng.exponential(size=REFERENCE_DRAWS)
    beta, free, y = rng.uniform(0, 1 - alpha), rng.uniform(0, x), rng.normal(1, 1, REFERENCE_DRAWS)
    exact = np.column_stack([alpha, beta, x, y, free])[(beta > 0.2) & (y > 0) & (x + y < 2)]
    assert_matches(stack_draws(idata, "alpha", "beta", "x", "y", "free"), exact)
    # The joint density is restricted, so the hyperparameter moves: it is skew-normal.
    assert_moments(stack_draws(idata, "mu"), stats.skewnorm.mean(1), stats.skewnorm.std(1))
