"""Graph rewrites that make the log-density faster or more accurate."""

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pymc.logprob.utils import CheckParameterValue
from pymc.pytensorf import rewrite_pregrad
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.replace import clone_replace
from pytensor.graph.rewriting.basic import node_rewriter, out2in
from pytensor.scalar.math import Sigmoid, Softplus
from pytensor.tensor.rewriting.shape import ShapeFeature

from pymc_geodesic.model.graph.traversal import get_op, lower_xtensors, rebuild_graph


def promote_to_float64(node: Apply, inputs: list[Variable]) -> list[Variable] | None:
    """Rebuild ``node`` on float64 ``inputs``, so that round-off does not dominate energy errors."""
    if inputs == node.inputs:
        return None
    if type(node.op).__module__.startswith(("pytensor.tensor", "pymc.logprob")):
        try:
            return node.op.make_node(*inputs).outputs
        except TypeError:
            pass
    # Other Ops may depend on the types that they were built with.
    pairs = zip(inputs, node.inputs, strict=True)
    return node.clone_with_new_inputs(
        [new if new is old else new.astype(old.dtype) for new, old in pairs]
    ).outputs


def replace_checks_with_nan(output: Variable) -> Variable:
    """Make the parameter checks in ``output`` that would raise return NaN instead.

    Outside a distribution PyMC raises for an invalid parameter, which one large integration step
    could reach.
    """

    def rewrite_check(node: Apply, inputs: list[Variable]) -> list[Variable] | None:
        is_check = isinstance(node.op, CheckParameterValue) and not node.op.can_be_replaced_by_ninf
        if not (is_check and node.outputs[0].dtype.startswith("float")):
            return None
        value, *conditions = inputs
        return [pt.where(pt.all(conditions), value, np.array(np.nan, value.dtype))]

    return rebuild_graph([output], rewrite_check)[0]


@node_rewriter([pt.switch])
def _push_switch_inward(fgraph: FunctionGraph, node: Apply) -> list[Variable] | None:
    """Rewrite ``switch(c, f(a), f(b))`` as ``f(switch(c, a, b))``, whose gradient has one ``f``."""
    condition, if_true, if_false = node.inputs
    if not isinstance(get_op(if_true), ps.Neg | Softplus) or get_op(if_true) != get_op(if_false):
        return None
    result = if_true.owner.op(
        pt.switch(condition, if_true.owner.inputs[0], if_false.owner.inputs[0])
    )
    return [result] if result.dtype == node.outputs[0].dtype else None


@node_rewriter([pt.le, pt.ge])
def _fold_sigmoid_bounds(fgraph: FunctionGraph, node: Apply) -> list[Variable] | None:
    """Replace ``sigmoid(x) <= 1`` and ``sigmoid(x) >= 0`` by True."""
    left, right = node.inputs
    smaller, larger = (left, right) if node.op == pt.le else (right, left)
    for probability, bound, limit in ((smaller, larger, 1), (larger, smaller, 0)):
        is_limit = isinstance(bound, Constant) and np.all(bound.data == limit)
        shape = node.outputs[0].type.shape
        if isinstance(get_op(probability), Sigmoid) and is_limit and None not in shape:
            return [pt.constant(np.ones(shape, dtype=bool))]
    return None


_simplify_logistic = out2in(_push_switch_inward, _fold_sigmoid_bounds)
"""A rewrite that halves the number of exponentials in a Bernoulli likelihood."""


def simplify_graphs(graphs: list[Variable]) -> list[Variable]:
    """Return copies of ``graphs`` in canonical and stable form, which are still differentiable."""
    if not graphs:
        return []
    # Rewriting is in place, and these graphs share nodes with the model.
    graphs = clone_replace(lower_xtensors(graphs))
    # With shapes inferred, a term that only takes its shape from a variable no longer uses it.
    fgraph = FunctionGraph(outputs=graphs, features=[ShapeFeature()], copy_inputs=False)
    _simplify_logistic.rewrite(rewrite_pregrad(fgraph))
    return list(fgraph.outputs)
