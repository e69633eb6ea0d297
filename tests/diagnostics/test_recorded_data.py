"""Diagnostics use the data that a trace records, and never write to the model.

The traces in `saved/` were written by version 0.1.0, from the model and the polytope below.
"""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import arviz as az
import numpy as np
import pymc as pm
import pymc.dims as pmd
import pytest
import xarray as xr

from pymc_geodesic import (
    Polytope,
    constrain,
    event_probability,
    plot_polytope,
    pressed_constraints,
    slacks,
    summary,
)
from pymc_geodesic.evidence.trace import read_model_and_posterior
from pymc_geodesic.model.copying import copy_model
from tests.diagnostics.traces import build_trace
from tests.diagnostics.write_guard import forbid_writes


def load_trace(name):
    return az.from_netcdf(Path(__file__).with_name("saved") / f"{name}.nc")


@pytest.fixture
def model():
    with pm.Model(coords={"region": ["north", "south"]}) as model:
        x = pm.Normal("x", 2)
        constrain("cap", x <= pm.Data("limit", 1.0))
        constrain("load", x * pm.Data("share", [1.0, 2.0], dims="region") <= 20)
    return model


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("limit", [9.0, -5.0])
def test_set_data_does_not_affect_diagnostics(model, limit):
    idata = load_trace("model")
    expected = pressed_constraints(idata, model)
    assert expected.loc["cap", "status"] == "pressed"
    pm.set_data({"limit": limit, "share": [3, 4, 5]}, coords={"region": list("abc")}, model=model)
    assert pressed_constraints(idata, model).equals(expected)
    assert list(slacks(idata, model).posterior["region"].values) == ["north", "south"]
    assert summary(idata, model).loc["x", "95%"] < 1
    assert plot_polytope(idata, model).get_xlim()[1] < 2
    assert model["limit"].get_value() == limit and model.coords["region"] == tuple("abc")
    assert model.dim_lengths["region"].get_value() == 3


@pytest.mark.parametrize("diagnose", [pressed_constraints, slacks, summary, plot_polytope])
def test_diagnostics_never_write_to_model(model, diagnose):
    pm.set_data({"limit": -5, "share": [3, 4, 5]}, coords={"region": list("abc")}, model=model)
    with forbid_writes(model):
        diagnose(load_trace("model"), model)


def test_threads_use_data_of_own_trace(model):
    x, limits = np.linspace(-1, 0, 20).reshape(2, 10), np.arange(8.0)

    def compute_slack(limit):
        idata = build_trace(x=x)
        idata["constant_data"] = xr.Dataset({"limit": limit, "share": ("i", [1.0, 2.0])})
        return slacks(idata, model).posterior["cap"]

    with forbid_writes(model), ThreadPoolExecutor(4) as pool:
        actual = list(pool.map(compute_slack, limits))
    np.testing.assert_allclose(actual, limits[:, None, None] - x)


def test_recorded_data_with_named_axes():
    with pm.Model(coords={"row": ["a", "b", "c"]}) as model:
        constrain("cap", pmd.Normal("x") <= pmd.Data("limit", np.zeros(3), dims="row"))
    idata = build_trace(x=np.linspace(0, 1, 20).reshape(2, 10))
    idata["constant_data"] = xr.Dataset({"limit": ("row", [2.0, 3.0])}, {"row": ["u", "v"]})
    with forbid_writes(model):
        table = pressed_constraints(idata, model)
    assert table["min"].to_dict() == {"cap[u]": 1, "cap[v]": 2}


def test_changed_data_in_closure_warn():
    with pm.Model() as model:
        shift = pm.Data("shift", 1.0)
        pm.CustomDist("y", pm.Normal("x"), logp=lambda y, x: -((y - x - shift) ** 2), observed=0)
    idata = build_trace(x=np.zeros((2, 10)))
    idata["constant_data"] = xr.Dataset({"shift": 0.0})
    with pytest.warns(UserWarning, match=r"\['shift'\] differ .* closure"):
        read_model_and_posterior(idata, model)


def test_symbolic_initval_uses_data_of_copy():
    with pm.Model() as model:
        pm.Normal("x", initval=2 * pm.Data("start", 1.0))
    copy = copy_model(model)
    copy.set_data("start", 3.0)
    assert (model.initial_point()["x"], copy.initial_point()["x"]) == (2, 6)


def test_trace_without_data_warns(model):
    with pytest.warns(
        UserWarning, match=r"does not record the data \['limit', 'share'\]"
    ) as caught:
        pressed_constraints(load_trace("model").posterior, model)
    assert caught[0].filename == __file__


def test_saved_polytope_trace():
    idata, polytope = load_trace("polytope"), Polytope([1, 1], 1, lb=0, names=["a", "b"])
    table = summary(idata, polytope)
    np.testing.assert_array_less(np.abs(table["mean"] - 1 / 3), 4 * table["mcse_mean"])
    result = event_probability(idata, idata.posterior["x"].sel(x_dim_0="a") < 0.5)
    assert abs(result.probability - 0.75) < 4 * result.mcse
