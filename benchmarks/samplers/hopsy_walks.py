"""hopsy's walks, in reduced coordinates and mapped back afterwards, which is its fastest way."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np

from benchmarks.measure import CHAINS
from benchmarks.polytopes import RawPolytope
from benchmarks.samplers.full_dimensional import FullDimensionalPolytope
from benchmarks.samplers.thinned_chains import Advance
from pymc_geodesic.common.arrays import Floats

# hopsy's Gaussian must be proper. This precision is that of a prior with a scale of 10,000.
_RIDGE = 1e-8


@dataclass(frozen=True)
class HopsySettings:
    proposal: str
    thinning: int = 1
    step_size: float | None = None
    set_up: Literal["none", "polyround", "dikin"] = "polyround"
    """The presolve and the preconditioning. PolyRound's take minutes on the largest polytopes."""
    is_set_up_charged: bool = True
    chain_count: int = CHAINS

    def __str__(self) -> str:
        return self.proposal + (f", step {self.step_size:g}" if self.step_size else "")

    def prepare(self, problem: Any) -> Callable[[int], Advance]:
        from benchmarks.samplers import hopsy_setup

        raw = problem if isinstance(problem, RawPolytope) else problem.polytope
        if self.set_up == "none":
            build_region = partial(_centre_polytope, raw, problem.find_interior_point())
        elif self.set_up == "dikin":
            build_region = partial(hopsy_setup.precondition_from_dikin, raw)
        else:
            hopsy_setup.load_dependencies()
            build_region = partial(hopsy_setup.precondition, raw)
        if self.is_set_up_charged:
            return lambda seed: self._start_chains(problem, build_region(), seed)
        return partial(self._start_chains, problem, build_region())

    def _start_chains(self, problem: Any, region: FullDimensionalPolytope, seed: int) -> Advance:
        import hopsy

        target = None
        if not isinstance(problem, RawPolytope):
            target = hopsy.Gaussian(*_compute_gaussian(problem, region))
        hopsy_problem, origin = (
            hopsy.Problem(region.A, region.b, target),
            np.zeros(region.A.shape[1]),
        )
        proposal = getattr(hopsy, f"{self.proposal}Proposal")
        chains = [
            hopsy.MarkovChain(hopsy_problem, proposal, starting_point=origin)
            for _ in range(self.chain_count)
        ]
        for chain in chains if self.step_size else ():
            chain.proposal.stepsize = self.step_size
        rngs = [hopsy.RandomNumberGenerator(seed, stream) for stream in range(self.chain_count)]

        def advance_chains(count: int, thinning: int) -> Floats:
            _, states = hopsy.sample(chains, rngs, count, thinning=thinning)
            return (states if self.set_up == "none" else states @ region.basis.T) + region.shift

        return advance_chains


def _centre_polytope(raw: RawPolytope, point: Floats) -> FullDimensionalPolytope:
    A, b = raw.stack_inequalities()
    return FullDimensionalPolytope(A.toarray(), b - A @ point, np.eye(raw.size), point)


def _compute_gaussian(posterior: Any, region: FullDimensionalPolytope) -> tuple[Floats, Floats]:
    """Return the mean and the covariance in the coordinates of ``region``."""
    precision, linear = posterior.compute_natural_parameters()
    precision = precision + _RIDGE * np.eye(len(linear))
    covariance = np.linalg.inv(region.basis.T @ precision @ region.basis)
    mean = covariance @ (region.basis.T @ (linear - precision @ region.shift))
    return mean, (covariance + covariance.T) / 2
