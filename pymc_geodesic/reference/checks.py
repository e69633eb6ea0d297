"""Validation of the array arguments of `Geometry` and `Geodesic`."""

import numpy as np
from numpy.typing import ArrayLike

from pymc_geodesic.common.arrays import Floats


def validate_array(values: ArrayLike, name: str, shape: tuple[int, ...]) -> Floats:
    """Return a float copy of the argument `name`, which must be finite and have `shape`."""
    array = np.array(values, dtype=float)
    if array.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, not {array.shape}.")
    if not np.isfinite(array).all():
        raise ValueError(f"{name} contains NaN or infinity.")
    return array
