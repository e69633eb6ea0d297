"""`GeodesicWalk`, the PyMC step method."""

import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import numpy as np
import pymc as pm
from pymc.blocking import PointType, StatsType
from pymc.step_methods.compound import BlockedStep, Competence, StepMethodState
from pymc.step_methods.state import dataclass_state
from pymc.util import get_random_generator, get_value_vars_from_user_vars
from pytensor.graph.basic import Variable

from pymc_geodesic.common.errors import NoValidPointError
from pymc_geodesic.common.progress import report_progress
from pymc_geodesic.compat.selection import get_selection, has_dedicated_step
from pymc_geodesic.jit.threads import limit_blas_threads
from pymc_geodesic.model import statistics
from pymc_geodesic.model.constraints.distribution import is_polytope_uniform
from pymc_geodesic.model.constraints.reading import has_declared_constraints
from pymc_geodesic.model.problem import Problem
from pymc_geodesic.model.queue import DrawQueue, serialize_values
from pymc_geodesic.reference import chebyshev_flow
from pymc_geodesic.sampling.chain import Chain
from pymc_geodesic.sampling.feasibility import Feasibility
from pymc_geodesic.sampling.geodesic_factory import Settings

_log = logging.getLogger("pymc.geodesic")

_LINEAR_TUNE = 400
"""The default warm-up draws under linear constraints. Other models keep PyMC's 1,000."""


@dataclass_state
class GeodesicWalkState(StepMethodState):
    tune: bool
    divergences: int
    chain_state: Any


class GeodesicWalk(BlockedStep):
    """Sample a model with constraints by a walk along geodesics of their barrier.

    The constraints are read from the model: from `constrain`, from `PolytopeUniform`, from
    Potentials that are 0 or −∞ by a smooth condition, and from the supports of the variables in
    those. Warm-up adapts the metric, the step size and the trajectory length. By default it has
    400 draws if the constraints are linear, and otherwise 1,000.

    Parameters
    ----------
    vars
        The variables to sample; by default all the continuous ones, except those for which
        another step method is ideal, such as BART.
    move
        ``"geodesic"`` is the barrier walk. ``"billiard"`` has a constant metric and reflects at the
        constraints, which must be linear. ``"auto"`` keeps the barrier walk unless warm-up counts
        at most half as much work for the billiard, and the density is finite and positive at every
        constraint. The sample statistic ``billiard`` records which one made each draw. The options
        ``legs``, ``step_size``, ``learn_metric`` and ``integrator`` select the barrier walk.
    target_accept
        The mean acceptance probability that warm-up targets. Raise it if there are divergences.
    legs
        The number of integration steps in each draw. By default it is adapted; 1 gives the walk of
        Lee and Vempala.
    max_legs
        The maximum number of integration steps in a trajectory. A draw consists of two or more
        trajectories, unless ``legs`` is given.
    step_size
        The size of an integration step. By default it is adapted.
    learn_metric
        Whether to adapt the metric. False keeps the paper's metric, the Hessian of the unweighted
        log barrier, which is slow on most posteriors.
    integrator
        ``"chebyshev"`` solves each geodesic by the paper's collocation, which is far slower.
    backend
        ``"dense"`` or ``"sparse"`` linear algebra; by default whichever should be cheaper.
    model
        By default, the model on the context stack.
    rng
        The random generator for direct calls of `step`; ``pm.sample`` sets its own.
    initial_point, compile_kwargs, blocked
        Passed by ``pm.sample``. The density is always compiled with Numba.

    Raises
    ------
    InfeasibleError
        If no point satisfies all the constraints.
    UnboundedError
        If the posterior is improper because its density is constant along a feasible ray.
    ValueError
        If an option is invalid, or ``vars`` has a discrete variable or no continuous one.

    Examples
    --------
    ``pm.sample`` selects this step method for a model that uses `constrain`. Create it explicitly
    to set its options, or if the constraints are written as Potentials.

    >>> import pymc as pm
    >>> import pytensor.tensor as pt
    >>> from pymc_geodesic import GeodesicWalk, constrain
    >>> with pm.Model():
    ...     beta = pm.Normal("beta", shape=3)
    ...     potential = constrain("increasing", pt.diff(beta) >= 0)
    ...     idata = pm.sample(step=GeodesicWalk(target_accept=0.9), progressbar=False)
    """

    name = "geodesic_walk"
    default_blocked = True
    stats_dtypes_shapes = statistics.declare_statistics(prefix="")
    _state_class = GeodesicWalkState
    _chain: Chain | None

    def __init__(
        self,
        vars: Variable | Sequence[Variable] | None = None,
        *,
        move: Literal["auto", "geodesic", "billiard"] = "auto",
        target_accept: float = 0.8,
        legs: int | None = None,
        max_legs: int = 1024,
        step_size: float | None = None,
        learn_metric: bool = True,
        integrator: Literal["lobatto", "chebyshev"] = "lobatto",
        backend: Literal["auto", "dense", "sparse"] = "auto",
        model: pm.Model | None = None,
        rng: Any = None,
        initial_point: PointType | None = None,
        compile_kwargs: dict[str, Any] | None = None,
        blocked: bool = True,
    ) -> None:
        model = pm.modelcontext(model)
        if integrator not in ("lobatto", "chebyshev"):
            raise ValueError(f'integrator must be "lobatto" or "chebyshev", not {integrator!r}.')
        self.settings = Settings(
            target_accept=target_accept,
            legs=legs,
            max_legs=max_legs,
            backend=backend,
            step_size=step_size,
            learn_metric=learn_metric,
            flow=chebyshev_flow if integrator == "chebyshev" else None,
            move=move,
        )
        self._default_target_accept = target_accept
        self.vars = _resolve_value_variables(vars, model)
        variables = [model.values_to_rvs[value] for value in self.vars]
        self.problem = Problem(model, variables)
        if self.problem.region.nonlinear and integrator == "chebyshev":
            raise ValueError(
                'integrator="chebyshev" supports only linear constraints, and the model has '
                'nonlinear ones. Pass integrator="lobatto".'
            )
        if move == "billiard":
            self.problem.build_factory(self.settings).resolve_move()
        if not (self.problem.region.nonlinear or self.problem.region.conditions):
            self.default_tune_steps = _LINEAR_TUNE
        self._sampled_names = [value.name for value in self.vars]
        self._conditioned_names = [
            value.name for value in model.value_vars if value not in self.vars
        ]
        self._prefix, self._is_only_step = "", False
        self._process_id: int | None = os.getpid()
        self._is_compiled = False
        self._reset_state(get_random_generator(rng), None)

    @report_progress("Compiling the model")
    def precompile(self, initial_point: PointType | None = None) -> None:
        """Compile the kernel, by one warm-up draw and one tuned draw from ``initial_point``.

        ``pm.sample`` calls this before it starts worker processes, so that they need not compile.
        The first call discards any chain in progress, and later calls do nothing.
        """
        if self._is_compiled:
            return
        rng = self.rng
        self.problem.sync_with_model()
        self._reset_state(np.random.default_rng(0), None)
        try:
            point = initial_point or self.problem.default_point
            chain = self._create_chain(point, searches_components=False)
        except NoValidPointError as error:
            # This search is random and local. Each chain runs its own, and raises if that fails.
            _log.debug(f"GeodesicWalk found no initial point to precompile from. {error}")
        else:
            self._queue.fill(self.problem, chain, 1, None)
            chain.stop_tuning()
            self._queue.fill(self.problem, chain, 1, self._feasibility.require_feasible)
            self._is_compiled = True
        finally:
            self._reset_state(rng, None)

    def setup_chain(self, rng: Any, tune: int | None, draws: int = 0) -> None:
        """Reset the state for a new chain. ``tune`` is None if the warm-up length is unknown."""
        if self._process_id not in (None, os.getpid()):
            # PyMC does not limit the BLAS threads of a forked worker. This limit is permanent.
            limit_blas_threads()
        self.problem.sync_with_model()
        self._reset_state(np.random.default_rng(rng), tune)

    def _reset_state(self, rng: np.random.Generator, tune: int | None) -> None:
        self.rng, self.tune, self.divergences = rng, True, 0
        self._tune_length, self._draw_count = tune, 0
        self._queue = DrawQueue()
        self._chain = None
        # A snapshot to resume from. A chain holds pointers, so each process builds its own.
        self._snapshot: Any = None
        # The sampled and the conditioned values of the last point, to detect external changes.
        self._sampled_bytes: list[bytes] = []
        self._conditioned_bytes: list[bytes] = []

    def step(self, point: PointType) -> tuple[PointType, StatsType]:
        """Return the next draw after ``point``, and its statistics."""
        if not self._queue.pending or self._has_moved(point):
            self._fill_queue(point)
        values, self._sampled_bytes, stats = self._queue.pending.pop()
        self._draw_count += 1
        if stats["diverging"] and not self.tune:
            self._count_divergence()
        stats["divergences"] = self.divergences
        if self._prefix:
            stats = {self._prefix + name: value for name, value in stats.items()}
        return point | values, [stats]

    def _fill_queue(self, point: PointType) -> None:
        chain = self._sync_chain(point)
        if not self.tune and chain.stop_tuning():
            self.problem.check_precision(chain.kernel.manifold)
        # A batch must equal draws made one at a time, so it cannot span the end of warm-up.
        max_count = max((self._tune_length or 0) - self._draw_count, 1) if self.tune else np.inf
        check_draws = None if self.tune else self._feasibility.require_feasible
        self._queue.fill(self.problem, chain, max_count if self._is_only_step else 1, check_draws)

    def stop_tuning(self) -> None:
        if self.tune:
            self._queue.pending.clear()
        self.tune = False

    def ensure_feasible(self, point: PointType) -> PointType:
        """Replace a chain's initial ``point`` by a feasible one. Return later points unchanged."""
        if not self._sampled_bytes:
            chain = self._sync_chain(point)
            values: PointType = {}
            self.problem.coordinates.write(chain.kernel.manifold.x, values)
            point, self._sampled_bytes = point | values, serialize_values(values)
        return point

    def _has_moved(self, point: PointType) -> bool:
        return self._sampled_bytes != [point[name].tobytes() for name in self._sampled_names]

    def _sync_chain(self, point: PointType) -> Chain:
        """Return the chain, after creating it or moving it to ``point`` if necessary."""
        chain = self._chain
        if chain is None:
            chain = self._chain = self._create_chain(point)
        if self._sampled_bytes and self._has_moved(point):
            self._load_conditioned_values(point)
            chain.move_to(self.problem.coordinates.read(point))
        elif self._conditioned_names and self._load_conditioned_values(point):
            chain.move_to(None)
        return chain

    def _load_conditioned_values(self, point: PointType) -> bool:
        """Pass the conditioned values of ``point`` to the density. Return whether they changed."""
        contents = [point[name].tobytes() for name in self._conditioned_names]
        if has_changed := contents != self._conditioned_bytes:
            self._conditioned_bytes = contents
            self.problem.density.packing.load_conditioned_values(point)
        return has_changed

    def _create_chain(self, point: PointType, *, searches_components: bool = True) -> Chain:
        """Resume the chain of the snapshot if there is one, or else start a chain at ``point``."""
        problem = self.problem
        self._feasibility = Feasibility(problem.region.constraints, problem.reduced)
        if self._snapshot is not None:
            return problem.resume_chain(self.rng, self._snapshot, point, self.settings)
        self._load_conditioned_values(point)
        return problem.create_chain(
            self.rng,
            self._tune_length,
            point,
            None,
            self.settings,
            searches_components=searches_components,
        )

    def _count_divergence(self) -> None:
        self.divergences += 1
        if self._prefix and self.divergences == 1:
            # PyMC counts only the statistic named `diverging`, which another step emits.
            _log.warning(
                f"GeodesicWalk diverged after tuning; see `{self._prefix}diverging` in the sample "
                "statistics. Increase its `target_accept` or reparameterize."
            )

    @property
    def chain_state(self) -> Any:
        """The part of the sampling state that belongs to the chain."""
        snapshot = self._snapshot if self._chain is None else self._chain.save()
        counts = self._tune_length, self._draw_count
        return (
            snapshot,
            counts,
            self._sampled_bytes,
            self._conditioned_bytes,
            list(self._queue.pending),
        )

    @chain_state.setter
    def chain_state(self, chain_state: Any) -> None:
        self._chain = None
        self._snapshot, counts, self._sampled_bytes, self._conditioned_bytes, pending = chain_state
        self._tune_length, self._draw_count = counts
        self._queue = DrawQueue(pending)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {
            "_process_id": None,
            "_chain": None,
            "_feasibility": None,
            "_snapshot": self.chain_state[0],
        }

    def configure_run(self, target_accept: float | None, *, is_only_step: bool) -> None:
        """Use the ``target_accept`` of a ``pm.sample`` call, or the constructor's if it is None."""
        self._is_only_step = is_only_step and not self._conditioned_names
        if target_accept is None:
            target_accept = self._default_target_accept
        self.settings = replace(self.settings, target_accept=target_accept)

    def set_statistics_prefix(self, prefix: str) -> None:
        """Prepend ``prefix`` to the name of every statistic."""
        self._prefix = prefix
        self.stats_dtypes_shapes = declared = statistics.declare_statistics(prefix)
        self.stats_dtypes = [{name: dtype for name, (dtype, _) in declared.items()}]

    def _progressbar_config(self, n_chains: int = 1) -> tuple[list[Any], dict[str, list[int]]]:
        return statistics.build_progress_columns(self._prefix, n_chains)

    def _make_progressbar_update_functions(self) -> tuple[Callable[..., dict[str, Any]]]:
        return (partial(statistics.extract_progress_fields, self._prefix),)

    @staticmethod
    def competence(var: Variable, has_grad: bool) -> Competence:
        """Return IDEAL for the continuous variables of a model with declared constraints."""
        model, nuts_sampler = get_selection()
        if not var.dtype.startswith("float") or nuts_sampler not in (None, "pymc"):
            return Competence.INCOMPATIBLE
        if has_dedicated_step(var):
            return Competence.INCOMPATIBLE
        if model is not None:
            return Competence.IDEAL if has_declared_constraints(model) else Competence.INCOMPATIBLE
        if getattr(var.tag, "is_constrained", False):
            raise RuntimeError(
                f"PyMC {pm.__version__} did not provide the model of the constrained variable "
                f"{var.name!r}. Call pm.sample inside `with model:`, or pass step=GeodesicWalk()."
            )
        return Competence.IDEAL if is_polytope_uniform(var) else Competence.INCOMPATIBLE


def _resolve_value_variables(
    vars: Variable | Sequence[Variable] | None, model: pm.Model
) -> list[Variable]:
    """Return the value variables of ``vars``, which must be continuous, without duplicates."""
    if vars is None:
        values = model.continuous_value_vars
        values = [value for value in values if not has_dedicated_step(model.values_to_rvs[value])]
    else:
        values = get_value_vars_from_user_vars(vars, model)
    if not values:
        raise ValueError("GeodesicWalk needs a continuous free variable, and the model has none.")
    if discrete_names := [
        value.name for value in values if value not in model.continuous_value_vars
    ]:
        raise ValueError(
            f"GeodesicWalk cannot sample the discrete variables {discrete_names}. Remove them from "
            "`vars`, and pm.sample assigns them another step method."
        )
    return list(dict.fromkeys(values))
