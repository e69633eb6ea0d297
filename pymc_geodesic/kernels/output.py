"""The table into which a kernel writes its draws and their statistics."""

from typing import Annotated

import numpy as np

from pymc_geodesic.geometry.hamiltonian import Hamiltonian, Point
from pymc_geodesic.jit import Matrix, Record, Vector, compiled, inlined
from pymc_geodesic.metrics.barrier import restore_equalities
from pymc_geodesic.metrics.postsolve import postsolve_position

STATISTICS: dict[str, type] = {
    "lp": np.float64,
    "energy": np.float64,
    "energy_error": np.float64,
    "acceptance_rate": np.float64,
    "step_size": np.float64,
    "min_slack": np.float64,
    "n_steps": np.int64,
    "solver_iterations": np.int64,
    "failed_legs": np.int64,
    "irreversible_legs": np.int64,
    "reflections": np.int64,
    "billiard": bool,
    "diverging": bool,
    "invalid_logp": bool,
}
"""The statistics that a kernel can report, under ArviZ's names where it has one."""
STATISTICS_ROW = np.dtype(list(STATISTICS.items()), align=True)

_BATCH_VARIATES, _BATCH_TRANSITIONS = 50_000, 256
"""A batch of variates stays in the processor's cache, and Ctrl-C is handled between batches."""


class Output(Record):
    """One row for each draw. The statistics start at zero."""

    draws: Matrix
    statistics: Annotated[np.ndarray, STATISTICS_ROW]
    transitions_per_draw: int
    transition_count: int


def allocate_variates(variates_per_transition: int) -> Matrix:
    """Return a buffer for one batch of transitions, with a row for each."""
    row_count = np.clip(_BATCH_VARIATES // variates_per_transition, 1, _BATCH_TRANSITIONS)
    return np.empty((row_count, variates_per_transition))


@compiled
def reset_output(output: Output, transitions_per_draw: int) -> int:
    """Start again at the first row, and return the number of transitions that fill all rows."""
    output.transition_count, output.transitions_per_draw = 0, transitions_per_draw
    return transitions_per_draw * len(output.draws)


@inlined
def count_transition(output: Output) -> tuple[int, bool]:
    """Return the row of a finished transition, and whether it completes that row's draw."""
    row, previous_count = divmod(output.transition_count, output.transitions_per_draw)
    output.transition_count += 1
    return row, previous_count + 1 == output.transitions_per_draw


@compiled
def write_draw(
    output: Output, row: int, hamiltonian: Hamiltonian, point: Point, workspace: Vector
) -> None:
    """Write ``point`` in the user's variables, with its log-density and its minimum slack."""
    metric, statistics = hamiltonian.metric, output.statistics[row]
    # The next transition removes the equality residual from the chain, and this from the draw.
    restore_equalities(metric, point.position, workspace)
    postsolve_position(hamiltonian.target.postsolve_map, workspace, output.draws[row])
    max_inverse_slack = 0.0
    for inverse_slack in metric.inverse_slack:
        max_inverse_slack = max(max_inverse_slack, inverse_slack * hamiltonian.rescale_factor)
    for slack in metric.nonlinear.slack:
        max_inverse_slack = max(max_inverse_slack, 1 / slack)
    statistics["min_slack"] = 1 / max_inverse_slack
    statistics["lp"] = point.log_density
