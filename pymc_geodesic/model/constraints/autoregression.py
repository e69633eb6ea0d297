"""`is_stationary`: the relation that an AR or VAR model is stationary."""

from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.tensor.variable import TensorVariable

from pymc_geodesic.model.graph.evaluation import get_shape
from pymc_geodesic.model.graph.stationarity import build_stationarity_slack
from pymc_geodesic.model.graph.traversal import to_tensor

MAX_COMPANION_SIZE = 200
"""Each integration step computes this matrix's eigenvalues."""


def is_stationary(*lag_matrices: Any) -> TensorVariable:
    """Return the relation that an AR or VAR model is stationary.

    The model is ``y[t] = A1 @ y[t-1] + ... + Ap @ y[t-p] + noise``. The relation holds where every
    eigenvalue of its companion matrix lies inside the unit circle. Pass it to `constrain`, alone or
    combined with other relations.

    Parameters
    ----------
    *lag_matrices : tensor_like
        The coefficients of each lag, from the first, without an intercept. For a VAR they are
        square matrices, and any leading axes are a batch. For an AR model they are scalars, or
        vectors with an element for each of several series. A single vector holds all the lags of
        one series, as ``rho`` does in ``pm.AR``.

    Returns
    -------
    TensorVariable
        A boolean for each element of the batch.

    Raises
    ------
    TypeError
        If there is no argument.
    ValueError
        If a matrix is not square, the shapes differ, or the number of series times the number of
        lags exceeds 200.

    Notes
    -----
    For several series with one lag each, write ``abs(phi) < 1``. For an array whose first axis is
    the lag, write ``is_stationary(A[0], A[1])``.

    Examples
    --------
    >>> import pymc as pm
    >>> from pymc_geodesic import constrain
    >>> with pm.Model():
    ...     A = pm.Normal("A", 0, 0.5, shape=(2, 3, 3))
    ...     potential = constrain("stationary", is_stationary(A[0], A[1]))
    >>> bool(is_stationary(0.5, 0.6).eval())
    False
    """
    lags = _stack_lags(lag_matrices)
    lag_count, series_count = lags.type.shape[-3:-1]
    if lag_count * series_count > MAX_COMPANION_SIZE:
        raise ValueError(
            f"is_stationary got {lag_count} lags of {series_count} series, and their product may "
            f"be at most {MAX_COMPANION_SIZE}. Each integration step would take about "
            f"{10.0 * (lag_count * series_count) ** 3:.0e} operations."
        )
    if series_count > 1:
        return _build_condition(lags)
    rho = lags[..., 0, 0]
    # The faces at which a root is 1 or -1 are linear, and so have a barrier.
    signs = (-1.0) ** np.arange(1, lag_count + 1)
    faces = (rho.sum(-1) < 1) & ((signs * rho).sum(-1) < 1)
    if lag_count == 1:
        return faces
    return faces & (rho[..., 1] > -1 if lag_count == 2 else _build_condition(lags))


def _build_condition(lags: TensorVariable) -> TensorVariable:
    """Return a relation that the sampler only tests, and that `find_MAP` can give a barrier.

    The boundary is so curved that steps on its barrier would diverge. The exclusive or changes no
    value, and keeps the comparison from being read as a smooth constraint.
    """
    return (build_stationarity_slack(lags) >= 0) ^ np.False_


def _stack_lags(arguments: tuple[Any, ...]) -> TensorVariable:
    """Return a tensor of shape ``(*batch, lag, series, series)``, whose last axes are static."""
    if len(arguments) == 1 and isinstance(arguments[0], list | tuple):
        arguments = tuple(arguments[0]) if any(map(_is_matrix, arguments[0])) else arguments
    if not arguments:
        raise TypeError("is_stationary needs the coefficients of at least one lag.")
    lags = [_convert_to_tensor(argument) for argument in arguments]
    shapes = list(map(get_shape, lags))
    if any(0 in shape for shape in shapes):
        raise ValueError(f"is_stationary got an empty array: the shapes are {shapes}.")
    if len(lags) == 1 and lags[0].ndim == 1:
        return pt.specify_shape(lags[0], shapes[0])[:, None, None]
    core_shape: tuple[int, ...]
    if max(map(len, shapes)) < 2:
        lags, core_shape = [lag[..., None, None] for lag in lags], (1, 1)
    elif len({shape[-2:] for shape in shapes}) == 1 and shapes[0][-1] == shapes[0][-2]:
        core_shape = shapes[0][-2:]
    else:
        raise ValueError(
            f"is_stationary needs square matrices of one size, and got the shapes {shapes}. Pass "
            "each lag as an argument: for coefficients `rho` of shape (series, lag), write "
            "is_stationary(rho[:, 0], rho[:, 1], ...)."
        )
    try:
        np.broadcast_shapes(*shapes)
    except ValueError:
        raise ValueError(f"The lags of is_stationary have different shapes: {shapes}.") from None
    lags = [pt.specify_shape(lag, (None,) * (lag.ndim - 2) + core_shape) for lag in lags]
    stacked = pt.stack(pt.broadcast_arrays(*lags), axis=-3)
    return pt.specify_shape(stacked, (None,) * (stacked.ndim - 3) + (len(lags), *core_shape))


def _is_matrix(item: Any) -> bool:
    return getattr(item, "ndim", 0) >= 2


def _convert_to_tensor(argument: Any) -> TensorVariable:
    if isinstance(argument, Variable):
        return pt.as_tensor(to_tensor(argument)).astype("float64")
    is_sequence = isinstance(argument, list | tuple)
    return pt.as_tensor(argument if is_sequence else np.asarray(argument)).astype("float64")
