"""Means and standard deviations with their Monte Carlo errors, and whether two sets agree."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from scipy import stats

from pymc_geodesic.common.arrays import Bools, Floats
from pymc_geodesic.sampling.convergence import compute_ess

_FALSE_POSITIVE_RATE = 1e-4
_ROUND_OFF = 1e-9


def find_varying_columns(draws: Floats) -> Bools:
    """Return a mask of the columns of (chain, draw, column) that vary by more than round-off."""
    magnitude = np.maximum(np.abs(draws).max(axis=(0, 1)), 1)
    return np.ptp(draws, axis=(0, 1)) > _ROUND_OFF * magnitude


def compute_mean_error(draws: Floats) -> Floats:
    """Return the standard error of each column's mean."""
    return np.sqrt(draws.var(axis=(0, 1)) / compute_ess(draws))


@dataclass(frozen=True)
class Moments:
    """Two rows, the coordinates' means and standard deviations. NaN stands for unknown."""

    values: Floats
    errors: Floats

    @classmethod
    def from_exact(cls, mean: Floats, sd: Floats | float = np.nan) -> Self:
        values = np.array(np.broadcast_arrays(mean, sd))
        return cls(values, np.zeros_like(values))

    @classmethod
    def build(cls, draws: Floats) -> Self:
        mean, sd, is_varying = (
            draws.mean(axis=(0, 1)),
            draws.std(axis=(0, 1)),
            find_varying_columns(draws),
        )
        errors = np.zeros((2, len(mean)))
        if is_varying.any():
            centred = (draws - mean)[..., is_varying]
            errors[:, is_varying] = (
                compute_mean_error(centred),
                compute_mean_error(centred**2) / (2 * sd[is_varying]),
            )
        return cls(np.array([mean, sd]), errors)

    @classmethod
    def load(cls, path: Path) -> Self:
        with np.load(path) as file:
            values, errors = [file["mean"], file["sd"]], [file["mcse_mean"], file["mcse_sd"]]
        return cls(np.array(values), np.array(errors))

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        return cls(np.array(fields["values"]), np.array(fields["errors"]))

    def select_columns(self, max_count: int) -> Self:
        """Return the moments of at most ``max_count`` evenly spaced coordinates."""
        stride = -(-self.values.shape[1] // max_count)
        return type(self)(self.values[:, ::stride], self.errors[:, ::stride])

    def agrees_with(self, other: Self, min_ess: float) -> bool:
        """Return whether all values agree within Monte Carlo error, with Bonferroni's bound."""
        # Each presolve determines the value of a fixed variable only to its own tolerance.
        floor = 100 * _ROUND_OFF * np.maximum(np.abs(self.values), 1)
        distance = np.abs(self.values - other.values) / (
            np.hypot(self.errors, other.errors) + floor
        )
        # The errors are themselves estimates, and poor ones in a short run.
        limit = stats.t.isf(_FALSE_POSITIVE_RATE / (2 * distance.size), df=min_ess / 4)
        return bool(np.nanmax(distance) < limit)
