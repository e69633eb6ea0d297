"""Forward sampling under constraints, for `sample_prior_predictive` and PyMC's predictive calls."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pymc as pm
import pytensor
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors

from pymc_geodesic.common.progress import report_progress
from pymc_geodesic.compat.protocol import ForwardCall
from pymc_geodesic.model.constraints.observations import find_direct_inputs
from pymc_geodesic.model.constraints.predictions import is_evaluable
from pymc_geodesic.model.constraints.relations import Requirement
from pymc_geodesic.model.graph.evaluation import get_shape
from pymc_geodesic.model.graph.forward import ForwardFunction
from pymc_geodesic.model.graph.traversal import find_shared_data, restore_dims
from pymc_geodesic.model.libraries.models import get_pymc_model
from pymc_geodesic.model.prior_draws import PriorSampler
from pymc_geodesic.model.prior_model import (
    Requirements,
    build_restricted_prior,
    find_narrowed_variables,
    find_prior_variables,
    find_varying_potentials,
    read_requirements,
    select_prior_terms,
)

_BATCH_SIZE = 500
"""PyMC requests one draw at a time, and by default this many in total."""


def sample_prior_predictive(
    draws: int = 500,
    model: pm.Model | None = None,
    *,
    var_names: Sequence[str] | None = None,
    potentials: Sequence[str] = (),
    random_seed: Any = None,
    progressbar: bool = True,
) -> Any:
    """Draw from the prior predictive distribution, under the constraints in any Potential.

    ``pm.sample_prior_predictive`` also enforces `constrain`. This function additionally handles a
    model whose constraints are all written as Potentials, and can include other Potentials in the
    prior.

    The constrained variables and their hyperparameters are drawn by rejection if its acceptance
    rate is high enough. Otherwise they are drawn by thinned chains of `GeodesicWalk`, with PyMC's
    warnings if those mix poorly. All other variables are drawn conditionally on them.

    Parameters
    ----------
    draws : int, default 500
        The number of draws.
    model : optional
        A model of PyMC, Bambi or pymc-marketing. The default is the model on the context stack.
    var_names : list of str, optional
        The variables to return. The default is all random variables and Deterministics.
    potentials : list of str, optional
        The names of Potentials that belong to the prior in full. Of any other Potential only the
        constraints are used, since it could be a likelihood.
    random_seed : int or numpy.random.Generator, optional
        The seed of the draws.
    progressbar : bool, default True
        Whether to show a line of progress if the call takes long.

    Returns
    -------
    DataTree
        A trace with the groups ``prior`` and ``prior_predictive``.

    Raises
    ------
    ValueError
        If ``draws`` is not a positive integer, ``var_names`` or ``potentials`` has an unknown name,
        or a constraint on the prior depends on an observed variable.

    Examples
    --------
    >>> with pm.Model():
    ...     x = pm.Normal("x")
    ...     pm.Potential("positive", pt.switch(x >= 0, 0, -np.inf))
    ...     idata = sample_prior_predictive(100, random_seed=1)
    >>> bool(idata.prior["x"].min() >= 0)
    True
    """
    model = get_pymc_model(model)
    if not isinstance(draws, int | np.integer) or draws < 1:
        raise ValueError(f"draws must be a positive integer, not {draws!r}.")
    outputs = _select_outputs(model, var_names)
    rng, requirements = np.random.default_rng(random_seed), read_requirements(model)
    terms = _select_imposed_terms(model, requirements, potentials, set(model.basic_RVs), {})
    varying = find_varying_potentials(model, requirements)
    if ignored := [name for name in varying if name not in potentials]:
        warnings.warn(
            f"The Potentials {ignored} are not only constraints, and their other terms are omitted "
            f"from the prior. To include them, pass potentials={ignored}.",
            UserWarning,
            stacklevel=2,
        )
    with report_progress("Drawing from the constrained prior", progressbar):
        prior = build_restricted_prior(model, terms, find_narrowed_variables(model))
        rows = PriorSampler(prior, rng, has_only_constraints=not potentials).draw(draws)
        forward = ForwardFunction([model[rv.name] for rv in prior.free_RVs], outputs, rng)
    columns = zip(outputs, zip(*(forward(*row) for row in rows), strict=True), strict=True)
    return pm.to_inference_data(prior={v.name: np.stack(c) for v, c in columns}, model=model)


def _select_outputs(model: pm.Model, var_names: Sequence[str] | None) -> list[Variable]:
    available = {variable.name: variable for variable in model.basic_RVs + model.deterministics}
    if unknown := [name for name in var_names or () if name not in available]:
        raise ValueError(
            f"The model has no random variable or Deterministic named {unknown}. Remove them from "
            "`var_names`."
        )
    return [available[name] for name in var_names or available]


def build_constrained_forward(
    call: ForwardCall,
) -> tuple[list[Variable], Callable[..., list[Any]]] | None:
    """Return the variables that ``call`` reads from a trace, and a function of them for one draw.

    The result is None if no constraint restricts the resampled variables.
    """
    model, outputs, requirements = call.model, call.outputs, read_requirements(call.model)
    from_trace, redrawn = call.plan([*outputs, *select_prior_terms(requirements, ()).values()])
    first_draw = {v: np.asarray(call.points[0][v.name], v.dtype) for v in from_trace}
    terms = _select_imposed_terms(model, requirements, (), redrawn, first_draw)
    narrowed = [rv for rv in find_narrowed_variables(model) if rv in redrawn]
    if not (terms or narrowed):
        return None
    parents = set(ancestors([*terms.values(), *narrowed], from_trace))
    nodes = {rv.owner for rv in parents.intersection(model.basic_RVs).difference(from_trace)}
    given = [variable for variable in from_trace if variable in parents or variable.owner in nodes]
    prior_variables = find_prior_variables(model, [*terms.values(), *narrowed], given)
    rng = np.random.default_rng(call.seed)
    forward = ForwardFunction([*from_trace, *prior_variables], outputs, rng)
    data: dict[str, Any] = {}

    def generate_rows() -> Iterator[Sequence[Any]]:
        replacements = {variable: restore_dims(variable, data[variable.name]) for variable in given}
        sampler = PriorSampler(build_restricted_prior(model, terms, narrowed, replacements), rng)
        while True:
            yield from [sampler.draw_one()] if given else sampler.draw(_BATCH_SIZE)

    def draw_outputs(**point: Any) -> list[Any]:
        for variable in given:
            value = np.asarray(point[variable.name], variable.dtype)
            if variable.name not in data:
                data[variable.name] = pytensor.shared(value, variable.name, shape=value.shape)
            data[variable.name].set_value(value)
        return forward(*(point[variable.name] for variable in from_trace), *next(stream))

    stream = generate_rows()
    return from_trace, draw_outputs


def _select_imposed_terms(
    model: pm.Model,
    requirements: Requirements,
    included: Sequence[str],
    redrawn: set[Variable],
    first_draw: Mapping[Variable, Any],
) -> dict[str, Variable]:
    """Return the terms that restrict the ``redrawn`` variables, given those in ``first_draw``."""
    names = {part.variable: term.name for term, parts in requirements.items() for part in parts}

    def is_imposed(requirement: Requirement) -> bool:
        graph = requirement.variable
        free, observed = find_direct_inputs(graph, model)
        # A relation has only observed variables if `pm.observe` was called after `constrain`.
        if redrawn.intersection(free or observed).isdisjoint(ancestors([graph], first_draw)):
            return False
        if not find_shared_data([graph]):
            return True
        # Only shapes matter. Unrestricted draws could fail on a parameter outside its support.
        inputs = [rv for rv in (*free, *observed) if rv not in first_draw]
        placeholders = {rv: np.zeros(get_shape(rv), rv.dtype) for rv in inputs}
        if is_evaluable(graph, {**placeholders, **first_draw}):
            return True
        problem = (
            f"The shapes or indices in constraint {names[graph]!r} do not fit the current data"
        )
        if not first_draw:
            raise ValueError(
                f"{problem}, so the prior is undefined. Restore the data, or pass `observed=True` "
                "to `constrain` if it is a datum about the fitted rows."
            )
        warnings.warn(f"{problem}, so it does not restrict these predictions.", stacklevel=2)
        return False

    return select_prior_terms(requirements, included, is_imposed)
