"""Sample large polytopes and posteriors, each in a fresh process, and rewrite their tables."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

import pymc_geodesic as pg
from benchmarks import page, polytopes
from benchmarks.checks import compute_gauge_error, compute_max_violation
from benchmarks.isolation import Failure, get_peak_megabytes, run_isolated
from benchmarks.measure import Budget, assess_draws, measure_cpu_time
from benchmarks.page import format_number
from benchmarks.polytopes import RawPolytope
from benchmarks.records import Records

Row = dict[str, str]

_MIN_ESS = 200
_QUIET = {"cores": 1, "random_seed": 1, "progressbar": False, "compute_convergence_checks": False}
_TITLES = {
    "uniform": "Polytope",
    "step": "Cost of an integration step",
    "blocks": "Independent blocks",
    "posterior": "Through `pm.sample`",
}


def main() -> None:
    parser = page.build_parser("scale", __doc__)
    parser.add_argument("--polytopes", type=Path, metavar="DIR", help="holds NAME.npz files")
    parser.add_argument("--draws", type=int, default=1000, help="draws and tune of a posterior")
    parser.add_argument("--timeout", type=float, default=1200, help="wall-clock seconds a case")
    args = parser.parse_args()
    if not (args.polytopes or args.report):
        parser.error("give --polytopes DIR, or --report")

    records = Records(args.results)
    cases = {} if args.report else _build_cases(args.polytopes, args.draws)
    for name in page.select_names(parser, args.only, cases):
        kind, work = cases[name]
        for result in run_isolated(work, timeout=args.timeout):
            row = {"Notes": f"**{result.reason}**"} if isinstance(result, Failure) else result
            records.put(name, {_TITLES[kind]: name} | row)
            print(name, row, flush=True)
    rows = sorted(records.read().values(), key=len, reverse=True)
    tables = [
        page.format_table([row for row in rows if title in row]) for title in _TITLES.values()
    ]
    page.rewrite_section(args.docs, "scale", tables, records)


def _build_cases(directory: Path, draws: int) -> dict[str, tuple[str, Callable[[], Row]]]:
    builders = {
        name: partial(polytopes.load_polytope, directory, name)
        for name in polytopes.list_polytope_names(directory)
    }
    builders["birkhoff100"] = partial(polytopes.build_birkhoff, 100)
    builders |= {f"lattice{side}": partial(polytopes.build_lattice, side) for side in (50, 100)}
    return {
        **{
            f"simplex{size}": ("step", partial(_measure_step_cost, size))
            for size in (10_000, 100_000)
        },
        **{name: ("uniform", partial(_measure_uniform, build)) for name, build in builders.items()},
        "surface100": ("posterior", partial(_measure_surface, 100, draws // 5)),
        "simplex-blocks": ("blocks", _measure_blocks),
        "curve2000": ("posterior", partial(_measure_curve, 2000, draws)),
        "iJO1366-measured": (
            "posterior",
            partial(_measure_fluxes, directory, "iJO1366", 30, draws),
        ),
    }


def _load_compiled_code() -> None:
    for small in (polytopes.build_simplex(200), polytopes.build_random_polytope(3, count=30)):
        for move in ("geodesic", "billiard"):
            small.presolve().sample(2, chains=1, move=move, **_QUIET)


def _measure_uniform(build: Callable[[], RawPolytope]) -> Row:
    _load_compiled_code()
    raw = build()
    polytope, presolve = measure_cpu_time(raw.presolve)
    row = {"Variables": f"{raw.size:,}", "Dimension": f"{polytope.dim:,}"}
    try:
        trace, sampling = measure_cpu_time(
            lambda: polytope.sample(None, min_ess=_MIN_ESS, **_QUIET)
        )
    except pg.UnboundedError:
        return row | {"Notes": "raises `UnboundedError`"}
    seconds, memory, draws = presolve + sampling, get_peak_megabytes(), trace.posterior["x"].values
    ess, r_hat = assess_draws(raw, draws)
    violation, gauge = (
        compute_max_violation(raw, draws),
        compute_gauge_error(raw, draws, polytope.centre, polytope.dim),
    )
    return row | {
        "Move": trace.posterior.attrs["move"],
        "Presolve, s": format_number(presolve),
        "In all, s": format_number(seconds),
        "Memory, MB": format_number(memory),
        "ESS": format_number(ess),
        "R-hat": f"{r_hat:.3f}",
        "Violation": f"{violation:.0e}",
        "Gauge": f"{gauge:.1f}",
    }


def _measure_blocks() -> Row:
    """Time the whole default call on simplices of four variables that share no constraint."""

    def sample(count: int) -> None:
        A_eq = sparse.kron(sparse.eye_array(count), np.ones((1, 4)))
        polytope = pg.Polytope(A_eq=A_eq, b_eq=np.ones(count), lb=0)
        polytope.sample(**_QUIET | {"compute_convergence_checks": True})

    _, few, many = (measure_cpu_time(partial(sample, count))[1] for count in (100, 100, 1000))
    return {
        "100 blocks, s": format_number(few),
        "1,000 blocks, s": format_number(many),
        "Ratio": format_number(many / few),
    }


def _measure_step_cost(size: int) -> Row:
    _load_compiled_code()
    before = get_peak_megabytes()
    polytope, presolve = measure_cpu_time(polytopes.build_simplex(size).presolve)

    def time_run(draws: int) -> tuple[int, float]:
        trace, seconds = measure_cpu_time(
            lambda: polytope.sample(draws, chains=1, tune=10, **_QUIET)
        )
        return int(trace.sample_stats["n_steps"].sum()), seconds

    (short_steps, short_seconds), (long_steps, long_seconds) = time_run(1), time_run(30)
    step_seconds, memory = (
        (long_seconds - short_seconds) / (long_steps - short_steps),
        get_peak_megabytes() - before,
    )
    return {
        "Presolve, s": format_number(presolve),
        "Integration step, ms": format_number(1e3 * step_seconds),
        "For each variable, ns": format_number(1e9 * step_seconds / size),
        "Memory above imports, MB": format_number(memory),
        "For each variable, kB": format_number(1e3 * memory / size),
    }


# PyMC is imported only where it is used, so that it does not count in the polytopes' memory.
def _measure_curve(size: int, draws: int) -> Row:
    from benchmarks.posteriors import build_monotone_curve

    return _measure_posterior(build_monotone_curve(size), draws)


def _measure_surface(side: int, draws: int) -> Row:
    from benchmarks.posteriors import build_monotone_surface

    return _measure_posterior(build_monotone_surface(side), draws)


def _measure_fluxes(directory: Path, name: str, measurement_count: int, draws: int) -> Row:
    from benchmarks.posteriors import build_flux_posterior

    return _measure_posterior(
        build_flux_posterior(polytopes.load_polytope(directory, name), measurement_count), draws
    )


def _measure_posterior(posterior: Any, draws: int) -> Row:
    from benchmarks.samplers import geodesic

    budget = Budget(time_limit=float("inf"), draws=draws, tune=draws)
    run = next(geodesic.sample_posterior(posterior, range(1, 2), budget))
    return {
        "Draws": f"4 × ({draws} + {draws})",
        "Building, s": format_number(run.compile_seconds),
        "Sampling, s": format_number(run.timing.seconds),
        "Memory, MB": format_number(get_peak_megabytes()),
        "ESS": format_number(run.ess),
        "R-hat": f"{run.r_hat:.3f}",
        "Notes": run.note,
    }


if __name__ == "__main__":
    main()
