"""The mutable form of the constraints on which presolve operates."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.sparse import csr_array

from pymc_geodesic.common.arrays import Bools, Floats, Ints
from pymc_geodesic.common.errors import InfeasibleError
from pymc_geodesic.linalg import csr
from pymc_geodesic.linalg.roundoff import (
    FEASIBILITY_TOLERANCE,
    ZERO_TOLERANCE,
    compute_finite_abs,
    snap_to_zero,
)
from pymc_geodesic.presolve.constraints import Constraints

INWARD = np.array([[1.0], [-1.0]])
"""The direction into the set from a lower and from an upper limit."""
_INFINITE_LIMIT = 1e150
"""A limit beyond this, whose square would overflow, is treated as infinite."""


@dataclass
class System:
    """The set of ``offset + postsolve_map @ z`` with ``limits[0] <= (z, matrix z) <= limits[1]``.

    The variables and then the row activities are its *quantities*. A quantity whose limits are
    equal is *fixed*. Each finite limit of any other quantity is an inequality.
    """

    matrix: csr_array
    limits: Floats
    magnitudes: Floats
    """The magnitude of the terms from which each limit was computed."""
    offset: Floats
    postsolve_map: csr_array
    kept: Ints
    """The index among the user's variables of each coordinate of ``z``."""

    @classmethod
    def from_constraints(cls, constraints: Constraints) -> Self:
        """The quantities are the variables, the rows of ``A_ub`` and the rows of ``A_eq``."""
        c = constraints
        n, m = len(c.lb), len(c.b_ub)
        matrix = csr.build_from_terms(
            np.concatenate([csr.get_row_indices(c.A_ub), m + csr.get_row_indices(c.A_eq)]),
            np.concatenate([c.A_ub.indices, c.A_eq.indices]),
            np.concatenate([c.A_ub.data, c.A_eq.data], dtype=float),
            (m + len(c.b_eq), n),
        )
        lower = np.concatenate([c.lb, np.full(m, -np.inf), c.b_eq])
        limits = np.array([lower, np.concatenate([c.ub, c.b_ub, c.b_eq])])
        limits = np.where(INWARD * limits < -_INFINITE_LIMIT, -INWARD * np.inf, limits)
        kept = np.arange(n)
        return cls(
            matrix,
            limits,
            compute_finite_abs(limits),
            np.zeros(n),
            csr.build_selection_matrix(kept, n),
            kept,
        )

    @property
    def n(self) -> int:
        return len(self.kept)

    @property
    def m(self) -> int:
        return self.limits.shape[1] - self.n

    @property
    def is_fixed(self) -> Bools:
        return self.limits[0] == self.limits[1]

    @property
    def has_limit(self) -> Bools:
        return np.isfinite(self.limits) & ~self.is_fixed

    @property
    def equalities(self) -> Ints:
        """The indices of the equality rows."""
        return self.is_fixed[self.n :].nonzero()[0]

    def evaluate_quantities(self, z: Floats) -> Floats:
        return np.concatenate([z, csr.multiply_accurately(self.matrix, z)])

    def project_origin(self) -> Floats:
        """Return the point nearest to the origin within the variables' bounds."""
        return np.clip(0.0, *self.limits[:, : self.n])

    def tighten_limits(
        self, targets: Ints, sources: Floats, magnitudes: Floats, factor: Floats
    ) -> None:
        """Require ``factor * quantity[targets]`` to lie within the limits ``sources``."""
        limits = np.where(factor > 0, sources, sources[::-1]) / factor
        magnitudes = np.where(factor > 0, magnitudes, magnitudes[::-1]) / np.abs(factor)
        for side, tighten in enumerate((np.maximum, np.minimum)):
            tighten.at(self.limits[side], targets, limits[side])
            is_binding = self.limits[side, targets] == limits[side]
            self.magnitudes[side, targets[is_binding]] = magnitudes[side, is_binding]

    def fix_at_limit(self, sides: Ints, targets: Ints) -> None:
        """Fix the quantities ``targets`` at their lower (side 0) or upper (side 1) limit."""
        self.limits[:, targets] = self.limits[sides, targets]
        self.magnitudes[:, targets] = self.magnitudes[sides, targets]

    def fix_equal_limits(self) -> None:
        """Fix the quantities whose limits differ only by round-off, at the more accurate limit."""
        gap = self.limits[1] - self.limits[0]
        magnitude = self.magnitudes[0] + self.magnitudes[1]
        if not (gap >= -FEASIBILITY_TOLERANCE * magnitude).all():
            raise InfeasibleError
        degenerate = ((gap <= ZERO_TOLERANCE * magnitude) & (gap != 0)).nonzero()[0]
        self.fix_at_limit(self.magnitudes[:, degenerate].argmin(axis=0), degenerate)

    def drop_limits(self, is_dropped: Bools) -> None:
        self.limits = np.where(is_dropped, -INWARD * np.inf, self.limits)
        self.magnitudes = np.where(is_dropped, 0.0, self.magnitudes)

    def drop_rows(self, rows: Ints) -> None:
        if len(rows):
            keep = np.ones(self.n + self.m, dtype=bool)
            keep[self.n + rows] = False
            self.matrix = self.matrix[keep[self.n :].nonzero()[0]]
            self.limits, self.magnitudes = self.limits[:, keep], self.magnitudes[:, keep]

    def change_variables(
        self, keep: Bools, shift: Floats, magnitude: Floats, basis: csr_array
    ) -> None:
        """Substitute ``z = shift + basis @ z[keep]``. The terms of ``shift`` have ``magnitude``."""
        n, matrix = self.n, self.matrix
        limits, magnitudes = self.limits[:, n:], self.magnitudes[:, n:]
        if magnitude.any():
            magnitudes = np.where(np.isfinite(limits), magnitudes + abs(matrix) @ magnitude, 0.0)
            limits = snap_to_zero(
                limits - csr.multiply_accurately(matrix, shift), magnitudes, np.finfo(float).eps
            )
            self.offset = self.offset + self.postsolve_map @ shift
        self.limits = np.concatenate([self.limits[:, :n][:, keep], limits], axis=1)
        self.magnitudes = np.concatenate([self.magnitudes[:, :n][:, keep], magnitudes], axis=1)
        self.matrix = csr.multiply_matrices(matrix, basis)
        self.postsolve_map = csr.multiply_matrices(self.postsolve_map, basis)
        self.kept = self.kept[keep]
