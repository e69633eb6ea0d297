"""A PyTensor linker for Numba that optimises a graph's code once, and shares each Op's function."""

import hashlib
import os
import pickle
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba
import pytensor
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import CPUDispatcher
from numba.core.serialize import dumps
from pytensor.compile.mode import Mode, get_mode
from pytensor.link.numba.cache import compile_numba_function_src
from pytensor.link.numba.dispatch import basic as dispatch
from pytensor.link.numba.linker import NumbaLinker

from pymc_geodesic.model.graph.codegen import defer_code_generation, replace_attribute

_MAX_WRAPPED_INPUT_COUNT = 1000
"""Numba's limit on the length of a tuple."""


def select_mode(name: str | None = None) -> Mode:
    """Return PyTensor's mode of this ``name``, or its default, with our linker if it is Numba's."""
    mode = get_mode(name)
    if type(mode.linker) is not NumbaLinker:
        return mode
    return Mode(_SinglePassLinker(), mode.provided_optimizer)


class _SinglePassLinker(NumbaLinker):
    def fgraph_convert(self, fgraph: Any, **options: Any) -> tuple[Any, str | None]:
        # PyTensor looks this function up for each node, also of an inner graph.
        with (
            global_compiler_lock,
            replace_attribute(dispatch, "numba_funcify_ensure_cache", _get_op_function),
        ):
            return dispatch.numba_funcify_and_cache_key(fgraph, **options)

    def jit_compile(self, function_and_key: tuple[Any, str | None]) -> Any:
        function, key = function_and_key
        options = function.targetoptions | {"no_cpython_wrapper": False}
        return _attach_cache(_GraphDispatcher(function.py_func, {}, options), key and f"graph{key}")


class _GraphDispatcher(CPUDispatcher):
    def compile(self, signature: Any) -> Any:
        with defer_code_generation():
            return super().compile(signature)


def _get_op_function(op: Any, node: Any = None, **options: Any) -> tuple[Any, str | None]:
    """Return a cached Numba function for ``op``, and PyTensor's key for its code."""
    function, key = dispatch.numba_funcify_and_cache_key(op, node=node, **options)
    if key is None or len((node or op).inputs) > _MAX_WRAPPED_INPUT_COUNT:
        return function, key
    if isinstance(function, CPUDispatcher):
        # A copy, since another Op may share the function under another key.
        jit_options = function.targetoptions | {"inline": "never"}
        dispatcher = CPUDispatcher(function.py_func, function.locals, jit_options)
    else:
        source = "def call_op(*arguments): return function(*arguments)"
        namespace = {"__name__": __name__, "function": function}
        dispatcher = dispatch.numba_njit(compile_numba_function_src(source, "call_op", namespace))
    return _attach_cache(dispatcher, key), key


def _attach_cache(dispatcher: Any, key: str | None) -> Any:
    if key is not None and pytensor.config.numba__cache:
        dispatcher._cache = _KeyedCache(key)
    return dispatcher


class _KeyedCache(NullCache):
    """Stores each overload in one file, apart from PyTensor's entries, which are optimised."""

    def __init__(self, key: str) -> None:
        self._key = key, pytensor.config.numba__fastmath, pytensor.__version__, numba.__version__

    def load_overload(self, signature: Any, context: Any) -> Any:
        # Loading a corrupt pickle can raise almost any exception. The file is then replaced.
        with suppress(Exception):
            data = self._get_path(signature, context.codegen()).read_bytes()
            return CompileResult._rebuild(context, *pickle.loads(data))
        return None

    def save_overload(self, signature: Any, result: Any) -> None:
        if result.lifted or result.library.has_dynamic_globals:
            return
        path = self._get_path(signature, result.codegen)
        # A full disk only makes the next process recompile, so it is not an error.
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            temporary_path = path.with_suffix(f".{os.getpid()}")
            temporary_path.write_bytes(dumps(result._reduce()))
            temporary_path.replace(path)

    def _get_path(self, signature: Any, codegen: Any) -> Path:
        key = repr((self._key, str(signature), codegen.magic_tuple(), sys.version))
        return _get_cache_directory() / hashlib.sha256(key.encode()).hexdigest()


def _get_cache_directory() -> Path:
    return Path(pytensor.config.base_compiledir, "numba", "pymc_geodesic")
