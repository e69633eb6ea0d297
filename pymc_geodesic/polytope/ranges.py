"""Each variable's minimum and maximum, by linear programs that share one basis."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

import numpy as np
import pandas as pd
from rich.progress import track
from scipy.sparse import csr_array

from pymc_geodesic.common.arrays import Bools, Floats, Ints
from pymc_geodesic.common.progress import hide_progress_line
from pymc_geodesic.linalg import csr
from pymc_geodesic.linalg.highs import SolverError
from pymc_geodesic.linalg.roundoff import ZERO_TOLERANCE, compute_finite_abs
from pymc_geodesic.polytope.linear_program import LinearProgram
from pymc_geodesic.polytope.simplex import FalseRayError, SimplexSolver
from pymc_geodesic.presolve import Constraints, Reduced, compute_implied_bounds

type _Minimizer = Callable[[Floats], Floats | None]

_BOUND_TOLERANCE = 1e-9
"""A variable this near its bound, relative to the shortest length, needs no program of its own."""
_WHITENED_ACCURACY = 1e-13
"""Whitened lengths are relative to the set's extent, which can far exceed the end of a range."""
_MAX_DENSE_ELEMENTS = 20_000_000


def compute_ranges(
    constraints: Constraints, reduced: Reduced, indices: Ints, progressbar: bool
) -> Floats:
    """Return the minimum and the maximum of each variable in ``indices``, one variable a row."""
    table = np.tile(reduced.offset[indices], (2, 1))
    varying = np.flatnonzero(csr.count_row_nonzeros(reduced.postsolve_map)[indices])
    if len(varying):
        table[:, varying] = _compute_extremes(constraints, reduced, indices[varying], progressbar)
    return table.T


def _compute_extremes(
    constraints: Constraints, reduced: Reduced, indices: Ints, progressbar: bool
) -> Floats:
    optimizer, rows, offset = (
        _Optimizer(reduced),
        reduced.postsolve_map[indices],
        reduced.offset[indices],
    )
    bounds, scale = compute_implied_bounds(constraints)[:, indices], abs(rows) @ reduced.scale
    max_distance = _BOUND_TOLERANCE * (abs(rows) @ optimizer.resolution)
    bound_round_off = ZERO_TOLERANCE * compute_finite_abs(bounds)
    table, program_ids = np.full(bounds.shape, np.nan), _assign_program_ids(rows)

    def record_solution(point: Floats, is_optimal: Bools | bool) -> None:
        x = np.clip(offset + rows @ point, *bounds)
        tolerance = max_distance
        if not reduced.known_bounded:
            # The scale of an unbounded direction is arbitrary, and can dwarf the bounds.
            magnitude = np.abs(offset) + abs(rows) @ np.abs(point)
            tolerance = np.minimum(tolerance, ZERO_TOLERANCE * magnitude)
        is_attained = np.abs(x - bounds) <= tolerance + bound_round_off
        is_solved = np.isin(program_ids, program_ids[is_attained | is_optimal])
        np.copyto(table, np.where(is_attained, bounds, x), where=is_solved & np.isnan(table))

    for side, sign in enumerate((1, -1)):
        # One program for all the variables together often takes most of them to their bounds.
        cost = sign * (np.isfinite(bounds[side]) / scale) @ rows
        with suppress(SolverError):
            if cost.any() and (point := optimizer.minimize(cost)) is not None:
                record_solution(point, False)
    pending = np.argwhere(np.isnan(table)).tolist()
    for side, index in _track_programs(pending) if progressbar else pending:
        if not np.isnan(table[side, index]):
            continue
        sign, is_same = 1 - 2 * side, program_ids == program_ids[side, index]
        try:
            point = optimizer.minimize(sign * rows[index].toarray())
        except SolverError as error:
            raise FloatingPointError(
                f"Found no {('minimum', 'maximum')[side]} of {constraints.names[indices[index]]} "
                f"in double precision: {error}. Relax constraints that have almost no slack, or "
                "state them as equalities; or omit this variable from names=."
            ) from None
        if point is None:
            np.copyto(table, [[-np.inf], [np.inf]], where=is_same)
        else:
            record_solution(point, is_same)
    return table


def _track_programs(pending: list[list[int]]) -> Iterator[list[int]]:
    with hide_progress_line():
        yield from track(pending, "Finding ranges")


def _assign_program_ids(rows: csr_array) -> Ints:
    """Return an id for each side of each row. Proportional rows share their programs."""
    rows = rows.sorted_indices()
    leading, row_starts = rows.data[rows.indptr[:-1]], rows.indptr[1:-1]
    mantissas, exponents = np.frexp(rows.data / leading[csr.get_row_indices(rows)])
    nonzeros = np.column_stack([rows.indices, mantissas.round(13), exponents])
    keys = pd.Series([row.tobytes() for row in np.split(nonzeros, row_starts)], dtype=object)
    return 2 * pd.factorize(keys)[0] + np.array([leading < 0, leading > 0])


class _Optimizer:
    """Solves in the sparse coordinates, and in whitened ones where the set is too thin for them."""

    def __init__(self, reduced: Reduced) -> None:
        self._program = program = LinearProgram.from_reduced(reduced)
        units, resolution = program.compute_scales()
        self.resolution = resolution[: len(reduced.centre)]
        self._solver = SimplexSolver(program, units, resolution)
        self._is_bounded = reduced.known_bounded
        dim = len(program.centre) - len(reduced.f)
        self._can_whiten = len(units) * dim <= _MAX_DENSE_ELEMENTS

    def minimize(self, cost: Floats) -> Floats | None:
        """Return a minimiser of ``cost`` in the reduced variables, or None if it is unbounded."""
        padded = np.pad(cost, (0, len(self._program.centre) - len(cost)))
        point = self._minimize_padded(padded)
        if point is None and self._is_bounded:
            raise SolverError("HiGHS reported a ray in a bounded set")
        return None if point is None else point[: len(cost)]

    def _minimize_padded(self, cost: Floats) -> Floats | None:
        try:
            return self._solver.minimize(cost)
        except SolverError as error:
            ray = error if isinstance(error, FalseRayError) and not self._is_bounded else None
            # Whitening would perturb a true ray, so first search for one with the variables of the
            # false ray's blocking constraints fixed.
            if ray and self._is_unbounded_without(ray.variables, cost):
                return None
            if not self._can_whiten:
                raise
        return (self._whiten_at(ray.distant_point) if ray else self._whitened_at_centre)(cost)

    def _is_unbounded_without(self, variables: Ints, cost: Floats) -> bool:
        """Return whether ``cost`` is unbounded even with ``variables`` fixed at the centre."""
        limits = self._program.limits.copy()
        limits[:, variables] = self._program.centre[variables]
        program = replace(self._program, limits=limits)
        with suppress(SolverError):
            return SimplexSolver(program, *program.compute_scales()).minimize(cost) is None
        return False

    @cached_property
    def _whitened_at_centre(self) -> _Minimizer:
        return self._whiten_at(self._program.centre)

    def _whiten_at(self, origin: Floats) -> _Minimizer:
        program, basis = self._program.whiten(origin)
        ones = np.ones(program.limits.shape[1])
        solver = SimplexSolver(program, ones, ones, _WHITENED_ACCURACY)

        def minimize(cost: Floats) -> Floats | None:
            point = solver.minimize(cost @ basis)
            return None if point is None else origin + basis @ point

        return minimize
