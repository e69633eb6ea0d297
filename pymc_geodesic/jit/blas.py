"""SciPy's BLAS and LAPACK for compiled code, linked by name so that callers stay cacheable.

Fortran reads a row-major matrix as its transpose. A triangular factor L is therefore the lower
triangle in Fortran, and the upper triangle in NumPy. As in BLAS, m, n and k are dimensions.
"""

from typing import Any

import scipy
from llvmlite import binding, ir
from numba.core import cgutils, types
from numba.extending import get_cython_function_address, intrinsic

from pymc_geodesic.jit.compiler import compiled, inlined
from pymc_geodesic.jit.loops import clear, copy
from pymc_geodesic.jit.record import Matrix, Vector


def _get_fortran_integer_type() -> Any:
    """Return the integer type of SciPy's BLAS: 32 bits, unless the build reports ILP64."""
    blas = scipy.show_config("dicts")["Build Dependencies"]["blas"]
    return types.int64 if blas.get("cython blas ilp64") else types.int32


_INTEGER = _get_fortran_integer_type()


def wrap_routine(library: str, name: str, *, returns_real: bool = False) -> Any:
    """Return an intrinsic that calls the routine ``name`` with a tuple of arguments by reference.

    Unless ``returns_real``, it returns its last integer argument, which in LAPACK is ``info``.
    """
    symbol = f"pymc_geodesic_{name}"
    binding.add_symbol(symbol, get_cython_function_address(f"scipy.linalg.cython_{library}", name))

    def generate(context: Any, builder: Any, signature: Any, packed: Any) -> Any:
        pointers = []
        values = cgutils.unpack_tuple(builder, packed[0])
        for value_type, value in zip(signature.args[0], values, strict=True):
            if isinstance(value_type, types.Array):
                pointer = context.make_array(value_type)(context, builder, value).data
            elif isinstance(value_type, types.Integer):
                integer = context.cast(builder, value, value_type, _INTEGER)
                pointer = last_integer = cgutils.alloca_once_value(builder, integer)
            else:
                pointer = cgutils.alloca_once_value(builder, value)
            pointers.append(builder.bitcast(pointer, cgutils.voidptr_t))
        return_type = ir.DoubleType() if returns_real else ir.VoidType()
        function_type = ir.FunctionType(return_type, [cgutils.voidptr_t] * len(pointers))
        result = builder.call(
            cgutils.get_or_insert_function(builder.module, function_type, symbol), pointers
        )
        return result if returns_real else builder.load(last_integer)

    def resolve_signature(context: Any, arguments: Any) -> Any:
        return (types.float64 if returns_real else _INTEGER)(arguments), generate

    return intrinsic(resolve_signature)


_gemv, _syrk, _trmm = (wrap_routine("blas", name) for name in ("dgemv", "dsyrk", "dtrmm"))
_gemm, _dot = wrap_routine("blas", "dgemm"), wrap_routine("blas", "ddot", returns_real=True)
_trmv = wrap_routine("blas", "dtrmv")
_potrf, _trtri, _lauum = (wrap_routine("lapack", name) for name in ("dpotrf", "dtrtri", "dlauum"))
_syev = wrap_routine("lapack", "dsyev")
# Fortran's one-letter options.
_N, _T, _L, _R, _V = map(ord, "NTLRV")
_BLOCK_SIZE, _MAX_SYRK_SIZE = 16, 64


@inlined
def dot(left: Vector, right: Vector) -> float:
    return _dot((len(left), left, 1, right, 1))


@inlined
def multiply(matrix: Matrix, vector: Vector, out: Vector) -> None:
    """``out = matrix @ vector``"""
    m, n = matrix.shape
    _gemv((_T, n, m, 1.0, matrix, n, vector, 1, 0.0, out, 1))


@inlined
def multiply_upper(matrix: Matrix, vector: Vector, out: Vector, transposed: bool) -> None:
    """``out = matrix @ vector``, or ``vector @ matrix``, reading only the upper triangle."""
    copy(vector, out)
    _trmv((_L, _N if transposed else _T, _N, len(out), matrix, len(out), out, 1))


@inlined
def add_combination(scale: float, vector: Vector, matrix: Matrix, out: Vector) -> None:
    """``out += scale * vector @ matrix``"""
    m, n = matrix.shape
    _gemv((_N, n, m, scale, matrix, n, vector, 1, 1.0, out, 1))


@inlined
def add_gram_product(
    scale: float, matrix: Matrix, vector: Vector, workspace: Vector, out: Vector
) -> None:
    """``out += scale * matrix.T @ matrix @ vector``, where ``matrix`` may be empty."""
    if len(matrix):
        multiply(matrix, vector, workspace)
        add_combination(scale, workspace, matrix, out)


@compiled
def add_products(left: Matrix, right: Matrix, out: Matrix) -> None:
    """``out += left @ right.T``"""
    m, n = left.shape
    _gemm((_T, _N, m, m, n, 1.0, right, n, left, n, 1.0, out, m))


@compiled
def multiply_matrices(scale: float, left: Matrix, right: Matrix, out: Matrix) -> None:
    """``out = scale * left @ right``"""
    (m, k), n = left.shape, right.shape[1]
    _gemm((_N, _N, n, m, k, scale, right, n, left, k, 0.0, out, n))


@compiled
def multiply_transposed(left: Matrix, right: Matrix, out: Matrix) -> None:
    """``out = left.T @ right``"""
    (k, m), n = left.shape, right.shape[1]
    _gemm((_N, _T, n, m, k, 1.0, right, n, left, m, 0.0, out, n))


@compiled
def add_gram(matrix: Matrix, out: Matrix) -> None:
    """``out += matrix @ matrix.T``, in one triangle."""
    m, n = matrix.shape
    _syrk((_L, _T, m, n, 1.0, matrix, n, 1.0, out, m))


@compiled
def decompose_symmetric(matrix: Matrix, eigenvalues: Vector, workspace: Vector) -> bool:
    """Overwrite the rows of ``matrix`` with its eigenvectors, by increasing eigenvalue.

    ``workspace`` has three elements for each row. Return False if the iteration fails.
    """
    size = len(matrix)
    return _syev((_V, _L, size, matrix, size, eigenvalues, workspace, len(workspace), 0)) == 0


@compiled
def factor_root(matrix: Matrix) -> bool:
    """Overwrite ``L Lᵀ`` with L. Return False if it is not positive definite."""
    return _potrf((_L, len(matrix), matrix, len(matrix), 0)) == 0


@compiled
def invert_root(matrix: Matrix) -> bool:
    """Overwrite ``L Lᵀ`` with ``L⁻¹``. Return False if it is not positive definite."""
    size = len(matrix)
    if not factor_root(matrix):
        return False
    # OpenBLAS's dtrtri is slow on small matrices, so a blocked algorithm gives dtrmm most work.
    for start in range((size - 1) // _BLOCK_SIZE * _BLOCK_SIZE, -1, -_BLOCK_SIZE):
        stop = min(start + _BLOCK_SIZE, size)
        block, panel = matrix[start:, start:], matrix[start:, stop:]
        inverted = matrix[stop:, stop:]
        _trtri((_L, _N, stop - start, block, size, 0))
        if stop < size:
            _trmm((_L, _L, _N, _N, size - stop, _BLOCK_SIZE, 1.0, inverted, size, panel, size))
            _trmm((_R, _L, _N, _N, size - stop, _BLOCK_SIZE, -1.0, block, size, panel, size))
    return True


@inlined
def solve_with_root(inverse_root: Matrix, vector: Vector, workspace: Vector) -> None:
    """``vector = (L Lᵀ)⁻¹ vector``, where the other triangle of ``inverse_root`` is zero."""
    clear(workspace)
    add_combination(1.0, vector, inverse_root, workspace)
    multiply(inverse_root, workspace, vector)


@compiled
def whiten(inverse_root: Matrix, matrix: Matrix) -> None:
    """``matrix = L⁻¹ @ matrix``"""
    m, n = matrix.shape
    _trmm((_R, _L, _T, _N, n, m, 1.0, inverse_root, m, matrix, n))


@compiled
def unwhiten_last_rows(inverse_root: Matrix, matrix: Matrix) -> None:
    """``matrix = L⁻ᵀ @ matrix`` restricted to the last rows of L, which depend on no others."""
    (m, n), size = matrix.shape, len(inverse_root)
    block = inverse_root[size - m :, size - m :]
    _trmm((_R, _L, _N, _N, n, m, 1.0, block, size, matrix, n))


@compiled
def invert_from_root(inverse_root: Matrix, matrix: Matrix) -> None:
    """Overwrite ``matrix``, a copy of ``L⁻¹``, with one triangle of ``(L Lᵀ)⁻¹``."""
    size = len(matrix)
    # OpenBLAS's dlauum wakes its thread pool even for a small matrix, so dsyrk is faster there.
    if size <= _MAX_SYRK_SIZE:
        _syrk((_L, _T, size, size, 1.0, inverse_root, size, 0.0, matrix, size))
    else:
        _lauum((_L, size, matrix, size, 0))
