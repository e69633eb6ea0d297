"""A Numba dispatcher that compiles a function once, when it is first executed.

Numba compiles every callee before its caller, and copies the callee's code into it. Here a caller
needs only the callee's return type, which the annotation gives, and calls it by address. So a
branch that a model never takes, such as another back end, is never compiled or loaded.
"""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from importlib import import_module
from typing import Any, get_args, get_origin

from numba.core import compiler, sigutils, types, typing
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import CPUDispatcher
from numba.core.types.containers import BaseTuple
from numba.core.types.misc import unliteral

from pymc_geodesic.common.interrupts import defer_interrupt
from pymc_geodesic.jit.binding import emit_lazy_call
from pymc_geodesic.jit.cache import SourceDigestCache
from pymc_geodesic.jit.library import SinglePassCompiler

_SCALARS = {float: types.float64, int: types.int64, bool: types.boolean, None: types.none}
# With fastmath, round-off would depend on inlining, so seeded draws might not be reproducible.
_OPTIONS = {"nopython": True, "nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
_dispatchers: dict[tuple[str, str], LazyDispatcher] = {}


class LazyDispatcher(CPUDispatcher):
    """Compiles ``function``, with Numba's ``runtime`` or without it.

    Compiled callers contain its code if ``inline`` is set, or if all its parameters are scalars,
    since a call would keep their loops from vectorising.
    """

    def __init__(self, function: Callable[..., Any], *, runtime: bool, inline: bool) -> None:
        super().__init__(function, {}, _OPTIONS | {"_nrt": runtime}, SinglePassCompiler)
        # A closure has no unique name by which another process could find it.
        self._is_inlined = inline or bool(function.__closure__) or _takes_only_scalars(function)
        self._call_signatures: dict[tuple[Any, ...], Any] = {}
        _dispatchers[function.__module__, function.__qualname__] = self
        # Without a writable cache directory, each process compiles for itself.
        with suppress(RuntimeError):
            self._cache = SourceDigestCache(function)

    def __reduce__(self) -> Any:
        return _get_dispatcher, (self.py_func.__module__, self.py_func.__qualname__)

    def compile(self, signature: Any) -> Any:
        argument_types, _ = sigutils.normalize_signature(signature)
        if self._return_type is not None:
            signature = self._return_type(*argument_types)
        # LLVM's callbacks and destructors would discard a `KeyboardInterrupt`.
        with global_compiler_lock, defer_interrupt(), pause_garbage_collection():
            return super().compile(signature)

    def get_call_template(self, argument_types: Any, keyword_types: Any) -> Any:
        """Type a call from compiled code."""
        parameters, argument_types = self.fold_argument_types(argument_types, keyword_types)
        argument_types = tuple(map(unliteral, argument_types))
        if argument_types not in self._call_signatures:
            register = self._register_inlined_call if self._is_inlined else self._register_lazy_call
            self._call_signatures[argument_types] = register(argument_types)
        name, signature = self.py_func.__name__, self._call_signatures[argument_types]
        template = typing.make_concrete_template(name, key=name, signatures=[signature])
        return template, parameters, argument_types, {}

    def get_overload(self, signature: Any) -> Any:
        """Return the key under which the lowering of a call is registered."""
        return self, tuple(sigutils.normalize_signature(signature)[0])

    @cached_property
    def _return_type(self) -> Any:
        return _get_scalar_type(self.py_func.__annotations__.get("return", Any))

    def _register_inlined_call(self, argument_types: tuple[Any, ...]) -> Any:
        flags = compiler.Flags()
        self.targetdescr.options.parse_as_flags(flags, self.targetoptions)
        flags.no_compile = flags.no_cpython_wrapper = flags.forceinline = True
        result = compiler.compile_extra(
            *(self.typingctx, self.targetctx, self.py_func, argument_types, self._return_type),
            flags=flags,
            locals={},
            pipeline_class=SinglePassCompiler,
        )
        key = self.get_overload(argument_types)
        self.targetctx.insert_user_function(key, result.fndesc, [result.library])
        return result.signature

    def _register_lazy_call(self, argument_types: tuple[Any, ...]) -> Any:
        return_type = self._return_type or self._load(argument_types).signature.return_type
        get_address = partial(LazyDispatcher._get_address, self, argument_types)

        def lower_call(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return emit_lazy_call(context, builder, signature, arguments, get_address)

        key = self.get_overload(argument_types)
        self.targetctx.insert_func_defn([(lower_call, key, argument_types)])
        return return_type(*argument_types)

    def _load(self, argument_types: tuple[Any, ...]) -> Any:
        if argument_types not in self.overloads:
            self.compile(argument_types)
        return self.overloads[argument_types]

    def _get_address(self, argument_types: tuple[Any, ...]) -> int:
        with global_compiler_lock:
            result = self._load(argument_types)
            return result.library.get_pointer_to_function(result.fndesc.llvm_func_name)


def _get_dispatcher(module: str, name: str) -> LazyDispatcher:
    import_module(module)
    return _dispatchers[module, name]


def _takes_only_scalars(function: Callable[..., Any]) -> bool:
    names = function.__code__.co_varnames[: function.__code__.co_argcount]
    return all(function.__annotations__.get(name) in (float, int, bool) for name in names)


def _get_scalar_type(hint: Any) -> Any:
    """Return the Numba type for a scalar or a tuple of scalars, and None for any other ``hint``."""
    if get_origin(hint) is not tuple:
        return next((value for key, value in _SCALARS.items() if hint is key), None)
    elements = [_get_scalar_type(element) for element in get_args(hint)]
    return None if None in elements else BaseTuple.from_types(elements)


@contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """Skip the collections that a compiler's many small objects trigger, a tenth of its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
