"""A presolved set as the feasible region of linear programs, in two choices of coordinates."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from scipy import linalg, sparse

from pymc_geodesic.common.arrays import Floats
from pymc_geodesic.linalg import csr
from pymc_geodesic.linalg.balance import balance_matrix
from pymc_geodesic.linalg.subspaces import compute_null_space
from pymc_geodesic.presolve import Reduced
from pymc_geodesic.presolve.system import INWARD

_MAX_UNIT = 1e3
"""Relative to the shortest length in the problem, which must stay above the solver's tolerance."""
_FREE_EXTENT = 1e3
"""The extent, in scales, that whitening assigns to an unconstrained direction."""


@dataclass(frozen=True)
class LinearProgram:
    """``limits[0] <= (z, rows @ z) <= limits[1]``. The variables and rows are its *quantities*."""

    rows: sparse.csr_array
    limits: Floats
    centre: Floats
    scale: Floats

    @classmethod
    def from_reduced(cls, reduced: Reduced) -> Self:
        """Build the program for ``reduced``. Caps add auxiliary variables after its own."""
        centre, scale = reduced.centre, reduced.scale
        rows = sparse.vstack([reduced.E, reduced.A], format="csr")
        bounds = np.array([reduced.lower, reduced.upper])
        limits = np.hstack([[reduced.f, reduced.f], [reduced.row_lower, reduced.row_upper]])
        if caps := reduced.caps:
            # Each absolute value gets a variable that bounds it, which leaves the optima unchanged.
            terms = np.unique(caps.absolute.indices)
            postsolve_map, offset = reduced.postsolve_map[terms], reduced.offset[terms]
            identity, absolute = sparse.eye_array(len(terms)), caps.absolute[:, terms]
            blocks = [[rows, None], [postsolve_map, -identity], [-postsolve_map, -identity]]
            blocks.append([caps.linear @ reduced.postsolve_map, absolute])
            rows = sparse.block_array(blocks, format="csr")
            rows.eliminate_zeros()
            upper = np.r_[-offset, offset, caps.bounds - caps.linear @ reduced.offset]
            limits = np.hstack([limits, [np.full(len(upper), -np.inf), upper]])
            bounds = np.hstack([bounds, np.tile([[0], [np.inf]], len(terms))])
            magnitude = np.abs(reduced.postsolved_centre[terms])
            margin = (
                np.min(caps.compute_slacks(reduced.postsolved_centre) / absolute.sum(axis=1)) / 2
            )
            centre = np.r_[centre, magnitude + margin]
            scale = np.r_[scale, magnitude + margin + abs(postsolve_map) @ scale]
        return cls(rows, np.hstack([bounds, limits]), centre, scale)

    @cached_property
    def quantities(self) -> sparse.csr_array:
        return sparse.vstack([sparse.eye_array(len(self.centre)), self.rows], format="csr")

    @cached_property
    def origin(self) -> Floats:
        """The bounded point nearest to zero. Relative to it, small values keep their precision."""
        return np.clip(0.0, *self.limits[:, : len(self.centre)])

    def compute_slacks(self, point: Floats) -> Floats:
        return INWARD * (self.quantities @ point - self.limits)

    def compute_scales(self) -> tuple[Floats, Floats]:
        """Return each quantity's balancing unit, and the shortest length in its block.

        ``scale`` cannot serve as the units: where it varies by 1e12, HiGHS drops coefficients.
        """
        units, (block_count, block) = balance_matrix(self.rows), csr.label_blocks(self.rows)
        scales = csr.compute_row_norms(self.quantities, self.scale)
        lengths = np.vstack(
            [
                np.abs(self.compute_slacks(self.origin)),
                scales,
                self._compute_min_slacks(self.centre),
            ]
        )
        lengths = np.where(lengths > 0, lengths, np.inf).min(axis=0) / units
        shortest = -csr.max_by_group(block, -lengths, block_count, -np.inf)
        logs = np.log2(np.where(scales > 0, scales / units, 1.0))
        typical = csr.sum_by_group(block, logs, block_count) / np.bincount(block)
        exponents = np.minimum(typical, np.log2(_MAX_UNIT * shortest)).round()
        return units * np.exp2(exponents)[block], units * shortest[block]

    def whiten(self, point: Floats) -> tuple[LinearProgram, Floats]:
        """Return the program in ``u``, where ``z = point + basis @ u``, and the dense ``basis``.

        The Dikin ellipsoid at ``point`` becomes the unit ball, so thin directions become wide.
        """
        is_equality = self.limits[0] == self.limits[1]
        scale = self.scale + np.abs(point - self.centre)
        basis = scale[:, None] * compute_null_space(self.quantities[is_equality], scale)
        min_slacks = self._compute_min_slacks(point)
        is_limited = np.isfinite(min_slacks)
        quantities, min_slacks = self.quantities[is_limited], min_slacks[is_limited]
        rows = quantities @ basis / min_slacks[:, None]
        upper = np.linalg.qr(np.vstack([rows, basis / (_FREE_EXTENT * scale[:, None])]), mode="r")
        basis, rows = (linalg.solve_triangular(upper, each.T, "T").T for each in (basis, rows))
        limits = (self.limits[:, is_limited] - quantities @ point) / min_slacks
        ones = np.ones(len(upper))
        limits = np.hstack([-INWARD * np.inf * ones, limits])
        return LinearProgram(sparse.csr_array(rows), limits, 0 * ones, ones), basis

    def _compute_min_slacks(self, point: Floats) -> Floats:
        """Return each quantity's smaller slack at an interior ``point``, or inf for equalities."""
        slack = self.compute_slacks(point).min(axis=0)
        return np.where((self.limits[0] < self.limits[1]) & (slack > 0), slack, np.inf)
