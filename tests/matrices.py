"""Matrix inequalities with known distributions, for tests that need no PyMC."""

from dataclasses import replace

import numpy as np
from scipy.sparse import csr_array

from pymc_geodesic.metrics.matrix import MatrixInequality
from pymc_geodesic.metrics.nonlinear import ConstraintFunctions


def build_inequality(offset, basis):
    """Return ``offset + sum(x[k] * basis[k]) ≻ 0``."""
    return MatrixInequality(np.asarray(offset, float), csr_array(basis.reshape(len(basis), -1).T))


def build_correlation_inequality(order):
    rows, columns = np.triu_indices(order, 1)
    basis = np.zeros((len(rows), order, order))
    basis[np.arange(len(rows)), rows, columns] = 1
    return build_inequality(np.eye(order), basis + basis.mT)


def draw_random_inequality(order, n, seed=0):
    basis = np.random.default_rng(seed).normal(size=(n, order, order))
    return build_inequality(3 * np.eye(order), (basis + basis.mT) / 2)


def build_matrix_functions(*matrices, scalars=None):
    scalars = scalars or ConstraintFunctions.build_empty(matrices[0].linear.shape[1])
    names = [*scalars.names, *(f"matrix[{index}]" for index in range(len(matrices)))]
    return replace(scalars, names=names, matrices=matrices)


def compute_eigenvalues(inequality, x):
    return np.linalg.eigvalsh(inequality.evaluate(x))


def draw_correlations(order, count, rng):
    """Draw the upper triangles of uniform correlation matrices, by normalising Wishart draws."""
    vectors = rng.normal(size=(count, order, order + 1))
    vectors /= np.linalg.norm(vectors, axis=-1, keepdims=True)
    return (vectors @ vectors.mT)[:, *np.triu_indices(order, 1)]


def build_symmetric_basis(order):
    """Return a matrix for each element of the upper triangle."""
    rows, columns = np.triu_indices(order)
    basis = np.zeros((len(rows), order, order))
    basis[np.arange(len(rows)), rows, columns] = basis[np.arange(len(rows)), columns, rows] = 1
    return basis
