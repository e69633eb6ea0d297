"""`rebuild_graph` copies only what changes, and leaves the original graph unmodified."""

import numpy as np
import pytensor.tensor as pt

from pymc_geodesic.model.graph.evaluation import evaluate_graph
from pymc_geodesic.model.graph.traversal import rebuild_graph


def test_replacements_and_rewrites_compose():
    x, y, z = pt.dscalars("x", "y", "z")
    unchanged, exponential = pt.sqr(y), pt.exp(x)
    original = exponential + unchanged

    def negate_exponent(node, inputs):
        return [-inputs[0]] if node is exponential.owner else None

    (rebuilt,) = rebuild_graph([original], negate_exponent, {x: z})
    assert evaluate_graph([rebuilt], {y: np.array(3.0), z: np.array(2.0)}) == [7]
    assert rebuilt.owner.inputs[1] is unchanged
    assert original.owner.inputs == [exponential, unchanged]


def test_ancestors_of_replaced_variables_are_not_visited():
    replaced, visited = pt.exp(pt.dscalar("x")), []
    output = -replaced
    rebuild_graph([output], lambda node, _: visited.append(node), {replaced: pt.dscalar("y")})
    assert visited == [output.owner]
