"""A smooth slack for the stationarity of an autoregression, as a PyTensor Op.

With the eigenvalues λ of the companion matrix F, the slack inside the set is ``1 / S``, where
``S = 1 + Σₖ trace(Fᵏ)² = 1 + Σᵢⱼ λᵢλⱼ / (1 - λᵢλⱼ)``. It is rational in the coefficients, even at
repeated eigenvalues, does not depend on the units of the series, and falls linearly to zero at a
unit root. Outside the set it is ``1 - max |λ|²``.
"""

import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.op import Op
from pytensor.link.numba.dispatch.basic import numba_njit, register_funcify_default_op_cache_key
from pytensor.tensor.blockwise import Blockwise

from pymc_geodesic.jit import Vector, blas, compiled_with_runtime
from pymc_geodesic.jit.loops import all_finite
from pymc_geodesic.model.graph.linking import link_function

_UNIT_ROOT_SLACK = -1e-100
"""An exact unit root is outside the set, whereas a slack of zero would be inside."""
_ROOT_OFFSET = 1e-7
"""At this relative distance from a root, the lag polynomial's inverse has nearly rank one."""

_geev = blas.wrap_routine("lapack", "dgeev")
_NO_VECTORS = ord("N")


class StationaritySlack(Op):
    """From matrices stacked by lag to their slack, or with ``is_gradient`` to its gradient."""

    __props__ = ("is_gradient",)

    def __init__(self, is_gradient: bool = False) -> None:
        self.is_gradient = is_gradient
        self.gufunc_signature = "(p,m,m)->(p,m,m)" if is_gradient else "(p,m,m)->()"

    def make_node(self, lags: Variable) -> Apply:
        lags = pt.as_tensor(lags).astype("float64")
        return Apply(self, [lags], [lags.type() if self.is_gradient else pt.dscalar()])

    def perform(self, node: Apply, inputs: list[Any], outputs: list[list[Any]]) -> None:
        (lags,) = inputs
        options = np.array([lags.shape[-1], self.is_gradient], float)
        result = evaluate_stationarity(lags.flatten(), options)
        outputs[0][0] = result.reshape(lags.shape if self.is_gradient else ())

    def infer_shape(self, *arguments: Any) -> list[Any]:
        return [arguments[-1][0] if self.is_gradient else ()]

    def pullback(
        self, inputs: list[Variable], outputs: list[Variable], weights: list[Variable]
    ) -> list[Variable]:
        if self.is_gradient:
            raise NotImplementedError("The stationarity slack has no symbolic second derivative.")
        return [weights[0] * StationaritySlack(is_gradient=True)(inputs[0])]


def build_stationarity_slack(lags: Variable) -> Variable:
    """Apply `StationaritySlack` to the last three axes of ``lags``."""
    return (Blockwise(StationaritySlack()) if lags.ndim > 3 else StationaritySlack())(lags)


@register_funcify_default_op_cache_key(StationaritySlack)
def _convert_to_numba(op: StationaritySlack, **kwargs: Any) -> tuple[Callable[..., Any], int]:
    call_function = link_function(evaluate_stationarity, np.zeros(1), np.array([1.0, 0.0]), 1)

    @numba_njit
    def compute_slack(lags: Any) -> Any:
        result = np.full(1, np.nan)
        call_function(lags.flatten(), np.array([lags.shape[2], 0.0]), result)
        return np.array(result[0])

    @numba_njit
    def compute_gradient(lags: Any) -> Any:
        result = np.full(lags.size, np.nan)
        call_function(lags.flatten(), np.array([lags.shape[2], 1.0]), result)
        return result.reshape(lags.shape)

    # PyTensor's own cache would otherwise keep this function's old code after an upgrade.
    key = zlib.crc32(Path(__file__).read_bytes())
    return compute_gradient if op.is_gradient else compute_slack, key


@compiled_with_runtime
def evaluate_stationarity(elements: Vector, options: Vector) -> Vector:
    """Return the slack of flattened lag matrices, or its gradient if ``options[1]`` is not zero.

    ``options[0]`` is the number of series.
    """
    series_count, is_gradient = int(options[0]), options[1] != 0
    size = len(elements) // series_count
    real, imaginary = np.empty(size), np.empty(size)
    result = np.zeros(len(elements) if is_gradient else 1)
    if not (all_finite(elements) and _compute_eigenvalues(elements, real, imaginary)):
        return np.full(len(result), np.nan)
    leading, squared_radius, total = 0j, 0.0, 1.0
    for i in range(len(real)):
        squared_modulus = real[i] ** 2 + imaginary[i] ** 2
        if squared_modulus > squared_radius:
            leading, squared_radius = complex(real[i], imaginary[i]), squared_modulus
    if squared_radius >= 1:
        if is_gradient:
            _add_gradient_term(elements, series_count, leading, -2 * squared_radius, result)
        else:
            result[0] = min(1 - squared_radius, _UNIT_ROOT_SLACK)
        return result
    for i in range(len(real)):
        for j in range(len(real)):
            product = complex(real[i], imaginary[i]) * complex(real[j], imaginary[j])
            total += (product / (1 - product)).real
    if not is_gradient:
        result[0] = 1 / total
        return result
    for i in range(len(real)):
        # Conjugate eigenvalues have conjugate terms.
        if imaginary[i] >= 0:
            weight = -(4.0 if imaginary[i] > 0 else 2.0) / total**2
            eigenvalue = complex(real[i], imaginary[i])
            _add_gradient_term(elements, series_count, eigenvalue, weight, result)
    return result


@compiled_with_runtime
def _compute_eigenvalues(elements: Vector, real: Vector, imaginary: Vector) -> bool:
    """Write the companion matrix's eigenvalues, and return whether LAPACK converged."""
    size = len(real)
    count, companion, workspace = len(elements) // size, np.zeros((size, size)), np.empty(8 * size)
    for lag in range(size // count):
        for i in range(count):
            for j in range(count):
                companion[lag * count + j, i] = elements[(lag * count + i) * count + j]
    for i in range(size - count):
        companion[i, count + i] = 1
    arguments = _NO_VECTORS, _NO_VECTORS, size, companion, size, real, imaginary
    return _geev((*arguments, workspace, 1, workspace, 1, workspace, len(workspace), 0)) == 0


@compiled_with_runtime
def _add_gradient_term(
    elements: Vector, count: int, eigenvalue: complex, weight: float, out: Vector
) -> None:
    """Add ``weight`` times the real part of one eigenvalue's term to the gradient ``out``.

    Let ``B = (I - Σ zˡ Aₗ)⁻¹`` and ``W = Σ l zˡ Aₗ``. Inside the unit circle, the term for lag l is
    ``zˡ (l B + B W B)ᵀ`` at ``z = λ``, which is the gradient of ``Σₖ trace(Fᵏ) zᵏ``. Outside, it is
    ``zˡ Bᵀ / trace(B W)`` next to ``z = 1 / λ``, which is the gradient of ``log λ``.
    """
    is_outside = eigenvalue.real**2 + eigenvalue.imag**2 >= 1
    z = (1 + _ROOT_OFFSET) / eigenvalue if is_outside else eigenvalue
    polynomial = np.zeros((count, count), np.complex128)
    slope = np.zeros_like(polynomial)
    lag_count, power, trace = len(elements) // count**2, 1 + 0j, 0j
    for lag in range(lag_count):
        power *= z
        for i in range(count):
            polynomial[i, i] += lag == 0
            for j in range(count):
                term = power * elements[(lag * count + i) * count + j]
                polynomial[i, j] -= term
                slope[i, j] += (lag + 1) * term
    inverse = np.linalg.inv(polynomial)
    response = inverse @ slope
    derivative, power = response @ inverse, complex(weight)
    for i in range(count):
        trace += response[i, i]
    for lag in range(lag_count):
        power *= z
        for i in range(count):
            for j in range(count):
                factor = (
                    inverse[j, i] / trace
                    if is_outside
                    else (lag + 1) * inverse[j, i] + derivative[j, i]
                )
                out[(lag * count + i) * count + j] += (power * factor).real
