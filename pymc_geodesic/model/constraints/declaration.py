"""Add relations to a PyMC model as a Potential."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.model.core import FrozenModel
from pytensor.graph.basic import Variable
from pytensor.tensor.variable import TensorVariable

from pymc_geodesic.model.constraints.classification import NonsmoothError, classify_relation
from pymc_geodesic.model.constraints.conditions import (
    build_condition_relation,
    has_equality_alternative,
)
from pymc_geodesic.model.constraints.intervals import shift_wide_intervals
from pymc_geodesic.model.constraints.membership import build_membership_relations
from pymc_geodesic.model.constraints.named_axes import lower_condition
from pymc_geodesic.model.constraints.observations import (
    find_direct_inputs,
    require_free_variables,
    require_free_variables_in_rows,
)
from pymc_geodesic.model.constraints.relations import (
    Relation,
    Requirement,
    find_condition_requirements,
)
from pymc_geodesic.model.graph.linearity import FormReader
from pymc_geodesic.model.graph.traversal import has_named_axes, lower_xtensors, to_tensor
from pymc_geodesic.polytope import Polytope


def add_constraint(
    name: str,
    relations: tuple[Any, ...],
    within: Polytope | None,
    model: pm.Model,
    is_observed: bool = False,
) -> TensorVariable:
    """Validate ``relations`` and add them to ``model``. `constrain` documents the parameters."""
    if isinstance(model, FrozenModel):
        raise TypeError(f"A frozen model cannot change. Add {name!r} before `freeze_model`.")
    if any(isinstance(relation, Polytope) for relation in relations):
        raise TypeError(f'Pass a polytope by keyword: constrain("{name}", x, within=polytope).')
    reader, parts = FormReader(model.root), []
    register = partial(_register_relation, name, model.root, reader, is_observed)
    if within is not None:
        for part in (parts := _parse_membership(name, relations, within, model.root)):
            register(part)
    else:
        for requirement, dims in _extract_requirements(name, relations):
            if not (relation := requirement.relation) or not register(relation):
                register(relation := _build_condition(name, requirement, model.root))
            parts.append(replace(relation, dims=dims))
        if not parts:
            raise TypeError(f'Give at least one relation, as in constrain("{name}", x >= 0).')
    shift_wide_intervals(model.root)
    parts = [replace(part, is_observed=is_observed) for part in parts]
    term = pt.add(pt.zeros(()), *(part.build_log_indicator().sum() for part in parts))
    return pm.Potential(name, term, model=model)


def _register_relation(
    name: str, model: pm.Model, reader: FormReader, is_observed: bool, relation: Relation
) -> bool:
    """Validate ``relation`` and tag its variables. Return whether it can have a barrier."""
    left, right = lower_xtensors(
        [pt.as_tensor(relation.left), pt.as_tensor(relation.right)], model.basic_RVs
    )
    relation = replace(relation, left=left, right=right)
    require_free_variables(name, relation, model)
    try:
        constraints = classify_relation(name, relation, model, reader)
    except NonsmoothError:
        constraints = []
        variables = [rv.name for rv in find_direct_inputs(relation.slack, model)[0]]
    else:
        variables = [variable for constraint in constraints for variable in constraint.variables]
    if not is_observed:
        for constraint in constraints:
            require_free_variables_in_rows(name, constraint.relation, model)
    _require_continuous(name, variables, model)
    for variable in variables:
        # Step selection reads this tag when it cannot find the model.
        model[variable].tag.is_constrained = True
    return bool(constraints)


def _build_condition(name: str, requirement: Requirement, model: pm.Model) -> Relation:
    condition, truth = requirement.variable, requirement.value
    if condition.dtype != "bool":
        raise ValueError(
            f"Constraint {name!r} got `{condition}`, which is not a relation. Write comparisons "
            "with <=, >= or pt.eq, and combine them with &, | and ~."
        )
    if has_equality_alternative(condition, truth, set(model.basic_RVs)):
        raise ValueError(
            f"Constraint {name!r} has an equality among its alternatives. That branch has no "
            "volume, so its probability is undefined. Sample each alternative as a model of its "
            "own, or allow a tolerance with two inequalities."
        )
    return build_condition_relation(condition, truth)


def _extract_requirements(
    name: str, relation: Any
) -> Iterator[tuple[Requirement, tuple[str, ...] | None]]:
    """Yield the parts of ``relation`` that must all hold, each with the names of its axes."""
    if isinstance(relation, list | tuple):
        for item in relation:
            yield from _extract_requirements(name, item)
        return
    if isinstance(relation, bool | np.bool_ | np.ndarray):
        raise TypeError(
            f"Constraint {name!r} got a Python True or False in place of a relation. Python "
            "evaluates `left == right` immediately, by identity: write `pt.eq(left, right)` "
            "instead, with `import pytensor.tensor as pt`."
        )
    dims = None
    if isinstance(relation, Variable) and has_named_axes(relation):
        dims, relation = relation.type.dims, lower_condition(relation)
    if not isinstance(relation, TensorVariable):
        raise TypeError(
            f"Constraint {name!r} got a {type(relation).__name__} in place of a relation between "
            "tensors, such as `x >= 0`."
        )
    for requirement in find_condition_requirements(relation, True):
        yield requirement, dims


def _parse_membership(
    name: str, arguments: tuple[Any, ...], polytope: Polytope, model: pm.Model
) -> list[Relation]:
    if not isinstance(polytope, Polytope):
        raise TypeError(f"`within` takes a Polytope, not a {type(polytope).__name__}.")
    x = pt.as_tensor(to_tensor(arguments[0])) if len(arguments) == 1 else None
    if x is None or x.dtype == "bool":
        raise TypeError(
            f'With `within`, give one vector: constrain("{name}", x, within=polytope). Join '
            "several with pt.concatenate, and state further relations in another call."
        )
    return build_membership_relations(name, x, polytope, model)


def _require_continuous(name: str, variables: Iterable[str], model: pm.Model) -> None:
    for variable in variables:
        if not model[variable].dtype.startswith("float"):
            raise TypeError(
                f"Constraint {name!r} involves the discrete variable {variable!r}, but only "
                "continuous variables can be constrained. Write an inequality as "
                f'pm.Potential("{name}", pt.switch(relation, 0, -np.inf)), which is sampled '
                "exactly by rejection."
            )
