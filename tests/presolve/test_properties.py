"""Presolve on random degenerate systems, against linear programs or a known dimension."""

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import linprog

from pymc_geodesic import InfeasibleError, Polytope, UnboundedError
from pymc_geodesic.polytope.inputs import read_constraints
from pymc_geodesic.presolve import presolve, require_bounded


def draw_system(rng):
    """Most inequalities are active at one point, so implicit equalities are common."""
    n, inequalities, equalities = rng.integers([1, 0, 0], [7, 9, 3])
    A, E = (
        rng.integers(-3, 4, (m, n)) * (rng.random((m, n)) < 0.6) for m in (inequalities, equalities)
    )
    point = rng.integers(-2, 3, n)
    b = A @ point + rng.choice([0, 1, 3, -1], len(A), p=[0.55, 0.2, 0.2, 0.05])
    bound_slacks = np.where(
        rng.random((2, n)) < rng.choice([0, 0.3, 0.8]), np.inf, rng.integers(0, 4, (2, n))
    )
    return A, b, E, E @ point, point - bound_slacks[0], point + bound_slacks[1]


def minimize_cost(cost, A, b, E, f, lb, ub):
    finite = np.isfinite(b)
    bounds = np.column_stack([lb, ub])
    result = linprog(cost, A[finite], b[finite], E, f, bounds, options={"presolve": False})
    return {0: result.fun, 2: np.inf, 3: -np.inf}[result.status]


@settings(max_examples=120, derandomize=True, deadline=None, database=None)
@given(seed=st.integers(0, 2**32), decades=st.sampled_from([0, 12]), substitute=st.booleans())
@example(seed=27035363, decades=12, substitute=True)
@example(seed=9448, decades=12, substitute=False)
def test_presolve_preserves_set_in_any_units(seed, decades, substitute):
    rng = np.random.default_rng(seed)
    A, b, E, f, lb, ub = system = draw_system(rng)
    n = len(lb)
    R, Q, unit = (10 ** rng.uniform(-decades, decades, len(v)) for v in (b, f, lb))
    scaled = R[:, None] * A * unit, R * b, Q[:, None] * E * unit, Q * f, lb / unit, ub / unit
    constraints, _ = read_constraints(*scaled, names=None)
    if minimize_cost(np.zeros(n), *system) == np.inf:
        with pytest.raises(InfeasibleError, match=r"conflict:|meets the constraint "):
            presolve(constraints, substitute=substitute)
        return
    r = presolve(constraints, substitute=substitute)

    normals, rhs = np.vstack([A, np.eye(n), -np.eye(n)]), np.concatenate([b, ub, -lb])
    minima = np.array([minimize_cost(normal, *system) for normal in normals])
    implicit_rows = np.vstack([E, normals[rhs - minima < 1e-9], np.zeros(n)])
    assert r.dim == n - np.linalg.matrix_rank(implicit_rows)
    ranges = minima[len(A) :].reshape(2, n)
    assert_array_equal(np.diff(r.postsolve_map.indptr) == 0, ranges.sum(axis=0) > -1e-9)
    actual = Polytope(*scaled[:4], lb=scaled[4], ub=scaled[5]).ranges(progressbar=False)
    assert_allclose(actual.to_numpy().T * unit, ranges * [[1], [-1]], atol=1e-7)
    if np.isfinite(ranges).all():
        require_bounded(constraints, r)
    else:
        with pytest.raises(UnboundedError):
            require_bounded(constraints, r)

    x = r.postsolved_centre
    assert_array_equal(r.restriction @ x, r.centre)
    # An unbounded direction has no scale of its own, so the centre may be large in these units.
    tolerance = 1e-9 + 1e-14 * np.abs(x * unit).max()
    assert_allclose(E @ (x * unit), f, atol=tolerance)
    assert (normals @ (x * unit) <= rhs + tolerance).all()
    assert ((r.lower < r.centre) & (r.centre < r.upper) & (r.scale > 0)).all()
    assert ((r.row_lower < r.A @ r.centre) & (r.A @ r.centre < r.row_upper)).all()
    assert (np.diff(r.A.indptr) >= 2).all()

    if r.dim and not decades:
        rows, sides = r.A.toarray(), np.concatenate([r.row_upper, -r.row_lower])
        reduced = np.vstack([rows, -rows]), sides, r.E.toarray(), r.f, r.lower, r.upper
        for normal in normals:
            maximum = normal @ r.offset - minimize_cost(-normal @ r.postsolve_map, *reduced)
            assert maximum == pytest.approx(-minimize_cost(-normal, *system), abs=1e-8)


@settings(max_examples=30, derandomize=True, deadline=None, database=None)
@given(
    seed=st.integers(0, 2**32),
    n=st.sampled_from([6, 20, 60]),
    offset=st.sampled_from([0, 1, 1e4]),
    bound=st.sampled_from([5, 999_999, 1e30, np.inf]),
)
def test_implicit_equalities_within_round_off(seed, n, offset, bound):
    rng = np.random.default_rng(seed)
    E, implicit, thin, inequalities = (rng.normal(size=(m, n)) for m in (n // 5, n // 6, 2, 2 * n))
    E = np.vstack([E, rng.normal(size=(2, len(E))) @ E])
    closing = E[0] - rng.uniform(0.1, 1, len(implicit)) @ implicit
    A = np.vstack([implicit, closing, thin, -thin.sum(axis=0), inequalities])
    slack = np.repeat([0, 1e-5, 1], [len(implicit) + 1, 3, len(inequalities)])
    x, unit = offset * rng.normal(size=n), 10 ** rng.uniform(-9, 9, n)
    polytope = Polytope(
        A * unit, A @ x + slack, E * unit, E @ x, lb=(x - bound) / unit, ub=(x + bound) / unit
    )
    assert polytope.dim == n - n // 5 - n // 6
    assert polytope.contains(polytope.centre)
