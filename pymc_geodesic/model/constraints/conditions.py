"""Conditions: relations that have no barrier, such as alternatives and steps, and are only tested.

Each becomes one inequality ``0 <= slack``, which holds exactly where the condition does.
"""

from collections.abc import Collection

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.gradient import disconnected_grad
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.traversal import ancestors
from pytensor.tensor.basic import Join, MakeVector
from pytensor.tensor.math import All, Any
from pytensor.tensor.random.type import RandomType

from pymc_geodesic.model.constraints.relations import Relation
from pymc_geodesic.model.graph.op_groups import REARRANGING_OPS, STEP_OPS
from pymc_geodesic.model.graph.traversal import find_dependents, get_op, sort_nodes

_TIED_SLACK = -0.5
"""The slack of a strict comparison between equal sides, which are usually integers."""


def build_condition_relation(condition: Variable, truth: bool) -> Relation:
    """Return an inequality that holds exactly where the boolean ``condition`` equals ``truth``.

    The slack of alternatives is their maximum slack, and that of a conjunction is the minimum.
    """
    margin = _build_margin(condition)
    holds, margin = (condition, margin) if truth else (~condition, -margin)
    slack = pt.where(holds, pt.maximum(margin, 0), pt.where(margin < 0, margin, _TIED_SLACK))
    if any(getattr(x, "dtype", "").startswith("complex") for x in ancestors([condition])):
        # PyMC's selection of a step method tries the gradient, which would raise a TypeError.
        slack = disconnected_grad(slack)
    return Relation(pt.zeros(()), slack)


def has_equality_alternative(condition: Variable, truth: bool, rvs: Collection[Variable]) -> bool:
    """Return whether ``condition`` asks, in any branch, for an equality of probability zero."""
    pending, visited = [(condition, truth)], set()
    while pending:
        if (item := pending.pop()) in visited or item[0].owner is None:
            continue
        visited.add(item)
        condition, truth = item
        op, inputs = get_op(condition), condition.owner.inputs
        if isinstance(op, ps.EQ if truth else ps.NEQ) and not is_piecewise_constant(inputs, rvs):
            return True
        pending += [(x, truth != isinstance(op, ps.Invert)) for x in inputs if _is_boolean(x)]
    return False


def is_piecewise_constant(graphs: list[Variable], rvs: Collection[Variable]) -> bool:
    """Return whether ``graphs`` depend on the continuous ``rvs`` only through step functions."""
    continuous = {rv for rv in rvs if rv.dtype.startswith("float")}
    for node in sort_nodes(graphs, rvs):
        if not (
            continuous.isdisjoint(node.inputs) or isinstance(get_op(node.outputs[0]), STEP_OPS)
        ):
            continuous.update(filter(_is_inexact, node.outputs))
    return continuous.isdisjoint(graphs)


def _build_margin(condition: Variable) -> Variable:
    """Return a tensor that is positive where ``condition`` holds, and negative elsewhere.

    Its sign is undefined where the sides of a comparison are equal.
    """
    margins: dict[Variable, Variable] = {}
    generators = [x for x in ancestors([condition]) if isinstance(x.type, RandomType)]
    random = find_dependents([condition], generators)

    def get_margin(variable: Variable) -> Variable:
        if variable in margins:
            return margins[variable]
        # A mask of data must not hide the margin of the comparison that it is combined with.
        magnitude = np.float64(1 if variable in random else np.inf)
        return pt.where(variable, magnitude, -magnitude)

    operands = {variable for variable in ancestors([condition]) if not _is_boolean(variable)}
    for node in sort_nodes([condition], operands):
        inputs = [get_margin(x) if _is_boolean(x) else x for x in node.inputs]
        if node.outputs[0] in random and (margin := _combine_margins(node, inputs)) is not None:
            margins[node.outputs[0]] = margin
    return get_margin(condition)


def _combine_margins(node: Apply, inputs: list[Variable]) -> Variable | None:
    """Return the margin of ``node``, given ``inputs`` in which margins replace the booleans."""
    op = get_op(node.outputs[0])
    if isinstance(op, ps.LogicalComparison):
        if any(x.dtype == "bool" or x.dtype.startswith("complex") for x in node.inputs):
            return None
        difference = inputs[1].astype("float64") - inputs[0]
        if isinstance(op, ps.EQ | ps.NEQ):
            difference = abs(difference)
        margin = -difference if isinstance(op, ps.GT | ps.GE | ps.EQ) else difference
        return pt.where(pt.isnan(margin), -np.inf, margin)
    if isinstance(op, REARRANGING_OPS) and len(node.outputs) == 1:
        return op(inputs[0], *node.inputs[1:])
    if isinstance(op, Join):
        return op(*inputs)
    if not all(map(_is_boolean, node.inputs)):
        return None
    match op:
        case ps.Invert():
            return -inputs[0]
        case ps.AND():
            return pt.minimum(*inputs)
        case ps.OR():
            return pt.maximum(*inputs)
        case ps.XOR():
            return pt.minimum(pt.maximum(*inputs), -pt.minimum(*inputs))
        case ps.Switch():
            return pt.where(node.inputs[0], *inputs[1:])
        case All():
            return inputs[0].min(op.axis)
        case Any():
            return inputs[0].max(op.axis)
        case MakeVector():
            return pt.stack(inputs)
    return None


def _is_boolean(variable: Variable) -> bool:
    return getattr(variable, "dtype", None) == "bool"


def _is_inexact(variable: Variable) -> bool:
    return getattr(variable, "dtype", "float").startswith(("float", "complex"))
