"""The one-step density of Lemma 27, and Algorithm 2's proposal."""

import numpy as np
import pytest
from numpy.polynomial.hermite_e import hermegauss
from numpy.testing import assert_allclose
from scipy.special import softmax
from scipy.stats import lognorm

from pymc_geodesic.reference import Geometry, log_step_density, propose
from tests.reference.shapes import TRIANGLE, draw_constraints


def test_orthant_density_is_lognormal():
    x, y, h = np.array([1.0, 3.0]), np.array([0.4, 5.0]), 0.3
    expected = lognorm(np.sqrt(h), scale=x * np.exp(h / 2)).logpdf(y).sum()
    assert log_step_density(Geometry(-np.eye(2), [0, 0]), x, y, h) == pytest.approx(expected)


@pytest.mark.slow
def test_triangle_density_integrates_to_one():
    x, h = np.array([0.2, 0.3]), 0.5
    # Gauss–Hermite quadrature in log-ratios, which map the triangle onto the plane.
    fractions = np.append(x, 1 - x.sum())
    centre = np.log(x / fractions[2])
    root = np.sqrt(h) * (np.diag(1 / x) + 1 / fractions[2]) @ TRIANGLE.frame(x)
    nodes, weights = hermegauss(12)
    weights = weights * np.exp(nodes**2 / 2)
    total = 0.0
    for i, j in np.ndindex(len(nodes), len(nodes)):
        y = softmax(np.append(centre + root @ nodes[[i, j]], 0))
        area = weights[i] * weights[j] * abs(np.linalg.det(root)) * y.prod()
        total += area * np.exp(log_step_density(TRIANGLE, x, y[:2], h))
    # Without its Jacobi determinant the density would have an error of 3e-2.
    assert total == pytest.approx(1, abs=1e-4)


def test_reverse_noise_inverts_proposal():
    rng = np.random.default_rng(0)
    geometry, x, h = Geometry(*draw_constraints(rng)), np.zeros(3), 0.4
    noise = geometry.frame(x) @ rng.normal(size=3)
    forward = propose(geometry, x, noise, h)
    backward = propose(geometry, forward.y, forward.reverse_noise, h)
    assert_allclose(backward.y, x, atol=1e-9)
    assert_allclose(backward.reverse_noise, noise, atol=1e-8)
    assert backward.log_ratio == pytest.approx(-forward.log_ratio, abs=1e-8)
    assert forward.log_forward == pytest.approx(
        log_step_density(geometry, x, forward.y, h), abs=1e-6
    )


def test_jacobi_determinant_is_symmetric():
    rng = np.random.default_rng(1)
    geometry = Geometry(*draw_constraints(rng))
    forward = geometry.geodesic(np.zeros(3), rng.normal(size=3))
    backward = geometry.geodesic(forward.position(), -forward.velocity())
    assert abs(forward.log_det_differential()) > 1e-3
    assert backward.log_det_differential() == pytest.approx(
        forward.log_det_differential(), abs=1e-8
    )


def test_step_size_must_be_positive():
    with pytest.raises(ValueError, match="h must be positive"):
        propose(TRIANGLE, [0.2, 0.2], [1, 0], 0.0)
