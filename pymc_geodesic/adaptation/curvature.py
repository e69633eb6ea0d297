"""Estimate the mass matrix M, the curvature of the log-density, from draws and their gradients.

The solution of ``M Cov(position) M = Cov(gradient)`` is the precision of any truncated Gaussian,
whether or not the draws have mixed. It is zero for uniform and exponential targets. It is solved
for each coordinate, and then in the subspace that the draws determine, where it is shrunk towards
that diagonal by its own noise.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import linalg

from pymc_geodesic.adaptation.tails import compute_deviations
from pymc_geodesic.adaptation.window import MAX_TABLE_SIZE
from pymc_geodesic.common.arrays import Floats
from pymc_geodesic.metrics.coordinates import BarrierCoordinates

_SPEEDUP_MARGIN = 1.5
"""A factor must repay its cost by this ratio, since the prediction assumes a constant curvature."""
_MIN_COUPLING = 0.5
"""With a smaller sum of squared off-diagonal curvatures, no eigenvalue is far from the diagonal."""
_NEGLIGIBLE_CURVATURE = 1e-6
"""Relative to the precision of the draws, such a curvature is round-off and affects no step."""
_MIN_SIGNAL_TO_NOISE = 3.0
"""A principal component is noise unless its singular value exceeds this multiple of the median."""


class _Draws(NamedTuple):
    """Centred draws of the coordinates with curvature, scaled to make its diagonal estimate 1."""

    positions: Floats
    gradients: Floats
    barrier: Floats
    other_positions: Floats
    """The remaining coordinates, such as row activities, scaled to make their barrier 1."""
    dim: int


class _Fit(NamedTuple):
    """The matrix ``diag(diagonal) + factor.T @ factor``, in the coordinates of `_Draws`."""

    diagonal: Floats
    factor: Floats
    speedup: float
    """The predicted step count with the diagonal estimate, divided by that with this matrix."""
    excluded_axes: Floats | None = None
    """If given, `diagonal` acts only orthogonally to them, which takes a dense factor."""

    @property
    def rank(self) -> int:
        return len(self.factor if self.excluded_axes is None else self.diagonal)

    def build_terms(self) -> tuple[Floats, Floats]:
        """Return a diagonal and a factor of `rank` rows, whose terms add up to the matrix."""
        if (axes := self.excluded_axes) is None:
            return self.diagonal, self.factor
        remainder = np.sqrt(self.diagonal[:, None]) * (np.eye(self.rank) - axes.T @ axes)
        return np.zeros(self.rank), np.linalg.qr(np.vstack([self.factor, remainder]), mode="r")


def estimate_curvature(
    positions: Floats,
    gradients: Floats,
    deviations: Floats,
    dim: int,
    estimate_step_cost: Callable[[int], float],
    barrier: Floats | None = None,
) -> tuple[Floats, Floats]:
    """Return the diagonal and the low-rank factor of M, from one draw in each row of `positions`.

    `deviations` standardises the coordinates, and `dim` is the dimension of the feasible set. The
    factor has no rows unless its speedup outweighs ``estimate_step_cost(rank)``, in a metric to
    whose diagonal the bounds typically add `barrier`.
    """
    positions = (positions - positions.mean(axis=0)) / deviations
    gradients = (gradients - gradients.mean(axis=0)) * deviations
    diagonal, factor = np.sqrt(np.mean(gradients**2, axis=0)), np.zeros((0, len(deviations)))
    diagonal[diagonal <= _NEGLIGIBLE_CURVATURE] = 0
    support = diagonal > 0
    # The gradient variance that a coordinate does not explain itself comes from the others.
    coupling = np.sum(diagonal**2 - np.mean(positions * gradients, axis=0) ** 2)
    if min(int(support.sum()), dim) > 1 and coupling > _MIN_COUPLING:
        barrier = np.zeros_like(diagonal) if barrier is None else barrier * deviations**2
        barrier, root = np.minimum(barrier, 1 / _NEGLIGIBLE_CURVATURE), np.sqrt(diagonal[support])
        draws = _Draws(
            positions[:, support] * root,
            gradients[:, support] / root,
            barrier[support] / root**2,
            positions[:, ~support] * np.sqrt(barrier[~support]),
            dim,
        )
        fits = _list_fits(draws)
        gains = [fit.speedup * estimate_step_cost(0) / estimate_step_cost(fit.rank) for fit in fits]
        if max(gains, default=0) > _SPEEDUP_MARGIN:
            scaled_diagonal, scaled_factor = fits[np.argmax(gains)].build_terms()
            factor = np.zeros((len(scaled_factor), len(deviations)))
            diagonal[support], factor[:, support] = scaled_diagonal * root**2, scaled_factor * root
    return diagonal / deviations**2, factor / deviations


def count_full_rank_samples(dim: int) -> int:
    """Return the draw count that a full-rank M needs: one for each dimension, plus a margin."""
    return int(1.3 * dim) + 5


def count_distinct_rows(positions: Floats) -> int:
    """Count the draws in `positions`, without the consecutive repeats that rejections cause."""
    return 1 + int(np.any(positions[1:] != positions[:-1], axis=1).sum())


def _list_fits(draws: _Draws) -> list[_Fit]:
    """Fit every direction if the draws suffice, and otherwise those that stand out from noise."""
    size = draws.positions.shape[1]
    if count_distinct_rows(draws.positions) >= count_full_rank_samples(min(size, draws.dim)):
        return [_fit_subspace(draws, None)]
    # A narrow direction dominates the gradients, and a wide one the positions.
    narrow = _find_dominant_axes(draws.gradients)
    fits = [_fit_subspace(draws, narrow)] if len(narrow) else []
    # Only a dense factor can have less curvature than the diagonal in a few directions.
    if size**2 <= MAX_TABLE_SIZE and len(wide := _find_dominant_axes(draws.positions)):
        axes = linalg.orth(np.vstack([narrow, wide]).T).T
        fits.append(_fit_subspace(draws, axes, is_dense=True))
    return fits


def _find_dominant_axes(rows: Floats) -> Floats:
    """Return an orthonormal basis of the principal components of ``rows`` that are not noise."""
    variances, scores = np.linalg.eigh(rows @ rows.T / len(rows))
    median = variances[-1 - min(count_distinct_rows(rows), rows.shape[1]) // 2]
    # A direction whose variance is below 1 is no narrower or wider than the diagonal assumes.
    is_dominant = variances > max(_MIN_SIGNAL_TO_NOISE**2 * median, 1)
    return np.linalg.qr(rows.T @ scores[:, is_dominant])[0].T


def _fit_subspace(draws: _Draws, axes: Floats | None, *, is_dense: bool = False) -> _Fit:
    """Fit a factor in the span of the orthonormal ``axes``, and a diagonal to the remainder."""
    positions, gradients, barrier = draws.positions, draws.gradients, draws.barrier
    if axes is None:
        eigenvalues, directions = _estimate_spectrum(positions, gradients)
        diagonal, outside = np.zeros(len(barrier)), np.ones(1)
        # A move in these coordinates also moves the others, whose bounds limit it.
        others = np.zeros((len(eigenvalues), 0))
        if draws.other_positions.size:
            others = np.linalg.lstsq(positions @ directions.T, draws.other_positions)[0]
    else:
        components = positions @ axes.T, gradients @ axes.T
        eigenvalues, directions = _estimate_spectrum(*components)
        directions, others = directions @ axes, np.zeros((len(eigenvalues), 0))
        spread = (positions - components[0] @ axes).std(axis=0)
        diagonal = (gradients - components[1] @ axes).std(axis=0) / np.maximum(spread, 1e-100)
        outside = (diagonal + barrier) / (1 + barrier)
    # The ratios of the fitted metric to the diagonal one, inside the subspace and `outside` it.
    shared = (directions * barrier) @ directions.T + others @ others.T
    inside = linalg.eigvalsh(shared + np.diag(eigenvalues), shared + np.eye(len(shared)))
    if not (axes is None or is_dense):
        inside = np.maximum(inside, outside.min())
    # The step size falls with the fourth moment of the frequencies, and the length is the period of
    # the lowest one.
    squares = np.sum(inside**2) + max(draws.dim - len(inside), 0) * np.mean(outside**2)
    lowest = max(min(inside.min(initial=np.inf), outside.min()), 1e-100)
    speedup = (squares / draws.dim) ** 0.25 / np.sqrt(lowest)
    curvatures = eigenvalues * np.var(positions @ directions.T, axis=0)
    is_kept = curvatures > _NEGLIGIBLE_CURVATURE * min(curvatures.max(), 1)
    factor = np.sqrt(eigenvalues[is_kept, None]) * directions[is_kept]
    return _Fit(diagonal, factor, speedup, axes if is_dense else None)


def _estimate_spectrum(positions: Floats, gradients: Floats) -> tuple[Floats, Floats]:
    """Return M's eigenvalues, shrunk towards 1 by their error, and its eigenvectors as rows."""
    root, axes, error = solve_geometric_mean(positions, gradients)
    singular_values, rotation = _compute_principal_axes(root)
    logs = 2 * np.log(np.maximum(singular_values, 1e-100))
    return np.exp(logs - np.clip(logs, -error, error)), rotation @ axes


def solve_geometric_mean(positions: Floats, gradients: Floats) -> tuple[Floats, Floats, float]:
    """Solve for M in the span of centred, standardised `positions`, with no regularisation.

    Returns a square R and orthonormal rows Q such that ``R @ Q`` is a factor of M, and the sampling
    error of M's log-eigenvalues, which is zero for a Gaussian.
    """
    root_count = np.sqrt(len(positions))
    deviations, axes = _compute_principal_axes(positions / root_count)
    is_varying = deviations > 1e-10 * deviations[0]
    deviations, axes = deviations[is_varying], axes[is_varying]
    # Where the positions are white, M is the square root of the gradients' covariance.
    white_positions = positions @ axes.T / (deviations * root_count)
    white_gradients = gradients @ axes.T * (deviations / root_count)
    curvatures, rotation = _compute_principal_axes(white_gradients)
    # Only the part of the gradients that is not linear in the positions causes an error. It spreads
    # the log-eigenvalues as it would those of a sample covariance matrix, by 2 √(rank / count).
    correlation = np.vdot(white_positions, white_gradients) / max(curvatures.sum(), 1e-100)
    noise_ratio = max(1 - correlation**2, 0) * len(axes) / count_distinct_rows(positions)
    return np.sqrt(curvatures[:, None]) * rotation / deviations, axes, 2 * np.sqrt(noise_ratio)


def _compute_principal_axes(matrix: Floats) -> tuple[Floats, Floats]:
    """Return the singular values of `matrix` in decreasing order, and its right vectors as rows."""
    if len(matrix) >= matrix.shape[1]:
        # The Gram matrix is twice as fast to decompose, but retains only half of the digits.
        eigenvalues, axes = np.linalg.eigh(matrix.T @ matrix)
        if eigenvalues[0] > np.sqrt(np.finfo(float).eps) * eigenvalues[-1]:
            return np.sqrt(eigenvalues[::-1]), axes.T[::-1]
        matrix = np.linalg.qr(matrix, mode="r")
    return np.linalg.svd(matrix, full_matrices=False)[1:]


def compute_gaussian_gradients(space: BarrierCoordinates, positions: Floats) -> Floats:
    """Return the gradients of a Gaussian fitted to `positions`, for a density that has none."""
    deviations = compute_deviations(positions, space)
    standardized = (positions - positions.mean(axis=0)) / deviations * ~space.is_row
    # Inverting the covariance is stable only with many draws for each dimension.
    if len(standardized) > 10 * space.dim:
        standardized = len(standardized) * np.linalg.pinv(standardized, rtol=1e-9).T
    return -standardized / deviations
