"""Detect constraints that fix a variable where its density is zero or infinite."""

from itertools import compress
from typing import NamedTuple, NoReturn

import numpy as np

from pymc_geodesic.common.arrays import Floats
from pymc_geodesic.common.errors import NoValidPointError
from pymc_geodesic.geometry.target import Density
from pymc_geodesic.jit.calls import DOMAIN_ERRORS
from pymc_geodesic.linalg.csr import count_row_nonzeros
from pymc_geodesic.linalg.roundoff import FEASIBILITY_TOLERANCE, ZERO_TOLERANCE
from pymc_geodesic.model.constraints.region import Region
from pymc_geodesic.presolve import Reduced

_DISTANCES = 1e-9, 1e-13
"""The distances from a bound, relative to its magnitude, at which the density is compared."""
_MAGNITUDE_OF_ZERO = 1e-100
"""The magnitude used for a bound of 0. No smooth term changes over it, in any units."""


class _PinnedBounds(NamedTuple):
    labels: list[str]
    boundary: Floats
    """A feasible x with the pinned coordinates exactly on their bounds."""
    inward: Floats
    """For each pinned coordinate, its bound's magnitude with the sign of the inward direction."""


def require_finite_limit(region: Region, reduced: Reduced, density: Density | None) -> None:
    """Raise if a coordinate is fixed on a bound of its prior at which the density is singular.

    The value on the bound is inconclusive, since round-off and PyMC's convention for ``0 ** a``
    make it finite for some hyperparameters. This compares the values at two interior points.
    """
    if density is None:
        return
    pinned = _find_pinned_bounds(region, reduced, density.get_example_x(reduced.postsolved_centre))
    if not pinned.inward.any():
        return
    try:
        far, near = (
            np.ravel(density.function(pinned.boundary + distance * pinned.inward, density.data))
            for distance in _DISTANCES
        )
    except DOMAIN_ERRORS:
        return
    # The gradient in the other coordinates detects an exponent that is zero only at this point.
    is_compared = np.append(True, pinned.inward == 0) & np.isfinite(far) & np.isfinite(near)
    if not np.allclose(far[is_compared], near[is_compared], rtol=1e-6, atol=1e-2):
        _raise_singular(_describe_bounds(pinned))


def raise_if_pinned(region: Region, reduced: Reduced) -> None:
    """After initialisation fails, raise if the cause is variables that the constraints fix."""
    if (pinned := _find_pinned_bounds(region, reduced, reduced.postsolved_centre)).labels:
        _raise_singular(_describe_bounds(pinned))
    if reduced.dim == 0:
        _raise_singular(f"fix {region.constraints.names[:5]}")


def _find_pinned_bounds(region: Region, reduced: Reduced, x: Floats) -> _PinnedBounds:
    labels: list[str] = []
    boundary, inward = x.copy(), np.zeros(len(x))
    for slack in (slack for slack in region.supports if not slack.is_equality):
        rows, offset = slack.form.to_matrix(region.layout), slack.form.offset.ravel()
        magnitudes, values = abs(rows) @ np.abs(x), rows @ x + offset
        # A fixed zero that was solved from equalities carries the round-off of its neighbours.
        is_fixed = count_row_nonzeros(rows @ reduced.postsolve_map) == 0
        tolerance = FEASIBILITY_TOLERANCE * magnitudes + is_fixed * ZERO_TOLERANCE * magnitudes.max(
            initial=0
        )
        labels += compress(slack.labels, is_tight := np.abs(values) <= tolerance)
        bounds = rows[indices := np.flatnonzero(is_tight & (count_row_nonzeros(rows) == 1))]
        boundary[bounds.indices] = bound_values = -offset[indices] / bounds.data
        inward[bounds.indices] = np.sign(bounds.data) * np.maximum(
            abs(bound_values), _MAGNITUDE_OF_ZERO
        )
    return _PinnedBounds(labels, boundary, inward)


def _describe_bounds(pinned: _PinnedBounds) -> str:
    return f"fix variables on the boundary of their prior's support, at {pinned.labels[:5]}"


def _raise_singular(cause: str) -> NoReturn:
    raise NoValidPointError(
        f"The constraints {cause}, and the density is zero or infinite there, so no initial point "
        "is valid. Relax the constraints, or remove the fixed elements from the variable."
    ) from None
