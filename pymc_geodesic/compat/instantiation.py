"""Step instantiation: pass on ``target_accept``, and check the steps."""

import inspect
from functools import partial
from typing import Any

import pymc as pm
from pymc.sampling import mcmc
from pymc.step_methods.hmc.base_hmc import BaseHMC

from pymc_geodesic.compat.call_stack import get_sample_locals, report_sample_progress
from pymc_geodesic.compat.compound import flatten_steps
from pymc_geodesic.compat.protocol import Hooks
from pymc_geodesic.compat.wrapping import report_changed_internals, wrap_function


def patch_step_instantiation(hooks: Hooks) -> None:
    wrap_function(mcmc, "instantiate_steppers", partial(_instantiate_steppers, hooks))


def _instantiate_steppers(
    hooks: Hooks, original: Any, model: pm.Model, *args: Any, **kwargs: Any
) -> Any:
    """``pm.sample`` stores ``target_accept`` among the options of NUTS, even if it selects none."""
    arguments = list(flatten_steps([args, *kwargs.values()]))
    has_explicit_geodesic_step = any(isinstance(step, hooks.step_class) for step in arguments)
    explicit_hmc_steps = [step for step in arguments if isinstance(step, BaseHMC)]
    for step in explicit_hmc_steps:
        _set_target_accept(step, None)
    has_constraints = hooks.has_constraints(model)
    if not (has_explicit_geodesic_step or has_constraints):
        return original(model, *args, **kwargs)

    with report_changed_internals("receive its options", "instantiate_steppers"):
        call = inspect.signature(original).bind(model, *args, **kwargs)
        selected_classes = call.arguments["selected_steps"]
    options = dict(call.arguments.get("step_kwargs") or {})
    nuts_options = dict(options.pop("nuts", {}))
    target_accept = nuts_options.get("target_accept")
    has_geodesic_step = has_explicit_geodesic_step or hooks.step_class in selected_classes
    if has_geodesic_step and pm.NUTS not in selected_classes:
        nuts_options.pop("target_accept", None)
    if nuts_options:
        options["nuts"] = nuts_options
    with report_sample_progress("Compiling the model"):
        result = original(**call.arguments | {"step_kwargs": options})

    steps = list(flatten_steps([result]))
    geodesic_steps: list[Any] = [step for step in steps if isinstance(step, hooks.step_class)]
    for step in geodesic_steps:
        step.configure_run(target_accept, is_only_step=len(steps) == 1)
    for step in explicit_hmc_steps:
        _set_target_accept(step, target_accept)
    initial_point = call.arguments.get("initial_point")
    if has_constraints:
        # The arguments hold only the first chain's initial point.
        initial_points = get_sample_locals().get("initial_points")
        initial_points = initial_points or [initial_point or model.initial_point()]
        hooks.check_steps(model, geodesic_steps, initial_points)
    return result


def _set_target_accept(step: BaseHMC, target_accept: float | None) -> None:
    """Override the ``target_accept`` of ``step`` for one run. None restores its original value."""
    if target_accept is None:
        target_accept = vars(step).pop("_original_target_accept", None)
    else:
        vars(step).setdefault("_original_target_accept", step.target_accept)
    if target_accept is not None:
        with report_changed_internals("pass `target_accept` on", "NUTS"):
            step.target_accept = step.step_adapt._target = target_accept
