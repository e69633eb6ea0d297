"""Time Gaussian box probabilities beside SciPy, and a probit beside its latent model."""

import logging
from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import batched, product
from statistics import geometric_mean, median
from typing import Any

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from scipy import linalg, special, stats

from benchmarks import page, travel
from benchmarks.measure import measure_cpu_time
from benchmarks.page import format_number
from benchmarks.records import Records
from benchmarks.samplers.pymc_timing import QUIET
from pymc_geodesic import GeodesicWalk, MultivariateProbit
from pymc_geodesic.common.arrays import Floats
from pymc_geodesic.gaussian.ordering import BISECTION_ORDER, GREEDY_ORDER
from pymc_geodesic.model.distributions.box_op import BoxLogProbability
from pymc_geodesic.sampling.convergence import assess_convergence, compute_ess

Row = dict[str, str]

_DIMENSIONS, _ROW_COUNTS = (3, 10, 30), (200, 20_000)
_COVARIANCES = ("one-factor", "Wishart", "autoregressive")
_PROBLEM_COUNT, _SCIPY_REPEAT_COUNT, _REPEAT_COUNT = 4, 10, 12
_ORDERS = {"reordered": True, "fixed": False}


def main() -> None:
    parser = page.build_parser("gaussian", __doc__)
    args = parser.parse_args()
    records = Records(args.results)
    cases = {
        "tolerances": _match_errors,
        "scipy": lambda: _time_problems(records.read()["tolerances"]),
        "rows": _time_rows,
        "marginal": partial(_sample_probit, travel.build_marginal_probit, 1),
        "latent": partial(_sample_probit, travel.build_latent_probit, 2),
    }
    logging.disable(logging.WARNING)
    for name in [] if args.report else page.select_names(parser, args.only, cases):
        records.put(name, cases[name]())
    results, tables = records.read(), []
    if "scipy" in results:
        tables.append(list(map(_format_scipy_row, results["scipy"])))
    if "rows" in results:
        tables.append(list(map(_format_scaling_row, results["rows"])))
    if "marginal" in results and "latent" in results:
        tables.append(list(_format_probit_rows(results["marginal"], results["latent"])))
    page.rewrite_section(args.docs, "gaussian", list(map(page.format_table, tables)), records)


@cache
def _compile_op(reorder: bool) -> Any:
    """The Op of `compute_mvn_log_probability`, here with the tolerance as an input."""
    rows, tolerance = pt.matrix(), pt.scalar()
    op = BoxLogProbability(GREEDY_ORDER if reorder else BISECTION_ORDER)
    packed = pt.concatenate([rows, pt.full_like(rows[:, :1], tolerance)], axis=1)
    return pytensor.function([rows, tolerance], op(packed))


def _draw_orthant(
    kind: str, dimension: int, rng: np.random.Generator
) -> tuple[Floats, Floats, float | None]:
    """Return a covariance, upper bounds, and the exact log-probability where that is known."""
    loadings, upper = rng.uniform(-0.9, 0.9, dimension), rng.normal(0, 0.7, dimension)
    if kind == "Wishart":
        root = rng.normal(size=(dimension, 2 * dimension))
        return root @ root.T / (2 * dimension), upper, None
    if kind == "autoregressive":
        return linalg.toeplitz(0.8 ** np.arange(dimension)), upper, None
    factors, weights = special.roots_hermitenorm(300)
    masses = special.ndtr((upper - np.outer(factors, loadings)) / np.sqrt(1 - loadings**2))
    exact = np.log(weights @ masses.prod(1) / weights.sum())
    return np.outer(loadings, loadings) + np.diag(1 - loadings**2), upper, exact


def _build_problem(
    kind: str, dimension: int, seed: int
) -> tuple[Callable[[], float], Floats, float | None]:
    """Return SciPy's call, the Op's input, and the exact log-probability where that is known."""
    rng = np.random.default_rng(seed)
    covariance, upper, exact = _draw_orthant(kind, dimension, rng)
    row = np.r_[np.zeros(dimension), np.full(dimension, -np.inf), upper, covariance.ravel()]
    return partial(stats.multivariate_normal.cdf, upper, cov=covariance, rng=rng), row[None], exact


def _match_errors() -> list[dict[str, Any]]:
    problems = product(_COVARIANCES, _DIMENSIONS, range(_PROBLEM_COUNT))
    return [{"problem": problem, **_match_error(*_build_problem(*problem))} for problem in problems]


def _match_error(cdf: Callable[[], float], row: Floats, exact: float | None) -> dict[str, Any]:
    """Return SciPy's error, and the tolerances that reach it. The search stops at SciPy's time."""

    def measure_error(values: Floats) -> float:
        return float(values.std(ddof=1) if exact is None else np.mean((values - exact) ** 2) ** 0.5)

    expected, seconds = np.transpose([measure_cpu_time(cdf) for _ in range(_SCIPY_REPEAT_COUNT)])
    # Each row of a batch has its own scrambling.
    target, rows = measure_error(np.log(expected)), np.tile(row, (_REPEAT_COUNT, 1))
    result: dict[str, Any] = {"error": target}
    for name, reorder in _ORDERS.items():
        function, tolerance = _compile_op(reorder), 1000 * target
        function(row, tolerance)
        while True:
            (values, _), elapsed = measure_cpu_time(partial(function, rows, tolerance))
            is_matched = measure_error(values) <= target
            if is_matched or elapsed / _REPEAT_COUNT > np.median(seconds):
                break
            tolerance /= 1.7
        if is_matched:
            np.testing.assert_allclose(values.mean(), np.log(expected.mean()), 0, 3 * target)
        result[name] = {"tolerance": tolerance, "is_matched": is_matched}
    return result


def _time_problems(matches: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Time one box in each call, and take geometric means over the problems of each kind."""

    def measure_median(work: Callable[[], Any]) -> float:
        return median(measure_cpu_time(work)[1] for _ in range(3))

    results = []
    for group in batched(matches, _PROBLEM_COUNT, strict=True):
        cdfs, rows, _ = zip(*(_build_problem(*match["problem"]) for match in group), strict=True)
        kind, dimension, _ = group[0]["problem"]
        result = {"covariance": kind, "dimension": dimension}
        result["error"] = geometric_mean(match["error"] for match in group)
        result["scipy"] = geometric_mean(map(measure_median, cdfs))
        for name, reorder in _ORDERS.items():
            seconds = geometric_mean(
                measure_median(partial(_compile_op(reorder), row, match[name]["tolerance"]))
                for row, match in zip(rows, group, strict=True)
            )
            is_matched = all(match[name]["is_matched"] for match in group)
            result[name] = {"seconds": seconds, "is_matched": is_matched}
        results.append(result)
    return results


def _time_rows() -> list[dict[str, float]]:
    """Time the log-likelihood of a multivariate probit with its gradient."""
    mean, covariance, outcomes = pt.matrix(), pt.matrix(), pt.matrix(dtype="int64")
    total = pm.logp(MultivariateProbit.dist(mean, covariance), outcomes).sum()
    outputs = [total, *pt.grad(total, [mean, covariance])]
    function, results = pytensor.function([mean, covariance, outcomes], outputs), []
    for dimension in (3, 5):
        result, correlation = {"dimension": dimension}, (1 + np.eye(dimension)) / 2
        for count in _ROW_COUNTS:
            rng = np.random.default_rng(0)
            means = rng.normal(0, 0.7, (count, dimension))
            latent = means + rng.multivariate_normal(np.zeros(dimension), correlation, count)
            call = partial(function, means, correlation, (latent > 0).astype(np.int64))
            repeat_count = 2 + 1000 // count
            result[str(count)] = min(measure_cpu_time(call)[1] for _ in range(repeat_count))
        results.append(result)
    return results


def _sample_probit(build_model: Callable[[], pm.Model], chain_count: int) -> dict[str, Any]:
    with build_model():
        sample = partial(pm.sample, chains=chain_count, step=GeodesicWalk(), random_seed=0)
        # PyMC compiles functions of its own in the first call.
        sample(draws=1, tune=1, **QUIET)
        idata, seconds = measure_cpu_time(partial(sample, **QUIET))
    draws = travel.join_parameters(idata)
    return {
        **assess_convergence(draws)._asdict(),
        "chains": chain_count,
        "seconds": seconds,
        "mean": draws.mean((0, 1)),
        "mean_error": draws.std((0, 1)) / np.sqrt(compute_ess(draws)),
    }


def _format_scipy_row(result: dict[str, Any]) -> Row:
    row = {
        "Covariance": result["covariance"],
        "Dimension": str(result["dimension"]),
        "Error": f"{result['error']:.0e}",
        "SciPy, ms": format_number(1e3 * result["scipy"]),
    }
    for name, reorder in _ORDERS.items():
        ratio = result["scipy"] / result[name]["seconds"]
        qualifier = "" if result[name]["is_matched"] else "under"
        row[f"Our speed-up, `reorder={reorder}`"] = page.format_speed_up(ratio, qualifier)
    return row


def _format_scaling_row(result: dict[str, float]) -> Row:
    small, large = (result[str(count)] for count in _ROW_COUNTS)
    times = {
        f"{count:,} rows, ms": format_number(1e3 * result[str(count)]) for count in _ROW_COUNTS
    }
    return {
        "Probit outcomes": str(result["dimension"]),
        **times,
        "Ratio": format_number(large / small),
    }


def _format_probit_rows(marginal: dict[str, Any], latent: dict[str, Any]) -> Iterator[Row]:
    errors = np.hypot(marginal["mean_error"], latent["mean_error"])
    distance = np.max(np.abs(np.subtract(marginal["mean"], latent["mean"])) / errors)
    for title, result in (("Latent utilities", latent), ("`MultinomialProbit`", marginal)):
        rate = result["ess"] / result["seconds"]
        row = {
            "Travel model": title,
            "Chains": str(result["chains"]),
            "ESS": format_number(result["ess"]),
            "R-hat": f"{result['r_hat']:.3f}",
            "ESS/s": format_number(rate),
        }
        if result is marginal:
            row["Speed-up"] = f"{format_number(rate * latent['seconds'] / latent['ess'])}×"
            row["Largest difference of means, in errors"] = f"{distance:.1f}"
        yield row


if __name__ == "__main__":
    main()
