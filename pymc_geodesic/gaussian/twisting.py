"""A sequential proposal for a `Box` in which each coordinate anticipates the later bounds.

Botev's tilt replaces each later bound by an exponential factor. Here the factor is a Gaussian with
the same slope at his saddle point, so that a coordinate's mean and variance respond to the earlier
draws, as in efficient importance sampling. Its precision is a damped Laplace approximation. With
zero precision, the proposal is Botev's.

With ``C = box.factor`` and the precisions in T, the Gaussian's precision is ``Uᵀ Δ U``, where
``I + Cᵀ T C = Vᵀ Δ V`` and ``U = V C⁻¹``. Both U and V are lower triangular, with a unit diagonal.
"""

from typing import NamedTuple

import numpy as np

from pymc_geodesic.gaussian.box import Box, BoxGradient
from pymc_geodesic.gaussian.intervals import INFINITY
from pymc_geodesic.gaussian.proposal import Proposal, allocate_proposal
from pymc_geodesic.gaussian.tilting import Tilt, pull_back_tilt
from pymc_geodesic.jit import Matrix, Vector, compiled, compiled_with_runtime
from pymc_geodesic.jit.loops import add_scaled

_DAMPING, _MIN_VARIANCE = 2.0, 0.01


class Twist(NamedTuple):
    """The intermediate results of `build_proposal`."""

    precision: Vector
    """The diagonal of T."""
    variance_slope: Vector
    """The precision's derivative in the variance of its interval."""
    coupling_slope: Vector
    """The precision's derivative in the diagonal of K."""
    pivot: Vector
    """The diagonal of Δ."""
    root: Vector
    """The square root of a coordinate's precision in the proposal, which is Δ - T."""
    inner: Matrix
    """V."""
    outer: Matrix
    """U."""


@compiled_with_runtime
def build_proposal(box: Box, tilt: Tilt, is_twisted: bool) -> tuple[Proposal, Twist, float]:
    """The proposal, the values that its reverse pass needs, and the constant of its log-weights.

    A draw v stands for the point ``tilt.saddle + v / twist.root`` of the box.
    """
    size = len(box.lower)
    vectors, matrices = np.zeros((5, size)), np.zeros((2, size, size))
    twist = Twist(
        vectors[0], vectors[1], vectors[2], vectors[3], vectors[4], matrices[0], matrices[1]
    )
    if is_twisted:
        _choose_precisions(tilt, twist)
    _factor_precision(box.factor, twist)
    proposal, log_constant = allocate_proposal(size), 0.0
    for i in range(size):
        root, saddle = twist.root[i], tilt.saddle[i]
        for j in range(i):
            proposal.regression[i, j] = twist.pivot[i] * twist.outer[i, j] / (root * twist.root[j])
        proposal.shift[i] = tilt.means[i] / root
        proposal.curvature[i] = twist.precision[i] / twist.pivot[i]
        proposal.lower[i] = root * (box.lower[i] - saddle)
        proposal.upper[i] = root * (box.upper[i] - saddle)
        proposal.width[i] = min(root * box.width[i], INFINITY)
        log_constant += (proposal.shift[i] ** 2 - tilt.means[i] * saddle) / 2 - np.log(root)
    return proposal, twist, log_constant


@compiled
def _choose_precisions(tilt: Tilt, twist: Twist) -> None:
    """Laplace's ``1 / variance - 1``, damped where the interval moves far between draws.

    Such a bound is inactive for some draws, which the full precision would give large weights.
    """
    for i in range(len(tilt.means)):
        variance = tilt.variances[i] + _MIN_VARIANCE
        movement = _DAMPING * tilt.coupling[i, i] * variance
        denominator = variance * (1 + movement)
        precision = twist.precision[i] = (1 - tilt.variances[i]) / denominator
        twist.variance_slope[i] = -(1 + precision * (1 + 2 * movement)) / denominator
        twist.coupling_slope[i] = -precision * _DAMPING * variance**2 / denominator


@compiled
def _factor_precision(factor: Matrix, twist: Twist) -> None:
    """Eliminate from the last coordinate. Until its turn, a row of V holds the Schur complement."""
    inner, outer = twist.inner, twist.outer
    for i in range(len(factor) - 1, -1, -1):
        precision = twist.precision[i]
        twist.root[i] = np.sqrt(1 + max(inner[i, i], 0.0))
        pivot = twist.pivot[i] = twist.root[i] ** 2 + precision
        for j in range(i):
            outer[i, j] = inner[i, j] = (inner[i, j] + precision * factor[i, j]) / pivot
        for j in range(i):
            added, removed = precision * factor[i, j], pivot * inner[i, j]
            for k in range(j + 1):
                inner[j, k] += added * factor[i, k] - removed * inner[i, k]
        outer[i, i] = 1.0
        for j in range(i, 0, -1):
            add_scaled(-outer[i, j], factor[j, :j], outer[i, :j])


@compiled_with_runtime
def pull_back_proposal(
    box: Box, tilt: Tilt, twist: Twist, proposal: Proposal, adjoint: Proposal, gradient: BoxGradient
) -> None:
    """Add the derivatives of the constant plus a function whose gradient is in ``adjoint``.

    That argument is overwritten.
    """
    size, root, pivot = len(box.lower), twist.root, twist.pivot
    vectors = np.zeros((6, size))
    mean_adjoint, saddle_adjoint, variance_adjoint = vectors[0], vectors[1], vectors[2]
    pivot_adjoint, precision_adjoint, log_root_adjoint = vectors[3], vectors[4], vectors[5]
    for i in range(size):
        shift_adjoint = adjoint.shift[i] + proposal.shift[i]
        gradient.lower[i] += root[i] * adjoint.lower[i]
        gradient.upper[i] += root[i] * adjoint.upper[i]
        mean_adjoint[i] = shift_adjoint / root[i] - tilt.saddle[i] / 2
        saddle_adjoint[i] = -root[i] * (adjoint.lower[i] + adjoint.upper[i]) - tilt.means[i] / 2
        precision_adjoint[i] = adjoint.curvature[i] / pivot[i]
        pivot_adjoint[i] = -precision_adjoint[i] * proposal.curvature[i]
        log_root_adjoint[i] = (
            adjoint.lower[i] * proposal.lower[i]
            + adjoint.upper[i] * proposal.upper[i]
            - shift_adjoint * proposal.shift[i]
            - 1
        )
        for j in range(i):
            product = adjoint.regression[i, j] * proposal.regression[i, j]
            log_root_adjoint[i] -= product
            log_root_adjoint[j] -= product
            pivot_adjoint[i] += product / pivot[i]
            adjoint.regression[i, j] *= pivot[i] / (root[i] * root[j])
    adjoints = pivot_adjoint, precision_adjoint, log_root_adjoint
    _pull_back_factorisation(box.factor, twist, adjoint.regression, adjoints, gradient.factor)
    for i in range(size):
        variance_adjoint[i] = precision_adjoint[i] * twist.variance_slope[i]
        scale = 2 * precision_adjoint[i] * twist.coupling_slope[i]
        add_scaled(scale, box.factor[i, :i], gradient.factor[i, :i])
    pull_back_tilt(box, tilt, mean_adjoint, saddle_adjoint, variance_adjoint, gradient)


@compiled
def _pull_back_factorisation(
    factor: Matrix,
    twist: Twist,
    adjoint: Matrix,
    adjoints: tuple[Vector, Vector, Vector],
    factor_adjoint: Matrix,
) -> None:
    """The steps of `_factor_precision` in reverse, from the derivatives in U.

    The leading block of ``adjoint`` becomes the symmetric derivative in the Schur complement.
    """
    pivot_adjoint, precision_adjoint, log_root_adjoint = adjoints
    inner = twist.inner
    for i in range(len(factor)):
        precision, pivot = twist.precision[i], twist.pivot[i]
        for j in range(1, i + 1):
            total = 0.0
            for k in range(j):
                total += adjoint[i, k] * factor[j, k]
            add_scaled(-twist.outer[i, j], adjoint[i, :j], factor_adjoint[j, :j])
            adjoint[i, j] -= total
        for j in range(i):
            added = removed = 0.0
            for k in range(i):
                added += adjoint[j, k] * factor[i, k]
                removed += adjoint[j, k] * inner[i, k]
            numerator_adjoint = adjoint[i, j] / pivot - 2 * removed
            pivot_adjoint[i] -= (removed + numerator_adjoint) * inner[i, j]
            precision_adjoint[i] += (added + numerator_adjoint) * factor[i, j]
            factor_adjoint[i, j] += precision * (2 * added + numerator_adjoint)
            adjoint[i, j] = adjoint[j, i] = numerator_adjoint / 2
        precision_adjoint[i] += pivot_adjoint[i]
        adjoint[i, i] = pivot_adjoint[i] + log_root_adjoint[i] / (2 * twist.root[i] ** 2)
