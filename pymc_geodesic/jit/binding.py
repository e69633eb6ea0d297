"""Lazy binding: a call site gets its callee's address from Python when it is first executed."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils

_ADDRESS = cgutils.voidptr_t
_RESOLVER_NAME = "pymc_geodesic_resolve_address"


def emit_lazy_call(
    context: Any, builder: Any, signature: Any, arguments: Any, get_address: Callable[[], int]
) -> Any:
    """Emit a call to the Numba function at ``get_address()``, and return its result.

    ``get_address`` is pickled into the machine code, which thus stays cacheable. Threads that race
    to bind a call site store the same address.
    """
    convention, alignment = context.call_conv, context.get_abi_alignment(_ADDRESS)
    slot = cgutils.add_global_variable(builder.module, _ADDRESS, "callee_address")
    slot.linkage, slot.initializer = "internal", _ADDRESS(None)
    address = cgutils.alloca_once_value(builder, builder.load_atomic(slot, "acquire", alignment))
    with cgutils.if_unlikely(builder, cgutils.is_null(builder, builder.load(address))):
        pickled = context.get_python_api(builder).serialize_object(get_address)
        resolved = builder.call(_get_resolver(context, builder.module, pickled.type), [pickled])
        with cgutils.if_unlikely(builder, cgutils.is_null(builder, resolved)):
            convention.return_exc(builder)
        builder.store_atomic(resolved, slot, "release", alignment)
        builder.store(resolved, address)
    function_type = convention.get_function_type(signature.return_type, signature.args)
    function = builder.bitcast(builder.load(address), function_type.as_pointer())
    status, result = convention.call_function(
        builder, function, signature.return_type, signature.args, arguments
    )
    with cgutils.if_unlikely(builder, status.is_error):
        convention.return_status_propagate(builder, status)
    return result


def _get_resolver(context: Any, module: Any, pickled_type: Any) -> Any:
    """Return the function that calls a pickled ``get_address``, or returns null if that raises."""
    function_type = ir.FunctionType(_ADDRESS, [pickled_type])
    resolver = cgutils.get_or_insert_function(module, function_type, _RESOLVER_NAME)
    if resolver.is_declaration:
        resolver.linkage = "linkonce_odr"
        for attribute in ("cold", "noinline", "optnone"):
            resolver.attributes.add(attribute)
        builder = ir.IRBuilder(resolver.append_basic_block())
        python = context.get_python_api(builder)
        address = cgutils.alloca_once_value(builder, _ADDRESS(None))
        gil_state = python.gil_ensure()
        get_address = python.unserialize(resolver.args[0])
        with python.if_object_ok(get_address):
            result = python.call_function_objargs(get_address, [])
            python.decref(get_address)
            with python.if_object_ok(result):
                builder.store(python.long_as_voidptr(result), address)
                python.decref(result)
        python.gil_release(gil_state)
        builder.ret(builder.load(address))
    return resolver
