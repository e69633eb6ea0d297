"""The test of whether a set is bounded."""

import numpy as np
from scipy.sparse import csr_array, eye_array, vstack

from pymc_geodesic.common.arrays import Floats
from pymc_geodesic.common.errors import UnboundedError
from pymc_geodesic.linalg import csr
from pymc_geodesic.linalg.balance import balance_matrix
from pymc_geodesic.linalg.echelon import find_null_vector, reduce_to_echelon
from pymc_geodesic.linalg.highs import SolverError, solve_lp
from pymc_geodesic.linalg.roundoff import CANCELLATION_TOLERANCE, EPSILON
from pymc_geodesic.presolve.centre import MAX_DISTANCE
from pymc_geodesic.presolve.constraints import Constraints
from pymc_geodesic.presolve.reduced import Reduced
from pymc_geodesic.presolve.thinness import build_thinness_error

_SOLVER_TOLERANCE = 1e-9


def is_bounded(reduced: Reduced) -> bool:
    return reduced.known_bounded or not _find_recession_direction(reduced).any()


def require_bounded(
    constraints: Constraints, reduced: Reduced, missing_property: str = "uniform distribution"
) -> None:
    """Raise `UnboundedError`, naming an unbounded variable, unless the set is bounded.

    ``missing_property`` is what the message says that an unbounded set lacks.
    """
    if reduced.known_bounded:
        return
    ray = _find_recession_direction(reduced)
    if not ray.any():
        return
    largest = np.abs(ray).argmax()
    variable, is_increasing = reduced.restriction.indices[largest], ray[largest] > 0
    name, limit = (
        constraints.names[variable],
        (constraints.ub if is_increasing else constraints.lb)[variable],
    )
    problem = f"is unbounded, so it has no {missing_property}: {name} can go to {limit:+g}"
    if np.isfinite(limit):
        problem = (
            f"is effectively unbounded: {name} can go to {limit:g}, where round-off hides "
            "the other constraints"
        )
    raise UnboundedError(
        f"The set {problem}. Give it a realistic {'upper' if is_increasing else 'lower'} bound, or "
        "use a proper prior with `constrain`."
    )


def _find_recession_direction(reduced: Reduced) -> Floats:
    """Return a recession direction in balanced units, or zero if there is none.

    Limits that are more than `MAX_DISTANCE` scales from the centre are ignored.
    """
    n, m = len(reduced.centre), reduced.E.shape[0]
    rows = vstack([reduced.E, reduced.A], format="csr")
    units = balance_matrix(rows)
    rows = csr.scale_matrix(rows, 1 / units[n:], units[:n])
    quantities = vstack([eye_array(n, format="csr"), rows[m:]], format="csr")
    values = np.concatenate([reduced.centre, reduced.A @ reduced.centre])
    max_slack = MAX_DISTANCE * np.concatenate(
        [reduced.scale, csr.compute_row_norms(reduced.A, reduced.scale)]
    )
    has_lower = values - np.concatenate([reduced.lower, reduced.row_lower]) < max_slack
    has_upper = np.concatenate([reduced.upper, reduced.row_upper]) - values < max_slack

    # First look for a line, which is parallel to every constraint.
    parallel_rows = vstack([rows[:m], quantities[has_lower | has_upper]], format="csr")
    line = _find_null_direction(parallel_rows, CANCELLATION_TOLERANCE)
    if line.any():
        return _verify_direction(line, parallel_rows)

    # Otherwise look for a ray, along which some slacks grow and none shrinks.
    outward = vstack([-quantities[has_lower], quantities[has_upper]], format="csr")
    total = np.asarray(outward.sum(axis=0))
    matrix = vstack([outward, -total[None], rows[:m]])
    upper = np.r_[np.zeros(outward.shape[0]), n, np.zeros(m)]
    lower = np.r_[np.full(outward.shape[0] + 1, -np.inf), np.zeros(m)]
    try:
        ray = solve_lp(total, matrix, (-np.inf, np.inf), (lower, upper)).point
    except SolverError as error:
        raise build_thinness_error(f"Cannot decide whether the set is bounded ({error})") from None
    if total @ ray >= -n / 2:
        return np.zeros(n)
    is_parallel = np.abs(outward @ ray) <= _SOLVER_TOLERANCE * (abs(outward) @ np.abs(ray))
    return _verify_direction(ray, vstack([rows[:m], outward[is_parallel]], format="csr"))


def _find_null_direction(rows: csr_array, tolerance: float) -> Floats:
    """Return a null vector of ``rows``, or zero if they have full column rank."""
    zeros = np.zeros(rows.shape[0])
    return find_null_vector(
        reduce_to_echelon(rows, zeros, zeros, cancellation_tolerance=tolerance), rows.shape[1]
    )


def _verify_direction(direction: Floats, parallel_rows: csr_array) -> Floats:
    """Return ``direction`` if ``parallel_rows`` are singular at full precision too, or raise."""
    if not _find_null_direction(parallel_rows, 4 * EPSILON).any():
        raise build_thinness_error("The set is bounded only by nearly parallel constraints")
    return direction
