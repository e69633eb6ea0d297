"""The cost of each public call, on a model that no default was tuned to."""

import io
import re
import signal
import warnings
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from matplotlib.figure import Figure
from scipy import sparse

import pymc_geodesic as pg
from benchmarks.isolation import Failure, run_isolated
from benchmarks.measure import measure_cpu_time
from benchmarks.polytopes import build_difference_matrix

Timing = tuple[str, list[float | str]]
"""A call's name, and the CPU seconds of its first and second runs, or why one has none."""

_DOSE_COUNT = 5
_WALL_TIMEOUT = 900
_SEEDED = {"random_seed": 1, "progressbar": False}
_SHORT_RUN = {"draws": 100, "tune": 100, "chains": 4, **_SEEDED}
_SAMPLE_OPTIONS = {"cores": 1, "compute_convergence_checks": False, **_SHORT_RUN}


class _Call:
    """A function and its arguments, among which another `_Call` stands for its result."""

    def __init__(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        self._function, self._args, self._kwargs = function, args, kwargs

    def bind(self) -> Callable[[], Any]:
        """Run the calls among the arguments, so that the returned function does not."""
        kwargs = {name: _resolve(value) for name, value in self._kwargs.items()}
        return partial(self._function, *map(_resolve, self._args), **kwargs)

    @cached_property
    def result(self) -> Any:
        return self.bind()()


def _resolve(argument: Any) -> Any:
    return argument.result if isinstance(argument, _Call) else argument


def time_calls(size: int, pattern: str, time_limit: float) -> Iterator[Timing]:
    """Time each call that matches ``pattern`` in a fork, with ``time_limit`` CPU seconds a run."""
    warnings.simplefilter("ignore")
    site_count = max(size // _DOSE_COUNT, 1)
    for list_calls in (_list_polytope_calls, _list_model_calls, _list_gaussian_calls):
        for name, call in list_calls(site_count).items():
            if re.search(pattern, name):
                work = partial(_time_twice, call.bind(), time_limit)
                results = run_isolated(work, timeout=_WALL_TIMEOUT, spawn=False)
                yield name, [_describe_failure(result, time_limit) for result in results]


def _time_twice(call: Callable[[], Any], time_limit: float) -> Iterator[float]:
    for _ in range(2):
        # By default this timer's signal ends the process, even inside compiled code.
        signal.setitimer(signal.ITIMER_PROF, time_limit)
        yield measure_cpu_time(call)[1]


def _describe_failure(result: float | Failure, time_limit: float) -> float | str:
    if not isinstance(result, Failure):
        return result
    if result.reason.endswith(f"exit code {-signal.SIGPROF}"):
        return f"over {time_limit:g}"
    return f"raises `{result.reason.partition(':')[0]}`"


def _build_inequalities(site_count: int) -> tuple[sparse.csr_array, np.ndarray]:
    """Return the rows of `_relate_responses`, without its bounds."""
    increments = sparse.kron(sparse.eye_array(site_count), build_difference_matrix(_DOSE_COUNT))
    neighbours = sparse.csr_array(np.diff(np.eye(site_count), axis=0))
    total_changes = sparse.kron(neighbours, np.ones((1, _DOSE_COUNT)))
    A_ub = sparse.vstack([-increments, total_changes, -total_changes], format="csr")
    return A_ub, np.repeat([0, 1], [increments.shape[0], 2 * total_changes.shape[0]])


def _relate_responses(x: Any) -> list[Any]:
    """Make each site's response rise with the dose, and its total resemble its neighbour's."""
    relations = [x >= 0, x <= 1, pt.diff(x, axis=1) >= 0]
    if x.type.shape[0] > 1:
        relations.append(abs(pt.diff(x.sum(axis=1))) <= 1)
    return relations


def _build_model(site_count: int, *, is_constrained: bool = True) -> pm.Model:
    rng, shape = np.random.default_rng(0), (site_count, _DOSE_COUNT)
    with pm.Model() as model:
        x = pm.Normal("x", 0.5, 0.5, shape=shape)
        if is_constrained:
            pg.constrain("constraints", *_relate_responses(x))
        pm.StudentT(
            "y", 5, mu=x, sigma=0.1, observed=rng.normal(np.linspace(0.1, 0.9, 5), 0.1, shape)
        )
    return model


def _build_pathway(reaction_count: int) -> Any:
    """Build a cobra model in which two parallel reactions make each metabolite from the last."""
    import cobra

    model = cobra.Model()
    metabolites = [cobra.Metabolite(f"m{index}") for index in range((reaction_count - 1) // 2)]
    reactions = [cobra.Reaction(f"r{index}", upper_bound=10) for index in range(reaction_count)]
    for index, reaction in enumerate(reactions):
        stoichiometry = {index // 2 - 1: -1, index // 2: 1}.items()
        reaction.add_metabolites(
            {metabolites[row]: sign for row, sign in stoichiometry if 0 <= row < len(metabolites)}
        )
    model.add_reactions(reactions)
    return model


def _list_polytope_calls(site_count: int) -> dict[str, _Call]:
    size, Polytope = site_count * _DOSE_COUNT, pg.Polytope
    polytope = _Call(Polytope, *_build_inequalities(site_count), lb=0, ub=1)
    trace = _Call(Polytope.sample, polytope, **_SAMPLE_OPTIONS | {"tune": None})
    x = _Call(lambda polytope: np.tile(polytope.centre, (400, 1)), polytope)
    points = np.random.default_rng(0).normal(size=(size, 3))
    points /= np.linalg.norm(points, axis=1, keepdims=True)
    return {
        "`Polytope(...)`": polytope,
        "`Polytope.sample`": trace,
        "`Polytope.ranges`": _Call(Polytope.ranges, polytope, progressbar=False),
        "`Polytope.contains`": _Call(Polytope.contains, polytope, x),
        "`Polytope.slacks`": _Call(Polytope.slacks, polytope, x),
        "`Polytope.log_volume`": _Call(Polytope.log_volume, polytope, **_SEEDED),
        "`Polytope.from_vertices`, on a sphere": _Call(Polytope.from_vertices, points),
        "`Polytope.from_cobra`, a pathway": _Call(Polytope.from_cobra, _Call(_build_pathway, size)),
    }


def _list_model_calls(site_count: int) -> dict[str, _Call]:
    model = _Call(_build_model, site_count)
    free_model = _Call(_build_model, site_count, is_constrained=False)
    step = _Call(pg.GeodesicWalk, model=model)
    idata = _Call(pm.sample, step=step, model=model, **_SAMPLE_OPTIONS)
    hypotheses = {"rising": lambda p: pt.diff(p["x"][0]) >= 0}
    return {
        "`constrain`, with its model": model,
        "`GeodesicWalk()`": step,
        "`pm.sample`": idata,
        "`slacks`": _Call(pg.slacks, idata, model),
        "`summary`": _Call(pg.summary, idata, model),
        "`pressed_constraints`": _Call(pg.pressed_constraints, idata, model),
        "`event_probability`": _Call(
            pg.event_probability, idata, lambda p: p["x"][..., 0, 0] > 0.1
        ),
        "`plot_polytope`, saved": _Call(_save_plot, idata, model),
        "`sample_prior_predictive`": _Call(pg.sample_prior_predictive, 400, model, **_SEEDED),
        "`find_MAP`": _Call(pg.find_MAP, model, **_SEEDED),
        "`unconstrain`": _Call(pg.unconstrain, model),
        "`log_prior_probability`": _Call(pg.log_prior_probability, model, **_SEEDED),
        "`log_evidence`": _Call(pg.log_evidence, idata, model, **_SEEDED),
        "`log_bayes_factor`": _Call(pg.log_bayes_factor, idata, model, **_SEEDED),
        "`compare_hypotheses`, on one site": _Call(
            pg.compare_hypotheses, hypotheses, free_model, **_SEEDED
        ),
        "`compare_with_nuts`": _Call(pg.compare_with_nuts, model, **_SHORT_RUN),
    }


def _list_gaussian_calls(site_count: int) -> dict[str, _Call]:
    """Each site is one Gaussian vector, or one observation of a probit."""
    rng, doses = np.random.default_rng(0), np.arange(_DOSE_COUNT)
    mean, cov = rng.normal(size=(site_count, _DOSE_COUNT)), 0.6 ** abs(doses - doses[:, None])

    def evaluate(build_graph: Callable[[Any], Any]) -> Any:
        symbol = pt.tensor(shape=mean.shape)
        return build_graph(symbol).eval({symbol: mean})

    return {
        "`compute_mvn_log_probability`, evaluated": _Call(
            evaluate, partial(pg.compute_mvn_log_probability, cov=cov, lower=0)
        ),
        "`TruncatedMvNormal`, by `pm.draw`": _Call(
            lambda: pm.draw(pg.TruncatedMvNormal.dist(mean, cov, lower=0), 400, random_seed=1)
        ),
        "`MultivariateProbit`, log-density": _Call(
            evaluate, lambda mu: pm.logp(pg.MultivariateProbit.dist(mu, cov), 1 * (mean > 0))
        ),
        "`MultinomialProbit`, log-density": _Call(
            evaluate, lambda mu: pm.logp(pg.MultinomialProbit.dist(mu, cov), mean.argmax(axis=1))
        ),
    }


def _save_plot(idata: Any, model: pm.Model) -> None:
    figure = Figure()
    pg.plot_polytope(idata, model, x="x[0, 0]", y="x[0, 1]", ax=figure.subplots())
    figure.savefig(io.BytesIO())
