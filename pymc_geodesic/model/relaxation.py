"""The epigraph reformulation of absolute values, since a mode often lies at a nonsmooth point.

The inequalities ``t >= u`` and ``t >= -u`` replace ``t = |u|``. That changes the distribution, but
not the mode, provided that the density and all slacks are non-increasing in t.
"""

from typing import NamedTuple

import pymc as pm
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pymc_geodesic.model.constraints.region import Region
from pymc_geodesic.model.constraints.relations import Relation
from pymc_geodesic.model.constraints.smoothness import find_nonsmooth_nodes
from pymc_geodesic.model.density.terms import build_natural_terms
from pymc_geodesic.model.graph.evaluation import get_shape
from pymc_geodesic.model.graph.restate import restate_model
from pymc_geodesic.model.graph.traversal import get_op, lower_xtensors, substitute_variables

_TOLERANCE = 1e-7
_PREFIX = "relaxation."


class Relaxation(NamedTuple):
    model: pm.Model
    """The relaxed model, which shares the variables of the original."""
    is_exact: Variable
    """Whether a point is feasible in the original model, and has the same density in both."""


def relax_absolute_values(region: Region) -> Relaxation | None:
    """Relax the absolute values in the density and nonlinear slacks, or return None if none."""
    model, rvs = region.model, region.model.basic_RVs
    (density,) = lower_xtensors([pt.add(pt.zeros(()), *build_natural_terms(region).values())], rvs)
    slacks = [slack.expression for slack in region.nonlinear]
    outputs = [
        node.outputs[0] for node in find_nonsmooth_nodes([density, *slacks], set(model.free_RVs))
    ]
    absolute_values = [output for output in outputs if isinstance(get_op(output), ps.Abs)]
    if not absolute_values:
        return None
    with pm.Model(model=None, check_bounds=model.check_bounds) as new:
        bounds = {
            u: pm.Flat(f"{_PREFIX}{i}", shape=get_shape(u)) for i, u in enumerate(absolute_values)
        }
    unchanged = {rv: rv for rv in rvs}
    (relaxed,) = substitute_variables([density], unchanged | bounds)
    terms = {f"{_PREFIX}density": relaxed - density}
    remainders = region.build_residual_potentials()
    for potential, proven in region.proven.items():
        indicators = substitute_variables(
            [requirement.build_log_indicator() for requirement in proven], unchanged | bounds
        )
        terms[potential.name] = pt.add(remainders[potential.name].sum(), *indicators)
    for output, bound in bounds.items():
        (argument,) = substitute_variables(output.owner.inputs, unchanged | bounds)
        sides = Relation(argument, bound), Relation(-argument, bound)
        terms[f"{bound.name}.epigraph"] = pt.add(
            *(side.build_log_indicator().sum() for side in sides)
        )

    tests = [abs(relaxed - density) <= _TOLERANCE * (1 + abs(density))]
    for slack, relaxed_slack in zip(
        slacks, substitute_variables(slacks, unchanged | bounds), strict=True
    ):
        magnitude = sum(output.max() for output in absolute_values)
        tests.append(pt.all(slack >= pt.minimum(relaxed_slack, 0) - _TOLERANCE * magnitude))
    return Relaxation(restate_model(model, rvs, terms, target_model=new), pt.all(tests))
