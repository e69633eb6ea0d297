"""Shorten PyMC's convergence checks, which take longer than the walk does on many variables."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from math import prod
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr
from pymc.sampling import mcmc
from pymc.stats.convergence import SamplerWarning, warn_divergences, warn_treedepth

from pymc_geodesic.common.arrays import Floats, Ints
from pymc_geodesic.compat.call_stack import get_sample_locals, report_sample_progress
from pymc_geodesic.compat.compound import find_steps
from pymc_geodesic.compat.wrapping import wrap_function
from pymc_geodesic.sampling.convergence import Convergence, compute_column_diagnostics

_WORST_COUNT, _R_HAT_TOLERANCE = 2, 5e-4
"""ArviZ's estimates may differ slightly from this package's."""
_MIN_CHECKED_DRAWS, _RECOMMENDED_CHAINS = 100, 4
"""Below these, PyMC has messages of its own."""


def patch_convergence_checks(step_class: type) -> None:
    wrap_function(mcmc, "run_convergence_checks", partial(_check_convergence, step_class))


def _check_convergence(step_class: type, original: Any, idata: Any, model: pm.Model) -> Any:
    """PyMC warns of the maximum R-hat and the minimum ESS, so it needs only the worst elements."""
    sample_locals = get_sample_locals()
    if not find_steps(sample_locals.get("step"), step_class):
        return original(idata, model)
    # The report of a MultiTrace keeps the diagnostics of every element.
    keeps_diagnostics = not sample_locals.get("return_inferencedata")
    with report_sample_progress("Checking convergence"):
        if keeps_diagnostics or "posterior" not in idata:
            return original(idata, model)
        return _check_worst_elements(original, idata, model, max(sample_locals.get("cores", 1), 1))


def _check_worst_elements(
    original: Any, idata: xr.DataTree, model: pm.Model, thread_count: int
) -> list[SamplerWarning]:
    posterior = idata["posterior"].to_dataset()
    names = [rv.name for rv in model.free_RVs if rv.name in posterior]
    chain_count, draw_count = posterior.sizes["chain"], posterior.sizes["draw"]
    if not names or chain_count == 1 or draw_count < _MIN_CHECKED_DRAWS:
        return original(idata, model)
    worst = [_select_worst_columns(posterior[name].values, thread_count) for name in names]
    draws, diagnostics = (np.concatenate(parts, axis=-1) for parts in zip(*worst, strict=True))
    if diagnostics.size == 0:
        return original(idata, model)
    ess, _, r_hat = diagnostics
    convergence = Convergence(ess.min(), r_hat.max() + _R_HAT_TOLERANCE)
    if chain_count >= _RECOMMENDED_CHAINS and convergence.passes_with_margin(chain_count):
        return warn_divergences(idata) + warn_treedepth(idata)
    selected = draws[..., _find_worst_indices(diagnostics)]
    posterior = xr.Dataset({names[0]: (("chain", "draw", "element"), selected)})
    groups = {"posterior": posterior, "sample_stats": idata["sample_stats"]}
    return original(xr.DataTree.from_dict(groups), model)


def _select_worst_columns(values: np.ndarray, thread_count: int) -> tuple[Floats, Floats]:
    """Return the draws and the diagnostics of the worst non-constant elements of a variable."""
    draws = values.reshape(*values.shape[:2], prod(values.shape[2:])).astype(float, copy=False)
    ranges = np.ptp(draws, axis=(0, 1))
    varying = np.flatnonzero((ranges > 0) & (ranges < np.inf))
    diagnose = partial(compute_column_diagnostics, draws)
    if thread_count == 1 or len(varying) <= 2 * _WORST_COUNT:
        diagnostics = diagnose(varying)
    else:
        with ThreadPoolExecutor(thread_count) as pool:
            diagnostics = np.hstack(list(pool.map(diagnose, np.array_split(varying, thread_count))))
    worst = _find_worst_indices(diagnostics)
    return draws[..., varying[worst]], diagnostics[:, worst]


def _find_worst_indices(diagnostics: Floats) -> Ints:
    """Return the columns with the lowest bulk ESS or the highest R-hat."""
    ess, _, r_hat = diagnostics
    return np.union1d(np.argsort(ess)[:_WORST_COUNT], np.argsort(-r_hat)[:_WORST_COUNT])
