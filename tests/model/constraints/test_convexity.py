"""Common convex sets are proven convex, and no nonconvex set is."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest

from pymc_geodesic import constrain
from pymc_geodesic.model.constraints.convexity import find_nonconvex_slacks, find_tested_variables
from pymc_geodesic.model.constraints.reading import read_region

DEFINITE = np.array([[2.0, -1, 0], [-1, 2, -1], [0, -1, 2]])
INDEFINITE = np.diag([1.0, -1, 1])
CONVEX = {
    "ball": lambda x: (x**2).sum() <= 1,
    "inner product": lambda x: x @ x <= 1,
    "product and sum": lambda x: (x * x).sum() <= 1,
    "ellipsoid": lambda x: x @ DEFINITE @ x <= 1,
    "cone": lambda x: pt.linalg.norm(x[:2]) <= x[2],
    "weighted exponentials": lambda x: np.array([1.0, 2, 3]) @ pt.exp(x) / 2 <= 4,
    "logarithms": lambda x: pt.log(x + 3).sum() >= 1,
    "repeated squares": lambda x: pt.repeat(x**2, [2, 0, 1]).sum() <= 1,
    "negated": lambda x: -2 * x**4 >= -1,
}
NONCONVEX = {
    "outside a ball": lambda x: (x**2).sum() >= 1,
    "absolute value": lambda x: abs(x) >= 1,
    "product": lambda x: x[0] * x[1] >= 1,
    "hyperboloid": lambda x: x @ INDEFINITE @ x <= 1,
    "mixed signs": lambda x: np.array([1.0, -2, 3]) @ x**2 <= 1,
    "negative divisor": lambda x: x**2 / -2 <= -1,
    "odd power": lambda x: x**3 - x <= 0.1,
    "square of a convex function": lambda x: (x**2 - 2) ** 2 <= 1,
    "roots": lambda x: (abs(x) ** 0.5).sum() <= 1,
    "outer product": lambda x: (x[:, None] * x[::-1]).sum(axis=0) <= 1,
    "outside split squares": lambda x: pt.split(x**2, [1, 2])[1].sum() >= 1,
    "maximum": lambda x: x.max() >= 1,
}


@pytest.mark.parametrize("name", CONVEX | NONCONVEX)
def test_only_convex_sets_are_proven_convex(name):
    with pm.Model():
        constrain("c", (CONVEX | NONCONVEX)[name](pm.Normal("x", shape=3)))
        assert find_nonconvex_slacks(read_region()) == [name in NONCONVEX]


def test_convexity_depends_on_current_data():
    with pm.Model():
        constrain("c", pm.Data("sign", 1.0) * (pm.Normal("x") ** 2 - 1) <= 0)
        assert find_nonconvex_slacks(read_region()) == [False]
        pm.set_data({"sign": -1.0})
        assert find_nonconvex_slacks(read_region()) == [True]


def test_linear_constraint_on_nonconvex_support_is_not_proven():
    with pm.Model():
        constrain("c", pm.Uniform("b", 0, pm.Normal("a", 1) ** 2) >= 0.5)
        assert find_nonconvex_slacks(read_region()) == [True]


def test_only_variables_of_nonconvex_conditions_are_listed():
    with pm.Model():
        x, y, k = pm.Normal("x"), pm.Normal("y"), pm.Poisson("k", 3)
        pm.Potential("either", pt.switch((x < -1) | (x > 1), 0, -np.inf))
        pm.Potential("discrete_bound", pt.switch(y <= k, 0, -np.inf))
        assert find_tested_variables(read_region()) == [x]
