"""Check posterior draws against constraints at new data, where sampling has not enforced them.

Only a constraint with a row for each row of the new data applies to predictions. Any other, such as
a bound on a total or on one date, applies to the fitted data.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pymc as pm
import pytensor.scalar as ps
import pytensor.tensor as pt
from pymc.logprob.utils import ParameterValueError
from pytensor.graph.basic import Apply, Variable
from pytensor.tensor.basic import Join
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.math import Max, Min

from pymc_geodesic.model.constraints.relations import Requirement
from pymc_geodesic.model.graph.affine import Shape
from pymc_geodesic.model.graph.evaluation import (
    evaluate_for_each,
    evaluate_graph,
    get_leaf_value,
    interpret_graph,
    perform_node,
)
from pymc_geodesic.model.graph.op_groups import IDENTITY_OPS
from pymc_geodesic.model.graph.traversal import find_dependents, get_op, lower_xtensors, sort_nodes

_SHAPE_ERRORS = (ValueError, IndexError, AssertionError)
_DOUBLE_TOLERANCE, _SINGLE_TOLERANCE = 1e-9, 1e-5
"""Tolerances relative to the largest element of either side of a relation."""

type Values = Mapping[Variable, Any]


def is_evaluable(graph: Variable, values: Values) -> bool:
    """Return whether the shapes and indices in ``graph`` match ``values`` and the current data."""
    try:
        evaluate_graph(lower_xtensors([graph], values), values)
    except np.linalg.LinAlgError, ParameterValueError:
        return True
    except _SHAPE_ERRORS:
        return False
    return True


def require_feasible_predictions(
    name: str,
    requirement: Requirement,
    draws: Values,
    changed: Mapping[Variable, Shape | None],
    model: pm.Model,
) -> None:
    """Raise if the requirement has a row for each row of changed data, and draws violate it.

    ``draws`` maps the requirement's random inputs to arrays with the draws along the first axis.
    ``changed`` maps its changed data to their shapes at the fit, or to None where those are
    unknown.
    """
    values = {variable: array[0] for variable, array in draws.items()}
    is_float32 = any(array.dtype == np.float32 for array in draws.values())
    violations = _mark_violations(requirement, is_float32)
    if not is_evaluable(violations, values):
        return
    values |= {data: get_leaf_value(data) for data in changed if data not in values}
    sides = lower_xtensors(_get_unreduced_sides(requirement, values), values)
    if not any(_has_row_per_data_row(sides, values, data, changed, model) for data in changed):
        return
    fractions = evaluate_for_each(violations.mean(), draws)
    if fractions.any():
        raise ValueError(
            f"Predictions violate constraint {name!r} at the new {[v.name for v in changed]}: "
            f"{100 * fractions.mean():.3g}% of the predicted values do, in "
            f"{100 * np.mean(fractions > 0):.3g}% of the draws. Sampling enforced it only at the "
            "fitted rows. If it must hold at the new rows, include them in the constraint and "
            "sample again, or use a link function that guarantees it. If it concerns only the "
            f"fitted rows, state it with `constrain({name!r}, ..., observed=True)`; the trace "
            "stays valid."
        )


def _mark_violations(requirement: Requirement, is_float32: bool) -> Variable:
    if (relation := requirement.relation) is None:
        return pt.neq(pt.neq(requirement.variable, 0), requirement.value)
    magnitude = abs(relation.left) + abs(relation.right)
    scale = pt.where(magnitude < np.inf, magnitude, 0).max()
    excess = abs(relation.slack) if relation.is_equality else -relation.slack
    return excess > (_SINGLE_TOLERANCE if is_float32 else _DOUBLE_TOLERANCE) * scale


def _get_unreduced_sides(requirement: Requirement, leaves: Values) -> list[Variable]:
    """Return the sides without min or max: ``mu.min() >= 0`` has the same rows as ``mu >= 0``."""
    if (relation := requirement.relation) is None:
        return [requirement.variable]
    sides = []
    for side, is_left in ((relation.left, True), (relation.right, False)):
        transparent_ops = (ps.Neg, DimShuffle, *IDENTITY_OPS)
        while side not in leaves and isinstance(
            op := get_op(side), (Max if is_left else Min, *transparent_ops)
        ):
            side, is_left = side.owner.inputs[0], is_left != isinstance(op, ps.Neg)
        sides.append(side)
    return sides


def _has_row_per_data_row(
    sides: list[Variable],
    values: Values,
    data: Variable,
    changed: Mapping[Variable, Shape | None],
    model: pm.Model,
) -> bool:
    """Return whether a side grows with the rows of ``data``, beyond the fitted and new counts."""
    shape, fitted_shape = np.shape(values[data]), changed[data]
    if not shape:
        dependents = find_dependents(sides, [data])
        nodes = (node for node in sort_nodes(sides, values) if node.outputs[0] in dependents)
        return all(isinstance(node.op, (Elemwise, DimShuffle, *IDENTITY_OPS)) for node in nodes)
    if fitted_shape is None or len(fitted_shape) != len(shape):
        fitted_shape = shape
    resized_axes = [axis for axis, length in enumerate(shape) if length != fitted_shape[axis]]
    for rank, axis in enumerate(resized_axes or range(len(shape))):
        row_count = max(shape[axis], fitted_shape[axis]) + 1
        # A later axis may index columns, so other operands are resized only for the first.
        apply_node = _perform_with_resizing if rank == 0 else perform_node
        sizes = []
        try:
            for count in (row_count, 2 * row_count):
                resized = _resize_rows(values, data, axis, count, list(changed), model)
                sizes.append(
                    sum(map(np.size, interpret_graph(sides, resized, apply_node, get_leaf_value)))
                )
        except _SHAPE_ERRORS:
            continue
        return sizes[1] > sizes[0]
    return False


def _resize_rows(
    values: Values,
    data: Variable,
    axis: int,
    row_count: int,
    changed: Sequence[Variable],
    model: pm.Model,
) -> dict[Variable, Any]:
    """Resize ``data``, its dim and any changed data of equal length to ``row_count`` rows."""
    resized, length = dict(values), np.shape(values[data])[axis]
    for other in changed:
        if length in (shape := np.shape(values[other])):
            other_axis = axis if other is data else shape.index(length)
            resized[other] = _resize_axis(values[other], other_axis, row_count)
    dims = model.named_vars_to_dims.get(data.name)
    if dims and dims[axis] is not None:
        resized[model.dim_lengths[dims[axis]]] = np.array(row_count)
    return resized


def _resize_axis(array: Any, axis: int, length: int) -> Any:
    index = np.arange(length) % array.shape[axis]
    return array[(slice(None),) * axis + (index,)]


def _perform_with_resizing(node: Apply, inputs: list[Any]) -> list[Any]:
    """Call `perform_node` with operands, such as unchanged predictors, resized to the longest."""
    if isinstance(node.op, IDENTITY_OPS):
        return inputs[:1]
    if isinstance(node.op, Elemwise | Join):
        inputs = list(inputs)
        for axis in range(node.outputs[0].ndim):
            if axis == getattr(node.op, "axis", None):
                continue
            indices = [
                index
                for index, parent in enumerate(node.inputs)
                if not parent.type.broadcastable[axis]
            ]
            length = max((inputs[index].shape[axis] for index in indices), default=0)
            for index in indices:
                inputs[index] = _resize_axis(inputs[index], axis, length)
    return perform_node(node, inputs)
