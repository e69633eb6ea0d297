"""Posterior predictions at changed data: which constraints are checked, and which are not."""

import re

import numpy as np
import pymc as pm
import pymc.dims as pmd
import pytensor.tensor as pt
import pytest
import xarray as xr
from pymc.model.transform.optimization import freeze_model

from pymc_geodesic import constrain, sample_prior_predictive, unconstrain
from tests.diagnostics.traces import build_trace

pytestmark = pytest.mark.filterwarnings("error:The effect of Potentials")

FITTED_T = np.linspace(0, 1, 5)
INTERCEPTS = np.full((2, 50), 2.0)
SLOPES = np.linspace(-0.995, -0.005, 100).reshape(2, 50)


def build_line(relation, **options):
    with pm.Model(coords={"row": range(5)}) as model:
        t = pm.Data("t", FITTED_T, dims="row")
        mu = pm.Deterministic("mu", pm.Normal("a") + pm.Normal("b") * t, dims="row")
        constrain("floor", relation(mu), **options)
        pm.Normal("y", mu, observed=np.ones(5), shape=t.shape)
    return model


def build_line_trace(**data):
    trace = build_trace(a=INTERCEPTS, b=SLOPES)
    arrays = {k: ([f"{k}_{i}" for i in range(np.ndim(v))], v) for k, v in data.items()}
    trace["constant_data"] = xr.Dataset(arrays)
    return trace


def predict(model, t=None, trace=None, name="mu", **options):
    if t is not None:
        model.set_data("t", np.array(t, float), coords={"row": range(len(t))})
    actual = pm.sample_posterior_predictive(
        build_line_trace(t=FITTED_T) if trace is None else trace,
        model,
        var_names=[name],
        progressbar=False,
        compile_kwargs={"mode": "FAST_COMPILE"},
        **options,
    )
    return actual.posterior_predictive[name].values


def compute_line(t):
    return INTERCEPTS[..., None] + SLOPES[..., None] * np.array(t)


ROW_WISE = {
    "linear": lambda mu: mu >= 0,
    "nonlinear": lambda mu: mu**3 + mu >= 0,
    "minimum": lambda mu: mu.min() >= 0,
    "all": lambda mu: pt.all(-mu <= 0),
    "cumulative": lambda mu: mu.cumsum() >= 0,
}
ON_FITTED_DATA = {
    "array bound": lambda mu: mu >= np.linspace(0, 1, 5),
    "data bound": lambda mu: mu >= pm.Data("lower", np.zeros(5)),
    "total": lambda mu: mu.sum() >= 0,
    "one row": lambda mu: mu[4] >= 0,
    "some rows": lambda mu: mu[[0, 4]] >= 0,
    "first rows": lambda mu: mu[:4] >= 0,
    "weighted totals": lambda mu: np.ones((3, 5)) @ mu >= 0,
}


@pytest.mark.parametrize("t", [[50], [0, 50, 60], [0, 1, 40, 50, 60]])
@pytest.mark.parametrize("relation", ROW_WISE)
def test_violated_row_wise_constraint_raises(relation, t):
    with pytest.raises(ValueError, match=r"constraint 'floor' at the new \['t'\].*observed=True"):
        predict(build_line(ROW_WISE[relation]), t)


@pytest.mark.parametrize("name", ["mu", "y"])
def test_error_reports_exact_fractions(name):
    is_negative = compute_line([0, 4, 10]) < 0
    with pytest.raises(ValueError) as error:
        predict(build_line(ROW_WISE["linear"]), [0, 4, 10], name=name)
    actual = np.array(re.findall(r"([\d.]+)%", str(error.value)), float) / 100
    np.testing.assert_allclose(actual, [is_negative.mean(), is_negative.any(-1).mean()], atol=1e-3)


@pytest.mark.parametrize("relation", ROW_WISE)
def test_feasible_predictions_are_returned(relation):
    actual = predict(build_line(ROW_WISE[relation]), [1.5, 2])
    np.testing.assert_allclose(actual, compute_line([1.5, 2]))


@pytest.mark.parametrize("t", [[50], [40, 50, 60], range(50, 58)])
@pytest.mark.parametrize("relation", ON_FITTED_DATA)
def test_constraint_on_fitted_data_is_not_checked(relation, t):
    np.testing.assert_allclose(predict(build_line(ON_FITTED_DATA[relation]), t), compute_line(t))


def test_observed_constraint_is_not_checked():
    actual = predict(build_line(ROW_WISE["linear"], observed=True), [50])
    np.testing.assert_allclose(actual, compute_line([50]))


COPIES = {
    "copy": lambda model: model.copy(),
    "frozen": freeze_model,
    "new data by do": lambda model: pm.do(model, {"t": FITTED_T + 50}),
    "unconstrained": lambda model: unconstrain(model, pilot=False),
}


@pytest.mark.parametrize("copy", COPIES)
def test_copies_are_checked(copy):
    model, trace = COPIES[copy](build_line(ROW_WISE["linear"])), build_line_trace(t=FITTED_T)
    if copy == "unconstrained":
        trace = build_trace(a=INTERCEPTS, b=SLOPES, unconstrained=np.zeros((2, 50, 2)))
    with pytest.raises(ValueError, match="violate constraint 'floor'"):
        predict(model, None if copy == "new data by do" else FITTED_T + 50, trace)


def test_computed_deterministics_are_checked():
    model, trace = build_line(ROW_WISE["linear"]), build_line_trace(t=FITTED_T)
    options = {"model": model, "progressbar": False, "compile_kwargs": {"mode": "FAST_COMPILE"}}
    actual = pm.compute_deterministics(trace.posterior, **options)
    np.testing.assert_allclose(actual["mu"], compute_line(FITTED_T))
    model.set_data("t", FITTED_T + 50)
    for draws in (trace, trace.posterior):
        with pytest.raises(ValueError, match="violate constraint 'floor'"):
            pm.compute_deterministics(draws, **options)


def test_trace_without_recorded_data_is_checked():
    model, posterior = build_line(ROW_WISE["linear"]), build_line_trace().posterior.to_dataset()
    np.testing.assert_allclose(predict(model, trace=posterior), compute_line(FITTED_T))
    with pytest.raises(ValueError, match="violate constraint 'floor'"):
        predict(model, [50], posterior)


@pytest.mark.parametrize(
    "old, new, predictor",
    [
        (FITTED_T, FITTED_T + 50, lambda t: t + pm.Data("unchanged", np.zeros(5))),
        (FITTED_T, FITTED_T + 50, lambda t: pt.stack([t, np.zeros(5)], axis=1) @ np.ones(2)),
        (np.zeros((2, 5)), np.full((2, 5), 50.0), lambda t: np.ones(2) @ t),
        (np.zeros((2, 5)), np.full((2, 3), 50.0), lambda t: t.sum(0)),
        (np.int32([0, 0, 0]), np.int32([0, 1]), lambda t: pt.constant([0.0, 50.0])[t]),
        (np.array(0.0), np.array(50.0), lambda t: t),
    ],
    ids=["two predictors", "stacked", "transposed", "last axis", "indices", "scalar"],
)
def test_other_layouts_of_data_are_checked(old, new, predictor):
    with pm.Model() as model:
        mu = pm.Normal("a") + pm.Normal("b") * predictor(pm.Data("t", old))
        constrain("floor", pm.Deterministic("mu", mu) >= 0)
        pm.set_data({"t": new})
    with pytest.raises(ValueError, match="violate constraint 'floor'"):
        predict(model, trace=build_line_trace(t=old, unchanged=np.zeros(5)))


@pytest.mark.parametrize("is_row_wise", [False, True])
def test_named_axes(is_row_wise):
    with pm.Model(coords={"row": range(5)}) as model:
        t = pmd.Data("t", FITTED_T, dims="row")
        mu = pmd.Deterministic("mu", pmd.Normal("a") + pmd.Normal("b") * t)
        constrain("floor", mu >= 0 if is_row_wise else [mu.sum("row") >= 0, mu.isel(row=4) >= 0])
    if is_row_wise:
        with pytest.raises(ValueError, match="violate constraint 'floor'"):
            predict(model, [50, 60])
    else:
        np.testing.assert_allclose(predict(model, [50, 60]), compute_line([50, 60]))


def test_changed_unused_bound_is_not_checked():
    model = build_line(lambda mu: mu >= pm.Data("lower", np.zeros(5)))
    model.set_data("lower", np.full(5, 9.0))
    actual = predict(model, trace=build_line_trace(t=FITTED_T, lower=np.zeros(5)))
    np.testing.assert_allclose(actual, compute_line(FITTED_T))


@pytest.mark.parametrize("relation", [lambda mu: mu >= 0, lambda mu: pm.modelcontext(None).b >= -1])
def test_intervention_overrides_constraints(relation):
    model = pm.do(build_line(relation), {"b": -9.0})
    np.testing.assert_allclose(predict(model, [0, 1]), np.broadcast_to([2, -7], (2, 50, 2)))


@pytest.mark.parametrize("draw_prior", [pm.sample_prior_predictive, sample_prior_predictive])
def test_prior_draws_after_intervention_outside_constraint(draw_prior):
    with pm.Model() as model:
        constrain("floor", (b := pm.Normal("b")) >= 0.1)
        pm.Deterministic("shifted", b + pm.Normal("a"))
    prior = draw_prior(10, pm.do(model, {"b": 0.0})).prior
    np.testing.assert_array_equal(prior["shifted"], prior["a"])


def test_resampled_variable_with_mismatched_constraint_shape():
    model = build_line(ON_FITTED_DATA["array bound"])
    with pytest.warns(UserWarning, match="'floor' do not fit the current data"):
        assert predict(model, [1, 2, 3], sample_vars=["b"]).shape == (2, 50, 3)
    with pytest.raises(ValueError, match="prior is undefined"):
        pm.sample_prior_predictive(model=model)


def test_invalid_parameter_is_not_shape_error():
    """The scale is valid only where the first constraint holds, which is also imposed."""
    with pm.Model():
        constrain("positive", (scale := pm.Normal("scale", -1.5)) >= 0)
        x = pm.Normal("x", 0, scale, shape=(2, 2))
        constrain("inverse", pt.linalg.inv(x)[0, 0] >= pm.Data("lower", 0.0))
        prior = pm.sample_prior_predictive(20, random_seed=1).prior
    assert prior["scale"].min() >= 0 and np.linalg.inv(prior["x"])[..., 0, 0].min() >= 0
