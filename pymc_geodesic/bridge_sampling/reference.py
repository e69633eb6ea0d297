"""The reference distribution q: a Gaussian in the map's coordinates, normalised on the set.

It can be sampled exactly. The densities ``f^power q^(1 - power)`` connect it to a target f.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.linalg import qr, solve

from pymc_geodesic.bridge_sampling.relaxation import select_rows, violates_rows
from pymc_geodesic.common.arrays import Bools, Floats
from pymc_geodesic.common.errors import UnreliableError
from pymc_geodesic.geometry.target import Density, Target, meets_conditions
from pymc_geodesic.initialization.manifold import get_planner
from pymc_geodesic.jit import Matrix, Record, Vector, blas, compiled, compiled_with_runtime
from pymc_geodesic.jit.calls import call_compiled
from pymc_geodesic.jit.loops import SparseOperator, add_product, add_scaled, clear
from pymc_geodesic.jit.record import get_handle, make_record_reader
from pymc_geodesic.linalg.roundoff import SLACK_RESOLUTION
from pymc_geodesic.metrics.barrier import compute_log_det
from pymc_geodesic.metrics.coordinates import BarrierCoordinates
from pymc_geodesic.metrics.nonlinear import NonlinearConstraints, evaluate_nonlinear_slacks
from pymc_geodesic.metrics.postsolve import PostsolveMap, postsolve_position
from pymc_geodesic.presolve import Reduced
from pymc_geodesic.transforms.bijection import EntropicMap
from pymc_geodesic.transforms.entropy import (
    Entropy,
    compute_log_det_gradient,
    invert_map,
    set_position,
)
from pymc_geodesic.transforms.gaussian import fit_gaussian

_MAX_UNRESOLVED_FRACTION = 3e-3
"""The fraction of draws that double precision may fail to resolve. They count as infeasible."""


class _ReferenceState(Record):
    entropy: Entropy
    to_position: SparseOperator
    to_kernel_position: SparseOperator
    kernel_position: Vector
    """The input of the nonlinear constraints. It has every row, whereas `position` may not."""
    whitening: Matrix
    mean: Vector
    """``z = whitening @ links - mean`` is standard normal."""
    log_constant: float
    target: Target
    position: Vector
    z: Vector
    link_gradient: Vector
    """The gradient of ``z @ z / 2`` with respect to the links."""
    gradient: Vector


_read_state = make_record_reader(_ReferenceState)


class SlackScales(NamedTuple):
    """The typical size of each slack under the target, which is the unit of its relaxation."""

    nonlinear: Floats
    conditions: Floats


class Reference:
    """The distribution q on `reduced`, fitted to `draws` of x from `target`.

    Densities are with respect to the volume within the set's affine hull, in x.
    """

    def __init__(self, reduced: Reduced, target: Target, draws: Floats) -> None:
        planner = get_planner(select_rows(reduced, draws) if reduced.has_many_rows else reduced)
        self._reduced, self.space = reduced, (space := planner.space)
        self._postsolve_map = PostsolveMap.from_coordinates(space)
        positions = space.to_position(draws)
        _require_resolved(_find_unresolved(space, positions[:: -(-len(positions) // 1000)]))
        self._entropic_map = entropic_map = EntropicMap.from_draws(planner, positions)
        self._gaussian = mean, root = fit_gaussian(entropic_map, positions, dense=True)
        entropy, basis = entropic_map.create_workspace(), entropic_map.compute_basis()
        log_det_root = np.linalg.slogdet(root)[1]
        if not (set_position(entropy, entropic_map.typical) and log_det_root > -np.inf):
            raise UnreliableError(
                f"Cannot fit a Gaussian in {space.dim:,} dimensions to {len(draws):,} pilot draws: "
                "they are too few or nearly identical."
            )
        # The metric's log-determinant omits a constant, which one dense determinant supplies.
        scaled_basis = np.sqrt(entropy.metric.hessian_diagonal)[:, None] * basis
        log_basis_volume = _compute_log_volume(space.postsolve_map @ basis)
        log_constant = 2 * _compute_log_volume(scaled_basis)
        log_constant -= compute_log_det(entropy.metric) + log_basis_volume
        log_constant -= log_det_root + space.dim / 2 * np.log(2 * np.pi)
        scale = np.linalg.norm(root, axis=1)[:, None]
        whitened = solve(root / scale, np.column_stack([basis.T, mean]) / scale)
        kernel_space = get_planner(reduced).space
        self._state = _ReferenceState(
            entropy=entropy,
            to_position=_build_position_operator(space),
            to_kernel_position=_build_position_operator(kernel_space),
            kernel_position=np.zeros(kernel_space.size),
            whitening=whitened[:, :-1],
            mean=whitened[:, -1],
            log_constant=log_constant,
            target=target,
            z=np.zeros(space.dim),
            **{name: np.zeros(space.size) for name in ("position", "link_gradient", "gradient")},
        )

    def draw_points(self, count: int, rng: np.random.Generator) -> Floats:
        """Return `count` exact draws of x. A draw that is unresolved or infeasible is NaN."""
        (mean, root), state = self._gaussian, self._state
        duals, x = np.zeros((count, self.space.size)), np.empty((count, len(self.space.offset)))
        y = mean + rng.standard_normal((count, len(mean))) @ root.T
        duals[:, self._entropic_map.nonbasic_indices] = y
        _invert_rows(state.entropy, self._postsolve_map, duals, state.position, x)
        _require_resolved(np.isnan(x[:, 0]))
        if self._reduced.has_many_rows:
            x[violates_rows(self._reduced, x)] = np.nan
        return x

    def evaluate_points(
        self, x: Floats, constraints: NonlinearConstraints, scales: SlackScales
    ) -> Floats:
        """Return two columns for the rows of `x`: ``log f - log q``, and the required relaxation.

        The latter is the maximum violation of `constraints` and of the target's conditions, in
        units of `scales`. Both are NaN if round-off has put the point on the boundary of a linear
        constraint.
        """
        result = np.empty((len(x), 2))
        slack = np.zeros(len(scales.nonlinear))
        _evaluate_rows(self._state, constraints, *scales, slack, x, result)
        return result

    def build_tempered_density(
        self, power: float, density: Density | None, condition_shifts: Floats
    ) -> Density:
        """Return ``f^power q^(1 - power)``, which is valid only while this object exists.

        With a power of 0, `condition_shifts` are added to the slacks of the conditions.
        """
        handle = get_handle(self._state)
        data = np.append(handle, power)
        if density is None:
            return Density(_evaluate_tempered, data)
        if power > 0:
            return replace(density, function=_evaluate_tempered, data=data, cost=0.0)
        conditions = density.conditions and density.conditions._replace(
            slacks=_evaluate_shifted_conditions, data=np.append(handle, condition_shifts)
        )
        return Density(_evaluate_tempered, data, density.has_gradient, conditions=conditions)


def _build_position_operator(space: BarrierCoordinates) -> SparseOperator:
    matrix = space.build_position_matrix().tocoo()
    return SparseOperator.from_coo(matrix.row, matrix.col, matrix.data)


def _find_unresolved(space: BarrierCoordinates, positions: Floats) -> Bools:
    """Return whether each of `positions` has a slack that is within round-off of zero."""
    limits = space.compute_slacks(positions) / SLACK_RESOLUTION
    # The magnitudes of the largest coordinates bound those of each row, which are slower to get.
    max_magnitudes = space.compute_slack_magnitudes(np.abs(positions).max(axis=0))
    is_unresolved = np.any(limits < max_magnitudes, axis=1)
    for row in np.flatnonzero(is_unresolved):
        is_unresolved[row] = np.any(limits[row] < space.compute_slack_magnitudes(positions[row]))
    return is_unresolved


def _require_resolved(is_unresolved: Bools) -> None:
    if is_unresolved.sum() > 3 + _MAX_UNRESOLVED_FRACTION * len(is_unresolved):
        raise UnreliableError(
            f"{is_unresolved.sum():,} of {len(is_unresolved):,} draws are closer to a constraint "
            "than double precision can resolve, as for a Beta or a Dirichlet with a very small "
            "concentration."
        )


def _compute_log_volume(columns: Floats) -> float:
    """Return the log-volume of the parallelepiped that `columns` span.

    Row sorting and column pivoting keep the QR factorisation accurate for rows of any magnitude.
    """
    norms = np.linalg.norm(columns, axis=0)
    rows = (columns / norms)[np.argsort(-np.abs(columns / norms).max(axis=1))]
    diagonal = qr(rows, mode="r", pivoting=True)[0].diagonal()
    return np.log(np.abs(diagonal)).sum() + np.log(norms).sum()


@compiled
def _evaluate_reference(state: _ReferenceState, x: Vector) -> float:
    """Return ``log q(x)``, and update ``state.entropy`` and ``state.z``."""
    entropy = state.entropy
    clear(state.position)
    add_product(state.to_position.matrix, x, state.position)
    if not set_position(entropy, state.position):
        return -np.inf
    blas.multiply(state.whitening, entropy.links, state.z)
    add_scaled(-1.0, state.mean, state.z)
    return state.log_constant + compute_log_det(entropy.metric) - blas.dot(state.z, state.z) / 2


@compiled
def _evaluate_target(target: Target, x: Vector) -> float:
    """Return ``log f(x)``, and leave its gradient in ``target.result[1:]``."""
    clear(target.result)
    if target.address and not call_compiled(target.address, x, target.data, target.result):
        return -np.inf
    return target.result[0] if np.isfinite(target.result[0]) else -np.inf


@compiled_with_runtime
def _evaluate_tempered(x: Vector, data: Vector) -> Floats:
    """Return the tempered log-density and its gradient. `data` is a state handle and the power."""
    state, power, result = _read_state(data), data[1], np.zeros(1 + len(x))
    result[0] = (1 - power) * _evaluate_reference(state, x)
    if result[0] == -np.inf:
        return result
    gradient, link_gradient = state.gradient, state.link_gradient
    hessian_diagonal = state.entropy.metric.hessian_diagonal
    compute_log_det_gradient(state.entropy, gradient)
    clear(link_gradient)
    blas.add_combination(1.0, state.z, state.whitening, link_gradient)
    for i in range(len(gradient)):
        gradient[i] = (1 - power) * (gradient[i] - hessian_diagonal[i] * link_gradient[i])
    add_product(state.to_position.transposed, gradient, result[1:])
    if power > 0:
        result[0] += power * _evaluate_target(state.target, x)
        add_scaled(power, state.target.result[1:], result[1:])
    return result


@compiled_with_runtime
def _evaluate_shifted_conditions(x: Vector, data: Vector) -> Floats:
    """Return the slacks of the target's conditions. `data` is a state handle and their shifts."""
    target, result = _read_state(data).target, np.zeros(len(data) - 1)
    meets_conditions(target, x)
    for j in range(len(result)):
        result[j] = target.condition_slacks[j] + data[1 + j]
    return result


@compiled
def _invert_rows(
    entropy: Entropy, postsolve_map: PostsolveMap, duals: Matrix, position: Vector, x: Matrix
) -> None:
    for row in range(len(duals)):
        if invert_map(entropy, duals[row], position):
            postsolve_position(postsolve_map, position, x[row])
        else:
            for i in range(x.shape[1]):
                x[row, i] = np.nan


@compiled
def _evaluate_rows(
    state: _ReferenceState,
    constraints: NonlinearConstraints,
    slack_scales: Vector,
    condition_scales: Vector,
    slack: Vector,
    x: Matrix,
    result: Matrix,
) -> None:
    for row in range(len(x)):
        log_reference, relaxation = _evaluate_reference(state, x[row]), -np.inf
        if log_reference == -np.inf:
            result[row, 0], result[row, 1] = np.nan, np.nan
            continue
        if len(slack):
            clear(state.kernel_position)
            add_product(state.to_kernel_position.matrix, x[row], state.kernel_position)
            evaluate_nonlinear_slacks(constraints, state.kernel_position, slack)
        for j in range(len(slack)):
            violation = -slack[j] / slack_scales[j]
            relaxation = np.inf if np.isnan(slack[j]) else max(relaxation, violation)
        meets_conditions(state.target, x[row])
        for j in range(len(condition_scales)):
            violation = -state.target.condition_slacks[j] / condition_scales[j]
            # Unlike a nonlinear constraint, a condition holds where its slack is zero.
            if not violation <= 0:
                relaxation = np.inf if np.isnan(violation) else max(relaxation, violation)
        result[row, 0], result[row, 1] = -np.inf, relaxation
        if relaxation < 0:
            result[row, 0] = _evaluate_target(state.target, x[row]) - log_reference
