"""The part of a model's prior that its constraints depend on, as a separate model."""

from collections.abc import Callable, Collection, Mapping, Sequence

import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors

from pymc_geodesic.model.constraints.named_axes import get_distribution_op, lower_term
from pymc_geodesic.model.constraints.observations import find_direct_inputs, is_partly_imputed
from pymc_geodesic.model.constraints.relations import (
    Requirement,
    assume_satisfied,
    find_term_requirements,
)
from pymc_geodesic.model.constraints.supports import get_default_transform, list_transform_stages
from pymc_geodesic.model.graph.linearity import FormReader
from pymc_geodesic.model.graph.restate import restate_model
from pymc_geodesic.model.graph.traversal import has_named_axes

type Requirements = Mapping[Variable, Sequence[Requirement]]
"""For each Potential, the conditions whose violation makes it −∞."""


def build_restricted_prior(
    model: pm.Model,
    terms: Mapping[str, Variable],
    variables: Sequence[Variable],
    given: Mapping[Variable, Variable] | None = None,
) -> pm.Model:
    """Build a model of ``terms``, ``variables`` and their ancestors, with ``given`` substituted.

    All its random variables are free, in the order of `find_prior_variables`.
    """
    given = given or {}
    for name, term in terms.items():
        _require_no_data(name, term, model)
    rvs = set(find_prior_variables(model, [*terms.values(), *variables], given))
    return restate_model(model, rvs, terms, given, unobserved=rvs.intersection(model.observed_RVs))


def find_prior_variables(
    model: pm.Model, graphs: Sequence[Variable], given: Collection[Variable]
) -> list[Variable]:
    """Return the random ancestors of ``graphs`` up to ``given``, and any drawn jointly with one."""
    rvs = set(model.basic_RVs).difference(given)
    nodes = {rv.owner for rv in rvs.intersection(ancestors(graphs, given))}
    return [rv for rv in model.named_vars.values() if rv in rvs and rv.owner in nodes]


def _require_no_data(name: str, term: Variable, model: pm.Model) -> None:
    """Raise if an observed variable in ``term`` may denote its data rather than new draws."""
    if not find_direct_inputs(term, model)[1]:
        return
    for part in [part.variable for part in find_term_requirements(term)] or [term]:
        free, observed = find_direct_inputs(part, model)
        if free and (names := [rv.name for rv in observed if not is_partly_imputed(rv, model)]):
            raise ValueError(
                f"{name!r} depends on the observed variables {names}, so it is not part of the "
                "prior. Pass `observed=True` to `constrain` to count it as likelihood, or state it "
                "with the data themselves, as arrays or pm.Data."
            )


def read_requirements(model: pm.Model) -> Requirements:
    """Extract the conditions in the Potentials from the graph alone, so that any data are valid."""

    def is_condition(requirement: Requirement) -> bool:
        if requirement.is_declared:
            return True
        is_boolean = requirement.variable.dtype == "bool"
        return is_boolean and not find_direct_inputs(requirement.variable, model)[1]

    terms = (lower_term(term, model) for term in model.potentials)
    return {term: list(filter(is_condition, find_term_requirements(term))) for term in terms}


def select_prior_terms(
    requirements: Requirements,
    included: Sequence[str],
    is_selected: Callable[[Requirement], bool] = lambda _: True,
) -> dict[str, Variable]:
    """Return the ``included`` Potentials, and the others' selected, unobserved requirements."""
    if unknown := set(included) - {potential.name for potential in requirements}:
        raise ValueError(
            f"The model has no Potential named {sorted(unknown)}. Remove them from `potentials`."
        )
    terms = {}
    for potential, parts in requirements.items():
        if any(part.is_observed for part in parts):
            if potential.name in included:
                raise ValueError(
                    f"`potentials` names {potential.name!r} as part of the prior, but it has "
                    "observed=True."
                )
        elif potential.name in included:
            terms[potential.name] = potential
        elif indicators := [part.build_log_indicator() for part in parts if is_selected(part)]:
            terms[potential.name] = pt.add(pt.zeros(()), *indicators)
    return terms


def find_varying_potentials(model: pm.Model, requirements: Requirements) -> list[str]:
    """Return the names of the Potentials that are not constant where their requirements hold."""

    def is_varying(term: Variable, parts: Sequence[Requirement]) -> bool:
        # This case evaluates nothing, so it also holds for data that the constraint does not fit.
        if set(model.basic_RVs).isdisjoint(ancestors([term], [part.variable for part in parts])):
            return False
        try:
            remainder = assume_satisfied(term, parts, model.basic_RVs)
            return bool(FormReader(model).read(remainder).coefficients)
        except ValueError, IndexError, AssertionError:
            return True

    return [term.name for term, parts in requirements.items() if is_varying(term, parts)]


def find_narrowed_variables(model: pm.Model) -> list[Variable]:
    """Return the variables whose transform, such as ``ordered``, may restrict their support."""

    def is_narrowed(rv: Variable) -> bool:
        stage_types, default_types = (
            [type(stage) for stage in list_transform_stages(transform, rv)]
            for transform in (model.rvs_to_transforms[rv], get_default_transform(rv))
        )
        return stage_types not in ([], default_types)

    # `pymc.dims` has no such transform.
    return [rv for rv in model.free_RVs if not has_named_axes(rv) and is_narrowed(rv)]


def find_improper_variables(model: pm.Model) -> list[Variable]:
    return [
        rv for rv in model.free_RVs if isinstance(get_distribution_op(rv), pm.Flat | pm.HalfFlat)
    ]
