"""Special functions without calls or branches, so that LLVM vectorises the loops that use them.

The polynomials are fitted to SciPy's functions at import.
"""

from collections.abc import Callable
from math import factorial, log, pi, sqrt
from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic
from numpy.polynomial import Chebyshev, Polynomial
from scipy import special

from pymc_geodesic.common.arrays import Floats
from pymc_geodesic.jit import Vector, compiled, fused_multiply_add, inlined

SQRT_TWO_PI = sqrt(2 * pi)

_LOG_TWO = log(2)
# log 2 in two parts, of which the first has an exact product with any float exponent.
_LOG_TWO_HIGH, _LOG_TWO_LOW = 6.93147180369123816490e-01, 1.90821492927058770002e-10
_ROUNDING_OFFSET = 1.5 * 2.0**52
_MAX_EXPONENT = 708.0
_SQRT_HALF_BITS = int(np.float64(sqrt(0.5)).view(np.int64))
# The scales of the rational maps from a half-line to [-1, 1].
_TAIL_SCALE, _QUANTILE_SCALE = 4.0, 3.0
_MAX_LOG_RADIUS = 20.0


@intrinsic
def prefer_wide_vectors(context: Any) -> Any:
    """Let LLVM use 512-bit registers in the calling function, where the processor has them."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        # llvmlite's own `add` accepts no attribute with a value.
        set.add(builder.function.attributes, '"prefer-vector-width"="512"')
        return context.get_dummy_value()

    return types.none(), generate


@intrinsic
def _evaluate_polynomial(context: Any, coefficients: Any, x: Any) -> Any:
    """By Estrin's scheme, whose dependency chain is shorter than Horner's."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        terms = [builder.extract_value(arguments[0], index) for index in range(len(coefficients))]
        power = arguments[1]
        function_type = type(builder.function.ftype)(power.type, [power.type] * 3)
        fused = builder.module.declare_intrinsic("llvm.fmuladd", [power.type], function_type)
        while len(terms) > 1:
            pairs = zip(terms[::2], terms[1::2], strict=False)
            unpaired = terms[len(terms) // 2 * 2 :]
            terms = [builder.call(fused, [high, power, low]) for low, high in pairs] + unpaired
            power = builder.fmul(power, power)
        return terms[0]

    return types.float64(coefficients, types.float64), generate


def _fit_polynomial(
    function: Callable[[Floats], Floats], degree: int, upper: float = 1.0
) -> tuple[float, ...]:
    series = Chebyshev.interpolate(function, degree, domain=(-1, upper))
    return tuple(series.convert(kind=Polynomial).coef.tolist())


def _compute_tail_target(mapped: Floats) -> Floats:
    x = _TAIL_SCALE * (1 + mapped) / (1 - mapped)
    return (x + _TAIL_SCALE) * special.erfcx(x / sqrt(2)) / 2


def _compute_quantile_target(mapped: Floats) -> Floats:
    """``radius * (radius - quantile) - log(radius)``, in a form without cancellation."""
    radius = np.exp(_QUANTILE_SCALE * (1 + mapped) / (1 - mapped))
    quantile = -special.ndtri_exp(-(radius**2) / 2)
    difference = -2 * np.log(special.erfcx(quantile / sqrt(2)) / 2) / (radius + quantile)
    return radius * difference - np.log(radius)


_EXP_COEFFICIENTS = tuple(1 / factorial(power) for power in range(13))
_LOG_COEFFICIENTS = tuple(2 / (2 * power + 1) for power in range(10))
_SINE_COEFFICIENTS = tuple((-(pi**2)) ** power / factorial(2 * power + 1) for power in range(14))
_COSINE_COEFFICIENTS = tuple((-(pi**2)) ** power / factorial(2 * power) for power in range(15))
_TAIL_COEFFICIENTS = _fit_polynomial(_compute_tail_target, 21)
_QUANTILE_COEFFICIENTS = _fit_polynomial(
    _compute_quantile_target, 27, 1 - 2 * _QUANTILE_SCALE / (_MAX_LOG_RADIUS + _QUANTILE_SCALE)
)


@inlined
def compute_exp(x: float) -> float:
    """Zero where the result would be subnormal, and finite where it would overflow."""
    clipped = min(max(x, -_MAX_EXPONENT), _MAX_EXPONENT)
    shifted = fused_multiply_add(clipped, 1 / _LOG_TWO, _ROUNDING_OFFSET)
    exponent = shifted - _ROUNDING_OFFSET
    remainder = fused_multiply_add(
        exponent, -_LOG_TWO_LOW, fused_multiply_add(exponent, -_LOG_TWO_HIGH, clipped)
    )
    scale = np.int64((np.float64(shifted).view(np.int64) + 1023) << 52).view(np.float64)
    return _evaluate_polynomial(_EXP_COEFFICIENTS, remainder) * (
        scale if x > -_MAX_EXPONENT else 0.0
    )


@inlined
def split_exponent(x: float) -> tuple[float, float]:
    """A mantissa near 1, and the logarithm of ``x`` over it. ``x`` must be positive and normal."""
    bits = np.float64(x).view(np.int64)
    exponent = (bits - _SQRT_HALF_BITS) >> 52
    return np.int64(bits - (exponent << 52)).view(np.float64), np.int32(exponent) * _LOG_TWO


@inlined
def compute_log(x: float) -> float:
    """For a positive, normal ``x``."""
    mantissa, log_scale = split_exponent(x)
    ratio = (mantissa - 1) / (mantissa + 1)
    series = _evaluate_polynomial(_LOG_COEFFICIENTS, ratio * ratio)
    return fused_multiply_add(ratio, series, log_scale)


@inlined
def compute_sine_map(x: float) -> tuple[float, float]:
    """``x - sin(2 π x) / (2 π)`` and its derivative, for x in [0, 1]."""
    centred = 2 * x - 1
    sine = centred * _evaluate_polynomial(_SINE_COEFFICIENTS, centred**2)
    return x + sine / 2, max(1 + _evaluate_polynomial(_COSINE_COEFFICIENTS, centred**2), 0.0)


@inlined
def compute_scaled_tail(x: float) -> float:
    """``exp(x² / 2) P(Z > x)`` for a standard normal Z and ``x >= 0``."""
    inverse = 1 / (x + _TAIL_SCALE)
    return inverse * _evaluate_polynomial(_TAIL_COEFFICIENTS, 1 - 2 * _TAIL_SCALE * inverse)


@inlined
def compute_tail_quantile(radius: float, log_radius: float) -> float:
    """The x with ``P(Z > x) = exp(-radius² / 2)``, for ``radius >= 1``."""
    mapped = 1 - 2 * _QUANTILE_SCALE / (min(log_radius, _MAX_LOG_RADIUS) + _QUANTILE_SCALE)
    return radius - (log_radius + _evaluate_polynomial(_QUANTILE_COEFFICIENTS, mapped)) / radius


@inlined
def compute_smoothstep(x: float) -> tuple[float, float]:
    """The cubic that rises from 0 to 1 on [0, 1] with zero slope at both ends, and its slope."""
    return x**2 * (3 - 2 * x), 6 * x * (1 - x)


@compiled
def sum_elements(values: Vector) -> float:
    """In four independent sums, for a length that is a multiple of four."""
    first = second = third = fourth = 0.0
    for k in range(len(values) // 4):
        first, second = first + values[4 * k], second + values[4 * k + 1]
        third, fourth = third + values[4 * k + 2], fourth + values[4 * k + 3]
    return (first + second) + (third + fourth)
