"""Copies of a PyMC model that share no mutable state with it."""

from copy import deepcopy

import pymc as pm
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import graph_inputs

from pymc_geodesic.model.graph.restate import restate_model
from pymc_geodesic.model.graph.traversal import substitute_variables


def copy_model(model: pm.Model) -> pm.Model:
    """Return an equivalent model with its own data, dimension lengths and random generators.

    Unlike ``model.copy()``, it accepts a model with initial values, and keeps them.
    """
    variables = {*model.basic_RVs, *model.deterministics, *model.data_vars}
    potentials = {potential.name: potential for potential in model.potentials}
    replacements = copy_shared_variables(model)
    copy = restate_model(model, variables, potentials, replacements)
    replacements |= {variable: copy[variable.name] for variable in variables}
    for rv, initval in list(copy.rvs_to_initial_values.items()):
        if isinstance(initval, Variable):
            (copy.rvs_to_initial_values[rv],) = substitute_variables([initval], replacements)
    return copy


def copy_shared_variables(model: pm.Model) -> dict[Variable, Variable]:
    """Map each shared variable in the graphs of ``model`` to a deep copy of it."""
    graphs = [
        *model.basic_RVs,
        *model.deterministics,
        *model.data_vars,
        *model.potentials,
        *model.rvs_to_values.values(),
        *model.dim_lengths.values(),
    ]
    return {
        leaf: _copy_shared_variable(leaf)
        for leaf in graph_inputs(graphs)
        if isinstance(leaf, SharedVariable)
    }


def _copy_shared_variable(shared: SharedVariable) -> SharedVariable:
    value = deepcopy(shared.get_value(borrow=True))
    return type(shared)(type=shared.type, value=value, strict=None, name=shared.name)
