"""Reformulation gives linear constraints with the same feasible set as the relation."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from pytensor.tensor.signal import convolve1d

from pymc_geodesic import constrain
from pymc_geodesic.model import read_region
from pymc_geodesic.model.graph.evaluation import evaluate_for_each

MATRIX = np.array([[2.0, 1, 0], [0, 1, 1], [1, 0, 3]])
LINEAR_EQUIVALENT = {
    "positive factor": lambda x, s: s * x >= 0,
    "positive functions": lambda x, s: pt.exp(x[0]) * (1 + s**2) * 3 * (x[1] - x[2]) <= 0,
    "signs": lambda x, s: np.array([1, -1, 0]) * (x * s) >= 0,
    "some elements of a product": lambda x, s: (x * pt.exp(x) * s)[[0, 2]] >= 0,
    "reshaped product": lambda x, s: (x * s).reshape((3, 1)) >= 0,
    "split product": lambda x, s: pt.split(x * s, [1, 2])[1] >= 0,
    "repeated product": lambda x, s: pt.repeat(x * s, [2, 0, 1]) >= 0,
    "diagonal of exp": lambda x, s: pt.diagonal(pt.exp(MATRIX * x)) <= 2,
    "joined axes of exp": lambda x, s: pt.join_dims(pt.exp(MATRIX * x), 0, 2) <= 3,
    "ratio": lambda x, s: x / s <= 2,
    "ratio of sums": lambda x, s: x.sum() / (s + 1) >= 0.5,
    "exp": lambda x, s: pt.exp(MATRIX @ x) <= 9,
    "exp, in part always true": lambda x, s: pt.exp(x) >= np.array([-1, 0, 0.7]),
    "sigmoid": lambda x, s: pm.math.sigmoid(x) <= np.array([0.7, 1, 2]),
    "softplus": lambda x, s: 2 * pt.softplus(x) - 1 >= 0,
    "tanh": lambda x, s: -pt.tanh(x) <= 0.5,
    "log": lambda x, s: pt.log(x[0] + 1) <= 0.3,
    "sqrt": lambda x, s: pt.sqrt(x[0] + s) <= 1.2,
    "sqrt, wherever it exists": lambda x, s: pt.sqrt(x[0]) >= -1,
    "increasing through a link": lambda x, s: pt.diff(pm.math.sigmoid(x)) >= 0,
    "abs": lambda x, s: abs(x - 0.2) <= s,
    "scaled abs": lambda x, s: 1 - 2 * abs(x[0]) >= x[1],
    "short sum of abs": lambda x, s: abs(x[0]) + 2 * abs(x[1] - 1) + x[2] <= 2 + s,
    "sums of abs in rows": lambda x, s: MATRIX @ abs(x) <= np.array([2, np.inf, 4]),
    "total variation": lambda x, s: abs(pt.diff(x)).sum() / s <= 3,
    "max": lambda x, s: x.max() <= s,
    "min over an axis": lambda x, s: pt.stack([x, x[::-1] + s]).min(axis=1) >= np.array([-1, 0]),
    "max of abs": lambda x, s: abs(x).max() <= 1,
    "maximum": lambda x, s: pt.maximum(x[0], 2 * x[1]) <= pt.minimum(s, x[2] + 1),
    "convolution": lambda x, s: convolve1d(x, np.array([1, -0.5])) <= 1,
    "solve": lambda x, s: pt.linalg.solve(MATRIX, x + 1) >= 0,
}
NONLINEAR = {
    "factor of either sign": lambda x, s: x[0] * x[1] >= 0,
    "denominator from data": lambda x, s: x[0] / (pm.Data("sign", 1.0) * s) <= 2,
    "denominator that may be negative": lambda x, s: x[0] / (s - 1) <= 2,
    "abs from below": lambda x, s: abs(x[0]) >= 1,
    "difference of abs": lambda x, s: abs(x[0]) - abs(x[1]) + x[2] <= 1,
    "root of abs": lambda x, s: pt.sqrt(abs(x[0])) <= 1,
    "norm": lambda x, s: pt.linalg.norm(x) <= s,
    "link against a variable": lambda x, s: pt.exp(x[0]) <= s,
}


def build_region(relation):
    with pm.Model():
        x, s = pm.Normal("x", shape=3), pm.HalfNormal("s")
        constrain("c", condition := relation(x, s))
        return read_region(), condition, x, s


@pytest.mark.parametrize("name", LINEAR_EQUIVALENT)
def test_linear_reformulation_preserves_feasible_set(name):
    region, condition, x, s = build_region(LINEAR_EQUIVALENT[name])
    assert not region.nonlinear
    rng = np.random.default_rng(0)
    values = {"x": rng.normal(size=(300, 3)), "s": rng.exponential(size=300)}
    expected = evaluate_for_each(condition.all(), {x: values["x"], s: values["s"]})
    slacks = [slack.form.evaluate(values, (300,)).reshape(300, -1) for slack in region.slacks]
    assert 5 < expected.sum() < 295
    np.testing.assert_array_equal((np.hstack(slacks) >= 0).all(axis=1), expected)


@pytest.mark.parametrize("name", NONLINEAR)
def test_unproven_relations_stay_nonlinear(name):
    region = build_region(NONLINEAR[name])[0]
    assert [slack.name for slack in region.nonlinear] == ["c"] and not region.slacks


def test_scale_between_nonlinear_sides_is_not_moved_back_and_forth():
    region = build_region(lambda x, s: pt.sin(x[0]) <= 4 * pt.cos(x[1]))[0]
    assert [slack.name for slack in region.nonlinear] == ["c"]


def test_nonlinear_equality_raises():
    with pytest.raises(ValueError, match="Solve it for one variable"):
        build_region(lambda x, s: pt.eq(x @ x, 1))


def test_negated_comparison_with_nan_is_a_condition():
    with pm.Model():
        x = pm.Normal("x", shape=2)
        pm.Potential("ball", pt.switch((x**2).sum() > 1, -np.inf, 0))
        pm.Potential("log", pt.switch(pt.log(x[0]) > 0, -np.inf, 0))
        region = read_region()
    assert [slack.name for slack in region.slacks + region.nonlinear] == ["ball"]
    assert [slack.name for slack in region.conditions] == ["log"]
