import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
import xarray as xr

from pymc_geodesic import (
    GeodesicWalk,
    Polytope,
    PolytopeUniform,
    compare_with_nuts,
    constrain,
    plot_comparison,
)
from pymc_geodesic.diagnostics.comparison import tabulate_runs
from pymc_geodesic.diagnostics.domain import Domain
from pymc_geodesic.diagnostics.null_space import NullSpaceModel, needs_null_space
from pymc_geodesic.diagnostics.runs import Run, RunSettings, find_initial_points, run_walk
from pymc_geodesic.model import read_region
from pymc_geodesic.model.graph.evaluation import evaluate_graph
from tests.diagnostics.traces import SAMPLE_SHAPE, build_tree
from tests.montecarlo import assert_moments


def build_run(x, seconds, step_count):
    sample_dims = ("chain", "draw")
    stats = {
        "n_steps": (sample_dims, np.full(SAMPLE_SHAPE, step_count)),
        "diverging": (sample_dims, x[..., 0] > 3),
    }
    groups = dict.fromkeys(["sample_stats", "warmup_sample_stats"], xr.Dataset(stats))
    return Run(build_tree(posterior=xr.Dataset({"x": ((*sample_dims, "i"), x)}), **groups), seconds)


def build_comparison(nuts_shift):
    """Compare two runs of independent normal draws, with ``nuts_shift`` added to those of NUTS."""
    geodesic, nuts = np.random.default_rng(0).standard_normal((2, *SAMPLE_SHAPE, 3)) * [1, 1, 0]
    runs = {
        "GeodesicWalk": build_run(geodesic, 2.0, 5),
        "NUTS": build_run(nuts + nuts_shift, 8.0, 30),
    }
    polytope = Polytope(lb=[-9, -9, 0], ub=[9, 9, 0], names=["a", "$_$", "fixed"])
    return tabulate_runs(runs, Domain.from_source(polytope))


def test_table_of_converged_runs():
    table = build_comparison(0.0)
    assert isinstance(table, pd.DataFrame)
    assert table.notna().all(axis=None) and table["converged"].all()
    assert list(table["gradients"]) == [40_000, 240_000]
    ess = table[["ess_bulk", "ess_tail"]].min(axis=1)
    np.testing.assert_allclose(table["ess_per_second"], ess / [2, 8])
    np.testing.assert_allclose(table["ess_per_gradient"], ess / [40_000, 240_000])
    np.testing.assert_allclose(table["walk_speedup"], [1, 4 * ess.iloc[0] / ess.iloc[1]])
    for name, idata in table.traces.items():
        assert table.loc[name, "divergences"] == (idata.posterior["x"][..., 0] > 3).sum()


def test_unconverged_run_has_no_speedup_or_bar():
    table = build_comparison(np.arange(4)[:, None, None] * [0, 1, 0])
    assert list(table["converged"]) == [True, False]
    assert np.isnan(table.loc["NUTS", "walk_speedup"])
    figure = plot_comparison(table)
    figure.canvas.draw()
    geodesic, nuts, speed, _ = (axis for subfigure in figure.subfigs for axis in subfigure.axes)
    assert geodesic.get_ylabel() == "$_$"
    np.testing.assert_array_equal(
        nuts.lines[3].get_ydata(), table.traces["NUTS"].posterior["x"][3, :, 1]
    )
    assert [bar.get_width() for bar in speed.patches] == [table["ess_per_second"].iloc[0], 0]
    assert speed.texts[1].get_text() == "not converged"


def test_different_means_warn_and_have_no_speedup():
    with pytest.warns(UserWarning, match="means of a differ"):
        table = build_comparison(np.array([0.3, 0, 0]))
    # The statistic is itself standard normal about its expectation.
    assert abs(table.loc["NUTS", "disagreement"] - 0.3 / np.sqrt(2 / np.prod(SAMPLE_SHAPE))) < 4
    assert np.isnan(table.loc["NUTS", "walk_speedup"])


def build_ordered_normals(size):
    with pm.Model() as model:
        constrain("increasing", pt.diff(pm.Normal("x", shape=size)) >= 0)
    return model


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"nuts_sampler": "stan"}, ValueError, "nuts_sampler takes"),
        ({"draws": 3}, ValueError, "draws must be"),
        ({"chains": 1.5}, ValueError, "chains must be"),
        ({"nuts_model": "ordered"}, TypeError, "pm.Model"),
        (
            {"nuts_model": build_ordered_normals(4)},
            ValueError,
            r"needs a variable 'x' of shape \(3,\)",
        ),
    ],
)
def test_invalid_arguments_raise_before_sampling(arguments, error, message):
    with pytest.raises(error, match=message):
        compare_with_nuts(build_ordered_normals(3), **arguments)


def test_plot_rejects_partial_table():
    with pytest.raises(TypeError, match="whole table"):
        plot_comparison(build_comparison(0.0)[["r_hat"]])


def test_null_space_preserves_density_and_transforms():
    with pm.Model() as model:
        scale, fractions = pm.HalfNormal("scale"), pm.Dirichlet("fractions", [2.0, 3.0, 4.0])
        x = pm.Normal("x", fractions, scale)
        constrain("implicit_equality", x.sum() >= 1, x.sum() <= 1)
        constrain("inequalities", x[0] <= x[1], fractions[0] <= 0.9)
    null_space = NullSpaceModel(read_region(model), Domain.from_source(model))
    new = null_space.model
    (x_graph,) = new.replace_rvs_by_values([new["x"]])
    rng, differences, is_feasible = np.random.default_rng(0), [], []
    for _ in range(12):
        null_coordinates, log_scale, simplex = (rng.normal(size=shape) for shape in [2, (), 2])
        given = dict(
            zip(new.value_vars, [3 * null_coordinates, np.array(log_scale), simplex], strict=True)
        )
        x_value, density = evaluate_graph([x_graph, new.logp()], given)
        assert x_value.sum() == pytest.approx(1)
        values = [np.array(log_scale), simplex, x_value]
        given = dict(zip(model.value_vars, values, strict=True))
        (expected,) = evaluate_graph([model.logp([*model.free_RVs, model["inequalities"]])], given)
        is_feasible.append(np.isfinite(expected))
        assert np.isfinite(density) == is_feasible[-1]
        if is_feasible[-1]:
            differences.append(density - expected)
    assert 1 < sum(is_feasible) < 12
    np.testing.assert_allclose(differences, 0, atol=1e-9)


def test_equality_enforced_by_transform_needs_no_null_space():
    with pm.Model() as model:
        w = pm.Dirichlet("w", np.ones(3))
        constrain("cap", w <= 0.6, pt.eq(w.sum(), 1))
    point = {"w_simplex__": np.zeros(2)}
    assert not needs_null_space(read_region(model), Domain.from_source(model), point)


@pytest.mark.slow
@pytest.mark.parametrize("sampler", ["pymc", "nutpie"])
def test_samplers_match_exact_moments_with_equalities(sampler):
    with pm.Model(coords={"firm": list("abcd")}) as model:
        x = pm.Normal("x", pm.Data("mean", [1.0, 2.0, 3.0, 0.0]), dims="firm")
        pm.Uniform("part", 0, pm.Uniform("whole", 1, 2))
        constrain("budget", pt.eq(x.sum(), 0), x[3] >= 0, x[3] <= 0, x >= -20)
    table = compare_with_nuts(model, nuts_sampler=sampler, draws=2000, random_seed=0)
    assert table["converged"].all() and table["walk_speedup"].notna().all()
    for idata in table.traces.values():
        assert list(idata.posterior["firm"].values) == list("abcd")
        assert_moments(idata.posterior["x"], [-1, 0, 1, 0], np.sqrt([2 / 3, 2 / 3, 2 / 3, 0]))
        assert_moments(idata.posterior["part"], 3 / 4, np.sqrt(7 / 9 - 9 / 16))


@pytest.mark.slow
def test_nuts_diverges_on_inequalities_and_agrees_with_transform():
    model = build_ordered_normals(20)
    table = compare_with_nuts(model, draws=500, tune=500, random_seed=0)
    assert table.loc["NUTS", "divergences"] > 1500
    assert not table.loc["NUTS", "converged"] and np.isnan(table.loc["NUTS", "walk_speedup"])
    assert table.loc["NUTS, unconstrained", "r_hat"] < 1.02
    assert table.loc["NUTS, unconstrained", "disagreement"] < 5
    initial_points = table.traces["NUTS"].warmup_posterior["x"].values[:, 0]
    assert (np.diff(initial_points) > 0).all() and len(np.unique(initial_points[:, 0])) == 4

    with pm.Model() as transformed:
        ordered = pm.distributions.transforms.ordered
        pm.Normal("x", shape=20, transform=ordered, initval=np.linspace(-1, 1, 20))
    table = compare_with_nuts(model, nuts_model=transformed, draws=2000, random_seed=0)
    assert table["converged"].all() and table["walk_speedup"].notna().all()


@pytest.mark.slow
def test_model_with_only_polytope_uniform():
    with pm.Model() as model:
        PolytopeUniform("w", Polytope(A_eq=[1, 1, 1], b_eq=1, lb=0))
    table = compare_with_nuts(model, random_seed=0)
    for idata in table.traces.values():
        assert_moments(idata.posterior["w"], 1 / 3, np.sqrt(1 / 18))


def test_nutpie_with_zero_gradient_raises():
    with pm.Model(), pytest.raises(ValueError, match="flat"):
        PolytopeUniform("w", Polytope(A_eq=[1, 1, 1], b_eq=1, lb=0))
        compare_with_nuts(nuts_sampler="nutpie")


@pytest.mark.slow
def test_model_with_discrete_variable():
    with pm.Model() as model:
        constrain("inactive", pm.Normal("x", shape=2).sum() <= 20)
        pm.Bernoulli("coin", 0.3)
    table = compare_with_nuts(model, random_seed=0)
    assert table["converged"].all()
    for idata in table.traces.values():
        assert_moments(idata.posterior["coin"], 0.3, np.sqrt(0.21))


def test_walk_is_timed_in_threads(monkeypatch):
    model, settings = build_ordered_normals(3), RunSettings(20, 30, 2, 0.8, 0, progressbar=False)
    step = GeodesicWalk(model=model)
    initial_points = find_initial_points(step, settings)
    monkeypatch.setattr(GeodesicWalk, "setup_chain", lambda *_: pytest.fail("PyMC's loop ran"))
    run = run_walk(step, model, initial_points, settings)
    assert run.seconds > 0 and run.gradient_count >= 2 * (20 + 30)
    assert run.idata.posterior["x"].shape == (2, 20, 3)
