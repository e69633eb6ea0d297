"""Start and resume geodesic kernels."""

from copy import copy, deepcopy
from dataclasses import dataclass, replace
from typing import get_args

import numpy as np

from pymc_geodesic.adaptation.jumps import Nonconvexity
from pymc_geodesic.adaptation.moves import Move
from pymc_geodesic.adaptation.step_size import choose_initial_step_size, compute_retry_threshold
from pymc_geodesic.adaptation.trajectory_length import INITIAL_LENGTH, MIN_TRANSITIONS
from pymc_geodesic.adaptation.warmup import WarmUp, WarmUpState
from pymc_geodesic.common.arrays import Floats
from pymc_geodesic.common.counts import require_count
from pymc_geodesic.geometry.manifold import Manifold
from pymc_geodesic.geometry.target import Density
from pymc_geodesic.initialization.manifold import get_planner, initialize_manifold, require_valid
from pymc_geodesic.integrators.external import Flow
from pymc_geodesic.kernels.geodesic import GeodesicKernel, GeodesicState
from pymc_geodesic.kernels.protocol import Kernel, WarmStart
from pymc_geodesic.kernels.tuning import Tuning
from pymc_geodesic.metrics.nonlinear import ConstraintFunctions
from pymc_geodesic.metrics.planner import Backend
from pymc_geodesic.presolve import Reduced
from pymc_geodesic.sampling.caps import build_cap_functions

_STEP_JITTER = 0.2
"""With a random step size, no region of high curvature always meets the same one."""
_LENGTH_JITTER = 0.3
"""With a random length, no orbit is periodic."""
_CONDITION_TRANSITIONS = 5
"""For each warm-up draw. A condition has no barrier, so it permits only short trajectories."""
_RANDOM_WALK_TRANSITIONS, _RANDOM_WALK_ACCEPT = 20, 0.4
"""Without its whole gradient the kernel is a random walk, which is best with many single steps."""


@dataclass(frozen=True)
class Settings:
    """The options of `GeodesicWalk`, under their public names."""

    target_accept: float = 0.8
    legs: int | None = None
    """The integration steps in each draw. By default their number is adapted."""
    max_legs: int = 1024
    """The maximum number of integration steps in a trajectory."""
    backend: Backend = "auto"
    step_size: float | None = None
    """By default it is adapted."""
    learn_metric: bool = True
    """False keeps the paper's metric: unit weights, and no M for the bounded coordinates."""
    flow: Flow | None = None
    """An integrator to use in place of Lobatto's."""
    move: Move = "auto"

    def __post_init__(self) -> None:
        if not 0 < self.target_accept < 1:
            raise ValueError(f"target_accept must lie between 0 and 1, not {self.target_accept!r}")
        for name, count in (("legs", self.legs), ("max_legs", self.max_legs)):
            if count is not None:
                require_count(name, count)
        if self.backend not in get_args(Backend):
            raise ValueError(f"backend must be one of {get_args(Backend)}, not {self.backend!r}")
        if self.step_size is not None and not 0 < self.step_size < np.inf:
            raise ValueError(f"step_size must be positive, not {self.step_size!r}")
        if self.move not in get_args(Move):
            raise ValueError(f"move must be one of {get_args(Move)}, not {self.move!r}")
        if self.move == "billiard" and self.needs_barrier:
            raise ValueError(
                'move="billiard" cannot be combined with legs, step_size, learn_metric=False or '
                'integrator="chebyshev", which are options of the barrier walk.'
            )

    @property
    def needs_barrier(self) -> bool:
        return bool(self.legs or self.step_size or self.flow or not self.learn_metric)


@dataclass(frozen=True)
class GeodesicFactory:
    """A `KernelFactory`. The target is uniform if ``density`` is None."""

    reduced: Reduced
    density: Density | None = None
    settings: Settings = Settings()
    constraint_functions: ConstraintFunctions | None = None
    """The nonlinear constraints. By default they are the caps of `reduced`, if it has any."""
    nonconvexity: Nonconvexity | None = None

    name = "geodesic"
    statistic_names = GeodesicKernel.statistic_names
    transitions_per_tuning_draw = 1

    def initialize(
        self, rng: np.random.Generator, x: Floats | None = None, *, jitters: bool = False
    ) -> Manifold:
        """Call `initialize_manifold` for this problem."""
        functions, backend = self._get_constraint_functions(), self.settings.backend
        return initialize_manifold(
            self.reduced, self.density, functions, backend, rng, x, jitters=jitters
        )

    def start(
        self, rng: np.random.Generator, tune: int | None, manifold: Manifold | None = None
    ) -> Kernel:
        """Begin a warm-up of ``tune`` draws on ``manifold``, by default at a random position."""
        manifold, settings = manifold or self.initialize(rng), self.settings
        is_random_walk = bool(self.density and not manifold.has_gradient and not settings.legs)
        tuning = _choose_initial_tuning(manifold, settings, is_random_walk)
        kernel = GeodesicKernel(manifold, tuning, flow=settings.flow)
        if manifold.space.dim == 0:
            return kernel
        target_accept = _RANDOM_WALK_ACCEPT if is_random_walk else settings.target_accept
        transition_count = _CONDITION_TRANSITIONS if manifold.has_conditions else 1
        return WarmUp.begin(
            kernel,
            rng,
            tune=tune,
            target_accept=None if settings.step_size else target_accept,
            adapts_metric=settings.learn_metric,
            transitions_per_draw=_RANDOM_WALK_TRANSITIONS if is_random_walk else transition_count,
            nonconvexity=self.nonconvexity,
            move=self.resolve_move(),
        )

    def resolve_move(self) -> Move:
        """Return "geodesic" unless the options and the problem both permit a billiard."""
        density, obstacle = self.density, None
        if self.constraint_functions or self.reduced.caps or (density and density.conditions):
            obstacle = "supports only linear constraints, and the model has others"
        elif density and not density.has_gradient:
            obstacle = "needs the density's gradient, and a term of the model has none"
        if obstacle and self.settings.move == "billiard":
            raise ValueError(f'move="billiard" {obstacle}. Use move="auto".')
        return "geodesic" if obstacle or self.settings.needs_barrier else self.settings.move

    def resume(self, state: GeodesicState | WarmUpState) -> Kernel:
        state = deepcopy(state)
        geodesic = state.geodesic if isinstance(state, WarmUpState) else state
        functions = self._get_constraint_functions()
        pattern = functions.pattern if functions else None
        planner = get_planner(self.reduced, self.settings.backend, pattern)
        manifold = Manifold(planner, self.density, geodesic.manifold, functions)
        kernel = GeodesicKernel(manifold, geodesic.tuning, geodesic.jumps, self.settings.flow)
        if isinstance(state, WarmUpState):
            return WarmUp(kernel, replace(state, geodesic=kernel.state))
        return kernel

    def _get_constraint_functions(self) -> ConstraintFunctions | None:
        caps = self.reduced.caps
        return self.constraint_functions or (build_cap_functions(caps) if caps else None)


def start_warm(
    manifold: Manifold, warm_start: WarmStart, rng: np.random.Generator, tune: int
) -> Kernel:
    """Begin a warm-up that keeps the manifold's metric, and adapts ``warm_start`` to its target."""
    require_valid(manifold)
    tuning, target_accept = copy(warm_start.tuning), Settings().target_accept
    if not tuning.fixed_step_count:
        tuning.retry_threshold = compute_retry_threshold(target_accept)
    return WarmUp.begin(
        GeodesicKernel(manifold, tuning, warm_start.jumps),
        rng,
        tune=tune,
        target_accept=_RANDOM_WALK_ACCEPT if tuning.fixed_step_count else target_accept,
        adapts_metric=False,
        transitions_per_draw=tuning.transitions_per_draw,
    )


def _choose_initial_tuning(manifold: Manifold, settings: Settings, is_random_walk: bool) -> Tuning:
    dim = manifold.space.dim
    # The linear barrier alone fits a uniform target everywhere, so that needs no retries.
    is_uniform = manifold.density is None and manifold.constraint_functions is None
    retries = not (is_uniform or settings.legs or settings.step_size or is_random_walk)
    transitions_per_draw = _RANDOM_WALK_TRANSITIONS if is_random_walk else MIN_TRANSITIONS
    return Tuning(
        step_size=settings.step_size or choose_initial_step_size(dim),
        step_jitter=0 if settings.step_size else _STEP_JITTER,
        length=INITIAL_LENGTH,
        length_jitter=_LENGTH_JITTER,
        length_factor=1,
        fixed_step_count=(settings.legs or int(is_random_walk)) if dim else 0,
        max_step_count=settings.max_legs if dim else 0,
        transitions_per_draw=1 if settings.legs else transitions_per_draw,
        retry_threshold=compute_retry_threshold(settings.target_accept) if retries else np.inf,
    )
