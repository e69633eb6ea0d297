"""A Gaussian box as conditions on a standard normal vector z: ``lower <= factor @ z <= upper``."""

from typing import NamedTuple

import numpy as np

from pymc_geodesic.common.arrays import Ints
from pymc_geodesic.gaussian.intervals import INFINITY
from pymc_geodesic.jit import Matrix, Vector, compiled, compiled_with_runtime


class Row(NamedTuple):
    """Views of a box's packed parameters, or of the derivatives in them."""

    mean: Vector
    covariance: Matrix
    lower: Vector
    upper: Vector


class Box(NamedTuple):
    """The Cholesky factor of the covariance is ``scale[:, None] * factor``."""

    factor: Matrix
    """Lower triangular, with a unit diagonal."""
    scale: Vector
    lower: Vector
    upper: Vector
    width: Vector
    """``upper - lower``, without the round-off of subtracting the mean from both."""


class BoxGradient(NamedTuple):
    """Derivatives in the fields of a `Box`. Only the strict lower triangle of `factor` counts."""

    factor: Matrix
    lower: Vector
    upper: Vector


@compiled_with_runtime
def split_row(elements: Vector, size: int) -> Row:
    """``elements`` holds the mean, the lower bounds, the upper bounds and the covariance."""
    covariance = elements[3 * size :].reshape(size, size)
    return Row(
        elements[:size], covariance, elements[size : 2 * size], elements[2 * size : 3 * size]
    )


@compiled
def factor_in_place(matrix: Matrix) -> bool:
    """Overwrite the lower triangle by its Cholesky factor. False if it is not positive definite."""
    for i in range(len(matrix)):
        for j in range(i + 1):
            total = matrix[i, j]
            for k in range(j):
                total -= matrix[i, k] * matrix[j, k]
            if j < i:
                matrix[i, j] = total / matrix[j, j]
            elif 0 < total < np.inf:
                matrix[i, i] = np.sqrt(total)
            else:
                return False
    return True


@compiled_with_runtime
def standardise_box(row: Row, indices: Ints) -> tuple[Box, bool]:
    """The box of these coordinates, and whether their mean and covariance are valid."""
    (mean, covariance, lower, upper), size = row, len(indices)
    rows = np.zeros((size + 4, size))
    box = Box(rows[:size], rows[size], rows[size + 1], rows[size + 2], rows[size + 3])
    for k, i in enumerate(indices):
        for m, j in enumerate(indices[: k + 1]):
            box.factor[k, m] = (covariance[i, j] + covariance[j, i]) / 2
    is_valid = factor_in_place(box.factor)
    for k, i in enumerate(indices):
        scale = box.scale[k] = box.factor[k, k]
        for m in range(k + 1):
            box.factor[k, m] /= scale
        box.lower[k] = max((lower[i] - mean[i]) / scale, -INFINITY)
        box.upper[k] = min((upper[i] - mean[i]) / scale, INFINITY)
        box.width[k] = min((upper[i] - lower[i]) / scale, INFINITY)
        is_valid &= np.isfinite(mean[i])
    return box, is_valid


@compiled
def pull_back_standardisation(box: Box, gradient: BoxGradient) -> None:
    """Overwrite ``gradient`` by the derivatives in the original bounds and covariance.

    Those in the covariance fill the lower triangle, where each element stands for its mirror too.
    """
    factor, adjoint, scale = box.factor, gradient.factor, box.scale
    for i in range(len(scale)):
        total = gradient.lower[i] * box.lower[i] + gradient.upper[i] * box.upper[i]
        for j in range(i):
            total += adjoint[i, j] * factor[i, j]
            adjoint[i, j] /= scale[i]
        adjoint[i, i] = -total / scale[i]
        gradient.lower[i] /= scale[i]
        gradient.upper[i] /= scale[i]
    # The steps of `factor_in_place`, in reverse.
    for i in range(len(scale) - 1, -1, -1):
        for j in range(i, -1, -1):
            adjoint[i, j] /= scale[j] * (2 if i == j else 1)
            adjoint_of_total = adjoint[i, j]
            if j < i:
                adjoint[j, j] -= adjoint_of_total * factor[i, j] * scale[i]
            for k in range(j):
                adjoint[i, k] -= adjoint_of_total * factor[j, k] * scale[j]
                adjoint[j, k] -= adjoint_of_total * factor[i, k] * scale[i]
