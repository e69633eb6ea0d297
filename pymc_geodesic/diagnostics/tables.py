"""The slacks of a trace, its summary table, and its distance from each inequality."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pymc_geodesic.common.arrays import Floats
from pymc_geodesic.common.progress import report_progress
from pymc_geodesic.diagnostics.display import Table
from pymc_geodesic.diagnostics.domain import Source
from pymc_geodesic.diagnostics.quantities import Quantities, read_trace
from pymc_geodesic.diagnostics.statistics import describe_quantities, is_constant_column
from pymc_geodesic.model import Slack
from pymc_geodesic.model.constraints.slacks import NamedArray

# The ratio of mean to standard deviation is 1 for an exponential slack, 1.32 for a half-normal
# one, and 1.73 for a uniform one.
_PRESSED_DISTANCE = 1.5
_CLEAR_DISTANCE = 3.0


@report_progress("Evaluating the slacks")
def slacks(idata: Any, model: Source = None) -> Any:
    """Evaluate the slacks of the inequalities at each draw, as a trace for any ArviZ function.

    The slack of ``left <= right`` is ``right - left``. Elements that the constraints fix, or whose
    bound is infinite, are omitted.

    Parameters
    ----------
    idata : DataTree or Dataset
        A trace from ``pm.sample`` or `Polytope.sample`, or one of its groups.
    model : pm.Model or Polytope, optional
        The model or polytope that was sampled. The default is the model on the context stack. A
        model is not modified: a copy of it receives the data that ``idata`` records.

    Returns
    -------
    DataTree
        The slacks as the group ``posterior``, and the ``sample_stats`` of ``idata``.

    Raises
    ------
    ValueError
        If no slack can vary, or the draws do not match the variables and constraints of ``model``.

    Examples
    --------
    >>> triangle = Polytope([1, 1], 1, lb=0, names=["a", "b"])
    >>> idata = triangle.sample(1000, random_seed=1, progressbar=False)
    >>> list(slacks(idata, triangle).posterior.data_vars)
    ['inequalities', 'lower']
    """
    trace = read_trace(idata, model)
    arrays = {
        slack.name: _build_data_array(slack, trace.compute_slack(slack))
        for slack in trace.list_inequalities()
    }
    posterior = xr.Dataset(
        {name: array for name, array in arrays.items() if array.size},
        {name: trace.posterior[name].values for name in ("chain", "draw")},
    )
    if not posterior.data_vars:
        raise ValueError("`model` has no inequality whose slack is finite and can vary.")
    if (stats := getattr(idata, "sample_stats", None)) is None:
        return xr.DataTree.from_dict({"posterior": posterior})
    groups = {"posterior": posterior, "sample_stats": xr.Dataset(dict(stats.data_vars))}
    return xr.DataTree.from_dict(groups)


def _build_data_array(slack: NamedArray, quantities: Quantities) -> xr.DataArray:
    dims = [dim or f"{slack.name}_dim_{axis}" for axis, dim in enumerate(slack.dims)]
    draws = quantities.draws
    coords: list[Sequence[object]] = [list(labels) for labels in slack.coords]
    if quantities.is_fixed.any():
        # The remaining elements do not span the model's dimensions, so they get a new dimension.
        varying = quantities[~quantities.is_fixed]
        elements = [label[len(slack.name) + 1 : -1] for label in varying.labels]
        draws, dims, coords = varying.draws, [f"{slack.name}_entry"], [elements]
    return xr.DataArray(
        draws.reshape(*draws.shape[:2], *map(len, coords)),
        {dim: pd.Index(c, tupleize_cols=False) for dim, c in zip(dims, coords, strict=True)},
        ["chain", "draw", *dims],
    )


@report_progress("Summarising the draws")
def summary(
    idata: Any, model: Source = None, *, var_names: str | Sequence[str] | None = None
) -> pd.DataFrame:
    """Tabulate estimates and convergence statistics of the variables and the slacks.

    A slack has a row if it can vary and depends on several coordinates.

    Parameters
    ----------
    idata : DataTree or Dataset
        A trace from ``pm.sample`` or `Polytope.sample`, or one of its groups.
    model : pm.Model or Polytope, optional
        The model or polytope that was sampled. The default is the model on the context stack. A
        model is not modified: a copy of it receives the data that ``idata`` records.
    var_names : str or list of str, optional
        The variables to summarise. If it is given, the table has no slacks.

    Returns
    -------
    pandas.DataFrame
        The columns are ``mean``, ``sd``, ``5%``, ``95%``, ``mcse_mean``, ``ess_bulk``,
        ``ess_tail``, ``r_hat`` and ``status``. The status is "ok", "low ESS", "high R-hat", "stuck"
        (constant although not fixed), "fixed" (by the constraints), or for a Deterministic
        "constant" or "not finite". A fixed or constant row has no Monte Carlo error, so its ESS is
        infinite and its R-hat is 1.

    Raises
    ------
    ValueError
        If ``var_names`` has an unknown name, a chain has fewer than 8 draws, or the draws do not
        match the variables and constraints of ``model``.

    Examples
    --------
    >>> triangle = Polytope([1, 1], 1, lb=0, names=["a", "b"])
    >>> idata = triangle.sample(1000, random_seed=1, progressbar=False)
    >>> list(summary(idata, triangle).index)
    ['a', 'b', 'slack of inequalities[A_ub[0]]']
    """
    trace = read_trace(idata, model)
    names = trace.names
    if var_names is not None:
        requested = [var_names] if isinstance(var_names, str) else list(var_names)
        if not requested or not set(requested) <= set(names):
            raise ValueError(f"var_names must be among {names}, and is {requested}.")
        names = requested
    free_names = trace.domain.variables
    tables = [
        describe_quantities(trace.read_variable(name), are_derived=name not in free_names)
        for name in names
    ]
    if var_names is None:
        tables += map(describe_quantities, trace.compute_joint_slacks())
    return Table(pd.concat(tables))


@report_progress("Evaluating the slacks")
def pressed_constraints(idata: Any, model: Source = None) -> pd.DataFrame:
    """Tabulate the distance of the draws from each inequality's boundary, in ascending order.

    Parameters
    ----------
    idata : DataTree or Dataset
        A trace from ``pm.sample`` or `Polytope.sample`, or one of its groups.
    model : pm.Model or Polytope, optional
        The model or polytope that was sampled. The default is the model on the context stack. A
        model is not modified: a copy of it receives the data that ``idata`` records.

    Returns
    -------
    pandas.DataFrame
        Each slack's ``mean``, ``sd``, ``min``, ``distance`` (``mean / sd``) and ``status``. The
        status is "pressed" for a distance below 1.5, where the density is highest at the boundary,
        "near" below 3, and "clear" otherwise. It is "always tight" for an inequality that holds
        with equality on the whole set, and "stuck" for a slack that is constant although not fixed.

    Raises
    ------
    ValueError
        If there is no finite inequality, or the draws do not match the variables and constraints
        of ``model``.

    Examples
    --------
    >>> triangle = Polytope([1, 1], 1, lb=0, names=["a", "b"])
    >>> idata = triangle.sample(1000, random_seed=1, progressbar=False)
    >>> pressed_constraints(idata, triangle).columns.tolist()
    ['mean', 'sd', 'min', 'distance', 'status']
    """
    trace = read_trace(idata, model)
    tables = []
    for slack in trace.list_inequalities():
        quantities = trace.compute_slack(slack)
        is_bounded = np.isfinite(quantities.draws[0, 0])
        bounds = (
            slack.form.offset.ravel() if isinstance(slack, Slack) else np.zeros(len(is_bounded))
        )
        tables.append(_tabulate_distances(quantities[is_bounded], np.abs(bounds[is_bounded])))
    if not sum(map(len, tables)):
        raise ValueError("`model` has no inequalities with a finite bound.")
    return Table(pd.concat(tables)).sort_values("distance", kind="stable")


def _tabulate_distances(quantities: Quantities, bound_magnitudes: Floats) -> pd.DataFrame:
    draws, is_fixed = quantities.draws, quantities.is_fixed
    mean, sd, minimum = (reduce(draws, axis=(0, 1)) for reduce in (np.mean, np.std, np.min))
    # All variation in a fixed slack is round-off, so `sd` measures the precision of its value.
    is_tight = is_fixed & (mean <= 10 * sd + 1e-12 * bound_magnitudes + 1e-100)
    is_stuck = ~is_fixed & is_constant_column(draws)
    mean[is_tight] = minimum[is_tight] = sd[is_fixed | is_stuck] = 0.0
    distance = np.divide(mean, sd, out=np.where(is_tight, 0.0, np.inf), where=sd > 0)
    status = np.select(
        [is_tight, is_stuck, distance < _PRESSED_DISTANCE, distance < _CLEAR_DISTANCE],
        ["always tight", "stuck", "pressed", "near"],
        "clear",
    )
    columns = {"mean": mean, "sd": sd, "min": minimum, "distance": distance, "status": status}
    return pd.DataFrame(columns, quantities.labels)
