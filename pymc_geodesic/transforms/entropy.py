"""The gradient of an entropy function, and its inverse, in compiled code.

Each coordinate v has a link function, ``w log(lower_slack / upper_slack) + m v``, minus its value
at a typical position. The links are the gradient of a convex function whose slope is infinite at
every bound. So for any dual vector, exactly one position has links that differ from it by a
combination of the equalities' rows. With the links' derivatives as its Hessian diagonal, the
factored barrier metric gives the Newton steps and the Jacobian determinant.

Among many constraints, one logarithm is a small part of the sum, and an ordinary dual vector would
require a slack such as 1e-500. The links then have another term, ``-w κ typical_slack / slack``,
which keeps the slack in floating-point range.
"""

from math import exp, expm1, log, log1p

import numpy as np

from pymc_geodesic.jit import Record, Vector, compiled
from pymc_geodesic.jit.loops import add_scaled, all_finite, clear, copy
from pymc_geodesic.metrics.barrier import Metric, factor_metric, solve_with_correction

_MAX_ITERATIONS = 300
"""An equality can lower a log-slack by only about 1 in each iteration."""
_TOLERANCE, _STAGNATION_TOLERANCE = 1e-9, 1e-6
"""Relative slack changes that end the iteration: immediately, and once they stop decreasing."""
_MAX_LOG_SHRINK = 0.7
"""The limit for a link with κ > 0. A step can overshoot many such bounds, and few stay active."""
_SMALL_SLACK_RATIO = 0.5
"""Below this fraction of its typical value, a slack is more accurate than `offset`."""


class Entropy(Record):
    """The parameters of the links, and the state of the Newton iteration that inverts them."""

    metric: Metric
    typical: Vector
    typical_lower_slack: Vector
    typical_upper_slack: Vector
    weights: Vector
    """The coefficient w of each bounded coordinate."""
    reciprocal: Vector
    """The coefficient κ of each bounded coordinate."""
    linear: Vector
    """The coefficient m of each coordinate."""

    offset: Vector
    """The current position minus `typical`."""
    lower_slack: Vector
    upper_slack: Vector
    links: Vector
    equality_error: Vector
    """The current position minus a position that satisfies the equalities."""
    right_hand_side: Vector
    newton_step: Vector


@compiled
def set_position(entropy: Entropy, position: Vector) -> bool:
    """Evaluate the links and factor the metric at `position`. Return False on failure."""
    lower, upper, is_interior = entropy.metric.lower, entropy.metric.upper, True
    for i in range(len(position)):
        entropy.offset[i] = position[i] - entropy.typical[i]
    for i in range(len(lower)):
        entropy.lower_slack[i] = position[i] - lower[i]
        is_interior &= entropy.lower_slack[i] > 0
    for i in range(len(upper)):
        entropy.upper_slack[i] = upper[i] - position[i]
        is_interior &= entropy.upper_slack[i] > 0
    return is_interior and _linearize_links(entropy)


@compiled
def invert_map(entropy: Entropy, dual: Vector, position: Vector) -> bool:
    """Write the preimage of `dual` to `position`, and factor the metric there.

    Returns False if double precision cannot resolve the preimage. Newton's method always starts at
    the typical position, so the result depends only on `dual`.
    """
    hessian_diagonal, equality_error = entropy.metric.hessian_diagonal, entropy.equality_error
    right_hand_side, newton_step = entropy.right_hand_side, entropy.newton_step
    clear(entropy.offset)
    clear(equality_error)
    copy(entropy.typical_lower_slack, entropy.lower_slack)
    copy(entropy.typical_upper_slack, entropy.upper_slack)
    previous_change = np.inf
    for _ in range(_MAX_ITERATIONS):
        if not _linearize_links(entropy):
            return False
        for i in range(len(right_hand_side)):
            residual = dual[i] - entropy.links[i]
            right_hand_side[i] = residual + hessian_diagonal[i] * equality_error[i]
        # Round-off from the first iterations would be large relative to slacks that are now tiny.
        _write_position(entropy, position)
        add_scaled(-1.0, equality_error, position)
        solve_with_correction(entropy.metric, position, right_hand_side, newton_step)
        if not all_finite(newton_step):
            return False
        change = _apply_newton_step(entropy)
        if change < _TOLERANCE or previous_change / 2 < change < _STAGNATION_TOLERANCE:
            _write_position(entropy, position)
            return True
        previous_change = change
    return False


@compiled
def compute_log_det_gradient(entropy: Entropy, out: Vector) -> None:
    """Write to `out` the position gradient of the log-determinant of the last factored metric."""
    variance, weights = entropy.metric.variance, entropy.weights
    lower_slack, upper_slack = entropy.lower_slack, entropy.upper_slack
    clear(out)
    for i in range(len(lower_slack)):
        factor = 1 + 2 * entropy.reciprocal[i] * entropy.typical_lower_slack[i] / lower_slack[i]
        out[i] -= variance[i] / lower_slack[i] * weights[i] / lower_slack[i] * factor
    for i in range(len(upper_slack)):
        factor = 1 + 2 * entropy.reciprocal[i] * entropy.typical_upper_slack[i] / upper_slack[i]
        out[i] += variance[i] / upper_slack[i] * weights[i] / upper_slack[i] * factor


@compiled
def _linearize_links(entropy: Entropy) -> bool:
    """Update the links and their derivatives, and return whether the metric could be factored."""
    offset, links, hessian_diagonal = entropy.offset, entropy.links, entropy.metric.hessian_diagonal
    weights, reciprocal = entropy.weights, entropy.reciprocal
    lower_slack, typical_lower = entropy.lower_slack, entropy.typical_lower_slack
    upper_slack, typical_upper = entropy.upper_slack, entropy.typical_upper_slack
    for i in range(len(offset)):
        links[i], hessian_diagonal[i] = entropy.linear[i] * offset[i], entropy.linear[i]
    for i in range(len(lower_slack)):
        link, slope = _compute_link(lower_slack[i], typical_lower[i], offset[i], reciprocal[i])
        links[i] += weights[i] * link
        hessian_diagonal[i] += weights[i] / lower_slack[i] * slope
    for i in range(len(upper_slack)):
        link, slope = _compute_link(upper_slack[i], typical_upper[i], -offset[i], reciprocal[i])
        links[i] -= weights[i] * link
        hessian_diagonal[i] += weights[i] / upper_slack[i] * slope
    return all_finite(links) and factor_metric(entropy.metric)


@compiled
def _compute_link(
    slack: float, typical: float, offset: float, reciprocal: float
) -> tuple[float, float]:
    """Return one bound's link for a weight of 1, and its derivative in ``log(slack)``."""
    is_small = slack < _SMALL_SLACK_RATIO * typical
    log_ratio = log(slack / typical) if is_small else log1p(offset / typical)
    return log_ratio + reciprocal * offset / slack, 1 + reciprocal * typical / slack


@compiled
def _shrink_slack(slack: float, change: float, reciprocal: float) -> tuple[float, float]:
    """Return the new slack and its difference from `slack`, for a negative linear `change`."""
    log_ratio = -min(log1p(-change / slack), _MAX_LOG_SHRINK) if reciprocal else change / slack
    return slack * exp(log_ratio), slack * expm1(log_ratio)


@compiled
def _apply_newton_step(entropy: Entropy) -> float:
    """Apply ``entropy.newton_step``, and return the maximum relative slack change that it requests.

    A slack grows linearly and shrinks exponentially, or hyperbolically if κ > 0. In every case the
    step undershoots on an isolated link, so it needs no damping, and it never crosses a bound.
    """
    offset, equality_error, reciprocal = entropy.offset, entropy.equality_error, entropy.reciprocal
    lower_slack, upper_slack = entropy.lower_slack, entropy.upper_slack
    max_change = 0.0
    for i in range(len(offset)):
        requested = applied = entropy.newton_step[i] - equality_error[i]
        if i < len(lower_slack):
            max_change = max(max_change, abs(requested) / lower_slack[i])
            if requested < 0:
                lower_slack[i], applied = _shrink_slack(lower_slack[i], requested, reciprocal[i])
        if i < len(upper_slack):
            max_change = max(max_change, abs(requested) / upper_slack[i])
            if requested > 0:
                upper_slack[i], change = _shrink_slack(upper_slack[i], -requested, reciprocal[i])
                applied = -change
            else:
                upper_slack[i] -= applied
        if i < len(lower_slack) and requested > 0:
            lower_slack[i] += applied
        offset[i] += applied
        equality_error[i] = applied - requested
    return max_change


@compiled
def _write_position(entropy: Entropy, position: Vector) -> None:
    """Write the current iterate to `position`, using a slack where that is more accurate."""
    for i in range(len(position)):
        position[i] = entropy.typical[i] + entropy.offset[i]
    for i in range(len(entropy.lower_slack)):
        if entropy.lower_slack[i] < _SMALL_SLACK_RATIO * entropy.typical_lower_slack[i]:
            position[i] = entropy.metric.lower[i] + entropy.lower_slack[i]
    for i in range(len(entropy.upper_slack)):
        if entropy.upper_slack[i] < _SMALL_SLACK_RATIO * entropy.typical_upper_slack[i]:
            position[i] = entropy.metric.upper[i] - entropy.upper_slack[i]
