"""Classify a relation as linear constraints where that can be proven, or else as nonlinear."""

from typing import NamedTuple

import pymc as pm

from pymc_geodesic.model.constraints.conditions import is_piecewise_constant
from pymc_geodesic.model.constraints.definiteness import get_definite_matrix, read_matrix_form
from pymc_geodesic.model.constraints.expansion import expand_relation, expand_to_linear_form
from pymc_geodesic.model.constraints.observations import (
    find_direct_inputs,
    has_unregistered_variable,
)
from pymc_geodesic.model.constraints.reformulation import Reformulator
from pymc_geodesic.model.constraints.relations import Relation
from pymc_geodesic.model.constraints.slacks import read_slack
from pymc_geodesic.model.constraints.smoothness import describe_nonsmoothness
from pymc_geodesic.model.graph.affine import AffineForm
from pymc_geodesic.model.graph.linearity import FormReader, NonlinearError


class NonsmoothError(NonlinearError):
    """A relation can have no barrier, and must be tested as a condition."""


class ClassifiedRelation(NamedTuple):
    relation: Relation
    form: AffineForm | None
    """The slack as an affine form, or None if the constraint is nonlinear."""
    variables: list[str]
    is_condition: bool = False
    matrix_form: AffineForm | None = None
    """The argument of `is_positive_definite`, if that is affine."""


def classify_relation(
    name: str, relation: Relation, model: pm.Model, reader: FormReader
) -> list[ClassifiedRelation]:
    """Return linear and smooth nonlinear constraints that are jointly equivalent to ``relation``.

    If there are none, raise `NonlinearError` with the reason. It is a `NonsmoothError` if the
    relation can still be tested.
    """
    try:
        return [_classify_linear(name, relation, reader)]
    except NonlinearError:
        if has_unregistered_variable(relation.slack, model):
            raise NonlinearError(
                f"Constraint {name!r} involves a random variable that is not part of this model."
            ) from None
        parts = Reformulator(model, reader).reformulate(relation)
    constraints = []
    for part in parts:
        try:
            constraints.append(_classify_linear(name, part, reader))
        except NonlinearError as error:
            if (form := expand_to_linear_form(part, model)) is not None:
                constraints.append(ClassifiedRelation(part, form, list(form.coefficients)))
            else:
                constraints.append(_classify_nonlinear(name, part, model, str(error)))
    return constraints


def _classify_linear(name: str, relation: Relation, reader: FormReader) -> ClassifiedRelation:
    form = read_slack(name, relation, reader)
    return ClassifiedRelation(relation, form, list(form.coefficients))


def _classify_nonlinear(
    name: str, relation: Relation, model: pm.Model, nonlinearity: str
) -> ClassifiedRelation:
    matrix = get_definite_matrix(relation)
    if matrix is not None and (form := read_matrix_form(name, matrix, model)) is not None:
        return ClassifiedRelation(relation, None, list(form.coefficients), matrix_form=form)
    if relation.is_equality:
        if is_piecewise_constant([relation.slack], set(model.basic_RVs)):
            raise NonsmoothError(f"Constraint {name!r} involves {nonlinearity}.") from None
        raise NonlinearError(
            f"Constraint {name!r} is an equality that is not linear: it involves {nonlinearity}. "
            "Solve it for one variable and make that a Deterministic, or allow a tolerance with "
            "two inequalities. For a fixed norm, give a vector v a Normal prior and use "
            "`v / norm(v)`, with `norm` from `pt.linalg`."
        ) from None
    if (cause := describe_nonsmoothness(relation, set(model.basic_RVs))) is not None:
        raise NonsmoothError(f"Constraint {name!r} involves {cause}.") from None
    relation = expand_relation(relation, model)
    free_rvs, _ = find_direct_inputs(relation.slack, model)
    return ClassifiedRelation(relation, None, [rv.name for rv in free_rvs])
