"""The callbacks through which PyMC's tools either enforce a model's constraints or raise."""

from collections.abc import Iterable, Sequence
from typing import Any

import pymc as pm
from pymc.blocking import PointType
from pytensor.graph.basic import Variable

from pymc_geodesic.compat.guards import raise_if_guarded, require_supported_tool
from pymc_geodesic.compat.protocol import ForwardCall, Hooks
from pymc_geodesic.compat.tools import find_calling_tool
from pymc_geodesic.model.constraints.distribution import is_polytope_uniform
from pymc_geodesic.model.constraints.observations import find_direct_inputs
from pymc_geodesic.model.constraints.reading import (
    has_declared_constraints,
    list_declared_constraints,
)
from pymc_geodesic.model.constraints.relations import find_term_requirements
from pymc_geodesic.model.graph.evaluation import evaluate_graph
from pymc_geodesic.model.graph.traversal import lower_xtensors
from pymc_geodesic.model.libraries import marketing
from pymc_geodesic.model.posterior_check import check_predictions
from pymc_geodesic.model.prior import build_constrained_forward
from pymc_geodesic.model.prior_model import find_varying_potentials, read_requirements
from pymc_geodesic.model.step import GeodesicWalk
from pymc_geodesic.model.threaded import plan_threaded_run
from pymc_geodesic.model.unconstrained import get_removed_constraints


class ToolHooks(Hooks):
    step_class = GeodesicWalk
    is_placeholder = staticmethod(marketing.is_constraint_record)
    plan_threaded_run = staticmethod(plan_threaded_run)
    build_forward_function = staticmethod(build_constrained_forward)

    def has_constraints(self, model: pm.Model) -> bool:
        marketing.restore_constraints(model)
        return has_declared_constraints(model)

    def check_logp_caller(self, model: pm.Model) -> None:
        if (tool := find_calling_tool()) is not None:
            require_supported_tool(tool)

    def has_only_constraints(self, model: pm.Model) -> bool:
        if removed := get_removed_constraints(model):
            return model.potentials == removed.potentials
        if not self.has_constraints(model):
            return False
        return not find_varying_potentials(model, read_requirements(model))

    def check_predictions(self, call: ForwardCall) -> None:
        if removed := get_removed_constraints(call.model):
            check_predictions(call, removed.requirements)
        if self.has_constraints(call.model):
            check_predictions(call, read_requirements(call.model))

    def check_steps(
        self, model: pm.Model, geodesic_steps: Sequence[Any], initial_points: Sequence[PointType]
    ) -> None:
        """Other steps reject violations, which fails for an equality or an infeasible start."""
        sampled_rvs = {model.values_to_rvs[value] for step in geodesic_steps for value in step.vars}
        for name, term in _find_unassigned_constraints(model, sampled_rvs):
            relations = [part.relation for part in find_term_requirements(term) if part.relation]
            if any(relation.is_equality for relation in relations):
                reason = f"can never move along the equality in {name!r}"
            elif chains := _find_infeasible_chains(term, model, initial_points):
                reason = (
                    f"would start outside {name!r} in chains {chains}, and may never satisfy it"
                )
            else:
                continue
            raise_if_guarded(
                f"The step method {reason}. Omit `step`, so that GeodesicWalk samples those "
                "variables, or run it on `pymc_geodesic.unconstrain(model)`."
            )


def _find_unassigned_constraints(
    model: pm.Model, sampled_rvs: set[Variable]
) -> Iterable[tuple[str, Variable]]:
    """Yield the name and term of each constraint that involves none of ``sampled_rvs``."""
    for rv in filter(is_polytope_uniform, set(model.free_RVs) - sampled_rvs):
        yield rv.name, pm.logp(rv, rv)
    for potential in list_declared_constraints(model):
        for requirement in find_term_requirements(potential):
            involved_rvs, _ = find_direct_inputs(requirement.variable, model)
            if involved_rvs and sampled_rvs.isdisjoint(involved_rvs):
                yield potential.name, requirement.variable


def _find_infeasible_chains(
    term: Variable, model: pm.Model, initial_points: Sequence[PointType]
) -> list[int]:
    """Return the indices of the ``initial_points`` at which the 0/−∞ ``term`` is not 0."""
    graph = lower_xtensors(model.replace_rvs_by_values([term.sum()]))
    return [
        chain
        for chain, point in enumerate(initial_points)
        if evaluate_graph(graph, {value: point[value.name] for value in model.value_vars})[0] != 0
    ]
