"""Presolve on sets whose answers are known exactly."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, sparse

from pymc_geodesic import InfeasibleError, Polytope, UnboundedError
from pymc_geodesic.linalg.conditioning import condition_rows
from pymc_geodesic.presolve import presolve, require_bounded
from tests.polytopes import CASES, build_birkhoff, build_ordering, build_simplex, count_inequalities

ERRORS = {"unbounded": UnboundedError, "infeasible": InfeasibleError, "invalid": ValueError}


def build_bounded_polytope(**arguments):
    polytope = Polytope(**arguments)
    require_bounded(polytope.constraints, polytope.reduced)
    return polytope


@pytest.mark.parametrize("name", CASES)
def test_degenerate_cases(name):
    arguments, expected = CASES[name]
    if "error" in expected:
        with pytest.raises(ERRORS[expected["error"]]):
            build_bounded_polytope(**arguments)
        return
    polytope = build_bounded_polytope(**arguments)
    assert polytope.dim == expected["dim"]
    assert polytope.contains(polytope.centre)
    constant = {f"x[{j}]": expected["mean"][j] for j, sd in enumerate(expected["sd"]) if sd == 0}
    assert polytope.fixed == pytest.approx(constant, rel=1e-14)


@pytest.mark.parametrize("n", [100, 5000])
def test_centres_of_simplex_and_ordering(n):
    assert_allclose(build_bounded_polytope(**build_simplex(n), ub=1).centre, 1 / n, rtol=1e-5)
    ordered = build_bounded_polytope(**build_ordering(n))
    assert_allclose(ordered.centre, np.arange(1, n + 1) / (n + 1), rtol=1e-5)
    assert count_inequalities(ordered.reduced) == n + 1


def test_birkhoff_drops_dependent_row_and_upper_bounds():
    polytope = build_bounded_polytope(**build_birkhoff(10), ub=1)
    assert (polytope.dim, len(polytope.reduced.f), count_inequalities(polytope.reduced)) == (
        81,
        19,
        100,
    )
    assert_allclose(polytope.centre, 0.1, rtol=1e-5)


def test_dense_dependent_equalities():
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(60, 45)) @ rng.normal(size=(45, 80))
    assert Polytope(A_eq=rows, b_eq=rows @ rng.random(80), lb=0, ub=1).dim == 35


def test_centre_of_many_dense_inequalities():
    rows = np.random.default_rng(0).normal(size=(5000, 10))
    polytope = build_bounded_polytope(A_ub=rows, b_ub=1)
    assert_allclose(rows.T @ (1 / polytope.slacks(polytope.centre)), 0, atol=1e-3)


@pytest.mark.parametrize("thickness", [1e-3, 1e-9, 1e-15, 1e-20])
def test_thin_direction_is_not_an_implicit_equality(thickness):
    cycle = np.eye(3) - np.roll(np.eye(3), 1, axis=1)
    coupled = np.array([[1, 0, 0, -1, 0, 0]])
    rows = np.vstack([np.kron(np.eye(2), cycle), coupled])
    # The first cycle is a set of implicit equalities. The second has a slack of thickness, and its
    # bounds keep it near zero.
    lb, ub = [-1, -1, -1, 0, 0, 0], [1, 1, 1, 1, 1, 10 * thickness]
    assert Polytope(rows, [0, 0, 0, 0, 0, thickness, 0.5], lb=lb, ub=ub).dim == 4


@pytest.mark.parametrize(
    ("arguments", "dim"),
    [
        ({"A_ub": [1, 1], "b_ub": 2e12 + 1, "lb": 1e12}, 2),
        ({"A_ub": [[1, 1], [-1, -1], [1, -1], [-1, 1]], "b_ub": [2e6, 0, 1e-6, 0]}, 2),
        ({"A_eq": [1, -1], "b_eq": 1e9, "lb": [None, 0], "ub": [None, 1e-9]}, 1),
        ({"A_eq": [-1, 1], "b_eq": 1e9, "lb": [0, 0], "ub": [1e-9, None]}, 1),
        ({"A_ub": [1, 1], "b_ub": 1, "lb": 0, "ub": 1e30}, 2),
        ({"A_ub": [1, 1], "b_ub": 1, "lb": 0, "ub": np.finfo(float).max}, 2),
        ({"A_ub": [1, 1], "b_ub": 1e30, "lb": 0}, 2),
        ({"A_ub": [1, 1], "b_ub": 0.3, "lb": [0.1, 0.2]}, 0),
        (build_simplex(100_000) | {"lb": 1e-5}, 0),
    ],
)
def test_offsets_huge_bounds_and_round_off(arguments, dim):
    polytope = build_bounded_polytope(**arguments)
    assert polytope.dim == dim
    assert polytope.contains(polytope.centre)


def test_inequality_cycle_has_dimension_one():
    n = 2000
    closing = sparse.coo_array(([1, -1], ([0, 0], [n - 1, 0])))
    assert Polytope(sparse.vstack([build_ordering(n)["A_ub"], closing]), 0, lb=0, ub=1).dim == 1


def test_combined_equalities_fix_variable():
    polytope = Polytope(A_eq=[[1, 1, 1, 1], [1, 1, 1, -1]], b_eq=[3, 2], lb=0)
    assert (polytope.dim, polytope.fixed) == (2, {"x[3]": 0.5})


def test_parallel_rows_merge_and_singletons_become_bounds():
    rows = [[1, 2], [-2, -4], [3, 6], [0, 0], [2, 0], [-1, 0]]
    reduced = Polytope(rows, [4, 2, 30, 1, 6, 0]).reduced
    limits = np.array([reduced.row_lower, reduced.row_upper]) / reduced.A[0, 0]
    assert_array_equal(np.sort(limits.ravel()), [-1, 4])
    assert_array_equal([reduced.lower, reduced.upper], [[0, -np.inf], [3, np.inf]])


def test_mutually_implied_bounds_are_not_all_dropped():
    # Together the rows make x[0] equal to x[1], so each one's bounds imply the other's.
    rows = [[1, -1, 1, -1], [1, -1, -1, 1]]
    assert build_bounded_polytope(A_eq=rows, b_eq=0, lb=0, ub=1).centre == pytest.approx(0.5)


def test_unreachable_bounds_are_dropped_without_propagation():
    diamond = [[1, 1], [-1, -1], [1, -1], [-1, 1]]
    assert (
        count_inequalities(
            build_bounded_polytope(A_ub=diamond, b_ub=1, lb=-1000, ub=[1000, 1000]).reduced
        )
        == 4
    )


def test_substitution_can_be_disabled():
    rows = [[1, 1, -1, 0, 0], [0, 0, 0, 1, 1]]
    polytope = Polytope(A_eq=rows, b_eq=[0, 1], lb=0, ub=[1, 1, None, None, None])
    assert len(polytope.reduced.centre) == polytope.dim == 3
    unsubstituted = presolve(polytope.constraints, substitute=False)
    assert_array_equal(unsubstituted.postsolve_map.toarray(), np.eye(5))
    assert_array_equal([unsubstituted.lower, unsubstituted.offset], np.zeros((2, 5)))


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"lb": [0, 5], "ub": [2, 3]}, "x[1] >= 5, x[1] <= 3."),
        ({"A_ub": [[1, 0], [0, 0]], "b_ub": [1, -1]}, "constraint A_ub[1]."),
        ({"A_ub": [1, 1], "b_ub": -np.inf}, "constraint A_ub[0]."),
        ({"lb": [0, np.inf]}, "constraint x[1] >= inf."),
        ({"A_eq": [[1, 1, 0], [0, 1, 1], [2, 2, 0]], "b_eq": [1, 1, 3]}, ": A_eq[0], A_eq[2]."),
        (
            {"A_ub": [[1, 1, 1], [1, 1, 0]], "b_ub": [9, 1], "lb": [1, 1e-6, 0], "ub": 5},
            ": x[0] >= 1, x[1] >= 1e-06, A_ub[1].",
        ),
        (
            {"A_ub": [[1, -1, 0], [0, 1, -1], [1, 1, 1], [-1, 0, 1]], "b_ub": [0, 0, 1, -1e-12]},
            ": A_ub[3], A_ub[0], A_ub[1].",
        ),
    ],
)
def test_infeasible_error_names_conflict(arguments, expected):
    with pytest.raises(InfeasibleError) as error:
        Polytope(**arguments)
    assert expected in str(error.value)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"names": ["a"]}, "a can go to +inf"),
        ({"lb": [0, None], "ub": 1}, "x[1] can go to -inf"),
        ({"A_ub": [1, -1], "b_ub": 0, "lb": [0, None], "ub": [1, None]}, "x[1] can go to +inf"),
        ({"A_ub": [[1, -1], [-1, 1]], "b_ub": 1}, "can go to +inf"),
        ({"A_ub": [[1, -1], [-1, 1]], "b_ub": 1, "lb": 0, "ub": 1e30}, "can go to 1e+30"),
    ],
)
def test_unbounded_set_has_centre_and_error_names_variable(arguments, expected):
    polytope = Polytope(**arguments)
    assert polytope.contains(polytope.centre, rtol=0)
    with pytest.raises(UnboundedError) as error:
        require_bounded(polytope.constraints, polytope.reduced)
    assert expected in str(error.value)


def test_excessive_fill_raises_memory_error(monkeypatch):
    for module in ("common.memory", "linalg.ordering"):
        monkeypatch.setattr(f"pymc_geodesic.{module}.get_memory_limit", lambda: 1e8)
    rows = sparse.random_array((30_000, 15_000), density=4 / 15_000, rng=0)
    with pytest.raises(MemoryError, match="GB"):
        Polytope(rows, 1, lb=0, ub=1)
    assert Polytope(**build_ordering(15_000)).dim == 15_000


def test_conditioning_preserves_well_conditioned_rows():
    reduced = Polytope(**build_birkhoff(5)).reduced
    assert condition_rows(reduced.E, reduced.f, reduced.scale)[0] is reduced.E
    assert condition_rows(sparse.csr_array((0, 3)), np.zeros(0), np.ones(3))[0].shape == (0, 3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "n", "dim"),
    [
        (build_simplex, 100_000, 99_999),
        (build_ordering, 100_000, 100_000),
        (build_birkhoff, 100, 99**2),
    ],
)
def test_large_sparse_sets(build, n, dim):
    assert build_bounded_polytope(**build(n)).dim == dim


@pytest.mark.parametrize(("row_count", "column_count"), [(20, 10), (12, 6), (200, 15)])
def test_gaussian_basis_with_negligible_tails_is_accepted(row_count, column_count):
    grid = np.linspace(0, column_count - 1, row_count)
    basis = np.exp(-3 * (grid[:, None] - np.arange(column_count)) ** 2)
    rows = np.vstack([basis, -basis])
    polytope = Polytope(rows, 1)
    assert polytope.dim == column_count
    np.testing.assert_allclose(polytope.centre, 0, atol=1e-2)
    expected = [
        -optimize.linprog(-unit, rows, np.ones(len(rows)), bounds=(None, None)).fun
        for unit in np.eye(column_count)
    ]
    np.testing.assert_allclose(polytope.ranges(progressbar=False).iloc[:, 1], expected, rtol=1e-6)
