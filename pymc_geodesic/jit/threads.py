"""Thread control: a limit on the threads of BLAS, and an atomic operation for compiled code."""

from contextlib import AbstractContextManager
from functools import cache
from typing import Any

from numba import types
from numba.extending import intrinsic
from threadpoolctl import ThreadpoolController

_get_controller = cache(ThreadpoolController)


def limit_blas_threads() -> AbstractContextManager[Any]:
    """Limit BLAS to one thread, since the matrices are small and other chains need the cores.

    Under OpenMP and MKL, the limit applies only to the calling thread.
    """
    return _get_controller().limit(limits=1, user_api="blas")


@intrinsic
def _atomic_exchange(context: Any, flags: Any, index: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data = context.make_array(flags)(context, builder, arguments[0]).data
        flag = builder.gep(data, [arguments[1]])
        return builder.atomic_rmw("xchg", flag, arguments[2], "acq_rel")

    return flags.dtype(flags, types.intp, flags.dtype), generate


atomic_exchange: Any = _atomic_exchange
"""``exchange(flags, index, value)`` atomically sets ``flags[index]`` and returns its old value."""
