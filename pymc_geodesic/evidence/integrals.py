"""The integrals of a model's prior and joint density, with and without its constraints."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from math import log, prod, sqrt
from typing import Any

import numpy as np
import pymc as pm
from pymc.distributions import transforms as tr
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors

from pymc_geodesic.bridge_sampling.estimate import Estimate
from pymc_geodesic.bridge_sampling.tempering import Integrand, estimate_log_integrals, require_error
from pymc_geodesic.common.arrays import Floats
from pymc_geodesic.common.errors import UnboundedError, UnreliableError
from pymc_geodesic.compat.selection import has_dedicated_step
from pymc_geodesic.evidence.counting import Tally, estimate_log_fraction
from pymc_geodesic.evidence.observed import (
    compute_observed_log_measure,
    remove_observed_slacks,
    remove_prior_constraints,
)
from pymc_geodesic.evidence.propriety import require_proper_conditioning
from pymc_geodesic.evidence.trace import read_draws
from pymc_geodesic.model.constraints.distribution import is_polytope_uniform
from pymc_geodesic.model.constraints.reading import read_region
from pymc_geodesic.model.constraints.region import Region
from pymc_geodesic.model.constraints.supports import get_default_transform, list_transform_stages
from pymc_geodesic.model.graph.restate import restate_model
from pymc_geodesic.model.prior_draws import PriorSampler
from pymc_geodesic.model.prior_model import (
    build_restricted_prior,
    find_improper_variables,
    find_narrowed_variables,
    select_prior_terms,
)
from pymc_geodesic.model.problem import Problem, require_proper
from pymc_geodesic.presolve import presolve
from pymc_geodesic.sampling.chain import Chain
from pymc_geodesic.sampling.geodesic_factory import Settings

_TUNE, _PILOT_DRAWS = 400, 200
_SMALL_STEP_SETTINGS = Settings(target_accept=0.97)
"""Used if a pilot run diverges, as on a centred prior, since one stuck chain biases the result."""
_MAX_DIVERGENT_FRACTION = 0.1
_MIN_ACCEPTANCE, _MAX_PROPOSALS = 0.01, 2_000_000
"""Within these limits, a prior's mass is estimated by rejection."""


class IntegralRatio:
    """A product of compiled integrals, each raised to the power ``sign``, which is 1 or -1."""

    def __init__(
        self, model: pm.Model, potentials: Sequence[str], error: float, random_seed: Any
    ) -> None:
        require_error(error)
        self.model, self.error, self.rng = model, error, np.random.default_rng(random_seed)
        self.potentials = list_potential_names(potentials)
        self.offset = Estimate(0.0, 0.0)
        """The terms of the logarithm that are computed without bridge sampling."""
        self.integrands: list[Integrand] = []
        self.observed_rank = 0
        """The number of observed equalities in the numerator, minus that in the denominator."""
        require_integrable(self.model)
        self.region = read_region(self.model)
        self._prior_terms = select_prior_terms(self.region.proven, self.potentials)

    def estimate(self, progressbar: bool) -> Estimate:
        error = sqrt(self.error**2 - self.offset.error**2)
        return self.offset + estimate_log_integrals(self.integrands, error, self.rng, progressbar)

    def has_equalities(self) -> bool:
        """Return whether the feasible set has fewer dimensions than the priors' supports."""
        uniform_names = {rv.name for rv in filter(is_polytope_uniform, self.model.free_RVs)}
        support_slacks = [
            slack for slack in self.region.slacks if slack.name.rsplit(".", 1)[0] in uniform_names
        ]
        unconstrained = replace(self.region, slacks=support_slacks)
        prior = remove_observed_slacks(self.region)
        return presolve(prior.constraints).dim < presolve(unconstrained.constraints).dim

    def add_joint(self, sign: int, posterior: Any) -> None:
        self._add_integral("the posterior", add_potentials(self.model, {}), sign, posterior)

    def add_unconstrained_joint(self, sign: int) -> None:
        joint = restate_model(
            self.model, self.model.basic_RVs, remove_prior_constraints(self.region)
        )
        self._add_integral("the posterior without constraints", joint, sign)

    def add_prior(self, sign: int) -> None:
        self._add_prior_integral("the constrained prior", self._prior_terms, sign)

    def add_unconstrained_prior(self, sign: int) -> None:
        terms = {
            k: v for k, v in self.region.build_residual_potentials().items() if k in self.potentials
        }
        self._add_prior_integral("the prior without constraints", terms, sign)

    def _add_prior_integral(self, name: str, terms: Mapping[str, Variable], sign: int) -> None:
        """Add the integral of the prior with ``terms``, omitting variables that integrate to 1."""
        prior, _ = build_prior(self.model, terms)
        if not prior.free_RVs:
            return
        can_count = not (self.potentials or any(map(is_polytope_uniform, prior.free_RVs)))
        if can_count and (estimate := self._estimate_by_rejection(prior)):
            self.offset += estimate if sign > 0 else -estimate
            return
        if not self.potentials:
            require_proper_conditioning(prior, self.rng)
        weights = [terms[name] for name in self.potentials]
        improper = find_unweighted_improper_variables(prior, weights)
        self._add_integral(name, prior, sign, improper=improper)

    def _estimate_by_rejection(self, prior: pm.Model) -> Estimate | None:
        """Estimate the log of the feasible fraction of forward draws, or return None if too small.

        The draws are independent, so funnels and separate modes do not affect the estimate.
        """
        sampler, error, tally = PriorSampler(prior, self.rng), self.error / 2, Tally(0, 0, 0)

        def count_hits(count: int) -> Tally:
            nonlocal tally
            hit_count = tally.hit_count + sampler.count_feasible(count - tally.draw_count)
            return (tally := Tally(hit_count, count, count))

        max_draws = min(1 / (_MIN_ACCEPTANCE * error**2), _MAX_PROPOSALS)
        return estimate_log_fraction(count_hits, error, max_draws)

    def _add_integral(
        self,
        name: str,
        model: pm.Model,
        sign: int,
        posterior: Any = None,
        improper: Collection[Variable] = (),
    ) -> None:
        problem = compile_problem(name, model, improper)
        pilot = None if posterior is None else read_draws(problem, posterior)
        log_constant, observed_rank = compute_log_constant(problem)
        self.observed_rank += sign * observed_rank
        self.offset += sign * log_constant
        self.integrands.append(build_integrand(name, problem, sign, pilot))


def list_potential_names(potentials: Sequence[str]) -> list[str]:
    return [potentials] if isinstance(potentials, str) else list(potentials)


def add_potentials(model: pm.Model, terms: Mapping[str, Variable]) -> pm.Model:
    """Return a new model with the random variables and Potentials of ``model``, and ``terms``."""
    potentials = {potential.name: potential for potential in model.potentials}
    return restate_model(model, model.basic_RVs, {**potentials, **terms})


def build_prior(
    model: pm.Model, terms: Mapping[str, Variable], variables: Collection[Variable] = ()
) -> tuple[pm.Model, bool]:
    """Return the prior of ``variables`` with ``terms``, and whether its integral is known to be 1.

    It omits the other variables that integrate to 1.
    """
    uniform = filter(is_polytope_uniform, model.free_RVs)
    unnormalized = [*find_narrowed_variables(model), *find_improper_variables(model), *uniform]
    prior = build_restricted_prior(model, terms, [*variables, *unnormalized])
    return prior, not (terms or unnormalized)


def find_unweighted_improper_variables(
    prior: pm.Model, weights: Sequence[Variable]
) -> list[Variable]:
    """Return the flat variables of ``prior`` that are in none of the Potentials ``weights``."""
    weighted = set(ancestors(weights))
    return [rv for rv in find_improper_variables(prior) if rv not in weighted]


def compile_problem(name: str, model: pm.Model, improper: Collection[Variable] = ()) -> Problem:
    """Compile the integrand ``name``, and raise unless constraints bound the ``improper`` ones."""
    require_integrable(model)
    for rv, transform in list(model.rvs_to_transforms.items()):
        # This transform makes the density periodic on the real line, and so not integrable.
        if isinstance(transform, tr.CircularTransform):
            model.create_value_var(rv, transform=None, default_transform=None)
    try:
        problem = Problem(model)
        region = problem.region
        bounded = set(
            ancestors([slack.expression for slack in [*region.nonlinear, *region.conditions]])
        )
        require_proper(region, problem.reduced, [rv for rv in improper if rv not in bounded])
    except UnboundedError:
        names = [rv.name for rv in find_improper_variables(model)]
        raise ValueError(
            f"The prior of {names} is improper, so {name} has no finite mass. Give each a "
            "proper prior, and choose its scale with care, since the evidence depends on it."
        ) from None
    return problem


def build_integrand(
    name: str, problem: Problem, sign: int = 1, pilot: Floats | None = None
) -> Integrand:
    """Return the integrand of ``problem``, which lacks the factor of `compute_log_constant`."""

    def create_chain(rng: np.random.Generator, index: int) -> Chain:
        # The trace may have missed a component, so then the search gives the initial points.
        is_split = problem.find_components(rng) is not None
        start = None if pilot is None or is_split else pilot[index % len(pilot), -1 - index]
        chain = problem.create_chain(rng, _TUNE, x=start).warm_up(_TUNE)
        if chain.run(_PILOT_DRAWS)[1]["diverging"].any():
            chain = problem.create_chain(rng, _TUNE, x=start, settings=_SMALL_STEP_SETTINGS)
            _require_few_divergences(name, chain.warm_up(_TUNE))
        return chain

    is_nonconvex = problem.nonconvexity is not None
    return Integrand(name, problem.reduced, create_chain, sign, pilot, is_nonconvex)


def compute_log_constant(problem: Problem) -> tuple[float, int]:
    """Return the log-factor from the integrand to the model's density, and the observed rank."""
    region = problem.region
    observed_measure, observed_rank = compute_observed_log_measure(region)
    log_constant = problem.density.constant + _compute_simplex_log_measure(region)
    return log_constant + observed_measure, observed_rank


def _require_few_divergences(name: str, chain: Chain) -> None:
    fraction = chain.run(_PILOT_DRAWS)[1]["diverging"].mean()
    if fraction > _MAX_DIVERGENT_FRACTION:
        raise UnreliableError(
            f"{fraction:.0%} of the draws for {name} diverged even with a small step size, so "
            "the chains cannot reach all of its mass. It may be improper, or have a funnel that a "
            "non-centred form would remove."
        )


def require_integrable(model: pm.Model) -> None:
    if discrete := [value.name for value in model.discrete_value_vars]:
        raise ValueError(
            f"Only continuous variables can be integrated out, and {discrete} are discrete. "
            "Marginalise them, as with a pm.Mixture, or fix them with `pm.do`."
        )
    if dedicated := [rv.name for rv in model.free_RVs if has_dedicated_step(rv)]:
        raise ValueError(
            f"The variables {dedicated} need a step method of their own, as BART does, so their "
            "log-density cannot be integrated."
        )


def _compute_simplex_log_measure(region: Region) -> float:
    """Return the log-factor from an integral by volume to PyMC's measure on each simplex.

    PyMC's density on a simplex is that of all coordinates but the last.
    """
    total = 0.0
    for rv in region.natural:
        transforms = region.model.rvs_to_transforms[rv], get_default_transform(rv)
        stages = [
            stage for transform in transforms for stage in list_transform_stages(transform, rv)
        ]
        simplex_stages = [
            stage for stage in stages if isinstance(stage, tr.SimplexTransform | tr.SumTo1)
        ]
        if simplex_stages:
            shape = region.layout.shapes[rv.name]
            length = shape[getattr(simplex_stages[0], "axis", -1)]
            total -= prod(shape) / length * log(length) / 2
    return total
