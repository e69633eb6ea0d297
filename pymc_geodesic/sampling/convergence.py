"""ESS and R-hat for thousands of columns at once, to decide when sampling can stop.

These are ArviZ's rank-normalised split estimators (Vehtari et al., 2021). ArviZ processes one
column at a time, which takes longer than sampling does.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from pymc_geodesic.common.arrays import Bools, Floats, Ints

# The thresholds of PyMC's own warnings.
MAX_R_HAT = 1.01
MIN_ESS_PER_CHAIN = 100

MIN_DRAWS = 8
_BATCH_ELEMENTS = 100_000
"""Columns are processed in batches of about this many elements, which fit in the CPU cache."""


class Convergence(NamedTuple):
    """The minimum bulk or tail ESS, and the maximum R-hat, over the non-constant columns."""

    ess: float
    r_hat: float

    def passes_with_margin(self, chain_count: int) -> bool:
        """Return whether PyMC's thresholds hold, the one on the ESS by a factor of two."""
        return self.r_hat <= MAX_R_HAT and self.ess >= 2 * MIN_ESS_PER_CHAIN * chain_count


def assess_convergence(draws: Floats, columns: Ints | None = None) -> Convergence:
    """Summarise `columns`, by default all, of `draws` shaped (chain, draw, column)."""
    varying = np.flatnonzero(np.ptp(draws, axis=(0, 1)) > 0)
    if columns is not None:
        varying = np.intersect1d(varying, columns)
    if draws.shape[1] < 4 and len(varying):
        return Convergence(0.5, np.inf)
    bulk, tail, r_hat = compute_column_diagnostics(draws, varying)
    return Convergence(float(np.min([bulk, tail], initial=np.inf)), float(r_hat.max(initial=1.0)))


def compute_column_diagnostics(draws: Floats, columns: Ints) -> Floats:
    """Return the bulk ESS, the tail ESS and R-hat of `columns`, as three rows.

    `draws` is shaped (chain, draw, column).
    """
    diagnostics = np.empty((3, len(columns)))
    batch_size = max(1, _BATCH_ELEMENTS // (draws.shape[0] * draws.shape[1]))
    draw_count = 2 * draws.shape[0] * (draws.shape[1] // 2)
    score_table = ndtri((np.arange(2 * draw_count) / 2 + 0.625) / (draw_count + 0.25))
    for start in range(0, len(columns), batch_size):
        halves = _split_chains(draws[..., columns[start : start + batch_size]])
        scores, folded_scores, low, high = _normalize_ranks(halves, score_table)
        diagnostics[:, start : start + batch_size] = (
            _compute_split_ess(scores),
            np.minimum(_compute_split_ess(halves <= low), _compute_split_ess(halves <= high)),
            np.maximum(_compute_split_r_hat(scores), _compute_split_r_hat(folded_scores)),
        )
    return diagnostics


def compute_ess(draws: Floats) -> Floats:
    """Return the ESS for the mean of each column of `draws`, shaped (chain, draw, column)."""
    return _compute_split_ess(_split_chains(draws))


def _split_chains(draws: Floats) -> Floats:
    """Rearrange `draws` from (chain, draw, column) to (column, half chain, draw)."""
    half_length = draws.shape[1] // 2
    halves = np.concatenate([draws[:, :half_length], draws[:, -half_length:]])
    return np.ascontiguousarray(halves.transpose(2, 0, 1))


def _normalize_ranks(halves: Floats, score_table: Floats) -> tuple[Floats, Floats, Floats, Floats]:
    """Return the normal scores of the values and of their distances from the median, and the 5%
    and 95% quantiles of each column.
    """
    pooled = halves.reshape(len(halves), -1)
    draw_count = pooled.shape[1]
    row_starts = draw_count * np.arange(len(pooled))[:, None]
    order = np.argsort(pooled, axis=1) + row_starts
    ordered = pooled.take(order)
    indices = np.array([0.05, 0.5, 0.95]) * (draw_count - 1)
    below, above = np.floor(indices).astype(int), np.ceil(indices).astype(int)
    low, median, high = ((ordered[:, below] + ordered[:, above]) / 2).T[..., None]
    # The distances form two sorted runs, which the stable sort merges in linear time.
    distances = np.abs(ordered - median)
    merged = np.argsort(distances, axis=1, kind="stable") + row_starts
    return (
        _score_ranks(ordered, order, score_table).reshape(halves.shape),
        _score_ranks(distances.take(merged), order.take(merged), score_table).reshape(halves.shape),
        low[..., None],
        high[..., None],
    )


def _score_ranks(ordered: Floats, order: Ints, score_table: Floats) -> Floats:
    """Return the score of each value of the sorted rows ``ordered``, at its flat index ``order``.

    ``score_table`` is indexed by twice the rank. Equal values all receive their mean rank.
    """
    sorted_scores = np.tile(score_table[::2], len(ordered))
    equals_next = np.zeros(ordered.shape, dtype=bool)
    equals_next[:, :-1] = ordered[:, 1:] == ordered[:, :-1]
    first, last = np.flatnonzero(np.diff(equals_next.ravel(), prepend=False)).reshape(-1, 2).T
    is_tied = equals_next.ravel()
    is_tied[last] = True
    doubled_ranks = (first + last) % (2 * ordered.shape[1])
    sorted_scores[is_tied] = np.repeat(score_table[doubled_ranks], last - first + 1)
    scores = np.empty(ordered.size)
    scores[order.ravel()] = sorted_scores
    return scores


def _compute_split_r_hat(halves: Floats) -> Floats:
    between = halves.mean(axis=2).var(axis=1, ddof=1)
    within = np.maximum(halves.var(axis=2, ddof=1).mean(axis=1), 1e-300)
    return np.sqrt(between / within + 1 - 1 / halves.shape[2])


def _compute_split_ess(halves: Floats | Bools) -> Floats:
    """Return each column's ESS by Geyer's initial monotone sequence, computing no further lags."""
    column_count, chain_count, length = halves.shape
    means = halves.mean(axis=2)
    centred = halves - means[..., None]

    def compute_autocovariance(lag: int) -> Floats:
        products = np.vecdot(centred[..., lag:], centred[..., : length - lag])
        return products.mean(axis=1) / length

    variance = compute_autocovariance(0)
    within = variance * length / (length - 1)
    pooled = np.maximum(variance + means.var(axis=1, ddof=1), 1e-300)
    is_constant = pooled == 1e-300
    autocorrelation_time = np.full(column_count, -1.0)
    active, min_pair = np.arange(column_count), np.full(column_count, np.inf)
    for lag in range(0, length - 3, 2):
        even = 1 - (within - compute_autocovariance(lag)) / pooled if lag else np.ones(column_count)
        pair = even + 1 - (within - compute_autocovariance(lag + 1)) / pooled
        min_pair, is_unfinished = np.minimum(min_pair, pair), (pair > 0) & ~is_constant[active]
        autocorrelation_time[active] += np.where(is_unfinished, 2 * min_pair, np.maximum(even, 0))
        if not is_unfinished.any():
            break
        if not is_unfinished.all():
            active, min_pair, centred, within, pooled = (
                array[is_unfinished] for array in (active, min_pair, centred, within, pooled)
            )
    autocorrelation_time[is_constant] = 1
    draw_count = chain_count * length
    return draw_count / np.maximum(autocorrelation_time, 1 / np.log10(draw_count))
