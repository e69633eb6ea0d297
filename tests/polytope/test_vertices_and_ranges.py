"""`Polytope.from_vertices` and `Polytope.ranges`."""

from itertools import permutations, product

import highspy
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import linprog, nnls

from pymc_geodesic import Polytope
from pymc_geodesic.linalg import highs
from pymc_geodesic.polytope import ranges, simplex
from tests.polytopes import draw_unit_vectors


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(0, 10**6), st.integers(0, 4), st.integers(0, 2), st.integers(1, 12))
def test_hull_contains_exactly_convex_combinations(seed, dim, extra, count):
    rng, size = np.random.default_rng(seed), max(dim + extra, 1)
    inner, embedding = rng.normal(size=(count, dim)), rng.normal(size=(dim, size))
    units, origin = 10 ** rng.uniform(-6, 6, size), rng.normal(size=size)
    hull = Polytope.from_vertices(points := (inner @ embedding + origin) * units)
    assert hull.dim == min(dim, count - 1)
    np.testing.assert_allclose(
        hull.ranges().T / units, np.array([points.min(0), points.max(0)]) / units, atol=1e-7
    )
    for weights in rng.dirichlet(np.ones(count), 10) * 3 - 2 / count:
        distance = nnls(np.vstack([inner.T, np.ones(count)]), np.append(weights @ inner, 1))[1]
        assert hull.contains(weights @ points) == (distance < 1e-9)


def test_degenerate_hulls_have_only_their_facets():
    cube = Polytope.from_vertices([*product([0, 1], repeat=5), [0.5] * 5, [1] * 5])
    assert cube.constraints.A_ub.nnz == 10
    birkhoff = Polytope.from_vertices([np.eye(4)[list(p)].ravel() for p in permutations(range(4))])
    assert (birkhoff.dim, len(birkhoff.constraints.b_ub)) == (9, 16)


def test_labels_and_single_precision():
    fractions = np.random.default_rng(0).dirichlet(np.ones(3), 9).astype("float32")
    hull = Polytope.from_vertices(table := pd.DataFrame(fractions, columns=list("abc")))
    assert hull.dim == 2 and list(hull.ranges().index) == list("abc")
    np.testing.assert_allclose(hull.ranges()["maximum"], table.max(), atol=1e-6)
    reordered = Polytope.from_vertices(table, names=list("cab")).ranges()
    np.testing.assert_allclose(reordered.loc[list("abc")], hull.ranges(), atol=1e-6)


def test_too_many_facets_and_invalid_points_raise():
    with pytest.raises(ValueError, match="in 30 dimensions is too large"):
        Polytope.from_vertices(np.vstack([np.eye(30), -np.eye(30)]))
    with pytest.raises(ValueError, match=r"points\[1\] is not finite"):
        Polytope.from_vertices([[0, 0], [1, np.nan]])
    with pytest.raises(ValueError, match="a row for each point"):
        Polytope.from_vertices([1, 2, 3])


def test_infinite_and_fixed_ranges():
    actual = Polytope([[1, 1, 0, 0]], 1, lb=[0, None, 2, None], ub=[None, None, 2, None]).ranges()
    expected = [[0, np.inf], [-np.inf, 1], [2, 2], [-np.inf, np.inf]]
    np.testing.assert_allclose(actual, expected, atol=1e-12)


@settings(max_examples=25, derandomize=True, deadline=None)
@given(seed=st.integers(0, 10**6), size=st.integers(2, 8))
def test_ranges_with_propagated_bounds_match_linprog(seed, size):
    rng = np.random.default_rng(seed)
    chain = (np.eye(size) - np.eye(size, k=1) * rng.uniform(0.5, 2, size))[:-1]
    A, b = np.vstack([chain, rng.normal(size=(2, size))]), rng.uniform(0.1, 1, size + 1)
    lb, ub = np.r_[-1, np.full(size - 1, -np.inf)], np.r_[np.full(size - 1, np.inf), 1]
    bounds = np.column_stack([lb, ub])
    expected = [
        [s * linprog(s * c, A, b, bounds=bounds).fun for s in (1, -1)] for c in np.eye(size)
    ]
    np.testing.assert_allclose(Polytope(A, b, lb=lb, ub=ub).ranges(), expected, atol=1e-8)


@pytest.mark.parametrize("is_capped", [False, True])
def test_ranges_agree_with_cobra(is_capped):
    from cobra.flux_analysis import flux_variability_analysis
    from cobra.io import load_model

    model = load_model("textbook")
    if is_capped:
        total_flux = sum(each.forward_variable + each.reverse_variable for each in model.reactions)
        model.add_cons_vars(model.problem.Constraint(total_flux, ub=600, name="cap"))
    expected = flux_variability_analysis(model, fraction_of_optimum=0, processes=1)
    pd.testing.assert_frame_equal(Polytope.from_cobra(model).ranges(), expected, atol=1e-6)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    seed=st.integers(0, 10**6),
    dim=st.integers(0, 3),
    unit=st.sampled_from([1, 0.1, np.pi]),
    dtype=st.sampled_from([np.float64, np.float32]),
)
def test_lower_dimensional_hull_contains_vertices(seed, dim, unit, dtype):
    rng, size = np.random.default_rng(seed), dim + 1 + seed % 2
    lattice = rng.integers(-2, 3, (rng.integers(1, 8), dim)) @ rng.integers(-3, 4, (dim, size))
    hull = Polytope.from_vertices(points := (lattice * unit).astype(dtype))
    assert hull.dim == np.linalg.matrix_rank(lattice - lattice[0])
    assert hull.contains(points).all()


@pytest.mark.parametrize("first", [0, -1])
def test_segment_contains_origin(first):
    assert Polytope.from_vertices(np.outer([first, 1, 2], [1, 2, 2])).contains([0, 0, 0])


@pytest.mark.parametrize("angle", [1e-6, 1e-9, 1e-11])
def test_ranges_between_nearly_parallel_rows(angle):
    end, rows = 1 / ((1 + angle) - 1), np.array([[-1, 1], [1 + angle, -1]])
    bounded = Polytope(rows, [1, 0], lb=[0, None])
    with_slacks = Polytope(A_eq=np.c_[rows, np.eye(2)], b_eq=[1, 0], lb=[0, None, 0, 0])
    unbounded = Polytope(np.c_[[*rows, [1, 0]], [0, 0, -1]], [1, 0, 0], lb=[0, None, None])
    for polytope in (bounded, with_slacks, unbounded):
        np.testing.assert_allclose(polytope.ranges()[:2], [[0, end], [0, end + 1]], 1e-15 * end)
    assert unbounded.ranges().loc["x[2]"].tolist() == [0, np.inf]


@pytest.mark.parametrize("distance", [1e6, 1e12, 1e30])
def test_distant_limit_preserves_range_precision(distance):
    wedge = Polytope([[-1, -1, 0], [1, 0, 1]], [-1, distance], lb=0, ub=[None, 0.5, None])
    np.testing.assert_allclose(
        wedge.ranges(), [[0.5, distance], [0, 0.5], [0, distance - 0.5]], 1e-13
    )
    loop = Polytope(
        A_eq=[[1, -1, 1, 0, 0], [-1, 1, 0, 1, 1]],
        b_eq=0,
        lb=[-distance, -distance, -distance, 0.3, 0.1],
        ub=[distance, distance, distance, 1, 2],
    )
    np.testing.assert_allclose(loop.ranges().loc["x[2]"], [-3, -0.4], 1e-9)


@pytest.mark.parametrize("is_whitened", [False, True])
def test_small_extreme_after_large_extreme(monkeypatch, is_whitened):
    if is_whitened:
        monkeypatch.setattr(
            ranges._Optimizer, "_minimize_padded", lambda self, cost: self._whitened_at_centre(cost)
        )
    rows = [[3, 0, -1], [3, 0, 0], [-3, 0, -1], [1, 0, -2], [1, 3, 0]]
    actual = Polytope(rows, [1, 3, -5, -3, -3], lb=-1e9, ub=[1e9, 1e9, 3]).ranges()
    np.testing.assert_allclose(actual, [[2 / 3, 1], [-1e9, -11 / 9], [2, 3]], rtol=1e-6)


def test_ranges_are_whitened_if_highs_rejects_sparse_matrix(monkeypatch):
    build_solver, matrices = simplex.HighsSolver, []

    def reject_first_matrix(matrix, **options):
        matrices.append(matrix)
        return build_solver(matrix * (1e20 if matrix.shape == matrices[0].shape else 1), **options)

    monkeypatch.setattr(simplex, "HighsSolver", reject_first_matrix)
    actual = Polytope([1, 2], 4, lb=0).ranges()
    np.testing.assert_allclose(actual, [[0, 4], [0, 2]], atol=1e-12)


def test_ranges_of_named_variables(capsys):
    polytope = Polytope([1, 2, 4], 4, lb=0, names=["a", "b", "c"])
    expected = polytope.ranges(progressbar=False)
    assert not capsys.readouterr().out
    pd.testing.assert_frame_equal(polytope.ranges(["c", "a"]), expected.loc[["c", "a"]])
    assert "Finding ranges" in capsys.readouterr().out
    pd.testing.assert_frame_equal(polytope.ranges("b"), expected.loc[["b"]])
    assert polytope.ranges([]).empty
    with pytest.raises(ValueError, match=r"names holds \['d'\]"):
        polytope.ranges(["a", "d"])


def test_iteration_limit_error_names_variable(monkeypatch):
    status = highspy.HighsModelStatus.kIterationLimit
    monkeypatch.setattr(highspy.Highs, "getModelStatus", lambda self: status)
    with pytest.raises(FloatingPointError, match=r"no minimum of x\[0\].*kIterationLimit"):
        Polytope([1, 1], 1, lb=0).ranges()


def test_solve_resumes_between_batches(monkeypatch):
    polytope = Polytope(draw_unit_vectors(400, 40), 1)
    expected = polytope.ranges("x[0]")
    monkeypatch.setattr(highs, "_NONZEROS_PER_BATCH", 1)
    pd.testing.assert_frame_equal(polytope.ranges("x[0]"), expected)
