"""Expand a short sum of absolute values into smooth constraints, one for each sign pattern."""

from dataclasses import replace
from itertools import product
from typing import NamedTuple

import numpy as np
import pymc as pm
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.replace import vectorize_graph
from pytensor.graph.traversal import ancestors
from scipy.sparse import csr_array

from pymc_geodesic.linalg.csr import count_row_nonzeros
from pymc_geodesic.model.constraints.relations import Relation
from pymc_geodesic.model.constraints.smoothness import find_nonsmooth_nodes
from pymc_geodesic.model.graph.affine import AffineForm, Layout, concatenate_forms
from pymc_geodesic.model.graph.evaluation import get_shape
from pymc_geodesic.model.graph.linearity import FormReader, NonlinearError
from pymc_geodesic.model.graph.traversal import get_op
from pymc_geodesic.presolve.caps import MAX_EXPANDED_TERMS, expand_signs

_MAX_NONLINEAR_TERMS = 6
"""Six terms give 64 constraints, all evaluated at each solver iteration of an integration step."""


class _AbsoluteSum(NamedTuple):
    """A slack that is affine in the variables and in absolute values with negative weights."""

    outputs: list[Variable]
    terms: Layout
    weights: csr_array
    affine_part: AffineForm


def expand_to_linear_form(relation: Relation, model: pm.Model) -> AffineForm | None:
    """Return the slacks for all sign patterns along a new first axis, or None if nonlinear."""
    if (absolute_sum := _read_absolute_sum(relation, model)) is None:
        return None
    try:
        arguments = [
            FormReader(model).read(output.owner.inputs[0]) for output in absolute_sum.outputs
        ]
    except NonlinearError:
        return None
    if count_row_nonzeros(absolute_sum.weights).max(initial=0) > MAX_EXPANDED_TERMS:
        return None
    signed_weights = expand_signs(absolute_sum.weights).tocoo()
    shape = (
        signed_weights.shape[0] // max(absolute_sum.affine_part.size, 1),
        *absolute_sum.affine_part.shape,
    )
    return absolute_sum.affine_part + concatenate_forms(arguments).scatter_add(
        signed_weights.col, signed_weights.row, signed_weights.data, shape
    )


def expand_relation(relation: Relation, model: pm.Model) -> Relation:
    """Expand ``relation`` into nonlinear constraints, or return it unchanged if it cannot be.

    All of its elements share the same sign patterns.
    """
    absolute_sum = _read_absolute_sum(relation, model)
    if absolute_sum is None or absolute_sum.terms.size > _MAX_NONLINEAR_TERMS:
        return relation
    signs = absolute_sum.terms.split(
        np.array(list(product([1.0, -1.0], repeat=absolute_sum.terms.size)))
    )
    signed_terms = {
        term: sign * term.owner.inputs[0]
        for term, sign in zip(absolute_sum.outputs, signs.values(), strict=True)
    }
    return replace(relation, left=pt.zeros(()), right=vectorize_graph(relation.slack, signed_terms))


def _read_absolute_sum(relation: Relation, model: pm.Model) -> _AbsoluteSum | None:
    outputs = [
        node.outputs[0] for node in find_nonsmooth_nodes([relation.slack], set(model.free_RVs))
    ]
    are_absolute = [isinstance(get_op(output), ps.Abs) for output in outputs]
    if relation.is_equality or not (outputs and all(are_absolute)):
        return None
    terms = Layout({f"|{index}|": get_shape(output) for index, output in enumerate(outputs)})
    known = map(AffineForm.from_variable, terms.shapes, terms.shapes.values(), strict=True)
    try:
        form = FormReader(model, dict(zip(outputs, known, strict=True))).read(relation.slack)
    except NonlinearError:
        return None
    weights = form.to_matrix(terms)
    weights.eliminate_zeros()
    coefficients = {
        name: matrix for name, matrix in form.coefficients.items() if name not in terms.shapes
    }
    is_nested = not set(outputs).isdisjoint(ancestors([x.owner.inputs[0] for x in outputs]))
    if is_nested or not np.all(weights.data < 0) or np.isnan(form.offset).any():
        return None
    return _AbsoluteSum(outputs, terms, weights, AffineForm(coefficients, form.offset))
