"""Split a violated condition into single comparisons, for branch and bound."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.traversal import ancestors
from pytensor.tensor.basic import Join, MakeVector
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.math import All
from pytensor.tensor.math import Any as AnyOp

from pymc_geodesic.model.constraints.relations import Requirement
from pymc_geodesic.model.graph.evaluation import evaluate_graph, perform_node
from pymc_geodesic.model.graph.op_groups import REARRANGING_OPS
from pymc_geodesic.model.graph.traversal import find_dependents, get_op, sort_nodes

_INEQUALITY_OPS = (ps.LT, ps.LE, ps.GT, ps.GE)


class Literal(NamedTuple):
    """The statement that the element ``flat_index`` of a boolean ``variable`` has ``value``."""

    variable: Variable
    flat_index: int
    value: bool

    def build_condition(self) -> Variable:
        """Return it as a scalar condition, which is a comparison if `variable` is one."""
        node = self.variable.owner
        if isinstance(get_op(self.variable), _INEQUALITY_OPS):
            element = node.op(
                *(x.ravel()[self.flat_index] for x in pt.broadcast_arrays(*node.inputs))
            )
        else:
            element = self.variable.ravel()[self.flat_index]
        return element if self.value else ~element


type Clause = tuple[Literal, ...]
"""Literals of which one must hold for an element of a boolean graph to change."""


def find_violated_clause(
    requirement: Requirement, point: Mapping[Variable, Any], imposed: Collection[Literal]
) -> Clause | None:
    """Return literals that fail at ``point`` and of which one must hold, or None if it is feasible.

    The ``imposed`` literals count as true, since a mode may lie on their boundary.
    """
    condition, truth = requirement.variable, requirement.value
    if requirement.is_declared:
        slack, truth = condition.owner.inputs[1], True
        is_signed = isinstance(get_op(slack), ps.Switch)
        condition = slack.owner.inputs[0] if is_signed else requirement.build_condition()
    values, clauses = dict(point), dict[Variable, np.ndarray]()
    random = find_dependents([condition], point)
    operands = {x for x in ancestors([condition]) if getattr(x, "dtype", None) != "bool"}
    for node in sort_nodes([condition], operands):
        inputs, output = evaluate_graph(node.inputs, values), node.outputs[0]
        value = values[output] = np.array(perform_node(node, inputs)[0])
        if output not in random:
            continue
        if (combined := _combine_clauses(node, inputs, clauses)) is None:
            for literal in imposed:
                if literal.variable is output:
                    value.flat[literal.flat_index] = literal.value
            items = [(Literal(output, i, not holds),) for i, holds in enumerate(value.flat)]
            combined = np.fromiter(items, object, value.size)
        clauses[output] = combined.reshape(value.shape)
    return min(clauses[condition][values[condition] != truth], key=len, default=None)


def _combine_clauses(
    node: Apply, inputs: list[Any], clauses: Mapping[Variable, np.ndarray]
) -> np.ndarray | None:
    """Return the `Clause` of each element of the output, or None if ``node`` is not logical."""
    op, operands = get_op(node.outputs[0]), []
    for variable, value in zip(node.inputs, inputs, strict=True):
        empty = np.fromiter([()] * np.size(value), object).reshape(np.shape(value))
        operands.append(clauses.get(variable, empty))
    if isinstance(op, REARRANGING_OPS):
        indices = np.arange(operands[0].size, dtype=float).reshape(operands[0].shape)
        (result,) = evaluate_graph(
            [op(pt.constant(indices), *node.inputs[1:])],
            dict(zip(node.inputs[1:], inputs[1:], strict=True)),
        )
        return operands[0].ravel()[np.ravel(result).astype(int)]
    if any(variable.dtype != "bool" for variable in node.inputs):
        return None
    if isinstance(op, MakeVector):
        return np.stack(operands)
    if isinstance(op, Join):
        return np.concatenate(operands, op.axis)
    if isinstance(op, All | AnyOp):
        axes = tuple(range(operands[0].ndim)) if op.axis is None else op.axis
        rows, values = (np.moveaxis(x, axes, range(len(axes))) for x in (operands[0], inputs[0]))
        count = int(np.prod(rows.shape[: len(axes)]))
    elif isinstance(node.op, Elemwise):
        rows, values = (np.stack(np.broadcast_arrays(*arrays)) for arrays in (operands, inputs))
        count = len(rows)
    else:
        return None
    # One false operand of a conjunction must change in any case, as must a true alternative.
    decisive = (
        False if isinstance(op, ps.AND | All) else True if isinstance(op, ps.OR | AnyOp) else None
    )
    columns = zip(rows.reshape(count, -1).T, values.reshape(count, -1).T, strict=True)
    results = [
        min(column[truths == decisive], key=len, default=sum(column, ()))
        for column, truths in columns
    ]
    return np.fromiter(results, object, len(results))
