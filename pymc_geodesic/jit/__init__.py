"""Numba infrastructure for the hot path: decorators, shared records, BLAS and vector loops."""

from pymc_geodesic.jit.compiler import compiled, compiled_with_runtime, fused_multiply_add, inlined
from pymc_geodesic.jit.record import Indices, Matrix, Record, ValueRecord, Vector

__all__ = [
    "Indices",
    "Matrix",
    "Record",
    "ValueRecord",
    "Vector",
    "compiled",
    "compiled_with_runtime",
    "fused_multiply_add",
    "inlined",
]
