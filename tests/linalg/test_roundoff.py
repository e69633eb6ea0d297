import numpy as np
import pytest
from numpy.testing import assert_array_equal

from pymc_geodesic.linalg.roundoff import compute_finite_abs, snap_to_zero


def test_finite_abs():
    values = np.array([-2, 3, np.inf, -np.inf, np.nan])
    assert_array_equal(compute_finite_abs(values), [2, 3, 0, 0, 0])


@pytest.mark.parametrize("unit", [1e-30, 1, 1e30])
def test_snap_to_zero_is_relative_to_magnitude(unit):
    values = unit * np.array([0.1 + 0.2 - 0.3, -1e-12, 1e-20, np.inf])
    magnitude = unit * np.array([0.6, 1, 1e-20, 1])
    assert_array_equal(snap_to_zero(values, magnitude), [0, *values[1:]])
    assert_array_equal(snap_to_zero(values, magnitude, 1e-11), [0, 0, *values[2:]])
