"""LLVM libraries that optimise each function once.

Numba optimises a function three times, and again inside every direct or indirect caller.
"""

from typing import Any

from llvmlite import binding
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler

_PYTHON_WRAPPER_PREFIX = "_ZN7cpython"


class _Library(JITCodeLibrary):
    def __init__(self, codegen: Any, name: str, counts_references: bool) -> None:
        super().__init__(codegen, name)
        self._counts_references = counts_references
        self.enable_object_caching()

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout
        # This prunes redundant reference counting, which would keep loops from vectorising.
        if self._counts_references and module.name != "wrapper":
            super()._optimize_functions(module)


class _InlinedLibrary(_Library):
    """The unoptimised IR of a function for its callers to link. It has no machine code."""

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class _MachineCodeLibrary(_Library):
    """A function that is called by address, and never linked into another."""

    def _optimize_final_module(self) -> None:
        for function in self._final_module.functions:
            # A wrapper only converts arguments, which optimisation barely speeds up.
            if function.name.startswith(_PYTHON_WRAPPER_PREFIX):
                function.add_function_attribute("noinline")
                function.add_function_attribute("optnone")
        manager, builder = self._codegen._module_pass_manager()
        manager.run(self._final_module, builder)

    def _get_module_for_linking(self) -> Any:
        """Return empty definitions, from which Numba's cache loads only the exported names."""
        return binding.parse_assembly(
            "\n".join(
                f'define void @"{function.name}"() {{ unreachable }}'
                for function in self.get_defined_functions()
                if function.linkage == binding.Linkage.external
            )
        )


class SinglePassCompiler(Compiler):
    """Numba's pipeline, with the libraries of this module."""

    def compile_extra(self, function: Any) -> Any:
        state = self.state
        library_class = _InlinedLibrary if state.flags.no_compile else _MachineCodeLibrary
        codegen = state.targetctx.codegen()
        state.library = library_class(codegen, function.__qualname__, state.flags.nrt)
        return super().compile_extra(function)
