"""A polytope without equalities, which is the form that the peers sample."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from benchmarks.polytopes import RawPolytope
from pymc_geodesic.common.arrays import Floats
from pymc_geodesic.linalg.subspaces import compute_null_space


@dataclass(frozen=True)
class FullDimensionalPolytope:
    """``{shift + basis z : A z <= b}``, with ``z = 0`` inside."""

    A: Floats
    b: Floats
    basis: Floats
    shift: Floats

    def change_coordinates(self, origin: Floats, matrix: Floats) -> Self:
        """Return the same set in the coordinates u of ``z = origin + matrix u``, with unit rows."""
        A, b = self.A @ matrix, self.b - self.A @ origin
        norms = np.linalg.norm(A, axis=1)
        basis, shift = self.basis @ matrix, self.shift + self.basis @ origin
        return type(self)(A / norms[:, None], b / norms, basis, shift)


def eliminate_equalities(raw: RawPolytope) -> FullDimensionalPolytope:
    """Eliminate the equalities by our presolve, for peers whose own is absent or too slow."""
    r = raw.presolve().reduced
    basis = r.scale[:, None] * compute_null_space(r.E, r.scale) if len(r.f) else np.eye(r.dim)
    rows, values = np.vstack([basis, r.A @ basis]), np.concatenate([r.centre, r.A @ r.centre])
    lower, upper = np.concatenate([r.lower, r.row_lower]), np.concatenate([r.upper, r.row_upper])
    A, b = np.vstack([rows, -rows]), np.concatenate([upper - values, values - lower])
    finite = np.isfinite(b)
    return FullDimensionalPolytope(
        A[finite], b[finite], r.postsolve_map @ basis, r.postsolved_centre
    )
