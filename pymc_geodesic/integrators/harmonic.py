"""One step of a billiard under a density: the flow of a harmonic potential, with reflections.

The kernel's kicks apply the density's whole force, so half a kick on each side of the flow removes
the potential's. That leaves the residual force, which is zero if the potential fits exactly. The
step is reversible and preserves volume for any potential.

Where one dense factor holds the metric, momenta and forces are whitened by its root, so that a step
needs no solve.
"""

import numpy as np

from pymc_geodesic.common.arrays import Floats
from pymc_geodesic.common.memo import LatestResult
from pymc_geodesic.integrators.reflective import (
    InverseMetric,
    ReflectionWorkspace,
    add_whitened_force,
    allocate_table,
    compute_max_segment_count,
    compute_rotation,
    integrate_reflections,
    tabulate_root,
)
from pymc_geodesic.jit import Matrix, Record, Vector, compiled
from pymc_geodesic.jit.blas import multiply, multiply_upper
from pymc_geodesic.jit.loops import add_scaled, clear, copy
from pymc_geodesic.metrics.barrier import (
    Metric,
    apply_mass_matrix,
    solve_metric,
    solve_with_correction,
    update_inverse_slacks,
)
from pymc_geodesic.metrics.coordinates import BarrierCoordinates
from pymc_geodesic.metrics.dense import compute_dense_root
from pymc_geodesic.metrics.parameters import HarmonicPotential
from pymc_geodesic.metrics.planner import MetricPlan

_DENSE_FORMS: LatestResult[tuple[InverseMetric, Floats]] = LatestResult()
"""They are never written, so the chains on one Gaussian share them."""


class HarmonicFlow(Record):
    reflections: ReflectionWorkspace
    max_segment_count: int
    whitener: Matrix
    """It maps a displacement to whitened coordinates. It is empty if momenta are not whitened."""
    is_triangular: bool
    """Whether it and the root are upper triangular, as they are without equalities or rows."""
    centre: Vector
    centre_force: Vector
    centre_acceleration: Vector

    force: Vector
    """The potential's force at the current position of a trajectory."""
    reflection_count: int
    """The number of reflections in the latest step."""
    gradient: Vector
    whitened_gradient: Vector
    """That of the latest kick, with which the next trajectory usually starts."""

    # Workspace:
    impulse: Vector
    velocity: Vector

    @classmethod
    def build(
        cls, space: BarrierCoordinates, metric: Metric, plan: MetricPlan, fit: HarmonicPotential
    ) -> HarmonicFlow:
        """``metric`` must be built from ``plan``, and factored."""
        solve_metric(metric, fit.force, acceleration := np.zeros(space.size))
        if plan.is_single_block:
            inverse, whitener = _DENSE_FORMS.get(space, plan, lambda: _whiten_metric(space, metric))
            force = fit.force @ inverse.root
        else:
            inverse, whitener, force = (
                allocate_table(space.bounded_count),
                np.zeros((0, 0)),
                fit.force,
            )
        return cls(
            reflections=ReflectionWorkspace.build(space, inverse, fit.stiffness),
            max_segment_count=compute_max_segment_count(space.dim),
            whitener=whitener,
            is_triangular=plan.is_single_block and len(plan.blocks[0].basic_indices) == 0,
            centre=fit.centre,
            centre_force=force,
            centre_acceleration=acceleration,
            force=np.zeros(len(force)),
            gradient=np.zeros(space.size),
            whitened_gradient=np.zeros(len(force)),
            impulse=np.zeros(len(force)),
            velocity=np.zeros(space.size),
        )


def _whiten_metric(space: BarrierCoordinates, metric: Metric) -> tuple[InverseMetric, Floats]:
    """Return P with its root R, and ``R M``."""
    root = compute_dense_root(metric.factorization.dense[0], space.size)
    whitener = root * metric.diagonal + root @ metric.low_rank_factor.T @ metric.low_rank_factor
    return tabulate_root(root, space.bounded_count, space.size), whitener


@compiled
def _multiply_by_factor(flow: HarmonicFlow, factor: Matrix, vector: Vector, out: Vector) -> None:
    if flow.is_triangular:
        multiply_upper(factor, vector, out, False)
    else:
        multiply(factor, vector, out)


@compiled
def apply_whitened_kick(
    flow: HarmonicFlow, time: float, gradient: Vector, momentum: Vector
) -> None:
    root, whitened, change_count = flow.reflections.root, flow.whitened_gradient, 0
    for i in range(len(gradient)):
        change_count += gradient[i] != flow.gradient[i]
    if change_count:
        copy(gradient, flow.gradient)
        if flow.is_triangular:
            multiply_upper(root, gradient, whitened, True)
        else:
            clear(whitened)
            add_whitened_force(1.0, gradient, root, whitened)
    add_scaled(time, whitened, momentum)


@compiled
def begin_harmonic_flow(flow: HarmonicFlow, metric: Metric, position: Vector) -> None:
    """Compute ``flow.force`` at the start of a trajectory. Each step then updates it."""
    offset, stiffness, centre = flow.velocity, flow.reflections.stiffness, flow.centre
    for i in range(len(position)):
        offset[i] = stiffness * (centre[i] - position[i])
    if len(flow.whitener):
        _multiply_by_factor(flow, flow.whitener, offset, flow.force)
    else:
        apply_mass_matrix(metric, offset, flow.force)
    add_scaled(1.0, flow.centre_force, flow.force)


@compiled
def integrate_harmonic_flow(
    flow: HarmonicFlow, metric: Metric, position: Vector, momentum: Vector, step: float
) -> bool:
    """Advance ``position`` and ``momentum`` by ``step``, which must be under half a period.

    Return False if there are too many reflections, or round-off puts the end point outside.
    """
    reflections, force, velocity, impulse = (
        flow.reflections,
        flow.force,
        flow.velocity,
        flow.impulse,
    )
    stiffness, root, values = reflections.stiffness, reflections.root, reflections.values
    add_scaled(-step / 2, force, momentum)
    if len(root):
        _multiply_by_factor(flow, root, momentum, velocity)
    else:
        solve_metric(metric, momentum, velocity)
    copy(position, values)
    acceleration, centre, at_centre = (
        reflections.acceleration,
        flow.centre,
        flow.centre_acceleration,
    )
    for i in range(len(values)):
        acceleration[i] = at_centre[i] + stiffness * (centre[i] - position[i])

    frequency, max_count = np.sqrt(stiffness), flow.max_segment_count
    duration = 2 * np.tan(frequency * step / 2) / frequency if frequency else step
    segment_count = integrate_reflections(reflections, metric, velocity, duration, max_count)
    flow.reflection_count = segment_count - 1

    cosine, sine, versine = compute_rotation(stiffness, duration)
    for i in range(len(momentum)):
        impulse[i] = sine * momentum[i] + versine * force[i]
        momentum[i] = cosine * momentum[i] + sine * force[i]
    if len(root):
        add_whitened_force(1.0, reflections.kick, root, momentum)
        add_whitened_force(1.0, reflections.impulse, root, impulse)
        copy(values, position)
    else:
        add_scaled(1.0, reflections.kick, momentum)
        add_scaled(1.0, reflections.impulse, impulse)
        solve_with_correction(metric, position, impulse, velocity)
        add_scaled(1.0, velocity, position)
    add_scaled(-stiffness, impulse, force)
    add_scaled(-step / 2, force, momentum)
    return segment_count <= max_count and update_inverse_slacks(metric, position)
