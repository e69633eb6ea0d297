"""The sampler's coordinates, in which every linear inequality is a bound on one coordinate.

A position holds the reduced variables and the activity of each general row, which row-activity
equalities link. Each slack is then one subtraction, and stays accurate however small it is.
Coordinates are ordered by their number of bounds: two, one, none. A single bound is always a lower
bound, for which the coordinate is negated if necessary.
"""

from copy import copy

import numpy as np
from scipy import sparse

from pymc_geodesic.common.arrays import Bools, Floats
from pymc_geodesic.linalg.roundoff import ZERO_TOLERANCE
from pymc_geodesic.linalg.subspaces import project_points
from pymc_geodesic.presolve import Reduced


class BarrierCoordinates:
    """The set ``{v : E v = f, lower < v[:bounded_count], v[:boxed_count] < upper}``.

    The user's variables are ``x = offset + postsolve_map @ v``.
    """

    def __init__(self, reduced: Reduced) -> None:
        variable_count, row_count = len(reduced.centre), reduced.A.shape[0]
        lower = np.concatenate([reduced.lower, reduced.row_lower])
        upper = np.concatenate([reduced.upper, reduced.row_upper])
        bound_counts = np.isfinite(lower).astype(int) + np.isfinite(upper)
        sign = np.where(np.isfinite(upper) & (bound_counts == 1), -1.0, 1.0)
        order = np.argsort(-bound_counts, kind="stable")

        self.dim = reduced.dim
        self.size = variable_count + row_count
        self.bounded_count = int(np.sum(bound_counts > 0))
        self.boxed_count = int(np.sum(bound_counts == 2))
        self.lower = np.where(sign < 0, -upper, lower)[order][: self.bounded_count]
        self.upper = upper[order][: self.boxed_count]
        self.padded_upper = np.append(
            self.upper, np.full(self.bounded_count - self.boxed_count, np.inf)
        )
        """`upper`, padded with infinity for each coordinate that has only a lower bound."""
        self.bound_coordinates = np.concatenate(
            [np.arange(self.bounded_count), np.arange(self.boxed_count)]
        )
        """The coordinate of each bound, with the lower bounds first."""
        self.is_row = order >= variable_count
        """For each coordinate, whether it is a row activity."""

        inverse_order = np.argsort(order)

        def permute_columns(matrix: sparse.sparray) -> sparse.csr_array:
            matrix = matrix.tocsr()
            data, indices = matrix.data * sign[matrix.indices], inverse_order[matrix.indices]
            shape = matrix.shape[0], self.size
            return sparse.csr_array((data, indices, matrix.indptr.copy()), shape=shape)

        identity = sparse.eye_array(row_count, format="csr")
        activity_rows = sparse.hstack([reduced.A, -identity], format="csr")
        self.E = sparse.vstack(
            [permute_columns(reduced.E), permute_columns(activity_rows)], format="csr"
        )
        self._abs_E = abs(self.E)
        is_in_equality = np.bincount(self.E.indices, minlength=self.size) > 0
        self.unconstrained = ~is_in_equality & (bound_counts[order] == 0)
        """For each coordinate, whether it has no bound and is in no equality."""
        self.f = np.concatenate([reduced.f, np.zeros(row_count)])
        self.activity_index = np.concatenate(
            [np.full(len(reduced.f), -1), inverse_order[variable_count:]]
        )
        """For each equality, the coordinate of the row activity that it defines, or -1."""
        self.offset, self.postsolve_map = reduced.offset, permute_columns(reduced.postsolve_map)

        self._rows, self._restrict = reduced.A, reduced.restriction
        self.postsolved_centre = reduced.postsolved_centre
        self._sign, self._order = sign, order
        self.centre = self._append_activities(reduced.centre)
        self.scale = np.concatenate([reduced.scale, abs(reduced.A) @ reduced.scale])[order]

    def rescale(self, factor: float) -> BarrierCoordinates:
        """Return the same set with every coordinate multiplied by ``factor``, a power of two."""
        space = copy(self)
        space.lower, space.upper = factor * self.lower, factor * self.upper
        space.padded_upper, space.f = factor * self.padded_upper, factor * self.f
        space.centre, space.scale = factor * self.centre, factor * self.scale
        space._sign, space.postsolve_map = factor * self._sign, self.postsolve_map / factor
        return space

    def _append_activities(self, variables: Floats) -> Floats:
        """Return the position of the reduced ``variables``, or one for each of its columns."""
        values = np.concatenate([variables, self._rows @ variables])
        return (self._sign * values.T)[..., self._order]

    def compute_slack_magnitudes(self, position: Floats) -> Floats:
        """Return the scale of the round-off in each bound's slack.

        That is its coordinate's absolute value or, for a row activity, the sum of those of the
        row's terms.
        """
        magnitudes, is_activity = np.abs(position), self.activity_index >= 0
        magnitudes[self.activity_index[is_activity]] = (self._abs_E @ magnitudes)[is_activity]
        return magnitudes[self.bound_coordinates]

    def to_position(self, x: Floats) -> Floats:
        """Return the position of the point ``x``, or of each of its rows."""
        return self._append_activities(self._restrict @ x.T)

    def build_position_matrix(self) -> sparse.csr_array:
        """Return the matrix of the linear map `to_position`."""
        stacked = sparse.vstack([self._restrict, self._rows @ self._restrict], format="csr")
        return (sparse.diags_array(self._sign) @ stacked).tocsr()[self._order]

    def compute_slacks(self, positions: Floats) -> Floats:
        """Return the slack of each bound along the last axis, with the lower bounds first."""
        lower_slacks = positions[..., : self.bounded_count] - self.lower
        upper_slacks = self.upper - positions[..., : self.boxed_count]
        return np.concatenate([lower_slacks, upper_slacks], axis=-1)

    def sum_over_bounds(self, values: Floats | Bools) -> Floats:
        """Sum ``values``, which has one element per bound, over the bounds of each coordinate."""
        return np.bincount(self.bound_coordinates, values, self.size).astype(float)

    def satisfies_equalities(self, position: Floats) -> bool:
        """Return whether ``E position = f`` holds up to round-off."""
        tolerance = ZERO_TOLERANCE * (self._abs_E @ (np.abs(position) + self.scale))
        return bool(np.all(np.abs(self.E @ position - self.f) <= tolerance))

    def project(self, position: Floats, scale: Floats) -> Floats:
        """Return the nearest position that satisfies the equalities, in units of ``scale``."""
        return project_points(self.E, self.f, position[:, None], scale)[:, 0]
