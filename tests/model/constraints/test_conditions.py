"""Relations without a barrier are read as conditions, whose slacks have the exact sign."""

from functools import reduce
from operator import or_

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest

from pymc_geodesic import constrain
from pymc_geodesic.model import read_region
from pymc_geodesic.model.graph.evaluation import evaluate_for_each, evaluate_graph

MASK = np.array([True, False, True])
CONDITIONS = {
    "or": lambda x: (x[0] > 1) | (x[1] <= -1),
    "nested": lambda x: ((x[0] >= 0) & (x[1] >= 0)) | ((x[0] <= 0) & ~(x[1] > 0)),
    "any": lambda x: pt.any(x > 1),
    "any along an axis": lambda x: pt.any(x[:, None] > x + 1, axis=0)[:2],
    "any of a list": lambda x: pt.any([x[0] > 1, x[1] < 0]),
    "any of a join": lambda x: pt.concatenate([x[:1] > 1, x[1:] < -1]).any(),
    "many alternatives": lambda x: reduce(or_, (abs(x[0] - i) < 0.2 for i in range(30))),
    "complement": lambda x: ~pt.all(pt.diff(x) > 0),
    "complement of and": lambda x: ~((x[0] < x[1]) & (x[1] <= x[2])),
    "complement of an equality": lambda x: ~(pt.eq(x[0], x[1]) & (x[2] > 0)),
    "xor": lambda x: (x[0] > 0) ^ (x[1] > 0),
    "where": lambda x: pt.where(x[0] > 0, x[1] > 0, x[2] < 0),
    "floor": lambda x: pt.floor(x) <= 0,
    "strict floor": lambda x: pt.floor(x) < 1,
    "negated floor": lambda x: ~(pt.floor(x) >= 1),
    "equal steps": lambda x: pt.eq(pt.floor(x[0]) % 2, 0),
    "equal signs": lambda x: pt.eq(pt.sign(x[0]), pt.sign(x[1])),
    "equal booleans": lambda x: pt.eq(x[0] > 0, x[1] > 0),
    "argmax": lambda x: pt.eq(pt.argmax(x), 1),
    "count": lambda x: (x > 0).sum() <= 1,
    "unequal": lambda x: pt.neq(pt.round(x[0]), 0),
    "flat region": lambda x: pt.maximum(x, 0) * x[::-1] >= 0,
    "NaN in one branch": lambda x: (pt.log(x[0]) > 0) | (x[1] > 0),
    "negated NaN": lambda x: ~((pt.log(x[0]) < 0) & (x[1] > 0)),
    "eig": lambda x: abs(pt.linalg.eig(pt.stack([x[:2], x[1:] * [-1, 1]]))[0]) < 1,
}
BARRIERS = {
    "not or": (lambda x: ~((x[0] > 1) | (x[1] < 0)), 2, 0),
    "not any": (lambda x: ~pt.any(x**2 > 1), 0, 1),
    "double negation": (lambda x: ~~(x > 0), 1, 0),
    "complement of one comparison": (lambda x: ~pt.all(pt.diff(x[:2]) > 0), 1, 0),
    "complement of a list of one": (lambda x: ~pt.all([x[0] > 0]), 1, 0),
}


def build_model(relation, is_potential):
    with pm.Model() as model:
        condition = relation(x := pm.Normal("x", shape=3))
        if is_potential:
            pm.Potential("c", pt.switch(condition, 0, -np.inf))
        else:
            constrain("c", condition)
    return model, x, condition


@pytest.mark.parametrize("is_potential", [False, True])
@pytest.mark.parametrize("name", CONDITIONS)
def test_slack_is_nonnegative_exactly_where_condition_holds(name, is_potential):
    model, x, condition = build_model(CONDITIONS[name], is_potential)
    region = read_region(model)
    assert not (region.slacks or region.nonlinear)
    (slack,) = region.conditions
    points = np.random.default_rng(0).normal(size=(100, 3))
    points[:50] = points[:50].round()
    expected = evaluate_for_each(condition, {x: points})
    assert expected.any() and not expected.all()
    np.testing.assert_array_equal(evaluate_for_each(slack.expression, {x: points}) >= 0, expected)
    for point, holds in zip(points[::10], expected[::10], strict=True):
        assert (evaluate_graph([model["c"]], {x: point})[0].sum() == 0) == holds.all()


@pytest.mark.parametrize("is_potential", [False, True])
@pytest.mark.parametrize("name", BARRIERS)
def test_negation_is_pushed_inwards(name, is_potential):
    relation, *expected_counts = BARRIERS[name]
    region = read_region(build_model(relation, is_potential)[0])
    assert [len(region.slacks), len(region.nonlinear)] == expected_counts
    assert not region.conditions


def test_smooth_part_of_conjunction_keeps_its_barrier():
    model, _, _ = build_model(lambda x: (x[0] > 0) & ((x[1] > 0) | (x[2] > 0)), False)
    region = read_region(model)
    assert [slack.name for slack in region.slacks + region.conditions] == ["c.0", "c.1"]


def test_slack_of_alternatives_is_max_of_mins():
    model, x, _ = build_model(lambda x: ((x[0] > 1) & (x[1] > 0)) | (x[2] < 0), False)
    (slack,) = read_region(model).conditions
    points = np.array([[4.0, 2.0, 1.0], [0.0, 2.0, -5.0], [-2.0, 2.0, 0.25]])
    np.testing.assert_array_equal(evaluate_for_each(slack.expression, {x: points}), [2, 5, -0.25])
