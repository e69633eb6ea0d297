"""Read the functions that state hypotheses, as sets of a model's variables."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors

from pymc_geodesic.common.progress import report_progress
from pymc_geodesic.evidence.cells import Partition, read_partition
from pymc_geodesic.model.constraints.declaration import add_constraint
from pymc_geodesic.model.constraints.observations import (
    find_direct_inputs,
    has_unregistered_variable,
)
from pymc_geodesic.model.constraints.relations import find_term_requirements
from pymc_geodesic.model.copying import copy_model
from pymc_geodesic.model.graph.restate import restate_model
from pymc_geodesic.model.graph.traversal import lower_xtensors, substitute_variables, to_tensor
from pymc_geodesic.model.libraries.bambi import get_bambi_model, read_bambi_parameters
from pymc_geodesic.model.libraries.models import Parameters, get_pymc_model, is_from_package

UNCONSTRAINED = "unconstrained"
"""The name of the model itself among the hypotheses."""

type HypothesisFunction = Callable[[Mapping[str, Variable]], Any]


@dataclass(frozen=True, eq=False)
class Hypothesis:
    name: str
    term: Variable
    """The 0/−∞ term that `constrain` would add to the model."""
    condition: Variable
    """A Boolean scalar: whether the hypothesis holds."""
    variables: list[Variable]
    """The free variables in `condition`, without their ancestors."""
    has_equalities: bool
    partition: Partition | None
    """The same set as disjoint polytopes, if it is a union of few."""


def read_hypotheses(functions: Any, source: Any) -> tuple[pm.Model, list[Hypothesis]]:
    """Return a copy of the PyMC model of ``source``, and the hypotheses on that copy."""
    _require_named_functions(functions)
    if is_from_package("bambi", source := get_bambi_model(source)):
        original, parameters = read_bambi_parameters(source)
    else:
        original = get_pymc_model(source).root
        parameters = Parameters.from_model(original)
    model = copy_model(original)
    copies = {variable: model[name] for name, variable in original.named_vars.items()}
    hypotheses = []
    for name, function in functions.items():
        with track_hypothesis(name):
            relations = _call_function(name, function, parameters, copies)
            hypotheses.append(_read_hypothesis(name, relations, model))
    return model, hypotheses


@contextmanager
def track_hypothesis(name: str) -> Iterator[None]:
    """Name the hypothesis in the progress line, and in any error of the block."""
    try:
        with report_progress(f"Testing {name!r}"):
            yield
    except Exception as error:
        error.add_note(f"The error occurred in the hypothesis {name!r}.")
        raise


def _require_named_functions(functions: Any) -> None:
    example = '{"positive": lambda p: p["beta"] > 0}'
    if not isinstance(functions, Mapping):
        raise TypeError(
            f"`hypotheses` must map names to functions, as in {example}, and not be a "
            f"{type(functions).__name__}."
        )
    if not functions:
        raise ValueError(f"`hypotheses` is empty. Give at least one, as in {example}.")
    for name, function in functions.items():
        if not isinstance(name, str):
            raise TypeError(f"The name of a hypothesis must be a string, not {name!r}.")
        if name == UNCONSTRAINED:
            raise ValueError(f"The name {name!r} is reserved for the model's own row.")
        if not callable(function):
            raise TypeError(
                f"Hypothesis {name!r} must be a function of the model's parameters, as in "
                f"{example}, and not a {type(function).__name__}."
            )


def _call_function(
    name: str,
    function: HypothesisFunction,
    parameters: Parameters,
    copies: Mapping[Variable, Variable],
) -> list[Any]:
    """Return the relations of ``function`` as a flat list, with ``copies`` substituted.

    Substituting afterwards also covers the model's variables that the function has closed over.
    """
    # A variable that the function creates is registered here, and not in the user's model.
    with pm.Model(model=None) as scratch_model:
        relations = list(_flatten_relations(function(parameters)))
    if scratch_model.named_vars:
        raise ValueError(
            f"Hypothesis {name!r} creates {list(scratch_model.named_vars)}. It must only return "
            "relations between the model's parameters, without calling `constrain`."
        )
    if not relations or any(relation is None for relation in relations):
        raise TypeError(f"Hypothesis {name!r} returned no relation. Return one, or a list of them.")
    return [
        substitute_variables([relation], copies)[0] if isinstance(relation, Variable) else relation
        for relation in relations
    ]


def _flatten_relations(relations: Any) -> Iterator[Any]:
    if isinstance(relations, list | tuple | Iterator):
        for item in relations:
            yield from _flatten_relations(item)
    else:
        yield relations


def _read_hypothesis(name: str, relations: list[Any], model: pm.Model) -> Hypothesis:
    tensors = [relation for relation in relations if isinstance(relation, Variable)]
    if any(has_unregistered_variable(tensor, model) for tensor in tensors):
        raise ValueError(f"Hypothesis {name!r} has a random variable that is not in `model`.")
    if observed := [rv.name for rv in model.observed_RVs if rv in ancestors(tensors)]:
        raise ValueError(
            f"Hypothesis {name!r} depends on the observed variables {observed}. State it in the "
            "model's parameters."
        )
    scratch_model = restate_model(model, {*model.basic_RVs, *model.deterministics}, {})
    # PyMC forbids these characters in a name, and the parentheses avoid a variable's name.
    term_name = f"({re.sub('[/:]', '_', name)})"
    term = add_constraint(term_name, tuple(relations), None, scratch_model)
    requirements = list(find_term_requirements(term))
    condition = pt.all([requirement.build_condition() for requirement in requirements])
    if not (variables := find_direct_inputs(condition, model)[0]):
        raise ValueError(f"Hypothesis {name!r} involves no free variable of the model.")
    has_equalities = any(part.relation and part.relation.is_equality for part in requirements)
    conditions = lower_xtensors(list(map(to_tensor, relations)), model.basic_RVs)
    partition = read_partition(term_name, conditions, model)
    return Hypothesis(name, term, condition, variables, has_equalities, partition)
