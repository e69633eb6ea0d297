"""Fit the constant metric that all billiard chains on a polytope share."""

from copy import deepcopy
from typing import Any

import numpy as np

from pymc_geodesic.adaptation.preconditioner import (
    Preconditioner,
    estimate_sharpness,
    fit_preconditioner,
)
from pymc_geodesic.common.arrays import Floats
from pymc_geodesic.geometry.manifold import Manifold
from pymc_geodesic.initialization.manifold import build_uniform_manifold, get_planner
from pymc_geodesic.integrators.reflective import (
    InverseMetric,
    compute_max_segment_count,
    compute_root,
    invert_metric,
    tabulate_root,
)
from pymc_geodesic.kernels.billiard import BilliardKernel, BilliardState, BilliardTuning
from pymc_geodesic.presolve import Reduced
from pymc_geodesic.sampling.chain import Chain

_MEAN_DURATIONS = 3.5, 2.0
"""In standard deviations, for a round set and for one with sharp corners."""
_TRANSITIONS_PER_DRAW = 1, 3
"""For the same two sets. An exponential slack conserves its energy along a trajectory, so it needs
more momentum refreshments."""
_MAX_PILOT_RUNS, _MIN_PILOT_DRAWS, _PILOT_DRAWS_PER_DIMENSION = 12, 400, 20
_MAX_VARIANCE_RATIO = 4.0
"""A pilot run whose variances are within this factor of the metric's has crossed the set."""


class BilliardFactory:
    """A `KernelFactory`. A ``root`` of the set's covariance replaces the metric of ``start``."""

    name = "billiard"
    statistic_names = BilliardKernel.statistic_names

    def __init__(self, reduced: Reduced, start: BilliardState, root: Floats | None = None) -> None:
        self._reduced, self._start, self._root = reduced, start, root
        # Threads would otherwise each compute it.
        self._inverse: InverseMetric | None = self._compute_inverse()

    def __getstate__(self) -> dict[str, Any]:
        # The inverse may take hundreds of megabytes, and another process can recompute it.
        return vars(self) | {"_inverse": None}

    @property
    def inverse_metric(self) -> InverseMetric:
        self._inverse = self._inverse or self._compute_inverse()
        return self._inverse

    @property
    def transitions_per_tuning_draw(self) -> int:
        return self._start.tuning.transitions_per_draw

    def start(self, rng: np.random.Generator, tune: int) -> BilliardKernel:
        return self.resume(self._start)

    def resume(self, state: BilliardState) -> BilliardKernel:
        state = deepcopy(state)
        manifold = Manifold(get_planner(self._reduced), None, state.manifold)
        return BilliardKernel(manifold, state.tuning, self.inverse_metric)

    def _compute_inverse(self) -> InverseMetric:
        planner = get_planner(self._reduced)
        if self._root is not None:
            return tabulate_root(self._root, planner.space.bounded_count)
        manifold = Manifold(planner, None, deepcopy(self._start.manifold))
        return invert_metric(planner.space, manifold.metric)


def build_billiard_factory(reduced: Reduced) -> BilliardFactory | None:
    """Return None if no constant metric fits the set in double precision."""
    manifold = build_uniform_manifold(reduced)
    # Expectation propagation counts nearly parallel rows many times over, so draws replace it.
    preconditioner = (
        Preconditioner(manifold.metric.hessian_diagonal.copy(), manifold.position, sharpness=1.0)
        if reduced.has_many_rows
        else fit_preconditioner(manifold.space, manifold.metric, manifold.position)
    )
    if preconditioner is None:
        return None
    (diagonal, _, sharpness), parameters, root = preconditioner, manifold.plan.parameters, None
    weights = np.zeros_like(parameters.weights)
    constant = parameters._replace(weights=weights, diagonal=diagonal, scale=diagonal**-0.5)
    if not manifold.use_metric(constant):
        return None
    if reduced.has_many_rows:
        root, sharpness = _fit_root_to_draws(manifold)
    tuning = _choose_tuning(sharpness, manifold.space.dim)
    return BilliardFactory(reduced, BilliardState(manifold.state, tuning), root)


def _fit_root_to_draws(manifold: Manifold) -> tuple[Floats, float]:
    """Return a root of the covariance and the set's sharpness, from successive pilot runs.

    The position is moved to the mean, since redundant rows can push the centre into a corner.
    """
    space, rng, origin = manifold.space, np.random.default_rng(0), manifold.position.copy()
    basis, tuning = compute_root(manifold.metric, space.dim), _choose_tuning(1.0, space.dim)
    projection, shape = basis * manifold.metric.hessian_diagonal, np.eye(space.dim)
    draws = np.empty((max(_MIN_PILOT_DRAWS, _PILOT_DRAWS_PER_DIMENSION * space.dim), space.dim))
    tuning.transitions_per_draw = 1
    for _ in range(_MAX_PILOT_RUNS):
        inverse = tabulate_root(shape @ basis, space.bounded_count)
        manifold.evaluate()
        chain = Chain(BilliardKernel(manifold, tuning, inverse), rng)
        for draw in draws:
            chain.step()
            draw[:] = projection @ (manifold.position - origin)
        whitened = np.linalg.solve(shape.T, (draws - draws.mean(axis=0)).T)
        variances, axes = np.linalg.eigh(whitened @ whitened.T / len(draws))
        variances = np.maximum(variances, 1 / len(draws))
        shape = (axes * np.sqrt(variances)).T @ shape
        if np.abs(np.log(variances)).max() < np.log(_MAX_VARIANCE_RATIO):
            break
    root, manifold.position[:] = shape @ basis, origin + draws.mean(axis=0) @ basis
    distances = (
        space.compute_slacks(manifold.position)
        / np.linalg.norm(root, axis=0)[space.bound_coordinates]
    )
    return root, float(estimate_sharpness(distances.min()))


def _choose_tuning(sharpness: float, dim: int) -> BilliardTuning:
    return BilliardTuning(
        mean_duration=np.interp(sharpness, [0, 1], _MEAN_DURATIONS),
        max_segment_count=compute_max_segment_count(dim),
        transitions_per_draw=round(np.interp(sharpness, [0, 1], _TRANSITIONS_PER_DRAW)),
    )
