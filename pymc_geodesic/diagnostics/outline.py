"""The projection of a polytope onto a plane, traced by a few linear programs."""

from contextlib import suppress
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array, diags_array, vstack

from pymc_geodesic.common.arrays import Floats
from pymc_geodesic.linalg.highs import SolverError, UnboundedProgramError, solve_lp
from pymc_geodesic.presolve import Reduced

_TOLERANCE = 2e-3
"""The outline may lie inside the true one by this fraction of the window, about a pixel."""
_AXIS_DIRECTIONS = np.array([[1.0, 0.0], [0.0, 1.0], [-1.0, 0.0], [0.0, -1.0]])


class _Rows(NamedTuple):
    """The constraints ``lower <= matrix @ u <= upper``."""

    matrix: csr_array
    lower: Floats
    upper: Floats


class Projection:
    """The image of the set ``reduced`` under ``x -> offset + rows @ x``, for two ``rows``."""

    def __init__(self, reduced: Reduced, rows: csr_array, offset: Floats) -> None:
        # The programs' variables are (z - centre) / scale, so that no tolerance depends on units.
        r, units = reduced, diags_array(reduced.scale)
        self._origin = offset + rows @ r.postsolved_centre
        self._map = (rows @ r.postsolve_map @ units).toarray()
        self._bounds = (r.lower - r.centre) / r.scale, (r.upper - r.centre) / r.scale
        activity, zeros = r.A @ r.centre, np.zeros(len(r.f))
        self._rows = _Rows(
            vstack([r.A, r.E], format="csr") @ units,
            np.r_[r.row_lower - activity, zeros],
            np.r_[r.row_upper - activity, zeros],
        )

    def compute_extent(self) -> Floats:
        """Return the minimum and maximum on each axis, shaped (end, axis). They may be infinite."""
        ends, rows = np.array([[-np.inf, -np.inf], [np.inf, np.inf]]), _stack_rows(self._rows)
        for end, axis in np.ndindex(2, 2):
            direction = (2 * end - 1) * _AXIS_DIRECTIONS[axis]
            with suppress(UnboundedProgramError):
                ends[end, axis] = self._maximize_along(direction, rows)[axis]
        return ends

    def trace_outline(self, window: Floats) -> Floats:
        """Return the vertices, anticlockwise, within a finite ``window`` shaped (end, axis)."""
        low, size = window[0], window[1] - window[0]
        rows = _stack_rows(self._rows, _Rows(csr_array(self._map), *(window - self._origin)))

        def find_support(normal: Floats) -> tuple[Floats, Floats]:
            return normal, (self._maximize_along(normal / size, rows) - low) / size

        pending = [find_support(normal) for normal in _AXIS_DIRECTIONS]
        done, pending = pending[:1], [pending[0], *pending[:0:-1]]
        while pending:
            normal = _find_unexplored_normal(*done[-1], *pending[-1])
            if normal is not None:
                support = find_support(normal)
                if normal @ (support[1] - done[-1][1]) > _TOLERANCE:
                    pending.append(support)
                    continue
            done.append(pending.pop())
        return low + size * np.array([point for _, point in done[:-1]])

    def _maximize_along(self, direction: Floats, rows: _Rows) -> Floats:
        if not self._map.any():
            return self._origin
        objective = direction @ self._map
        cost = -objective / (np.abs(objective).max() or 1.0)
        try:
            # At a distant vertex, round-off alone exceeds any absolute tolerance.
            solution = solve_lp(cost, rows.matrix, self._bounds, rows[1:], max_violation=np.inf)
        except SolverError as error:
            error.add_note("The linear program was for the polytope's outline.")
            raise
        return self._origin + self._map @ solution.point


def _stack_rows(*blocks: _Rows) -> _Rows:
    """Concatenate ``blocks``, and scale each row to unit norm."""
    matrices, lowers, uppers = zip(*blocks, strict=True)
    matrix = vstack(matrices, format="csr")
    norms = np.sqrt((matrix * matrix).sum(axis=1))
    norms[norms == 0] = 1.0
    return _Rows(
        diags_array(1 / norms) @ matrix, np.hstack(lowers) / norms, np.hstack(uppers) / norms
    )


def _find_unexplored_normal(
    normal: Floats, start: Floats, next_normal: Floats, end: Floats
) -> Floats | None:
    """Return the outward normal of the chord from ``start`` to ``end``.

    The result is None if the tangents at both ends keep the set within `_TOLERANCE` of the chord.
    """
    chord = end - start
    length = np.hypot(*chord)
    if length <= _TOLERANCE:
        return None
    outward = np.array([chord[1], -chord[0]]) / length
    slopes = [np.tan(np.arccos(np.clip(outward @ n, 0, 1))) for n in (normal, next_normal)]
    # The chord and the tangents make a triangle of height length · a b / (a + b).
    return outward if length * np.prod(slopes) > _TOLERANCE * np.sum(slopes) else None
