"""Fit the part of the density that behaves as a power of each matrix's determinant.

A barrier with the weight ``1 + power`` has that part's curvature at every position, whereas M could
only hold its average. The likelihood of a covariance matrix is mostly of this kind.
"""

from collections.abc import Sequence

import numpy as np

from pymc_geodesic.common.arrays import Floats
from pymc_geodesic.metrics.coordinates import BarrierCoordinates
from pymc_geodesic.metrics.matrix import MatrixInequality


def fit_determinant_powers(
    space: BarrierCoordinates,
    matrices: Sequence[MatrixInequality],
    positions: Floats,
    gradients: Floats,
    deviations: Floats,
) -> tuple[Floats, Floats]:
    """Return a power of at least 0 for each matrix, and ``gradients`` without those terms.

    The regression is on the sum of all the log-determinants' gradients, so that matrices which
    nearly coincide share one power between them.
    """
    terms, total = [], np.zeros_like(gradients)
    for matrix in (inequality.to_position(space) for inequality in matrices):
        inverses, columns = np.linalg.inv(matrix.evaluate(positions)), matrix.variable_indices
        term = inverses.reshape(len(positions), -1) @ matrix.linear[:, columns]
        terms.append((columns, term := term - term.mean(axis=0)))
        total[:, columns] += term
    powers, residuals = np.zeros(len(matrices)), gradients.copy()
    for index, (columns, term) in enumerate(terms):
        instrument = term * deviations[columns] ** 2
        if (variance := np.sum(instrument * total[:, columns])) > 0:
            powers[index] = max(np.sum(instrument * gradients[:, columns]) / variance, 0)
            residuals[:, columns] -= powers[index] * term
    return powers, residuals
