"""Read a user's trace as draws of the flattened vector x, and validate it against the model."""

from typing import Any

import numpy as np
import pymc as pm
import xarray as xr

from pymc_geodesic.common.arrays import Floats
from pymc_geodesic.diagnostics.recorded_data import copy_with_recorded_data
from pymc_geodesic.model.graph.evaluation import evaluate_for_each, evaluate_graph, get_shape
from pymc_geodesic.model.graph.traversal import lower_xtensors, to_tensor
from pymc_geodesic.model.libraries.bambi import convert_to_sampled, get_bambi_model, is_bambi_trace
from pymc_geodesic.model.libraries.models import get_pymc_model, is_from_package
from pymc_geodesic.model.problem import Problem
from pymc_geodesic.sampling.convergence import assess_convergence
from pymc_geodesic.sampling.feasibility import Feasibility
from pymc_geodesic.sampling.traces import get_draws

_MAX_R_HAT, _MIN_ESS = 1.05, 100
_MAX_DRAWS = 2500
"""A chain with more draws is thinned to this many or fewer."""
_ADVICE = "Pass the model that was sampled as `model`."


def read_model_and_posterior(idata: Any, source: Any) -> tuple[pm.Model, xr.Dataset]:
    """Return a copy of the PyMC model with the data of ``idata``, and its free variables' draws."""
    posterior = get_draws(idata) if hasattr(idata, "posterior") else None
    if posterior is None:
        raise TypeError(f"idata must be a trace with a posterior, not a {type(idata).__name__}.")
    source = get_bambi_model(source) if is_bambi_trace(posterior) else source
    model = get_pymc_model(source).root
    model = copy_with_recorded_data(model, idata, lambda copy: [copy.logp()])
    _require_same_observations(model, idata)
    posterior = posterior.isel(draw=slice(None, None, -(-posterior.sizes["draw"] // _MAX_DRAWS)))
    try:
        if is_from_package("bambi", source) and is_bambi_trace(posterior):
            posterior = convert_to_sampled(source, posterior)
        posterior = posterior[[rv.name for rv in model.free_RVs]]
    except KeyError as error:
        raise ValueError(f"The trace lacks the free variable {error}. {_ADVICE}") from None
    return model, posterior


def read_draws(problem: Problem, posterior: xr.Dataset) -> Floats:
    """Return ``posterior`` as draws of x, with shape (chain, draw, coordinate).

    Raise `ValueError` if they have another shape, are infeasible, or have not converged.
    """
    region, model = problem.region, problem.model
    draws = {rv: np.concatenate(posterior[rv.name].values) for rv in model.free_RVs}
    for rv, values in draws.items():
        if values.shape[1:] != get_shape(rv):
            raise ValueError(
                f"{rv.name!r} has shape {values.shape[1:]} in the trace, and {get_shape(rv)} in "
                f"the model. {_ADVICE}"
            )
    parts = []
    for rv in region.variables:
        values, transform = draws[rv], model.rvs_to_transforms[rv]
        if transform is not None and rv not in region.natural:
            values = evaluate_for_each(to_tensor(transform.forward(rv, *rv.owner.inputs)), draws)
        parts.append(values.reshape(len(values), -1))
    x = np.concatenate(parts, axis=1, dtype=np.float64)
    # A trace may be in single precision.
    feasibility = Feasibility(region.constraints, problem.reduced, 1e-5)
    if not np.isfinite(x).all() or np.any(feasibility.find_violations(x) >= 0):
        raise ValueError(f"The trace has draws outside this model's constraints. {_ADVICE}")
    x = x.reshape(posterior.sizes["chain"], posterior.sizes["draw"], -1)
    convergence = assess_convergence(x, np.unique(problem.reduced.restriction.indices))
    if problem.reduced.dim and not (
        convergence.r_hat <= _MAX_R_HAT and _MIN_ESS <= convergence.ess < np.inf
    ):
        raise ValueError(
            f"The trace has not converged: its maximum R-hat is {convergence.r_hat:.2f} and its "
            f"minimum ESS is {convergence.ess:.0f}, where the limits are {_MAX_R_HAT} and "
            f"{_MIN_ESS}. Sample with more `draws`."
        )
    return x


def _require_same_observations(model: pm.Model, idata: Any) -> None:
    recorded = getattr(idata, "observed_data", {})
    for rv in model.observed_RVs:
        if rv.name in recorded:
            (data,) = evaluate_graph(lower_xtensors([to_tensor(model.rvs_to_values[rv])]))
            expected = np.ravel(recorded[rv.name])
            if expected.size != np.size(data) or not np.allclose(
                expected, np.ravel(data), 1e-6, 0, True
            ):
                raise ValueError(f"The trace has other observations of {rv.name!r}. {_ADVICE}")
