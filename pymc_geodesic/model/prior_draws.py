"""Draw from a restricted prior by rejection, or by MCMC if the acceptance rate is too low."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pymc_geodesic.common.errors import TooCoupledError
from pymc_geodesic.jit.threads import limit_blas_threads
from pymc_geodesic.model.constraints.relations import Requirement, find_term_requirements
from pymc_geodesic.model.constraints.supports import SupportError, build_support_relations
from pymc_geodesic.model.density.coordinates import build_evaluator
from pymc_geodesic.model.graph.forward import ForwardFunction
from pymc_geodesic.model.graph.linearity import NonlinearError
from pymc_geodesic.model.prior_model import find_improper_variables, find_narrowed_variables
from pymc_geodesic.model.prior_rewrites import merge_linear_constraints, noncenter_prior
from pymc_geodesic.model.problem import Problem
from pymc_geodesic.model.step import GeodesicWalk
from pymc_geodesic.sampling.convergence import assess_convergence
from pymc_geodesic.sampling.feasibility import Feasibility

# Rejection may use this many proposals in total or this many per draw, whichever is more.
_MAX_PROPOSALS, _MAX_PROPOSALS_PER_DRAW = 200_000, 50
_CHAINS = 4
# This applies to the minimum ESS over the coordinates, which is well below the typical ESS.
_MIN_ESS_FRACTION = 0.15
_SINGLE_DRAW_PROPOSALS, _SINGLE_DRAW_TUNE, _SINGLE_DRAW_THIN = 1000, 100, 30
"""The proposals for a single draw cost about as much as a chain of this warm-up and length."""
_MAX_FAILURES = 10
"""Rejection is disabled after it fails for this many consecutive single draws."""

Row = Sequence[Any]
"""A value for each free variable."""


class PriorSampler:
    """Draws the free variables of ``prior``.

    Rejection is tried only if ``has_only_constraints``, which means that each Potential is 0 or −∞.
    """

    def __init__(
        self, prior: pm.Model, rng: np.random.Generator, *, has_only_constraints: bool = True
    ) -> None:
        prior = merge_linear_constraints(prior) if has_only_constraints else prior
        self._prior, self._rng, self._failure_count = prior, rng, 0
        is_feasible = _build_feasibility_test(prior) if has_only_constraints else None
        self._propose = None
        if is_feasible is not None:
            self._propose = ForwardFunction([], [*prior.free_RVs, is_feasible], rng)

    def draw(self, count: int) -> list[Row]:
        """Return ``count`` draws, preferring rejection, which is exact even for a funnel."""
        if not self._prior.free_RVs:
            return [()] * count
        proposals_per_draw = max(_MAX_PROPOSALS // max(count, 100), _MAX_PROPOSALS_PER_DRAW)
        rows: list[Row] = []
        proposal_count = 0
        while self._propose and len(rows) < count:
            *row, is_feasible = self._propose()
            rows += [row] * bool(is_feasible)
            proposal_count += 1
            if len(rows) < count and proposal_count > proposals_per_draw * (len(rows) + 5):
                self._propose = None
        return rows if len(rows) == count else self._draw_by_mcmc(count)

    def count_feasible(self, proposal_count: int) -> int:
        """Count the feasible draws among ``proposal_count``, or return 0 without rejection."""
        return sum(bool(self._propose()[-1]) for _ in range(proposal_count)) if self._propose else 0

    def draw_one(self) -> Row:
        """Return one draw. The data may change between calls, so no chain is reused."""
        if self._propose and self._failure_count < _MAX_FAILURES:
            for _ in range(_SINGLE_DRAW_PROPOSALS):
                *row, is_feasible = self._propose()
                if is_feasible:
                    self._failure_count = 0
                    return row
            self._failure_count += 1
        problem, evaluate_variables = self._problem
        problem.sync_values()
        with limit_blas_threads():
            chain = problem.create_chain(self._rng, _SINGLE_DRAW_TUNE, searches_components=False)
            draws, _ = chain.warm_up(_SINGLE_DRAW_TUNE).run(1, _SINGLE_DRAW_THIN)
        Feasibility(problem.region.constraints, problem.reduced).require_feasible(draws)
        return evaluate_variables(draws[0])

    @cached_property
    def _problem(self) -> tuple[Problem, Any]:
        if discrete := [value.name for value in self._prior.discrete_value_vars]:
            raise ValueError(
                f"Cannot resample the discrete variables {discrete}, since too few proposals "
                "satisfy the constraints. Keep them in the trace, or add the new groups before "
                "`pm.sample`."
            )
        problem = Problem(self._prior)
        return problem, build_evaluator(problem.region, self._prior.free_RVs)

    @cached_property
    def _sample_options(self) -> dict[str, Any]:
        """The ``model`` and the ``step`` for ``pm.sample``."""
        prior = self._prior
        if not prior.continuous_value_vars:
            return {"model": prior}
        # In the non-centred variables, the constraints may be too many or nonsmooth.
        with suppress(NonlinearError, TooCoupledError):
            return {"model": (model := noncenter_prior(prior)), "step": GeodesicWalk(model=model)}
        return {"model": prior, "step": GeodesicWalk(model=prior)}

    def _draw_by_mcmc(self, count: int) -> list[Row]:
        """Thin short chains if they mix, and otherwise long ones with PyMC's convergence checks."""
        for tune, thin, is_last in ((300, 2, False), (1000, 10, True)):
            draws_per_chain = thin * max(-(-count // _CHAINS), 125)
            idata = pm.sample(
                draws_per_chain,
                tune=tune,
                chains=_CHAINS,
                cores=1,
                random_seed=self._rng.integers(2**30),
                progressbar=False,
                compute_convergence_checks=is_last,
                **self._sample_options,
            )
            chains = [idata.posterior[rv.name].values for rv in self._prior.free_RVs]
            if is_last or _has_mixed(chains, idata.sample_stats.get("diverging", False)):
                break
        indices = np.linspace(0, draws_per_chain * _CHAINS - 1, count).astype(int)
        return list(zip(*(np.concatenate(values)[indices] for values in chains), strict=True))


def _build_feasibility_test(prior: pm.Model) -> Variable | None:
    """Return a graph for whether a forward draw is feasible, or None if rejection is impossible."""
    requirements = [
        requirement for term in prior.potentials for requirement in find_term_requirements(term)
    ]
    if find_improper_variables(prior) or any(map(_has_measure_zero, requirements)):
        return None
    try:
        supports = [
            part
            for rv in find_narrowed_variables(prior)
            for part in build_support_relations(rv, prior)
        ]
    except SupportError:
        return None
    # Forward draws may already satisfy an equality of the support, such as a Dirichlet's sum.
    support_tests = [
        pt.eq(part.build_log_indicator().sum(), 0) if part.is_equality else part.build_condition()
        for part in supports
    ]
    return pt.all(
        [
            np.array(True),
            *support_tests,
            *(requirement.build_condition() for requirement in requirements),
        ]
    )


def _has_measure_zero(requirement: Requirement) -> bool:
    relation = requirement.relation
    if relation is None or not relation.is_equality:
        return False
    return any(side.dtype.startswith("float") for side in (relation.left, relation.right))


def _has_mixed(chains: list[Any], diverging: Any) -> bool:
    columns = [values.reshape(*values.shape[:2], -1) for values in chains]
    draws = np.concatenate(columns, axis=-1, dtype=np.float64)
    min_ess = _MIN_ESS_FRACTION * _CHAINS * draws.shape[1]
    return not np.any(diverging) and assess_convergence(draws).ess >= min_ess
