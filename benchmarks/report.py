"""The comparison as a full table, a plot, and the README's table."""

from pathlib import Path
from statistics import geometric_mean

from matplotlib.figure import Figure

from benchmarks import page
from benchmarks.cases import DEFAULT, SAMPLERS, Case
from benchmarks.page import format_number
from benchmarks.records import Records
from benchmarks.summaries import (
    SamplerSummary,
    Summaries,
    compute_speed_up,
    find_best_peer,
    summarize_samplers,
)
from pymc_geodesic.sampling.convergence import MAX_R_HAT

_HEADLINES = {
    "orthant100", "orthant400", "lkj100", "matern100", "matern400",
    "gaussian20", "gaussian100", "gaussian500", "logistic100", "student100",
    "convex", "fluxes", "monotone", "nonnegative", "monotone-logistic",
    "blr", "radon", "e_coli_core", "iJO1366", "cardiac_mit-long",
}  # fmt: skip
"""The cases of the README's table, which also has every case on which a peer is faster."""
_MARKERS = "ops^vDPXh"
_COLORS = ("black", "0.55", "C0", "C1", "C2", "C3", "C4", "C5", "C9")


def write_report(groups: dict[str, dict[str, Case]], records: Records, docs: Path) -> None:
    """Rewrite the tables and the plot, which leave out what has not been measured."""
    cases = {name: case for group in groups.values() for name, case in group.items()}
    results = records.read()
    measured = {
        name: summaries
        for name, case in cases.items()
        if (summaries := summarize_samplers(name, case, results))
    }
    parts = [
        page.format_table(
            [row for name in measured for row in _format_rows(cases[name], measured[name])]
        ),
        _describe_posteriordb(
            [measured[name] for name in groups["posteriordb"] if name in measured]
        ),
    ]
    if measured:
        by_title = {cases[name].title: summaries for name, summaries in measured.items()}
        _plot_times(by_title, docs / "images" / "benchmarks.png")
        parts.insert(
            0, "![CPU seconds to the target ESS, by problem and sampler](images/benchmarks.png)"
        )
    page.rewrite_section(docs, "compare", parts, records)
    if (readme := docs.parent / "README.md").exists():
        rows = [
            _format_headline(cases[name], summaries, peer)
            for name, summaries in measured.items()
            if DEFAULT in summaries
            and (peer := find_best_peer(summaries))
            and (name in _HEADLINES or (compute_speed_up(summaries, peer) or 1) < 1)
        ]
        page.replace_between_markers(readme, "speed", page.format_table(rows))


def _format_headline(case: Case, summaries: Summaries, peer: str) -> dict[str, str]:
    return {
        "Problem (dimension)": case.title,
        "Our seconds": _format_time(summaries[DEFAULT]),
        "Best peer": SAMPLERS[peer],
        "Its seconds": _format_time(summaries[peer]),
        "Speed-up": _format_speed_up(summaries, peer),
    }


def _format_rows(case: Case, summaries: Summaries) -> list[dict[str, str]]:
    return [
        {
            "Problem (dimension)": "" if index else case.title,
            "Sampler": SAMPLERS[sampler],
            "Seconds": _format_time(summary),
            "Our speed-up": "" if sampler == DEFAULT else _format_speed_up(summaries, sampler),
            **_format_details(summary),
        }
        for index, (sampler, summary) in enumerate(summaries.items())
    ]


def _format_time(summary: SamplerSummary) -> str:
    if not summary.runs:
        return "failed"
    run, seconds = summary.median_run, format_number(summary.seconds)
    return f"over {seconds}" if run.is_lower_bound else seconds + " †" * run.is_extrapolated


def _format_speed_up(summaries: Summaries, sampler: str) -> str:
    if (ratio := compute_speed_up(summaries, sampler)) is None:
        return "unknown"
    qualifier, bounded = ("under", DEFAULT) if ratio < 1 else ("over", sampler)
    return page.format_speed_up(ratio, qualifier * summaries[bounded].median_run.is_lower_bound)


def _format_details(summary: SamplerSummary) -> dict[str, str]:
    if not summary.runs:
        return {"Notes": summary.failure}
    run, notes = summary.median_run, [summary.median_run.note, summary.failure]
    if disagreement_count := summary.agreements.count(False):
        notes.append(f"**moments disagree in {disagreement_count} of {len(summary.runs)} runs**")
    elif not run.is_lower_bound and True not in summary.agreements:
        notes.append("moments not checked")
    r_hat = "" if run.r_hat is None else f"{run.r_hat:.3f}" if run.r_hat < 10 else "over 10"
    return {
        "Fixed, s": format_number(run.timing.fixed_seconds),
        "Run, s": format_number(run.timing.seconds),
        "ESS": format_number(run.ess) if run.ess else "",
        "R-hat": f"*{r_hat}*" if r_hat and run.r_hat > MAX_R_HAT else r_hat,
        "Seeds": str(len(summary.runs)),
        "Notes": "; ".join(note for note in notes if note),
    }


def _describe_posteriordb(all_summaries: list[Summaries]) -> str:
    ratios = [
        ratio
        for summaries in all_summaries
        if "nutpie" in summaries
        and (ratio := compute_speed_up(summaries, "nutpie"))
        and not any(summary.median_run.is_lower_bound for summary in summaries.values())
    ]
    if not ratios:
        return ""
    return (
        f"On the {len(ratios)} posteriordb models where neither time is a bound, the geometric "
        f"mean of the speed-up is {geometric_mean(ratios):.2g}×."
    )


def _plot_times(by_title: dict[str, Summaries], path: Path) -> None:
    figure = Figure(figsize=(9, 1.4 + 0.22 * len(by_title)), layout="constrained")
    axis = figure.subplots()
    for (sampler, label), marker, color in zip(SAMPLERS.items(), _MARKERS, _COLORS, strict=True):
        style = {"color": color, "marker": marker, "linestyle": "none"}
        style["zorder"] = 4 if sampler == DEFAULT else 3
        axis.plot([], [], label=label, **style)
        for row, summaries in enumerate(by_title.values()):
            if sampler not in summaries or not summaries[sampler].runs:
                continue
            run = summaries[sampler].median_run
            fill = "none" if run.is_extrapolated else "full"
            axis.plot(run.seconds_to_target, row, fillstyle=fill, **style)
            if run.is_lower_bound:
                offset = {"xytext": (3, 0), "textcoords": "offset points", "va": "center"}
                axis.annotate("→", (run.seconds_to_target, row), color=color, **offset)
    axis.set_yticks(range(len(by_title)), by_title, size="small")
    axis.set(xscale="log", ylim=(len(by_title) - 0.5, -0.5))
    axis.tick_params(axis="x", top=True, labeltop=True)
    axis.set_xlabel("CPU seconds (hollow is extrapolated; an arrow marks a lower bound)")
    axis.grid(color="0.9")
    figure.legend(loc="outside upper center", ncols=5, frameon=False, fontsize="small")
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path, dpi=100)
