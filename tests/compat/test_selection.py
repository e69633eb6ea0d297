"""Step selection finds the model, or raises an error that names a workaround."""

import pymc as pm
import pytest
from pymc.step_methods.compound import Competence

from pymc_geodesic import GeodesicWalk, constrain


def test_selection_uses_model_argument_over_context():
    with pm.Model() as constrained:
        constrain("c", pm.Normal("x") >= 0)
    with pm.Model() as unconstrained:
        pm.Normal("x")
        assert list(pm.sampling.mcmc.assign_step_methods(constrained)[1]) == [GeodesicWalk]
    with constrained:
        assert list(pm.sampling.mcmc.assign_step_methods(unconstrained)[1]) == [pm.NUTS]


def test_competence_without_model():
    with pm.Model():
        unconstrained = pm.Normal("x")
    with pm.Model():
        constrain("c", (constrained := pm.Normal("x")) >= 0)
    # There is no context and no `assign_step_methods` call, as if PyMC had bypassed the wrapper.
    assert GeodesicWalk.competence(unconstrained, True) == Competence.INCOMPATIBLE
    with pytest.raises(RuntimeError, match=r"pass step=GeodesicWalk\(\)"):
        GeodesicWalk.competence(constrained, True)
