"""Detect equalities that make a hierarchical prior improper.

If the residuals of m equalities vanish as a scale τ goes to zero, conditioning on them multiplies
the prior of τ by ``τ^(-m)``. A prior that behaves as ``τ^(α - 1)`` there is integrable only if
α > m. A Markov chain does not reach small enough τ to detect this, so the test uses forward draws.
"""

from collections.abc import Iterator

import numpy as np
import pymc as pm
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors

from pymc_geodesic.common.arrays import Floats
from pymc_geodesic.model.constraints.reading import read_region
from pymc_geodesic.model.constraints.region import Region
from pymc_geodesic.model.constraints.supports import (
    INTERVAL_TRANSFORMS,
    get_default_transform,
    get_interval_bounds,
    list_transform_stages,
)
from pymc_geodesic.model.graph.affine import Layout, concatenate_forms
from pymc_geodesic.model.graph.evaluation import get_shape, is_constant_equal_to
from pymc_geodesic.model.graph.forward import ForwardFunction
from pymc_geodesic.model.graph.traversal import (
    restore_dims,
    substitute_variables,
    to_tensor,
)
from pymc_geodesic.model.prior_model import find_improper_variables

_SHRINK_FACTORS = 1e-3, 1e-9
"""The scale is multiplied by each, and the residuals' exponents are measured between the two."""
_EXPONENT_TOLERANCE = 0.2
"""This is several times the Monte Carlo error of a measured exponent."""
_MAX_TESTED_ELEMENTS = 100
"""A longer vector of scales is tested as a whole only."""


def require_proper_conditioning(prior: pm.Model, rng: np.random.Generator) -> None:
    """Raise `ValueError` if the equalities of ``prior`` give infinite mass to a scale near zero."""
    region = read_region(prior)
    equalities = concatenate_forms([slack.form for slack in region.slacks if slack.is_equality])
    if not equalities.coefficients or find_improper_variables(prior):
        return
    variables = [prior[name] for name in equalities.coefficients]
    matrix = equalities.to_matrix(Layout({rv.name: get_shape(rv) for rv in variables}))
    draw_count = 2 * min(matrix.shape) + 20
    for scale in _find_scales(region, variables):
        factor = to_tensor(scale).type()
        value = restore_dims(scale, to_tensor(scale) * factor)
        power = to_tensor(pm.logp(scale, value) - pm.logp(scale, value / 2)) / np.log(2)
        children = substitute_variables([to_tensor(rv) for rv in variables], {scale: value})
        draw_forward = ForwardFunction([factor], [power, *children], rng)
        for mask in _list_masks(get_shape(scale)):
            singular_values = []
            for shrinkage in _SHRINK_FACTORS:
                rows = [draw_forward(np.where(mask, shrinkage, 1.0)) for _ in range(draw_count)]
                x = np.array([np.concatenate(row[1:], axis=None) for row in rows])
                singular_values.append(_measure_residuals(x @ matrix.T + equalities.offset, x))
            exponents = np.log(np.divide(*singular_values)) / np.log(np.divide(*_SHRINK_FACTORS))
            total_exponent = exponents[exponents > _EXPONENT_TOLERANCE].sum()
            alpha = np.sum(1 + np.median([row[0] for row in rows], axis=0), where=mask)
            if 0 < total_exponent > alpha - _EXPONENT_TOLERANCE:
                raise ValueError(
                    "The constrained prior is improper: the equalities' residuals vanish as "
                    f"{scale.name!r} goes to 0, so conditioning on them multiplies its prior by "
                    f"{scale.name}^-{total_exponent:.0f}, and no Bayes factor or evidence exists. "
                    f"Give {scale.name!r} a prior that vanishes at 0, such as a LogNormal, or "
                    "compare `log_evidence` with that of a model in which the groups share one "
                    "variable."
                )


def _find_scales(region: Region, variables: list[Variable]) -> Iterator[Variable]:
    """Yield the unconstrained ancestors of ``variables`` whose support has the lower bound 0."""
    model, parents = region.model, set(ancestors(variables))
    constrained = {name for slack in region.slacks for name in slack.form.coefficients}
    slacks = [slack.expression for slack in [*region.nonlinear, *region.conditions]]
    in_nonlinear = set(ancestors(slacks, model.basic_RVs))
    for rv in model.free_RVs:
        if rv not in parents or rv.name in constrained or rv in in_nonlinear:
            continue
        transforms = list_transform_stages(get_default_transform(rv), rv)
        if transforms and type(transforms[0]) in INTERVAL_TRANSFORMS:
            lower, _ = get_interval_bounds(transforms[0], rv)
            if is_constant_equal_to(lower, 0):
                yield rv


def _list_masks(shape: tuple[int, ...]) -> list[np.ndarray]:
    """List boolean masks of ``shape`` that select the whole array, and then each element."""
    size = int(np.prod(shape))
    masks = np.eye(size if 1 < size <= _MAX_TESTED_ELEMENTS else 0, dtype=bool)
    return [np.ones(shape, bool), *(mask.reshape(shape) for mask in masks)]


def _measure_residuals(residuals: Floats, x: Floats) -> Floats:
    """Return the singular values of ``residuals``, at least round-off for dependent equalities."""
    return np.maximum(np.linalg.svdvals(residuals), 1e-13 * np.linalg.norm(x) + 1e-300)
