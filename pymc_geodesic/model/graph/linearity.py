"""Prove from its Ops that an expression is affine in the model's variables, and extract it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import Any

import numpy as np
import pymc as pm
import pytensor.scalar as ps
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.basic import Apply, Variable
from pytensor.sparse.math import Dot as SparseDot
from pytensor.sparse.math import StructuredDot
from pytensor.tensor import basic, extra_ops
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.math import Dot, Sum
from pytensor.tensor.random.type import RandomType
from pytensor.tensor.shape import Shape, Shape_i
from pytensor.tensor.subtensor import (
    AdvancedIncSubtensor,
    AdvancedSubtensor,
    IncSubtensor,
    Subtensor,
)

from pymc_geodesic.common.arrays import Floats
from pymc_geodesic.common.memory import require_memory
from pymc_geodesic.model.graph.affine import AffineForm, concatenate_forms
from pymc_geodesic.model.graph.evaluation import (
    get_leaf_value,
    get_shape,
    interpret_graph,
    perform_node,
)
from pymc_geodesic.model.graph.op_groups import IDENTITY_OPS, REARRANGING_OPS
from pymc_geodesic.model.graph.traversal import get_linear_inputs, lower_xtensors, to_tensor


class NonlinearError(ValueError):
    """An expression could not be proven affine. The message names the nonlinear operation."""


@dataclass(frozen=True)
class _Nonlinear:
    cause: str


class FormReader:
    """Reads expressions as affine forms of a model's free variables, at the current data.

    ``known`` maps subexpressions to their forms. Their ancestors are not visited.
    """

    def __init__(self, model: pm.Model, known: Mapping[Variable, AffineForm] | None = None) -> None:
        self._free_rvs = set(model.free_RVs)
        self._observed_values = {rv: model.rvs_to_values[rv] for rv in model.observed_RVs}
        # Each value is a constant array, an AffineForm or a _Nonlinear.
        self._values: dict[Variable, Any] = dict(known or {})

    def read(self, expression: Variable) -> AffineForm:
        """Return the affine form of ``expression``, or raise `NonlinearError`."""
        value = self._interpret(expression)
        if isinstance(value, _Nonlinear):
            raise NonlinearError(value.cause)
        return _as_form(value)

    def _interpret(self, expression: Variable) -> Any:
        leaves = [*self._free_rvs, *self._observed_values]
        return interpret_graph(
            [expression], self._values, _interpret_node, self._evaluate_model_leaf, leaves
        )[0]

    def _evaluate_model_leaf(self, variable: Variable) -> Any:
        if variable in self._observed_values:
            return self._interpret(lower_xtensors([to_tensor(self._observed_values[variable])])[0])
        if variable not in self._free_rvs:
            return _evaluate_leaf(variable)
        return AffineForm.from_variable(variable.name, get_shape(variable))


def _evaluate_leaf(variable: Variable) -> Any:
    if isinstance(variable.type, RandomType):
        return _Nonlinear("a random variable that is not part of this model")
    return get_leaf_value(variable)


def _as_form(value: Any) -> AffineForm:
    return value if isinstance(value, AffineForm) else AffineForm.from_constant(value)


def _is_constant_value(value: Any) -> bool:
    return not isinstance(value, AffineForm | _Nonlinear)


def _interpret_node(node: Apply, inputs: list[Any]) -> list[Any]:
    op = node.op
    if isinstance(op, OpFromGraph):
        inner_values = dict(zip(op.inner_inputs, inputs, strict=True))
        return interpret_graph(op.inner_outputs, inner_values, _interpret_node, _evaluate_leaf)
    if all(map(_is_constant_value, inputs)):
        return perform_node(node, inputs)
    if isinstance(op, Shape | Shape_i):
        (argument,) = inputs
        known_shape = argument.shape if isinstance(argument, AffineForm) else _try_get_shape(node)
        if known_shape is not None:
            return perform_node(node, [np.broadcast_to(0.0, known_shape)])
    for value in inputs:
        if isinstance(value, _Nonlinear):
            return [value] * len(node.outputs)
    try:
        forms = apply_to_forms(node, inputs)
    except NonlinearError as error:
        return [_Nonlinear(str(error))] * len(node.outputs)
    return [
        form if form.coefficients else form.offset.astype(output.dtype)
        for form, output in zip(forms, node.outputs, strict=True)
    ]


def _try_get_shape(shape_node: Apply) -> tuple[int, ...] | None:
    try:
        return get_shape(shape_node.inputs[0])
    except ValueError, NotImplementedError:
        return None


def apply_to_forms(node: Apply, inputs: list[Any]) -> list[AffineForm]:
    """Apply ``node`` to ``inputs``, which are constants and forms, or raise `NonlinearError`."""
    op, first = node.op, inputs[0]
    if isinstance(op, Elemwise):
        return [_apply_elementwise(node, inputs)]
    if isinstance(op, IDENTITY_OPS):
        return [_as_form(first)]
    if isinstance(op, REARRANGING_OPS):
        return _apply_rearrangement(node, inputs, [0])
    if isinstance(op, basic.MakeVector | basic.Join):
        has_axis_input = isinstance(op, basic.Join) and node.inputs[0].ndim == 0
        return _apply_rearrangement(node, inputs, range(has_axis_input, len(inputs)))
    if isinstance(op, IncSubtensor | AdvancedIncSubtensor):
        if op.set_instead_of_inc:
            return _apply_rearrangement(node, inputs, [0, 1])
        return [_apply_increment(node, inputs)]
    if isinstance(op, Sum):
        return [first.sum(range(len(first.shape)) if op.axis is None else op.axis)]
    if isinstance(op, extra_ops.CumOp) and op.mode == "add":
        if op.axis is None:
            return [first.take(first.flat_indices.ravel()).cumsum(0)]
        return [first.cumsum(op.axis)]
    core_op = op.core_op if isinstance(op, Blockwise) else op
    if isinstance(core_op, Dot | SparseDot | StructuredDot):
        return [_multiply_matrices(*inputs)]
    varying_indices = [index for index, value in enumerate(inputs) if not _is_constant_value(value)]
    if len(varying_indices) == 1 and varying_indices[0] in get_linear_inputs(core_op):
        return [_apply_linear_op(node, inputs, varying_indices[0])]
    raise NonlinearError(f"the operation {op}")


def _apply_linear_op(node: Apply, inputs: list[Any], index: int) -> AffineForm:
    """Apply an Op that is linear in ``inputs[index]``, by evaluating it at each unit vector."""
    form = inputs[index]
    require_memory(8.0 * form.size**2, f"Reading {node.op} of {form.size} elements")

    def apply_to_unit_vector(element: int) -> Floats:
        unit = np.zeros(form.shape, node.inputs[index].dtype)
        unit.flat[element] = 1
        return perform_node(node, [*inputs[:index], unit, *inputs[index + 1 :]])[0]

    results = np.array([apply_to_unit_vector(element) for element in range(form.size)])
    sources, targets = (table := results.reshape(form.size, -1)).nonzero()
    return form.scatter_add(sources, targets, table[sources, targets], results.shape[1:])


def _apply_elementwise(node: Apply, inputs: list[Any]) -> AffineForm:
    op = node.op.scalar_op
    forms = [_as_form(value) for value in inputs]
    if isinstance(op, ps.Add):
        return reduce(add, forms)
    if isinstance(op, ps.Sub):
        return forms[0] - forms[1]
    if isinstance(op, ps.Neg):
        return -forms[0]
    if isinstance(op, ps.Mul):
        varying = [form for form in forms if form.coefficients]
        if len(varying) > 1:
            raise NonlinearError("a product of two random variables")
        return varying[0] * reduce(np.multiply, filter(_is_constant_value, inputs), np.float64(1))
    if isinstance(op, ps.TrueDiv):
        if forms[1].coefficients:
            raise NonlinearError("a division by a random variable")
        with np.errstate(divide="ignore"):
            return forms[0] * (1 / forms[1].offset)
    is_float = node.outputs[0].dtype.startswith("float")
    if isinstance(op, ps.Identity) or (isinstance(op, ps.Cast) and is_float):
        return forms[0]
    if isinstance(op, ps.Second):
        return forms[1].broadcast_to(np.broadcast_shapes(forms[0].shape, forms[1].shape))
    if isinstance(op, ps.Switch) and _is_constant_value(inputs[0]):
        _, if_true, if_false = forms
        indices = np.where(inputs[0], if_true.flat_indices, if_true.size + if_false.flat_indices)
        return concatenate_forms([if_true, if_false]).take(indices)
    raise NonlinearError(f"the function {str(op).lower()} of a random variable")


def _apply_rearrangement(
    node: Apply, inputs: list[Any], array_inputs: Sequence[int]
) -> list[AffineForm]:
    """Run ``node`` on the flat indices of the inputs numbered ``array_inputs``, and gather."""
    inputs, forms, start = list(inputs), [], 0
    for index in array_inputs:
        forms.append(form := _as_form(inputs[index]))
        inputs[index] = np.asarray(start + form.flat_indices, dtype=np.float64)
        start += form.size
    _require_constant_indices(inputs)
    elements = forms[0] if len(forms) == 1 else concatenate_forms(forms)
    return [elements.take(np.asarray(out, dtype=np.int64)) for out in perform_node(node, inputs)]


def _apply_increment(node: Apply, inputs: list[Any]) -> AffineForm:
    base, increment, indices = _as_form(inputs[0]), _as_form(inputs[1]), inputs[2:]
    _require_constant_indices(indices)
    (targets,) = perform_node(
        _build_gather_node(node), [base.flat_indices.astype(np.float64), *indices]
    )
    targets = np.asarray(targets, dtype=np.int64)
    if getattr(node.op, "ignore_duplicates", False) and len(np.unique(targets)) < targets.size:
        raise NonlinearError("an increment that ignores repeated indices")
    return base + increment.scatter_add(increment.flat_indices, targets, 1.0, base.shape)


def _require_constant_indices(indices: Sequence[Any]) -> None:
    if not all(map(_is_constant_value, indices)):
        raise NonlinearError("an index or a shape that is random")


def _multiply_matrices(left: Any, right: Any) -> AffineForm:
    if _is_constant_value(right):
        if len(left.shape) == 1:
            return _multiply_matrices(right.T, left)
        if right.ndim == 1:
            return _multiply_matrices(left, right[:, None]).sum([-1])
        transposed = right.T if right.ndim == 2 else np.swapaxes(right, -1, -2)
        return left.transpose().premultiply(transposed).transpose()
    if not _is_constant_value(left):
        raise NonlinearError("a product of two random variables")
    if len(right.shape) == 1:
        return _multiply_matrices(left, right.take(right.flat_indices[:, None])).sum([-1])
    if left.ndim == 1:
        return _multiply_matrices(left[None], right).sum([-2])
    return right.premultiply(left)


def _build_gather_node(scatter: Apply) -> Apply:
    """Return the node that reads ``x[indices]``, given one that writes to ``x[indices]``."""
    gather = Subtensor if isinstance(scatter.op, IncSubtensor) else AdvancedSubtensor
    x, _, *indices = scatter.inputs
    return gather(scatter.op.idx_list).make_node(x, *indices)
