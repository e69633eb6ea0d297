"""The statistics of `GeodesicWalk`, as PyMC records and displays them."""

from typing import Any

import numpy as np
from rich.progress import TextColumn
from rich.table import Column

from pymc_geodesic.kernels.output import STATISTICS

_DTYPES = STATISTICS | {"divergences": np.int64}

# The heading and the format of each statistic in the progress bar, short enough for 80 columns.
_PROGRESS_COLUMNS = {
    "divergences": ("Div.", ""),
    "step_size": ("Step", ".2f"),
    # Each integration step evaluates one gradient.
    "n_steps": ("Grads", ""),
    "solver_iterations": ("Iters", ""),
    "min_slack": ("Slack", ".0e"),
}


def declare_statistics(prefix: str) -> dict[str, tuple[type, list[int]]]:
    """Return the dtype and shape of each statistic, keyed by ``prefix`` plus its name."""
    return {prefix + name: (dtype, []) for name, dtype in _DTYPES.items()}


def build_progress_columns(
    prefix: str, chain_count: int
) -> tuple[list[TextColumn], dict[str, list[int]]]:
    """Return the columns of the progress bar, and their initial values for each chain."""
    # With a prefix another sampler has columns too, and only one more fits in 80 characters.
    column_formats = {"divergences": ("Walk div.", "")} if prefix else _PROGRESS_COLUMNS
    columns = [
        TextColumn(
            f"{{task.fields[{prefix}{name}]:{format_spec}}}",
            table_column=Column(heading, width=len(heading), no_wrap=True),
        )
        for name, (heading, format_spec) in column_formats.items()
    ]
    return columns, {prefix + name: [0] * chain_count for name in _PROGRESS_COLUMNS}


def extract_progress_fields(prefix: str, stats: dict[str, Any]) -> dict[str, Any]:
    fields = {prefix + name: stats[prefix + name] for name in _PROGRESS_COLUMNS}
    fields["failing"] = stats[prefix + "divergences"] > 0
    return fields
