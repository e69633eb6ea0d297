"""An interval transform that keeps the precision of values far from both bounds.

A trace holds what PyMC computes from a transformed value. PyMC's own transform measures from a
bound, so within ±1e9 it could store a value near zero only to 1e-7, perhaps outside a constraint.
"""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.transforms import Interval
from pymc.logprob.transforms import IntervalTransform
from pytensor.graph.basic import Variable
from pytensor.tensor.variable import TensorVariable

from pymc_geodesic.common.arrays import Floats
from pymc_geodesic.linalg.roundoff import EPSILON, compute_finite_abs
from pymc_geodesic.model.graph.linearity import FormReader, NonlinearError

_log = logging.getLogger("pymc.geodesic")

_WIDE_BOUND = 1e3
"""A bound of smaller magnitude costs at most three digits of a value of order one."""
_MAX_RELATIVE_ERROR = 1e-4
"""The storage error, as a fraction of the posterior's scale, above which a warning is logged."""


class IntervalFromZero(IntervalTransform):
    """PyMC's transform, shifted so that 0 maps to 0 for each element whose interval contains it.

    The shift does not change the Jacobian at any untransformed value.
    """

    def forward(self, value: TensorVariable, *inputs: Any) -> TensorVariable:
        contains_zero, lower, upper, sign = self._get_bounds(inputs)
        x = pt.where(contains_zero, value, 0)
        shifted = sign * (pt.log1p(-x / lower) - pt.log1p(-x / upper))
        return pt.where(contains_zero, shifted, super().forward(value, *inputs))

    def backward(self, value: TensorVariable, *inputs: Any) -> TensorVariable:
        contains_zero, lower, upper, sign = self._get_bounds(inputs)
        # Each sign has its own term, so that no exponential overflows in the value or gradient.
        positive_part = pt.where(sign * value > 0, sign * value, 0)
        negative_part = pt.where(sign * value > 0, 0, sign * value)
        numerator = pt.expm1(negative_part) - pt.expm1(-positive_part)
        shifted = numerator / (pt.exp(negative_part) / upper - pt.exp(-positive_part) / lower)
        return pt.where(contains_zero, shifted, super().backward(value, *inputs))

    def log_jac_det(self, value: TensorVariable, *inputs: Any) -> TensorVariable:
        contains_zero, lower, upper, sign = self._get_bounds(inputs)
        log_lower, log_upper = (
            pt.where(pt.isinf(bound), 0, pt.log(abs(bound))) for bound in (lower, upper)
        )
        shift = pt.where(contains_zero, sign * (log_lower - log_upper), 0)
        return super().log_jac_det(value + shift, *inputs)

    def _get_bounds(self, inputs: Any) -> tuple[TensorVariable, ...]:
        """Return a mask of the intervals that contain zero, their bounds, and a sign.

        The bounds are ±1 outside the mask, which keeps the unused branch finite. The sign is -1
        where only the upper bound is finite.
        """
        lower, upper = (
            pt.as_tensor(bound).astype("float64") for bound in self.get_a_and_b(inputs)[:2]
        )
        contains_zero = (lower < 0) & (upper > 0) & ~(pt.isinf(lower) & pt.isinf(upper))
        sign = pt.where(pt.isinf(lower), -1, 1)
        return (
            contains_zero,
            pt.where(contains_zero, lower, -1),
            pt.where(contains_zero, upper, 1),
            sign,
        )


def shift_wide_intervals(model: pm.Model) -> None:
    """Assign `IntervalFromZero` to each variable with a wide, constant interval around zero.

    This changes ``model``, and invalidates any step method that was created for it earlier.
    """
    for rv in model.free_RVs:
        if _find_wide_bounds(model, rv):
            model.rvs_to_transforms[rv] = IntervalFromZero(model.rvs_to_transforms[rv].args_fn)


def compute_storage_error(model: pm.Model, rv: Variable) -> Floats | float:
    """Return the error that the transform of ``rv`` adds to its values in a trace."""
    if (bounds := _find_wide_bounds(model, rv)) is None:
        return 0.0
    return EPSILON * compute_finite_abs(np.abs(bounds).min(axis=0))


def warn_if_imprecise(model: pm.Model, transformed_scales: Mapping[Variable, Floats]) -> None:
    """Log a warning for each variable whose posterior PyMC's interval transform cannot resolve.

    ``transformed_scales`` holds the posterior scales of variables that are sampled in transformed
    units, in which the storage error is machine epsilon.
    """
    for rv, scale in transformed_scales.items():
        is_unresolved = np.any((scale > 0) & (scale < EPSILON / _MAX_RELATIVE_ERROR))
        if is_unresolved and (error := np.max(compute_storage_error(model, rv))):
            _log.warning(
                f"PyMC can store {rv.name!r} only to {error:.0e}, since the bounds of its prior "
                "are far from zero, and its posterior is narrow enough to be affected. Narrow "
                "the bounds, or call `constrain` after creating the variable."
            )


def _find_wide_bounds(model: pm.Model, rv: Variable) -> tuple[Floats, Floats] | None:
    """Return the bounds of ``rv`` if it has PyMC's transform and that loses digits near zero."""
    transform, reader = model.rvs_to_transforms[rv], FormReader(model)
    if type(transform) not in (IntervalTransform, Interval) or rv.dtype != "float64":
        return None
    try:
        bounds = [
            reader.read(pt.as_tensor(bound)) for bound in transform.get_a_and_b(rv.owner.inputs)[:2]
        ]
    except NonlinearError, NotImplementedError:
        return None
    if any(bound.coefficients for bound in bounds):
        return None
    lower, upper = np.broadcast_arrays(*(bound.offset for bound in bounds))
    is_wide = (np.isfinite(lower) & (lower < -_WIDE_BOUND)) | (
        np.isfinite(upper) & (upper > _WIDE_BOUND)
    )
    return (lower, upper) if np.any(is_wide & (lower < 0) & (upper > 0)) else None
