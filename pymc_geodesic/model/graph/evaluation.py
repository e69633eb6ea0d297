"""Evaluate PyTensor graphs without compiling them."""

from collections import ChainMap
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
from pymc.pytensorf import constant_fold
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.replace import vectorize_graph
from pytensor.tensor.random.type import RandomType
from pytensor.tensor.type import TensorType

from pymc_geodesic.model.graph.affine import Shape
from pymc_geodesic.model.graph.traversal import (
    is_constant,
    lower_xtensors,
    restore_dims,
    sort_nodes,
    substitute_variables,
    to_tensor,
)

_BATCH_SIZE = 100
"""Draws per evaluation. Every intermediate value is stored, and may be a matrix for each draw."""


def get_leaf_value(leaf: Variable) -> Any:
    if isinstance(leaf, Constant):
        return leaf.data
    if isinstance(leaf, SharedVariable):
        return leaf.get_value(borrow=not isinstance(leaf.type, RandomType))
    raise ValueError(f"{leaf} has no value: it is neither a variable of the model nor data.")


def perform_node(node: Apply, inputs: Sequence[Any]) -> list[Any]:
    """Compute the outputs of ``node`` from ``inputs`` with the Op's Python implementation."""
    if isinstance(node.op, OpFromGraph):
        return evaluate_graph(
            node.op.inner_outputs, dict(zip(node.op.inner_inputs, inputs, strict=True))
        )
    # New variables give a repeated input separate storage, and leave the model's nodes unmodified.
    node = Apply(
        node.op,
        [parent if isinstance(parent, Constant) else parent.type() for parent in node.inputs],
        [output.type() for output in node.outputs],
    )
    storage = {parent: [value] for parent, value in zip(node.inputs, inputs, strict=True)}
    storage |= {output: [None] for output in node.outputs}
    is_computed = {variable: [variable not in node.outputs] for variable in storage}
    with np.errstate(all="ignore"):
        node.op.make_thunk(node, storage, is_computed, [], impl="py")()
    return [storage[output][0] for output in node.outputs]


def interpret_graph(
    outputs: Sequence[Variable],
    values: dict[Variable, Any],
    apply_node: Callable[[Apply, list[Any]], Sequence[Any]],
    evaluate_leaf: Callable[[Variable], Any],
    leaves: Collection[Variable] = (),
) -> list[Any]:
    """Interpret ``outputs`` over any value domain, and store each node's results in ``values``.

    ``apply_node`` computes the outputs of a node. ``evaluate_leaf`` computes the graph inputs that
    are missing from ``values``, and the ``leaves``, whose ancestors are not visited.
    """

    def get_value(variable: Variable) -> Any:
        if variable not in values:
            values[variable] = evaluate_leaf(variable)
        return values[variable]

    for node in sort_nodes(outputs, ChainMap(values, dict.fromkeys(leaves))):
        results = apply_node(node, [get_value(parent) for parent in node.inputs])
        values.update(zip(node.outputs, results, strict=True))
    return [get_value(output) for output in outputs]


def evaluate_graph(
    outputs: Sequence[Variable], input_values: Mapping[Variable, Any] | None = None
) -> list[Any]:
    """Evaluate ``outputs`` at ``input_values`` and the current values of shared variables."""
    return interpret_graph(outputs, dict(input_values or {}), perform_node, get_leaf_value)


def is_constant_equal_to(variable: Variable, value: float) -> bool:
    """Return whether ``variable`` is constant, with every element equal to ``value``."""
    return is_constant(variable) and bool(np.all(evaluate_graph([variable])[0] == value))


def evaluate_for_each(output: Variable, input_values: Mapping[Variable, Any]) -> Any:
    """Evaluate ``output`` at each index along the first axis of the arrays in ``input_values``."""
    inputs = {variable: to_tensor(variable).type() for variable in input_values}
    batched_inputs = {
        new: TensorType(new.dtype, (None, *new.type.shape))() for new in inputs.values()
    }
    placeholders = {variable: restore_dims(variable, new) for variable, new in inputs.items()}
    batched_output = vectorize_graph(
        lower_xtensors(substitute_variables([output], placeholders))[0], batched_inputs
    )
    draw_count, results = len(next(iter(input_values.values()))), []
    for start in range(0, draw_count, _BATCH_SIZE):
        values = {
            batched_inputs[inputs[variable]]: np.asarray(
                all_values[start : start + _BATCH_SIZE], variable.dtype
            )
            for variable, all_values in input_values.items()
        }
        results.append(evaluate_graph([batched_output], values)[0])
    return np.concatenate(results)


def fold_constant(expression: Variable) -> Any:
    """Evaluate ``expression``, which depends on random variables only through their shapes."""
    if expression.owner is None:
        return get_leaf_value(expression)
    (folded,) = constant_fold(lower_xtensors([expression]), raise_not_constant=False)
    return evaluate_graph([folded])[0] if isinstance(folded, Variable) else folded


def get_shape(variable: Variable) -> Shape:
    """Return the shape of ``variable``, which may be random, at the current data."""
    shape = variable.type.shape
    return tuple(map(int, fold_constant(to_tensor(variable).shape) if None in shape else shape))
