"""The entropic map and its derivatives as PyTensor Ops."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import DisconnectedType
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.op import Op
from pytensor.link.numba.dispatch.basic import numba_funcify, numba_njit

from pymc_geodesic.jit.calls import call_compiled, get_function_address
from pymc_geodesic.transforms.evaluator import Evaluator, pull_back, push_forward

_FINITE_DIFFERENCE_STEP = 1e-4
"""The step for second derivatives, relative to the scale of each coordinate of y."""


def map_to_polytope(evaluator: Evaluator, y: Variable) -> tuple[Variable, Variable]:
    """Return the image x of ``y``, and the log-Jacobian up to a constant."""
    result = _build_forward_graph(evaluator, y)
    return result[:-1], result[-1]


def _build_forward_graph(evaluator: Evaluator, y: Variable) -> Variable:
    """Return x followed by the log-Jacobian, without the state saved for the pullback."""
    return PushForward(evaluator)(y)[: len(evaluator.entropic_map.space.offset) + 1]


class _MapOp(Op):
    """An Op that calls ``function`` on its first input."""

    __props__ = ("evaluator",)
    function: Any
    length: int

    def __init__(self, evaluator: Evaluator) -> None:
        self.evaluator, self.space = evaluator, evaluator.entropic_map.space

    def __str__(self) -> str:
        return type(self).__name__

    def make_node(self, *inputs: Variable) -> Apply:
        vectors = [pt.as_tensor(vector).astype("float64") for vector in inputs]
        return Apply(self, vectors, [pt.tensor(dtype="float64", shape=(self.length,))])

    def perform(self, node: Apply, inputs: list[Any], outputs: list[list[Any]]) -> None:
        outputs[0][0] = self.function(np.array(inputs[0]), self.evaluator.handle)

    def infer_shape(self, *arguments: Any) -> list[tuple[int]]:
        return [(self.length,)]


class PushForward(_MapOp):
    gufunc_signature = "(d)->(n)"
    function = staticmethod(push_forward)

    @property
    def length(self) -> int:  # type: ignore[override]
        return len(self.space.offset) + 1 + 2 * self.space.size

    def make_node(self, *inputs: Variable) -> Apply:
        # The compiled function has no bounds checks.
        return super().make_node(pt.specify_shape(inputs[0], self.space.dim))

    def pullback(
        self, inputs: list[Variable], outputs: list[Variable], weights: list[Variable]
    ) -> list[Variable]:
        return [
            _build_pullback_graph(
                self.evaluator, inputs[0], weights[0][: len(self.space.offset) + 1]
            )
        ]


class PullBack(_MapOp):
    """The vector-Jacobian product. Its last two inputs, y and weights, are for differentiation."""

    gufunc_signature = "(n),(d),(w)->(d)"
    function = staticmethod(pull_back)

    @property
    def length(self) -> int:  # type: ignore[override]
        return self.space.dim

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[False], [True], [True]]

    def pullback(
        self, inputs: list[Variable], outputs: list[Variable], weights: list[Variable]
    ) -> list[Variable]:
        """Use central differences, since exact derivatives need the metric's full inverse."""
        (_, y, cotangent), (direction,), evaluator = inputs, weights, self.evaluator
        scale = np.sqrt(
            evaluator.entropic_map.hessian_diagonal[evaluator.entropic_map.nonbasic_indices]
        )
        direction_norm = pt.max(abs(direction) / scale)
        step = _FINITE_DIFFERENCE_STEP / pt.where(direction_norm > 0, direction_norm, 1)
        y_plus, y_minus = y + step * direction, y - step * direction
        return [
            DisconnectedType()(),
            (
                _build_pullback_graph(evaluator, y_plus, cotangent)
                - _build_pullback_graph(evaluator, y_minus, cotangent)
            )
            / (2 * step),
            (_build_forward_graph(evaluator, y_plus) - _build_forward_graph(evaluator, y_minus))
            / (2 * step),
        ]


def _build_pullback_graph(evaluator: Evaluator, y: Variable, weights: Variable) -> Variable:
    saved_state = PushForward(evaluator)(y)[len(evaluator.entropic_map.space.offset) + 1 :]
    return PullBack(evaluator)(pt.concatenate([weights, saved_state]), y, weights)


@numba_funcify.register(_MapOp)
def _funcify_map(op: _MapOp, **kwargs: Any) -> Callable[..., Any]:
    """Return the Numba implementation. It embeds process addresses, so it has no cache key."""
    handle, length = op.evaluator.handle, op.length
    example = push_forward(y := np.zeros(op.space.dim), handle)
    address = get_function_address(
        op.function, example if isinstance(op, PullBack) else y, handle, length
    )
    handle_bits = int(handle.view(np.int64)[0])

    @numba_njit
    def call_map(*inputs: Any) -> Any:
        out = np.zeros(length)
        call_compiled(address, inputs[0].copy(), np.full(1, handle_bits).view(np.float64), out)
        return out

    # nutpie keeps the machine code but frees the graph, so the function must own the evaluator.
    call_map.evaluator = op.evaluator
    return call_map
