"""Convert a raw polytope to the form that hopsy samples."""

import numpy as np
from PolyRound.api import PolyRoundApi
from PolyRound.mutable_classes.polytope import Polytope
from PolyRound.static_classes.rounding.maximum_volume_ellipsoid import MaximumVolumeEllipsoidFinder

from benchmarks.polytopes import RawPolytope, build_simplex
from benchmarks.samplers.full_dimensional import FullDimensionalPolytope, eliminate_equalities


def load_dependencies() -> None:
    """Load the code that PolyRound loads at its first call, so that it is not timed."""
    precondition(build_simplex(3))


def _presolve(raw: RawPolytope) -> Polytope:
    """Make the calls that `hopsy.add_equality_constraints` makes, except unnecessary ones."""
    A, b = raw.stack_inequalities()
    equalities = {"S": raw.A_eq.toarray(), "h": raw.b_eq} if len(raw.b_eq) else {}
    polytope = Polytope(A.toarray(), b, **equalities)
    if not raw.is_synthetic:
        polytope = PolyRoundApi.simplify_polytope(polytope)
    return polytope if polytope.inequality_only else PolyRoundApi.transform_polytope(polytope)


def precondition(raw: RawPolytope) -> FullDimensionalPolytope:
    """Presolve, and precondition as `hopsy.round` does."""
    polytope = PolyRoundApi.round_polytope(_presolve(raw))
    parts = polytope.A, polytope.b, polytope.transformation, polytope.shift
    return FullDimensionalPolytope(*(np.asarray(part, dtype=float) for part in parts))


def precondition_from_dikin(raw: RawPolytope) -> FullDimensionalPolytope:
    """Apply our presolve, then PolyRound's maximum-volume ellipsoid, starting from Dikin's."""
    region = eliminate_equalities(raw)
    origin = np.zeros(region.A.shape[1])
    dikin = np.linalg.inv(np.linalg.qr(region.A / region.b[:, None], mode="r"))
    region = region.change_coordinates(origin, dikin)
    centre, axes, *_ = MaximumVolumeEllipsoidFinder.run_mve(
        region.A, region.b[:, None], origin[:, None], reg=1e-8
    )
    return region.change_coordinates(centre.ravel(), axes)
