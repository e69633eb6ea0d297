"""Forward sampling and ``pm.compute_deterministics``: enforce and check the constraints."""

from collections.abc import Callable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

from pymc.backends.arviz import dataset_to_point_list
from pymc.blocking import PointType
from pymc.model.core import BaseModel
from pymc.sampling import deterministic, forward
from pytensor.graph.basic import Variable

from pymc_geodesic.common.progress import report_progress
from pymc_geodesic.compat.call_stack import get_caller_locals
from pymc_geodesic.compat.potentials_warning import remove_warning_filter
from pymc_geodesic.compat.protocol import ForwardCall, ForwardPlan, Hooks
from pymc_geodesic.compat.wrapping import report_changed_internals, wrap_function


def patch_forward_sampling(hooks: Hooks) -> None:
    wrap_function(forward, "compile_forward_sampling_function", partial(_compile_forward, hooks))
    wrap_function(
        deterministic, "apply_function_over_dataset", partial(_apply_deterministics, hooks)
    )


def _compile_forward(hooks: Hooks, original: Any, *args: Any, **kwargs: Any) -> Any:
    """Both predictive calls compile one function here, and then call it for each draw."""
    remove_warning_filter()
    _, resampled_variables = result = original(*args, **kwargs)
    model, is_prior = kwargs.get("model"), kwargs.get("vars_in_trace") == []
    # The arguments name the variables of the trace, but do not hold its draws.
    caller_locals = (
        {} if is_prior else get_caller_locals(forward.__name__, "sample_posterior_predictive")
    )
    if model is None or not (is_prior or caller_locals):
        return result
    outputs = list(args[0] if args else kwargs.pop("outputs"))

    def plan_outputs(graphs: list[Variable]) -> ForwardPlan:
        # PyMC asks the model to compile, so this stub returns the inputs and compiles nothing.
        stub_model = SimpleNamespace(compile_fn=lambda _, inputs, **options: inputs)
        with report_changed_internals("restrict predictions", "compile_forward_sampling_function"):
            return ForwardPlan(*original(graphs, *args[1:], **kwargs | {"model": stub_model}))

    def get_points() -> Sequence[PointType]:
        if is_prior:
            return []
        with report_changed_internals("check predictions", "sample_posterior_predictive"):
            trace = caller_locals["_trace"]
        return trace if isinstance(trace, list) else list(trace.points())

    recorded_data, seed = kwargs.get("constant_data") or {}, kwargs.get("random_seed")
    call = ForwardCall(model, outputs, plan_outputs, get_points, recorded_data, seed)
    progressbar = caller_locals.get("progressbar")
    with report_progress("Checking the predictions", progressbar):
        hooks.check_predictions(call)
    if not hooks.has_constraints(model):
        return result
    with report_progress("Compiling the model", progressbar):
        if (replacement := hooks.build_forward_function(call)) is None:
            return result
    inputs, function = replacement[0], _report_first_call(replacement[1], progressbar)
    # PyMC reads the names of the inputs from `function.maker.fgraph.inputs`.
    vars(function)["maker"] = SimpleNamespace(fgraph=SimpleNamespace(inputs=inputs))
    return function, resampled_variables


def _report_first_call(function: Callable[..., Any], progressbar: bool | None) -> Any:
    """The first call compiles the sampler of the constrained prior, and makes a batch of draws."""
    is_first_call = True

    def draw_outputs(**point: Any) -> Any:
        nonlocal is_first_call
        if not is_first_call:
            return function(**point)
        is_first_call = False
        with report_progress("Drawing from the constrained prior", progressbar):
            return function(**point)

    return draw_outputs


def _apply_deterministics(hooks: Hooks, original: Any, *args: Any, **kwargs: Any) -> Any:
    """After ``pm.set_data``, ``pm.compute_deterministics`` makes predictions too."""
    # The arguments hold neither the model nor the trace's constant data.
    caller_locals = get_caller_locals(deterministic.__name__, "compute_deterministics")
    if isinstance(model := caller_locals.get("model"), BaseModel):
        constant_data = getattr(caller_locals.get("original_object"), "constant_data", {})
        call = ForwardCall(
            model,
            outputs=[model[name] for name in kwargs["output_var_names"]],
            plan=lambda _: ForwardPlan(model.free_RVs, set(model.observed_RVs)),
            get_points=lambda: dataset_to_point_list(
                caller_locals["group_dataset"], kwargs["sample_dims"]
            )[0],
            recorded_data={
                data: constant_data[data.name].values
                for data in model.data_vars
                if data.name in constant_data
            },
            seed=None,
        )
        with report_progress("Checking the predictions", caller_locals.get("progressbar")):
            hooks.check_predictions(call)
    return original(*args, **kwargs)
