"""`GeodesicKernel`: Riemannian Hamiltonian Monte Carlo on the barrier metric."""

from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np

from pymc_geodesic.common.equality import ComparedByValue
from pymc_geodesic.geometry.equality_residual import (
    EqualityResidualCheck,
    exceeds_residual_tolerance,
)
from pymc_geodesic.geometry.hamiltonian import Point
from pymc_geodesic.geometry.manifold import Manifold, ManifoldState
from pymc_geodesic.integrators.external import Flow, integrate_with_flow
from pymc_geodesic.integrators.harmonic import HarmonicFlow
from pymc_geodesic.integrators.lobatto import LobattoSolver
from pymc_geodesic.jit import Matrix, compiled
from pymc_geodesic.kernels.delayed_rejection import needs_retry, retry_transition
from pymc_geodesic.kernels.jumps import JumpSampler, JumpTable
from pymc_geodesic.kernels.output import (
    STATISTICS,
    Output,
    allocate_variates,
    count_transition,
    write_draw,
)
from pymc_geodesic.kernels.protocol import WarmStart
from pymc_geodesic.kernels.trajectory import Trajectory, run_transition
from pymc_geodesic.kernels.tuning import (
    AUXILIARY_VARIATE_COUNT,
    Tuning,
    choose_trajectory,
    is_residual_check_due,
)
from pymc_geodesic.metrics.barrier import count_momentum_variates

DIVERGENCE_THRESHOLD = 1000.0
"""The energy error that PyMC's NUTS calls a divergence."""


@dataclass(eq=False)
class GeodesicState(ComparedByValue):
    manifold: ManifoldState
    tuning: Tuning
    jumps: JumpTable | None = None
    """The moves that precede each transition, if the set may have several components."""


class GeodesicKernel:
    """A `Kernel` with fixed parameters. A ``flow`` replaces the compiled Lobatto integrator."""

    statistic_names = tuple(STATISTICS)

    def __init__(
        self,
        manifold: Manifold,
        tuning: Tuning,
        jumps: JumpTable | None = None,
        flow: Flow | None = None,
    ) -> None:
        self.manifold, self.tuning, self._flow = manifold, tuning, flow
        self.state = GeodesicState(manifold.state, tuning)
        self._build_trajectory()
        self.use_jumps(jumps)

    @property
    def transitions_per_draw(self) -> int:
        return self.tuning.transitions_per_draw

    @property
    def trajectory(self) -> Trajectory:
        """The workspace of a transition, for the manifold's current metric."""
        self._sync_trajectory()
        return self._trajectory

    def advance(self, max_count: int, rng: np.random.Generator, output: Output) -> int:
        if jumps := self.jump_sampler:
            max_count = min(max_count, jumps.advance(self.trajectory, self.tuning, rng, output))
        normals, row = self.draw_normals(max_count, rng), 0
        arguments = self.trajectory, self.tuning, self.manifold.residual_check, normals
        while (row := _run_transitions(*arguments, row, output)) < len(normals):
            self.manifold.project_onto_equalities()
            record_transition(self.trajectory, self.tuning, output)
            row += 1
        return len(normals)

    def notify_external_update(self) -> None:
        pass

    def finish_adaptation(self) -> Self:
        return self

    def get_warm_start(self) -> WarmStart | None:
        return None if self.manifold.is_billiard else WarmStart(self.tuning, self.state.jumps)

    def use_jumps(self, table: JumpTable | None) -> None:
        self.state.jumps = table
        self.jump_sampler = JumpSampler(self.manifold, table) if table else None

    def draw_normals(self, max_count: int, rng: np.random.Generator) -> Matrix:
        """Return a row of standard normals for each of up to ``max_count`` transitions."""
        self._sync_trajectory()
        return rng.standard_normal(out=self._normals[:max_count])

    def _sync_trajectory(self) -> None:
        """Rebuild the workspace if the manifold has replaced its metric."""
        if self._trajectory.hamiltonian is not self.manifold.hamiltonian:
            self._build_trajectory()

    def _build_trajectory(self) -> None:
        manifold, external = self.manifold, None
        space, metric, position = manifold.space, manifold.metric, manifold.position
        plan, potential = manifold.plan, manifold.plan.parameters.potential
        billiard = [HarmonicFlow.build(space, metric, plan, potential)] if potential else []
        is_whitened = manifold.is_billiard and plan.is_single_block
        momentum = np.zeros(space.dim if is_whitened else space.size)
        if self._flow:
            external = partial(integrate_with_flow, self._flow, space, metric, position, momentum)
        self._trajectory = Trajectory(
            hamiltonian=manifold.hamiltonian,
            solver=LobattoSolver.build(metric, external),
            billiard=billiard,
            point=manifold.point,
            start=Point.from_position(position),
            proposal=Point.from_position(position),
            momentum=momentum,
            is_whitened=is_whitened,
            velocity=np.zeros(space.size),
            workspace=np.zeros(space.size),
        )
        variate_count = space.dim if is_whitened else count_momentum_variates(metric)
        self._normals = allocate_variates(AUXILIARY_VARIATE_COUNT + variate_count)


@compiled
def _run_transitions(
    trajectory: Trajectory,
    tuning: Tuning,
    residual_check: EqualityResidualCheck,
    normals: Matrix,
    first_row: int,
    output: Output,
) -> int:
    """Make and record a transition for each row of ``normals``, from ``first_row`` on.

    Return the row count, or the first row whose end point must be projected before it is recorded.
    """
    for row in range(first_row, len(normals)):
        step, step_count, uniform = choose_trajectory(tuning, normals[row])
        momentum_normals = normals[row, AUXILIARY_VARIATE_COUNT:]
        run_transition(trajectory, step, step_count, momentum_normals, uniform)
        is_rejected = uniform >= trajectory.acceptance
        if is_rejected and needs_retry(trajectory, tuning, trajectory.energy_error):
            retry_transition(trajectory, tuning, step, step_count, momentum_normals, uniform)
        is_checked = len(trajectory.billiard) == 0 or is_residual_check_due(normals[row])
        if is_checked and exceeds_residual_tolerance(residual_check, trajectory.point.position):
            return row
        record_transition(trajectory, tuning, output)
    return len(normals)


@compiled
def record_transition(trajectory: Trajectory, tuning: Tuning, output: Output) -> None:
    """Accumulate the counts of a draw's transitions, and write the other statistics of its last."""
    row, is_complete = count_transition(output)
    statistics = output.statistics[row]
    statistics["acceptance_rate"] += trajectory.acceptance / output.transitions_per_draw
    statistics["n_steps"] += trajectory.step_count
    statistics["solver_iterations"] += trajectory.solver.iterations
    statistics["failed_legs"] += trajectory.failed_step_count
    statistics["irreversible_legs"] += trajectory.irreversible_step_count
    statistics["reflections"] += trajectory.reflection_count
    statistics["billiard"] = len(trajectory.billiard) > 0
    if not (trajectory.has_density_failed and trajectory.violates_constraints):
        statistics["diverging"] |= trajectory.energy_error > DIVERGENCE_THRESHOLD
        statistics["invalid_logp"] |= trajectory.has_density_failed
    if is_complete:
        write_draw(output, row, trajectory.hamiltonian, trajectory.point, trajectory.workspace)
        statistics["energy"] = trajectory.energy - tuning.energy_origin
        statistics["energy_error"] = trajectory.energy_error
        statistics["step_size"] = tuning.step_size
