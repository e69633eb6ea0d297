"""Fit a Gaussian to draws in the coordinates of an `EntropicMap`."""

from typing import NamedTuple

import numpy as np
from scipy.linalg import qr, solve_triangular
from scipy.optimize import isotonic_regression

from pymc_geodesic.common.arrays import Floats
from pymc_geodesic.transforms.bijection import EntropicMap

_FOLD_COUNT = 8


class Gaussian(NamedTuple):
    """``y = mean + root @ z`` for a standard normal z. A diagonal `root` is stored as a vector."""

    mean: Floats
    root: Floats


def fit_gaussian(entropic_map: EntropicMap, positions: Floats | None, *, dense: bool) -> Gaussian:
    """Fit a Gaussian to the images of `positions`, with a diagonal covariance unless `dense`.

    If `positions` is None, the covariance comes from the constraints alone.
    """
    if positions is None:
        y, link_sd = None, np.sqrt(entropic_map.hessian_diagonal)
    else:
        links = entropic_map.compute_links(positions)
        y, link_sd = entropic_map.to_unconstrained(links), links.std(axis=0)
    mean = np.zeros(len(entropic_map.nonbasic_indices)) if y is None else y.mean(axis=0)
    if not dense:
        return Gaussian(
            mean, link_sd[entropic_map.nonbasic_indices] if y is None else y.std(axis=0)
        )
    # This covariance is exact for independent links, and a good approximation on most polytopes.
    upper = qr(link_sd[:, None] * entropic_map.compute_basis(), mode="r")[0][: len(mean)]
    root = upper.T * np.sign(upper.diagonal())
    if y is None:
        return Gaussian(mean, root)
    whitened = solve_triangular(root, (y - mean).T, lower=True).T
    return Gaussian(mean, root @ _estimate_covariance_root(whitened))


def _estimate_covariance_root(draws: Floats) -> Floats:
    """Return the symmetric root of the covariance of centred `draws`, with shrunk eigenvalues.

    Each eigenvalue is estimated on held-out draws, because the sample eigenvalues are
    overdispersed, especially when there are few draws.
    """
    gram, variances = draws.T @ draws, np.zeros(draws.shape[1])
    # The folds are contiguous, since consecutive draws of a chain are correlated.
    for fold in np.array_split(draws, _FOLD_COUNT):
        variances += np.sum((fold @ np.linalg.eigh(gram - fold.T @ fold)[1]) ** 2, axis=0)
    eigenvectors = np.linalg.eigh(gram)[1]
    return (eigenvectors * np.sqrt(isotonic_regression(variances / len(draws)).x)) @ eigenvectors.T
