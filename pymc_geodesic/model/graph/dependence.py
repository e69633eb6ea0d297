"""The structural sparsity pattern of a Jacobian, inferred from the Ops of a graph.

Numerical values cannot give the pattern: a derivative that is zero or underflows at one point may
be nonzero at another.
"""

from collections.abc import Mapping
from functools import reduce
from operator import add
from typing import Any

import numpy as np
import pytensor.scalar as ps
from pytensor.graph.basic import Apply, Variable
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import CAReduce, Elemwise
from pytensor.tensor.math import Dot
from pytensor.tensor.shape import Shape, Shape_i
from pytensor.tensor.special import LogSoftmax, Softmax
from scipy.sparse import csr_array

from pymc_geodesic.linalg.csr import replace_data
from pymc_geodesic.model.graph.affine import AffineForm, Layout
from pymc_geodesic.model.graph.evaluation import get_leaf_value, interpret_graph, perform_node
from pymc_geodesic.model.graph.linearity import NonlinearError, apply_to_forms
from pymc_geodesic.model.graph.traversal import get_linear_inputs


def find_jacobian_pattern(
    output: Variable,
    inputs: list[Variable],
    conditioned_inputs: list[Variable],
    data: Mapping[Variable, Any],
) -> csr_array:
    """Return the sparsity pattern of the Jacobian of ``output`` with respect to ``inputs``.

    ``inputs`` and ``conditioned_inputs`` have static shapes. The pattern is valid for all of their
    values, but only for the values given in ``data``.
    """
    # Each non-constant array is represented by a form whose coefficients are all 1.
    values = dict(data)
    for index, variable in enumerate(inputs + conditioned_inputs):
        values[variable] = AffineForm.from_variable(str(index), variable.type.shape)
    (form,) = interpret_graph([output], values, _propagate_pattern, get_leaf_value)
    layout = Layout({str(index): variable.type.shape for index, variable in enumerate(inputs)})
    pattern = (form if isinstance(form, AffineForm) else AffineForm.from_constant(form)).to_matrix(
        layout
    )
    pattern.sort_indices()
    return pattern


def _propagate_pattern(node: Apply, inputs: list[Any]) -> list[Any]:
    forms = [value for value in inputs if isinstance(value, AffineForm)]
    if not forms or isinstance(node.op, Shape | Shape_i):
        return perform_node(node, list(map(_build_example_value, node.inputs, inputs, strict=True)))
    try:
        results = _propagate_sparse_pattern(node, inputs, forms)
    except NonlinearError:
        results = _propagate_dense_pattern(node, inputs)
    return list(map(_set_coefficients_to_one, results))


def _propagate_sparse_pattern(
    node: Apply, inputs: list[Any], forms: list[AffineForm]
) -> list[AffineForm]:
    """Apply the rule for the node's Op, or raise `NonlinearError` if it has none."""
    op = node.op
    core_op = op.core_op if isinstance(op, Blockwise) else op
    if isinstance(op, Elemwise):
        shape = np.broadcast_shapes(*(getattr(value, "shape", ()) for value in inputs))
        if isinstance(op.scalar_op, ps.Second):
            forms = [value for value in inputs[1:] if isinstance(value, AffineForm)]
        return [reduce(add, forms, AffineForm.from_constant(np.zeros(shape)))] * len(node.outputs)
    if isinstance(op, CAReduce | Softmax | LogSoftmax):
        (form,), axes = forms, op.axis
        axes = range(len(form.shape)) if axes is None else np.atleast_1d(axes).tolist()
        total = form.sum(axes)
        if isinstance(op, CAReduce):
            return [total]
        return [
            total.take(np.expand_dims(total.flat_indices, tuple(axes))).broadcast_to(form.shape)
        ]
    if isinstance(core_op, Dot) and len(forms) == 2:
        left, right = forms
        left_varying, right_varying = [left, np.ones(right.shape)], [np.ones(left.shape), right]
        return [apply_to_forms(node, left_varying)[0] + apply_to_forms(node, right_varying)[0]]
    if get_linear_inputs(core_op):
        raise NonlinearError
    if "Dot" in type(core_op).__name__:
        # Constants are replaced by 0/1 masks so that terms of opposite sign cannot cancel.
        inputs = [
            value if isinstance(value, AffineForm) else (value != 0) * 1.0 for value in inputs
        ]
    return apply_to_forms(node, inputs)


def _propagate_dense_pattern(node: Apply, inputs: list[Any]) -> list[AffineForm]:
    """Make each output element depend on every input element, per batch under a `Blockwise`."""
    batch_ndim = node.op.batch_ndim(node) if isinstance(node.op, Blockwise) else 0
    forms = [value for value in inputs if isinstance(value, AffineForm)]
    total = reduce(add, (form.sum(range(batch_ndim, len(form.shape))) for form in forms))
    results = []
    for shape in _infer_output_shapes(node, inputs):
        indices = total.flat_indices.reshape(total.shape + (1,) * (len(shape) - batch_ndim))
        results.append(total.take(np.broadcast_to(indices, shape)))
    return results


def _infer_output_shapes(node: Apply, inputs: list[Any]) -> list[tuple[int, ...]]:
    static_shapes = [output.type.shape for output in node.outputs]
    if all(None not in shape for shape in static_shapes):
        return static_shapes
    pairs = zip(node.inputs, inputs, strict=True)
    return [
        np.shape(result)
        for result in perform_node(node, [_build_example_value(*pair) for pair in pairs])
    ]


def _build_example_value(variable: Variable, value: Any) -> Any:
    """Replace a form by zeros, which are valid indices, or by the identity if it is square."""
    if not isinstance(value, AffineForm):
        return value
    example = np.zeros(value.shape, variable.dtype)
    if example.ndim > 1 and example.shape[-1] == example.shape[-2] and example.dtype.kind == "f":
        example += np.eye(example.shape[-1])
    return example


def _set_coefficients_to_one(form: AffineForm) -> AffineForm:
    ones = {
        name: replace_data(matrix, np.ones(matrix.nnz))
        for name, matrix in form.coefficients.items()
    }
    return AffineForm(ones, np.zeros(form.shape))
