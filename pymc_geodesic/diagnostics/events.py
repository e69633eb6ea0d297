"""Gillman's bound on the error of an event's frequency in a reversible Markov chain.

For ``c`` independent chains of ``k`` draws, with spectral gap ``ε`` and warm-start constant ``N``,

    P(|frequency − probability| >= γ) <= 2 [(1 + γε/10) N exp(−k γ² ε / 20)]ᶜ.

Gillman states it for one chain. His proof bounds a moment generating function, and those of
independent chains multiply.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike
from scipy.optimize import brentq

from pymc_geodesic.common.arrays import Floats
from pymc_geodesic.common.counts import require_count
from pymc_geodesic.common.progress import report_progress
from pymc_geodesic.sampling.convergence import compute_ess
from pymc_geodesic.sampling.traces import get_draws

# Each half of a chain must be long enough for the first pair of autocorrelations.
_MIN_DRAWS = 8
# The search for the slowest linear combination overfits unless draws far outnumber the series.
_DRAWS_PER_COMBINED_SERIES = 100
_MAX_COMBINED_SERIES = 200


@dataclass(frozen=True)
class EventProbability:
    """The estimated probability of an event, with its standard error and a confidence interval."""

    probability: float
    mcse: float
    """The Monte Carlo standard error. It is NaN if the event occurred in all draws or in none."""
    interval: tuple[float, float]
    """Gillman's interval, which holds at any number of draws."""
    confidence: float
    gap: float
    warm_start: float
    proven: bool
    """Whether the caller passed `gap` and `warm_start`. If not, the interval is optimistic."""

    def __str__(self) -> str:
        low, high = self.interval
        return (
            f"{self.probability:.4g} (MCSE {self.mcse:.2g}); {100 * self.confidence:g}% interval "
            f"[{low:.4g}, {high:.4g}], {'proven for' if self.proven else 'estimated with'} "
            f"gap {self.gap:.3g} and warm start {self.warm_start:.3g}"
        )


@report_progress("Estimating the probability")
def event_probability(
    idata: Any,
    event: Callable[[Any], ArrayLike] | ArrayLike,
    *,
    confidence: float = 0.95,
    gap: float | None = None,
    warm_start: float | None = None,
) -> EventProbability:
    """Estimate the probability of an event from the draws of a reversible Markov chain.

    Parameters
    ----------
    idata : DataTree, Dataset or array
        A trace with a posterior group, one of its groups, or an array of states with shape
        ``(chain, draw, ...)``.
    event : array of bool, or callable
        The event's indicator, with shape ``(chain, draw)``, or a function that computes it from the
        posterior.
    confidence : float, default 0.95
        The minimum probability with which the interval contains the true value.
    gap : float, optional
        A lower bound on the spectral gap ``1 − λ₂``, where ``λ₂`` is the second largest eigenvalue
        of the transition from one stored draw to the next. By default it is estimated from the
        trace. That estimate is optimistic, since it cannot detect regions that no chain visited.
    warm_start : float, optional
        An upper bound on ``N = ‖q / √π‖₂``, where ``q`` is the distribution of the first draw and
        ``π`` is the target. ``N <= √M`` if ``q <= M π``. The default is 1, which assumes that
        warm-up has converged.

    Returns
    -------
    EventProbability
        The frequency ``probability``, its standard error ``mcse``, Gillman's ``interval``, the
        constants ``confidence``, ``gap`` and ``warm_start``, and ``proven``, which is True if the
        caller passed both ``gap`` and ``warm_start``.

    Raises
    ------
    ValueError
        If ``event`` is not one boolean per draw, ``idata`` has fewer than 8 draws per chain, or a
        constant is out of range.

    Examples
    --------
    >>> states = np.random.default_rng(0).normal(size=(4, 1000))
    >>> result = event_probability(states, states > 0)
    >>> round(result.probability, 1)
    0.5
    """
    posterior = _read_posterior(idata)
    indicator = _validate_indicator(event(posterior) if callable(event) else event, posterior)
    chains, draws = indicator.shape
    proven = gap is not None and warm_start is not None
    warm_start = 1.0 if warm_start is None else warm_start
    _validate_constants(confidence, gap, warm_start)
    if gap is None:
        gap = _estimate_gap(np.dstack([indicator, *_list_series(idata, posterior)]))

    def compute_exponent_excess(error: float) -> float:
        return draws * gap * error**2 - _compute_required_exponent(
            error, gap, warm_start, confidence, chains
        )

    error = brentq(compute_exponent_excess, 0, 1) if compute_exponent_excess(1) > 0 else 1.0
    probability, mcse = float(indicator.mean()), math.nan
    if 0 < probability < 1:
        mcse = math.sqrt(indicator.var() / compute_ess(indicator[..., None])[0])
    interval = max(probability - error, 0.0), min(probability + error, 1.0)
    return EventProbability(probability, mcse, interval, confidence, gap, warm_start, proven)


def draws_needed(
    error: float, *, gap: float, confidence: float = 0.95, warm_start: float = 1.0, chains: int = 1
) -> int:
    """Compute the chain length at which Gillman's bound on any event's frequency is ``error``.

    Parameters
    ----------
    error : float
        The maximum absolute difference between frequency and probability, between 0 and 1.
    gap : float
        A lower bound on the spectral gap. `event_probability` defines it and returns an estimate.
    confidence : float, default 0.95
        The minimum probability with which the difference is less than ``error``.
    warm_start : float, default 1.0
        An upper bound on the warm-start constant, as in `event_probability`.
    chains : int, default 1
        The number of independent chains whose draws are pooled.

    Returns
    -------
    int
        The number of draws per chain.

    Raises
    ------
    ValueError
        If an argument is out of range.

    Examples
    --------
    >>> draws_needed(0.1, gap=0.5)
    14776
    """
    _validate_constants(confidence, gap, warm_start)
    if not 0 < error < 1:
        raise ValueError(f"error must be between 0 and 1, not {error}.")
    require_count("chains", chains)
    return math.ceil(
        _compute_required_exponent(error, gap, warm_start, confidence, chains) / (gap * error**2)
    )


def _compute_required_exponent(
    error: float, gap: float, warm_start: float, confidence: float, chains: int
) -> float:
    """Return the value of ``k γ² ε`` at which the bound equals ``1 − confidence``."""
    log_prefactor = math.log((1 + error * gap / 10) * warm_start)
    return 20 * (log_prefactor + math.log(2 / (1 - confidence)) / chains)


def _estimate_gap(series: Floats) -> float:
    """Bound the gap by the maximum autocorrelation time of functions of ``series``.

    In a reversible chain, the autocorrelation time of every function satisfies
    ``τ <= 2 / gap − 1``. The result is 0 if all series are constant.
    """
    series = _standardize_series(series)
    if series.shape[-1] == 0:
        return 0.0
    # Long trajectories make a coordinate antithetic while its square still mixes slowly.
    series = np.dstack([series, _standardize_series(series**2)])
    times = _estimate_autocorrelation_times(series)
    count = min(series[..., 0].size // _DRAWS_PER_COMBINED_SERIES, _MAX_COMBINED_SERIES)
    max_time = times.max()
    if count > 1:
        combination = _find_slowest_combination(series[..., np.argsort(-times)[:count]])
        max_time = max(max_time, _estimate_autocorrelation_times(combination)[0])
    return min(1.0, 2 / (1 + float(max_time)))


def _find_slowest_combination(series: Floats) -> Floats:
    """Return the unit-variance linear combination with the minimum mean squared increment.

    It finds, for example, a slack that mixes slowly although its variables mix quickly.
    """
    pooled = series.reshape(-1, series.shape[-1])
    variances, eigenvectors = np.linalg.eigh(pooled.T @ pooled)
    # Equality constraints make some combinations constant.
    is_varying = variances > 1e-12 * variances[-1]
    whitened = series @ (eigenvectors[:, is_varying] / np.sqrt(variances[is_varying]))
    increments = np.diff(whitened, axis=1).reshape(-1, whitened.shape[-1])
    return whitened @ np.linalg.eigh(increments.T @ increments).eigenvectors[:, :1]


def _standardize_series(series: Floats) -> Floats:
    """Centre and scale ``series`` over all chains, dropping the constant and non-finite ones."""
    series = series[..., np.isfinite(series).all(axis=(0, 1))]
    series = series[..., np.ptp(series, axis=(0, 1)) > 1e-12 * np.abs(series).max(axis=(0, 1))]
    return (series - series.mean(axis=(0, 1))) / series.std(axis=(0, 1))


def _estimate_autocorrelation_times(series: Floats) -> Floats:
    return series[..., 0].size / compute_ess(series)


def _read_posterior(idata: Any) -> Any:
    """Return the draws of ``idata``, as a ``Dataset`` or an array."""
    if isinstance(idata, xr.DataArray):
        return idata.transpose("chain", "draw", ...)
    if isinstance(idata, np.ndarray | list):
        return np.asarray(idata)
    if (posterior := get_draws(idata)) is None:
        raise ValueError(
            "idata must be a trace with a posterior group, or an array shaped (chain, draw, ...)."
        )
    return posterior


def _list_series(idata: Any, posterior: Any) -> list[Floats]:
    """List the numeric variables and any stored log-density, with shape (chain, draw, element)."""
    arrays = [posterior]
    if isinstance(posterior, xr.Dataset):
        variables = list(posterior.values())
        if "lp" in getattr(idata, "sample_stats", ()):
            variables.append(idata.sample_stats["lp"].reindex_like(posterior))
        sampled = [v for v in variables if {"chain", "draw"} <= set(v.dims)]
        arrays = [v.transpose("chain", "draw", ...) for v in sampled]
    numeric = [np.asarray(a, dtype=float) for a in arrays if a.dtype.kind in "biuf"]
    return [a.reshape(*a.shape[:2], -1) for a in numeric]


def _validate_indicator(event: Any, posterior: Any) -> Floats:
    """Return ``event`` as zeros and ones with shape (chain, draw), or raise `ValueError`."""
    if isinstance(posterior, xr.Dataset):
        shape = posterior.sizes["chain"], posterior.sizes["draw"]
    else:
        shape = posterior.shape[:2]
    if len(shape) < 2 or shape[0] < 1 or shape[1] < _MIN_DRAWS:
        raise ValueError(
            f"idata must have shape (chain, draw, ...) with at least {_MIN_DRAWS} draws, "
            f"not {shape}. For a single chain, pass states[None]."
        )
    if isinstance(event, xr.DataArray):
        event = event.transpose("chain", "draw", ..., missing_dims="ignore")
    event = np.asarray(event)
    if event.dtype != bool:
        raise ValueError(
            f"event must be boolean, not {event.dtype}. Write it as a comparison, "
            "such as lambda posterior: posterior['x'] > 0."
        )
    if event.shape != shape:
        raise ValueError(
            f"event must have one value for each draw, shape {shape}, not {event.shape}. "
            "Reduce other dimensions with .all() or .any()."
        )
    return event.astype(float)


def _validate_constants(confidence: float, gap: float | None, warm_start: float) -> None:
    if not 0 < confidence < 1:
        raise ValueError(f"confidence must be between 0 and 1, not {confidence}.")
    if gap is not None and not 0 < gap <= 2:
        raise ValueError(f"gap is 1 − λ₂, so it must be above 0 and at most 2, not {gap}.")
    if not 1 <= warm_start < math.inf:
        raise ValueError(f"warm_start must be finite and at least 1, not {warm_start}.")
