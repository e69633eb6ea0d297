"""Copy a model with the data that a trace records, which ``pm.set_data`` may have changed since."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Variable

from pymc_geodesic.common.equality import have_equal_values
from pymc_geodesic.common.errors import INTERNAL_FILE_PREFIXES
from pymc_geodesic.model.copying import copy_model
from pymc_geodesic.model.graph.traversal import find_shared_data


def copy_with_recorded_data(
    model: pm.Model, idata: Any, build_graphs: Callable[[pm.Model], list[Variable]]
) -> pm.Model:
    """Return a copy of ``model`` with the data and the coordinates that ``idata`` records.

    ``model`` is only read. ``build_graphs`` builds, from the copy, the graphs that the caller will
    evaluate. A Python function that contributes to them, such as the ``logp`` of a `CustomDist`,
    may have captured data of ``model`` in its closure. A warning names any that have changed.
    """
    copy = copy_model(model)
    recorded = _read_recorded_data(copy, idata)
    constraint_data = find_shared_data(copy.potentials)
    if missing := [v.name for v in copy.data_vars if v in constraint_data and v not in recorded]:
        warnings.warn(
            f"The trace does not record the data {missing}, so their current values are used. If "
            "they have changed, pass the whole trace, with its `constant_data`, as `idata`.",
            skip_file_prefixes=INTERNAL_FILE_PREFIXES,
        )
    changed = set()
    for data, array in recorded.items():
        if isinstance(data, SharedVariable):
            # ArviZ may store a scalar with an axis of length 1.
            value = np.asarray(array, data.dtype).reshape(array.shape if data.ndim else ())
            if not have_equal_values(value, data.get_value(borrow=True)):
                data.set_value(value)
                changed.add(data.name)
            _set_coordinates(copy, data, array)
    if changed:
        _warn_of_captured_data(
            [data for data in model.data_vars if data.name in changed], build_graphs(copy)
        )
    return copy


def _read_recorded_data(model: pm.Model, idata: Any) -> dict[Variable, xr.DataArray]:
    groups = [getattr(idata, name, None) for name in ("constant_data", "observed_data")]
    constant, observed = ({} if group is None else dict(group.data_vars) for group in groups)
    recorded = {model[name]: array for name, array in constant.items() if name in model.named_vars}
    for rv in model.observed_RVs:
        if rv.name in observed:
            recorded.setdefault(model.rvs_to_values[rv], observed[rv.name])
    return recorded


def _set_coordinates(model: pm.Model, data: SharedVariable, array: xr.DataArray) -> None:
    """Give each resizable dimension of ``data`` the length and the labels it has in ``array``."""
    for dim in model.named_vars_to_dims.get(data.name, ()):
        if dim in array.dims and isinstance(model.dim_lengths[dim], SharedVariable):
            model.set_dim(dim, array.sizes[dim], model.coords[dim] and list(array.get_index(dim)))


def _warn_of_captured_data(changed: list[Variable], graphs: list[Variable]) -> None:
    if captured := [data.name for data in find_shared_data(graphs) if data in changed]:
        warnings.warn(
            f"The data {captured} differ from those in the trace, but their current values are "
            "used, since a function such as a `logp` or a `bounds_fn` reads them from its closure. "
            "Restore them with `pm.set_data`, or pass them as parameters of the distribution.",
            skip_file_prefixes=INTERNAL_FILE_PREFIXES,
        )
