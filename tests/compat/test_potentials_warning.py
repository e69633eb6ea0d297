"""PyMC warns that Potentials are ignored only if some Potential is."""

import warnings

import pymc as pm
import pytest

from pymc_geodesic import constrain


@pytest.fixture
def model():
    with pm.Model() as model:
        constrain("positive", pm.Normal("x") >= 0)
    return model


@pytest.mark.filterwarnings("error:The effect of Potentials")
def test_constraints_cause_no_warning_and_leave_no_filter(model):
    original_filters = list(warnings.filters)
    pm.sample_prior_predictive(5, model)
    new_filters = [entry for entry in warnings.filters if entry not in original_filters]
    assert "Potentials" not in str(new_filters)
    assert pm.sampling.forward.warnings is warnings


def test_failed_call_does_not_hide_later_warning(model):
    with pytest.warns(UserWarning, match="The effect of Potentials"):
        with pytest.raises(KeyError):
            pm.sample_prior_predictive(5, model, var_names=["unknown"])
        with model:
            pm.Potential("likelihood", -model["x"])
            pm.sample_prior_predictive(5)
