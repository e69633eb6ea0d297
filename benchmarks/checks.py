"""Checks that draws lie in a polytope and are uniform on it."""

import numpy as np

from benchmarks.moments import compute_mean_error, find_varying_columns
from benchmarks.polytopes import RawPolytope, multiply_draws
from pymc_geodesic.common.arrays import Floats

_QUARTILES = np.array([0.25, 0.5, 0.75])


def compute_max_violation(raw: RawPolytope, draws: Floats) -> float:
    """Return the maximum violation of a constraint of ``raw``, relative to that row's scale."""
    extent, max_violation = np.abs(draws).max(axis=(0, 1)), 0.0
    for A, b in (raw.stack_inequalities(), (raw.A_eq, raw.b_eq), (-raw.A_eq, -raw.b_eq)):
        if len(b):
            scale = np.maximum(abs(A) @ extent, abs(A).max(axis=1).toarray().ravel())
            excess = np.max([(A @ chain.T).max(axis=1) for chain in draws], axis=0) - b
            max_violation = max(max_violation, np.max(excess / np.where(scale > 0, scale, 1)))
    return float(max_violation)


def compute_gauge_error(raw: RawPolytope, draws: Floats, centre: Floats, dim: int) -> float:
    """Return the distance of ``gauge**dim`` from the uniform distribution, in standard errors."""
    A, b = raw.stack_inequalities()
    # An inequality that is tight at every draw carries no information, and has a slack of zero.
    is_varying = abs(A) @ find_varying_columns(draws) > 0
    slack = b - A @ centre
    is_used = is_varying & (slack > 0)
    gauge = (multiply_draws(A[is_used], draws - centre) / slack[is_used]).max(axis=2, keepdims=True)
    volume_fraction = gauge**dim
    statistics = np.concatenate([volume_fraction, volume_fraction < _QUARTILES], axis=2)
    error = statistics.mean(axis=(0, 1)) - np.array([0.5, *_QUARTILES])
    return float(np.max(np.abs(error) / np.maximum(compute_mean_error(statistics), 1e-12)))
