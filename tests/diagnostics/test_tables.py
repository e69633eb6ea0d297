import arviz as az
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
import xarray as xr
from scipy import stats

from pymc_geodesic import Polytope, constrain, pressed_constraints, slacks, summary
from tests.diagnostics.traces import SAMPLE_SHAPE, build_trace, build_tree

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def simplex_trace(rng):
    """A trace and model of three weights that sum to 1, and one that two inequalities fix at 0."""
    coords = {"firm": ["a", "$b$", "c", "shut"]}
    with pm.Model(coords=coords) as model:
        w = pm.Normal("w", dims="firm")
        pm.Deterministic("excess", w.sum() - 1)
        pm.Deterministic("growth", pt.exp(w))
        constrain("budget", pt.eq(w.sum(), 1))
        constrain("long", w >= 0)
        constrain("cap", w <= np.array([1, 1, np.inf, 0]))
        constrain("pair", w[0] + w[1] <= 1)
    w = np.concatenate(
        [rng.dirichlet(np.ones(3), SAMPLE_SHAPE), rng.normal(0, 1e-17, (*SAMPLE_SHAPE, 1))], 2
    )
    dims = {"w": ["firm"], "growth": ["firm"]}
    return build_trace(coords, dims, w=w, excess=w.sum(2) - 1, growth=np.exp(w)), model


def test_slacks_are_labelled_and_omit_fixed_elements(simplex_trace):
    idata, model = simplex_trace
    w, actual = idata.posterior["w"].values, slacks(idata, model).posterior
    assert set(actual.data_vars) == {"long", "cap", "pair"}
    assert list(actual["long_entry"].values) == ["a", "$b$", "c"]
    assert list(actual["cap_entry"].values) == ["a", "$b$"]
    np.testing.assert_allclose(actual["cap"], 1 - w[..., :2])
    np.testing.assert_allclose(actual["pair"], w[..., 2], atol=1e-15)
    assert az.summary(slacks(idata, model)).notna().all(axis=None)


def test_slacks_keep_dims_and_sample_stats(rng):
    coords = {"row": ["r", "s"], "column": [10, 20, 30]}
    with pm.Model(coords=coords):
        constrain("cap", pm.Normal("table", dims=("row", "column")) <= 2)
        table, diverging = rng.random((*SAMPLE_SHAPE, 2, 3)), rng.random(SAMPLE_SHAPE) < 0.1
        actual = slacks(build_trace(coords, {"table": list(coords)}, diverging, table=table))
    np.testing.assert_allclose(
        actual.posterior["cap"].sel(row="s", column=30), 2 - table[..., 1, 2]
    )
    np.testing.assert_array_equal(actual.sample_stats["diverging"], diverging)


def test_summary_marks_fixed_quantities(simplex_trace):
    table = summary(*simplex_trace)
    flagged = table["status"][table["status"] != "ok"].to_dict()
    assert flagged == {"w[shut]": "fixed", "excess": "fixed", "growth[shut]": "constant"}
    assert "slack of pair" in table.index
    assert table.notna().all(axis=None)
    assert table["r_hat"].max() <= 1.01
    assert list(summary(*simplex_trace, var_names="excess").index) == ["excess"]


def test_narrow_terminal_shows_all_columns(simplex_trace, monkeypatch):
    monkeypatch.setenv("COLUMNS", "60")
    table = summary(*simplex_trace).head()
    assert set(table.columns) <= set(str(table).split())


def test_summary_accepts_prior_trace(simplex_trace):
    idata, model = simplex_trace
    prior = build_tree(prior=xr.Dataset(dict(idata.posterior.data_vars)))
    assert summary(prior, model=model).equals(summary(idata, model))


def test_summary_agrees_with_arviz(rng):
    x = rng.standard_normal((*SAMPLE_SHAPE, 3))
    for t in range(1, SAMPLE_SHAPE[1]):
        x[:, t] += [0.0, 0.5, 0.97] * x[:, t - 1]
    idata = build_trace(x=x)
    table = summary(idata, Polytope(lb=np.full(3, -np.inf)))
    expected = {
        "mean": x.mean((0, 1)),
        "sd": x.std((0, 1), ddof=1),
        "95%": np.quantile(x, 0.95, axis=(0, 1), method="nearest"),
        "mcse_mean": az.mcse(idata)["x"],
        "ess_bulk": az.ess(idata)["x"],
        "ess_tail": az.ess(idata, method="tail", prob=(0.05, 0.95))["x"],
        "r_hat": az.rhat(idata)["x"],
    }
    for column, values in expected.items():
        np.testing.assert_allclose(table[column], values, rtol=1e-3, err_msg=column)
    assert list(table["status"] == "ok") == [True, True, False]


def test_discrete_variable_has_status_ok(rng):
    with pm.Model() as model:
        constrain("cap", pm.Normal("x") <= 9)
        pm.Bernoulli("coin", 0.5)
    idata = build_trace(
        x=rng.standard_normal(SAMPLE_SHAPE), coin=rng.integers(2, size=SAMPLE_SHAPE)
    )
    assert list(summary(idata, model)["status"]) == ["ok", "ok"]


def test_unmixed_slack_of_mixed_coordinates_has_high_r_hat(rng):
    first = rng.random(SAMPLE_SHAPE)
    slack_values = 1e-4 * (np.arange(1, 5)[:, None] + 0.1 * rng.random(SAMPLE_SHAPE))
    idata = build_trace(x=np.stack([first, first + slack_values], axis=2))
    table = summary(idata, Polytope([1, -1], 0, lb=0, ub=2))
    assert list(table["status"]) == ["ok", "ok", "high R-hat"]


def test_constant_chain_has_status_stuck():
    polytope = Polytope(lb=[0, 5], ub=[1, 5], names=["free", "pinned"])
    idata = build_trace(x=np.tile([0.5, 5.0], (*SAMPLE_SHAPE, 1)))
    table = summary(idata, polytope)
    assert table["status"].to_dict() == {"free": "stuck", "pinned": "fixed"}
    assert table["r_hat"].max() == np.inf
    assert pressed_constraints(idata, polytope).loc["lower[free]", "status"] == "stuck"


@pytest.mark.parametrize("unit", [1e-9, 1.0, 1e9])
def test_jointly_fixed_variable_is_detected_in_any_units(rng, unit):
    rows = np.array([[1, 1, 1, 1], [0, 1, 1, 1]])
    polytope = Polytope([0, 1, 1, 1], 2 * unit, rows, [3 * unit, unit], lb=0)
    x = np.concatenate(
        [np.full((*SAMPLE_SHAPE, 1), 2.0), rng.dirichlet(np.ones(3), SAMPLE_SHAPE)], 2
    )
    idata = build_trace(x=unit * x)
    assert list(summary(idata, polytope)["status"]) == ["fixed", "ok", "ok", "ok"]
    assert pressed_constraints(idata, polytope).loc["inequalities[A_ub[0]]", "status"] == "clear"


def test_distance_is_mean_over_sd(rng):
    distributions = {"pressed": stats.expon(), "near": stats.uniform(), "clear": stats.gamma(25)}
    x = np.stack(
        [
            distribution.rvs(SAMPLE_SHAPE, random_state=rng)
            for distribution in distributions.values()
        ],
        axis=2,
    )
    table = pressed_constraints(
        build_trace(x=x[..., ::-1]), Polytope(lb=0, names=list(distributions)[::-1])
    )
    assert list(table["status"]) == list(distributions)
    for name, distribution in distributions.items():
        ratio, (skew, kurtosis) = distribution.mean() / distribution.std(), distribution.stats("sk")
        error = np.sqrt((1 - skew * ratio + (kurtosis + 2) * ratio**2 / 4) / np.prod(SAMPLE_SHAPE))
        assert abs(table.loc[f"lower[{name}]", "distance"] - ratio) < 4 * error


def test_implicit_equalities_are_always_tight(simplex_trace):
    table = pressed_constraints(*simplex_trace)
    assert set(table.index[table["status"] == "always tight"]) == {"long[shut]", "cap[shut]"}
    assert "cap[c]" not in table.index
    assert table.notna().all(axis=None)


def test_support_bounds_are_tabulated(rng):
    with pm.Model() as model:
        constrain("cap", pm.Exponential("rate", 1) <= 50)
    table = pressed_constraints(build_trace(rate=rng.exponential(size=SAMPLE_SHAPE)), model)
    assert list(table["status"]) == ["pressed", "clear"]
    assert table.index[0] == "rate.lower"


def test_blocked_reactions_have_status_fixed():
    cobra = pytest.importorskip("cobra")
    network = cobra.io.load_model("textbook")
    polytope = Polytope.from_cobra(network)
    table = summary(polytope.sample(100, cores=1, random_seed=0, progressbar=False), polytope)
    blocked = cobra.flux_analysis.find_blocked_reactions(network, processes=1)
    assert set(table.index[table["status"] == "fixed"]) == set(blocked)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda idata, model: summary(idata), TypeError, "pass its pm.Model or Polytope"),
        (lambda idata, model: summary(model, idata), TypeError, "pass its pm.Model or Polytope"),
        (lambda idata, model: summary(np.ones((4, 9)), model), TypeError, "posterior group"),
        (lambda idata, model: summary(idata, model, var_names="v"), ValueError, "var_names"),
        (lambda idata, model: summary(idata, Polytope(lb=[0])), ValueError, "none of the"),
        (lambda idata, model: slacks(idata, Polytope(lb=[0])), ValueError, "no variable 'x'"),
        (
            lambda _, model: slacks(build_trace(w=np.ones((2, 9, 3))), model),
            ValueError,
            "has shape",
        ),
        (
            lambda _, model: slacks(build_trace(w=np.ones((2, 9, 4))), model),
            ValueError,
            r"cap\[shut",
        ),
        (
            lambda _, model: slacks(build_trace(w=np.full((2, 9, 4), np.nan)), model),
            ValueError,
            "NaN",
        ),
        (lambda _, model: summary(build_trace(w=np.ones((2, 3, 4))), model), ValueError, "8 draws"),
    ],
)
def test_invalid_input_raises(simplex_trace, call, error, message):
    with pytest.raises(error, match=message):
        call(*simplex_trace)


@pytest.mark.parametrize("function", [slacks, pressed_constraints])
def test_set_without_inequalities_raises(rng, function):
    x = rng.random(SAMPLE_SHAPE)
    with pytest.raises(ValueError, match="no inequalit"):
        function(build_trace(x=np.stack([x, -x], axis=2)), Polytope(A_eq=[1, 1], b_eq=0))
