"""The wrapper of ``CompoundStep.__init__``, also if PyMC changes that constructor."""

import pymc as pm
import pytest
from pymc.step_methods.compound import CompoundStep

from pymc_geodesic import GeodesicWalk, Polytope, PolytopeUniform
from pymc_geodesic.compat import compound


@pytest.fixture(scope="module")
def steps():
    with pm.Model():
        PolytopeUniform("x", Polytope(lb=[0], ub=1))
        return [GeodesicWalk(), GeodesicWalk()]


@pytest.mark.parametrize("container", [list, iter])
def test_statistics_are_renamed_before_initialization(steps, container):
    steps[1].set_statistics_prefix("")
    names = CompoundStep(container(steps)).stats_dtypes_shapes
    assert {"sampler_0__energy", "sampler_1__geodesic_energy"} <= set(names)


def test_constructor_runs_once(steps, monkeypatch):
    calls = []

    class CountingStep:
        def __init__(self, methods):
            calls.append(methods)

    monkeypatch.setattr(compound, "CompoundStep", CountingStep)
    compound.patch_compound_step(GeodesicWalk)
    CountingStep(steps)
    assert calls == [steps]


def test_changed_constructor_raises_only_with_geodesic_step(steps, monkeypatch):
    class ChangedStep:
        def __init__(self, *, steps, shuffle=False):
            self.steps = list(steps)

    monkeypatch.setattr(compound, "CompoundStep", ChangedStep)
    compound.patch_compound_step(GeodesicWalk)
    assert vars(ChangedStep(steps=iter([1, 2]), shuffle=True)) == {"steps": [1, 2]}
    with pytest.raises(RuntimeError, match="CompoundStep has changed"):
        ChangedStep(steps=steps[:1])
