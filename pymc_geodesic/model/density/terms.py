"""A model's log-density inside its region, as graphs of the variables in ``x``."""

from dataclasses import replace
from typing import Any, NamedTuple

import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.multivariate import ZeroSumNormalRV
from pymc.logprob.basic import transformed_conditional_logp
from pymc.logprob.utils import CheckParameterValue, replace_rvs_by_values
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import graph_inputs
from pytensor.tensor.random.type import RandomType

from pymc_geodesic.common.errors import RandomDensityError
from pymc_geodesic.model.constraints.distribution import is_polytope_uniform
from pymc_geodesic.model.constraints.named_axes import get_distribution_op
from pymc_geodesic.model.constraints.region import Region
from pymc_geodesic.model.constraints.relations import (
    Requirement,
    assume_satisfied,
    find_term_requirements,
)
from pymc_geodesic.model.graph.traversal import (
    has_named_axes,
    lower_xtensors,
    sort_nodes,
    substitute_variables,
    to_tensor,
)

# Their log-densities compare the value only with the bounds of the support.
_SUPPORT_CHECKING_DISTRIBUTIONS = (
    pm.Uniform,
    pm.HalfNormal,
    pm.Exponential,
    pm.Gamma,
    pm.Beta,
    pm.Dirichlet,
)


class Terms(NamedTuple):
    density: dict[str, Variable]
    """The scalar terms of the log-density, by name."""
    nonlinear: list[Variable]
    """The slacks of the nonlinear constraints, each as a vector."""
    conditions: list[Variable]
    """The slacks of the conditions, each as a vector."""
    inputs: dict[Variable, Variable]
    """The graph input that represents each free variable in the other fields."""


def build_density_terms(region: Region, *, jacobian: bool = True) -> Terms:
    """Build the terms of the log-density, with the transforms' log-Jacobians if ``jacobian``.

    Checks of conditions that hold throughout ``region`` are removed: they cost time, and round-off
    could make them fail.
    """
    model, mappings = region.model, build_value_mappings(region)
    values = mappings["rvs_to_values"]

    terms = {}
    rvs = [rv for rv in model.basic_RVs if not (rv in region.natural and is_polytope_uniform(rv))]
    for rv, term in zip(
        rvs,
        transformed_conditional_logp(rvs, **mappings, jacobian=jacobian) if rvs else [],
        strict=True,
    ):
        terms[rv.name] = (
            _remove_support_checks(term, rv, values[rv]) if rv in region.natural else term
        )

    potentials = [assume_satisfied(term, proven, values) for term, proven in region.proven.items()]
    if potentials:
        names = [potential.name for potential in region.proven]
        terms |= zip(names, replace_rvs_by_values(potentials, **mappings), strict=True)
    inputs = {rv: values[rv] for rv in model.free_RVs}
    slacks = [slack.expression.ravel() for slack in [*region.scalar_nonlinear, *region.conditions]]
    slacks = replace_rvs_by_values(slacks, **mappings) if slacks else []
    terms = {name: pt.sum(to_tensor(term)) for name, term in terms.items()}
    count = len(region.scalar_nonlinear)
    return Terms(terms, slacks[:count], slacks[count:], inputs)


def build_natural_terms(region: Region) -> dict[str, Variable]:
    """Build the log-density terms as graphs of the random variables, with no log-Jacobians."""
    terms, *_, inputs = build_density_terms(
        replace(region, natural=region.model.free_RVs, nonlinear=[], conditions=[])
    )
    graphs = substitute_variables(list(terms.values()), {value: rv for rv, value in inputs.items()})
    return dict(zip(terms, graphs, strict=True))


def build_value_mappings(region: Region) -> dict[str, dict[Variable, Any]]:
    """Return PyMC's value and transform mappings, without the constrained variables' transforms."""
    model, natural = region.model, region.natural
    return {
        "rvs_to_values": dict(model.rvs_to_values) | {rv: rv.type(rv.name) for rv in natural},
        "rvs_to_transforms": dict(model.rvs_to_transforms) | dict.fromkeys(natural),
    }


def _remove_support_checks(term: Variable, rv: Variable, value: Variable) -> Variable:
    if has_named_axes(rv):
        (term,) = lower_xtensors([to_tensor(term)])
    if isinstance(get_distribution_op(rv), ZeroSumNormalRV):
        unchecked = {
            node.outputs[0]: node.inputs[0]
            for node in sort_nodes([term])
            if isinstance(node.op, CheckParameterValue) and "zerosum" in node.op.msg
        }
        return substitute_variables([term], unchecked)[0]
    if isinstance(rv.owner.op, _SUPPORT_CHECKING_DISTRIBUTIONS):
        return assume_satisfied(
            term, [part for part in find_term_requirements(term) if _is_comparison_of(part, value)]
        )
    return term


def _is_comparison_of(requirement: Requirement, value: Variable) -> bool:
    relation = requirement.relation
    return relation is not None and value in (relation.left, relation.right)


def require_deterministic(terms: dict[str, Variable]) -> None:
    for name, term in terms.items():
        if any(isinstance(leaf.type, RandomType) for leaf in graph_inputs([term])):
            raise RandomDensityError(
                f"The log-density of {name!r} is random, as with pm.Minibatch, pm.Simulator or a "
                "`.dist()` inside an expression, so no Metropolis test on it is exact. Use the "
                "full data, and register every random variable in the model."
            )
