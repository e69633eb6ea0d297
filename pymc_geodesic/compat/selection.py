"""Step selection: give ``competence`` the model, which PyMC does not pass to it."""

from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

import pymc as pm
from pymc.sampling import mcmc
from pymc.step_methods import STEP_METHODS
from pymc.step_methods.compound import Competence
from pytensor.graph.basic import Variable

from pymc_geodesic.compat.call_stack import get_sample_locals
from pymc_geodesic.compat.protocol import Hooks
from pymc_geodesic.compat.wrapping import wrap_function


class Selection(NamedTuple):
    """The arguments of the ``pm.sample`` call that is selecting step methods."""

    model: pm.Model | None
    nuts_sampler: str | None


_selection: ContextVar[Selection | None] = ContextVar("selection", default=None)


def get_selection() -> Selection:
    """Return the selection in progress, or else the model on the context stack.

    The context stack alone does not suffice, since ``pm.sample(model=...)`` opens no context.
    """
    return _selection.get() or Selection(pm.Model.get_context(error_if_none=False), None)


def has_dedicated_step(rv: Variable) -> bool:
    """Return whether a step method other than GeodesicWalk is ideal for ``rv``, as for BART."""
    return any(
        Competence.IDEAL in method._competence(rv, True)
        for method in STEP_METHODS
        if getattr(method, "name", None) != "geodesic_walk"
    )


def patch_step_selection(hooks: Hooks) -> None:
    wrap_function(mcmc, "assign_step_methods", partial(_assign_step_methods, hooks))


def _assign_step_methods(
    hooks: Hooks, original: Any, model: pm.Model, *args: Any, **kwargs: Any
) -> Any:
    arguments = [None if hooks.is_placeholder(argument) else argument for argument in args]
    # `pm.sample` passes `nuts_sampler` to nothing before it has selected the step methods.
    nuts_sampler = get_sample_locals().get("nuts_sampler")
    with _selection.set(Selection(model, nuts_sampler)):
        return original(model, *arguments, **kwargs)
