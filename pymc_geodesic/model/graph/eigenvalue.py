"""The least eigenvalue of a symmetric matrix as a PyTensor Op."""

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
from pytensor.tensor.blockwise import Blockwise

from pymc_geodesic.metrics.matrix import compute_least_eigenpair
from pymc_geodesic.model.graph.linking import link_function


class LeastEigenvalue(Op):
    """From a matrix to the least eigenvalue of its symmetric part, and that value's gradient.

    Unlike that of `eigh`, the sign agrees with Cholesky's factorisation for rows of any scale, and
    the gradient is finite at repeated eigenvalues.
    """

    __props__ = ()
    gufunc_signature = "(m,m)->(),(m,m)"

    def make_node(self, matrix: Variable) -> Apply:
        matrix = pt.as_tensor(matrix).astype("float64")
        return Apply(self, [matrix], [pt.dscalar(), matrix.type()])

    def perform(self, node: Apply, inputs: list[Any], outputs: list[list[Any]]) -> None:
        result = compute_least_eigenpair(inputs[0].flatten(), np.zeros(0))
        outputs[0][0], outputs[1][0] = np.array(result[0]), np.outer(result[1:], result[1:])

    def infer_shape(self, *arguments: Any) -> list[Any]:
        return [(), arguments[-1][0]]

    def pullback(
        self, inputs: list[Variable], outputs: list[Variable], weights: list[Variable]
    ) -> list[Variable]:
        if not isinstance(weights[1].type, DisconnectedType):
            raise NotImplementedError("The least eigenvalue has no symbolic second derivative.")
        return [weights[0] * outputs[1]]


def build_least_eigenvalue(matrix: Variable) -> Variable:
    """Apply `LeastEigenvalue` to the last two axes of ``matrix``."""
    return (Blockwise(LeastEigenvalue()) if matrix.ndim > 2 else LeastEigenvalue())(matrix)[0]


def get_eigenvalue_operand(variable: Variable) -> Variable | None:
    """Return the matrix if ``variable`` is the result of `build_least_eigenvalue`."""
    op = variable.owner.op if variable.owner else None
    is_match = isinstance(getattr(op, "core_op", op), LeastEigenvalue) and variable.index == 0
    return variable.owner.inputs[0] if is_match else None


@register_funcify_default_op_cache_key(LeastEigenvalue)
def _convert_to_numba(op: LeastEigenvalue, **kwargs: Any) -> tuple[Callable[..., Any], int]:
    call_eigenpair = link_function(compute_least_eigenpair, np.ones(1), np.zeros(0), 2)

    @numba_njit
    def compute_value_and_gradient(matrix: Any) -> Any:
        result = np.empty(1 + len(matrix))
        call_eigenpair(matrix.flatten(), result[:0], result)
        return np.array(result[0]), np.outer(result[1:], result[1:])

    # PyTensor's own cache would otherwise keep this function's old code after an upgrade.
    return compute_value_and_gradient, zlib.crc32(Path(__file__).read_bytes())
