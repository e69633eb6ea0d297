"""The slack of a relation as an affine form or an expression, with labels for its elements."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import Self

import numpy as np
import pymc as pm
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.traversal import graph_inputs
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.subtensor import Subtensor
from scipy.sparse import issparse

from pymc_geodesic.linalg.roundoff import EPSILON
from pymc_geodesic.model.constraints.definiteness import get_definite_matrix
from pymc_geodesic.model.constraints.relations import Relation
from pymc_geodesic.model.graph.affine import AffineForm, Shape
from pymc_geodesic.model.graph.eigenvalue import get_eigenvalue_operand
from pymc_geodesic.model.graph.evaluation import fold_constant, get_leaf_value, get_shape
from pymc_geodesic.model.graph.linearity import FormReader, NonlinearError
from pymc_geodesic.model.graph.op_groups import IDENTITY_OPS
from pymc_geodesic.model.graph.traversal import sort_nodes

Dims = tuple[str | None, ...]


@dataclass(frozen=True)
class NamedArray:
    name: str
    """For example ``cap``, ``weight.lower``, or ``shape.1`` for a constraint's second relation."""
    dims: Dims
    """The model's dimension along each axis, or None where that is not known."""
    coords: tuple[Sequence[object], ...]
    """The labels along each axis."""

    @property
    def labels(self) -> list[str]:
        """The name of each element, in C order."""
        return _name_elements(self.name, self.coords)


@dataclass(frozen=True)
class Slack(NamedArray):
    """An array, affine in the natural values of variables, that must be ≥ 0 or must be 0.

    An element whose bound is infinite has an offset of +∞ and imposes no constraint.
    """

    form: AffineForm
    is_equality: bool
    precision: float = EPSILON
    """The relative round-off of its coefficients."""
    is_observed: bool = False

    @classmethod
    def from_relation(
        cls, name: str, relation: Relation, form: AffineForm, model: pm.Model
    ) -> Slack:
        axes = _infer_axes(relation, form.shape, model)
        precision = _infer_precision(relation, model)
        return cls(name, *axes, form, relation.is_equality, precision, relation.is_observed)


@dataclass(frozen=True)
class NonlinearSlack(NamedArray):
    """An array, smooth unless it is a `ConditionSlack`, that must be ≥ 0."""

    expression: Variable
    """The slack as a graph of the model's random variables."""
    is_eigenvalue: bool = False
    """Whether it comes from `is_positive_definite`."""
    matrix_form: AffineForm | None = None
    """That relation's matrices, if they are affine in ``x`` and so have a barrier of their own."""

    @classmethod
    def from_relation(cls, name: str, relation: Relation, model: pm.Model) -> Self:
        axes = _infer_axes(relation, get_shape(relation.slack), model)
        return cls(name, *axes, relation.slack, get_definite_matrix(relation) is not None)


@dataclass(frozen=True)
class ConditionSlack(NonlinearSlack):
    """An array that must be ≥ 0 and need not be continuous. It is tested, and has no barrier."""


def _infer_axes(
    relation: Relation, shape: Shape, model: pm.Model
) -> tuple[Dims, tuple[Sequence[object], ...]]:
    dims = infer_dims([relation.left, relation.right], shape, model, relation.dims)
    coords = _get_coords(dims, shape, model)
    if relation.labels is None:
        return dims, coords
    return (*dims[:-1], None), (*coords[:-1], relation.labels)


def _infer_precision(relation: Relation, model: pm.Model) -> float:
    """Return the relative round-off, which is larger for non-integer float16 or float32 arrays."""
    precision = relation.precision
    for leaf in graph_inputs([relation.left, relation.right], model.basic_RVs):
        # PyTensor stores a scalar in a lower precision only if that is exact.
        is_array = leaf.owner is None and getattr(leaf, "ndim", 0) > 0
        if is_array and leaf.dtype in ("float16", "float32"):
            values = get_leaf_value(leaf)
            if np.any((values.data if issparse(values) else values) % 1):
                precision = max(precision, float(np.finfo(leaf.dtype).eps))
    return precision


def read_slack(name: str, relation: Relation, reader: FormReader) -> AffineForm:
    """Return ``right - left`` as a form. Raise unless it is affine and well defined."""
    try:
        with np.errstate(invalid="ignore"):
            form = reader.read(relation.right) - reader.read(relation.left)
    except NonlinearError:
        raise
    except (ValueError, IndexError) as error:
        raise ValueError(
            f"Constraint {name!r} cannot be evaluated; check the shapes of its parts: {error}"
        ) from error
    is_finite = all(np.isfinite(matrix.data).all() for matrix in form.coefficients.values())
    if not is_finite or np.isnan(form.offset).any():
        raise ValueError(
            f"Constraint {name!r} contains NaN or an infinite coefficient. Use np.inf for an "
            "absent bound, and index missing elements out of the relation."
        )
    return form


def name_slacks(owner: str, roles: Sequence[str | None]) -> list[str]:
    """Return a distinct name for each relation of the constraint or variable ``owner``."""
    counts = Counter(roles)
    return [
        ".".join(filter(None, [owner, role, str(index) if counts[role] > 1 else None]))
        for index, role in enumerate(roles)
    ]


def name_coordinates(rv: Variable, shape: Shape, model: pm.Model) -> list[str]:
    """Return a name for each element of ``rv``, such as ``beta[price]``."""
    dims = model.named_vars_to_dims.get(rv.name, (None,) * len(shape))
    return _name_elements(rv.name, _get_coords(dims, shape, model))


def _name_elements(name: str, coords: Sequence[Sequence[object]]) -> list[str]:
    if not coords:
        return [name]
    return [f"{name}[{', '.join(map(str, index))}]" for index in product(*coords)]


def _get_coords(dims: Dims, shape: Shape, model: pm.Model) -> tuple[Sequence[object], ...]:
    known = [model.coords.get(dim) for dim in dims]
    return tuple(
        labels if labels is not None and len(labels) == length else range(length)
        for labels, length in zip(known, shape, strict=True)
    )


def infer_dims(
    sides: Sequence[Variable], shape: Shape, model: pm.Model, stated_dims: Dims | None = None
) -> Dims:
    """Propagate the model's dims through axis-preserving Ops, unless ``stated_dims`` apply."""
    known = {model[name]: tuple(dims) for name, dims in model.named_vars_to_dims.items()}
    for node in sort_nodes(sides, {*known, *model.basic_RVs}):
        if dims := _infer_output_dims(node, [known.get(parent, ()) for parent in node.inputs]):
            known[node.outputs[0]] = dims
    dims = _broadcast_dims([known.get(side, ()) for side in sides], len(shape))
    if stated_dims and len(stated_dims) == len(shape):
        dims = stated_dims
    lengths = {
        dim: fold_constant(model.dim_lengths[dim]) for dim in dims if dim in model.dim_lengths
    }
    return tuple(
        dim if dims.count(dim) == 1 and lengths.get(dim) == length else None
        for dim, length in zip(dims, shape, strict=True)
    )


def _infer_output_dims(node: Apply, inputs: list[Dims]) -> Dims:
    op = node.op
    if isinstance(op, Elemwise):
        return _broadcast_dims(inputs, node.outputs[0].ndim)
    if not inputs or not (dims := inputs[0]):
        return ()
    if isinstance(op, IDENTITY_OPS) or (
        isinstance(op, CumOp) and node.outputs[0].ndim == len(dims)
    ):
        return dims
    if isinstance(op, DimShuffle):
        return tuple(None if axis == "x" else dims[axis] for axis in op.new_order)
    if isinstance(op, CAReduce) and op.axis is not None:
        return tuple(dim for axis, dim in enumerate(dims) if axis not in op.axis)
    if get_eigenvalue_operand(node.outputs[0]) is not None:
        return dims[:-2]
    if isinstance(op, Subtensor):
        indices = [*op.idx_list, *[slice(None)] * (len(dims) - len(op.idx_list))]
        return tuple(
            dim if index == slice(None) else None
            for dim, index in zip(dims, indices, strict=True)
            if isinstance(index, slice)
        )
    return ()


def _broadcast_dims(operands: list[Dims], ndim: int) -> Dims:
    padded = [(None,) * (ndim - len(dims)) + dims for dims in operands]
    return tuple(next(filter(None, axis), None) for axis in zip(*padded, strict=True))
