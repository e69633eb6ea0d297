"""`EntropicMap`: a bijection from a polytope to unconstrained coordinates y."""

from typing import Self

import numpy as np
from scipy.sparse.linalg import splu

from pymc_geodesic.common.arrays import Bools, Floats
from pymc_geodesic.geometry.hamiltonian import Point
from pymc_geodesic.geometry.manifold import Manifold, ManifoldState
from pymc_geodesic.linalg import csr
from pymc_geodesic.linalg.echelon import reduce_to_echelon
from pymc_geodesic.linalg.roundoff import EPSILON
from pymc_geodesic.metrics.coordinates import BarrierCoordinates
from pymc_geodesic.metrics.parameters import MetricParameters
from pymc_geodesic.metrics.planner import Planner
from pymc_geodesic.transforms.entropy import Entropy, set_position

_LINEAR_CANDIDATES = (0.0, 0.25, 0.5, 1.0, 2.0)
"""Candidates for m, in units of w². The best is 0 for a heavy tail, and 1 for an exponential."""
_MIN_TOTAL_LINEAR = 0.1
"""The minimum sum of m over the standardised coordinates. It is too small to reshape a link."""
_SINGULAR_LOG_SLACK_SD = 2.0
"""An exponential slack has 1.28. A larger value indicates a density that is infinite at 0."""
_FULL_WEIGHT_LEVERAGE = 0.3
"""Below this leverage a weight is reduced in proportion, so copies of a row count about once."""
_RECIPROCAL, _MIN_BOUNDED_PER_DIMENSION = 1e-4, 4
"""κ for a reduced weight, if there are over this many bounded coordinates for each dimension."""


class EntropicMap:
    """The map from a position to y, the nonbasic part of a dual vector whose basic part is zero.

    The nonbasic coordinates are those with the smallest scale that the equalities leave
    independent. The position `typical` maps to ``y = 0``. With ``linear = 0``, the map is the log
    on an orthant, the logit on an interval and the softmax on a simplex. `is_singular` marks the
    coordinates whose density is infinite at a bound. The module `entropy` defines the links.
    """

    def __init__(
        self, planner: Planner, typical: Floats, linear: Floats, is_singular: Bools
    ) -> None:
        self._planner, space = planner, planner.space
        self.space = space
        self.typical, self.linear = typical, linear
        self.weights, self.reciprocal = _compute_weights(space, typical), np.zeros(space.size)
        leverage = self._plan_metric(planner, is_singular)
        is_reduced = (leverage < _FULL_WEIGHT_LEVERAGE) & (self.weights > 0) & ~is_singular
        if is_reduced.any():
            fraction = np.maximum(leverage / _FULL_WEIGHT_LEVERAGE, 1 / space.size)
            self.weights = self.weights * np.where(is_reduced, fraction, 1)
            has_many_bounds = space.bounded_count > _MIN_BOUNDED_PER_DIMENSION * space.dim
            self.reciprocal = _RECIPROCAL * is_reduced * has_many_bounds
            self._plan_metric(planner, is_singular)

        scale = self.hessian_diagonal**-0.5
        rows = csr.scale_matrix(space.E, 1 / csr.compute_row_norms(space.E, scale), scale)
        zeros = np.zeros(len(space.f))
        pivots = reduce_to_echelon(rows, zeros, zeros, cancellation_tolerance=EPSILON).pivots
        self._basic_indices = np.array([column for _, column in pivots], dtype=int)
        self.nonbasic_indices = np.setdiff1d(np.arange(space.size), self._basic_indices)

    def _plan_metric(self, planner: Planner, is_singular: Bools) -> Floats:
        """Plan the metric for the current weights, and return the leverages at `typical`."""
        space = self.space
        self.hessian_diagonal = self.compute_link_derivatives(self.typical[None])[0]
        """The derivatives of the links at `typical`."""
        scale, no_factor = self.hessian_diagonal**-0.5, np.zeros((0, space.size))
        self._plan = planner.plan(
            MetricParameters(
                np.ones(len(space.bound_coordinates)), self.linear, no_factor, scale, is_singular
            )
        )
        entropy = self.create_workspace()
        metric = entropy.metric if set_position(entropy, self.typical) else None
        self._plan = planner.condition_plan(self._plan, metric)
        return metric.variance * self.hessian_diagonal if metric else np.ones(space.size)

    @classmethod
    def from_centre(cls, planner: Planner) -> Self:
        """Build the map that takes the centre of the set to ``y = 0``, without any draws."""
        space = planner.space
        is_unbounded = np.arange(space.size) >= space.bounded_count
        linear = is_unbounded * _compute_min_linear(space.scale)
        return cls(planner, space.centre, linear, np.zeros(space.size, dtype=bool))

    @classmethod
    def from_draws(cls, planner: Planner, positions: Floats) -> Self:
        """Build the map under which `positions`, a draw in each row, are closest to Gaussian."""
        space, typical = planner.space, positions.mean(axis=0)
        min_linear = _compute_min_linear(np.maximum(positions.std(axis=0), 1e-12 * space.scale))
        log_slack_sd = np.log(_compute_positive_slacks(space, positions)).std(axis=0)
        is_singular = space.sum_over_bounds(log_slack_sd > _SINGULAR_LOG_SLACK_SD) > 0
        base = cls(planner, typical, min_linear, is_singular)
        links, derivatives = base.compute_links(positions), base.compute_link_derivatives(positions)
        barrier_hessian = base.hessian_diagonal - min_linear
        log_likelihoods = [
            np.log(derivatives + linear).mean(axis=0)
            - np.log(np.maximum((links + linear * (positions - typical)).std(axis=0), 1e-300))
            for linear in np.outer(_LINEAR_CANDIDATES, barrier_hessian)
        ]
        # Along the normal of a constraint, the other constraints already supply a linear term.
        set_position(entropy := base.create_workspace(), typical)
        leverage = np.clip(entropy.metric.variance * base.hessian_diagonal, 0, 1)
        multiples = np.take(_LINEAR_CANDIDATES, np.argmax(log_likelihoods, axis=0)) * leverage
        return cls(planner, typical, min_linear + multiples * barrier_hessian, is_singular)

    def create_workspace(self) -> Entropy:
        """Return the state with which compiled code inverts the map. Each thread needs its own."""
        space, slack = self.space, self.space.compute_slacks(self.typical)
        state = ManifoldState(Point.from_position(self.typical), self._plan)
        vector_fields = "offset", "links", "equality_error", "right_hand_side", "newton_step"
        return Entropy(
            metric=Manifold(self._planner, None, state).metric,
            typical=self.typical,
            typical_lower_slack=slack[: space.bounded_count],
            typical_upper_slack=slack[space.bounded_count :],
            weights=self.weights[: space.bounded_count],
            reciprocal=self.reciprocal[: space.bounded_count],
            linear=self.linear,
            lower_slack=np.zeros(space.bounded_count),
            upper_slack=np.zeros(space.boxed_count),
            **{name: np.zeros(space.size) for name in vector_fields},
        )

    def compute_links(self, positions: Floats) -> Floats:
        """Evaluate the link function of each coordinate, for each row of `positions`."""
        space = self.space
        ratios = _compute_positive_slacks(space, positions) / space.compute_slacks(self.typical)
        terms = np.log(ratios) + self.reciprocal[space.bound_coordinates] * (ratios - 1) / ratios
        return self.linear * (positions - self.typical) + self._sum_bound_terms(terms, -1)

    def compute_link_derivatives(self, positions: Floats) -> Floats:
        space, slacks = self.space, _compute_positive_slacks(self.space, positions)
        factors = (
            1
            + self.reciprocal[space.bound_coordinates] * space.compute_slacks(self.typical) / slacks
        )
        return self.linear + self._sum_bound_terms(factors / slacks, 1)

    def to_unconstrained(self, links: Floats) -> Floats:
        """Return y for each row of ``links``, eliminating its basic part with the equalities."""
        basic, nonbasic = self._basic_indices, self.nonbasic_indices
        if not len(basic):
            return links
        E = self.space.E.tocsc()
        multipliers = splu(E[:, basic]).solve(links[:, basic].T, "T")
        return links[:, nonbasic] - (E[:, nonbasic].T @ multipliers).T

    def compute_basis(self) -> Floats:
        """Return the dense basis of the equalities' null space whose nonbasic rows are I."""
        basic, nonbasic = self._basic_indices, self.nonbasic_indices
        basis, E = np.zeros((self.space.size, len(nonbasic))), self.space.E.tocsc()
        basis[nonbasic, np.arange(len(nonbasic))] = 1
        if len(basic):
            basis[basic] = -splu(E[:, basic]).solve(E[:, nonbasic].toarray())
        return basis

    def _sum_bound_terms(self, terms: Floats, upper_sign: int) -> Floats:
        """Return each coordinate's weighted sum of `terms`, which has a column for each bound."""
        space, total = self.space, np.zeros((len(terms), self.space.size))
        total[:, : space.bounded_count] = terms[:, : space.bounded_count]
        total[:, : space.boxed_count] += upper_sign * terms[:, space.bounded_count :]
        return self.weights * total


def _compute_weights(space: BarrierCoordinates, typical: Floats) -> Floats:
    """Return w such that a link's derivative at `typical` is about the barrier's Hessian there."""
    return space.sum_over_bounds(1 / space.compute_slacks(typical))


def _compute_min_linear(scale: Floats) -> Floats:
    return _MIN_TOTAL_LINEAR / max(len(scale), 1) / scale**2


def _compute_positive_slacks(space: BarrierCoordinates, positions: Floats) -> Floats:
    """Return the slacks of `positions`, replacing any that round-off has made nonpositive."""
    slack = space.compute_slacks(positions)
    return np.where(slack > 0, slack, EPSILON * space.scale[space.bound_coordinates])
