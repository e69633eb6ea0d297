"""Build a new PyMC model from parts of another."""

from collections.abc import Collection, Mapping

import pymc as pm
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors

from pymc_geodesic.model.graph.joint import replace_joint_outputs
from pymc_geodesic.model.graph.traversal import restore_dims, sort_nodes, substitute_variables


def restate_model(
    model: pm.Model,
    variables: Collection[Variable],
    potentials: Mapping[str, Variable],
    replacements: Mapping[Variable, Variable] | None = None,
    target_model: pm.Model | None = None,
    unobserved: Collection[Variable] = (),
) -> pm.Model:
    """Build a model of ``variables`` (random variables, Deterministics, data) and ``potentials``.

    A random variable that ``replacements`` maps to a tensor becomes a Deterministic. Subgraphs that
    depend on no replacement are shared with ``model``, so ``pm.set_data`` updates both models
    unless the data are replaced. Unlike PyMC's model copies, the result keeps initial values. The
    observed variables in ``unobserved`` become free, with no transform. The variables are added to
    `target_model` if it is given, and otherwise to a new model.
    """
    new_model = (
        pm.Model(model=None, check_bounds=model.check_bounds)
        if target_model is None
        else target_model
    )
    replacements = dict(replacements or {})
    included = [variable for variable in model.named_vars.values() if variable in variables]
    replaced_rvs = {rv for rv in model.free_RVs if rv in replacements and rv in variables}
    replacements |= {rv: restore_dims(rv, replacements[rv].copy()) for rv in replaced_rvs}
    _replace_siblings(model, replaced_rvs, replacements)
    values = [model.rvs_to_values[rv] for rv in included if rv in model.rvs_to_values]
    sources = [*included, *values, *model.dim_lengths.values(), *potentials.values()]
    copies = dict(zip(sources, substitute_variables(sources, replacements), strict=True))

    for dim, length in model.dim_lengths.items():
        new_model.add_coord(dim, model.coords.get(dim), length=copies[length])
    for variable in included:
        copy = copies[variable]
        copy.name = variable.name
        if variable in unobserved:
            new_model.create_value_var(copy, transform=None, default_transform=None)
            new_model.free_RVs.append(copy)
            new_model.rvs_to_initial_values[copy] = None
        elif variable in model.rvs_to_values and variable not in replaced_rvs:
            transform, value = model.rvs_to_transforms[variable], model.rvs_to_values[variable]
            new_model.create_value_var(
                copy, transform=transform, default_transform=None, value_var=copies[value]
            )
            if variable in model.observed_RVs:
                new_model.observed_RVs.append(copy)
            else:
                new_model.free_RVs.append(copy)
                new_model.rvs_to_initial_values[copy] = model.rvs_to_initial_values[variable]
        else:
            (
                new_model.data_vars if variable in model.data_vars else new_model.deterministics
            ).append(copy)
        new_model.add_named_variable(copy, model.named_vars_to_dims.get(variable.name))
    for name, term in potentials.items():
        pm.Potential(name, copies[term].copy(), model=new_model)
    return new_model


def _replace_siblings(
    model: pm.Model, replaced_rvs: set[Variable], replacements: dict[Variable, Variable]
) -> None:
    """Add to ``replacements`` each variable that is drawn jointly with one of ``replaced_rvs``."""
    nodes = {rv.owner for rv in replaced_rvs}
    for node in sort_nodes(model.basic_RVs):
        rvs = [output for output in node.outputs if output in model.rvs_to_values]
        if node in nodes and not replaced_rvs.issuperset(rvs):
            # Storing these copies keeps each upstream random variable from being copied twice.
            upstream = list(ancestors(node.inputs, replacements))
            replacements |= zip(upstream, substitute_variables(upstream, replacements), strict=True)
            inputs = [replacements[parent] for parent in node.inputs]
            replacements |= replace_joint_outputs(rvs, inputs, replacements)
