"""Choose the trajectory length, and the transitions for each draw, by effective draws per cost.

The checkpoints of warm-up's trajectories give the autocorrelation as a function of integration
time. It is measured on ranks, so a coordinate and the logarithms of its slacks are one quantity.
"""

import numpy as np
from scipy import linalg
from scipy.special import ndtri

from pymc_geodesic.adaptation.window import Window
from pymc_geodesic.common.arrays import Floats

INITIAL_LENGTH = 2.0
"""Slightly over a quarter period of a whitened Gaussian, since the initial metric fits poorly."""
_NORM_ORDER = 8
"""The slowest quantity is represented by this power mean of all autocorrelation times. The maximum
of thousands of estimates would measure their noise."""
_MAX_GROWTH = 4
"""The limit on extrapolation beyond the observed trajectories, as a factor of their length."""
MIN_TRANSITIONS, _MAX_TRANSITIONS = 2, 100
"""The range of transitions for each draw. A single one gives a tail ESS of about 0.3 a draw."""
_MAX_DRAW_CORRELATION = 0.3
"""Four chains of 1,000 draws then have an ESS of 400, even if lag 1 overstates it fivefold."""
_CALL_COST, _MAX_RUN_COST = 4e4, 1e7
"""In nanoseconds for each of 4,000 draws: the fixed 0.16 s of a call of `pm.sample`, and the 40 s
beyond which a run takes no further transitions to reach `_MAX_DRAW_CORRELATION`."""
_MIN_RELATIVE_EFFICIENCY = 0.95
"""A shorter run is preferred if it achieves this fraction of the best ESS per unit of time."""


def estimate_length(window: Window) -> float | None:
    """Return the time t that minimises ``√t`` times the slowest quantity's autocorrelation time.

    Unlike t itself, the square root has a distinct minimum for a quantity that diffuses: where it
    has decorrelated. Return None if ``window`` has too few accepted trajectories.
    """
    paths, times = window.get_paths()
    # Two points always have a correlation of ±1.
    if len(paths) <= 2 or (scores := _compute_normal_scores(paths)).size == 0:
        return None
    scores = np.concatenate([scores, _compute_principal_component(scores)[None]])
    # Squares recur after half a period, which penalises an excessive length. They count half,
    # since a point that has moved to the opposite tail has still left its own.
    correlations = np.maximum(_correlate_with_start(scores), _correlate_with_start(scores**2) / 2)
    acceptance_rate = window.path_count / window.transitions
    autocorrelation_times = _estimate_slowest_time(correlations, acceptance_rate)
    length = times[np.argmin(autocorrelation_times * np.sqrt(times))]
    if length < times[-1]:
        return float(length)
    # An oscillation has the correlation cos(ω t), which shows how much of a quarter period is left.
    accepted_correlation = 1 - 2 / (acceptance_rate * (1 + autocorrelation_times[-1]))
    growth = np.pi / 2 / np.arccos(max(accepted_correlation, 0))
    # That holds only in free motion, where the autocorrelation time falls as t⁻². In diffusion it
    # falls as t⁻¹, and a longer trajectory gains nothing for each step.
    middle, exponent = len(times) // 2, 2.0
    if times[middle] < length:
        reduction = autocorrelation_times[middle] / autocorrelation_times[-1]
        exponent = np.log(reduction) / np.log(length / times[middle])
    return float(length * min(growth, _MAX_GROWTH ** np.clip(exponent - 1, 0, 1) ** 2))


def estimate_correlation(window: Window) -> float:
    """Return the lag-1 autocorrelation of the slowest quantity over the transitions of ``window``.

    Unlike the checkpoints, this includes the rejections that concentrate in one region.
    """
    rows = np.roll(np.hstack([window.positions, window.nonlinear_slacks]), -window.transitions, 0)
    scores = _compute_normal_scores(rows[:, None])
    pairs = np.hstack([scores[..., :-1], scores[..., 1:]])
    correlations = np.maximum(_correlate_with_start(pairs), _correlate_with_start(pairs**2))
    return float(1 - 2 / (1 + _estimate_slowest_time(correlations, 1.0)[0]))


def choose_transition_count(correlation: float, cost: float) -> int:
    """Return the fewest transitions for each draw that mix well and nearly maximise ESS per time.

    A transition has the autocorrelation ``correlation``, and takes ``cost`` nanoseconds.
    """
    counts = np.arange(MIN_TRANSITIONS, _MAX_TRANSITIONS + 1)
    correlations = correlation**counts
    rates = (1 - correlations) / (1 + correlations) / (_CALL_COST + counts * cost)
    is_sufficient = (correlations <= _MAX_DRAW_CORRELATION) | (counts * cost >= _MAX_RUN_COST)
    is_sufficient[: np.argmax(rates >= _MIN_RELATIVE_EFFICIENCY * rates.max())] = False
    return int(counts[is_sufficient].min(initial=_MAX_TRANSITIONS))


def _compute_normal_scores(paths: Floats) -> np.ndarray:
    """Replace each value by the normal quantile of its rank, and drop the constant quantities.

    The axes are reversed, to (quantity, checkpoint, trajectory), so that every sum is contiguous.
    """
    rows = paths.T.reshape(paths.shape[-1], -1)
    rows = rows[np.ptp(rows, axis=1) > 0]
    scores, count = np.empty(rows.shape, np.float32), rows.shape[1]
    order = np.argsort(rows) + count * np.arange(len(rows))[:, None]
    scores.put(order, ndtri((np.arange(count) + 0.5) / count))
    return scores.reshape(len(rows), *paths.T.shape[1:])


def _compute_principal_component(scores: Floats) -> Floats:
    """Project ``scores`` on their widest direction, which no single coordinate need reveal."""
    starts = scores[:, 0] - scores[:, 0].mean(axis=1, keepdims=True)
    is_tall = len(starts) > starts.shape[1]
    gram = starts.T @ starts if is_tall else starts @ starts.T
    vector = linalg.eigh(gram, subset_by_index=[len(gram) - 1] * 2)[1][:, 0]
    return np.tensordot(starts @ vector if is_tall else vector, scores, 1)


def _estimate_slowest_time(correlations: Floats, acceptance_rate: float) -> Floats:
    """Return the slowest autocorrelation time in each row of accepted moves' ``correlations``."""
    times = 2 / (acceptance_rate * (1 - correlations.clip(0, 1 - 1e-6))) - 1
    return np.mean(times**_NORM_ORDER, axis=1) ** (1 / _NORM_ORDER)


def _correlate_with_start(values: Floats) -> Floats:
    """Correlate each later checkpoint with the first, and return a row for each of them."""
    centred = values - values.mean(axis=-1, keepdims=True)
    norms = np.sqrt(np.vecdot(centred, centred)).astype(float)
    products = np.vecdot(centred[:, :1], centred[:, 1:])
    return (products / np.maximum(norms[:, :1] * norms[:, 1:], 1e-100)).T
