"""Select the kernel for uniform draws from a polytope."""

from pymc_geodesic.adaptation.moves import Move, estimate_ideal_cost
from pymc_geodesic.initialization.manifold import get_planner
from pymc_geodesic.integrators.reflective import MAX_ROOT_DIM, MAX_TABULATED_SIZE, fits_size_limits
from pymc_geodesic.kernels.protocol import KernelFactory
from pymc_geodesic.metrics import costs
from pymc_geodesic.metrics.planner import Planner
from pymc_geodesic.presolve import Reduced
from pymc_geodesic.sampling.billiard_factory import build_billiard_factory
from pymc_geodesic.sampling.geodesic_factory import GeodesicFactory, Settings

_UNIFORM_SETTINGS = Settings(target_accept=0.86, move="geodesic")
"""A run of rejections lowers the tail ESS of some slack, and these sets have thousands."""
_REFLECTIONS_PER_DIMENSION = 0.8
"""In one trajectory, if every slack is exponential as in a simplex. Rounder sets have fewer."""


def select_kernel(reduced: Reduced, move: Move) -> KernelFactory:
    """Return the factory for ``move``. For ``"auto"``, that is the one with less counted work."""
    geodesic = GeodesicFactory(reduced, settings=_UNIFORM_SETTINGS)
    if move == "geodesic" or reduced.dim == 0:
        return geodesic
    planner = get_planner(reduced)
    allows_billiard = not reduced.caps and fits_size_limits(planner.space)
    if move == "auto":
        prefers_billiard = allows_billiard and _is_billiard_cheaper(planner)
        return (build_billiard_factory(reduced) if prefers_billiard else None) or geodesic
    if not allows_billiard:
        raise ValueError(
            f'move="billiard" takes no cap on |x|, and in over {MAX_ROOT_DIM} dimensions at most '
            f'{MAX_TABULATED_SIZE:,} bounded variables and rows. Use move="geodesic".'
        )
    if (billiard := build_billiard_factory(reduced)) is None:
        raise FloatingPointError(
            'Found no constant metric that fits this set in double precision. Use move="geodesic".'
        )
    return billiard


def _is_billiard_cheaper(planner: Planner) -> bool:
    """Compare the cost of one trajectory, since either kind gains about the same ESS."""
    space = planner.space
    root_size = space.size * space.dim * (space.bounded_count > MAX_TABULATED_SIZE)
    reflection_cost = costs.estimate_reflection_cost(space.bounded_count, root_size)
    cost = _REFLECTIONS_PER_DIMENSION * space.dim * reflection_cost + 2 * planner.solve_cost
    return cost < estimate_ideal_cost(space.dim, planner.estimate_step_cost(0))
