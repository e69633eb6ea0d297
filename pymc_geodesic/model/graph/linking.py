"""Call this package's compiled functions from the Numba code of a PyTensor Op."""

from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from pytensor.link.numba.dispatch.basic import numba_njit

from pymc_geodesic.common.arrays import Floats
from pymc_geodesic.jit.calls import call_compiled, get_function_address


def link_function(function: Any, x: Floats, data: Floats, length: int) -> Any:
    """Return a Numba function of ``(x, data, out)`` that sets ``out = function(x, data)``.

    It calls through a symbol, so no model compiles ``function`` again, and each can be cached. The
    other parameters are an example for `get_function_address`.
    """
    symbol = f"pymc_geodesic_{function.__name__}"
    binding.add_symbol(symbol, get_function_address(function, x, data, length))

    @intrinsic
    def get_address(context: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            function_type = ir.FunctionType(ir.VoidType(), [])
            callee = cgutils.get_or_insert_function(builder.module, function_type, symbol)
            return builder.ptrtoint(callee, cgutils.intp_t)

        return types.intp(), generate

    @numba_njit
    def call_function(x: Floats, data: Floats, out: Floats) -> None:
        call_compiled(get_address(), x, data, out)

    return call_function
