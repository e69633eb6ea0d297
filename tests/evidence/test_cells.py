"""A partition's cells are disjoint, and their union is the set that the relation describes."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest

from pymc_geodesic.evidence.cells import Partition, read_partition
from pymc_geodesic.model.graph.evaluation import evaluate_for_each

POINTS = np.random.default_rng(0).normal(size=(500, 4))
RELATIONS = {
    "ordering": lambda x: pt.diff(x) >= 0,
    "complement": lambda x: ~pt.all(pt.diff(x) >= 0),
    "elementwise negation": lambda x: ~(pt.diff(x) >= 0),
    "outside an interval": lambda x: abs(x[:2]) > 0.5,
    "complement of a box": lambda x: ~pt.all(abs(x) < 1),
    "maximum": lambda x: x.max() > 1,
    "elementwise alternatives": lambda x: (x[:2] > 0) | (x[2:] > x[0]),
    "nested": lambda x: (x[0] > -1) & ~((x[1] > 0) & ((x[2] < 0) | (x[3] > x[1]))),
    "constant element": lambda x: pt.any(x > x[0]),
    "negated constant element": lambda x: ~pt.all(x <= x[0]),
    "infinite bound": lambda x: ~pt.all(x < np.array([0, np.inf, 1, np.inf])),
    "negated equality": lambda x: ~(pt.eq(x[0], x[1]) & (x[2] > 0)),
    "axis": lambda x: pt.any(pt.all(x.reshape((2, 2)) > 0, axis=0)),
    "indexed": lambda x: pt.any((x > 0)[[3, 1]]) | (x < -1)[::2].all(),
    "list": lambda x: pt.any([x[0] > 1, x[1] > x[2]]),
    "concatenated": lambda x: pt.any(pt.concatenate([x[:1] > 1, x[2:] < -1])),
    "transformed": lambda x: (pt.exp(x[0]) > 2) | (pt.sigmoid(x[1]) < 0.3),
}


@pytest.mark.parametrize("name", RELATIONS)
def test_each_point_of_the_set_is_in_one_cell(name):
    with pm.Model() as model:
        relation = RELATIONS[name](x := pm.Normal("x", shape=4))
    partition = read_partition("h", [relation], model)
    cell_counts = sum(
        Partition(partition.shared, [cell]).contains({"x": POINTS}, len(POINTS)).astype(int)
        for cell in partition.cells
    )
    np.testing.assert_array_equal(cell_counts, evaluate_for_each(pt.all(relation), {x: POINTS}))


@pytest.mark.parametrize(
    "relation", [lambda x: x[0] * x[1] > 0, lambda x: abs(x) > 1, lambda x: pt.floor(x[0]) > 0]
)
def test_nonlinear_relation_or_too_many_cells_has_no_partition(relation):
    with pm.Model() as model:
        assert read_partition("h", [relation(pm.Normal("x", shape=30))], model) is None
