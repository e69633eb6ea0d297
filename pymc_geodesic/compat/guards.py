"""Raise in a tool that would treat a constraint as an ordinary term of the log-density."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from pytensor.gradient import DisconnectedType
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.op import Op
from pytensor.graph.rewriting.basic import node_rewriter
from pytensor.tensor.rewriting.basic import register_specialize

from pymc_geodesic.compat.tools import Tool, find_calling_tool

_UNCONSTRAIN = "on the model `pymc_geodesic.unconstrain(model)`, which has no constraints"
_ERROR_MESSAGES = {
    Tool.MODE: (
        "This optimiser does not support the model's constraints, and would not reach the mode. "
        "Call `pymc_geodesic.find_MAP()`."
    ),
    Tool.APPROXIMATION: (
        "This approximation does not support the model's constraints, and its draws would violate "
        f"them. Run it {_UNCONSTRAIN}."
    ),
    Tool.SMC: (
        "SMC would count the model's constraints as data, which biases the evidence. For draws "
        "call `pm.sample()`, and for evidence `pymc_geodesic.log_evidence` or `log_bayes_factor`."
    ),
    Tool.EXTERNAL_NUTS: (
        "This NUTS sampler does not support the model's constraints, and would diverge at them. "
        f"Omit `nuts_sampler`, so that `pm.sample()` uses GeodesicWalk, or run it {_UNCONSTRAIN}."
    ),
    None: (
        "The gradient of the model's log-density does not include its constraints, so a "
        "gradient-based method would ignore them. Call `pm.sample()` or "
        f"`pymc_geodesic.find_MAP()`, or run the method {_UNCONSTRAIN}."
    ),
}
_is_guarded = ContextVar("is_guarded", default=True)


@contextmanager
def disable_guards() -> Iterator[None]:
    """Let any tool run on a constrained model within the block. The caller validates the result."""
    with _is_guarded.set(False):
        yield


def raise_if_guarded(message: str) -> None:
    # PyMC would catch a NotImplementedError and continue without the gradient.
    if _is_guarded.get():
        raise ValueError(message)


def require_supported_tool(tool: Tool | None) -> None:
    """Raise unless ``tool`` is a PyMC step method, whose Metropolis test rejects violations."""
    if tool is not Tool.STEP:
        raise_if_guarded(_ERROR_MESSAGES[tool])


class GradientGuard(Op):
    """The identity on a constraint's ``term``, which guards gradients in its two operands."""

    __props__ = ()

    def make_node(self, term: Variable, left: Variable, right: Variable) -> Apply:
        return Apply(self, [term, left, right], [term.type()])

    def perform(self, node: Apply, inputs: list[Any], outputs: list[list[Any]]) -> None:
        outputs[0][0] = inputs[0].copy()

    def infer_shape(self, node: Apply, shapes: list[Any]) -> list[Any]:
        return [shapes[0]]

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[False], [True], [True]]

    def pullback(
        self, inputs: list[Variable], outputs: list[Variable], cotangents: list[Variable]
    ) -> list[Variable]:
        require_supported_tool(find_calling_tool())
        return [DisconnectedType()(), *(side.zeros_like(dtype="floatX") for side in inputs[1:])]


@register_specialize("fast_compile")
@node_rewriter([GradientGuard])
def _remove_guard(fgraph: FunctionGraph, node: Apply) -> list[Variable]:
    """Remove the guard after the rewrites that precede a gradient, so it has no run-time cost."""
    return [node.inputs[0]]
