"""Time a new process's wait for its first trace against nutpie's, and rewrite the table."""

import os
import subprocess
import sys
from statistics import median
from tempfile import TemporaryDirectory
from typing import NamedTuple

from benchmarks import page
from benchmarks.page import format_number
from benchmarks.records import Records

_SAMPLERS = ("walk", "nutpie")


class _Case(NamedTuple):
    title: str
    model: str
    max_ratio: float
    """The target for the walk's time divided by nutpie's."""
    has_kernel_cache: bool = True


_CASES = {
    "install": _Case("First use, with every cache empty", "curve", 2, has_kernel_cache=False),
    "curve": _Case("A new small model", "curve", 1 / 3),
    "var": _Case("VAR with sign restrictions", "var", 1.5),
    "latent": _Case("Monotone `gp.Latent`", "latent", 1.5),
    "media": _Case("Media mix with bounded returns", "media", 1.5),
    "correlations": _Case("Positive LKJ correlations", "correlations", 1.5),
    "eigenvalues": _Case("Batched `eigh`", "eigenvalues", 1.5),
}


def main() -> None:
    parser = page.build_parser("first_use", __doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--warm", action="store_true", help="the kernel's cache is already full")
    args = parser.parse_args()
    records = Records(args.results)
    for name in [] if args.report else page.select_names(parser, args.only, _CASES):
        case = _CASES[name]
        if case.has_kernel_cache and not args.warm:
            _time_process(case.model, "walk")
        runs = [
            {sampler: _time_with_empty_caches(case, sampler) for sampler in _SAMPLERS}
            for _ in range(args.repeats)
        ]
        records.put(name, runs)
    results = records.read()
    rows = [_format_row(case, results[name]) for name, case in _CASES.items() if name in results]
    page.rewrite_section(args.docs, "first_use", [page.format_table(rows)], records)


def _time_with_empty_caches(case: _Case, sampler: str) -> float:
    with TemporaryDirectory() as directory:
        variables = {"PYTENSOR_FLAGS": f"base_compiledir={directory}/pytensor"}
        if not case.has_kernel_cache:
            variables["NUMBA_CACHE_DIR"] = f"{directory}/numba"
        return _time_process(case.model, sampler, **variables)


def _time_process(model: str, sampler: str, **variables: str) -> float:
    command = [sys.executable, "-m", "benchmarks.first_use_models", model, sampler]
    return float(subprocess.check_output(command, env=os.environ | variables))


def _format_row(case: _Case, runs: list[dict[str, float]]) -> dict[str, str]:
    walk, nutpie = (median(run[sampler] for run in runs) for sampler in _SAMPLERS)
    ratio = f"{walk / nutpie:.2f}"
    return {
        "Wait, CPU seconds": case.title,
        "The walk": format_number(walk),
        "nutpie": format_number(nutpie),
        "Ratio": ratio if walk / nutpie <= case.max_ratio else f"**{ratio}, missed**",
        "Target": f"{case.max_ratio:.2f}",
        "Runs": str(len(runs)),
    }


if __name__ == "__main__":
    main()
