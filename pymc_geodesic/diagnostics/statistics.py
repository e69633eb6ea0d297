"""Estimates and convergence statistics for each of many quantities."""

import numpy as np
import pandas as pd

from pymc_geodesic.common.arrays import Bools, Floats
from pymc_geodesic.diagnostics.quantities import Quantities
from pymc_geodesic.sampling.convergence import (
    MAX_R_HAT,
    MIN_DRAWS,
    MIN_ESS_PER_CHAIN,
    compute_column_diagnostics,
    compute_ess,
)

_BATCH_SIZE = 64
"""The number of columns that are copied at a time."""


def is_constant_column(draws: Floats) -> Bools:
    """Return whether each column of ``draws`` (chain, draw, column) is constant up to round-off."""
    low, high = draws.min(axis=(0, 1)), draws.max(axis=(0, 1))
    return np.isclose(low, high, rtol=1e-14, atol=0)


def describe_quantities(quantities: Quantities, *, are_derived: bool = False) -> pd.DataFrame:
    """Tabulate estimates, convergence statistics and a status for each of the ``quantities``.

    With ``are_derived``, constant draws have the status "constant" instead of "stuck", since a
    Deterministic can be constant in a chain that mixes.
    """
    draws = quantities.draws
    chains, draw_count, quantity_count = draws.shape
    if draw_count < MIN_DRAWS:
        raise ValueError(
            f"ESS and R-hat need {MIN_DRAWS} draws per chain, and idata has {draw_count}."
        )
    is_finite, is_constant = np.isfinite(draws).all(axis=(0, 1)), is_constant_column(draws)
    cases = {
        "not finite": ~is_finite,
        "fixed": quantities.is_fixed,
        "constant" if are_derived else "stuck": is_constant,
    }
    status = np.select(list(cases.values()), list(cases), "ok").astype(object)

    # A constant quantity has no Monte Carlo error.
    columns = ["mean", "sd", "5%", "95%", "mcse_mean", "ess_bulk", "ess_tail", "r_hat"]
    table, first_draw = (
        np.tile([0, 0, 0, 0, 0, np.inf, np.inf, 1], (quantity_count, 1)),
        draws[0, 0],
    )
    table[:, [0, 2, 3]] = first_draw[:, None]
    table[status == "stuck", 4:] = np.inf, 0, 0, np.inf
    table[~is_finite] = np.nan

    varying = np.flatnonzero(status == "ok")
    for start in range(0, len(varying), _BATCH_SIZE):
        rows = varying[start : start + _BATCH_SIZE]
        table[rows, :5] = _compute_estimates(draws[..., rows])
    table[varying, 5:] = compute_column_diagnostics(draws, varying).T

    frame = pd.DataFrame(table, quantities.labels, columns)
    has_low_ess = frame[["ess_bulk", "ess_tail"]].min(axis=1) < MIN_ESS_PER_CHAIN * chains
    status[(status == "ok") & (frame["r_hat"] > MAX_R_HAT).to_numpy()] = "high R-hat"
    status[(status == "ok") & has_low_ess.to_numpy()] = "low ESS"
    return frame.assign(status=status)


def _compute_estimates(draws: Floats) -> Floats:
    """Return a row for each column of ``draws``: mean, sd, 5% and 95% quantiles, and MCSE."""
    sorted_draws = np.sort(draws.reshape(-1, draws.shape[2]).T.copy(), axis=1)
    mean, sd = sorted_draws.mean(axis=1), sorted_draws.std(axis=1, ddof=1)
    low, high = sorted_draws[
        :, np.rint(np.array([0.05, 0.95]) * (sorted_draws.shape[1] - 1)).astype(int)
    ].T
    return np.column_stack([mean, sd, low, high, sd / np.sqrt(compute_ess(draws))])
