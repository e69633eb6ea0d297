"""The probe for heavy tails, on sets whose rays are known."""

import numpy as np
import pytest

from pymc_geodesic.geometry.probes import find_row_rays, has_heavy_tail
from pymc_geodesic.metrics.coordinates import BarrierCoordinates
from tests.targets import build_density, presolve_constraints, start_chain

ORTHANT = {"lb": np.zeros(4)}
INCREASING = {"A_ub": -np.diff(np.eye(4), axis=0, prepend=0), "b_ub": 0}
DECREASING = {"A_ub": -5 * INCREASING["A_ub"], "b_ub": 0}


@pytest.mark.parametrize("constraints", [ORTHANT, INCREASING, DECREASING])
def test_only_low_power_is_heavy_tail(constraints):
    def probe_tails(constraints, **terms):
        return has_heavy_tail(start_chain(constraints, build_density(4, **terms)).kernel.manifold)

    assert probe_tails(constraints, freedom=3)
    assert probe_tails(constraints, freedom=[0, 0, 0, 3], B=np.eye(4)[:3])
    assert not probe_tails(constraints, freedom=8)
    assert not probe_tails(constraints, freedom=3, B=1e-3 * np.eye(4))
    assert not probe_tails({"lb": -9} | constraints | {"ub": 9}, freedom=3)


@pytest.mark.parametrize("constraints", [INCREASING, DECREASING])
def test_row_ray_moves_last_variable_of_ordering(constraints):
    space = BarrierCoordinates(presolve_constraints(constraints))
    (row,), (variable,), (rate,) = find_row_rays(space)
    ray = np.zeros(space.size)
    ray[[row, variable]] = 1, rate
    np.testing.assert_allclose(space.E @ ray, 0, atol=1e-12)
    assert np.flatnonzero(space.postsolve_map @ ray).tolist() == [3]


def test_row_of_several_free_variables_has_no_ray():
    """Its barrier would give no scale to the moves that keep its slack constant."""
    space = BarrierCoordinates(presolve_constraints({"A_ub": np.ones((1, 3)), "b_ub": 0}))
    assert find_row_rays(space)[0].size == 0
