"""The position-independent parameters of the metric, which warm-up adapts."""

from typing import NamedTuple

import numpy as np

from pymc_geodesic.common.arrays import Bools, Floats
from pymc_geodesic.metrics.coordinates import BarrierCoordinates

_MIN_DIAGONAL_TOTAL = 0.1
"""The floor on ``diagonal * spread²``, divided among the coordinates that need a positive diagonal.

It is too small to slow their mixing.
"""


class HarmonicPotential(NamedTuple):
    """``½ stiffness δᵀ M δ − force · δ`` for ``δ = position − centre``, fitted to −log π."""

    centre: Floats
    force: Floats
    stiffness: float
    site_precision: Floats
    """The part of the diagonal of M that stands for the bounds, and not for the density."""


class MetricParameters(NamedTuple):
    weights: Floats
    """The barrier weight of each bound."""
    diagonal: Floats
    low_rank_factor: Floats
    """U in the mass matrix ``M = diag(diagonal) + Uᵀ U``."""
    scale: Floats
    """The typical displacement of each coordinate, ignoring its coupling to the others."""
    is_singular: Bools
    """For each coordinate, whether the density is infinite at a bound, so that slacks get tiny."""
    matrix_weights: Floats | None = None
    """The barrier weight of each matrix inequality. By default it is 1."""
    potential: HarmonicPotential | None = None
    """If it is given the weights are zero, and trajectories follow its flow with reflections."""

    def rescale(self, factor: float) -> MetricParameters:
        """Return the parameters for the coordinates multiplied by ``factor``."""
        return self._replace(
            diagonal=self.diagonal / factor**2,
            low_rank_factor=self.low_rank_factor / factor,
            scale=self.scale * factor,
        )


def complete_parameters(
    space: BarrierCoordinates,
    weights: Floats,
    slack: Floats,
    spread: Floats,
    diagonal: Floats,
    low_rank_factor: Floats | None = None,
    is_singular_bound: Bools | None = None,
) -> MetricParameters:
    """Return parameters whose metric can be factored, raising ``diagonal`` where necessary.

    ``slack`` is each bound's typical slack, and ``spread`` each coordinate's typical deviation.
    """
    if low_rank_factor is None:
        low_rank_factor = np.zeros((0, space.size))
    if is_singular_bound is None:
        is_singular_bound = np.zeros(len(weights), bool)
    # An unbounded coordinate needs a positive diagonal, and Woodbury's identity is more accurate
    # when the coordinates in the low-rank factor have one too.
    needs_floor = (np.arange(space.size) >= space.bounded_count) | low_rank_factor.any(axis=0)
    floor = needs_floor * _MIN_DIAGONAL_TOTAL / max(int(needs_floor.sum()), 1) / spread**2
    diagonal = np.maximum(diagonal, floor)
    return MetricParameters(
        weights=weights,
        diagonal=diagonal,
        low_rank_factor=low_rank_factor,
        scale=1 / np.sqrt(diagonal + space.sum_over_bounds(weights / slack**2)),
        is_singular=space.sum_over_bounds(is_singular_bound) > 0,
    )
