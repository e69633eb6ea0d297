"""Run our sampler beside its peers, and rewrite the tables and the plot."""

import gc
import importlib
import time
import warnings
from argparse import ArgumentParser
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks import page
from benchmarks.cases import OUR_SAMPLERS, PEERS, SAMPLERS, Case, build_case_groups
from benchmarks.isolation import Failure, run_isolated
from benchmarks.measure import Budget, Run
from benchmarks.records import Records
from benchmarks.report import write_report

_MAX_STORED_COLUMNS = 100
_PEER_MODULES = {
    "hopsy": ("hopsy", "benchmarks.samplers.hopsy_setup"),
    "tmg-hmc": ("tmg_hmc",),
    "botorch": ("botorch",),
    "nutpie": ("nutpie",),
    "unconstrained": ("nutpie",),
}


def main() -> None:
    parser = _build_parser()
    args = parser.parse_args()
    if not (args.report or args.only or (args.polytopes and args.posteriordb)):
        parser.error("give --polytopes DIR and --posteriordb DIR, or --only, or --report")

    groups = build_case_groups(
        args.polytopes or Path(), args.posteriordb or Path(), args.problem_seed
    )
    cases = {name: case for group in groups.values() for name, case in group.items()}
    names = _expand_groups(parser, args.only, groups)
    samplers = _expand_groups(parser, args.samplers, {"ours": OUR_SAMPLERS, "peers": PEERS})
    rows = [(name, key) for name in names for key in cases[name].samplers if key in samplers]
    records = Records(args.results)
    for path in args.merge:
        records.merge(path)
    if not args.report:
        _import_peers({sampler for _, sampler in rows})
        for name, sampler in rows:
            case = replace(
                cases[name], budget=replace(cases[name].budget, time_limit=args.time_limit)
            )
            _measure_sampler(name, case, sampler, range(1, args.seeds + 1), args.timeout, records)
    write_report(groups, records, args.docs)


def _build_parser() -> ArgumentParser:
    parser = page.build_parser("compare", __doc__)
    add_option = parser.add_argument
    add_option("--polytopes", type=Path, metavar="DIR", help="holds e_coli_core.npz and the others")
    add_option(
        "--posteriordb", type=Path, metavar="DIR", help="holds arma-arma11.json and the others"
    )
    add_option("--samplers", type=page.split_commas, help=f"of ours, peers, {', '.join(SAMPLERS)}")
    add_option(
        "--seeds", type=int, default=3, help="runs of each sampler; a capped run is the last"
    )
    add_option(
        "--time-limit", type=float, default=Budget.time_limit, help="CPU seconds for each run"
    )
    add_option(
        "--timeout", type=float, default=900, help="wall-clock seconds for a run and compilation"
    )
    add_option(
        "--problem-seed", type=int, default=0, help="seed of the data; use with another --results"
    )
    add_option("--merge", type=Path, nargs="+", default=[], metavar="FILE", help="results to merge")
    return parser


def _expand_groups(
    parser: ArgumentParser, names: list[str] | None, groups: dict[str, dict]
) -> list[str]:
    """Return ``names``, by default all, with each group's name replaced by its members."""
    members = [name for group in groups.values() for name in group]
    selected = page.select_names(parser, names, [*groups, *members])
    return list(dict.fromkeys(member for name in selected for member in groups.get(name, [name])))


def _import_peers(samplers: set[str]) -> None:
    """Import the peers once, since each forked process would otherwise take seconds to do so."""
    for sampler in samplers:
        for module in _PEER_MODULES.get(sampler, ()):
            importlib.import_module(module)
    # A sampler must not pay for garbage collections that traverse the modules of another.
    gc.freeze()


def _measure_sampler(
    name: str, case: Case, sampler: str, seeds: range, timeout: float, records: Records
) -> None:
    """Store each seed's run as it ends, replacing all earlier runs of ``sampler`` on ``case``."""
    record = {"runs": [], "agrees_with_reference": [], "failure": ""}
    key, start_time = f"{name}/{sampler}", time.monotonic()
    work = partial(_run_sampler, case, sampler, seeds)
    for result in run_isolated(work, timeout=timeout, spawn=False):
        if isinstance(result, Failure):
            outcome = record["failure"] = result.reason
        else:
            run, agrees = result
            record["runs"].append(run)
            record["agrees_with_reference"].append(agrees)
            outcome = (
                f"{'over ' * run.is_lower_bound}{run.seconds_to_target:.3g} s to the target, of "
                f"which {run.timing.fixed_seconds:.3g} s fixed; ESS {run.ess:.0f} and R-hat "
                f"{run.r_hat or float('nan'):.3f} in {run.timing.seconds:.3g} s; {run.note}"
            )
        records.put(key, record)
        print(f"{key} [{time.monotonic() - start_time:.0f} s]: {outcome}", flush=True)


def _run_sampler(case: Case, sampler: str, seeds: range) -> Iterator[tuple[Run, bool | None]]:
    """Yield each run, and whether it agrees with the reference, which may be third-party data."""
    warnings.simplefilter("ignore")
    problem = case.build()
    for run in case.samplers[sampler](problem, seeds, case.budget):
        moments = run.moments
        agrees = moments and problem.reference and moments.agrees_with(problem.reference, run.ess)
        yield replace(run, moments=moments and moments.select_columns(_MAX_STORED_COLUMNS)), agrees
        if run.timing.is_capped:
            return


if __name__ == "__main__":
    main()
