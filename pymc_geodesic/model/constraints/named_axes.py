"""Lower `pymc.dims` expressions and transforms to their tensor equivalents."""

from typing import Any

import pymc as pm
from pymc.distributions import transforms as tr
from pymc.logprob.transforms import IntervalTransform, Transform
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors
from pytensor.tensor.elemwise import DimShuffle

from pymc_geodesic.model.graph.op_groups import IDENTITY_OPS
from pymc_geodesic.model.graph.traversal import get_op, has_named_axes, lower_xtensors, to_tensor


class SimplexAlong(tr.SimplexTransform):
    """A marker for the simplex transform along ``axis``. It is inspected, but never applied."""

    def __init__(self, axis: int) -> None:
        self.axis = axis


def lower_condition(condition: Variable) -> Variable:
    """Lower the comparisons in ``condition``, keeping their operands for ``pm.do`` to replace."""
    operands = [
        variable
        for variable in ancestors([condition])
        if getattr(variable, "dtype", None) != "bool"
    ]
    return lower_xtensors([to_tensor(condition)], set(operands))[0]


def lower_term(term: Variable, model: pm.Model) -> Variable:
    """Lower a Potential or a Deterministic to tensor Ops on the random variables, with its name."""
    (lowered,) = lower_xtensors([to_tensor(term)], model.basic_RVs)
    return term if lowered is term else lowered.copy(term.name)


def get_distribution_op(rv: Variable) -> Any:
    """Return the tensor Op that draws ``rv``."""
    return _lower_rv(rv).owner.op


def get_tensor_default_transform(rv: Variable) -> Transform | None:
    """Return the transform of an elementwise distribution whose support has no parameters."""
    draws = _lower_rv(rv)
    transform = tr._default_transform(draws.owner.op, draws)
    return transform if isinstance(transform, tr.LogTransform | tr.LogOddsTransform) else None


def lower_transform(transform: Transform, rv: Variable) -> Transform:
    """Return the equivalent of ``transform`` on the tensor values of ``rv``, if there is one."""
    if not has_named_axes(rv):
        return transform
    # The import is deferred because it is slow, and most models have no named axes.
    from pymc.dims.distributions import transforms as named

    def get_axis(dim: str) -> int:
        return rv.type.dims.index(dim) - rv.type.ndim

    transform_type = type(transform)
    if transform_type is named.IntervalTransform:
        bounds = [_align_dims(bound, rv) for bound in (transform.lower, transform.upper)]
        return IntervalTransform(lambda *inputs: bounds)
    if transform_type is named.SimplexTransform:
        return SimplexAlong(get_axis(transform.core_dim))
    if transform_type is named.ZeroSumTransform:
        return tr.ZeroSumTransform([get_axis(dim) for dim in transform.dims])
    return {named.LogTransform: tr.log, named.LogOddsTransform: tr.logodds}.get(
        transform_type, transform
    )


def _align_dims(bound: Variable, rv: Variable) -> Variable:
    order = [bound.type.dims.index(dim) if dim in bound.type.dims else "x" for dim in rv.type.dims]
    return to_tensor(bound).dimshuffle(order)


def _lower_rv(rv: Variable) -> Variable:
    if not has_named_axes(rv):
        return rv
    (draws,) = lower_xtensors([to_tensor(rv)])
    while isinstance(get_op(draws), (*IDENTITY_OPS, DimShuffle)):
        draws = draws.owner.inputs[0]
    return draws
