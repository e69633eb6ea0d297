"""Decide whether a slack is smooth enough to be a nonlinear constraint."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.gradient import NullTypeGradError
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.traversal import ancestors, graph_inputs
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.math import Max, Min
from pytensor.tensor.random.type import RandomType

from pymc_geodesic.model.constraints.relations import Relation
from pymc_geodesic.model.graph.evaluation import evaluate_graph, get_shape
from pymc_geodesic.model.graph.op_groups import STEP_OPS
from pymc_geodesic.model.graph.traversal import (
    find_varying_nodes,
    get_op,
    is_constant,
    is_linear_algebra,
    lower_xtensors,
    rebuild_graph,
    restore_dims,
    substitute_variables,
    to_tensor,
)

_ARITHMETIC_OPS = (ps.Add, ps.Sub, ps.Mul, ps.Neg, ps.Sqr, ps.Abs, ps.Cast, ps.Second, ps.Identity)
_NEVER_NAN_OPS = (*_ARITHMETIC_OPS, ps.Exp, ps.Tanh, ps.Sigmoid, ps.Softplus)
_MAX_SEPARATE_TESTS = 20
"""More nonsmooth nodes than this are only tested jointly, as each test evaluates the graph."""


def describe_nonsmoothness(relation: Relation, rvs: Collection[Variable]) -> str | None:
    """Return why ``relation`` cannot be a nonlinear constraint on ``rvs``, or None if it can."""
    sides = [pt.as_tensor(relation.left), pt.as_tensor(relation.right)]
    inputs = {rv: to_tensor(rv).type() for rv in ancestors(sides, rvs) if rv in rvs}
    placeholders = {rv: restore_dims(rv, new) for rv, new in inputs.items()}
    sides = rebuild_graph(lower_xtensors(substitute_variables(sides, placeholders)), _remove_check)
    if any(isinstance(leaf.type, RandomType) for leaf in graph_inputs(sides)):
        return "a random variable that is not part of this model"
    slack, continuous = sides[1] - sides[0], list(filter(_is_float, inputs.values()))
    nodes = find_varying_nodes([slack], continuous)
    for node in nodes:
        op = get_op(node.outputs[0])
        if isinstance(op, (*STEP_OPS, ps.Mod)) or not any(map(_is_float, node.outputs)):
            return f"{_describe_op(op)}, which has no gradient"
    if piecewise := [node for node in nodes if _list_branches(node)]:
        rng = np.random.default_rng(0)
        point = {
            new: rng.uniform(0.1, 0.9, get_shape(rv)).astype(rv.dtype) for rv, new in inputs.items()
        }
        if nonsmooth_node := _find_zero_slack_branch(sides, piecewise, point):
            name = _describe_op(get_op(nonsmooth_node.outputs[0]))
            return f"{name}, which makes both sides equal on a whole region"
    try:
        pt.grad(pt.sum(slack**2), continuous, disconnected_inputs="ignore")
    except NotImplementedError, NullTypeGradError:
        return "an operation that lacks a derivative"
    return None


def find_nonsmooth_nodes(slacks: list[Variable], inputs: Collection[Variable]) -> list[Apply]:
    """Return the nodes at which the gradient is discontinuous.

    A clip is excluded, since it is usually only a numerical safeguard.
    """
    nodes = list(
        dict.fromkeys(node for slack in slacks for node in find_varying_nodes([slack], inputs))
    )
    # PyTensor's norm squares an absolute value.
    unsquared = {
        operand for node in nodes if not _is_square(node) for operand in node.inputs
    }.union(slacks)
    ops = {node: get_op(node.outputs[0]) for node in nodes}
    return [
        node
        for node, op in ops.items()
        if isinstance(op, (ps.Maximum, ps.Minimum, Max, Min))
        or (isinstance(op, ps.Abs) and node.outputs[0] in unsquared)
    ]


def _is_square(node: Apply) -> bool:
    op, exponent = get_op(node.outputs[0]), node.inputs[-1]
    if isinstance(op, ps.Pow) and is_constant(exponent):
        return bool(np.all(evaluate_graph([exponent])[0] >= 2))
    return isinstance(op, ps.Sqr)


def _list_branches(node: Apply) -> list[Variable]:
    """Return the smooth branches of a piecewise ``node``, or an empty list for any other node."""
    op, (output, *_) = get_op(node.outputs[0]), node.outputs
    if isinstance(op, ps.Abs):
        return [node.inputs[0], -node.inputs[0]]
    if isinstance(op, (ps.Clip, ps.Maximum, ps.Minimum)):
        return [
            pt.broadcast_to(operand, output.shape).astype(output.dtype) for operand in node.inputs
        ]
    if isinstance(op, Max | Min):
        axes = range(node.inputs[0].ndim) if op.axis is None else op.axis
        end_indices = [
            [end if axis in axes else slice(None) for axis in range(node.inputs[0].ndim)]
            for end in (0, -1)
        ]
        return [node.inputs[0][tuple(index)] for index in end_indices]
    return []


def _find_zero_slack_branch(
    sides: list[Variable], piecewise_nodes: list[Apply], point: Mapping[Variable, Any]
) -> Apply | None:
    """Return a node with a branch on which the slack is identically zero, or None.

    That branch is feasible but lies on the boundary. Each of ``piecewise_nodes`` is fixed to each
    of its branches in turn, and then all are fixed together.
    """

    def has_zero_slack(fixed_nodes: Collection[Apply], branch: int) -> Any:
        def select_branch(node: Apply, inputs: list[Variable]) -> list[Variable] | None:
            if node not in fixed_nodes:
                return None
            branches = _list_branches(node.clone_with_new_inputs(inputs))
            return [branches[branch % len(branches)]]

        left, right = evaluate_graph(rebuild_graph(sides, select_branch), point)
        with np.errstate(invalid="ignore"):
            magnitude = np.abs(left) + np.abs(right)
            return (np.abs(right - left) <= 1e-13 * magnitude) & (magnitude < np.inf)

    groups = [[node] for node in piecewise_nodes if len(piecewise_nodes) <= _MAX_SEPARATE_TESTS]
    if len(piecewise_nodes) > 1:
        groups.append(piecewise_nodes)
    trials = [(group[0], has_zero_slack(group, branch)) for group in groups for branch in range(3)]
    # An element that is zero on every branch is not a constraint.
    is_always_zero = np.all([zero for _, zero in trials], axis=0)
    return next((node for node, zero in trials if np.any(zero & ~is_always_zero)), None)


def _remove_check(node: Apply, inputs: list[Variable]) -> list[Variable] | None:
    """Remove an assertion, whose comparisons do not affect the value that it returns."""
    return inputs[:1] if isinstance(node.op, CheckAndRaise) else None


def may_be_nan(slack: Variable, rvs: Collection[Variable]) -> bool:
    """Return whether ``slack`` applies a function with a restricted domain to any of ``rvs``."""
    for node in find_varying_nodes([slack], rvs):
        op = get_op(node.outputs[0])
        if isinstance(op, ps.Pow):
            exponents = list(graph_inputs([node.inputs[1]]))
            if not all(isinstance(e, Constant) and np.all(e.data % 1 == 0) for e in exponents):
                return True
        elif is_linear_algebra(node) or (
            isinstance(node.op, Elemwise) and not isinstance(op, _NEVER_NAN_OPS)
        ):
            return True
    return False


def _is_float(variable: Variable) -> bool:
    return getattr(variable, "dtype", "").startswith("float")


def _describe_op(op: object) -> str:
    op = getattr(op, "core_op", op)
    return f"the function {type(op).__name__.lower().removeprefix('scalar')}"
