"""Constraints on a Bambi model's parameters, as Bambi reports them.

Bambi samples the intercept at the predictors' means, and reports it at predictors of zero. It also
orders some axes differently in its traces, and builds a new PyMC model after every change.
"""

from copy import copy
from dataclasses import dataclass, replace
from functools import cache, partial
from inspect import signature
from typing import Any
from weakref import WeakKeyDictionary, ref

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import xarray as xr
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors

from pymc_geodesic.model.constraints.predictions import require_feasible_predictions
from pymc_geodesic.model.constraints.reading import list_declared_constraints
from pymc_geodesic.model.constraints.relations import find_term_requirements
from pymc_geodesic.model.graph.evaluation import evaluate_for_each, get_shape
from pymc_geodesic.model.graph.restate import restate_model
from pymc_geodesic.model.graph.traversal import substitute_variables
from pymc_geodesic.model.libraries.models import Parameters, Statement, get_pymc_model

_OFFSET_SUFFIX = "_offset"
_OBSERVATION_DIM = "__obs__"
_BAMBI_MODELS: WeakKeyDictionary[pm.Model, Any] = WeakKeyDictionary()


@dataclass
class _ConstraintPotential:
    """An element of Bambi's ``potentials``, which it calls at the end of every build."""

    bambi_model: Any
    statement: Statement

    def __call__(self) -> Variable:
        model = self.bambi_model.backend.model
        self.statement.add_to(model, _build_parameters(self.bambi_model))
        _BAMBI_MODELS[model] = ref(self.bambi_model)
        # Bambi chooses the name of the returned term, so the constraint is added separately.
        return pt.zeros(())


def get_bambi_model(model: Any) -> Any:
    """Return the Bambi model that built the constrained PyMC ``model``, or else ``model``."""
    owner = (
        _BAMBI_MODELS[model]() if isinstance(model, pm.Model) and model in _BAMBI_MODELS else None
    )
    return model if owner is None else owner


def is_bambi_trace(posterior: xr.Dataset | None) -> bool:
    return posterior is not None and posterior.attrs.get("modeling_interface") == "bambi"


def constrain_bambi(statement: Statement, bambi_model: Any) -> Variable:
    """Add ``statement`` to every build of ``bambi_model``, which is left unchanged on an error."""
    name = statement.name
    if not statement.is_reusable:
        raise TypeError(
            "A Bambi model is rebuilt after every change, so give a function of its parameters as "
            f'`relations`: constrain("{name}", lambda p: [p["x"] >= 0], model=model).'
        )
    original_attributes = dict(vars(bambi_model))
    bambi_model.potentials = [
        *(bambi_model.potentials or ()),
        ((), _ConstraintPotential(bambi_model, statement)),
    ]
    try:
        bambi_model.build()
    except BaseException:
        vars(bambi_model).update(original_attributes)
        raise
    bambi_model.prior_predictive = partial(_sample_prior_predictive, bambi_model)
    bambi_model.predict = partial(_predict_with_check, bambi_model)
    return bambi_model.backend.model[name]


def read_bambi_parameters(bambi_model: Any) -> tuple[pm.Model, Parameters]:
    """Return the PyMC model and its reported parameters. An unbuilt model is built as a copy."""
    if not bambi_model.built:
        bambi_model = copy(bambi_model)
        bambi_model.potentials = [
            (names, replace(function, bambi_model=bambi_model))
            if isinstance(function, _ConstraintPotential)
            else (names, function)
            for names, function in bambi_model.potentials or ()
        ]
    return get_pymc_model(bambi_model), _build_parameters(bambi_model)


def _build_parameters(bambi_model: Any) -> Parameters:
    model = bambi_model.backend.model
    reported_dims = {
        name: [dims[axis] for axis in _get_reported_axes(model, name)]
        for name, dims in model.named_vars_to_dims.items()
    }
    return Parameters(build_reported_tensors(bambi_model), reported_dims, model.coords)


def build_reported_tensors(bambi_model: Any) -> dict[str, Variable]:
    """Return the tensor of each parameter by name, as Bambi reports it."""
    model = bambi_model.backend.model
    tensors = {variable.name: variable for variable in model.free_RVs + model.deterministics}
    tensors |= {
        name: model[name] - shift for name, shift in _build_intercept_shifts(bambi_model).items()
    }
    return {
        name: tensor.dimshuffle(_get_reported_axes(model, name)) if tensor.ndim > 1 else tensor
        for name, tensor in tensors.items()
    }


def build_reported_model(bambi_model: Any) -> pm.Model:
    """Return a model with the same constraints and the variables of Bambi's trace as free RVs."""
    model = get_pymc_model(bambi_model)
    effects, reported = _list_noncentred_effects(model), restate_model(model, (), {})
    offsets = [model[name + _OFFSET_SUFFIX] for name in effects]
    trace_variables = [rv for rv in model.free_RVs if rv not in offsets]
    trace_variables += [model[name] for name in effects]
    replacements = {}
    for variable in trace_variables:
        axes, shape = _get_reported_axes(model, variable.name), get_shape(variable)
        dims = model.named_vars_to_dims.get(variable.name)
        with reported:
            reported_rv = pm.Flat(
                variable.name,
                dims=[dims[axis] for axis in axes] if dims else None,
                shape=[shape[axis] for axis in axes],
            )
        replacements[variable] = reported_rv.dimshuffle(np.argsort(axes).tolist())
    for name, offset in zip(effects, offsets, strict=True):
        (scale,) = substitute_variables([model[_get_scale_name(model, name)]], replacements)
        replacements[offset] = replacements[model[name]] / scale
    for name, shift in _build_intercept_shifts(bambi_model).items():
        replacements[model[name]] += substitute_variables([shift], replacements)[0]
    for term in list_declared_constraints(model):
        pm.Potential(term.name, substitute_variables([term], replacements)[0], model=reported)
    return reported


def convert_to_sampled(bambi_model: Any, posterior: xr.Dataset) -> xr.Dataset:
    """Convert ``posterior``, as Bambi reports it, to draws of the PyMC model's variables."""
    model = get_pymc_model(bambi_model)
    posterior = posterior.copy()
    for name in _list_noncentred_effects(model):
        posterior[name + _OFFSET_SUFFIX] = posterior[name] / posterior[_get_scale_name(model, name)]
    for name, dims in model.named_vars_to_dims.items():
        if name in posterior:
            posterior[name] = posterior[name].transpose("chain", "draw", *dims)
    for name, shift in _build_intercept_shifts(bambi_model).items():
        posterior[name] = posterior[name] + _evaluate_at_draws(shift, model, posterior)
    return posterior


def _sample_prior_predictive(
    bambi_model: Any, draws: int = 500, var_names: Any = None, *args: Any, **kwargs: Any
) -> Any:
    """Run Bambi's ``prior_predictive``, and report the constrained intercepts as ``fit`` does."""
    model = get_pymc_model(bambi_model)
    shifts = {
        name: shift
        for name, shift in _build_intercept_shifts(bambi_model).items()
        if var_names is None or name in var_names
    }
    required_names = [rv.name for rv in _find_free_inputs(list(shifts.values()), model)]
    extra_names = (
        [] if var_names is None else [name for name in required_names if name not in var_names]
    )
    requested_names = None if var_names is None else [*var_names, *extra_names]
    idata = type(bambi_model).prior_predictive(bambi_model, draws, requested_names, *args, **kwargs)
    for name, shift in shifts.items():
        idata.prior[name].values[...] -= _evaluate_at_draws(shift, model, idata.prior)
    for name in extra_names:
        del idata.prior[name]
    return idata


def _predict_with_check(bambi_model: Any, idata: Any, *args: Any, **kwargs: Any) -> Any:
    """Run Bambi's ``predict``, which computes with NumPy, and check constraints at new data."""
    result = type(bambi_model).predict(bambi_model, idata, *args, **kwargs)
    call = signature(type(bambi_model).predict).bind(bambi_model, idata, *args, **kwargs)
    if call.arguments.get("data") is None:
        return result
    model, predicted = get_pymc_model(bambi_model), idata if result is None else result
    row_variables = [
        variable
        for variable in model.deterministics
        if _OBSERVATION_DIM in model.named_vars_to_dims.get(variable.name, ())
    ]

    @cache
    def convert_posterior() -> xr.Dataset:
        return convert_to_sampled(bambi_model, predicted.posterior.to_dataset())

    for term in list_declared_constraints(model):
        for requirement in find_term_requirements(term):
            parents = set(ancestors([requirement.variable], [*row_variables, *model.free_RVs]))
            fitted_shapes = {
                variable: get_shape(variable) for variable in row_variables if variable in parents
            }
            if fitted_shapes and not requirement.is_observed:
                posterior = convert_posterior()
                inputs = [*fitted_shapes, *parents.intersection(model.free_RVs)]
                draws = {
                    variable: np.concatenate(posterior[variable.name].values) for variable in inputs
                }
                require_feasible_predictions(term.name, requirement, draws, fitted_shapes, model)
    return result


def _build_intercept_shifts(bambi_model: Any) -> dict[str, Variable]:
    """Return the tensor that Bambi subtracts from each centred intercept, by its name."""
    model, shifts = bambi_model.backend.model, {}
    for backend_component in bambi_model.backend.distributional_components.values():
        if (design := backend_component.design_matrix_without_intercept) is not None:
            intercept = model[_get_term_name(backend_component.component.intercept_term)]
            terms = [
                model[_get_term_name(term)]
                for term in backend_component.component.common_terms.values()
            ]
            rows = [pt.atleast_Nd(term, n=intercept.ndim + 1) for term in terms]
            shifts[intercept.name] = pt.dot(design.mean(0), pt.concatenate(rows))
    return shifts


def _get_term_name(term: Any) -> str:
    return term.alias or term.name


def _get_reported_axes(model: pm.Model, name: str) -> list[int]:
    """Return the permutation of the axes of variable ``name`` in Bambi's traces.

    Those follow the order of the model's coordinates, but with group dimensions last.
    """
    dims, dim_order = model.named_vars_to_dims.get(name), list(model.coords)
    if not dims:
        return list(range(model[name].ndim))
    sort_keys = [(dim.endswith("__factor_dim"), dim_order.index(dim)) for dim in dims]
    return sorted(range(len(dims)), key=sort_keys.__getitem__)


def _list_noncentred_effects(model: pm.Model) -> list[str]:
    """Return the names of the group effects that are not centred."""
    return [effect.name for effect in model.deterministics if effect.name + _OFFSET_SUFFIX in model]


def _get_scale_name(model: pm.Model, effect: str) -> str:
    """Return the name of the ``sigma`` of a group ``effect``, which may have an alias."""
    parents = ancestors(model[effect].owner.inputs, [*model.free_RVs, *model.deterministics])
    names = [parent.name for parent in parents if parent.name in model.named_vars]
    return next(name for name in names if name != effect + _OFFSET_SUFFIX)


def _find_free_inputs(graphs: list[Variable], model: pm.Model) -> list[Variable]:
    leaves = set(ancestors(graphs, model.free_RVs))
    return [rv for rv in model.free_RVs if rv in leaves]


def _evaluate_at_draws(graph: Variable, model: pm.Model, draws: Any) -> Any:
    """Evaluate ``graph`` at each of the ``draws``, with chain and draw as leading axes."""
    sample_shape = draws.sizes["chain"], draws.sizes["draw"]
    input_draws = {
        rv: np.concatenate(draws[rv.name].values) for rv in _find_free_inputs([graph], model)
    }
    values = evaluate_for_each(graph, input_draws)
    return values.reshape(*sample_shape, *values.shape[1:])
