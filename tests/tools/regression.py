"""A constrained regression and its exact posterior, shared by the tests of all tools."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy.linalg import null_space

from pymc_geodesic import constrain
from tests.model.oracles import REFERENCE_DRAWS, draw_gaussian_posterior

_rng = np.random.default_rng(0)
X = _rng.normal(size=(20, 3))
Y = X @ [0.0, 0.3, 0.8] + _rng.normal(size=20)


def build_regression(equality=False):
    with pm.Model(coords={"term": ["a", "b", "c"]}) as model:
        b = pm.Normal("b", dims="term")
        constrain("signs", b >= pm.Data("floor", 0.0), *[pt.eq(b.sum(), 1)] * equality)
        pm.Normal("y", pm.Data("X", X) @ b, 1, observed=Y)
    return model


def draw_exact_posterior(equality=False):
    """Return exact posterior draws, by rejection."""
    if equality:
        basis = null_space(np.ones((1, 3)))
        draws = 1 / 3 + draw_gaussian_posterior(X @ basis, Y - X.mean(1), 1, 1) @ basis.T
    else:
        draws = draw_gaussian_posterior(X, Y, 1, 1)
    assert len(draws) == REFERENCE_DRAWS
    return draws[(draws >= 0).all(axis=1)]


def assert_approximates(draws, equality=False):
    """Assert that ``draws`` are feasible, with moments within fixed tolerances of the exact ones.

    The error of an approximation is bias, so its Monte Carlo error gives no tolerance.
    """
    draws, exact = np.reshape(draws, (-1, 3)), draw_exact_posterior(equality)
    assert draws.min() >= 0
    assert not equality or np.allclose(draws.sum(axis=1), 1)
    np.testing.assert_array_less(abs(draws.mean(0) - exact.mean(0)), 0.3 * exact.std(0))
    np.testing.assert_allclose(draws.std(0), exact.std(0), rtol=0.3)
