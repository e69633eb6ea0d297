"""The decorators that compile this package's functions with Numba."""

from functools import partial
from typing import Any

from llvmlite import ir
from numba.core import types
from numba.cpython.unsafe.numbers import trailing_zeros
from numba.extending import intrinsic

from pymc_geodesic.jit.dispatcher import LazyDispatcher

compiled: Any = partial(LazyDispatcher, runtime=False, inline=False)
"""For the hot path: without Numba's runtime, it neither allocates nor counts references."""
inlined: Any = partial(LazyDispatcher, runtime=False, inline=True)
"""For a small function on the hot path, whose code is copied into each compiled caller."""
compiled_with_runtime: Any = partial(LazyDispatcher, runtime=True, inline=False)
"""For a function that allocates or frees arrays."""


@intrinsic
def _fused_multiply_add(context: Any, a: Any, b: Any, c: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        double = ir.DoubleType()
        function_type = ir.FunctionType(double, [double] * 3)
        return builder.call(
            builder.module.declare_intrinsic("llvm.fmuladd", [double], function_type), arguments
        )

    return types.float64(types.float64, types.float64, types.float64), generate


fused_multiply_add: Any = _fused_multiply_add
"""``a * b + c`` in one instruction, which LLVM does not emit by itself without fastmath."""
count_trailing_zeros: Any = trailing_zeros
