"""The error and the cost of each cubature rule, and the error that a posterior tolerates.

The error models are fitted to Wishart, equicorrelated, autoregressive, ordering and one-factor
covariances. Each has the form ``scale * steepness**exponent * point_count**-rate``, where the
steepness is the mean ratio of a coordinate's variance to that given the earlier ones. They cover
the root mean square error of the gradient too, which grows with it faster than that of the value.
"""

import warnings
from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from pymc_geodesic.jit import compiled

BLOCK_SIZE = 128
"""The number of points that are processed together, and the minimum that a rule uses."""
MAX_PLACKETT_DIMENSION, MAX_LATTICE_DIMENSION = 3, 4
LATTICE_RATE, LATTICE_SCALES = 2.0, (1.0, 16.0)
"""In three and four dimensions. The exponent is the number of the lattice's coordinates, so that
its spacing follows the width of a step in the integrand, which is ``steepness**-0.5``."""
SOBOL_SCALE, SOBOL_EXPONENT, MIN_VARIATION = 2.0, 0.25, 0.01
"""The scale is multiplied by the weights' coefficient of variation, in quadrature with
``MIN_VARIATION * sqrt(steepness)``. Equal weights give an exact value but not an exact gradient,
and the first points may miss a steep box's small regions of low weight."""
_PLACKETT_SECONDS = 1e-6

_MAX_BIAS = 0.1 / 2500**0.5
"""In posterior standard deviations: a tenth of the Monte Carlo error at an ESS of 2,500."""
_MAX_TOLERANCE, _MIN_OUTCOME_VARIANCE = _MAX_BIAS / 4, 1e-4


def _predict_sobol_rate(dimension: Any) -> Any:
    return 0.5 + 0.35 / (1 + dimension / 40)


predict_sobol_rate = compiled(_predict_sobol_rate)


def choose_tolerance(dimension: Any, box_count: Any, row_count: Any, imbalance: Any = 1) -> Any:
    """The error in each log-probability that biases a posterior by at most `_MAX_BIAS`.

    The bias is at most the posterior standard deviation of the total error, and the errors of
    different boxes are independent. That gives a bound which holds for any model. With many rows
    the posterior is narrow, and only the error's gradient counts, relative to the square root of
    the Fisher information. That gives a fitted estimate which does not grow with ``box_count``.

    The arguments may be symbolic. ``imbalance`` is from `measure_imbalance`.
    """
    # The lattice's error model has a margin of its own.
    mean_gain = 4 + (dimension > MAX_LATTICE_DIMENSION) * 16 / dimension
    # A single box may be far worse than the average of many.
    fitted_gain = mean_gain * (1 + 0.5 * box_count**-0.5) * imbalance
    gain = _compute_min(row_count**0.5, fitted_gain)
    return _compute_min(_MAX_BIAS / gain, _MAX_TOLERANCE) * (box_count / row_count) ** 0.5


def measure_imbalance(variances: Any) -> Any:
    """From the mean of ``4 p (1 - p)`` for each binary outcome of probability p, possibly symbolic.

    The Fisher information about the correlation of two outcomes falls with the product of their
    variances, whether an outcome is rare or is well predicted. The power mean is a smooth maximum.
    """
    return ((variances + _MIN_OUTCOME_VARIANCE) ** -4).mean() ** 0.25


def _compute_min(first: Any, second: Any) -> Any:
    """For tensors as well as numbers."""
    return (first + second - abs(first - second)) / 2


def predict_seconds(dimension: int, box_count: int, tolerance: float) -> float:
    """The typical CPU time of the values and gradients of ``box_count`` boxes."""
    if dimension <= MAX_PLACKETT_DIMENSION:
        return box_count * _PLACKETT_SECONDS
    if dimension <= MAX_LATTICE_DIMENSION:
        point_count = (2 * LATTICE_SCALES[dimension - 3] / tolerance) ** (1 / LATTICE_RATE)
    else:
        scale, rate = _predict_sobol_scale(dimension), _predict_sobol_rate(dimension)
        point_count = (scale / tolerance) ** (1 / rate)
    return box_count * max(point_count, BLOCK_SIZE) * _predict_point_seconds(dimension)


def predict_tolerance(dimension: Any, box_count: Any, seconds: float) -> Any:
    """What the Sobol rule typically reaches in this time. The sizes may be symbolic."""
    point_count = seconds / (box_count * _predict_point_seconds(dimension))
    return _predict_sobol_scale(dimension) * point_count ** -_predict_sobol_rate(dimension)


def _predict_sobol_scale(dimension: Any) -> Any:
    return SOBOL_SCALE * 0.025 * dimension**0.5


def _predict_point_seconds(dimension: Any) -> Any:
    return dimension * (20e-9 + 0.1e-9 * dimension)


def _warn_in_python() -> None:
    warnings.warn(
        "A Gaussian log-probability has over twice its tolerated error at the maximum point count. "
        "Unless this occurs only during tuning, the result may be biased: use fewer dimensions, "
        "or a covariance that is further from singular.",
        RuntimeWarning,
        stacklevel=1,
    )


@intrinsic
def warn_of_excess_error(context: Any) -> Any:
    """For compiled code that has released the GIL, where Numba's object mode does not work."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        python = context.get_python_api(builder)
        lock = python.gil_ensure()
        function = python.unserialize(python.serialize_object(_warn_in_python))
        result = python.call_function_objargs(function, [])
        python.decref(function)
        python.decref(result)
        python.gil_release(lock)
        with cgutils.if_unlikely(builder, cgutils.is_null(builder, result)):
            context.call_conv.return_exc(builder)
        return context.get_dummy_value()

    return types.none(), generate
