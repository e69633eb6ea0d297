"""The analytic centre, by a primal-dual Newton iteration that may start outside the set."""

from contextlib import suppress
from typing import NamedTuple

import numpy as np

from pymc_geodesic.common.arrays import Floats
from pymc_geodesic.linalg import csr
from pymc_geodesic.linalg.roundoff import CANCELLATION_TOLERANCE, ZERO_TOLERANCE
from pymc_geodesic.linalg.saddle import SaddleSystem
from pymc_geodesic.presolve.system import INWARD, System
from pymc_geodesic.presolve.units import compute_natural_units

_MAX_ITERATIONS = 150
_QUICK_ITERATIONS = 20
"""Iterations to search for an interior point before linear programs are likely to be faster."""
_STEP_TOLERANCE = 3e-3
"""The last step changes no slack by more than this fraction. The remaining error is its square."""
_FRACTION_TO_BOUNDARY = 0.95
_PROBE_COUNT = 6
"""The number of random points of the Dikin ellipsoid from which scales are estimated."""
_DAMPING = 1e-8
"""The Hessian diagonal, in units of its scale, added to a variable with an infinite bound."""
MAX_DISTANCE = 1e12
"""A limit this many scales from the centre is treated as absent."""


class Centre(NamedTuple):
    point: Floats
    scale: Floats
    is_bounded: bool
    """Whether this is the analytic centre. If not, a proximal term holds it near the origin."""


def find_centre(
    system: System, *, is_exhaustive: bool, start: Centre | None = None
) -> Centre | None:
    """Return the centre of ``system``, or None if no strictly interior point is found.

    The equalities must be independent, and no variable fixed. Unless ``is_exhaustive``, the search
    stops early. ``start`` is the centre of a similar system.
    """
    if not system.m:
        return _find_box_centre(system.limits)
    n = system.n
    units = compute_natural_units(system) if start is None else _compute_local_units(system, start)
    origin = system.project_origin() if start is None else start.point
    margin = units if start is None else 1e-3 * units
    values = _move_inside(system.evaluate_quantities(origin), system.limits, margin)
    is_wide = system.limits[1, :n] - system.limits[0, :n] > MAX_DISTANCE * units[:n]

    proximal_masks = []
    has_enough_limits = system.has_limit.sum() > n - len(system.equalities)
    if has_enough_limits and (start is None or start.is_bounded):
        proximal_masks.append(np.zeros(n, dtype=bool))
    if is_wide.any():
        proximal_masks.append(is_wide)
    for is_proximal in proximal_masks:
        saddle = SaddleSystem(
            system.matrix, ~system.is_fixed[n:], allow_full_pivoting=is_exhaustive
        )
        with np.errstate(all="ignore"), suppress(np.linalg.LinAlgError):
            newton = _NewtonIteration(system, saddle, values, units, is_proximal / units[:n] ** 2)
            if centre := newton.run(_MAX_ITERATIONS if is_exhaustive else _QUICK_ITERATIONS):
                return centre
    return None


def _find_box_centre(limits: Floats) -> Centre:
    half_range = limits[1] / 2 - limits[0] / 2
    is_finite = np.isfinite(half_range)
    nearest = np.clip(0.0, *limits)
    margin = np.where(is_finite, half_range, np.maximum(1.0, 1e-6 * np.abs(nearest)))
    scale = np.where(is_finite, half_range / np.sqrt(2), margin)
    return Centre(_move_inside(nearest, limits, margin), scale, bool(is_finite.all()))


def _compute_local_units(system: System, centre: Centre) -> Floats:
    """Return the quantities' scales, capped at their slacks so that ``centre`` is well inside."""
    units = np.concatenate([centre.scale, csr.compute_row_norms(system.matrix, centre.scale)])
    slack = INWARD * (system.evaluate_quantities(centre.point) - system.limits)
    return np.minimum(units, np.where(system.has_limit & (slack > 0), slack, np.inf).min(axis=0))


def _move_inside(values: Floats, limits: Floats, margin: Floats) -> Floats:
    margin = np.maximum(margin, 1e3 * ZERO_TOLERANCE * np.abs(np.clip(values, *limits)))
    margin = np.minimum(margin, limits[1] / 2 - limits[0] / 2)
    return np.clip(values, limits[0] + margin, limits[1] - margin)


class _NewtonIteration:
    """Drives each slack times its dual to 1, and each row's activity to its element of ``values``.

    ``values`` stays within the limits throughout. ``proximal_weights`` hold variables near their
    initial values, so that an unbounded set has a centre too.
    """

    def __init__(
        self,
        system: System,
        saddle: SaddleSystem,
        values: Floats,
        units: Floats,
        proximal_weights: Floats,
    ) -> None:
        n = system.n
        self.system, self.saddle, self.proximal_weights = system, saddle, proximal_weights
        self.transposed, self.absolute = system.matrix.T, abs(system.matrix)
        sides, self.owner = system.has_limit.nonzero()
        self.sign, self.limit = INWARD[sides, 0], system.limits[sides, self.owner]
        self.is_range = ~system.is_fixed[n:]
        self.damping = _DAMPING * np.isinf(system.limits[:, :n]).any(axis=0)
        self.probes = np.random.default_rng(0).standard_normal((len(values), 1 + _PROBE_COUNT))
        self.values, self.proximal_point, self.scale = values, values[:n], units[:n]
        self.slack = self.sign * (values[self.owner] - self.limit)
        self.duals, self.multipliers = 1 / self.slack, np.zeros(system.m)
        self.max_scale = units[:n] * max(
            MAX_DISTANCE, 1e3 * (self.slack / units[self.owner]).max(initial=0)
        )

    def run(self, max_iterations: int) -> Centre | None:
        for iteration in range(_MAX_ITERATIONS):
            is_feasible, has_converged = self._take_step()
            if not ((self.slack > 0).all() and (self.scale < self.max_scale).all()):
                break
            if has_converged and self._is_strictly_inside():
                return Centre(
                    self.values[: self.system.n], self.scale, not self.proximal_weights.any()
                )
            if is_feasible:
                max_iterations = max(max_iterations, _MAX_ITERATIONS // 3)
            if iteration >= max_iterations:
                break
        return None

    def _take_step(self) -> tuple[bool, bool]:
        """Take a Newton step, and return whether it was a full step and whether it converged."""
        n, total = self.system.n, len(self.values)
        z, owner, slack = self.values[:n], self.owner, self.slack
        hessian_diagonal = csr.sum_by_group(owner, self.duals / slack, total)
        hessian_diagonal[:n] += self.proximal_weights + self.damping / self.scale**2
        inverse_diagonal = np.where(self.is_range, 1 / hessian_diagonal[n:], 0.0)
        gradient = csr.sum_by_group(owner, self.sign / slack, total)
        gradient[:n] -= self.transposed @ self.multipliers + self.proximal_weights * (
            z - self.proximal_point
        )
        gradient[n:] += self.multipliers

        # The first column gives the step, and the others points of the Dikin ellipsoid.
        rhs = (
            np.sqrt(np.concatenate([hessian_diagonal[:n], inverse_diagonal]))[:, None] * self.probes
        )
        rhs[:n, 0], rhs[n:, 0] = (
            gradient[:n],
            self._compute_residual() + inverse_diagonal * gradient[n:],
        )
        max_step = hessian_diagonal[:n] ** -0.5
        scale = np.minimum(self.scale, max_step)
        solution = self.saddle.solve(hessian_diagonal[:n], inverse_diagonal, scale, rhs)
        deviation = np.sqrt(
            np.einsum("ij,ij->i", solution[:n, 1:], solution[:n, 1:]) / _PROBE_COUNT
        )
        self.scale = np.clip(deviation, 1e-3 * scale, max_step)

        step = np.concatenate(
            [solution[:n, 0], inverse_diagonal * (gradient[n:] + solution[n:, 0])]
        )
        change = self.sign * step[owner] / slack
        dual_change = 1 / (slack * self.duals) - 1 - change
        length, dual_length = _compute_step_length(change), _compute_step_length(dual_change)
        self.values = self.values + length * step
        self.slack = self.sign * (self.values[owner] - self.limit)
        self.duals *= 1 + dual_length * dual_change
        self.multipliers += dual_length * solution[n:, 0]

        resolution = np.minimum(ZERO_TOLERANCE * np.abs(self.limit) / slack, 0.3)
        is_stationary = (np.abs(change) < _STEP_TOLERANCE + resolution + self._round_off).all()
        return length == 1, length == dual_length == 1 and is_stationary and (
            deviation < 10 * scale
        ).all()

    @property
    def _round_off(self) -> float:
        """The fraction of a slack by which round-off in the rows can change it."""
        system, n = self.system, self.system.n
        magnitude = (
            self.absolute @ np.abs(self.values[:n]) + ~self.is_range * system.magnitudes[0, n:]
        )
        return np.finfo(float).eps * np.abs(self.multipliers * magnitude).max()

    def _compute_residual(self) -> Floats:
        n = self.system.n
        return self.values[n:] - csr.multiply_accurately(self.system.matrix, self.values[:n])

    def _is_strictly_inside(self) -> bool:
        """Return whether the slacks are positive by more than the round-off in the rows."""
        magnitude = self.absolute @ (np.abs(self.values[: self.system.n]) + self.scale)
        residual = np.abs(self._compute_residual())
        error = np.abs(self.multipliers * residual).max() + self._round_off
        return bool((residual <= CANCELLATION_TOLERANCE * magnitude).all() and error < 0.03)


def _compute_step_length(change: Floats) -> float:
    """Return the step fraction that keeps positive the values with this relative ``change``."""
    return _FRACTION_TO_BOUNDARY / max(_FRACTION_TO_BOUNDARY, -change.min(initial=0))
