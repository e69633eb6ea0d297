"""Gaps along a line are found at any scale, however narrow they are."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pymc_geodesic.adaptation.gaps import find_gap

GRID = np.append(0.0, np.geomspace(0.1, 1e6, 60))


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.floats(0, 5), st.floats(-5, -0.1), st.sampled_from([1, 2]))
def test_gap_ends_are_found(log_center, log_relative_width, power):
    center = 10**log_center
    radius = center * 10**log_relative_width
    gap = find_gap(lambda distance: abs(distance - center) ** power - radius**power, GRID)
    np.testing.assert_allclose(gap, [center - radius, center + radius], rtol=1e-5)


def test_narrow_component_beyond_wide_gap_is_found():
    gap = find_gap(lambda distance: max(1 - distance, 0.01 - abs(distance - 500)), GRID)
    np.testing.assert_allclose(gap, [1, 499.99], rtol=1e-5)


@pytest.mark.parametrize("slack", [lambda t: 4 - t**2, lambda t: 1 + (t - 3) ** 2])
def test_connected_line_has_no_gap(slack):
    assert find_gap(slack, GRID) is None
