"""NumPy versions of PyMC's transforms, for values with a leading axis of draws.

Each returns the transformed values, and terms whose sum in each draw is the log-Jacobian that
PyMC's density would add. A slack of zero, as for a variable that the constraints fix at a bound, is
replaced by a tiny positive one.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
from pymc.distributions import transforms as tr
from pymc.logprob.transforms import Transform
from pytensor.tensor.variable import TensorVariable

from pymc_geodesic.common.arrays import Floats
from pymc_geodesic.model.constraints.intervals import IntervalFromZero
from pymc_geodesic.model.constraints.named_axes import SimplexAlong
from pymc_geodesic.model.constraints.supports import INTERVAL_TRANSFORMS, get_interval_bounds
from pymc_geodesic.model.graph.affine import Layout
from pymc_geodesic.model.graph.linearity import FormReader

ForwardTransform = Callable[[Floats, Floats], tuple[Floats, Floats]]
"""A function of a variable's values and of the draws of ``x``, on which its bounds may depend."""

_MIN_SLACK = 1e-300
_MIN_LOG1P_ARGUMENT = np.nextafter(-1, 0)


def build_forward_transform(
    transform: Transform, rv: TensorVariable, layout: Layout, reader: FormReader
) -> ForwardTransform:
    """Return the function for one transform stage that `build_support_relations` has accepted."""
    transform_type = type(transform)
    if transform_type is tr.Ordered:
        positive, ascending = transform.positive, transform.ascending
        return lambda value, x: _transform_ordered(value, positive, ascending)
    if transform_type is tr.ZeroSumTransform:
        return partial(_transform_zero_sum, transform.zerosum_axes)
    if transform_type is SimplexAlong:
        return partial(_transform_simplex, axis=transform.axis + (transform.axis >= 0))
    if transform_type in _PARAMETERLESS_TRANSFORMS:
        return _PARAMETERLESS_TRANSFORMS[transform_type]
    assert transform_type in INTERVAL_TRANSFORMS
    shape = layout.shapes[rv.name]
    lower, upper = (
        reader.read(bound).broadcast_to(shape) for bound in get_interval_bounds(transform, rv)
    )
    lower_offset, upper_offset = lower.offset.reshape(shape), upper.offset.reshape(shape)
    if transform_type is IntervalFromZero:
        return lambda value, x: _transform_interval_from_zero(value, lower_offset, upper_offset)
    if not lower.coefficients and not upper.coefficients:
        return lambda value, x: _transform_interval(value, lower_offset, upper_offset)
    lower_matrix, upper_matrix = lower.to_matrix(layout), upper.to_matrix(layout)
    return lambda value, x: _transform_interval(
        value,
        lower_offset + (lower_matrix @ x.T).T.reshape(value.shape),
        upper_offset + (upper_matrix @ x.T).T.reshape(value.shape),
    )


def _log_slack(slack: Floats) -> Floats:
    return np.log(np.maximum(slack, _MIN_SLACK))


def _transform_interval(value: Floats, lower: Floats, upper: Floats) -> tuple[Floats, Floats]:
    has_lower, has_upper = lower > -np.inf, upper < np.inf
    log_lower = np.where(has_lower, _log_slack(value - lower), 0)
    log_upper = np.where(has_upper, _log_slack(upper - value), 0)
    log_width = np.where(has_lower & has_upper, _log_slack(upper - lower), 0)
    transformed = np.where(has_lower, log_lower - log_upper, np.where(has_upper, log_upper, value))
    return transformed, log_lower + log_upper - log_width


def _transform_interval_from_zero(
    value: Floats, lower: Floats, upper: Floats
) -> tuple[Floats, Floats]:
    transformed, terms = _transform_interval(value, lower, upper)
    is_centred = (lower < 0) & (upper > 0) & (np.minimum(-lower, upper) < np.inf)
    log_lower, log_upper = (
        np.log1p(np.maximum(-value / np.where(is_centred, bound, np.inf), _MIN_LOG1P_ARGUMENT))
        for bound in (lower, upper)
    )
    centred = np.where(lower > -np.inf, log_lower - log_upper, log_upper)
    return np.where(is_centred, centred, transformed), terms


def _transform_simplex(value: Floats, x: Floats, axis: int = -1) -> tuple[Floats, Floats]:
    logs = np.ascontiguousarray(_log_slack(value).swapaxes(axis, -1))
    total, count = logs.sum(axis=-1, keepdims=True), logs.shape[-1]
    return (logs[..., :-1] - total / count).swapaxes(axis, -1), total + np.log(count)


def _transform_ordered(value: Floats, positive: bool, ascending: bool) -> tuple[Floats, Floats]:
    transformed = np.diff(value if ascending else value[..., ::-1], prepend=0)
    log_increments = transformed[..., 0 if positive else 1 :]
    log_increments[...] = _log_slack(log_increments)
    return transformed, log_increments


def _transform_zero_sum(axes: tuple[int, ...], value: Floats, x: Floats) -> tuple[Floats, Floats]:
    for axis in axes:
        swapped = value.swapaxes(axis + (axis >= 0), -1)
        reduced = swapped[..., :-1] - swapped[..., -1:] / (1 + swapped.shape[-1] ** 0.5)
        value = reduced.swapaxes(axis + (axis >= 0), -1)
    return value, np.zeros(len(x))


def _transform_log_exp_m1(value: Floats, x: Floats) -> tuple[Floats, Floats]:
    shift = np.log(-np.expm1(-np.maximum(value, _MIN_SLACK)))
    return value + shift, shift


_PARAMETERLESS_TRANSFORMS: dict[type, ForwardTransform] = {
    tr.SimplexTransform: _transform_simplex,
    tr.LogExpM1: _transform_log_exp_m1,
    tr.SumTo1: lambda value, x: (value[..., :-1], np.zeros(len(x))),
    tr.CircularTransform: lambda value, x: (value, np.zeros(len(x))),
}
