"""`compare_with_nuts`: sample one model with several samplers, and tabulate their efficiency."""

import warnings
from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
from pymc.blocking import PointType
from pymc.model.core import BaseModel
from scipy.special import ndtri

from pymc_geodesic.common.arrays import Floats
from pymc_geodesic.common.counts import require_count
from pymc_geodesic.common.progress import report_progress
from pymc_geodesic.compat.guards import disable_guards
from pymc_geodesic.diagnostics.display import Table
from pymc_geodesic.diagnostics.domain import Domain
from pymc_geodesic.diagnostics.null_space import NullSpaceModel, needs_null_space
from pymc_geodesic.diagnostics.quantities import Quantities, Trace, join_quantities
from pymc_geodesic.diagnostics.runs import (
    NUTS_RUNNERS,
    InitialPoints,
    Run,
    RunSettings,
    find_initial_points,
    require_nonzero_gradient,
    run_walk,
)
from pymc_geodesic.diagnostics.statistics import describe_quantities
from pymc_geodesic.model import GeodesicWalk, read_region, unconstrain
from pymc_geodesic.model.graph.evaluation import get_shape
from pymc_geodesic.model.libraries.models import get_pymc_model
from pymc_geodesic.sampling.convergence import MIN_DRAWS

_BASELINE = "GeodesicWalk"
"""The name of the row with which the others are compared."""
_SIGNIFICANCE_LEVEL = 1e-4
"""The family-wise error rate of the test that two samplers have the same means."""


class Comparison(Table):
    """The table that `compare_with_nuts` returns, with the draws that it was computed from."""

    _metadata = ["traces", "min_ess_label", "min_ess_draws"]  # noqa: RUF012
    traces: dict[str, Any]
    """Each sampler's trace, including warm-up."""
    min_ess_label: str
    """The label of the variable or slack with the minimum bulk ESS over all runs."""
    min_ess_draws: dict[str, Floats]
    """Each sampler's draws of that quantity, with shape (chain, draw)."""


def compare_with_nuts(
    model: pm.Model | None = None,
    *,
    nuts_model: pm.Model | None = None,
    nuts_sampler: str | Sequence[str] = "pymc",
    draws: int = 1000,
    tune: int = 1000,
    chains: int = 4,
    target_accept: float = 0.8,
    random_seed: Any = None,
    progressbar: bool = False,
) -> Comparison:
    """Sample a model with `GeodesicWalk` and with NUTS, and tabulate their efficiency.

    The samplers run on one core, from the same feasible initial points. NUTS samples the null space
    of any equalities, and rejects proposals that violate an inequality. If all constraints are
    linear, NUTS also samples `unconstrain(model)`, which suits it best where no transform exists.

    Parameters
    ----------
    model : pm.Model, optional
        The constrained model. The default is the model on the context stack.
    nuts_model : pm.Model, optional
        An equivalent model that NUTS samples in place of both of the above, for example one with
        transforms instead of constraints. It must have each free variable of ``model`` under the
        same name, as a free variable or a Deterministic.
    nuts_sampler : str or list of str, default "pymc"
        The implementation of NUTS: ``"pymc"``, ``"nutpie"``, or a list of both.
    draws, tune, chains, target_accept, random_seed
        As for ``pm.sample``. Every sampler receives the same values.
    progressbar : bool, default False
        Whether to show progress. Rendering the bar counts towards the measured time.

    Returns
    -------
    pandas.DataFrame
        A row for each sampler. The attribute ``traces`` maps each row's name to its trace.

        - ``seconds``, ``gradients``: the totals for warm-up and draws, excluding compilation.
        - ``ess_bulk``, ``ess_tail``, ``r_hat``: the worst value over free variables and slacks.
        - ``ess_per_second``, ``ess_per_gradient``: computed from the smaller of the two ESS.
        - ``divergences``: the count after warm-up.
        - ``disagreement``: the maximum difference between a mean and that of `GeodesicWalk`, in
          standard errors.
        - ``converged``: whether R-hat is at most 1.01, and both ESS are at least 100 per chain.
        - ``walk_speedup``: the ESS per second of `GeodesicWalk` divided by that of this row. It is
          NaN unless both runs converged and their means agree.

    Raises
    ------
    ValueError
        If an argument is invalid, ``nuts_model`` lacks a variable, the feasible set is a single
        point, or the requested NUTS cannot sample the model.
    ImportError
        If ``nuts_sampler`` requests nutpie and it is not installed.

    Examples
    --------
    >>> with pm.Model():
    ...     constrain("increasing", pt.diff(pm.Normal("x", shape=3)) >= 0)
    ...     table = compare_with_nuts(random_seed=1)
    >>> list(table.index)
    ['GeodesicWalk', 'NUTS', 'NUTS, unconstrained']
    """
    model = get_pymc_model(model)
    samplers = _validate_samplers(nuts_sampler, model if nuts_model is None else nuts_model)
    require_count("draws", draws, MIN_DRAWS)
    require_count("tune", tune, 1)
    require_count("chains", chains, 1)
    if nuts_model is not None:
        _require_same_variables(model, nuts_model)
    seed = int(np.random.default_rng(random_seed).integers(2**31))
    settings = RunSettings(draws, tune, chains, target_accept, seed, progressbar)

    with report_progress("Compiling the model", progressbar):
        step = GeodesicWalk(model=model, target_accept=target_accept)
    region = step.problem.region
    domain = Domain.from_region(region, step.problem.reduced)
    if domain.reduced.dim == 0:
        raise ValueError(
            "The feasible set of `model` is a single point, so there is nothing to compare."
        )
    initial_points = find_initial_points(step, settings)
    if nuts_model is None:
        nuts_input = _prepare_nuts_input(step, initial_points)
    elif read_region(nuts_model).natural:
        initializer = GeodesicWalk(model=nuts_model)
        nuts_input = _prepare_nuts_input(initializer, find_initial_points(initializer, settings))
    else:
        nuts_input = nuts_model, None
    inputs_by_suffix = {"": nuts_input}
    if nuts_model is None and region.natural and not domain.nonlinear:
        inputs_by_suffix[", unconstrained"] = unconstrain(model), None

    with disable_guards():
        if "nutpie" in samplers:
            require_nonzero_gradient(*nuts_input)
        runs = {_BASELINE: run_walk(step, model, initial_points, settings)}
        for suffix, nuts_input in inputs_by_suffix.items():
            for name, run_nuts in (NUTS_RUNNERS[sampler] for sampler in samplers):
                runs[name + suffix] = run_nuts(*nuts_input, settings)
    return tabulate_runs(runs, domain)


def _validate_samplers(nuts_sampler: str | Sequence[str], model: pm.Model) -> list[str]:
    """Return the distinct names in ``nuts_sampler``, or raise if one cannot sample ``model``."""
    samplers = list(nuts_sampler) if isinstance(nuts_sampler, list | tuple) else [nuts_sampler]
    if not samplers or any(sampler not in NUTS_RUNNERS for sampler in samplers):
        raise ValueError(f'nuts_sampler takes "pymc", "nutpie" or both, not {nuts_sampler!r}.')
    if not isinstance(model, BaseModel):
        raise TypeError(f"nuts_model must be a pm.Model, not a {type(model).__name__}.")
    if "nutpie" in samplers and find_spec("nutpie") is None:
        raise ImportError('nuts_sampler="nutpie" requires that package: pip install nutpie')
    if "nutpie" in samplers and (discrete := [value.name for value in model.discrete_value_vars]):
        raise ValueError(
            f'nutpie cannot sample the discrete variables {discrete}. Pass nuts_sampler="pymc".'
        )
    return [str(sampler) for sampler in dict.fromkeys(samplers)]


def _require_same_variables(model: pm.Model, nuts_model: pm.Model) -> None:
    available = {v.name: v for v in nuts_model.free_RVs + nuts_model.deterministics}
    for rv in model.free_RVs:
        shape = get_shape(rv)
        if rv.name not in available or get_shape(available[rv.name]) != shape:
            raise ValueError(
                f"nuts_model needs a variable {rv.name!r} of shape {shape}, to compare with that "
                f"of `model`. Add it with pm.Deterministic({rv.name!r}, ...)."
            )


def _prepare_nuts_input(
    step: GeodesicWalk, initial_points: list[PointType]
) -> tuple[pm.Model, InitialPoints]:
    """Return the model of ``step`` and ``initial_points``, in the null space of any equalities."""
    problem = step.problem
    domain = Domain.from_region(problem.region, problem.reduced)
    if not needs_null_space(problem.region, domain, initial_points[0]):
        return problem.model, initial_points
    null_space = NullSpaceModel(problem.region, domain)
    points = [null_space.convert_point(problem.coordinates.read(p), p) for p in initial_points]
    return null_space.model, points


def tabulate_runs(runs: dict[str, Run], domain: Domain) -> Comparison:
    """Compute the comparison table of finished ``runs``, of which the first is `GeodesicWalk`'s."""
    quantities = {name: _select_quantities(Trace(run.idata, domain)) for name, run in runs.items()}
    summaries = {name: describe_quantities(quantities[name]) for name in runs}
    baseline = summaries[_BASELINE]
    rows = [_build_row(runs[name], summaries[name], baseline) for name in runs]
    table = Comparison(rows, list(runs))

    critical_value = -ndtri(_SIGNIFICANCE_LEVEL / (2 * len(baseline)))
    both_converged = table["converged"] & table.loc[_BASELINE, "converged"]
    is_consistent, rate = table["disagreement"] <= critical_value, table["ess_per_second"]
    table["walk_speedup"] = (rate[_BASELINE] / rate).where(both_converged & is_consistent)
    for name in table.index[both_converged & ~is_consistent]:
        warnings.warn(
            f"{name} and {_BASELINE} both converged, but their means of "
            f"{_compute_z_scores(summaries[name], baseline).idxmax()} differ by "
            f"{table.loc[name, 'disagreement']:.1f} standard errors. Check that nuts_model has the "
            "same prior, including Jacobians, and that the posterior has only one mode.",
            stacklevel=3,
        )

    index = int(np.min([summary["ess_bulk"] for summary in summaries.values()], axis=0).argmin())
    table.traces = {name: run.idata for name, run in runs.items()}
    table.min_ess_label = baseline.index[index]
    table.min_ess_draws = {name: quantities[name].draws[..., index].copy() for name in runs}
    return table


def _select_quantities(trace: Trace) -> Quantities:
    """Return the free variables and the joint slacks, except those that the constraints fix."""
    variables = map(trace.read_variable, trace.domain.variables)
    quantities = join_quantities([*variables, *trace.compute_joint_slacks()])
    return quantities[~quantities.is_fixed]


def _build_row(run: Run, summary: pd.DataFrame, baseline: pd.DataFrame) -> dict[str, Any]:
    ess_bulk, ess_tail = summary["ess_bulk"].min(), summary["ess_tail"].min()
    return {
        "seconds": run.seconds,
        "gradients": run.gradient_count,
        "ess_bulk": ess_bulk,
        "ess_tail": ess_tail,
        "ess_per_second": min(ess_bulk, ess_tail) / run.seconds,
        "ess_per_gradient": min(ess_bulk, ess_tail) / run.gradient_count,
        "r_hat": summary["r_hat"].max(),
        "divergences": run.divergence_count,
        "disagreement": _compute_z_scores(summary, baseline).max(),
        "converged": bool((summary["status"] == "ok").all()),
    }


def _compute_z_scores(summary: pd.DataFrame, baseline: pd.DataFrame) -> pd.Series:
    """Return the absolute differences between the means of two tables, in standard errors."""
    # Rows are matched by index, since an equivalent model may use other coordinate labels.
    difference = (baseline["mean"] - summary["mean"].to_numpy()).abs()
    return difference / np.hypot(baseline["mcse_mean"], summary["mcse_mean"].to_numpy())
