"""`ForwardFunction`, before and after it compiles."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest

from pymc_geodesic.model.graph import forward
from pymc_geodesic.model.graph.forward import ForwardFunction
from tests.montecarlo import assert_moments

SCALE = pt.dscalar("scale")


def build_function():
    return ForwardFunction([SCALE], [pm.Normal.dist(1, SCALE)], np.random.default_rng(0))


def draw_values(function, count):
    return np.array([function(2.0)[0] for _ in range(count)])


def test_few_draws_compile_nothing(monkeypatch):
    monkeypatch.setattr(forward, "select_mode", lambda: pytest.fail("compiled"))
    assert_moments(draw_values(build_function(), 2000).reshape(4, -1), 1, 2)


def test_draws_stay_seeded_and_distinct_across_compilation(monkeypatch):
    monkeypatch.setattr(forward, "_MAX_INTERPRETED_CALLS", 1000)
    values = draw_values(function := build_function(), 2000)
    assert function._compiled is not None and len(set(values)) == 2000
    np.testing.assert_array_equal(values, draw_values(build_function(), 2000))
    assert_moments(values.reshape(4, -1), 1, 2)


def test_parameter_that_numpy_rejects_does_not_raise():
    assert np.shape(build_function()(-1.0)[0]) == ()
