"""`Manifold`: the coordinates, the metric and the target of a problem, evaluated at one point.

Every kernel, the initialization, the optimizer, the entropic map and the evidence work on one.
"""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from pymc_geodesic.common.arrays import Floats, Ints
from pymc_geodesic.common.equality import ComparedByValue
from pymc_geodesic.common.memo import LatestResult
from pymc_geodesic.geometry.equality_residual import EqualityResidualCheck
from pymc_geodesic.geometry.hamiltonian import Hamiltonian, Point, evaluate_point
from pymc_geodesic.geometry.target import Density, Target, evaluate_target
from pymc_geodesic.metrics.barrier import Metric, factor_at_position
from pymc_geodesic.metrics.nonlinear import ConstraintFunctions, NonlinearConstraints
from pymc_geodesic.metrics.parameters import MetricParameters
from pymc_geodesic.metrics.planner import MetricPlan, Planner, build_metric
from pymc_geodesic.metrics.postsolve import postsolve_position

_EMPTY_CONSTRAINTS: LatestResult[NonlinearConstraints] = LatestResult()
"""No result depends on their workspace, so all chains share them."""


@dataclass(eq=False)
class ManifoldState(ComparedByValue):
    """The part of a `Manifold` that changes. It holds no addresses, so it can be pickled."""

    point: Point
    plan: MetricPlan
    rescale_factor: float = 1.0


class Manifold:
    """The set of ``planner`` and ``constraint_functions``, with a metric and a target on it.

    The target is uniform if ``density`` is None. ``state`` is updated in place. After changing
    `position`, call `evaluate` before using the metric or the point's other fields.
    """

    hamiltonian: Hamiltonian
    """Replaced whenever a new plan needs other back ends."""

    def __init__(
        self,
        planner: Planner,
        density: Density | None,
        state: ManifoldState,
        constraint_functions: ConstraintFunctions | None = None,
    ) -> None:
        self.density, self.state = density, state
        self.constraint_functions, self._unscaled_planner = constraint_functions, planner
        self._build_coordinates()
        self._build_hamiltonian()

    @property
    def point(self) -> Point:
        return self.state.point

    @property
    def position(self) -> Floats:
        return self.state.point.position

    @property
    def plan(self) -> MetricPlan:
        return self.state.plan

    @property
    def metric(self) -> Metric:
        return self.hamiltonian.metric

    @property
    def x(self) -> Floats:
        """The user's variables at the current position."""
        x = np.empty(len(self.space.offset))
        postsolve_position(self.target.postsolve_map, self.position, x)
        return x

    @property
    def variable_scales(self) -> Floats:
        """The typical range of each of the user's variables, according to the metric."""
        return abs(self.space.postsolve_map) @ self.plan.parameters.scale

    @property
    def has_gradient(self) -> bool:
        """Whether there is a density, and every term of it has a gradient."""
        return self.density is not None and self.density.has_gradient

    @property
    def is_billiard(self) -> bool:
        """Whether trajectories reflect at the bounds, and the metric has no barrier."""
        return self.plan.parameters.potential is not None

    @property
    def has_conditions(self) -> bool:
        return len(self.target.condition_slacks) > 0

    @property
    def has_inactive_constraints(self) -> bool:
        """Whether there are nonlinear constraints that the metric omits."""
        return self.constraint_functions is not None and not self.plan.has_nonlinear

    @property
    def planner(self) -> Planner:
        """The planner for the constraints that are in the metric."""
        return self._planner.linear_planner if self.has_inactive_constraints else self._planner

    def find_condition_coordinates(self) -> Ints:
        """Return the coordinates of the position on which the conditions may depend."""
        if not (self.density and (conditions := self.density.conditions)):
            return np.zeros(0, int)
        return np.unique(self.space.postsolve_map[conditions.variable_indices].indices)

    def evaluate(self) -> bool:
        """Factor the metric and evaluate the target at `position`. Return whether both exist."""
        return evaluate_point(self.hamiltonian, self.point)

    def evaluate_or_restore(self, previous_position: Floats) -> None:
        """Call `evaluate`, and return to ``previous_position`` if it fails."""
        if not self.evaluate():
            self.position[:] = previous_position
            self.evaluate()

    def compute_log_density(self, position: Floats) -> float:
        """Return −∞ outside the linear constraints, where the density must not be evaluated."""
        if not np.all(self.space.compute_slacks(position) > 0):
            return -np.inf
        return evaluate_target(self.target, position, np.empty(len(position)))

    def project_onto_equalities(self) -> None:
        """Remove the equality residual by the shortest move in the metric."""
        previous_position = self.position.copy()
        scale = self.metric.hessian_diagonal**-0.5
        self.position[:] = self.space.project(previous_position, scale)
        self.evaluate_or_restore(previous_position)

    def estimate_step_cost(self, rank: int) -> float:
        """Estimate the nanoseconds of an integration step if M has a factor of this ``rank``."""
        return self.planner.estimate_step_cost(rank, self.density.cost if self.density else 0)

    def use_metric(self, parameters: MetricParameters, *, is_inactive: bool = False) -> bool:
        """Plan the back ends for ``parameters``, and return whether the point is valid with them.

        With ``is_inactive`` the metric omits the nonlinear constraints.
        """
        planner = self._planner.linear_planner if is_inactive else self._planner
        self.use_plan(planner.plan(parameters, self.plan, stays_typical=True))
        self.condition_equalities()
        return self.evaluate()

    def use_plan(self, plan: MetricPlan) -> None:
        """Switch to ``plan``, and reuse as much of the current back ends as it allows."""
        previous, self.state.plan = self.plan, plan
        has_same_equalities = plan.equalities is previous.equalities
        if has_same_equalities and previous.is_diagonal and plan.is_diagonal:
            self.metric.weights[:] = plan.parameters.weights
            self.metric.diagonal = plan.parameters.diagonal
            self.evaluate()
        else:
            self._build_hamiltonian(reuses_sparse_factor=has_same_equalities)

    def condition_equalities(self) -> None:
        """Rewrite the equalities if they are nearly dependent at the current position."""
        metric = self.metric if factor_at_position(self.metric, self.position) else None
        if (plan := self.planner.condition_plan(self.plan, metric)) is not self.plan:
            self.use_plan(plan)

    def copy_with_density(self, density: Density) -> Manifold:
        """Return an independent manifold at the same position, with another target."""
        state = replace(self.state, point=Point.from_position(self.position))
        return Manifold(self._unscaled_planner, density, state, self.constraint_functions)

    def rescale(self, factor: float) -> None:
        """Multiply every coordinate by ``factor``. It may be called once; see `rescaling`."""
        state, parameters = self.state, self.plan.parameters.rescale(factor)
        state.point, state.rescale_factor = Point.from_position(factor * self.position), factor
        self._build_coordinates()
        state.plan = self.planner.plan(parameters)
        self._build_hamiltonian()
        self.condition_equalities()

    def _build_coordinates(self) -> None:
        self._planner = self._unscaled_planner.rescale(self.state.rescale_factor)
        self.space = self._planner.space
        self.target = Target.build(self.space, self.density)
        build = partial(NonlinearConstraints.build, self.space, self.target.postsolve_map)
        self._no_constraints = _EMPTY_CONSTRAINTS.get(self.space, None, partial(build, None))
        functions = self.constraint_functions
        self.constraints = build(functions) if functions else self._no_constraints

    def _build_hamiltonian(self, *, reuses_sparse_factor: bool = False) -> None:
        active, inactive = self.constraints, self._no_constraints
        if self.has_inactive_constraints:
            active, inactive = inactive, active
        factor = self.metric.factorization.sparse if reuses_sparse_factor else None
        self.hamiltonian = Hamiltonian(
            metric=build_metric(self.space, self.plan, active, factor),
            target=self.target,
            inactive_constraints=inactive,
            rescale_factor=self.state.rescale_factor,
        )
        self.residual_check = EqualityResidualCheck.build(self.space, self.plan)
        if self.is_billiard:
            self.metric.keeps_factor = factor_at_position(self.metric, self.position)
        self.evaluate()
