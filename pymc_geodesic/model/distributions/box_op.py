"""The log-probabilities of Gaussian boxes as a PyTensor Op."""

import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import DisconnectedType
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.op import Op
from pytensor.link.numba.dispatch.basic import numba_njit, register_funcify_default_op_cache_key

from pymc_geodesic.gaussian.probability import integrate_rows
from pymc_geodesic.model.graph.linking import link_function

_DIFFERENCE_STEP = 1e-5
"""For second derivatives, in standard deviations."""


class BoxLogProbability(Op):
    """From the rows of `integrate_rows` to their values and their gradients."""

    __props__ = ("order",)
    gufunc_signature = "(b,p)->(b),(b,p)"

    def __init__(self, order: int) -> None:
        self.order = order

    def make_node(self, rows: Variable) -> Apply:
        rows = pt.as_tensor(rows).astype("float64")
        values = pt.tensor(dtype="float64", shape=rows.type.shape[:1])
        return Apply(self, [rows], [values, rows.type()])

    def perform(self, node: Apply, inputs: list[Any], outputs: list[list[Any]]) -> None:
        (rows,) = inputs
        settings = np.array([self.order, rows.shape[1]], dtype=np.float64)
        results = integrate_rows(rows.flatten(), settings)
        outputs[0][0] = results[: len(rows)].copy()
        outputs[1][0] = results[len(rows) :].reshape(rows.shape)

    def infer_shape(self, *arguments: Any) -> list[Any]:
        shape = arguments[-1][0]
        return [shape[:1], shape]

    def pullback(
        self, inputs: list[Variable], outputs: list[Variable], weights: list[Variable]
    ) -> list[Variable]:
        terms = []
        if not isinstance(weights[0].type, DisconnectedType):
            terms.append(weights[0][:, None] * outputs[1])
        if not isinstance(weights[1].type, DisconnectedType):
            terms.append(self._multiply_by_hessian(inputs[0], weights[1]))
        return [pt.add(*terms)]

    def _multiply_by_hessian(self, rows: Variable, directions: Variable) -> Variable:
        """By central differences of the gradient."""
        # A row has size * (size + 3) + 1 elements.
        size = pt.sqrt(rows.shape[1]).astype("int64") - 1
        scale = pt.sqrt(rows[:, 3 * size : -1 : size + 1])
        products = (scale[:, :, None] * scale[:, None, :]).flatten(2)
        units = pt.concatenate([scale, scale, scale, products, rows[:, -1:]], axis=1)
        norm = pt.max(abs(directions) / units, axis=1, keepdims=True)
        step = _DIFFERENCE_STEP / pt.where(norm > 0, norm, 1)
        after, before = (self(rows + sign * step * directions)[1] for sign in (1, -1))
        return (after - before) / (2 * step)


@register_funcify_default_op_cache_key(BoxLogProbability)
def _convert_to_numba(op: BoxLogProbability, **kwargs: Any) -> tuple[Callable[..., Any], int]:
    call_kernel = link_function(integrate_rows, np.zeros(0), np.array([0.0, 5.0]), 0)
    order = float(op.order)

    @numba_njit
    def compute_log_probabilities(rows: Any) -> Any:
        count, length = rows.shape
        results = np.empty(count * (length + 1))
        call_kernel(rows.flatten(), np.array([order, length]), results)
        return results[:count].copy(), results[count:].reshape(count, length)

    # PyTensor's own cache would otherwise keep this function's old code after an upgrade.
    return compute_log_probabilities, zlib.crc32(Path(__file__).read_bytes())
