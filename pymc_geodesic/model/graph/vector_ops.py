"""Ops that give a product or a solve with one vector to the BLAS routine for that case."""

import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.op import Op
from pytensor.link.numba.dispatch.basic import numba_njit, register_funcify_default_op_cache_key
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.linalg.solvers.triangular import SolveTriangular
from pytensor.tensor.math import Dot
from scipy.linalg.blas import dtrsv

from pymc_geodesic.jit.blas import wrap_routine
from pymc_geodesic.model.graph.traversal import get_op

_trsv = wrap_routine("blas", "dtrsv")
_CACHE_KEY = zlib.crc32(Path(__file__).read_bytes())
"""With this file in its key, PyTensor's cache is invalidated by an upgrade."""
_MAX_SMALL_PRODUCT_SIZE = 256
"""The multiplications in one product, up to which the overhead of a BLAS call should dominate."""


class MatrixVector(Op):
    """The product ``matrix @ vector``, or ``vector @ matrix``, computed by BLAS's gemv.

    PyTensor expresses both as matrix-matrix products, which may copy a transposed matrix.
    """

    __props__ = ("transposed",)

    def __init__(self, transposed: bool) -> None:
        self.transposed = transposed

    def make_node(self, matrix: Variable, vector: Variable) -> Apply:
        length = matrix.type.shape[int(self.transposed)]
        return Apply(self, [matrix, vector], [pt.tensor(dtype="float64", shape=(length,))])

    def perform(self, node: Apply, inputs: list[Any], outputs: list[list[Any]]) -> None:
        matrix, vector = inputs
        outputs[0][0] = vector @ matrix if self.transposed else matrix @ vector


@register_funcify_default_op_cache_key(MatrixVector)
def _funcify_matrix_vector(op: MatrixVector, **kwargs: Any) -> tuple[Callable[..., Any], int]:
    transposed = op.transposed

    @numba_njit
    def multiply_matrix_vector(matrix: Any, vector: Any) -> Any:
        matrix, vector = np.ascontiguousarray(matrix), np.ascontiguousarray(vector)
        return np.dot(vector, matrix) if transposed else np.dot(matrix, vector)

    return multiply_matrix_vector, _CACHE_KEY


class TriangularVectorSolve(Op):
    """The solution of a triangular system with one right-hand side, computed by BLAS's trsv.

    PyTensor calls trsm, which copies the matrix into blocks and so takes several times as long.
    """

    __props__ = ("lower",)

    def __init__(self, lower: bool) -> None:
        self.lower = lower

    def make_node(self, matrix: Variable, vector: Variable) -> Apply:
        return Apply(self, [matrix, vector], [vector.type()])

    def perform(self, node: Apply, inputs: list[Any], outputs: list[list[Any]]) -> None:
        outputs[0][0] = dtrsv(*inputs, lower=self.lower)


@register_funcify_default_op_cache_key(TriangularVectorSolve)
def _funcify_solve(op: TriangularVectorSolve, **kwargs: Any) -> tuple[Callable[..., Any], int]:
    triangle, other_triangle = map(ord, "LU" if op.lower else "UL")
    no, transposed = map(ord, "NT")

    @numba_njit
    def solve_triangular_vector(matrix: Any, vector: Any) -> Any:
        out, size = vector.copy(), len(vector)
        if matrix.flags.f_contiguous:
            _trsv((triangle, no, no, size, matrix, size, out, 1))
        else:
            rows = np.ascontiguousarray(matrix)
            _trsv((other_triangle, transposed, no, size, rows, size, out, 1))
        return out

    return solve_triangular_vector, _CACHE_KEY


def rewrite_vector_operations(node: Apply, inputs: list[Variable]) -> list[Variable] | None:
    """Rebuild ``node`` on new ``inputs``, as one of these Ops if it has a vector operand."""
    node = node if inputs == node.inputs else node.clone_with_new_inputs(inputs)
    op = node.op.core_op if isinstance(node.op, Blockwise) else node.op
    if not isinstance(op, Dot | SolveTriangular):
        return node.outputs
    left, right = node.inputs
    if not left.dtype == right.dtype == "float64":
        return node.outputs
    if isinstance(op, SolveTriangular):
        return _rewrite_as_trsv(op, left, right) or node.outputs
    if not left.ndim == right.ndim == 2:
        return _rewrite_small_products(left, right) or node.outputs
    if right.type.shape[1] == 1:
        return [_build_gemv(left, right.squeeze(1), transposed=False)[:, None]]
    if left.type.shape[0] == 1:
        return [_build_gemv(right, left.squeeze(0), transposed=True)[None]]
    return node.outputs


def _rewrite_small_products(left: Variable, right: Variable) -> list[Variable]:
    """Return one fused loop for a batch of small products, each of which would call BLAS."""
    core_shape = *left.type.shape[-2:], right.type.shape[-1]
    is_batched = all(not all(each.type.broadcastable[:-2]) for each in (left, right))
    if not is_batched or None in core_shape or np.prod(core_shape) > _MAX_SMALL_PRODUCT_SIZE:
        return []
    return [(left[..., None] * right[..., None, :, :]).sum(axis=-2)]


def _rewrite_as_trsv(op: SolveTriangular, matrix: Variable, right: Variable) -> list[Variable]:
    """Return no output unless every other axis of the operands has length 1."""
    size, batch_ndim = matrix.type.shape[-1], matrix.ndim - 2
    vector_shape = ((1,) * batch_ndim + (size, 1))[: batch_ndim + op.b_ndim]
    is_single = matrix.type.shape[:-2] == (1,) * batch_ndim and right.type.shape == vector_shape
    if op.unit_diagonal or not (size and is_single):
        return []
    other_axes = tuple(axis for axis in range(right.ndim) if axis != batch_ndim)
    operands = matrix.squeeze(other_axes[:batch_ndim]), right.squeeze(other_axes)
    return [pt.expand_dims(TriangularVectorSolve(op.lower)(*operands), other_axes)]


def _build_gemv(matrix: Variable, vector: Variable, *, transposed: bool) -> Variable:
    while isinstance(op := get_op(matrix), DimShuffle) and tuple(op.new_order) == (1, 0):
        if matrix.owner.inputs[0].ndim != 2:
            break
        matrix, transposed = matrix.owner.inputs[0], not transposed
    return MatrixVector(transposed)(matrix, vector)
