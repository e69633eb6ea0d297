"""Time `compare_hypotheses` on five hypotheses, check its errors, and rewrite their table."""

from collections.abc import Iterator
from functools import partial
from statistics import median
from typing import Any
from unittest.mock import patch

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy import integrate, stats
from scipy.special import softmax

from benchmarks import page
from benchmarks.constants import summarize_coverage
from benchmarks.measure import measure_cpu_time
from benchmarks.records import Records
from pymc_geodesic import compare_hypotheses
from pymc_geodesic.common.arrays import Floats
from pymc_geodesic.evidence.integrals import compile_problem

_GROUP_MEANS, _GROUP_SIZE, _HALF_WIDTH = [-0.9, -0.2, 0.2, 1.0], 20, 0.3
HYPOTHESES = {
    "ordering": lambda p: pt.diff(p["mu"]) > 0,
    "complement": lambda p: ~pt.all(pt.diff(p["mu"]) > 0),
    "equalities": lambda p: pt.eq(pt.diff(p["mu"]), 0),
    "equality and inequality": lambda p: [pt.eq(p["mu[1]"], p["mu[2]"]), p["mu[0]"] < p["mu[1]"]],
    "interval": lambda p: abs(p["mu[2]"] - p["mu[1]"]) < _HALF_WIDTH,
}


def simulate_groups() -> Floats:
    """Return observations shaped (row, group), whose sample means are `_GROUP_MEANS`."""
    noise = np.random.default_rng(0).normal(0, 0.5, (_GROUP_SIZE, len(_GROUP_MEANS)))
    return _GROUP_MEANS + noise - noise.mean(axis=0)


def build_model(y: Floats) -> pm.Model:
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("mu", shape=y.shape[1]), pm.HalfNormal("sigma"), observed=y)
    return model


def compute_exact_log_factors(y: Floats) -> dict[str, float]:
    """Integrate over sigma by quadrature. Given sigma, the means are independent and normal."""
    sigmas = np.linspace(0.25, 2.0, 351)
    covariances = (sigma**2 * np.eye(len(y)) + 1 for sigma in sigmas)
    log_likelihoods = [stats.multivariate_normal(cov=cov).logpdf(y.T).sum() for cov in covariances]
    weights = softmax(log_likelihoods + stats.halfnorm.logpdf(sigmas))
    precisions = 1 + len(y) / sigmas**2
    masses = [
        _compute_masses(y.sum(axis=0) / (sigma**2 * precision), precision**-0.5)
        for sigma, precision in zip(sigmas, precisions, strict=True)
    ]
    factors = weights @ masses / _compute_masses(np.zeros(y.shape[1]), 1.0)
    return dict(zip(HYPOTHESES, np.log(factors), strict=True))


def _compute_masses(means: Floats, sd: float) -> Floats:
    """Return the probability or density of each hypothesis under independent normals."""
    grid = np.linspace(means.min() - 8 * sd, means.max() + 8 * sd, 8001)
    densities, ordered = stats.norm.pdf(grid, means[:, None], sd), np.ones(len(grid))
    for density in densities:
        ordered = integrate.cumulative_trapezoid(ordered * density, grid, initial=0)
    below = stats.norm.cdf(grid, means[0], sd)
    difference = stats.norm(means[2] - means[1], sd * np.sqrt(2))
    return np.array(
        [
            ordered[-1],
            1 - ordered[-1],
            np.trapezoid(densities.prod(axis=0), grid),
            np.trapezoid(below * densities[1] * densities[2], grid),
            difference.cdf(_HALF_WIDTH) - difference.cdf(-_HALF_WIDTH),
        ]
    )


def run_seeds(seed_count: int) -> Iterator[tuple[Any, float, float]]:
    """Yield each seed's table, its CPU seconds, and those of them spent on compilation.

    An untimed call first fills the cache of machine code, but each call rewrites its graphs again.
    """
    model, compile_seconds = build_model(simulate_groups()), []
    compare = partial(compare_hypotheses, HYPOTHESES, model, progressbar=False)

    def time_compilation(*args: Any) -> Any:
        problem, seconds = measure_cpu_time(partial(compile_problem, *args))
        compile_seconds.append(seconds)
        return problem

    compare(random_seed=0)
    for seed in range(1, seed_count + 1):
        compile_seconds.clear()
        with patch("pymc_geodesic.evidence.masses.compile_problem", time_compilation):
            table, seconds = measure_cpu_time(partial(compare, random_seed=seed))
        yield table, seconds, sum(compile_seconds)


def main() -> None:
    parser = page.build_parser("hypotheses", __doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--coverage", action="store_true", help="check the errors' coverage")
    args = parser.parse_args()
    records = Records(args.results)
    if not args.report:
        tables, seconds, compile_seconds = zip(*run_seeds(args.seeds), strict=True)
        if args.coverage:
            records.put("coverage", list(_build_coverage_rows(tables)))
        else:
            records.put("seconds", {"total": seconds, "compilation": compile_seconds})
    results, parts = records.read(), []
    if times := results.get("seconds"):
        remainders = np.subtract(times["total"], times["compilation"])
        parts.append(
            f"Five hypotheses take {median(remainders):.1f} s after compilation, and a whole call "
            f"with a warm cache takes {median(times['total']):.1f} s.\n"
            f"Both are medians of {len(remainders)} seeds."
        )
    parts.append(page.format_table(results.get("coverage", [])))
    page.rewrite_section(args.docs, "hypotheses", parts, records)


def _build_coverage_rows(tables: Any) -> Iterator[dict[str, str]]:
    for name, exact in compute_exact_log_factors(simulate_groups()).items():
        rows = [table.loc[name] for table in tables]
        runs = [
            {"value": row["log_bayes_factor"], "error": row["error"], "exact": exact}
            for row in rows
        ]
        yield {
            "Hypothesis": name,
            "Exact log": f"{exact:.3f}",
            "Median error": f"{median(run['error'] for run in runs):.3f}",
            **summarize_coverage(runs),
        }


if __name__ == "__main__":
    main()
