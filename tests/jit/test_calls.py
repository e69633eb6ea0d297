import numba
import numpy as np
import pytest
import scipy

from pymc_geodesic.jit import blas
from pymc_geodesic.jit.calls import call_compiled, get_function_address


def raise_in_python(error_index):
    raise [FloatingPointError, KeyboardInterrupt][error_index]("from Python")


@numba.njit
def evaluate_case(x, data):
    if data[0] == 1:
        return np.linalg.cholesky(-np.eye(1))[0]
    if data[0] == 2:
        raise ValueError("not a domain error")
    if data[0] > 2:
        with numba.objmode():
            raise_in_python(int(data[0]) - 3)
    return np.full(1, 1 / x[0])


def call_by_address(x, case):
    x, data, out = np.full(1, x, float), np.full(1, case, float), np.zeros(1)
    address = get_function_address(evaluate_case, x, np.zeros(1), 1)
    return call_compiled(address, x, data, out), out[0]


def test_only_domain_errors_are_suppressed():
    for x, case in [(0, 0), (1, 1), (1, 3)]:
        assert call_by_address(x, case) == (False, 0)
    assert call_by_address(4, 0) == (True, 0.25)
    with pytest.raises(ValueError, match="not a domain error"):
        call_by_address(1, 2)
    with pytest.raises(KeyboardInterrupt):
        call_by_address(1, 4)


@pytest.mark.parametrize(("blas_config", "bits"), [({}, 32), ({"cython blas ilp64": True}, 64)])
def test_blas_integer_width_matches_scipy_build(monkeypatch, blas_config, bits):
    monkeypatch.setattr(
        scipy, "show_config", lambda mode: {"Build Dependencies": {"blas": blas_config}}
    )
    assert blas._get_fortran_integer_type().bitwidth == bits
