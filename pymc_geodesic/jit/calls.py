"""Calls from compiled code through function pointers, which keep the caller cacheable."""

from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from pymc_geodesic.jit.compiler import compiled_with_runtime
from pymc_geodesic.jit.record import Vector

DOMAIN_ERRORS = (ArithmeticError, np.linalg.LinAlgError)
"""The exceptions which mean that a function is undefined at its argument."""

_VECTOR = types.Array(types.float64, 1, "C")
_RESULT = types.Array(types.float64, 1, "A")


def get_function_address(function: Any, x: Vector, data: Vector, length: int) -> int:
    """Compile the Numba ``function(x, data)``, and return its address for `call_compiled`.

    It must return a vector of ``length`` floats, optionally wrapped in a one-element tuple.
    """
    try:
        result = np.ravel(function(x, data))
    except DOMAIN_ERRORS:
        pass
    else:
        if result.dtype != np.float64 or len(result) != length:
            raise TypeError(
                f"`function` must return {length} float64 values, "
                f"but returned {len(result)} of dtype {result.dtype}"
            )
    # PyTensor's functions take their arguments as one tuple, with the same calling convention.
    signatures = ((_VECTOR, _VECTOR), (types.UniTuple(_VECTOR, 2),))
    overload = next(function.overloads[key] for key in signatures if key in function.overloads)
    return overload.library.get_pointer_to_function(overload.fndesc.llvm_func_name)


@compiled_with_runtime
def call_compiled(address: int, x: Vector, data: Vector, out: Vector) -> bool:
    """Compute ``out = function(x, data)`` for the function at ``address``.

    Return False if it raises one of `DOMAIN_ERRORS`. Other exceptions propagate.
    """
    if address == 0:
        return False
    result = _call_compiled(address, x, data)
    if len(result) != len(out):
        return False
    for i in range(len(out)):
        out[i] = result[i]
    return True


@intrinsic
def _call_compiled(context: Any, address: Any, x: Any, data: Any) -> Any:
    """Return the function's result, or an empty array if it is undefined at ``x``."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        convention, argument_types = context.call_conv, signature.args[1:]
        function_type = convention.get_function_type(_RESULT, argument_types)
        function = builder.inttoptr(arguments[0], function_type.as_pointer())
        status, result = convention.call_function(
            builder, function, _RESULT, argument_types, arguments[1:]
        )
        with cgutils.if_unlikely(builder, status.is_error):
            # Only the interpreter can determine an exception's class.
            python = context.get_python_api(builder)
            gil_state = python.gil_ensure()
            convention.raise_error(builder, python, status)
            is_undefined = _emit_clear_matching_error(builder, python, DOMAIN_ERRORS)
            python.gil_release(gil_state)
            with builder.if_then(builder.not_(is_undefined)):
                convention.return_exc(builder)
        return builder.select(status.is_error, context.get_constant_null(_RESULT), result)

    return _RESULT(address, x, data), generate


def _emit_clear_matching_error(builder: Any, python: Any, classes: tuple[type, ...]) -> Any:
    """Emit code that clears a pending exception of ``classes``, and returns whether it did."""
    with python.err_push():
        expected_classes = python.unserialize(python.serialize_object(classes))
    function_type = cgutils.ir.FunctionType(cgutils.int32_t, [python.pyobj])
    matches = cgutils.get_or_insert_function(
        builder.module, function_type, "PyErr_ExceptionMatches"
    )
    is_match = cgutils.is_not_null(builder, builder.call(matches, [expected_classes]))
    python.decref(expected_classes)
    with builder.if_then(is_match):
        python.err_clear()
    return is_match


@intrinsic
def _call_python(context: Any, address: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        python = context.get_python_api(builder)
        gil_state = python.gil_ensure()
        argument = python.float_from_double(arguments[1])
        function = builder.inttoptr(arguments[0], python.pyobj)
        result = python.call_function_objargs(function, [argument])
        python.decref(argument)
        with cgutils.if_unlikely(builder, cgutils.is_null(builder, result)):
            python.gil_release(gil_state)
            context.call_conv.return_exc(builder)
        is_true = python.object_istrue(result)
        python.decref(result)
        python.gil_release(gil_state)
        return cgutils.is_not_null(builder, is_true)

    return types.boolean(address, types.float64), generate


call_python: Any = _call_python
"""``call_python(function, value)`` is ``bool(function(value))``, for a record's object field."""
