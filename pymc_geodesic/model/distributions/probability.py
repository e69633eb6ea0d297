"""`compute_mvn_log_probability`, and the choice of its tolerance inside a distribution."""

from math import prod
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.distributions.dist_math import check_parameters
from pytensor.graph.basic import Variable
from pytensor.tensor.variable import TensorVariable

from pymc_geodesic.gaussian.accuracy import (
    MAX_PLACKETT_DIMENSION,
    choose_tolerance,
    measure_imbalance,
    predict_seconds,
    predict_tolerance,
)
from pymc_geodesic.gaussian.ordering import BISECTION_ORDER, GREEDY_ORDER
from pymc_geodesic.gaussian.points import MAX_DIMENSION
from pymc_geodesic.model.distributions.box_op import BoxLogProbability
from pymc_geodesic.model.distributions.parameters import (
    convert_bounds,
    convert_gaussian,
    get_known_shape,
    is_data,
    require_broadcastable,
)
from pymc_geodesic.model.graph.traversal import is_constant

type GaussianBox = tuple[TensorVariable, TensorVariable, TensorVariable, TensorVariable]
"""The mean, the covariance, and the lower and upper bounds."""

_DEFAULT_SECONDS, _CONSTANT_SECONDS = 1e-3, 2e-2
"""The time budget that sets a small problem's tolerance: for each call, or once for constants."""
_MAX_GRADIENT_SECONDS, _MAX_CALL_SECONDS = 1.0, 60.0
_GRADIENTS_PER_RUN = 120_000
"""Four chains of 2,000 draws, at 15 gradients each."""


def compute_mvn_log_probability(
    mu: Any,
    cov: Any,
    lower: Any = None,
    upper: Any = None,
    *,
    tolerance: float | None = None,
    reorder: bool | None = None,
) -> TensorVariable:
    """The log-probability that a multivariate normal lies between ``lower`` and ``upper``.

    The result is a deterministic, differentiable tensor. Leading axes are a batch, and broadcast.

    Parameters
    ----------
    mu, cov
        The mean, with shape (..., d), and the covariance, with shape (..., d, d).
    lower, upper
        The bounds, which may be variables. None and infinite elements mean no bound.
    tolerance
        The root mean square error to aim at, in each log-probability. The default is at most
        0.0005, and far less for a few small boxes. If a model multiplies the result by N, pass
        ``0.0002 / sqrt(N)``. It has no effect on one or two dimensions, on diagonal
        covariances, or on three dimensions if the probability is above 1e-6.
    reorder
        Integrate the most restrictive coordinates first. That reaches the tolerance sooner, but
        the value jumps by about its error where the order changes. By default it is done only if
        all arguments are constants or data.

    Examples
    --------
    >>> compute_mvn_log_probability(0, [[1, 0.5], [0.5, 1]], lower=0).eval()  # log(1 / 3)
    """
    mean, covariance = convert_gaussian(mu, cov)
    shape = get_known_shape(covariance)
    bounds = convert_bounds(lower, upper, shape[-1], f"`cov` has shape {shape}", allow_equal=True)
    require_broadcastable(
        mu=(mean, 1), cov=(covariance, 2), lower=(bounds[0], 1), upper=(bounds[1], 1)
    )
    if tolerance is not None and not 0 < tolerance < np.inf:
        raise ValueError(f"`tolerance` must be a positive number, not {tolerance!r}.")
    box = (mean, covariance, *bounds)
    if sizes := _find_sizes(box):
        box_count = max(sizes[1], 1)
        default_tolerance = choose_tolerance(sizes[0], box_count, box_count)
        seconds = predict_seconds(*sizes, tolerance or default_tolerance)
        if seconds > _MAX_CALL_SECONDS:
            raise ValueError(
                f"{sizes[1]:,} Gaussian log-probabilities in {sizes[0]} dimensions would take "
                f"about {seconds:,.0f} s, and the limit is {_MAX_CALL_SECONDS:.0f} s. Pass a "
                "larger `tolerance`."
            )
    if tolerance is None:
        seconds = _CONSTANT_SECONDS if all(map(is_constant, box)) else _DEFAULT_SECONDS
        attainable = _predict_attainable_tolerance(box, seconds)
        tolerance = pt.minimum(_choose_symbolic_tolerance(box, 1), attainable)
    is_greedy = is_data(box) if reorder is None else reorder
    return _integrate_boxes(box, tolerance, GREEDY_ORDER if is_greedy else BISECTION_ORDER)


def compute_box_term(
    subject: str,
    box: GaussianBox,
    observations: Variable,
    *,
    is_outcome: bool = False,
    order: int = BISECTION_ORDER,
) -> TensorVariable:
    """The log-probability of each box, accurate enough for the rows of ``observations``.

    If ``is_outcome``, each box is an orthant whose probability is a row's whole likelihood.
    ``order`` applies unless the box is a constant of the posterior.
    """
    sizes, shape = _find_sizes(box), get_known_shape(observations)[:-1]
    row_count = prod(length or 1 for length in shape)
    dimension, box_count = sizes or (1, 1)
    tolerance = choose_tolerance(dimension, max(box_count, 1), max(row_count, box_count, 1))
    if is_data(box):
        # It is a constant of the posterior, and must stay one of the graph to be computed once.
        if all(map(is_constant, box)):
            tolerance = pt.minimum(tolerance, _predict_attainable_tolerance(box, _CONSTANT_SECONDS))
        attainable = _predict_attainable_tolerance(box, _MAX_GRADIENT_SECONDS)
        return _integrate_boxes(box, pt.maximum(attainable, tolerance), GREEDY_ORDER)
    if sizes and (seconds := predict_seconds(*sizes, tolerance)) > _MAX_GRADIENT_SECONDS:
        raise ValueError(
            f"{subject} has {max(row_count, box_count):,} rows in {dimension} dimensions. With a "
            f"negligible bias, each gradient would take about {seconds:,.1f} s and a default run "
            f"{seconds * _GRADIENTS_PER_RUN / 3600:,.0f} CPU hours; the limit is "
            f"{_MAX_GRADIENT_SECONDS:.0f} s for each gradient. Use fewer rows or dimensions, or "
            "latent variables with `constrain`. Split independent blocks into variables of their "
            "own, and use a univariate distribution if the covariance is diagonal."
        )
    is_exact = sizes is not None and dimension <= MAX_PLACKETT_DIMENSION
    imbalance = _measure_orthant_imbalance(box) if is_outcome and not is_exact else 1
    tolerance = _choose_symbolic_tolerance(box, pt.prod(observations.shape[:-1]), imbalance)
    return _integrate_boxes(box, tolerance, order)


def _choose_symbolic_tolerance(box: GaussianBox, row_count: Any, imbalance: Any = 1) -> Any:
    dimension, box_count = box[1].shape[-1].astype("float64"), _count_boxes(box)
    return choose_tolerance(dimension, box_count, pt.maximum(row_count, box_count), imbalance)


def _measure_orthant_imbalance(box: GaussianBox) -> TensorVariable:
    """The finite bounds are zero."""
    mean = _broadcast_vectors(box)[0]
    variances = 1 - pt.erf(mean / pt.sqrt(2 * pt.diagonal(box[1], axis1=-2, axis2=-1))) ** 2
    return measure_imbalance(variances.sum(tuple(range(mean.ndim - 1))) / _count_boxes(box))


def _broadcast_vectors(box: GaussianBox) -> list[TensorVariable]:
    mean, covariance, lower, upper = box
    return list(pt.broadcast_arrays(mean, lower, upper, covariance[..., 0])[:3])


def _count_boxes(box: GaussianBox) -> TensorVariable:
    """At least 1, so that it can divide."""
    return pt.maximum(pt.prod(_broadcast_vectors(box)[0].shape[:-1]), 1).astype("float64")


def _find_sizes(box: GaussianBox) -> tuple[int, int] | None:
    """The dimension and the number of boxes, unless a shape is symbolic."""
    mean, covariance, lower, upper = map(get_known_shape, box)
    if (dimension := covariance[-1]) is None:
        return None
    if dimension > MAX_DIMENSION:
        raise ValueError(f"A Gaussian box has at most {MAX_DIMENSION} dimensions, not {dimension}.")
    batches: list[Any] = [mean[:-1], covariance[:-2], lower[:-1], upper[:-1]]
    if any(None in batch for batch in batches):
        return None
    return dimension, prod(np.broadcast_shapes(*batches))


def _predict_attainable_tolerance(box: GaussianBox, seconds: float) -> TensorVariable:
    return predict_tolerance(box[1].shape[-1].astype("float64"), _count_boxes(box), seconds)


def _integrate_boxes(box: GaussianBox, tolerance: Any, order: int) -> TensorVariable:
    mean, lower, upper = _broadcast_vectors(box)
    *batch_shape, size = (mean.shape[axis] for axis in range(mean.ndim))
    covariance = pt.broadcast_to(box[1], (*batch_shape, size, size)).flatten(mean.ndim)
    tolerances = pt.full((*batch_shape, 1), tolerance, dtype="float64")
    rows = pt.concatenate([mean, lower, upper, covariance, tolerances], axis=-1)
    rows = rows.reshape((prod(batch_shape), size * (size + 3) + 1))
    values = BoxLogProbability(order)(rows)[0].reshape(batch_shape)
    return check_parameters(
        values,
        ~pt.isnan(values),
        box[2] <= box[3],
        msg="finite mu, positive definite cov, lower <= upper",
    )
