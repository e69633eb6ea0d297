"""tmg-hmc and BoTorch, which sample only Gaussians within constraints."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from benchmarks.measure import CHAINS
from benchmarks.samplers.thinned_chains import Advance
from pymc_geodesic.common.arrays import Floats


@dataclass(frozen=True)
class HarmonicSettings:
    """The exact harmonic HMC of tmg-hmc."""

    travel_time: float = np.pi / 2
    # It gains nothing from a batch of chains, and one chain needs the least burn-in.
    chain_count = 1
    thinning = 1

    def __str__(self) -> str:
        return f"travel time {self.travel_time:.2g}"

    def prepare(self, posterior: Any) -> Callable[[int], Advance]:
        from tmg_hmc import TMGSampler

        mean, covariance, A, b, start = _describe_gaussian(posterior)

        def start_chain(seed: int) -> Advance:
            np.random.seed(seed)  # noqa: NPY002 - tmg-hmc uses NumPy's global generator.
            sampler = TMGSampler(mean, covariance, T=self.travel_time)
            for row, bound in zip(A, b, strict=True):
                sampler.add_constraint(f=-row, c=bound, sparse=False)
            sampler.sample(start, n_samples=0, burn_in=0)

            def advance_chain(count: int, thinning: int) -> Floats:
                draws = sampler.sample(n_samples=count * thinning, cont=True)
                return draws[None, thinning - 1 :: thinning]

            return advance_chain

        return start_chain


@dataclass(frozen=True)
class EllipticalSettings:
    """BoTorch's `LinearEllipticalSliceSampler`, whose chains advance as one batch."""

    chain_count: int = CHAINS
    thinning = 1

    def __str__(self) -> str:
        return f"{self.chain_count} chains"

    def prepare(self, posterior: Any) -> Callable[[int], Advance]:
        import torch
        from botorch.utils.probability.lin_ess import LinearEllipticalSliceSampler

        torch.set_num_threads(1)
        mean, covariance, A, b, start = map(torch.from_numpy, _describe_gaussian(posterior))

        def start_chains(seed: int) -> Advance:
            torch.manual_seed(seed)
            sampler = LinearEllipticalSliceSampler(
                (A, b[:, None]),
                interior_point=start,
                mean=mean,
                covariance_matrix=covariance,
                num_chains=self.chain_count,
            )

            @torch.inference_mode()
            def advance_chains(count: int, thinning: int) -> Floats:
                sampler.thinning = thinning - 1  # It counts the skipped steps.
                return (
                    sampler.draw(count).numpy().reshape(count, self.chain_count, -1).swapaxes(0, 1)
                )

            return advance_chains

        return start_chains


def _describe_gaussian(posterior: Any) -> tuple[Floats, Floats, Floats, Floats, Floats]:
    """Return the mean, the covariance, A and b of ``A x <= b``, and a feasible point."""
    precision, linear = posterior.compute_natural_parameters()
    covariance, (A, b) = np.linalg.inv(precision), posterior.polytope.stack_inequalities()
    covariance = (covariance + covariance.T) / 2
    return covariance @ linear, covariance, A.toarray(), b, posterior.find_interior_point()
