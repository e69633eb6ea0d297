"""Reduction of the user's constraints to a small system with a strict interior."""

from pymc_geodesic.presolve.bounded import require_bounded
from pymc_geodesic.presolve.caps import add_caps, presolve_with_caps
from pymc_geodesic.presolve.constraints import Caps, Constraints
from pymc_geodesic.presolve.pipeline import presolve
from pymc_geodesic.presolve.reduced import Reduced
from pymc_geodesic.presolve.redundancy import compute_implied_bounds

__all__ = [
    "Caps",
    "Constraints",
    "Reduced",
    "add_caps",
    "compute_implied_bounds",
    "presolve",
    "presolve_with_caps",
    "require_bounded",
]
