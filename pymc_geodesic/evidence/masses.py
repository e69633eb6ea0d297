"""The mass that a prior or a posterior gives to each of several hypotheses."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from math import sqrt
from typing import Any, NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.shape_utils import change_dist_size
from pymc.logprob.utils import replace_rvs_by_values
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.op import RandomVariable
from scipy.special import logsumexp, softmax

from pymc_geodesic.bridge_sampling.estimate import Estimate
from pymc_geodesic.bridge_sampling.pilot import run_pilot
from pymc_geodesic.bridge_sampling.tempering import (
    CHAIN_COUNT,
    Integrand,
    estimate_log_integrals,
    warn_of_divergences,
)
from pymc_geodesic.common.arrays import Bools, Floats
from pymc_geodesic.common.errors import InfeasibleError
from pymc_geodesic.evidence.cells import Cell, Partition
from pymc_geodesic.evidence.counting import Tally, estimate_log_fraction
from pymc_geodesic.evidence.integrals import (
    add_potentials,
    build_integrand,
    compile_problem,
    compute_log_constant,
)
from pymc_geodesic.evidence.reading import Hypothesis
from pymc_geodesic.linalg.roundoff import CANCELLATION_TOLERANCE
from pymc_geodesic.model.constraints.reading import read_region
from pymc_geodesic.model.constraints.relations import Relation
from pymc_geodesic.model.constraints.slacks import Slack
from pymc_geodesic.model.density.terms import build_value_mappings
from pymc_geodesic.model.graph.evaluation import evaluate_for_each
from pymc_geodesic.model.graph.traversal import to_tensor
from pymc_geodesic.model.prior_draws import PriorSampler
from pymc_geodesic.model.problem import Problem
from pymc_geodesic.sampling.convergence import compute_ess

_MAX_CHAIN_DRAWS = 20_000
"""More draws cost more than a bridge."""
_MAX_DRAWS = 200_000
"""The limit for forward draws, which no funnel affects, and where a bridge needs compilation."""
_MAX_STORED_ELEMENTS = 50_000_000

type Draws = Mapping[str, Floats]
"""The untransformed values of variables by name, shaped (chain, draw, ...)."""


class Mass(NamedTuple):
    log_mass: Estimate
    """The log of a probability, or with equalities, of a density integrated by volume."""
    codimension: int = 0
    """The number of dimensions that the hypothesis removes."""


class DrawCounter:
    """Counts the draws in each hypothesis. All share one sample, which grows as needed."""

    def __init__(self, draw: Callable[[int], Draws], *, is_independent: bool) -> None:
        self._draw, self._is_independent = draw, is_independent
        self._batches: list[Draws] = []

    @classmethod
    def from_prior(
        cls, prior: pm.Model, variables: Collection[Variable], rng: np.random.Generator
    ) -> DrawCounter:
        """Count forward draws of ``prior``, which must be normalised and have no Potentials."""
        rvs = prior.free_RVs
        # Independent variables are drawn in batches, which is far faster than one call a draw.
        if all(_is_independent(rv, rvs) for rv in rvs):

            def draw_columns(count: int) -> Iterable[Any]:
                batches = [change_dist_size(rv, count, expand=True) for rv in rvs]
                return pm.draw(batches, random_seed=rng, mode="FAST_COMPILE")
        else:
            sampler = PriorSampler(prior, rng)

            def draw_columns(count: int) -> Iterable[Any]:
                return zip(*sampler.draw(count), strict=True)

        def draw_forward(count: int) -> Draws:
            columns = zip(rvs, draw_columns(count), strict=True)
            return {rv.name: np.array([values]) for rv, values in columns if rv in variables}

        return cls(draw_forward, is_independent=True)

    def estimate_mass(
        self, hypothesis: Hypothesis, error: float, max_draws: int = _MAX_DRAWS
    ) -> Mass | None:
        """Return None if too few draws satisfy ``hypothesis`` to reach ``error``."""
        if hypothesis.has_equalities:
            return None
        tested: list[Bools] = []

        def count_hits(requested_count: int) -> Tally:
            tested.extend(_test_draws(hypothesis, draws) for draws in self._batches[len(tested) :])
            if (missing_count := requested_count - sum(map(np.size, tested))) > 0:
                self._batches.append(self._draw(missing_count))
                tested.append(_test_draws(hypothesis, self._batches[-1]))
            is_hit = np.concatenate(tested, axis=1)
            ess = (
                np.inf if self._is_independent else compute_ess(is_hit[..., None].astype(float))[0]
            )
            return Tally(int(is_hit.sum()), is_hit.size, min(ess, is_hit.size))

        if not self._batches:
            self._batches.append(self._draw(1))
        size = sum(values[0, 0].size for values in self._batches[0].values())
        max_draws = min(max_draws, _MAX_STORED_ELEMENTS // size)
        estimate = estimate_log_fraction(count_hits, error, max_draws)
        return None if estimate is None else Mass(estimate)


def _is_independent(rv: Variable, rvs: Collection[Variable]) -> bool:
    """Return whether ``rv`` is a plain tensor whose parameters include none of ``rvs``."""
    is_plain = isinstance(rv.owner.op, RandomVariable)
    return is_plain and set(rvs).isdisjoint(ancestors(rv.owner.inputs))


def _test_draws(hypothesis: Hypothesis, draws: Draws) -> Bools:
    """Return whether each draw satisfies ``hypothesis``, shaped (chain, draw)."""
    shape = draws[hypothesis.variables[0].name].shape[:2]
    values = {rv.name: np.concatenate(draws[rv.name]) for rv in hypothesis.variables}
    if hypothesis.partition:
        return hypothesis.partition.contains(values, shape[0] * shape[1]).reshape(shape)
    inputs = {rv: values[rv.name] for rv in hypothesis.variables}
    return evaluate_for_each(hypothesis.condition, inputs).reshape(shape)


class MassEstimator:
    """Estimates the masses of ``hypotheses`` under the density of ``model``, compiled once.

    ``name`` describes that density in messages. With ``is_normalized``, its integral is 1.
    """

    def __init__(
        self,
        name: str,
        model: pm.Model,
        hypotheses: Sequence[Hypothesis],
        rng: np.random.Generator,
        improper: Collection[Variable] = (),
        *,
        is_normalized: bool = False,
    ) -> None:
        self._name, self._model, self._rng = name, model, rng
        linear = {rv for item in hypotheses if item.partition for rv in item.variables}
        self._problem = problem = compile_problem(name, _untransform(model, linear), improper)
        self._log_normalizer = Estimate(0.0, 0.0) if is_normalized else None
        self._divergence_count = self._draw_count = 0
        self._counter = None
        if is_normalized:
            return
        integrand = build_integrand(name, problem)
        self._chains = chains = [
            integrand.create_chain(child, i) for i, child in enumerate(rng.spawn(CHAIN_COUNT))
        ]
        run_pilot(name, chains, problem.reduced, None, checks_convergence=True)
        self._integrand = replace(integrand, create_chain=lambda _, index: chains[index])
        self._variables = {rv for item in hypotheses for rv in item.variables}
        self._counter = DrawCounter(self._draw_from_chains, is_independent=False)

    def estimate_mass(self, hypothesis: Hypothesis, error: float) -> Mass:
        """Raise `InfeasibleError` if the density is zero wherever ``hypothesis`` holds."""
        region, partition = self._problem.region, hypothesis.partition
        transforms = region.model.rvs_to_transforms
        if any(transforms[rv] and rv not in region.natural for rv in hypothesis.variables):
            partition = None
        max_draws = _MAX_CHAIN_DRAWS if partition else _MAX_DRAWS
        if self._counter and (mass := self._counter.estimate_mass(hypothesis, error, max_draws)):
            rate = self._divergence_count / self._draw_count
            warn_of_divergences(self._name, rate, self._chains[0].kernel.manifold)
            return mass
        name = f"{self._name} under {hypothesis.name!r}"
        if partition:
            problems = list(_restrict_to_cells(self._problem, partition))
        else:
            model = add_potentials(self._model, {hypothesis.term.name: hypothesis.term})
            problems = [compile_problem(name, model)]
        if not problems:
            raise InfeasibleError("No alternative has a positive probability.")
        normalizer = self._estimate_log_normalizer(error / sqrt(2))
        error = sqrt(error**2 - normalizer.error**2)
        integrals = [
            self._estimate_log_integral(problem, build_integrand(name, problem), error)
            for problem in problems
        ]
        codimension = self._problem.reduced.dim - problems[0].reduced.dim
        return Mass(_add_exponentials(integrals) - normalizer, codimension)

    def _estimate_log_normalizer(self, error: float) -> Estimate:
        if self._log_normalizer is None or self._log_normalizer.error > error:
            self._log_normalizer = self._estimate_log_integral(
                self._problem, self._integrand, error
            )
        return self._log_normalizer

    def _estimate_log_integral(
        self, problem: Problem, integrand: Integrand, error: float
    ) -> Estimate:
        estimate = estimate_log_integrals([integrand], error, self._rng, progressbar=False)
        return estimate + compute_log_constant(problem)[0]

    def _draw_from_chains(self, count: int) -> Draws:
        runs = [chain.run(-(-count // CHAIN_COUNT)) for chain in self._chains]
        x = np.concatenate([draws for draws, _ in runs])
        self._divergence_count += sum(statistics["diverging"].sum() for _, statistics in runs)
        self._draw_count += len(x)
        region = self._problem.region
        mappings, parts = build_value_mappings(region), region.layout.split(x)
        inputs = {mappings["rvs_to_values"][rv]: parts[rv.name] for rv in region.variables}
        draws = {}
        for rv in self._variables:
            values = parts[rv.name].copy()
            if mappings["rvs_to_transforms"][rv] is not None:
                (graph,) = replace_rvs_by_values([rv], **mappings)
                values = evaluate_for_each(to_tensor(graph), inputs)
            draws[rv.name] = values.reshape(CHAIN_COUNT, -1, *values.shape[1:])
        return draws


def _untransform(model: pm.Model, variables: Collection[Variable]) -> pm.Model:
    """Return a model whose x has ``variables`` untransformed, if their supports are linear.

    A vacuous bound does that, as any linear constraint on a variable would.
    """
    terms = {
        f"({rv.name})": Relation(to_tensor(rv), pt.as_tensor(np.inf)).build_log_indicator().sum()
        for rv in model.free_RVs
        if rv in variables and model.rvs_to_transforms[rv] is not None
    }
    if terms:
        for slack in read_region(add_potentials(model, terms)).nonlinear:
            terms.pop(slack.name, None)
    return add_potentials(model, terms)


def _restrict_to_cells(problem: Problem, partition: Partition) -> Iterator[Problem]:
    """Yield the problem on each cell that has volume within the hull of the shared relations."""
    shared = problem.restrict(partition.shared)
    for cell in partition.cells:
        size = cell.form.size
        if size == 0:
            yield shared
            continue
        with suppress(InfeasibleError):
            slack = Slack("(alternative)", (None,), (range(size),), cell.form, False)
            restricted = shared.restrict([slack])
            if restricted.reduced.dim == shared.reduced.dim and _has_interior(restricted, cell):
                yield restricted


def _has_interior(problem: Problem, cell: Cell) -> bool:
    """Return whether the strict inequalities of ``cell`` hold at the centre of ``problem``."""
    reduced, rows = problem.reduced, cell.form.to_matrix(problem.region.layout)
    centre = reduced.postsolved_centre
    magnitudes = abs(rows) @ (abs(centre) + abs(reduced.postsolve_map) @ reduced.scale)
    is_positive = rows @ centre + cell.form.offset > CANCELLATION_TOLERANCE * magnitudes
    return bool(is_positive[cell.is_strict].all())


def _add_exponentials(estimates: Sequence[Estimate]) -> Estimate:
    """Return the log of the sum of the exponentials of independent ``estimates``."""
    values, errors = np.transpose([(estimate.value, estimate.error) for estimate in estimates])
    return Estimate(float(logsumexp(values)), float(np.linalg.norm(softmax(values) * errors)))
