"""LLVM libraries that are optimised and emitted only if Python or a pointer can call them.

Numba optimises each function three times and emits its machine code, and repeats both inside every
direct or indirect caller. An Op's function is about five calls deep, and is only ever inlined.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from numba.core.codegen import JITCodeLibrary, RuntimeLinker
from numba.core.compiler_lock import global_compiler_lock
from numba.core.environment import lookup_environment
from numba.core.registry import cpu_target
from numba.extending import register_jitable
from numba.np import arrayobj

from pymc_geodesic.jit.dispatcher import pause_garbage_collection


class _DeferredLibrary(JITCodeLibrary):
    """Holds unoptimised IR for its callers to link, until its machine code is needed."""

    _is_emitted = _uses_python = False

    def add_ir_module(self, module: Any) -> None:
        self._uses_python |= "PyGILState_Ensure" in module.globals
        super().add_ir_module(module)

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalize_dynamic_globals()
        self._finalized = True
        if getattr(self, "_compiled_object", None):
            self._emit()
        # An environment for Python objects, or a mutually recursive function, is found by symbol.
        elif self._uses_python or self._list_globals(RuntimeLinker.PREFIX):
            self._optimize_and_emit()

    def get_pointer_to_function(self, name: str) -> int:
        self._ensure_finalized()
        if not self._is_emitted and name in (f.name for f in self.get_defined_functions()):
            self._optimize_and_emit()
        return super().get_pointer_to_function(name)

    def serialize_using_object_code(self) -> Any:
        if self._is_emitted:
            return super().serialize_using_object_code()
        return self.serialize_using_bitcode()

    def _optimize_and_emit(self) -> None:
        with global_compiler_lock:
            manager, builder = self._codegen._module_pass_manager()
            manager.run(self._final_module, builder)
            self._emit()

    def _emit(self) -> None:
        self._dynamic_globals: list[str] = []
        self._is_emitted = True
        super()._finalize_final_module()
        for name in self._list_globals("_ZN08NumbaEnv"):
            if (environment := lookup_environment(name)) is not None:
                self._codegen.set_env(name, environment)

    def _list_globals(self, prefix: str) -> list[str]:
        names = (variable.name for variable in self._final_module.global_variables)
        return [name for name in names if name.startswith(prefix)]


@register_jitable
def _raise_shape_mismatch(source_shape: Any, target_shape: Any) -> None:
    """Numba's own message formats the shapes, and its string code takes seconds to compile."""
    raise ValueError("cannot assign a slice from an array of another shape")


@contextmanager
def replace_attribute(owner: Any, name: str, value: Any) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


@contextmanager
def defer_code_generation() -> Iterator[None]:
    """Give a deferred library to each function that Numba compiles or loads in this block."""
    context = cpu_target.target_context
    codegen = context.codegen()
    set_environment = codegen.set_env

    def set_emitted_environment(name: str, environment: Any) -> None:
        if codegen._engine.is_symbol_defined(name):
            set_environment(name, environment)

    # The lock keeps other threads from compiling while the methods are replaced.
    with global_compiler_lock:
        # This emits Numba's runtime, which other libraries find by symbol name.
        context.refresh()
        with (
            pause_garbage_collection(),
            replace_attribute(arrayobj, "raise_with_shape_context", _raise_shape_mismatch),
            replace_attribute(codegen, "create_library", partial(_DeferredLibrary, codegen)),
            replace_attribute(codegen, "set_env", set_emitted_environment),
        ):
            yield
