"""The intermediate densities between the reference and the target, each with its draws.

First the relaxation of the nonlinear constraints and conditions decreases to 0 under the reference
alone, since the target may be undefined where they are violated. Then the target's power increases
from 0 to 1.
"""

from collections.abc import Callable

import numpy as np

from pymc_geodesic.common.arrays import Floats
from pymc_geodesic.sampling.chain import Chain

_BATCH_ELEMENTS = 500_000
_EXACT_DRAW_COST, _TEMPERED_STEP_COST = 8.0, 3.0
"""In integration steps on the target. A tempered step also evaluates the reference."""


class Stage:
    """The density ``f^power q^(1 - power)``, with nonlinear constraints relaxed by `relaxation`.

    Its draws come from `draw_exactly` if that is given, and otherwise from `chains`.
    """

    def __init__(
        self,
        power: float,
        relaxation: float,
        chains: list[Chain],
        draw_exactly: Callable[[int], Floats] | None = None,
    ) -> None:
        self.power, self.relaxation, self.chains = power, relaxation, chains
        self._draw_exactly = draw_exactly
        self._evaluations = np.zeros((len(chains) or 1, 0, 2))
        self.cost = self.divergence_count = 0.0

    @property
    def draw_count(self) -> int:
        return self._evaluations[..., 0].size

    @property
    def log_weights(self) -> Floats:
        """``log f - log q`` at each draw, shaped (chain, draw)."""
        return self._evaluations[..., 0]

    @property
    def violations(self) -> Floats:
        """The maximum scaled violation of a nonlinear constraint at each draw."""
        return self._evaluations[..., 1]

    def add_draws(
        self, count: int, size: int, evaluate_points: Callable[[Floats], Floats], keep: bool = False
    ) -> Floats:
        """Make `count` draws in total of an x with `size` elements, and store their evaluations.

        Returns the draws, shaped (chain, draw, variable), if `keep`, and otherwise an empty array.
        """
        chain_count = len(self._evaluations)
        chain_length, batch_size = -(-count // chain_count), max(_BATCH_ELEMENTS // size, 1)
        batches, kept_draws = [self._evaluations], [np.zeros((chain_count, 0, size))]
        for start in range(0, chain_length, batch_size):
            x = self._draw_points(min(batch_size, chain_length - start))
            batch = np.stack([evaluate_points(chain) for chain in x])
            # Round-off has put these draws on a boundary, where only their own stage has mass.
            is_unresolved = np.isnan(batch[..., 0])
            batch[is_unresolved] = (-np.inf, np.inf) if self.power == 0 else (np.inf, -np.inf)
            batches.append(batch)
            kept_draws += [x] * keep
        self._evaluations = np.concatenate(batches, axis=1)
        return np.concatenate(kept_draws, axis=1)

    def compute_log_ratios(self, lower: Stage, upper: Stage) -> Floats:
        """Return the log-density of `upper` minus that of `lower`, at this stage's draws."""
        increment = upper.power - lower.power
        is_feasible = (self.violations < upper.relaxation) | (self is upper)
        return np.where(is_feasible, increment * self.log_weights if increment else 0.0, -np.inf)

    def _draw_points(self, count: int) -> Floats:
        if self._draw_exactly:
            self.cost += _EXACT_DRAW_COST * count
            return self._draw_exactly(count)[None]
        draws, statistics = zip(*(chain.run(count) for chain in self.chains), strict=True)
        table = np.concatenate(statistics)
        self.cost += table["n_steps"].sum() * (1 if self.power == 1 else _TEMPERED_STEP_COST)
        self.divergence_count += table["diverging"].sum()
        return np.stack(draws)
