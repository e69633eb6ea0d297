"""The Hamiltonian of the geodesic walk, and its force.

The energy is ``H = -log π + ½ log det G + ½ pᵀ G⁻¹ p``. Integrating the momentum out of ``exp(-H)``
leaves the target π. A geodesic conserves the last term, and kicks apply the force of the others.
"""

import numpy as np

from pymc_geodesic.geometry.target import Target, evaluate_target
from pymc_geodesic.jit import Record, ValueRecord, Vector, compiled, inlined
from pymc_geodesic.jit.blas import dot
from pymc_geodesic.jit.loops import add_scaled, copy
from pymc_geodesic.metrics.barrier import (
    Metric,
    add_barrier_forces,
    compute_log_det,
    factor_at_position,
)
from pymc_geodesic.metrics.nonlinear import NonlinearConstraints, is_strictly_feasible


class Point(ValueRecord):
    """A position, with the values that are expensive to compute there."""

    position: Vector
    gradient: Vector
    log_density: float
    log_det: float
    """The metric's log-determinant. It is updated only at the end of a trajectory."""

    @classmethod
    def from_position(cls, position: Vector) -> Point:
        """Copy ``position``, and leave the other fields for `evaluate_point` to fill."""
        return cls(position=position.copy(), gradient=np.zeros(len(position)))


class Hamiltonian(Record):
    metric: Metric
    """It is factored at the point that was evaluated last, where the functions below apply."""
    target: Target
    inactive_constraints: NonlinearConstraints
    """The constraints that the metric omits. A trajectory must meet them only at its end."""
    rescale_factor: float
    """The ratio of a slack in these coordinates to the slack in the user's units."""


def compute_transient_threshold(dim: int) -> float:
    """Return ten standard deviations of the log-density in equilibrium, each about √dim."""
    return 10 + 10 * np.sqrt(dim)


@compiled
def copy_point(source: Point, out: Point) -> None:
    copy(source.position, out.position)
    copy(source.gradient, out.gradient)
    out.log_density, out.log_det = source.log_density, source.log_det


@compiled
def evaluate_point(hamiltonian: Hamiltonian, point: Point) -> bool:
    """Factor the metric and evaluate the density at ``point``. Return whether both are defined."""
    if not (
        is_strictly_feasible(hamiltonian.inactive_constraints, point.position)
        and factor_at_position(hamiltonian.metric, point.position)
    ):
        return False
    point.log_det = compute_log_det(hamiltonian.metric)
    return update_density(hamiltonian, point)


@inlined
def update_density(hamiltonian: Hamiltonian, point: Point) -> bool:
    """Write the log-density and its gradient into ``point``, and return whether they are finite."""
    point.log_density = evaluate_target(hamiltonian.target, point.position, point.gradient)
    return point.log_density > -np.inf


@inlined
def compute_potential(point: Point) -> float:
    return point.log_det / 2 - point.log_density


@inlined
def compute_energy(point: Point, momentum: Vector, velocity: Vector) -> float:
    """Return H, given ``velocity = G⁻¹ momentum``."""
    return compute_potential(point) + dot(momentum, velocity) / 2


@inlined
def apply_kick(hamiltonian: Hamiltonian, point: Point, time: float, momentum: Vector) -> None:
    """Add ``time`` times the potential's force to ``momentum``.

    That force is the gradient of the log-density, plus each constraint's leverage over its slack.
    """
    add_barrier_forces(hamiltonian.metric, time, hamiltonian.metric.leverage, momentum)
    add_scaled(time, point.gradient, momentum)
    if len(hamiltonian.metric.nonlinear.slack):
        add_scaled(time, hamiltonian.metric.nonlinear.force, momentum)
