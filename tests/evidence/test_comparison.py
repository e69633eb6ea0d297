"""`compare_hypotheses` against closed forms and quadrature."""

from math import log
from unittest.mock import patch

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import integrate, stats

from pymc_geodesic import (
    Estimate,
    InfeasibleError,
    Polytope,
    PolytopeUniform,
    compare_hypotheses,
    constrain,
    plot_hypotheses,
)
from pymc_geodesic.evidence import masses
from pymc_geodesic.evidence.reading import read_hypotheses
from pymc_geodesic.model import problem
from tests.diagnostics.write_guard import forbid_writes
from tests.evidence.test_evidence import compute_log_order_probability
from tests.montecarlo import assert_estimate, assert_moments

slow = pytest.mark.slow
OPTIONS = {"random_seed": 1, "progressbar": False}
Y, NOISE = np.array([-2.0, 0.1, 2.0]), 0.2
MEAN, SD = Y / (1 + NOISE**2), NOISE / np.hypot(1, NOISE)


def assert_factors(table, expected):
    for name, exact in expected.items():
        assert_estimate(Estimate(*table.loc[name, ["log_bayes_factor", "error"]]), exact, 0.05)


def build_normal_means():
    with pm.Model(coords={"group": ["a", "b", "c"]}) as model:
        pm.Normal("y", pm.Normal("mu", dims="group"), NOISE, observed=pm.Data("data", Y))
    return model


def compute_log_tail_ratio(index, threshold):
    """Return the exact log Bayes factor of ``abs(mu[index]) > threshold``."""
    tails = stats.norm.logsf(threshold, [MEAN[index], -MEAN[index]], SD)
    return np.logaddexp(*tails) - log(2 * stats.norm.sf(threshold))


def list_mean_cases():
    """Return each hypothesis about the normal means, with its exact log Bayes factor."""
    differences = stats.norm(np.diff(MEAN), SD * 2**0.5)
    # Both differences are negative with a negligible probability.
    unordered = differences.cdf(0).sum()
    tied = differences.logpdf(0)[0] - stats.norm.logpdf(0, 0, 2**0.5)
    tied_above = stats.norm.logsf(MEAN[2], MEAN[:2].mean(), SD * 1.5**0.5)
    inside = np.diff(stats.norm.cdf([-0.2, 0.2], [[MEAN[1]], [0]], [[SD], [1]])).ravel()
    return {
        "mu": (lambda p: pt.diff(p["mu"]) > 0, log(6)),
        "not [/ordered]:": (lambda p: ~pt.all(pt.diff(p["mu"]) > 0), log(unordered * 6 / 5)),
        "$a = b$": (lambda p: pt.eq(p["mu[a]"], p["mu[b]"]), tied),
        "a = b, unordered": (
            lambda p: [pt.eq(p["mu"][0], p["mu"][1]), ~pt.all(pt.diff(p["mu"]) >= 0)],
            tied + tied_above + log(2),
        ),
        "1": (lambda p: abs(p["mu"][1]) < 0.2, log(inside[0] / inside[1])),
        "two distant tails": (lambda p: abs(p["mu"][1]) > 1, compute_log_tail_ratio(1, 1)),
        "nonlinear": (lambda p: p["mu"][1] ** 2 > 0.04, compute_log_tail_ratio(1, 0.2)),
    }


@pytest.fixture(scope="module")
def comparison():
    """The table for `list_mean_cases`, and the number of densities compiled for it."""
    model = build_normal_means()
    names = list(model.named_vars)
    hypotheses = {name: function for name, (function, _) in list_mean_cases().items()}
    spy = patch.object(problem, "ModelDensity", wraps=problem.ModelDensity)
    with forbid_writes(model), spy as compile_density:
        table = compare_hypotheses(hypotheses, model, **OPTIONS)
    assert list(model.named_vars) == names and not hasattr(model["mu"].tag, "is_constrained")
    return table, compile_density.call_count


@pytest.mark.parametrize("name", list_mean_cases())
def test_normal_means(comparison, name):
    assert_factors(comparison[0], {name: list_mean_cases()[name][1]})


def test_prior_and_posterior_are_each_compiled_once(comparison):
    assert comparison[1] == 2


def test_table_has_unconstrained_row_and_consistent_columns(comparison):
    table, _ = comparison
    assert list(table.index) == [*list_mean_cases(), "unconstrained"]
    assert table.loc["unconstrained", ["log_bayes_factor", "error"]].tolist() == [0, 0]
    factors = np.exp(table["log_bayes_factor"])
    np.testing.assert_allclose(table["posterior_probability"], factors / factors.sum())
    is_equality = table.index.str.contains("=")
    expected = np.where(is_equality, np.nan, table["bayes_factor"])
    np.testing.assert_allclose(table["fit"] / table["complexity"], expected)
    assert all(text in repr(table) for text in [*table.index, *table.columns])


def test_plot_shows_names_as_plain_text(comparison):
    table = comparison[0].sort_values("log_bayes_factor")
    ax = plot_hypotheses(table)
    ax.figure.canvas.draw()
    labels = ax.get_yticklabels()
    assert [label.get_text() for label in labels] == list(table.index)
    assert not any(label.get_parse_math() for label in labels)
    np.testing.assert_allclose([bar.get_width() for bar in ax.patches], table["log_bayes_factor"])
    plt.close(ax.figure)
    with pytest.raises(TypeError, match="must come from compare_hypotheses"):
        plot_hypotheses(pd.DataFrame({"a": [1]}))


def test_effect_outside_interval():
    with pm.Model():
        pm.Normal("y", effect := pm.Normal("effect"), 0.5, observed=0.15)
        table = compare_hypotheses({"large": lambda _: abs(effect) > 0.5}, **OPTIONS)
    assert_factors(table, {"large": -0.788})


@pytest.mark.parametrize(
    ("hypotheses", "exception", "message"),
    [
        ([lambda p: p["mu"] > 0], TypeError, "must map names to functions"),
        ({}, ValueError, "is empty"),
        ({1: lambda p: p["mu"] > 0}, TypeError, "must be a string"),
        ({"unconstrained": lambda p: p["mu"] > 0}, ValueError, "is reserved"),
        ({"H": "mu > 0"}, TypeError, "'H' must be a function"),
        ({"H": lambda: True}, TypeError, "(?s)positional argument.*hypothesis 'H'"),
        ({"H": lambda p: None}, TypeError, "'H' returned no relation"),
        ({"H": lambda p: []}, TypeError, "'H' returned no relation"),
        ({"H": lambda p: p["mu"][0] == 0}, TypeError, r"write `pt.eq"),
        ({"H": lambda p: p["mu"]}, ValueError, "not a relation"),
        ({"H": lambda p: p["nu"] > 0}, KeyError, "(?s)no parameter 'nu'.*hypothesis 'H'"),
        ({"H": lambda p: p["mu[d]"] > 0}, KeyError, r"It has \['mu\[a\]'"),
        ({"H": lambda p: p["y"] > p["mu"]}, ValueError, r"observed variables \['y'\]"),
        ({"H": lambda p: pt.ones(()) > 0}, ValueError, "no free variable"),
        ({"H": lambda p: pm.Normal("z") > p["mu"]}, ValueError, r"creates \['z'\]"),
        ({"H": lambda p: pm.Normal.dist() > p["mu"]}, ValueError, "not in `model`"),
        ({"H": lambda p: pt.eq(p["mu"] ** 2, 1)}, ValueError, "equality that is not linear"),
    ],
)
def test_invalid_hypotheses_raise(hypotheses, exception, message):
    with build_normal_means() as model, pytest.raises(exception, match=message):
        compare_hypotheses(hypotheses, **OPTIONS)
    assert list(model.named_vars) == ["mu", "data", "y"]


@pytest.mark.parametrize(
    "function",
    [
        lambda p: [p["mu"][0] > 1, p["mu"][0] < 0],
        lambda p: [abs(p["mu"][0]) < 1, abs(p["mu"][0]) > 2],
    ],
)
def test_infeasible_hypothesis_raises(function):
    with pytest.raises(InfeasibleError, match="hypothesis 'H'"):
        compare_hypotheses({"H": function}, build_normal_means(), **OPTIONS)


def test_contradictory_strict_inequalities_raise():
    hypotheses = {"H": lambda p: [p["mu"][0] < 0, p["mu"][0] > 0]}
    with pytest.raises(ValueError, match="'H' has prior probability zero"):
        compare_hypotheses(hypotheses, build_normal_means(), **OPTIONS)


def test_improper_prior_and_discrete_variable_raise():
    with pm.Model():
        pm.Normal("y", pm.Flat("x"), observed=1.0)
        with pytest.raises(ValueError, match=r"prior of \['x'\] is improper"):
            compare_hypotheses({"H": lambda p: abs(p["x"]) < 1}, **OPTIONS)
        pm.Poisson("k", 1)
        with pytest.raises(ValueError, match=r"\['k'\] are discrete"):
            compare_hypotheses({"H": lambda p: p["x"] > 0}, **OPTIONS)


@slow
def test_equality_that_makes_hierarchy_improper_raises():
    with pm.Model():
        x = pm.Normal("x", 0, pm.HalfNormal("tau"), shape=3)
        pm.Normal("y", x, NOISE, observed=Y)
        hypotheses = {
            "equal": lambda p: pt.eq(p["x"][0], p["x"][1]),
            "wide": lambda p: p["tau"] > 4,
        }
        with pytest.raises(ValueError, match=r"improper.*as 'tau' goes to 0"):
            compare_hypotheses(hypotheses, **OPTIONS)


@slow
@pytest.mark.parametrize("prior", ["Dirichlet", "PolytopeUniform"])
def test_multinomial(prior):
    counts = np.array([3, 9, 31])
    with pm.Model():
        simplex = Polytope(A_eq=np.ones(3), b_eq=1, lb=0)
        w = pm.Dirichlet("w", np.ones(3)) if prior == "Dirichlet" else PolytopeUniform("w", simplex)
        pm.Multinomial("y", counts.sum(), w, observed=counts)
        hypotheses = {
            "increasing": lambda p: pt.diff(p["w"]) > 0,
            "decreasing": lambda p: pt.diff(p["w"]) < 0,
            "tied": lambda p: pt.eq(p["w"][0], p["w"][1]),
            "uniform": lambda p: pt.eq(p["w"], 1 / 3),
        }
        table = compare_hypotheses(hypotheses, **OPTIONS)
    gammas, grid = [stats.gamma(count + 1) for count in counts], np.linspace(0, 90, 19999)
    pmf, evidence = stats.multinomial(counts.sum(), [1 / 3] * 3).pmf(counts), 2 / (44 * 45)
    tied = integrate.quad(lambda t: stats.multinomial.pmf(counts, 43, [t, t, 1 - 2 * t]), 0, 0.5)
    expected = {
        "increasing": compute_log_order_probability(gammas, grid) + log(6),
        "decreasing": compute_log_order_probability(gammas[::-1], grid) + log(6),
        "tied": log(2 * tied[0] / evidence),
        "uniform": log(pmf / evidence),
    }
    assert_factors(table, expected)


@slow
def test_rare_nonlinear_hypotheses():
    hypotheses = {
        "ball": lambda p: (p["mu"] ** 2).sum() < 3,
        "tied in a disc": lambda p: [pt.eq(p["mu"][1], 0), (p["mu"][::2] ** 2).sum() < 3],
    }
    table = compare_hypotheses(hypotheses, build_normal_means(), **OPTIONS)

    def compute_ball_factor(mean):
        posterior = stats.ncx2.logcdf(3 / SD**2, len(mean), mean @ mean / SD**2)
        return posterior - stats.chi2.logcdf(3, len(mean))

    tied = stats.norm.logpdf(0, MEAN[1], SD) - stats.norm.logpdf(0)
    expected = compute_ball_factor(MEAN), tied + compute_ball_factor(MEAN[::2])
    assert_factors(table, dict(zip(hypotheses, expected, strict=True)))


@slow
@pytest.mark.parametrize("prior", ["constrain", "HalfNormal", "potentials"])
def test_model_constraints_apply_to_every_row(prior):
    with pm.Model():
        if prior == "HalfNormal":
            x = pm.HalfNormal("x")
        else:
            constrain("positive", (x := (pm.Flat if prior == "potentials" else pm.Normal)("x")) > 0)
        potentials = [pm.Potential("weight", -(x**2) / 2).name] if prior == "potentials" else []
        pm.Normal("y", x, NOISE, observed=Y[1])
        hypotheses = {"small": lambda p: p["x"] < 0.2, "one": lambda p: pt.eq(p["x"], 1)}
        table = compare_hypotheses(hypotheses, potentials=potentials, **OPTIONS)
    posterior = stats.truncnorm(-MEAN[1] / SD, np.inf, MEAN[1], SD)
    expected = {
        "small": posterior.logcdf(0.2) - stats.halfnorm.logcdf(0.2),
        "one": posterior.logpdf(1) - stats.halfnorm.logpdf(1),
    }
    assert_factors(table, expected)


@slow
def test_hierarchy_with_transformed_scale():
    with pm.Model():
        x = pm.Deterministic("x", pm.LogNormal("tau", 0, 0.5) * pm.Normal("z", shape=3))
        pm.Normal("y", x, 1, observed=Y)
        hypotheses = {"ordered": lambda p: pt.diff(p["x"]) > 0, "wide": lambda p: p["tau"] ** 2 > 1}
        table = compare_hypotheses(hypotheses, **OPTIONS)
    taus, grid = stats.lognorm.ppf(np.arange(0.5, 200) / 200, 0.5), np.linspace(-8, 8, 2001)
    weights = stats.norm.pdf(Y[:, None], 0, np.hypot(1, taus)).prod(axis=0)
    ordered = [
        np.exp(compute_log_order_probability([stats.norm(k * y, k**0.5) for y in Y], grid))
        for k in taus**2 / (1 + taus**2)
    ]
    expected = {
        "ordered": log(6 * np.average(ordered, weights=weights)),
        "wide": log(2 * np.average(taus > 1, weights=weights)),
    }
    assert_factors(table, expected)


@slow
def test_hypothesis_that_likelihood_excludes_has_zero_probability():
    with pm.Model():
        pm.Uniform("y", 0, pm.Uniform("upper", 0, 4), observed=2.0)
        hypotheses = {"low": lambda p: p["upper"] < 1, "high": lambda p: p["upper"] > 3}
        table = compare_hypotheses(hypotheses, **OPTIONS)
    assert table.loc["low", ["log_bayes_factor", "posterior_probability"]].tolist() == [-np.inf, 0]
    assert_factors(table, {"high": log(4 * log(4 / 3) / log(2))})
    plt.close(plot_hypotheses(table).figure)


@slow
def test_model_with_named_axes():
    import pymc.dims as pmd

    with pm.Model(coords={"group": ["a", "b", "c"]}):
        mu = pmd.Normal("mu", dims="group")
        pmd.Normal("y", mu, NOISE, observed=pmd.as_xtensor(Y, dims=("group",)))
        hypotheses = {
            "tails": lambda p: abs(p["mu"].isel(group=1)) > 1,
            "nonlinear": lambda p: p["mu[b]"] ** 2 > 0.04,
        }
        table = compare_hypotheses(hypotheses, **OPTIONS)
    expected = {"tails": compute_log_tail_ratio(1, 1), "nonlinear": compute_log_tail_ratio(1, 0.2)}
    assert_factors(table, expected)


def test_counted_error_accounts_for_autocorrelation():
    """Each draw is repeated ten times, so a binomial error would be three times too small."""
    rng = np.random.default_rng(0)
    with pm.Model():
        pm.Normal("x")
        _, (hypothesis,) = read_hypotheses({"H": lambda p: p["x"] > 1}, None)

    def draw_repeated(count):
        return {"x": np.repeat(rng.normal(size=(4, -(-count // 40))), 10, axis=1)}

    counters = (masses.DrawCounter(draw_repeated, is_independent=False) for _ in range(200))
    estimates = [counter.estimate_mass(hypothesis, 0.1).log_mass for counter in counters]
    z_scores = np.array([(item.value - stats.norm.logsf(1)) / item.error for item in estimates])
    assert_moments(z_scores.reshape(4, -1), 0, 1)


@pytest.mark.libraries
def test_bambi_parameters_are_those_that_it_reports():
    import bambi as bmb

    rng = np.random.default_rng(0)
    data = pd.DataFrame({"x": rng.normal(3, 1, 60), "g": list("abc") * 20})
    data["y"] = data["x"] - 0.4 + 0.5 * (data["g"] == "c") + rng.normal(size=60)
    normal = bmb.Prior("Normal", mu=0, sigma=3)
    priors = {"Intercept": normal, "x": normal, "C(g)": normal, "sigma": 1}
    model = bmb.Model("y ~ x + C(g)", data, priors=priors)
    hypotheses = {
        "origin": lambda p: pt.eq(p["Intercept"], 0),
        "positive": lambda p: p["Intercept"] > 0,
        "c above b": lambda p: p["C(g)[c]"] > p["C(g)[b]"],
    }
    table = compare_hypotheses(hypotheses, model, **OPTIONS)
    assert not model.built and not model.potentials

    predictors = np.column_stack([data["x"], data["g"] == "b", data["g"] == "c"])
    design = np.column_stack([np.ones(60), predictors - predictors.mean(axis=0)])
    covariance = np.linalg.inv(design.T @ design + np.eye(4) / 9)
    mean = covariance @ design.T @ data["y"]
    rows = np.array([[1, *-predictors.mean(axis=0)], [0, 0, -1, 1]])
    intercept, contrast = (stats.norm(row @ mean, (row @ covariance @ row) ** 0.5) for row in rows)
    expected = {
        "origin": intercept.logpdf(0) - stats.norm.logpdf(0, 0, 3 * np.linalg.norm(rows[0])),
        "positive": intercept.logsf(0) + log(2),
        "c above b": contrast.logsf(0) + log(2),
    }
    assert_factors(table, expected)
