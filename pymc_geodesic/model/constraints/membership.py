"""Relations that constrain a tensor to lie in a polytope."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.tensor.variable import TensorVariable
from scipy.sparse import csr_array

from pymc_geodesic.common.arrays import Floats
from pymc_geodesic.model.constraints.relations import Relation
from pymc_geodesic.model.constraints.slacks import infer_dims
from pymc_geodesic.model.graph.evaluation import get_shape
from pymc_geodesic.polytope import Polytope

_DENSE_FRACTION = 0.1


def build_membership_relations(
    name: str, x: TensorVariable, polytope: Polytope, model: pm.Model
) -> list[Relation]:
    """Return relations that hold when the last axis of ``x`` lies in ``polytope``."""
    require_length(name, get_shape(x), polytope)
    require_order(name, model.coords.get(infer_dims([x], get_shape(x), model)[-1]), polytope)
    return build_linear_relations(polytope, x) + build_cap_relations(polytope, x)


def require_length(name: str, shape: tuple[int, ...], polytope: Polytope) -> None:
    length = len(polytope.constraints.lb)
    if shape[-1:] != (length,):
        raise ValueError(
            f"{name!r} has shape {shape}, but its polytope has {length} variables. The last axis "
            f"must have length {length}."
        )


def require_order(name: str, coords: Sequence[object] | None, polytope: Polytope) -> None:
    """Raise if ``coords`` permutes the polytope's names, since axes are matched by index."""
    labels, names = [str(label) for label in coords or ()], list(polytope.names)
    if labels != names and set(labels) == set(names):
        raise ValueError(
            f"The last axis of {name!r} has the polytope's names in another order: {labels[:5]} "
            f"for {names[:5]}. Give the model's coordinate the order of `polytope.names`."
        )


def build_linear_relations(polytope: Polytope, x: TensorVariable) -> list[Relation]:
    """Return the inequalities, equalities and bounds of ``polytope`` as relations on ``x``."""
    system = polytope.constraints
    relations = []
    if len(system.b_ub):
        sides = _multiply_rows(system.A_ub, x), _as_float64_constant(system.b_ub)
        relations.append(Relation(*sides, role="inequalities", labels=system.ub_names))
    if len(system.b_eq):
        sides = _multiply_rows(system.A_eq, x), _as_float64_constant(system.b_eq)
        relations.append(Relation(*sides, True, role="equalities", labels=system.eq_names))
    for role, bounds in (("lower", system.lb), ("upper", system.ub)):
        if len(index := np.flatnonzero(np.isfinite(bounds))):
            bound, value = _as_float64_constant(bounds[index]), x[..., index]
            sides = (bound, value) if role == "lower" else (value, bound)
            relations.append(
                Relation(*sides, role=role, labels=[system.names[i] for i in index.tolist()])
            )
    return [replace(relation, precision=system.precision) for relation in relations]


def build_cap_relations(polytope: Polytope, x: TensorVariable) -> list[Relation]:
    if (caps := polytope.constraints.caps) is None:
        return []
    total = _multiply_rows(caps.linear, x) + _multiply_rows(caps.absolute, abs(x))
    return [Relation(total, _as_float64_constant(caps.bounds), role="caps", labels=caps.names)]


def _as_float64_constant(values: Floats) -> TensorVariable:
    return pt.constant(values, dtype="float64")


def _multiply_rows(matrix: csr_array, x: TensorVariable) -> TensorVariable:
    """Return ``x @ matrix.T`` using Ops that every back end has, and no large dense matrix."""
    row_count, column_count = matrix.shape
    if matrix.nnz >= _DENSE_FRACTION * row_count * column_count:
        return x @ _as_float64_constant(matrix.toarray().T)
    nonzeros = matrix.tocoo()
    total = pt.zeros((*tuple(x.shape)[:-1], row_count), dtype="float64")
    return total[..., nonzeros.row].inc(_as_float64_constant(nonzeros.data) * x[..., nonzeros.col])
