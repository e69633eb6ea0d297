"""Convert between arrays of draws and ArviZ traces."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr

from pymc_geodesic.common.arrays import Floats


def make_trace(
    draws: Floats, names: Sequence[Any], stats: dict[str, np.ndarray], attrs: dict[str, Any]
) -> xr.DataTree:
    """Build a trace whose variable ``x`` holds `draws`, shaped (chain, draw, variable).

    `names` labels the variables, and each array in `stats` is shaped (chain, draw).
    """
    coords = {"chain": np.arange(draws.shape[0]), "draw": np.arange(draws.shape[1])}
    attrs = attrs | {"inference_library": "pymc_geodesic"}
    x = (("chain", "draw", "x_dim_0"), draws)
    posterior = xr.Dataset({"x": x}, coords | {"x_dim_0": list(names)}, attrs)
    statistics = {name: (tuple(coords), values) for name, values in stats.items()}
    sample_stats = xr.Dataset(statistics, coords, attrs)
    return xr.DataTree.from_dict({"posterior": posterior, "sample_stats": sample_stats})


def get_draws(idata: Any) -> xr.Dataset | None:
    """Return the posterior of `idata`, or else its prior, or `idata` itself if it is a group.

    The result is None unless that is a dataset with the dimensions ``chain`` and ``draw``.
    """
    group = getattr(idata, "posterior", getattr(idata, "prior", idata))
    group = group.to_dataset() if isinstance(group, xr.DataTree) else group
    has_draws = isinstance(group, xr.Dataset) and {"chain", "draw"} <= set(group.dims)
    return group.transpose("chain", "draw", ...) if has_draws else None
