"""The interface between the patches and the model layer, which `compat` cannot import."""

from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np
import pymc as pm
from pymc.blocking import PointType
from pytensor.graph.basic import Variable


class ForwardPlan(NamedTuple):
    """How PyMC would compute some outputs in a predictive call."""

    trace_variables: list[Variable]
    """The variables that it would read from the trace."""
    resampled_variables: set[Variable]


@dataclass
class ForwardCall:
    """A call of PyMC's predictive sampling, or of ``pm.compute_deterministics``."""

    model: pm.Model
    outputs: list[Variable]
    plan: Callable[[list[Variable]], ForwardPlan]
    """Returns the `ForwardPlan` that this call would use for any list of outputs."""
    get_points: Callable[[], Sequence[PointType]]
    recorded_data: Mapping[Variable, Any]
    """The value that the trace records for each of the model's data variables."""
    seed: Any

    @cached_property
    def points(self) -> Sequence[PointType]:
        """The draws of the trace. There are none in prior predictive sampling."""
        return self.get_points()


class ChainProgress(NamedTuple):
    """The state of one chain after a batch of draws."""

    chain_index: int
    new_count: int
    draw_count: int
    """The draws so far, including those of warm-up."""
    stats: dict[str, Any]
    """The statistics of the latest draw."""


class ChainRun(Protocol):
    """The chains of one ``pm.sample`` call, run without PyMC's loop."""

    shapes: dict[str, tuple[int, ...]]
    """With `dtypes`, the type of one draw of each variable of the trace."""
    dtypes: dict[str, np.dtype]

    def run_chains(
        self,
        rngs: Sequence[np.random.Generator],
        starts: Sequence[PointType],
        *,
        tune: int,
        total_count: int,
        thread_count: int,
        keeps_warm_up: bool,
    ) -> Generator[ChainProgress]:
        """Make ``total_count`` draws in each chain, including warm-up, and report each batch."""

    def write_chain(
        self, index: int, samples: Mapping[str, np.ndarray], stats: Mapping[str, np.ndarray]
    ) -> int:
        """Fill the rows of a chain's stored draws, and return the index after the last."""


class Hooks(Protocol):
    """The callbacks of the patches.

    Those listed after `has_constraints` are called only for a model for which it is true.
    """

    step_class: type

    def is_placeholder(self, step: Any) -> bool:
        """Return whether the ``step`` argument of ``pm.sample`` is a record that means None."""

    def plan_threaded_run(
        self, step: Any, model: pm.Model, variables: Sequence[Variable], point: PointType
    ) -> ChainRun | None:
        """Return a run that records ``variables``, or None if only PyMC's loop can do that."""

    def has_only_constraints(self, model: pm.Model) -> bool:
        """Return whether all Potentials of ``model`` are constraints that predictions enforce."""

    def check_predictions(self, call: ForwardCall) -> None:
        """Raise if the draws of the trace violate a constraint at the model's current data."""

    def has_constraints(self, model: pm.Model) -> bool:
        """Return whether ``model`` declares constraints with this package."""

    def check_logp_caller(self, model: pm.Model) -> None:
        """Raise if the tool that calls ``model.logp`` does not support constraints."""

    def check_steps(
        self, model: pm.Model, geodesic_steps: Sequence[Any], initial_points: Sequence[PointType]
    ) -> None:
        """Raise if another step method is assigned a constraint that it cannot sample."""

    def build_forward_function(
        self, call: ForwardCall
    ) -> tuple[list[Variable], Callable[..., list[Any]]] | None:
        """Return inputs and a function that replace PyMC's, or None if PyMC's are correct."""
