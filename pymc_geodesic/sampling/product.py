"""Uniform draws from a product of sets, by an independent chain on each factor.

One trajectory through all factors would need more steps as their number grows, and each step would
cost more. Separate chains take a time that is linear in that number.
"""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any, NamedTuple, Self

import numpy as np

from pymc_geodesic.adaptation.moves import Move
from pymc_geodesic.common.arrays import Floats, Ints
from pymc_geodesic.kernels.output import STATISTICS, STATISTICS_ROW, Output
from pymc_geodesic.kernels.protocol import KernelFactory
from pymc_geodesic.presolve import Reduced
from pymc_geodesic.presolve.blocks import split_into_factors
from pymc_geodesic.sampling.chain import Chain
from pymc_geodesic.sampling.selection import select_kernel

_FACTOR_SIZE = 100
"""In variables and rows. It balances a factor's set-up in Python against its cost per draw."""
_BUFFER_LENGTH = 50
"""Each chain makes this many draws at a time, before thinning, to amortise the call from Python."""
_REDUCTIONS: dict[str, Any] = {
    "acceptance_rate": np.mean,
    "step_size": np.mean,
    "min_slack": np.min,
}
"""The other statistics are summed over the factors, which for a flag is a logical or."""


def select_product_kernel(reduced: Reduced, move: Move) -> KernelFactory:
    """Apply `select_kernel` to each factor of the set, unless ``move`` is "geodesic"."""
    factors = [] if move == "geodesic" else split_into_factors(reduced, _FACTOR_SIZE)
    if not factors:
        return select_kernel(reduced, move)
    layout = _Layout(reduced, np.argsort(np.concatenate([indices for indices, _ in factors])))
    return ProductFactory(layout, [select_kernel(factor, move) for _, factor in factors])


class _Layout(NamedTuple):
    reduced: Reduced
    columns: Ints
    """For each variable of ``reduced``, its index among the concatenated factors' variables."""

    def postsolve(self, factor_draws: Sequence[Floats]) -> Floats:
        z = np.concatenate([draws.T for draws in factor_draws])[self.columns]
        return self.reduced.offset + (self.reduced.postsolve_map @ z).T


class _ProductManifold(NamedTuple):
    """The read-only part of a `Manifold` that a `Chain` needs for drawing."""

    layout: _Layout
    chains: list[Chain]

    @property
    def x(self) -> Floats:
        return self.layout.postsolve([chain.kernel.manifold.x[None] for chain in self.chains])[0]


class _Buffer(NamedTuple):
    """The draws that the chains have made in advance."""

    draws: Floats
    statistics: np.ndarray
    remaining_tune: int
    """The number of warm-up draws that the chains have yet to make."""


class ProductState(NamedTuple):
    factors: list[tuple[np.random.Generator, Any]]
    """Each chain's own generator, and its kernel's state."""
    buffer: _Buffer


class ProductKernel:
    """A `Kernel` whose transition is one draw of each of ``chains``.

    Others cannot change its position, and `advance` ignores its ``rng``.
    """

    statistic_names = tuple(STATISTICS)
    transitions_per_draw = 1

    def __init__(self, layout: _Layout, chains: list[Chain], buffer: _Buffer) -> None:
        self._layout, self._chains, self._buffer = layout, chains, buffer
        self.manifold: Any = _ProductManifold(layout, chains)

    @property
    def state(self) -> ProductState:
        factors = [(chain.rng, chain.kernel.state) for chain in self._chains]
        return ProductState(factors, self._buffer)

    def advance(self, max_count: int, rng: np.random.Generator, output: Output) -> int:
        thin = output.transitions_per_draw
        buffer = self._buffer if len(self._buffer.draws) else self._fill_buffer(thin)
        start, count = output.transition_count // thin, min(max_count // thin, len(buffer.draws))
        output.draws[start : start + count] = buffer.draws[:count]
        output.statistics[start : start + count] = buffer.statistics[:count]
        output.transition_count += count * thin
        self._buffer = buffer._replace(
            draws=buffer.draws[count:], statistics=buffer.statistics[count:]
        )
        return count * thin

    def _fill_buffer(self, thin: int) -> _Buffer:
        remaining_tune = self._buffer.remaining_tune
        count = min(max(_BUFFER_LENGTH // thin, 1), remaining_tune or _BUFFER_LENGTH)
        draws, tables = zip(*(chain.run(count, thin) for chain in self._chains), strict=True)
        stacked, statistics = np.stack(tables), np.zeros(count, STATISTICS_ROW)
        for name in STATISTICS:
            statistics[name] = _REDUCTIONS.get(name, np.sum)(stacked[name], axis=0)
        return _Buffer(self._layout.postsolve(draws), statistics, max(remaining_tune - count, 0))

    def notify_external_update(self) -> None:
        pass

    def finish_adaptation(self) -> Self:
        for chain in self._chains:
            chain.stop_tuning()
        return self

    def get_warm_start(self) -> None:
        return None


class ProductFactory:
    """A `KernelFactory` with one of ``factories`` for each factor."""

    statistic_names = ProductKernel.statistic_names

    def __init__(self, layout: _Layout, factories: list[KernelFactory]) -> None:
        self._layout, self._factories = layout, factories
        self.name = "+".join(sorted({factory.name for factory in factories}))
        self.transitions_per_tuning_draw = min(
            factory.transitions_per_tuning_draw for factory in factories
        )

    def start(self, rng: np.random.Generator, tune: int) -> ProductKernel:
        pairs = zip(self._factories, rng.spawn(len(self._factories)), strict=True)
        buffer = _Buffer(np.zeros((0, 0)), np.zeros(0, STATISTICS_ROW), tune)
        return ProductKernel(self._layout, [Chain.start(*pair, tune) for pair in pairs], buffer)

    def resume(self, state: ProductState) -> ProductKernel:
        chains = [
            Chain.resume(factory, deepcopy(rng), factor_state)
            for factory, (rng, factor_state) in zip(self._factories, state.factors, strict=True)
        ]
        return ProductKernel(self._layout, chains, state.buffer)
