"""Time each public call, and one core against two, and rewrite their tables."""

import gc
import os
import time
from collections.abc import Callable, Iterator
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import numpy as np

from benchmarks import calls, page, polytopes
from benchmarks.isolation import Failure, run_isolated
from benchmarks.page import format_number
from benchmarks.posteriors import build_monotone_curve
from benchmarks.records import Records

Row = dict[str, str]

_TIMEOUT = 900
_MIN_SECONDS = 8
"""Runs on one core and on two alternate until they have taken this long."""


def main() -> None:
    parser = page.build_parser("interfaces", __doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[5, 100, 2000])
    parser.add_argument("--calls", default="", help="time only the calls that match this pattern")
    parser.add_argument("--time-limit", type=float, default=10, help="CPU seconds for each call")
    parser.add_argument("--warm", action="store_true", help="the kernel's cache is already full")
    args = parser.parse_args()
    records = Records(args.results)
    names = [] if args.report else page.select_names(parser, args.only, ["calls", "cores"])
    for size in args.sizes if "calls" in names else []:
        if not args.warm:
            _fill_kernel_cache(size, args.calls, args.time_limit)
        _measure_calls(records, size, args.calls, args.time_limit)
    if "cores" in names:
        records.put("cores", list(_measure_cores()))
    results = records.read()
    tables = [_tabulate_calls(results), results.get("cores", [])]
    page.rewrite_section(args.docs, "interfaces", list(map(page.format_table, tables)), records)


def _measure_cores() -> Iterator[Row]:
    title = "4 chains, wall-clock seconds"
    for result in run_isolated(_time_sampling_by_cores, timeout=_TIMEOUT):
        if isinstance(result, Failure):
            yield {title: f"Stopped: {result.reason}"}
            return
        name, (one_core, two_cores) = result
        yield {
            title: name,
            "cores=1": format_number(one_core),
            "cores=2": format_number(two_cores),
            "Speed-up": f"{format_number(one_core / two_cores)}×",
        }


def _time_sampling_by_cores() -> Iterator[tuple[str, Any]]:
    """Yield each call's name, and its median seconds on one core and on two."""
    import pymc as pm

    calls_by_name = {
        f"`pm.sample`, increasing curve ({size})": partial(
            pm.sample, model=build_monotone_curve(size).build_constrained_model()
        )
        for size in (12, 100, 900)
    }
    birkhoff = polytopes.build_birkhoff(15).presolve()
    calls_by_name["`Polytope.sample`, Birkhoff (196)"] = birkhoff.sample
    for name, call in calls_by_name.items():
        sample = partial(call, chains=4, random_seed=1, progressbar=False)
        sample(100, tune=200, cores=2)
        runs: list[list[float]] = []
        while np.sum(runs) < _MIN_SECONDS:
            runs.append([_time_call(sample, cores=cores) for cores in (1, 2)])
        yield name, np.median(runs, axis=0)


def _time_call(call: Callable[..., Any], **options: Any) -> float:
    # A full collection would otherwise fall in every second call, and so always on one side.
    gc.collect()
    start_time = time.perf_counter()
    call(**options)
    return time.perf_counter() - start_time


def _fill_kernel_cache(size: int, pattern: str, time_limit: float) -> None:
    """Make the calls untimed, since this package's routines are compiled when first used."""
    list(run_isolated(partial(calls.time_calls, size, pattern, 3 * time_limit), timeout=_TIMEOUT))


def _measure_calls(records: Records, size: int, pattern: str, time_limit: float) -> None:
    """Time the calls in a new process whose PyTensor cache is empty, and record each at once."""
    key, work = f"calls {size}", partial(calls.time_calls, size, pattern, time_limit)
    with (
        TemporaryDirectory() as directory,
        patch.dict(os.environ, PYTENSOR_FLAGS=f"base_compiledir={directory}"),
    ):
        for result in run_isolated(work, timeout=_TIMEOUT):
            if isinstance(result, Failure):
                raise SystemExit(f"The calls of size {size} stopped: {result.reason}")
            print(size, *result, flush=True)
            records.put(key, records.read().get(key, {}) | dict([result]))


def _tabulate_calls(results: dict[str, Any]) -> list[Row]:
    title, rows = "CPU seconds, first / second call", dict[str, Row]()
    sizes = sorted(int(key.split()[1]) for key in results if key.startswith("calls "))
    for size in sizes:
        for call, times in results[f"calls {size}"].items():
            cells = [each if isinstance(each, str) else _format_seconds(each) for each in times]
            rows.setdefault(call, {title: call})[f"Size {size:,}"] = " / ".join(cells)
    return list(rows.values())


def _format_seconds(seconds: float) -> str:
    """While a CPU timer is set, the process's clock advances in ticks of a few milliseconds."""
    return "<0.01" if seconds < 0.01 else format_number(float(f"{seconds:.2g}"))


if __name__ == "__main__":
    main()
