"""Small polytopes for the tests of the geometry."""

import numpy as np

from pymc_geodesic.reference import Geometry

TRIANGLE = Geometry([[-1, 0], [0, -1], [1, 1]], [0, 0, 1])


def draw_constraints(rng, dim=3):
    """Return A and b for a simplex around the origin, plus ``dim + 1`` random constraints."""
    A = np.vstack([-np.eye(dim), np.ones(dim), rng.normal(size=(dim + 1, dim))])
    return A, rng.uniform(0.5, 1.5, len(A))


def draw_metric_options(rng, A):
    """Return constraint weights and a rank-deficient M for `A`, as keyword arguments."""
    root = rng.normal(size=(A.shape[1] - 1, A.shape[1]))
    return {"weights": rng.uniform(0.3, 3, len(A)), "M": root.T @ root}


def differentiate(function, x, step=1e-5):
    """Return the central differences of `function` at `x`, with the direction on the last axis."""
    shifts = step * np.eye(len(x))
    return np.stack([function(x + e) - function(x - e) for e in shifts], axis=-1) / (2 * step)
