"""Build a `Manifold` at a valid initial position."""

from itertools import compress
from weakref import WeakKeyDictionary

import numpy as np
from scipy.sparse import csr_array

from pymc_geodesic.common.arrays import Floats
from pymc_geodesic.common.errors import NoValidPointError
from pymc_geodesic.common.memo import LatestResult
from pymc_geodesic.geometry.hamiltonian import Point
from pymc_geodesic.geometry.manifold import Manifold, ManifoldState
from pymc_geodesic.geometry.target import Density, Target
from pymc_geodesic.initialization.conditions import search_conditions
from pymc_geodesic.initialization.definiteness import find_definite_position
from pymc_geodesic.initialization.feasibility import find_feasible_position
from pymc_geodesic.initialization.interior import move_inside
from pymc_geodesic.initialization.jitter import jitter_position
from pymc_geodesic.metrics.barrier import factor_at_position
from pymc_geodesic.metrics.coordinates import BarrierCoordinates
from pymc_geodesic.metrics.nonlinear import ConstraintFunctions
from pymc_geodesic.metrics.parameters import complete_parameters
from pymc_geodesic.metrics.planner import Backend, MetricPlan, Planner
from pymc_geodesic.presolve import Reduced

_MAX_ATTEMPTS = 20
"""To meet the nonlinear constraints. Each attempt starts further away than the previous one."""
_PERTURBATION = 1e-7
"""A step size that is far above round-off, and too small to undo a start that the user chose."""
_MAX_LISTED_NAMES = 8
_PLANNERS: WeakKeyDictionary[Reduced, dict[tuple[Backend, bytes], Planner]] = WeakKeyDictionary()
_INITIAL_PLANS: LatestResult[MetricPlan] = LatestResult()


def get_planner(
    reduced: Reduced, backend: Backend = "auto", pattern: csr_array | None = None
) -> Planner:
    """Return the cached planner, with nonlinear constraints whose Jacobian has ``pattern``."""
    planners = _PLANNERS.setdefault(reduced, {})
    key = backend, b"" if pattern is None else pattern.indptr.tobytes() + pattern.indices.tobytes()
    if key not in planners:
        planners[key] = Planner(BarrierCoordinates(reduced), backend, pattern)
    return planners[key]


def initialize_manifold(
    reduced: Reduced,
    density: Density | None,
    constraint_functions: ConstraintFunctions | None,
    backend: Backend,
    rng: np.random.Generator,
    x: Floats | None = None,
    *,
    jitters: bool = False,
) -> Manifold:
    """Return a manifold at ``x``, moved inside the set if need be, with an initial metric.

    With ``jitters``, the position is a random one near ``x``. Without ``x``, it is a random one
    near the centre.
    """
    planner = get_planner(reduced, backend)
    space, position = planner.space, planner.space.centre
    if x is not None:
        position = move_inside(space, Target.build(space, density), x, stays_near=not jitters)
    matrices = constraint_functions and constraint_functions.select_matrices()
    jitter_density = None if density and density.needs_nonlinear_constraints else density
    needs_mass = bool(density or constraint_functions)
    manifold = build_manifold(
        planner, position, None if matrices else jitter_density, needs_mass=needs_mass
    )
    if not factor_at_position(manifold.metric, position):
        raise ValueError(
            "The barrier metric cannot be factored at the initial point in double precision. The "
            "point is too near several constraints at once, or the set is too thin for its size."
        )

    def extend(
        base: Manifold, density: Density | None, functions: ConstraintFunctions | None
    ) -> Manifold:
        """Return a manifold that shares its point with ``base``."""
        planner = get_planner(reduced, backend, functions.pattern if functions else None)
        plan = planner.plan(base.plan.parameters, base.plan) if functions else base.plan
        return Manifold(planner, density, ManifoldState(base.point, plan), functions)

    if matrices:
        find_definite_position(extend(manifold, None, matrices))
        manifold = extend(manifold, jitter_density, matrices)
    manifold.target.ignores_conditions = manifold.has_conditions
    if space.dim and (x is None or jitters):
        jitter_position(manifold, rng)
    if manifold.has_conditions or (constraint_functions and constraint_functions.slacks):
        convex, manifold = manifold, extend(manifold, density, constraint_functions)
        _meet_constraints(manifold, convex, rng)
    require_valid(manifold)
    return manifold


def build_uniform_manifold(reduced: Reduced) -> Manifold:
    """Return a manifold at the centre, with the plain barrier metric and no density."""
    planner = get_planner(reduced)
    return build_manifold(planner, planner.space.centre, None, needs_mass=False)


def require_valid(manifold: Manifold) -> None:
    """Evaluate the manifold at its position, and raise if that fails."""
    if not manifold.evaluate():
        raise NoValidPointError(
            "The log-density or its gradient is not finite at the initial point. Pass `initvals` "
            "at which the model is finite."
        )


def build_manifold(
    planner: Planner, position: Floats, density: Density | None, *, needs_mass: bool
) -> Manifold:
    """With ``needs_mass``, each unbounded coordinate gets a mass from the set's scale."""
    key = position.copy(), needs_mass
    plan = _INITIAL_PLANS.get(planner, key, lambda: _plan_initial_metric(planner, *key))
    manifold = Manifold(planner, density, ManifoldState(Point.from_position(position), plan))
    manifold.condition_equalities()
    return manifold


def _plan_initial_metric(planner: Planner, position: Floats, needs_mass: bool) -> MetricPlan:
    space = planner.space
    weights, diagonal = np.ones(len(space.bound_coordinates)), np.zeros(space.size)
    if needs_mass:
        diagonal[space.bounded_count :] = space.scale[space.bounded_count :] ** -2.0
    parameters = complete_parameters(
        space, weights, space.compute_slacks(position), space.scale, diagonal
    )
    return planner.plan(parameters, stays_typical=True)


def _meet_constraints(manifold: Manifold, convex: Manifold, rng: np.random.Generator) -> None:
    """Move ``manifold`` inside its nonlinear constraints and conditions, which ``convex`` lacks.

    The two share their point, so jitter on the convex manifold moves both.
    """
    functions = manifold.constraint_functions
    conditions = manifold.density.conditions if manifold.density else None
    if functions and manifold.space.dim:
        # A round value such as zero often lies exactly on a boundary or at a nonsmooth point.
        jitter_position(convex, rng, _PERTURBATION)

    def search_locally() -> list[str]:
        """Return the names of the constraints that are still violated."""
        if functions and (is_violated := find_feasible_position(manifold)).any():
            return list(compress(functions.names, is_violated))
        if not conditions:
            return []
        return list(compress(conditions.names, search_conditions(manifold, rng)))

    origin, failures = manifold.position.copy(), []
    for attempt in range(_MAX_ATTEMPTS):
        failures.append(search_locally())
        if manifold.evaluate():
            return
        manifold.position[:] = origin
        for _ in range(1 + attempt):
            jitter_position(convex, rng)
            if not convex.evaluate():
                break  # The search from an invalid point has already taken thousands of steps.
    if not (names := min(failures, key=len)):
        return
    listed = f"{names[:_MAX_LISTED_NAMES]}{' and more' * (len(names) > _MAX_LISTED_NAMES)}"
    raise NoValidPointError(
        f"No feasible initial point after {_MAX_ATTEMPTS} attempts; violated or undefined "
        f"constraints: {listed}. The search is local, so there may yet be such a point. Pass "
        "`initvals` that meet the constraints, or relax them."
    )
