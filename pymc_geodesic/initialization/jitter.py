"""Give each chain its own initial position, at which the density is finite and not too low."""

from itertools import islice
from operator import itemgetter

import numpy as np

from pymc_geodesic.geometry.hamiltonian import compute_transient_threshold
from pymc_geodesic.geometry.manifold import Manifold
from pymc_geodesic.integrators.lobatto import LobattoSolver, integrate_geodesic
from pymc_geodesic.metrics.barrier import count_momentum_variates, draw_momentum

_DEFAULT_STEP, _BACKTRACKING_FACTOR, _MAX_BACKTRACKS = 0.6, 0.7, 60
"""From a valid point, the step starts at an ordinary size and shrinks to 1e-9 of that."""
_MAX_SEARCH_ATTEMPTS = 3000
"""From an invalid point, with steps from 0.1 to 10, since a valid region may be near or far."""
_CANDIDATE_COUNT = 10
"""An invalid point has no density to compare with, so the best of this many valid ones is taken."""
_MAX_LOG_DENSITY_LOSS = 3
"""In units of the transient threshold. It allows over ten standard deviations of a Gaussian."""


def jitter_position(
    manifold: Manifold, rng: np.random.Generator, max_step: float = _DEFAULT_STEP
) -> None:
    """Move the position along a random geodesic, to a finite density if one is found.

    The result may lie far in the target's tails. A much lower density is rejected, because it marks
    a region that a chain may never leave, as where a recurrence explodes.
    """
    point, metric, origin = manifold.point, manifold.metric, manifold.position.copy()
    solver = LobattoSolver.build(metric)

    def try_step(step: float) -> float:
        """Move from the origin, and return the log-density at the end."""
        point.position[:], solver.log_ratio[:] = origin, 0
        manifold.evaluate()
        momentum = np.zeros(len(origin))
        draw_momentum(metric, rng.standard_normal(count_momentum_variates(metric)), momentum)
        has_moved = integrate_geodesic(solver, metric, point.position, momentum, step)
        return point.log_density if has_moved and manifold.evaluate() else -np.inf

    best = origin
    if manifold.evaluate():
        max_loss = _MAX_LOG_DENSITY_LOSS * compute_transient_threshold(manifold.space.dim)
        min_log_density = point.log_density - max_loss
        steps = (max_step * _BACKTRACKING_FACTOR**count for count in range(_MAX_BACKTRACKS))
        if any(try_step(step) > min_log_density for step in steps):
            return
    else:
        values = (try_step(10 ** rng.uniform(-1, 1)) for _ in range(_MAX_SEARCH_ATTEMPTS))
        candidates = ((value, point.position.copy()) for value in values if value > -np.inf)
        _, best = max(islice(candidates, _CANDIDATE_COUNT), key=itemgetter(0), default=(0, origin))
    point.position[:] = best
    manifold.evaluate()
