"""The interface between a chain and its Markov kernel."""

from typing import Any, NamedTuple, Protocol

import numpy as np

from pymc_geodesic.geometry.manifold import Manifold
from pymc_geodesic.kernels.jumps import JumpTable
from pymc_geodesic.kernels.output import Output
from pymc_geodesic.kernels.tuning import Tuning


class WarmStart(NamedTuple):
    """Adapted parameters that also suit a geodesic kernel on a similar target."""

    tuning: Tuning
    jumps: JumpTable | None


class Kernel(Protocol):
    """A Markov transition on a manifold, whose position is the chain's state.

    Others may change the manifold's position or its density's data between calls of `advance`,
    and must then call `notify_external_update`.
    """

    @property
    def manifold(self) -> Manifold: ...

    @property
    def state(self) -> Any:
        """Everything that changes. Its factory resumes the same chain from a copy of it."""

    @property
    def statistic_names(self) -> tuple[str, ...]:
        """The fields of `STATISTICS` that it reports for each draw."""

    @property
    def transitions_per_draw(self) -> int: ...

    def advance(self, max_count: int, rng: np.random.Generator, output: Output) -> int:
        """Make up to ``max_count`` transitions, and return their number.

        The draws must not depend on ``max_count``. Ctrl-C is handled between calls.
        """

    def notify_external_update(self) -> None:
        """Record that another step method has moved the chain or changed its density."""

    def finish_adaptation(self) -> Kernel:
        """Return the exact kernel that follows warm-up, which is itself if it does not adapt."""

    def get_warm_start(self) -> WarmStart | None:
        """Return None unless the manifold has a barrier metric for another kernel to reuse."""


class KernelFactory(Protocol):
    """Initializes the kernels of one problem, and holds what they share. It can be pickled."""

    @property
    def name(self) -> str:
        """The value of ``move`` that selects it, which the trace records."""

    @property
    def statistic_names(self) -> tuple[str, ...]: ...

    @property
    def transitions_per_tuning_draw(self) -> int:
        """The default length of warm-up is divided by this."""

    def start(self, rng: np.random.Generator, tune: int) -> Kernel:
        """Return a kernel at its initial position, which is to adapt for ``tune`` draws."""

    def resume(self, state: Any) -> Kernel:
        """Return the kernel whose `Kernel.state` was ``state``, which is not modified."""
