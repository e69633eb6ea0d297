"""`Chain`: a kernel, a random generator, and the draws that they make."""

from copy import deepcopy
from typing import Any, Self

import numpy as np

from pymc_geodesic.common.arrays import Floats
from pymc_geodesic.common.interrupts import raise_if_interrupted
from pymc_geodesic.initialization.interior import move_inside
from pymc_geodesic.initialization.manifold import require_valid
from pymc_geodesic.kernels.output import STATISTICS_ROW, Output, reset_output
from pymc_geodesic.kernels.protocol import Kernel, KernelFactory


class Chain:
    """Call `step` or `run` for draws. A kernel that adapts does so until `stop_tuning`."""

    def __init__(self, kernel: Kernel, rng: np.random.Generator) -> None:
        self.kernel, self.rng = kernel, rng
        self._latest = Output(draws=kernel.manifold.x[None], statistics=np.zeros(1, STATISTICS_ROW))
        self._statistics_bytes = self._latest.statistics.view(np.uint8)
        self.x = self._latest.draws[0]
        """The latest draw of `step`, which is overwritten in place."""
        self.call_count = 0
        """The calls of the kernel in the latest `run` or `step`. Python runs between them."""

    @classmethod
    def start(cls, factory: KernelFactory, rng: np.random.Generator, tune: int) -> Self:
        """Return a new chain that is to adapt for ``tune`` draws."""
        return cls(factory.start(rng, tune), rng)

    @classmethod
    def resume(cls, factory: KernelFactory, rng: np.random.Generator, state: Any) -> Self:
        """Return the chain whose `save` returned ``state``."""
        return cls(factory.resume(state), rng)

    def step(self) -> dict[str, Any]:
        """Make one draw, store it in `x`, and return the statistics that the kernel declares."""
        self._statistics_bytes.fill(0)
        self._fill_output(self._latest, 1)
        statistics = self._latest.statistics[0]
        return {name: statistics[name].item() for name in self.kernel.statistic_names}

    def run(self, count: int, thin: int = 1) -> tuple[Floats, np.ndarray]:
        """Make ``count`` draws, and return them with a table of their statistics."""
        output = Output(
            draws=np.empty((count, len(self.x))), statistics=np.zeros(count, STATISTICS_ROW)
        )
        self._fill_output(output, thin)
        return output.draws, output.statistics

    def move_to(self, x: Floats | None) -> None:
        """Continue from ``x``. With None, keep the position and re-evaluate the density there."""
        manifold = self.kernel.manifold
        self.kernel.notify_external_update()
        if x is not None:
            manifold.position[:] = move_inside(manifold.space, manifold.target, x, stays_near=True)
            self.x[:] = manifold.x
        require_valid(manifold)

    def stop_tuning(self) -> bool:
        """Switch to the exact kernel, and return whether the chain was still adapting."""
        previous, self.kernel = self.kernel, self.kernel.finish_adaptation()
        return self.kernel is not previous

    def warm_up(self, draw_count: int) -> Self:
        """Adapt for ``draw_count`` draws, discard them, and stop tuning."""
        self.run(draw_count)
        self.stop_tuning()
        return self

    def save(self) -> Any:
        """Return the state from which `resume` and a copy of `rng` continue alike."""
        return deepcopy(self.kernel.state)

    def _fill_output(self, output: Output, thin: int) -> None:
        remaining = reset_output(output, thin * self.kernel.transitions_per_draw)
        self.call_count = 0
        while remaining:
            raise_if_interrupted()
            self.call_count += 1
            remaining -= self.kernel.advance(remaining, self.rng, output)
