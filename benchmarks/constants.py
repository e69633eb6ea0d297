"""Time volumes and Bayes factors, check their errors over many seeds, and rewrite their tables."""

from collections.abc import Callable, Iterator
from functools import partial
from math import lgamma, log
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy import integrate, stats

import pymc_geodesic as pg
from benchmarks import page, polytopes
from benchmarks.isolation import Failure, run_isolated
from benchmarks.measure import measure_cpu_time
from benchmarks.page import format_number
from benchmarks.polytopes import RawPolytope
from benchmarks.records import Records
from benchmarks.samplers.pymc_timing import QUIET
from pymc_geodesic.common.errors import UnreliableError
from pymc_geodesic.evidence.hypotheses import build_bayes_factor
from pymc_geodesic.evidence.integrals import IntegralRatio
from pymc_geodesic.jit.threads import limit_blas_threads

Estimator = Callable[[float, int], pg.Estimate]
"""A function of the target standard error and a seed."""
Case = tuple[Estimator, float | None]
"""An estimator, and the exact value if it is known."""

_ERROR, _TIMEOUT, _HOPSY_ITERATIONS = 0.05, 1800, 300
_HOPSY_CASES = {
    "cube30": (partial(polytopes.build_cube, 30), 30 * log(2)),
    "ordering30": (partial(polytopes.build_ordering, 30), -lgamma(31)),
}


def build_volume_case(build: Callable[[], RawPolytope], exact: float | None) -> Case:
    raw = build()

    def estimate(error: float, seed: int) -> pg.Estimate:
        return raw.presolve().log_volume(error=error, random_seed=seed, progressbar=False)

    return estimate, exact


def build_ordered_means_case() -> Case:
    y, noise = np.linspace(-1, 1, 10) + np.random.default_rng(0).normal(0, 0.5, 10), 0.5
    with pm.Model() as model:
        pg.constrain("order", pt.diff(mu := pm.Normal("mu", shape=10)) >= 0)
        pm.Normal("y", mu, noise, observed=y)
        posterior = pm.sample(chains=4, random_seed=1, **QUIET).posterior
    grid, cumulative = np.linspace(-6, 6, 20_001), np.ones(20_001)
    for mean in y / (1 + noise**2):
        density = stats.norm.pdf(grid, mean, noise / np.hypot(1, noise))
        cumulative = integrate.cumulative_trapezoid(cumulative * density, grid, initial=0)
    ratio = build_bayes_factor(IntegralRatio(model, (), _ERROR, 0), posterior)
    return partial(_estimate_ratio, ratio), log(cumulative[-1]) + lgamma(11)


def build_prior_probability_case(is_nonlinear: bool) -> Case:
    with pm.Model() as model:
        if is_nonlinear:
            pg.constrain("discs", (pm.Normal("x", shape=(12, 2)) ** 2).sum(axis=1) <= 0.3)
        else:
            x = pm.Normal("x", pm.Normal("mu"), pm.HalfNormal("tau"), shape=30)
            pg.constrain("order", pt.diff(x) >= 0)
    (ratio := IntegralRatio(model, (), _ERROR, 0)).add_prior(1)
    return partial(_estimate_ratio, ratio), 12 * stats.chi2.logcdf(
        0.3, 2
    ) if is_nonlinear else -lgamma(31)


def _estimate_ratio(ratio: IntegralRatio, error: float, seed: int) -> pg.Estimate:
    ratio.error, ratio.rng = error, np.random.default_rng(seed)
    return ratio.estimate(progressbar=False)


def build_cases(directory: Path) -> dict[str, tuple[str, Callable[[], Case]]]:
    def make_birkhoff_builder(size: int, exact: float | None) -> Callable[[], Case]:
        return partial(build_volume_case, partial(polytopes.build_birkhoff, size), exact)

    stored_case = partial(
        build_volume_case, partial(polytopes.load_polytope, directory, "iJO1366"), None
    )
    return {
        "cube30": ("Volume: cube (30)", partial(build_volume_case, *_HOPSY_CASES["cube30"])),
        "ordering30": (
            "Volume: ordering (30)",
            partial(build_volume_case, *_HOPSY_CASES["ordering30"]),
        ),
        "birkhoff10": ("Volume: Birkhoff (81)", make_birkhoff_builder(10, log(8.782e-46))),
        "birkhoff30": ("Volume: Birkhoff (841)", make_birkhoff_builder(30, None)),
        "iJO1366": ("Volume: iJO1366 (582)", stored_case),
        "means": ("Bayes factor: ordered means (10)", build_ordered_means_case),
        "hierarchy": (
            "Probability: ordered hierarchy (32)",
            partial(build_prior_probability_case, False),
        ),
        "discs": (
            "Probability: 12 nonlinear constraints (24)",
            partial(build_prior_probability_case, True),
        ),
    }


def main() -> None:
    parser = page.build_parser("constants", __doc__)
    parser.add_argument("--polytopes", type=Path, metavar="DIR", help="holds iJO1366.npz")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--coverage", action="store_true", help="check the errors' coverage")
    args = parser.parse_args()
    cases, records = build_cases(args.polytopes), Records(args.results)
    for name in [] if args.report else page.select_names(parser, args.only, cases):
        if name == "iJO1366" and not args.polytopes:
            parser.error("iJO1366 needs --polytopes DIR")
        error = _ERROR
        if name in _HOPSY_CASES and not args.coverage:
            (peer,) = _collect_results(partial(_time_hopsy, _HOPSY_CASES[name][0]))
            records.put(f"{name}/hopsy", peer)
            error = peer["error"]
        runs = _collect_results(partial(_time_estimator, cases[name][1], error, args.seeds))
        records.put(
            *((f"{name}/coverage", summarize_coverage(runs)) if args.coverage else (name, runs))
        )
    results = records.read()
    times = [
        _format_timing_row(title, results, name)
        for name, (title, _) in cases.items()
        if name in results
    ]
    coverage = [
        {"Problem (dimension)": title, **row}
        for name, (title, _) in cases.items()
        if (row := results.get(f"{name}/coverage"))
    ]
    page.rewrite_section(
        args.docs, "constants", [page.format_table(times), page.format_table(coverage)], records
    )


def _collect_results(work: Callable[[], Any]) -> list[Any]:
    results = list(run_isolated(work, timeout=_TIMEOUT))
    if isinstance(results[-1], Failure):
        raise SystemExit(results[-1].reason)
    return results


def _time_estimator(
    build: Callable[[], Case], error: float, seeds: int
) -> Iterator[dict[str, Any]]:
    estimate, exact = build()
    # These untimed calls load the machine code of the kernel and of the model.
    build_volume_case(partial(polytopes.build_simplex, 4), None)[0](_ERROR, 0)
    if isinstance(estimate, partial):
        estimate(1.0, 0)
    for seed in range(1, seeds + 1):
        try:
            result, seconds = measure_cpu_time(partial(estimate, error, seed))
        except UnreliableError:
            result, seconds = pg.Estimate(np.nan, np.nan), np.inf
        yield {"value": result.value, "error": result.error, "seconds": seconds, "exact": exact}


def _time_hopsy(build: Callable[[], RawPolytope]) -> dict[str, float]:
    import hopsy

    from pymc_geodesic.sampling.convergence import compute_ess

    A, b = build().stack_inequalities()
    problem = hopsy.Problem(A.toarray(), b)
    # Its own call for the ESS fails on ArviZ 1.
    with limit_blas_threads(), patch("hopsy.volume.ess", lambda draws: [compute_ess(draws)]):
        estimate = hopsy.volume.estimate_polytope_log_volume
        (value, error), seconds = measure_cpu_time(lambda: estimate(problem, _HOPSY_ITERATIONS))
    return {"value": float(value), "error": float(error), "seconds": seconds}


def _format_timing_row(title: str, results: dict[str, Any], name: str) -> dict[str, str]:
    runs, peer = results[name], results.get(f"{name}/hopsy")
    seconds, exact = median(run["seconds"] for run in runs), runs[0]["exact"]
    return {
        "Problem (dimension)": title,
        "Exact log": "" if exact is None else f"{exact:.3f}",
        "First seed": f"{runs[0]['value']:.3f} ± {runs[0]['error']:.3f}",
        "Seconds": format_number(seconds),
        "Seeds": str(len(runs)),
        "hopsy": f"{peer['value']:.3f} ± {peer['error']:.3f}" if peer else "",
        "Its seconds": format_number(peer["seconds"]) if peer else "",
        "Our speed-up": f"{format_number(peer['seconds'] / seconds)}×" if peer else "",
    }


def summarize_coverage(runs: list[dict[str, Any]]) -> dict[str, str]:
    z_scores = np.array([(run["value"] - run["exact"]) / run["error"] for run in runs])
    z_scores = z_scores[~np.isnan(z_scores)]
    return {
        "Seeds": str(len(runs)),
        "Refused": str(len(runs) - len(z_scores)),
        "Within two errors": f"{np.mean(np.abs(z_scores) <= 2):.1%}",
        "Mean z-score": f"{z_scores.mean():.2f}",
        "SD of z-scores": f"{z_scores.std():.2f}",
        "Maximum absolute z-score": f"{np.abs(z_scores).max():.1f}",
    }


if __name__ == "__main__":
    main()
