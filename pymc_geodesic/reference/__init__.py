"""Lee and Vempala's *Geodesic Walks in Polytopes* in plain NumPy, as a reference implementation."""

from pymc_geodesic.reference.chart import Chart
from pymc_geodesic.reference.collocation import (
    CollocationError,
    Solution,
    collocate,
    solve_first_order,
    solve_second_order,
)
from pymc_geodesic.reference.flow import chebyshev_flow
from pymc_geodesic.reference.geodesic import Geodesic
from pymc_geodesic.reference.geometry import Geometry
from pymc_geodesic.reference.proposal import Proposal, log_step_density, propose

__all__ = [
    "Chart",
    "CollocationError",
    "Geodesic",
    "Geometry",
    "Proposal",
    "Solution",
    "chebyshev_flow",
    "collocate",
    "log_step_density",
    "propose",
    "solve_first_order",
    "solve_second_order",
]
