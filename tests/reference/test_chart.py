"""`Chart` parameterises a `Polytope` and gives its geometry."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from pymc_geodesic import Polytope
from pymc_geodesic.reference import Chart
from tests.reference.shapes import TRIANGLE


def test_full_dimensional_chart_is_identity():
    chart, x = Chart(Polytope([1, 1], 1, lb=0)), [0.2, 0.3]
    assert_allclose(chart.lift(x), x)
    assert_allclose(chart.geometry.metric(x), TRIANGLE.metric(x))


def test_chart_handles_equalities_and_scaling():
    units = np.array([1e-6, 1, 1e6, 1])
    polytope = Polytope(A_eq=1 / units, b_eq=3, lb=[0, 0, 0, 2], ub=[None, None, None, 2])
    chart = Chart(polytope)
    x, v = np.array([0.2, 0.3, 0.5, 2]) * units, np.array([0.4, -0.1, -0.3, 0]) * units
    end = chart.lift(chart.geometry.exp(x[chart.free], v[chart.free]))
    assert polytope.contains(end)
    assert_allclose((end / units)[:2], TRIANGLE.exp([0.2, 0.3], [0.4, -0.1]), rtol=1e-8)


def test_invalid_input_raises():
    with pytest.raises(ValueError, match="single point"):
        Chart(Polytope(lb=[1], ub=[1]))
    with pytest.raises(ValueError, match="whole line"):
        Chart(Polytope([1, 1], 1))
    with pytest.raises(ValueError, match="2 coordinates"):
        Chart(Polytope([1, 1], 1, lb=0)).lift([1, 2, 3])
