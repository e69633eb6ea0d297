"""Remove from the gradients what M should not model: powers of slacks, and heavy tails."""

import numpy as np

from pymc_geodesic.common.arrays import Bools, Floats
from pymc_geodesic.geometry.probes import find_row_rays
from pymc_geodesic.metrics.coordinates import BarrierCoordinates

_MIN_SLACK_VARIATION = 0.25
"""The coefficient of variation above which ``1 / slack`` is distinguishable from a linear term."""
_MIN_POWER_Z_SCORE = 6.0
"""The significance threshold of a power. It is high because thousands of bounds are tested."""
_MAX_SINGULAR_RATIO = 1e5
"""Subtracting a singular term that is this many times its minimum leaves only the fit's error."""
_LIGHT_TAIL_RATIO = 0.85
"""The ratio of interquartile range to standard deviation above which tails count as light. A
Gaussian has 1.35, and an exponential 1.1."""
_MAX_ACTIVE_DISTANCE = 2.0
"""A bound is active if its median slack is below this many standard deviations."""
_MIN_DECAY_Z_SCORE = 3.3
"""The significance threshold of a gradient's decay in the tail: one false positive in 2,000."""
_MAX_BARRIER_SCORE = 10.0
"""The mean squared score of a log-slack up to which the barrier suffices. A half-normal has 2, and
up to 7 by chance in one window. A larger score comes from coupling, which M must retain."""


def fit_slack_powers(
    space: BarrierCoordinates, positions: Floats, slacks: Floats, gradients: Floats
) -> tuple[Floats, Floats]:
    """Fit factors ``slack ** power`` of the density, by regression of `gradients` on 1 / `slacks`.

    Returns each bound's power, and `gradients` without those factors. The gradient of such a factor
    has infinite variance at the bound, and the barrier is the appropriate metric for it.
    """
    powers = np.zeros(len(space.bound_coordinates))
    is_candidate = slacks.std(axis=0) > _MIN_SLACK_VARIATION * slacks.mean(axis=0)
    is_candidate &= np.ptp(gradients, axis=0)[space.bound_coordinates] > 0
    coordinates = np.unique(space.bound_coordinates[is_candidate])
    if len(coordinates) == 0:
        return powers, gradients
    is_upper = np.flatnonzero(is_candidate) >= space.bounded_count
    regressor_index = (
        np.searchsorted(coordinates, space.bound_coordinates[is_candidate]),
        is_upper.astype(int),
    )
    # Each coordinate has three regressors: one for each bound, and the coordinate itself.
    regressors = np.zeros((len(coordinates), 3, len(positions)))
    regressors[regressor_index] = np.where(is_upper, -1, 1)[:, None] / slacks[:, is_candidate].T
    regressors[:, 2] = positions[:, coordinates].T
    design = regressors - regressors.mean(axis=2, keepdims=True)
    scale = np.maximum(np.linalg.norm(design, axis=2, keepdims=True), 1e-300)
    design /= scale
    response = (gradients[:, coordinates] - gradients[:, coordinates].mean(axis=0)).T[..., None]
    inverse_gram = np.linalg.inv(design @ design.mT + 1e-12 * np.eye(3))
    coefficients = inverse_gram @ (design @ response)
    residual_variance = np.var(response - design.mT @ coefficients, axis=1, keepdims=True)
    inflation = np.einsum("nii->ni", inverse_gram)[..., None]
    is_significant = coefficients**2 > _MIN_POWER_Z_SCORE**2 * residual_variance * inflation
    fitted_powers = np.where(is_significant, coefficients / scale, 0.0)[:, :2]
    powers[is_candidate] = fitted_powers[*regressor_index, 0]
    singular_part = np.zeros_like(gradients)
    singular_part[:, coordinates] = np.sum(fitted_powers * regressors[:, :2], axis=1).T
    residuals = gradients - singular_part
    # At a slack of 1e-15, any error in a power leaves a very large residual.
    min_magnitude = np.abs(singular_part).min(axis=0) + np.abs(gradients).min(axis=0)
    is_inaccurate = np.abs(singular_part) > _MAX_SINGULAR_RATIO * min_magnitude
    if not is_inaccurate.any():
        return powers, residuals
    median_residual = np.nanmedian(np.where(is_inaccurate, np.nan, residuals), axis=0)
    return powers, np.where(is_inaccurate, median_residual, residuals)


def compute_deviations(positions: Floats, space: BarrierCoordinates) -> Floats:
    """Return the standard deviation of each column of `positions`, with a positive lower bound."""
    return np.maximum(positions.std(axis=0), 1e-16 * np.abs(positions[0]) + 1e-100 * space.scale)


def find_heavy_tails(
    space: BarrierCoordinates, positions: Floats, slacks: Floats, gradients: Floats
) -> Bools:
    """Return a mask of the coordinates whose gradient decays away from an active bound.

    Without curvature in M, the barrier alone sets their steps, which then grow in the tail.
    """
    draw_count, is_heavy = len(positions), np.zeros(space.size, bool)
    # A row has no gradient of its own, and takes that of the variable that increases its slack.
    rows, variables, rates = find_row_rays(space)
    gradients, bounded = gradients.copy(), slice(space.bounded_count)
    gradients[:, rows] = gradients[:, variables] * rates
    median_slacks = np.sort(slacks[:, bounded], axis=0)[draw_count // 2]
    is_active = median_slacks < _MAX_ACTIVE_DISTANCE * positions[:, bounded].std(axis=0)
    active = np.flatnonzero(is_active & (np.ptp(gradients[:, bounded], axis=0) > 0))
    if len(active) == 0:
        return is_heavy
    order = np.argsort(slacks[:, active], axis=0)
    slacks, gradients = slacks[order, active], gradients[order, active]
    log_slacks, tail = np.log(slacks), slice(2 * draw_count // 3, None)
    # A chain that M slows down samples too little of the tail to show the decay. In a scale
    # mixture, whose gradient is heavy-tailed itself, M is kept only if the gradient grows.
    is_scale_mixture = _compute_iqr(gradients) < _LIGHT_TAIL_RATIO * gradients.std(axis=0)
    threshold = np.where(is_scale_mixture, -_MIN_DECAY_Z_SCORE, _MIN_DECAY_Z_SCORE)
    has_decay = _compute_z_scores(log_slacks[tail], gradients[tail]) > threshold
    is_coupled = np.mean((1 + slacks * gradients) ** 2, axis=0) >= _MAX_BARRIER_SCORE
    # The scale of a hierarchy is coupled, but the magnitude of its gradient decays.
    log_magnitudes = np.log(np.maximum(np.abs(gradients), 1e-300))
    is_scale = _compute_z_scores(log_slacks, log_magnitudes) < -_MIN_DECAY_Z_SCORE
    is_heavy[active] = is_scale | (has_decay & ~is_coupled)
    is_heavy[variables] |= is_heavy[rows]
    return is_heavy


def _compute_iqr(rows: Floats) -> Floats:
    ordered = np.sort(rows, axis=0)
    return ordered[3 * len(rows) // 4] - ordered[len(rows) // 4]


def _compute_z_scores(first: Floats, second: Floats) -> Floats:
    """Return the significance of the correlation between corresponding columns."""
    first, second = first - first.mean(axis=0), second - second.mean(axis=0)
    error = np.sqrt(np.sum(first**2, axis=0) * np.mean(second**2, axis=0))
    return np.sum(first * second, axis=0) / np.maximum(error, 1e-300)
