"""HiGHS's simplex method, with every solution verified in full precision and refined if needed.

HiGHS has absolute tolerances, so one solve resolves a limited range of lengths. Limits beyond that
range are omitted until a solution needs them. A violation below it is removed by solving again for
a rescaled correction (iterative refinement, as in Gleixner, Steffy and Wolter).
"""

from functools import cached_property
from typing import Any

import numpy as np

from pymc_geodesic.common.arrays import Floats, Ints
from pymc_geodesic.linalg import csr
from pymc_geodesic.linalg.highs import HighsSolver, Method, SolverError, UnboundedProgramError
from pymc_geodesic.linalg.roundoff import ZERO_TOLERANCE
from pymc_geodesic.polytope.linear_program import LinearProgram
from pymc_geodesic.presolve.system import INWARD

_OPTIONS: dict[str, Any] = {
    "presolve": "off",
    "primal_feasibility_tolerance": 1e-9,
    "dual_feasibility_tolerance": 1e-9,
    "small_matrix_value": 1e-12,
}
_ACCURACY = 1e-7
"""The accuracy of a result, relative to its magnitude or to the shortest length in the problem."""
_MAX_DISTANCE, _TARGET_DISTANCE = 1e8, 1e3
"""In the solver's units, the maximum distance of a limit, and that of a limit after rescaling."""
_MAX_REFINEMENTS, _COST_GROWTH = 16, 1e3
_RAY_ROUND_OFF = 2e-13


class FalseRayError(SolverError):
    """HiGHS's ray violates constraints that are nearly parallel to it."""

    def __init__(self, distant_point: Floats, variables: Ints) -> None:
        """Store an interior point far along the ray, and the variables in those constraints."""
        super().__init__("HiGHS reported a ray that leaves the set")
        self.distant_point, self.variables = distant_point, variables


class SimplexSolver:
    """Minimises one cost after another over a program's region, each from the last basis."""

    def __init__(
        self, program: LinearProgram, units: Floats, resolution: Floats, accuracy: float = _ACCURACY
    ) -> None:
        """``units`` and ``resolution`` are as from `LinearProgram.compute_scales`."""
        self._program, self._units, self._resolution = program, units, resolution
        self._accuracy, self._tolerance = accuracy, accuracy * resolution / units
        self._absolute = abs(program.quantities)
        self._scales = csr.compute_row_norms(program.quantities, program.scale)
        self._initial_slacks = self._compute_slacks(program.origin)
        self._loaded_slacks = np.full_like(program.limits, np.nan)

    @cached_property
    def _highs(self) -> HighsSolver:
        """Built on first use, so that a rejected matrix is a `SolverError` of `minimize`."""
        n = len(self._program.centre)
        rows = csr.scale_matrix(self._program.rows, 1 / self._units[n:], self._units[:n])
        return HighsSolver(rows, is_interruptible=True, **_OPTIONS)

    def minimize(self, cost: Floats) -> Floats | None:
        """Return a minimiser of ``cost``, or None if it is unbounded, or raise `SolverError`."""
        try:
            # A new cost leaves the last basis feasible.
            return self._solve_with_refinement(cost, "primal")
        except SolverError:
            self._highs.clear_basis()
        return self._solve_with_refinement(cost, "dual")

    def _solve_with_refinement(self, cost: Floats, method: Method) -> Floats | None:
        units, origin, slacks = self._units[: len(cost)], self._program.origin, self._initial_slacks
        scale = max(1.0, -slacks.min() / _MAX_DISTANCE)
        cost_scale = 1 / np.abs(cost * units).max()
        for _ in range(_MAX_REFINEMENTS):
            self._load_limits(np.where(slacks > _MAX_DISTANCE * scale, np.inf, slacks / scale))
            self._highs.set_cost(cost_scale * cost * units)
            try:
                solution = self._highs.solve(method)
            except UnboundedProgramError:
                if (distance := self._check_ray(cost, slacks, scale)) == np.inf:
                    return None
                scale = distance / _TARGET_DISTANCE
                continue
            point = origin + scale * units * solution.point
            new_slacks = self._compute_slacks(point)
            if np.any(new_slacks < -self._tolerance):
                origin, slacks, scale, method = point, new_slacks, -new_slacks.min(), "dual"
                continue
            duals = np.r_[solution.column_duals, solution.row_duals] / cost_scale
            magnitude = np.abs(cost) @ (np.abs(point) + self._resolution[: len(cost)])
            if self._estimate_gap(duals, new_slacks) <= self._accuracy * magnitude:
                return point
            cost_scale, method = cost_scale * _COST_GROWTH, "primal"
        raise SolverError(f"the solution is inexact after {_MAX_REFINEMENTS} refinements")

    def _compute_slacks(self, point: Floats) -> Floats:
        """Return the slacks at ``point`` in the solver's units, with round-off set to zero."""
        slacks = self._program.compute_slacks(point)
        slacks[np.abs(slacks) <= ZERO_TOLERANCE * (self._absolute @ np.abs(point))] = 0
        return slacks / self._units

    def _load_limits(self, slacks: Floats) -> None:
        if not np.array_equal(slacks, self._loaded_slacks):
            self._highs.set_limits(-INWARD * slacks)
            self._loaded_slacks = slacks

    def _check_ray(self, cost: Floats, slacks: Floats, scale: float) -> float:
        """Return the slack of the nearest omitted limit that blocks HiGHS's ray, or else inf."""
        program, units, n = self._program, self._units, len(cost)
        if program.rows.shape[0]:
            ray = self._highs.get_ray()
        else:
            ray = -np.sign(cost) * np.isinf(self._loaded_slacks[(cost < 0) * 1, np.arange(n)])
        if not cost @ (ray * units[:n]) < 0:
            raise SolverError("HiGHS reported an unbounded program without a ray")
        rates = INWARD * (program.quantities @ (ray * units[:n]))
        round_off = _RAY_ROUND_OFF * np.abs(ray).max() * (self._absolute @ units[:n])
        is_blocking = (rates < -round_off) & np.isfinite(slacks)
        is_omitted = slacks > _MAX_DISTANCE * scale
        if (is_blocking & is_omitted).any() or not is_blocking.any():
            return slacks[is_blocking & is_omitted].min(initial=np.inf)
        variables = np.unique(program.quantities[is_blocking.any(axis=0)].indices)
        is_blocking &= program.limits[0] < program.limits[1]
        lengths = program.compute_slacks(program.centre)[is_blocking] / -rates[is_blocking]
        length = lengths.min() / 2 if len(lengths) else 0.0
        raise FalseRayError(program.centre + length * ray * units[:n], variables)

    def _estimate_gap(self, duals: Floats, slacks: Floats) -> float:
        """Estimate the optimality gap from the ``duals`` whose sign is wrong."""
        distance = np.where(duals > 0, slacks[0], slacks[1])
        is_wrong = (distance > self._tolerance) & (
            np.abs(duals) > ZERO_TOLERANCE * np.abs(duals).max()
        )
        distance = np.where(np.isfinite(distance), distance, self._scales / self._units)
        return float(np.abs(duals[is_wrong]) @ distance[is_wrong])
