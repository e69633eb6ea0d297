"""`find_MAP`: the mode of a constrained model."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.blocking import PointType
from pymc.initial_point import make_initial_point_fn
from pytensor.graph.basic import Variable

from pymc_geodesic.adaptation.jumps import Nonconvexity, estimate_jumps
from pymc_geodesic.adaptation.mass_matrix import (
    adapt_metric_locally,
    estimate_from_probes,
    move_to_typical_set,
)
from pymc_geodesic.common.arrays import Floats
from pymc_geodesic.common.errors import InfeasibleError, NoValidPointError, UnboundedError
from pymc_geodesic.common.progress import report_progress
from pymc_geodesic.geometry.manifold import Manifold
from pymc_geodesic.jit.threads import limit_blas_threads
from pymc_geodesic.kernels.jumps import JumpSampler
from pymc_geodesic.metrics.parameters import MetricParameters
from pymc_geodesic.model.constraints.branching import Clause, find_violated_clause
from pymc_geodesic.model.constraints.reading import read_region
from pymc_geodesic.model.constraints.region import Region
from pymc_geodesic.model.constraints.relations import find_condition_requirements
from pymc_geodesic.model.density.coordinates import build_evaluator
from pymc_geodesic.model.density.terms import build_natural_terms
from pymc_geodesic.model.graph.evaluation import evaluate_graph
from pymc_geodesic.model.graph.restate import restate_model
from pymc_geodesic.model.graph.traversal import lower_xtensors, to_tensor
from pymc_geodesic.model.libraries.bambi import build_reported_tensors
from pymc_geodesic.model.libraries.models import get_pymc_model, is_from_package
from pymc_geodesic.model.problem import Problem
from pymc_geodesic.model.relaxation import relax_absolute_values
from pymc_geodesic.optimization.central_path import NoModeError, find_mode
from pymc_geodesic.sampling.feasibility import Feasibility

_GREEDY_SWEEPS = 30
"""Enough to attempt every reflection across a gap many times."""
_MAX_BRANCHES = 100
"""Each one is a model that must be compiled and optimised."""


class _Branch(NamedTuple):
    """The mode under the comparisons `literals`, in place of the conditions."""

    log_density: float
    literals: Clause
    values: dict[str, Any]
    point: dict[Variable, Any]


def find_MAP(
    model: Any = None,
    *,
    start: Mapping[str, Any] | None = None,
    include_transformed: bool = True,
    random_seed: Any = 0,
    progressbar: bool = True,
) -> dict[str, Any]:
    """Find the mode of the posterior within the constraints, which may lie on their boundary.

    As in ``pm.find_MAP``, it is the mode in the variables' natural units. The search is local,
    but without ``start`` it is repeated in each connected component that is found. Alternatives
    are searched by branch and bound.

    Parameters
    ----------
    model : pymc.Model, bambi.Model or pymc-marketing model, optional
        By default, the model on the context stack.
    start : mapping of str to array_like, optional
        Initial values by name. They are moved inside the set if need be.
    include_transformed : bool, default True
        Whether to return the transformed values too, such as ``sigma_log__``.
    random_seed : int or numpy.random.Generator, default 0
        The seed for the initial values of the variables that are not in ``start``.
    progressbar : bool, default True
        Whether to show a line of progress if the call takes long.

    Returns
    -------
    dict of str to numpy.ndarray
        The value of each free variable and Deterministic.

    Raises
    ------
    ValueError
        If the model has a discrete variable, or a term with no gradient, or a constraint with no
        gradient that excludes the mode of the rest of the model.
    RuntimeError
        If the search does not converge, as when the density is unbounded.

    Examples
    --------
    >>> with pm.Model():
    ...     constrain("nonnegative", pm.Normal("x", -1, 1) >= 0)
    ...     mode = find_MAP()
    >>> float(mode["x"])
    0.0
    """
    root = get_pymc_model(model).root
    if discrete := [value.name for value in root.discrete_value_vars]:
        raise ValueError(
            f"find_MAP cannot optimise the discrete variables {discrete}. Fix them with `pm.do`, "
            "or marginalise them."
        )
    if not root.free_RVs:
        raise ValueError("The model has no free variable to optimise.")
    if unknown := set(start or ()) - {v.name for v in root.free_RVs + root.value_vars}:
        raise ValueError(f"`start` names {sorted(unknown)}, which are not free variables.")
    rng = np.random.default_rng(random_seed)
    outputs = {variable.name: variable for variable in root.free_RVs + root.deterministics}
    if is_from_package("bambi", model):
        outputs |= build_reported_tensors(model)
    with report_progress("Finding the mode", progressbar):
        solve = partial(_find_smooth_mode, outputs=outputs, start=start, rng=rng)
        region = read_region(root)
        values = _branch_and_bound(region, solve) if region.conditions else solve(region)
    transformed = [value.name for value in root.value_vars if include_transformed]
    return {name: values[name] for name in [*transformed, *outputs]}


def _branch_and_bound(region: Region, solve: Callable[[Region], dict[str, Any]]) -> dict[str, Any]:
    """Call ``solve`` without the conditions, and then with comparisons that they require.

    A branch's mode bounds that of every branch that refines it, so the first feasible one is best.
    """
    model, terms = region.model, region.build_residual_potentials()
    conditions = []
    for potential, proven in region.proven.items():
        conditions += [(potential.name, part) for part in proven if part.is_condition]
        indicators = [part.build_log_indicator() for part in proven if not part.is_condition]
        terms[potential.name] = pt.add(terms[potential.name].sum(), *indicators)
    variables = {*model.basic_RVs, *model.deterministics, *model.data_vars}
    observed = [to_tensor(model.rvs_to_values[rv]) for rv in model.observed_RVs]
    data = dict(zip(model.observed_RVs, evaluate_graph(lower_xtensors(observed)), strict=True))
    (density,) = lower_xtensors(
        [pt.add(pt.zeros(()), *build_natural_terms(region).values())], model.basic_RVs
    )
    pending: list[tuple[str, Clause]] = [(conditions[0][0], ())]
    branches: list[_Branch] = []
    branch_count = 0
    while True:
        for name, literals in pending:
            refusal = f"find_MAP cannot optimise under constraint {name!r}"
            if (branch_count := branch_count + 1) > _MAX_BRANCHES:
                raise ValueError(f"{refusal}: its alternatives need over {_MAX_BRANCHES} branches.")
            with suppress(InfeasibleError, NoValidPointError):
                branch_terms = terms | {f"{name}.branch": _build_branch_term(literals)}
                branch_region = read_region(restate_model(model, variables, branch_terms))
                if branch_region.conditions:
                    raise ValueError(
                        f"{refusal}: it has no gradient, and excludes the mode that the "
                        f"model has without it. Restate it with smooth functions."
                    )
                try:
                    values = solve(branch_region)
                except (NoModeError, UnboundedError) as error:
                    raise ValueError(
                        f"{refusal}: it has no barrier, and the model has no mode without it. "
                        f"{error}"
                    ) from None
                point = data | {rv: values[rv.name] for rv in model.free_RVs}
                branches.append(
                    _Branch(evaluate_graph([density], point)[0], literals, values, point)
                )
        if not branches:
            raise NoValidPointError(
                f"{refusal}: no alternative has a feasible point with a finite density."
            )
        branches.sort(key=attrgetter("log_density"))
        best = branches.pop()
        for name, requirement in conditions:
            if (clause := find_violated_clause(requirement, best.point, best.literals)) is not None:
                pending = [(name, (*best.literals, literal)) for literal in clause]
                break
        else:
            return best.values


def _build_branch_term(literals: Clause) -> Variable:
    terms = [pt.zeros(())]
    for literal in literals:
        (part,) = find_condition_requirements(literal.build_condition(), True)
        terms.append((part.relation or part).build_log_indicator().sum())
    return pt.add(*terms)


def _find_smooth_mode(
    region: Region,
    outputs: dict[str, Variable],
    start: Mapping[str, Any] | None,
    rng: np.random.Generator,
) -> dict[str, Any]:
    """Return ``outputs`` and the transformed values at the mode of a region without conditions."""
    if relaxation := relax_absolute_values(region):
        with suppress(NoModeError, ValueError):
            checked_outputs = outputs | {"": relaxation.is_exact}
            values = _evaluate_at_mode(relaxation.model, checked_outputs, start, rng)
            if values.pop(""):
                return values
    return _evaluate_at_mode(region.model, outputs, start, rng)


def _evaluate_at_mode(
    model: pm.Model,
    outputs: dict[str, Variable],
    start: Mapping[str, Any] | None,
    rng: np.random.Generator,
) -> dict[str, Any]:
    problem, point = Problem(model, jacobian=False), None
    if start:
        point = make_initial_point_fn(model=model, overrides=dict(start), jitter_rvs=set())(0)
    with limit_blas_threads(), np.errstate(all="ignore"):
        x = _find_best_mode(problem, point, rng)
    values = build_evaluator(problem.region, list(outputs.values()))(x)
    transformed: PointType = {}
    problem.coordinates.write(x.copy(), transformed)
    return transformed | {name: np.array(v) for name, v in zip(outputs, values, strict=True)}


def _find_best_mode(problem: Problem, point: PointType | None, rng: np.random.Generator) -> Floats:
    factory = problem.build_factory()
    if factory.density and not factory.density.has_gradient:
        raise ValueError("find_MAP needs the gradient of every term of the log-density.")
    # A start that the user chose also chooses the component.
    nonconvexity = problem.nonconvexity if point is None else None
    starts: list[Floats | None] = [None]
    if nonconvexity and (components := problem.find_components(rng)):
        starts += components.starts[: components.component_count]
    feasibility = Feasibility(problem.region.constraints, problem.reduced)
    modes, errors = [], []
    for x in starts:
        try:
            manifold = problem.initialize(factory, rng, point, x)
            forms = np.array(_find_local_mode(manifold, nonconvexity, rng))
        except (NoModeError, NoValidPointError) as error:
            errors.append(error)
            continue
        is_feasible = feasibility.find_violations(forms) < 0
        mode = forms[is_feasible.argmax() if is_feasible.any() else -1]
        modes.append((manifold.compute_log_density(manifold.position), mode))
    if not modes:
        raise errors[0]
    return max(modes, key=itemgetter(0))[1]


def _find_local_mode(
    manifold: Manifold, nonconvexity: Nonconvexity | None, rng: np.random.Generator
) -> list[Floats]:
    """Follow the central path from the manifold's position, and return what `find_mode` does."""

    def estimate_metric() -> MetricParameters:
        estimate_cost = manifold.planner.estimate_linear_algebra_cost
        return estimate_from_probes(manifold, rng, lambda rank: 1 + estimate_cost(rank))

    if manifold.space.dim == 0:
        return [manifold.x]
    if manifold.density:
        adapt_metric_locally(manifold, rng)
        move_to_typical_set(manifold, rng)
    if nonconvexity and (table := estimate_jumps(manifold, nonconvexity, manifold.x, rng)):
        JumpSampler(manifold, table).run_sweeps(rng, _GREEDY_SWEEPS, is_greedy=True)
    return find_mode(manifold, estimate_metric)
