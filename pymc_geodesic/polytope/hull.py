"""Conversion from the vertices of a polytope to its constraints."""

from math import comb

import numpy as np
from scipy.linalg import qr, solve_triangular
from scipy.spatial import ConvexHull, QhullError

from pymc_geodesic.common.arrays import Floats
from pymc_geodesic.linalg.roundoff import snap_to_zero

_MAX_SIMPLICES, _MAX_ELEMENTS = 100_000, 20_000_000
"""Qhull solves a system for each simplex, so fewer simplices are allowed in high dimensions."""


def compute_hull_constraints(points: Floats) -> tuple[Floats, Floats, Floats, Floats]:
    """Return ``A_ub, b_ub, A_eq, b_eq`` of the convex hull of ``points``.

    The dimension of the affine hull is determined at the precision of ``points.dtype``.
    """
    epsilon, points = np.finfo(points.dtype).eps, np.unique(points.astype(float), axis=0)
    centre, magnitude = points.mean(axis=0), np.abs(points).max(axis=0)
    magnitude[magnitude == 0] = 1
    # In these units every variable has the same round-off.
    whitened, upper, order = qr((points - centre) / magnitude, mode="economic", pivoting=True)
    round_off = 4 * epsilon * np.sqrt(points.size)
    dim = int(np.sum(np.abs(upper.diagonal()) > round_off))
    nonbasic_indices, basic_indices, upper = order[:dim], order[dim:], upper[:dim]

    A_eq = np.zeros((len(basic_indices), len(centre)))
    A_eq[np.arange(len(basic_indices)), basic_indices] = 1
    A_eq[:, nonbasic_indices] = -solve_triangular(upper[:, :dim], upper[:, dim:]).T
    normals = _compute_facet_normals(whitened[:, :dim])
    A_ub = np.zeros((len(normals), len(centre)))
    A_ub[:, nonbasic_indices] = solve_triangular(upper[:, :dim], normals.T).T
    A_ub, A_eq = (_remove_round_off(rows, round_off) / magnitude for rows in (A_ub, A_eq))
    b_ub = np.concatenate(
        [(points @ rows.T).max(axis=0) for rows in _split_rows(A_ub, len(points))]
    )
    # A point near the origin is tested to its own small round-off, so the larger round-off of the
    # other points must not exclude it.
    b_ub[(b_ub < 0) & (b_ub > -round_off)] = 0
    smallest = points[(np.abs(points) @ np.abs(A_eq).T).argmin(axis=0)]
    b_eq = snap_to_zero(
        np.vecdot(A_eq, smallest), np.vecdot(np.abs(A_eq), np.abs(smallest)), 8 * epsilon
    )
    return A_ub, b_ub, A_eq, b_eq


def _remove_round_off(rows: Floats, round_off: float) -> Floats:
    """Normalise ``rows`` and zero their round-off, so that a bound remains a singleton row."""
    rows = rows / np.abs(rows).max(axis=1, keepdims=True)
    return np.where(np.abs(rows) > round_off, rows, 0)


def _split_rows(rows: Floats, count: int) -> list[Floats]:
    return np.array_split(rows, 1 + len(rows) * count // 10**7)


def _compute_facet_normals(points: Floats) -> Floats:
    """Return the outward normals of the facets of the hull of ``points``.

    If the facets could exceed the limit, the hull is first built for growing subsets, so that the
    error is raised early.
    """
    point_count, dim = points.shape
    if dim < 2:
        return np.array([[1.0], [-1.0]])[: 2 * dim, :dim]
    limit = max(min(_MAX_SIMPLICES, _MAX_ELEMENTS // dim**2), dim + 1)
    initial_simplex = qr(
        np.column_stack([points, np.ones(point_count)]).T, mode="r", pivoting=True
    )[1][: dim + 1]
    others = np.random.default_rng(0).permutation(
        np.setdiff1d(np.arange(point_count), initial_simplex)
    )
    points, count = points[np.concatenate([initial_simplex, others])], dim + 1
    while count < point_count and _bound_facet_count(min(2 * count, point_count), dim) <= limit:
        count = min(2 * count, point_count)
    while _bound_facet_count(point_count, dim) > limit:
        # Joggled points are in general position, which spares Qhull the merging of facets.
        if (simplex_count := len(ConvexHull(points[:count], qhull_options="QJ").simplices)) > limit:
            raise ValueError(
                f"The hull of {point_count:,} points in {dim} dimensions is too large: "
                f"{count:,} of them need {simplex_count:,} simplices for their facets, and the "
                f"limit is {limit:,}. State the set by its inequalities."
            )
        if count == point_count:
            break
        count = min(count + max(count // dim, 1), point_count)
    try:
        # The simplices of one facet share its equation.
        return np.unique(ConvexHull(points).equations[:, :-1], axis=0)
    except QhullError as error:
        raise FloatingPointError(
            "Qhull cannot tell the facets apart in double precision. Round the points, so that "
            "those which are meant to lie in one plane do."
        ) from error


def _bound_facet_count(count: int, dim: int) -> int:
    """Return McMullen's upper bound on the facets of ``count`` vertices in ``dim`` dimensions."""
    return comb(count - (dim + 1) // 2, dim // 2) + comb(count - dim // 2 - 1, (dim - 1) // 2)
