"""Draws of a Gaussian in a box: by rejection, or by MCMC if the acceptance rate is too low."""

from functools import lru_cache
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from pymc_geodesic.common.arrays import Floats, Ints
from pymc_geodesic.gaussian.box import Box, split_row, standardise_box
from pymc_geodesic.gaussian.ordering import sort_coordinates
from pymc_geodesic.gaussian.proposal import allocate_block, propose_block
from pymc_geodesic.gaussian.tilting import solve_tilt
from pymc_geodesic.gaussian.twisting import build_proposal
from pymc_geodesic.geometry.target import Density
from pymc_geodesic.jit import Matrix, Vector, compiled_with_runtime
from pymc_geodesic.presolve import Constraints, presolve
from pymc_geodesic.sampling.geodesic_factory import GeodesicFactory
from pymc_geodesic.sampling.independent import IndependentSource

_MAX_WORK_PER_DRAW = 4_000_000
"""Proposals times coordinates, which take about a tenth of a second."""
_TUNE = 1000


def draw_truncated_gaussian(
    mean: Floats,
    covariance: Floats,
    lower: Floats,
    upper: Floats,
    matrix: Floats | None,
    batch_shape: tuple[int, ...] | None,
    rng: np.random.Generator,
) -> Floats:
    """Independent draws given ``lower <= matrix @ x <= upper``. The parameters broadcast."""
    if matrix is None:
        return _draw_in_boxes(mean, covariance, lower, upper, batch_shape, rng)
    mean = mean + np.zeros(matrix.shape[1])
    cross_covariance = matrix @ covariance
    projected = cross_covariance @ matrix.T
    images = _draw_in_boxes(mean @ matrix.T, projected, lower, upper, batch_shape, rng)
    # An unrestricted draw, moved by its regression on the rows to the values drawn for them.
    noise = rng.standard_normal((*images.shape[:-1], matrix.shape[1]))
    draws = mean + np.matvec(np.linalg.cholesky(covariance), noise)
    gain = np.linalg.solve(projected, cross_covariance)
    # The second pass removes the first one's round-off.
    for _ in range(2):
        draws = draws + np.vecmat(images - draws @ matrix.T, gain)
    return draws


def _draw_in_boxes(
    mean: Floats,
    covariance: Floats,
    lower: Floats,
    upper: Floats,
    batch_shape: tuple[int, ...] | None,
    rng: np.random.Generator,
) -> Floats:
    if not np.all(lower < upper):
        raise ValueError("Each element of `lower` must be less than that of `upper`.")
    vectors = np.broadcast_arrays(mean, lower, upper, covariance[..., 0])[:3]
    *box_shape, size = vectors[0].shape
    matrices = np.broadcast_to(covariance, (*box_shape, size, size)).reshape(*box_shape, size**2)
    rows = np.concatenate([*vectors, matrices], axis=-1, dtype=np.float64)
    rows = np.ascontiguousarray(rows.reshape(-1, rows.shape[-1]))
    # The draws that share a box are made together.
    shape = tuple(box_shape) if batch_shape is None else batch_shape
    box_indices = np.broadcast_to(np.arange(len(rows)).reshape(box_shape), shape).ravel()
    count = len(box_indices) // max(len(rows), 1)
    draws = np.empty((len(rows), count, size))
    accepted_counts = _draw_by_rejection(rows, draws, _MAX_WORK_PER_DRAW // size, rng)
    for index in np.flatnonzero(accepted_counts < count):
        remaining = draws[index, accepted_counts[index] :]
        source, location, scale = _tune_walk(rows[index].tobytes(), size)
        remaining[:] = location + scale * source.draw(len(remaining), rng)
    result = np.empty((len(box_indices), size))
    result[np.argsort(box_indices, kind="stable")] = draws.reshape(-1, size)
    return np.clip(result.reshape(*shape, size), lower, upper)


@compiled_with_runtime
def _draw_by_rejection(rows: Matrix, draws: Floats, max_proposals: int, rng: Any) -> Ints:
    """Fill ``draws`` while each takes ``max_proposals`` on average. Return each row's count."""
    size, accepted_counts = draws.shape[2], np.zeros(len(rows), np.int64)
    for index in range(len(rows)):
        row, order = split_row(rows[index], size), np.arange(size)
        sort_coordinates(row, order)
        box, is_valid = standardise_box(row, order)
        if not is_valid:
            raise ValueError("The mean must be finite, and the covariance positive definite.")
        accepted = _draw_standardised(box, draws.shape[1], max_proposals, rng)
        accepted_counts[index] = len(accepted)
        for k in range(len(accepted)):
            for i in range(size):
                draws[index, k, order[i]] = row.mean[order[i]] + box.scale[i] * accepted[k, i]
    return accepted_counts


@compiled_with_runtime
def _draw_standardised(box: Box, count: int, max_proposals: int, rng: Any) -> Matrix:
    size = len(box.lower)
    tilt, log_bound = solve_tilt(box)
    # Only without a twist are the weights bounded.
    proposal, _, log_constant = build_proposal(box, tilt, False)
    block = allocate_block(size, 8 if count * size < 32 else 64)
    accepted, accepted_count, proposal_count = np.empty((count, size)), 0, 0
    while log_bound < np.inf and accepted_count < count:
        if proposal_count >= max_proposals * (accepted_count + 1):
            break
        for i in range(size):
            for k in range(len(block.weights)):
                block.fractions[i, k] = max(rng.random(), 2.0**-54)
        propose_block(proposal, block, size)
        proposal_count += len(block.weights)
        for k in range(len(block.weights)):
            log_acceptance = log_constant + block.log_weights[k] - log_bound
            if accepted_count < count and rng.random() < np.exp(log_acceptance):
                for i in range(size):
                    accepted[accepted_count, i] = tilt.saddle[i] + block.draws[i, k]
                accepted_count += 1
    return accepted[:accepted_count]


@compiled_with_runtime
def _compute_log_density(x: Vector, precision: Vector) -> Vector:
    """Of a centred Gaussian, followed by its gradient."""
    product, result = np.dot(precision.reshape(len(x), len(x)), x), np.zeros(len(x) + 1)
    for i in range(len(x)):
        result[0] -= x[i] * product[i] / 2
        result[i + 1] = -product[i]
    return result


@lru_cache(maxsize=4)
def _tune_walk(elements: bytes, size: int) -> tuple[IndependentSource, Floats, Floats]:
    """A source of standardised draws for the packed box, and their mean and scale."""
    mean, covariance, lower, upper = split_row(np.frombuffer(elements).copy(), size)
    scale, no_rows = np.sqrt(np.diag(covariance)), (csr_array((0, size)), np.zeros(0))
    bounds = (lower - mean) / scale, (upper - mean) / scale
    names = [f"x[{index}]" for index in range(size)]
    reduced = presolve(Constraints(*no_rows, *no_rows, *bounds, names, [], []))
    precision = np.linalg.inv(covariance / np.outer(scale, scale))
    density = Density(_compute_log_density, precision.ravel(), cost=2 * precision.size)
    return IndependentSource(GeodesicFactory(reduced, density), _TUNE), mean, scale
