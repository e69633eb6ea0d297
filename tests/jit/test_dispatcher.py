import gc
import pickle
import signal
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import pytest
from numba.core import event
from numba.core.errors import TypingError

from pymc_geodesic.jit import Vector, compiled, compiled_with_runtime
from pymc_geodesic.jit.loops import all_finite


@pytest.fixture(autouse=True)
def disable_disk_cache():
    """The digest does not cover this file, and the tests observe compilation."""
    for function in globals().values():
        if isinstance(function, type(all_finite)) and function.__module__ == __name__:
            function._cache = numba.core.caching.NullCache()


@compiled
def get_first(vector: Vector) -> float:
    return vector[0]


@compiled
def get_last(vector: Vector) -> float:
    return vector[-1]


@compiled
def get_end(vector: Vector, is_last: bool) -> float:
    return get_last(vector) if is_last else get_first(vector)


def test_callee_is_compiled_when_first_executed():
    vector = np.arange(3)
    with event.install_recorder("numba:compile") as recorder:
        assert repr(get_end(vector, False)) == "0.0"
        assert not get_last.overloads
        assert [get_end(vector, True), get_end(vector, True), get_last(vector)] == [2, 2, 2]
    compiled_functions = [each.data["dispatcher"] for _, each in recorder.buffer if each.is_start]
    assert compiled_functions == [get_end, get_first, get_last]


@compiled
def fail_to_compile(vector: Vector) -> None:
    vector.missing_method()


@compiled
def require_positive(vector: Vector) -> None:
    if vector[0] <= 0:
        raise ValueError("not positive")


@compiled
def call_failing(vector: Vector) -> None:
    require_positive(vector)
    fail_to_compile(vector)


def test_errors_of_callee_propagate():
    with pytest.raises(ValueError, match="not positive"):
        call_failing(np.zeros(1))
    for _ in range(2):
        with pytest.raises(TypingError, match="missing_method"):
            call_failing(np.ones(1))
    assert gc.isenabled()


@compiled_with_runtime
def double_elements(vector: Vector) -> Vector:
    result = np.empty(len(vector))
    for i in range(len(vector)):
        result[i] = 2 * vector[i]
    return result


@compiled_with_runtime
def get_doubled_last(vector: Vector) -> tuple[float, int]:
    return get_last(double_elements(vector)), len(vector)


def test_threads_bind_one_call_site_concurrently():
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(get_doubled_last, np.arange(16.0).reshape(8, 2)))
    assert results == [(4 * row + 2, 2) for row in range(8)]


@compiled
def get_second(vector: Vector) -> float:
    return vector[1]


@compiled
def call_second(vector: Vector) -> float:
    return get_second(vector)


def test_interrupt_within_llvm_callback_is_delivered(monkeypatch, request):
    # A shell's background job starts with SIGINT ignored.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, handler))
    call_second.compile((numba.float64[::1],))

    def store_machine_code(library, machine_code):
        vars(library)["_compiled_object"] = machine_code
        if machine_code:
            signal.raise_signal(signal.SIGINT)

    # ctypes discards any exception of the callback that assigns this attribute.
    hook = property(lambda library: vars(library)["_compiled_object"], store_machine_code)
    with monkeypatch.context() as patch:
        patch.setattr(numba.core.codegen.JITCodeLibrary, "_compiled_object", hook, raising=False)
        with pytest.raises(KeyboardInterrupt):
            call_second(np.arange(2.0))
    assert call_second(np.arange(2.0)) == 1


def test_function_is_pickled_by_reference():
    assert pickle.loads(pickle.dumps(all_finite)) is all_finite
