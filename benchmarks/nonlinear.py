"""Time nonlinear constraints against linear ones and against NUTS, and rewrite their tables."""

from collections.abc import Iterator
from functools import partial
from statistics import median
from typing import Any

import numpy as np
import pymc as pm

from benchmarks import page
from benchmarks.isolation import Failure, run_isolated
from benchmarks.measure import measure_cpu_time
from benchmarks.nonlinear_models import MODELS
from benchmarks.page import format_number
from benchmarks.records import Records
from pymc_geodesic import GeodesicWalk, compare_with_nuts
from pymc_geodesic.sampling.chain import Chain

_TIMEOUT, _TUNE = 900, 500
_STEP_TIMING_ONLY = ("hierarchy200",)
"""The models on which a full comparison would take an hour."""


def main() -> None:
    parser = page.build_parser("nonlinear", __doc__)
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    records = Records(args.results)
    for name in [] if args.report else page.select_names(parser, args.only, MODELS):
        outputs = list(run_isolated(partial(_measure_model, name, args.seeds), timeout=_TIMEOUT))
        if isinstance(outputs[-1], Failure):
            raise SystemExit(f"{name}: {outputs[-1].reason}")
        records.put(name, {"step": outputs[0], "runs": outputs[1:]})
    results = {name: result for name in MODELS if (result := records.read().get(name))}
    step_rows = [_format_step_row(name, result["step"]) for name, result in results.items()]
    run_rows = [
        row for name, result in results.items() for row in _format_run_rows(name, result["runs"])
    ]
    page.rewrite_section(
        args.docs, "nonlinear", [page.format_table(step_rows), page.format_table(run_rows)], records
    )


def _measure_model(name: str, seeds: int) -> Iterator[dict[str, Any]]:
    build = MODELS[name][1]
    model = build(is_linear=False)
    region = (step := GeodesicWalk(model=model)).problem.region
    yield {
        "dimension": region.layout.size,
        "constraint_count": sum(len(slack.labels) for slack in region.nonlinear),
        "nonlinear": _time_integration_step(step),
        "linear": _time_integration_step(GeodesicWalk(model=build(is_linear=True))),
    }
    for seed in range(0 if name in _STEP_TIMING_ONLY else seeds):
        yield _compare_samplers(model, seed)


def _time_integration_step(step: GeodesicWalk) -> float:
    factory, rng = step.problem.build_factory(), np.random.default_rng(0)
    chain = Chain.start(factory, rng, _TUNE).warm_up(_TUNE)
    batches = (measure_cpu_time(partial(chain.run, 60)) for _ in range(5))
    return median(seconds / statistics["n_steps"].sum() for (_, statistics), seconds in batches)


def _compare_samplers(model: pm.Model, seed: int) -> dict[str, Any]:
    table = compare_with_nuts(model, nuts_sampler=["pymc", "nutpie"], random_seed=seed)
    results = {}
    for sampler, trace in table.traces.items():
        row, stats = table.loc[sampler], trace.sample_stats
        results[sampler] = {
            "rate": float(row["ess_per_second"]),
            "gradients": float(stats["n_steps"].sum() / min(row["ess_bulk"], row["ess_tail"])),
            "r_hat": float(row["r_hat"]),
            "diverging": float(stats["diverging"].mean()),
            "converged": bool(row["converged"]),
        }
    return results


def _format_step_row(name: str, timing: dict[str, Any]) -> dict[str, str]:
    return {
        "Model": MODELS[name][0],
        "Dimension": f"{timing['dimension']:,}",
        "Constraints": f"{timing['constraint_count']:,}",
        "Integration step, µs": format_number(1e6 * timing["nonlinear"]),
        "For each constraint, µs": format_number(
            1e6 * timing["nonlinear"] / timing["constraint_count"]
        ),
        "With linear constraints, µs": format_number(1e6 * timing["linear"]),
        "Ratio": format_number(timing["nonlinear"] / timing["linear"]),
    }


def _format_run_rows(name: str, runs: list[dict[str, Any]]) -> Iterator[dict[str, str]]:
    samplers = list(runs[0]) if runs else []
    for sampler in samplers:
        medians = {key: median(run[sampler][key] for run in runs) for key in runs[0][sampler]}
        is_geodesic, ratio = (
            sampler == samplers[0],
            median(run[samplers[0]]["rate"] for run in runs) / medians["rate"],
        )
        speed_up = page.format_speed_up(ratio)
        yield {
            "Model": MODELS[name][0] if is_geodesic else "",
            "Sampler": sampler,
            "ESS/s": format_number(medians["rate"]) if medians["converged"] else "not converged",
            "Our speed-up": speed_up if medians["converged"] and not is_geodesic else "",
            "Gradients for each ESS": format_number(medians["gradients"])
            if medians["converged"]
            else "",
            "R-hat": f"{medians['r_hat']:.3f}",
            "Divergent": f"{medians['diverging']:.1%}",
        }


if __name__ == "__main__":
    main()
