"""The support of a variable as linear relations, derived from its transform."""

import warnings
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions import transforms as tr
from pymc.distributions.mixture import MixtureTransformWarning
from pymc.logprob.transforms import Transform
from pytensor.tensor.variable import TensorVariable

from pymc_geodesic.model.constraints.distribution import is_polytope_uniform
from pymc_geodesic.model.constraints.intervals import IntervalFromZero
from pymc_geodesic.model.constraints.membership import build_linear_relations
from pymc_geodesic.model.constraints.named_axes import (
    SimplexAlong,
    get_tensor_default_transform,
    lower_transform,
)
from pymc_geodesic.model.constraints.relations import Relation
from pymc_geodesic.model.distributions.truncated import get_truncation, is_truncated_mv_normal
from pymc_geodesic.model.graph.traversal import has_named_axes, to_tensor

INTERVAL_TRANSFORMS = (
    tr.LogTransform,
    tr.LogExpM1,
    tr.LogOddsTransform,
    tr.CircularTransform,
    tr.IntervalTransform,
    tr.Interval,
    IntervalFromZero,
)


class SupportError(ValueError):
    """A variable's support cannot be expressed as a polytope."""


def list_transform_stages(transform: Transform | None, rv: TensorVariable) -> list[Transform]:
    """Return the tensor transforms in ``transform``, in the order applied to the natural value."""
    if isinstance(transform, tr.ChainedTransform):
        return [
            stage for part in transform.transform_list for stage in list_transform_stages(part, rv)
        ]
    return [] if transform is None else [lower_transform(transform, rv)]


def get_default_transform(rv: TensorVariable) -> Transform | None:
    # PyMC has already warned about any mixture that needs a transform and has none.
    with warnings.catch_warnings(action="ignore", category=MixtureTransformWarning):
        if has_named_axes(rv):
            return get_tensor_default_transform(rv)
        return tr._default_transform(rv.owner.op, rv)


def build_support_relations(rv: TensorVariable, model: pm.Model) -> list[Relation]:
    """Return the relations that the distribution of ``rv`` and its assigned transform imply.

    A relation that both imply appears twice.
    """
    relations = list(
        _build_domain_relations(rv, list_transform_stages(model.rvs_to_transforms[rv], rv))
    )
    # A support that no assigned transform relies on can be left to the density.
    with suppress(SupportError):
        relations += list(
            _build_domain_relations(rv, list_transform_stages(get_default_transform(rv), rv))
        )
    if is_polytope_uniform(rv):
        relations += build_linear_relations(rv.owner.op.polytope, rv)
    return relations


def build_truncation_relations(rv: TensorVariable, model: pm.Model) -> list[Relation]:
    """Return the bounds of a `TruncatedMvNormal`, on ``rv`` itself or on its observed values.

    They may be nonlinear in other variables, so they are classified like those of a Potential.
    """
    if not is_truncated_mv_normal(rv):
        return []
    is_observed = rv in model.observed_RVs
    value = pt.as_tensor(model.rvs_to_values[rv]) if is_observed else rv
    lower, projected, upper = get_truncation(rv, value)
    relations = []
    if lower is not None:
        side = _reduce_data(pt.min, projected, lower) if is_observed else projected
        relations.append(Relation(lower, side, role="lower"))
    if upper is not None:
        side = _reduce_data(pt.max, projected, upper) if is_observed else projected
        relations.append(Relation(side, upper, role="upper"))
    return relations


def _reduce_data(reduce: Any, data: TensorVariable, bound: TensorVariable) -> TensorVariable:
    """Reduce ``data`` along the axes where ``bound`` broadcasts, which need only one constraint."""
    shared_axes = [
        axis for axis, is_broadcast in enumerate(bound.type.broadcastable) if is_broadcast
    ]
    return reduce(data, axis=shared_axes, keepdims=True) if shared_axes else data


def build_data_support_relations(rv: TensorVariable, model: pm.Model) -> Iterator[Relation]:
    """Yield the relations for the support of the observed variable ``rv`` to contain its data."""
    yield from build_truncation_relations(rv, model)
    if has_named_axes(rv) or not isinstance(
        transform := get_default_transform(rv), tr.IntervalTransform
    ):
        return
    data = pt.as_tensor(model.rvs_to_values[rv])
    lower, upper = (
        pt.atleast_Nd(bound, n=data.ndim) for bound in get_interval_bounds(transform, rv)
    )
    if lower.ndim == upper.ndim == data.ndim:
        yield Relation(lower, _reduce_data(pt.min, data, lower), role="lower")
        yield Relation(_reduce_data(pt.max, data, upper), upper, role="upper")


def get_interval_bounds(
    transform: Transform, rv: TensorVariable
) -> tuple[TensorVariable, TensorVariable]:
    """Return the lower and upper bounds, possibly infinite, of one of the `INTERVAL_TRANSFORMS`."""
    if isinstance(transform, tr.IntervalTransform):
        lower, upper = transform.get_a_and_b(rv.owner.inputs)[:2]
    elif isinstance(transform, tr.CircularTransform):
        lower, upper = np.float64(-np.pi), np.float64(np.pi)
    else:
        lower, upper = 0.0, 1.0 if isinstance(transform, tr.LogOddsTransform) else np.inf
    return pt.as_tensor(lower), pt.as_tensor(upper)


def _build_domain_relations(
    variable: TensorVariable, stages: list[Transform]
) -> Iterator[Relation]:
    """Yield the domain of ``stages``: one transform, optionally followed by an ordering."""
    if not stages:
        return
    first, *rest = stages
    transform_type, rv = type(first), to_tensor(variable)
    # The elements of `sort_key` are ordered like those of the first transform's result.
    if transform_type in INTERVAL_TRANSFORMS:
        lower, upper = get_interval_bounds(first, variable)
        yield from (Relation(lower, rv, role="lower"), Relation(rv, upper, role="upper"))
        sort_key = _build_interval_sort_key(first, rv) if rest else None
    elif transform_type in (tr.SimplexTransform, SimplexAlong):
        yield Relation(pt.zeros(()), rv, role="lower")
        total = rv.sum(getattr(first, "axis", -1))
        yield Relation(total, pt.ones(()), is_equality=True, role="sum")
        sort_key = rv[..., :-1]
    elif transform_type is tr.SumTo1:
        yield Relation(rv.sum(-1), pt.ones(()), is_equality=True, role="sum")
        sort_key = rv[..., :-1]
    elif transform_type is tr.ZeroSumTransform:
        for axis in first.zerosum_axes:
            yield Relation(rv.sum(axis), pt.zeros(()), is_equality=True, role="sum")
        sort_key = first.forward(rv)
    elif transform_type is tr.Ordered and not rest:
        yield from _build_order_relations(first, rv)
        return
    else:
        raise _build_support_error(variable, stages)

    if rest:
        if sort_key is None or len(rest) > 1 or type(rest[0]) is not tr.Ordered or rest[0].positive:
            raise _build_support_error(variable, stages)
        yield from _build_order_relations(rest[0], sort_key)


def _build_interval_sort_key(transform: Transform, rv: TensorVariable) -> TensorVariable | None:
    if not isinstance(transform, tr.IntervalTransform):
        return rv
    lower, upper = get_interval_bounds(transform, rv)
    has_lower, has_upper = transform.get_a_and_b(rv.owner.inputs)[2:]
    if has_lower and has_upper:
        has_shared_bounds = all(all(bound.type.broadcastable[-1:]) for bound in (lower, upper))
        return rv if has_shared_bounds else (rv - lower) / (upper - lower)
    return rv - lower if has_lower else upper - rv if has_upper else rv


def _build_order_relations(transform: tr.Ordered, value: TensorVariable) -> Iterator[Relation]:
    ascending = value if transform.ascending else value[..., ::-1]
    yield Relation(ascending[..., :-1], ascending[..., 1:], role="order")
    if transform.positive:
        yield Relation(pt.zeros(()), ascending[..., 0], role="lower")


def _build_support_error(rv: TensorVariable, stages: list[Transform]) -> SupportError:
    names = " then ".join(type(stage).__name__ for stage in stages)
    return SupportError(
        f"{rv.name!r} is constrained, but its support (from the transform {names}) is not a known "
        "polytope. If the support is linear, pass `default_transform=None` in place of a "
        "transform and state it with `constrain`. Otherwise constrain another variable."
    )
