"""Time correlation matrices under `is_positive_definite` beside nutpie with `LKJCorr`."""

from collections.abc import Callable, Iterator
from functools import partial
from statistics import median
from typing import Any

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt

from benchmarks import page
from benchmarks.isolation import Failure, run_isolated
from benchmarks.measure import CHAINS, measure_cpu_time
from benchmarks.page import format_number
from benchmarks.records import Records
from benchmarks.samplers.pymc_timing import QUIET
from pymc_geodesic import GeodesicWalk, constrain, is_positive_definite
from pymc_geodesic.common.arrays import Floats
from pymc_geodesic.sampling.convergence import assess_convergence

CASES = {
    f"{order}x{count}": (order, count) for order, count in ((5, 0), (10, 0), (10, 20), (10, 200))
}
"""The order of the matrix, and the number of observations."""
_ADAPTATIONS = ("diag", "low_rank")
_TIMEOUT = 1800


def main() -> None:
    parser = page.build_parser("matrices", __doc__)
    parser.add_argument("--seeds", type=int, default=1)
    args = parser.parse_args()
    records = Records(args.results)
    for name in [] if args.report else page.select_names(parser, args.only, CASES):
        runs = list(
            run_isolated(partial(_measure_case, *CASES[name], args.seeds), timeout=_TIMEOUT)
        )
        if isinstance(runs[-1], Failure):
            raise SystemExit(f"{name}: {runs[-1].reason}")
        records.put(name, runs)
    results = records.read()
    rows = [_format_row(*case, results[name]) for name, case in CASES.items() if name in results]
    page.rewrite_section(args.docs, "matrices", [page.format_table(rows)], records)


def _draw_observations(order: int, count: int) -> Floats:
    """Draw from a first-order autoregression with correlation ½."""
    covariance = 0.5 ** np.abs(np.subtract.outer(*2 * [np.arange(order)]))
    return np.random.default_rng(0).multivariate_normal(np.zeros(order), covariance, count)


def _prepare_walk(y: Floats) -> Callable[..., Any]:
    order, indices = y.shape[1], np.triu_indices(y.shape[1], 1)
    with pm.Model() as model:
        triangle = pt.zeros((order, order))[indices].set(pm.Flat("r", shape=len(indices[0])))
        matrix = triangle + triangle.T + np.eye(order)
        constrain("valid", is_positive_definite(matrix))
        if len(y):
            pm.MvNormal("y", np.zeros(order), cov=matrix, observed=y)
    sample = partial(pm.sample, step=GeodesicWalk(model=model), model=model, **QUIET)
    return lambda seed, **lengths: sample(random_seed=seed, **lengths)


def _prepare_nutpie(y: Floats) -> Callable[..., Any]:
    import nutpie

    order = y.shape[1]
    with pm.Model() as model:
        root = pm.LKJCorr("root", n=order, eta=1)
        pm.Deterministic("r", (root @ root.T)[np.triu_indices(order, 1)])
        if len(y):
            pm.MvNormal("y", np.zeros(order), chol=root, observed=y)
    return partial(nutpie.sample, nutpie.compile_pymc_model(model), cores=1, progress_bar=False)


def _measure_case(order: int, count: int, seeds: int) -> Iterator[dict[str, Any]]:
    y = _draw_observations(order, count)
    # Otherwise the compile times would depend on which models had run before.
    pytensor.config.numba__cache = False
    for prepare, variants in (
        (_prepare_walk, {"walk": {}}),
        (_prepare_nutpie, {name: {"adaptation": name} for name in _ADAPTATIONS}),
    ):
        sample, build_seconds = measure_cpu_time(partial(prepare, y))
        # Both samplers finish compiling in their first call.
        _, first_seconds = measure_cpu_time(partial(sample, seed=0, draws=2, tune=300, chains=1))
        for sampler, options in variants.items():
            for seed in range(seeds):
                idata, seconds = measure_cpu_time(
                    partial(sample, seed=seed, draws=1000, chains=CHAINS, **options)
                )
                times = {"seconds": seconds, "compile_seconds": build_seconds + first_seconds}
                yield {"sampler": sampler, **times, **_assess_trace(idata, order)}


def _assess_trace(idata: Any, order: int) -> dict[str, float]:
    elements, stats = idata.posterior["r"].values, idata.sample_stats
    matrices = np.tile(np.eye(order), (*elements.shape[:2], 1, 1))
    matrices[..., *np.triu_indices(order, 1)] = elements
    least = np.linalg.eigvalsh(matrices, UPLO="U")[..., :1]
    ess, r_hat = assess_convergence(np.concatenate([elements, least], axis=-1))
    steps, diverging = float(stats["n_steps"].sum()), float(stats["diverging"].mean())
    return {"ess": ess, "r_hat": r_hat, "steps": steps, "diverging": diverging}


def _format_row(order: int, count: int, runs: list[dict[str, Any]]) -> dict[str, str]:
    def get_median(sampler: str, measure: Callable[[dict[str, Any]], float]) -> float:
        return median(measure(run) for run in runs if run["sampler"] == sampler)

    def format_speed_up(measure: Callable[[dict[str, Any]], float]) -> str:
        best = max(get_median(name, measure) for name in _ADAPTATIONS)
        return page.format_speed_up(get_median("walk", measure) / best)

    def compute_rate(run: dict[str, Any]) -> float:
        return run["ess"] / run["seconds"]

    return {
        "Matrix": f"{order} × {order}",
        "Observations": str(count),
        "Steps for each ESS": format_number(
            get_median("walk", lambda run: run["steps"] / run["ess"])
        ),
        "ESS/s": format_number(get_median("walk", compute_rate)),
        "R-hat": f"{get_median('walk', lambda run: run['r_hat']):.3f}",
        "Divergent": f"{get_median('walk', lambda run: run['diverging']):.1%}",
        "Our speed-up": format_speed_up(compute_rate),
        "With compilation": format_speed_up(
            lambda run: run["ess"] / (run["seconds"] + run["compile_seconds"])
        ),
    }


if __name__ == "__main__":
    main()
