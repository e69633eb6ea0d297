"""The interface to HiGHS, against vertex enumeration, and its handling of failures."""

from itertools import combinations

import highspy
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.sparse import csr_array

from pymc_geodesic.linalg import highs
from pymc_geodesic.linalg.highs import HighsSolver, SolverError, UnboundedProgramError, solve_lp
from tests.linalg.matrices import PROPERTY, RNGS

ROW = csr_array([[1.0, -1.0]])


def enumerate_vertices(dense, limits):
    n = dense.shape[1]
    normals = np.vstack([-np.eye(n), -dense, np.eye(n), dense])
    rhs = np.r_[-limits[0], limits[1]]
    bases = [list(rows) for rows in combinations(range(len(rhs)), n)]
    bases = [rows for rows in bases if np.linalg.matrix_rank(normals[rows]) == n]
    points = np.array([np.linalg.solve(normals[rows], rhs[rows]) for rows in bases])
    return points[(points @ normals.T <= rhs + 1e-9).all(axis=1)]


def draw_program(rng, m, n):
    return rng.normal(size=(m, n)), rng.uniform(0.1, 1, (2, n + m)) * [[-1], [1]]


@PROPERTY
@given(RNGS, st.integers(0, 3), st.integers(1, 3))
def test_solve_lp_returns_optimal_vertex_and_duals(rng, m, n):
    (dense, limits), cost = draw_program(rng, m, n), rng.normal(size=n)
    solution = solve_lp(cost, csr_array(dense), limits[:, :n], limits[:, n:])
    vertices = enumerate_vertices(dense, limits)
    assert_allclose(solution.point, vertices[(vertices @ cost).argmin()], atol=1e-7)
    assert_allclose(solution.column_duals + solution.row_duals @ dense, cost, atol=1e-7)


@pytest.mark.parametrize("method", ["dual", "primal", "interior_point"])
def test_solver_accepts_new_costs_and_limits(method):
    rng = np.random.default_rng(0)
    dense, limits = draw_program(rng, 3, 3)
    solver = HighsSolver(csr_array(dense), is_interruptible=True, presolve="off")
    for factor, cost in enumerate(rng.normal(size=(4, 3)), start=1):
        solver.set_limits(factor * limits)
        solver.set_cost(cost)
        expected = (enumerate_vertices(dense, factor * limits) @ cost).min()
        assert cost @ solver.solve(method).point == pytest.approx(expected)
        if factor == 2:
            solver.clear_basis()


def test_unbounded_program_has_ray():
    solver = HighsSolver(ROW, is_interruptible=True, presolve="off")
    solver.set_limits(np.array([[0, 0, 0], [np.inf, np.inf, 1]]))
    solver.set_cost(np.ones(2))
    solver.solve("primal")
    with pytest.raises(SolverError, match="without a ray"):
        solver.get_ray()
    solver.set_cost(-np.ones(2))
    with pytest.raises(UnboundedProgramError):
        solver.solve("primal")
    ray = solver.get_ray()
    assert ray[0] == ray[1] > 0


def test_solve_lp_distinguishes_unbounded_from_infeasible():
    with pytest.raises(UnboundedProgramError):
        solve_lp(-np.ones(2), ROW, (0, np.inf), (0, 1))
    with pytest.raises(SolverError, match="kInfeasible") as error:
        solve_lp(-np.ones(2), ROW, (0, 1), (2, 3))
    assert error.type is SolverError


def test_rejected_option_or_model_raises():
    with pytest.raises(ValueError, match="presolve='sometimes'"):
        HighsSolver(ROW, is_interruptible=False, presolve="sometimes")
    with pytest.raises(SolverError, match="addRows"):
        solve_lp(np.ones(2), 1e20 * ROW, (0, 1), (0, 1))


@pytest.mark.parametrize("failure_count", [1, 2])
def test_solve_lp_tries_next_method(monkeypatch, failure_count):
    statuses = [highspy.HighsModelStatus.kUnknown] * failure_count
    get_status = highspy.Highs.getModelStatus
    monkeypatch.setattr(
        highspy.Highs, "getModelStatus", lambda self: (statuses or [get_status(self)]).pop()
    )
    assert_allclose(solve_lp(np.ones(2), ROW, (0, 5), (2, 3)).point, [2, 0])
    assert not statuses


def test_solve_lp_rejects_infeasible_solution(monkeypatch):
    solution = highs.Solution(np.array([1.0, 0]), np.zeros(2), np.zeros(1))
    monkeypatch.setattr(HighsSolver, "solve", lambda self, method: solution)
    with pytest.raises(SolverError, match="violates a limit by 1"):
        solve_lp(np.ones(2), ROW, (0, 5), (2, 3))


@pytest.mark.parametrize("is_interruptible", [False, True])
def test_every_run_has_iteration_limit_and_timeout(monkeypatch, is_interruptible):
    options, status = [], highspy.HighsModelStatus.kIterationLimit
    monkeypatch.setattr(
        highspy.Highs, "getModelStatus", lambda self: options.append(self.getOptions()) or status
    )
    solver = HighsSolver(ROW, is_interruptible=is_interruptible)
    with pytest.raises(SolverError, match="kIterationLimit"):
        solver.solve("dual")
    assert 0 < sum(each.simplex_iteration_limit for each in options) < 10**4
    assert all(each.ipm_iteration_limit < 10**4 and each.time_limit < 100 for each in options)


def test_timeout_raises(monkeypatch):
    monkeypatch.setattr(highs, "_SECONDS_PER_BATCH", 1e-9)
    dense, limits = draw_program(np.random.default_rng(0), 60, 30)
    with pytest.raises(SolverError, match="kTimeLimit"):
        solve_lp(np.ones(30), csr_array(dense), limits[:, :30], limits[:, 30:])
