"""Check the stored runs against each other, and compute the speed-up over each peer."""

from dataclasses import dataclass
from typing import Any

from benchmarks.cases import DEFAULT, PEERS, Case
from benchmarks.measure import Run


@dataclass(frozen=True)
class SamplerSummary:
    """The runs of one sampler on one problem."""

    runs: list[Run]
    agreements: list[bool | None]
    """Whether each run's moments agree with the reference, or None if they were not compared."""
    failure: str
    """The error that prevented the remaining seeds from running."""

    @property
    def median_run(self) -> Run:
        """The run with the median time to the target, or the slower of the middle two."""
        return sorted(self.runs, key=lambda run: run.seconds_to_target)[len(self.runs) // 2]

    @property
    def seconds(self) -> float:
        return self.median_run.seconds_to_target

    @property
    def is_inaccurate(self) -> bool:
        return self.agreements.count(False) > self.agreements.count(True)


type Summaries = dict[str, SamplerSummary]


def summarize_samplers(name: str, case: Case, results: dict[str, Any]) -> Summaries:
    """Return the summary of each sampler that has stored results for ``case``."""
    records = {key: results[f"{name}/{key}"] for key in case.samplers if f"{name}/{key}" in results}
    runs = {key: [Run.from_json(run) for run in records[key]["runs"]] for key in records}
    summaries = {}
    for sampler, record in records.items():
        others = [run for key in runs if key != sampler for run in runs[key]]
        agreements = [
            _compare_moments(run, others, runs[sampler]) if agrees is None else agrees
            for run, agrees in zip(runs[sampler], record["agrees_with_reference"], strict=True)
        ]
        summaries[sampler] = SamplerSummary(runs[sampler], agreements, record["failure"])
    return summaries


def _compare_moments(run: Run, *run_lists: list[Run]) -> bool | None:
    """Return whether ``run`` agrees with half of the first list that has comparable runs."""
    for runs in run_lists if run.moments else ():
        agreements = [
            run.moments.agrees_with(other.moments, min(run.ess, other.ess))
            for other in runs
            if other is not run and other.moments
        ]
        if agreements:
            return 2 * sum(agreements) >= len(agreements)
    return None


def find_best_peer(summaries: Summaries) -> str | None:
    """Return the peer with the least time, in which a lower bound counts as the time itself."""
    peers = [key for key, summary in summaries.items() if key in PEERS and summary.runs]
    return min(peers, key=lambda key: summaries[key].seconds, default=None)


def compute_speed_up(summaries: Summaries, sampler: str) -> float | None:
    """Return the time of ``sampler`` divided by our default's, or None if that is unknown.

    The result is a bound if either time is a bound.
    """
    ours, other = summaries.get(DEFAULT), summaries[sampler]
    if ours is None or not (ours.runs and other.runs) or ours.is_inaccurate:
        return None
    ratio = other.seconds / ours.seconds
    # A bound is informative only on the side of 1 that it points to.
    if (other if ratio < 1 else ours).median_run.is_lower_bound:
        return None
    return ratio
