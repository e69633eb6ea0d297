"""Identify the inference tool that is evaluating a model, since PyMC does not tell a Potential."""

from enum import Enum

from pymc_geodesic.compat.call_stack import is_in_package, iterate_callers


class Tool(Enum):
    """A kind of inference. Its value names the packages and the PyMC functions that run it."""

    STEP = ("pymc.step_methods", "assign_step_methods", "init_nuts")
    MODE = ("pymc.tuning", "pymc_extras.inference.laplace_approx.find_map")
    SMC = ("pymc.smc", "pymc_extras.inference.smc")
    APPROXIMATION = ("pymc.variational", "pymc_extras.inference")
    EXTERNAL_NUTS = ("nutpie", "pymc.sampling.jax", "_sample_external_nuts")


def find_calling_tool() -> Tool | None:
    """Return the outermost tool on the call stack, or None if no known tool is on it.

    Tools nest: the Laplace approximation, for example, begins with a search for the mode.
    """
    outermost_tool = None
    for module, frame in iterate_callers():
        function_name = frame.f_code.co_name if is_in_package(module, "pymc") else None
        for tool in Tool:
            if any(name == function_name or is_in_package(module, name) for name in tool.value):
                outermost_tool = tool
                break
    return outermost_tool
