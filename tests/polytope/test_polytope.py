"""Input validation and queries of `Polytope`."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal, assert_equal
from scipy import sparse

from pymc_geodesic import InfeasibleError, Polytope

ROWS = [[1, 2, 0], [0, -1, 3]]


@pytest.mark.parametrize(
    "convert",
    [
        list,
        np.array,
        np.float32,
        pd.DataFrame,
        lambda rows: pd.DataFrame(rows, dtype="Int64"),
        sparse.csr_matrix,
        sparse.csc_array,
        sparse.lil_array,
        sparse.dok_array,
        sparse.dia_array,
        lambda _: sparse.coo_array(
            ([1, 5, -3, -1, 3, 0], ([0, 0, 0, 1, 1, 1], [0, 1, 1, 1, 2, 0]))
        ),
    ],
)
def test_matrix_formats(convert):
    matrix = Polytope(convert(ROWS), [4, 5], lb=0).constraints.A_ub
    assert_array_equal(matrix.toarray(), ROWS)
    assert matrix.nnz == 4


def test_shorthands():
    polytope = Polytope(ROWS, [[4], [np.inf]], [1, 1, 1], 2, lb=[0, None, -np.inf], ub=7)
    assert_array_equal(polytope.constraints.lb, [0, -np.inf, -np.inf])
    assert_array_equal(polytope.constraints.ub, [7, 7, 7])
    assert (polytope.dim, polytope.labels) == (2, None)
    assert Polytope([], [], lb=[0, 0]).dim == Polytope(names=["a", "b"]).dim == 2
    assert Polytope(sparse.coo_array([1, 1]), 1).dim == 2


def test_pandas_is_aligned_by_label():
    polytope = Polytope(
        pd.DataFrame(ROWS, index=["cost", "risk"], columns=list("abc")),
        pd.Series({"risk": 5, "cost": 4}),
        pd.Series({"c": 3, "a": 1, "b": 2}),
        2,
        lb=pd.Series({"b": -2, "c": -3, "a": -1}),
    )
    c = polytope.constraints
    assert (c.names, c.ub_names) == (list("abc"), ["cost", "risk"])
    assert_equal([c.b_ub, c.A_eq.toarray(), c.lb], [[4, 5], [[1, 2, 3]], [-1, -2, -3]])
    assert_array_equal(polytope.slacks(pd.Series({"c": 0, "b": 1, "a": 0})), [2, 6])


def test_default_pandas_labels_are_aligned():
    upper = pd.Series([3, 1, 2]).sort_values()
    polytope = Polytope(pd.DataFrame(ROWS), pd.Series([5, 4], index=[1, 0]), ub=upper)
    assert_equal([polytope.constraints.ub, polytope.constraints.b_ub], [[3, 1, 2], [4, 5]])
    assert_array_equal(polytope.constraints.A_ub.toarray(), ROWS)


def test_conflict_message_uses_labels():
    rows = pd.DataFrame({"tea": [1], "milk": [1]}, index=["budget"])
    with pytest.raises(InfeasibleError, match="tea >= 1, milk >= 1, budget"):
        Polytope(rows, 1, lb=1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"A_ub": [[1, np.nan]], "b_ub": 1}, r"A_ub\[0, 1\] is NaN.*write 0"),
        ({"A_eq": sparse.csr_array([[np.inf]]), "b_eq": 1}, r"A_eq\[0, 0\] is infinite"),
        ({"lb": [0, np.nan]}, r"lb\[1\] is NaN. Write -inf or None"),
        ({"A_eq": [1, 1], "b_eq": np.inf}, "drop that row"),
        ({"A_ub": ROWS}, "without b_ub"),
        ({"b_eq": [1], "lb": [0]}, "without A_eq"),
        ({"A_ub": ROWS, "b_ub": [1, 2, 3]}, "2 rows but b_ub has 3"),
        ({"A_ub": ROWS, "b_ub": 1, "ub": [1, 1]}, "A_ub has 3, ub has 2"),
        ({"A_ub": ROWS, "b_ub": 1, "names": ["a"]}, "A_ub has 3, names has 1"),
        ({"A_ub": [[1, 2], [3]], "b_ub": 1}, "rows of equal length"),
        ({"A_ub": [1j, 1], "b_ub": 1}, "real numbers"),
        ({"A_ub": np.ones((2, 2, 2)), "b_ub": 1}, "Give a matrix"),
        ({"lb": np.zeros((2, 2))}, "Give a vector"),
        ({"lb": 0, "ub": 1}, r"lb=np.zeros\(n\)"),
        ({"names": ["a", "a"]}, "'a' is repeated"),
        ({"lb": pd.Series({"a": 0}), "ub": pd.Series({"b": 1})}, "labels of ub do not match"),
    ],
)
def test_invalid_input_messages(arguments, message):
    with pytest.raises(ValueError, match=message):
        Polytope(**arguments)


def test_arguments_are_copied():
    rows = sparse.csr_array(([1.0, 1, 0, 2], [1, 1, 2, 0], [0, 4]))
    arrays = {"b_ub": np.array([4.0]), "lb": np.zeros(3), "ub": np.array([9.0, 9, 0])}
    before = copy.deepcopy(arrays)
    polytope = Polytope(rows, **arrays)
    assert_equal(arrays, before)
    assert_equal([rows.data, rows.indices], [[1, 1, 0, 2], [1, 1, 2, 0]])
    for array in (rows.data, *arrays.values()):
        array[:] = -1
    assert_array_equal(polytope.slacks([1, 1, 0]), [0])
    assert polytope.contains([1, 1, 0])


def test_contains_and_slacks_broadcast():
    polytope = Polytope([1, -1, 0], 0, [1, 1, 1], 1, lb=0)
    points = [[0.1, 0.2, 0.7], [0.2, 0.1, 0.7], [0.1, 0.2, 0.8], [-0.1, 0.4, 0.7], [np.nan] * 3]
    assert_array_equal(polytope.contains([points]), [[True, False, False, False, False]])
    assert_allclose(polytope.slacks(points[:2]), [[0.1], [-0.1]])
    with pytest.raises(ValueError, match="3 variables"):
        polytope.contains([0, 1])


def test_contains_does_not_depend_on_units_or_offsets():
    assert_array_equal(Polytope(lb=[0], ub=1e-20).contains([[5e-21], [2e-20]]), [True, False])
    shifted = Polytope(lb=[1e10], ub=1e10 + 1)
    assert_array_equal(shifted.contains([[1e10 + 0.5], [1e10 + 2]]), [True, False])


def test_pickle_and_repr():
    polytope = Polytope([1, 1, 0], 9, [1, 1, 1], 3, lb=[0, 0, 2], ub=[5, 5, 2], names=list("abc"))
    assert repr(pickle.loads(pickle.dumps(polytope))) == (
        "Polytope of dimension 1\n"
        "  as stated:      3 variables, 1 equality, 7 inequalities\n"
        "  after presolve: 1 variable, 0 equalities, 2 inequalities\n"
        "  fixed:          c = 2"
    )
