"""Build traces from given draws, so that diagnostics are tested without a sampler."""

import numpy as np
import xarray as xr

SAMPLE_SHAPE = (4, 1000)


def build_trace(coords=None, dims=None, diverging=None, **draws):
    def list_dims(name, values):
        default = [f"{name}_dim_{axis}" for axis in range(np.ndim(values) - 2)]
        return ["chain", "draw", *(dims or {}).get(name, default)]

    posterior = xr.Dataset({name: (list_dims(name, v), v) for name, v in draws.items()}, coords)
    if diverging is None:
        return build_tree(posterior=posterior)
    stats = xr.Dataset({"diverging": (("chain", "draw"), diverging)})
    return build_tree(posterior=posterior, sample_stats=stats)


def build_tree(**groups):
    return xr.DataTree.from_dict(groups)
