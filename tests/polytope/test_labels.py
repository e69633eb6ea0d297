"""An input has the same meaning in every container, or is rejected as ambiguous."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import example, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal, assert_equal
from scipy import sparse

from pymc_geodesic import InfeasibleError, Polytope
from tests.montecarlo import assert_moments

# Each converter takes a pandas object.
BY_LABEL = {
    "pandas": lambda table: table,
    "xarray": xr.DataArray,
    "rows": lambda table: [row for _, row in table.iterrows()] if table.ndim == 2 else table,
    "column": lambda table: table.to_frame("limit") if table.ndim == 1 else table,
    "nullable": lambda table: table.convert_dtypes(),
    "float32": lambda table: table.astype("float32"),
}
BY_POSITION = {
    "numpy": np.asarray,
    "lists": lambda table: table.to_numpy().tolist(),
    "float32": lambda table: table.to_numpy("float32"),
    "masked": lambda table: np.ma.masked_invalid(table.to_numpy()),
    "sparse": lambda table: sparse.csr_array(np.atleast_2d(table.to_numpy())),
    "bare xarray": lambda table: xr.DataArray(table.to_numpy()),
}
LABELS = st.sampled_from([list("abcd"), [0, 1, 2, 3], [2, 0, 3, 1], [7, 5, 9, 8]])


def build_tables(seed, columns, rows):
    rng = np.random.default_rng(seed)
    return {
        "A_ub": pd.DataFrame(rng.normal(size=(4, 4)).round(2), rows, columns),
        "b_ub": pd.Series(rng.uniform(1, 2, 4).round(2), rows),
        "lb": pd.Series(-rng.uniform(1, 9, 4).round(2), columns),
        "ub": pd.Series(rng.uniform(1, 9, 4).round(2), columns),
    }


def assert_same_constraints(polytope, expected):
    """Assert equal constraints, with variables matched by label and rows in any order."""
    c, order = polytope.constraints, polytope.labels or [0, 1, 2, 3]
    assert_equal([c.lb, c.ub], [expected[side][order].to_numpy() for side in ("lb", "ub")])
    rows = np.column_stack([expected["A_ub"][order], expected["b_ub"]])
    assert sorted(np.column_stack([c.A_ub.toarray(), c.b_ub]).tolist()) == sorted(rows.tolist())


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.integers(0, 10**6), LABELS, LABELS, st.data())
def test_labelled_arguments_in_any_order(seed, columns, rows, data):
    expected, arguments = build_tables(seed, columns, rows), {}
    for name, table in expected.items():
        for axis in range(table.ndim):
            table = table.take(data.draw(st.permutations(range(4))), axis=axis)
        arguments[name] = BY_LABEL[data.draw(st.sampled_from(list(BY_LABEL)))](table)
    assert_same_constraints(Polytope(**arguments), expected)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.integers(0, 10**6), LABELS, LABELS, st.data())
def test_mixed_labelled_and_positional_arguments(seed, columns, rows, data):
    expected, containers = (
        build_tables(seed, columns, rows),
        [*BY_LABEL.values(), *BY_POSITION.values()],
    )
    arguments = {name: data.draw(st.sampled_from(containers))(t) for name, t in expected.items()}
    polytope = Polytope(**arguments)
    if polytope.labels is None and np.array_equal(polytope.constraints.lb, expected["lb"]):
        expected = build_tables(seed, [0, 1, 2, 3], rows)
    assert_same_constraints(polytope, expected)


def test_sorted_table_keeps_right_hand_sides():
    table = pd.DataFrame({"a": [1, 0], "b": [0, 1], "rhs": [1, 100]})
    table = table.sort_values("rhs", ascending=False)
    polytope = Polytope(table[["a", "b"]].to_numpy(), table.rhs, lb=0)
    x = polytope.sample(random_seed=0, progressbar=False).posterior["x"]
    assert_moments(x, [0.5, 50], np.array([1, 100]) / np.sqrt(12))


@pytest.mark.parametrize("labels", [["a", "b"], [0, 1]])
def test_positions_with_two_label_orders_are_ambiguous(labels):
    lower = pd.Series([0, 1], labels)
    with pytest.raises(ValueError, match="order of A_ub, which has none, is ambiguous"):
        Polytope([[1, 2]], 9, lb=lower, ub=(lower + 5)[::-1])
    with pytest.raises(ValueError, match=r"order of A_ub\[2\], which has none, is ambiguous"):
        Polytope([lower, lower[::-1], [1, 2]], 9)
    named = Polytope([[1, 2]], 9, lb=lower, ub=(lower + 5)[::-1], names=labels)
    assert_array_equal(named.constraints.ub, [5, 6])


def test_points_are_matched_by_label():
    polytope = Polytope(lb=0, ub=pd.Series({5: 1, 3: 100}))
    trace = polytope.sample(5, random_seed=0, progressbar=False).posterior["x"]
    assert polytope.contains(trace.isel(x_dim_0=[1, 0])).all()
    assert not polytope.contains(trace.values[..., ::-1]).all()
    assert polytope.contains([pd.Series({3: 50, 5: 0.5})]).all()
    with pytest.raises(ValueError, match="ambiguous"):
        Polytope(lb=0, ub=[1, 100]).contains(pd.Series({1: 50, 0: 0.5}))


def test_masked_element_is_absent():
    masked = np.ma.masked_array([1, 2], [False, True])
    assert_array_equal(Polytope(lb=0, ub=masked).constraints.ub, [1, np.inf])
    assert_array_equal(Polytope(np.eye(2), masked).constraints.b_ub, [1, np.inf])
    assert not Polytope(lb=[0, 0], ub=9).contains(masked)
    for matrix in (masked, [masked, masked]):
        with pytest.raises(ValueError, match=r"A_ub\[0, 1\] is NaN"):
            Polytope(matrix, 1)


def test_float32_short_decimals_are_restored():
    A, b = [[0.1, 0.2, 0.3], [0.3, 0.1, 0.2], [0.4, 0.3, 0.5]], [0.2, 0.2, 0.4]
    single = Polytope(A_eq=np.float32(A), b_eq=np.float32(b), lb=0, ub=2)
    assert single.dim == 1
    assert_array_equal(single.centre, Polytope(A_eq=A, b_eq=b, lb=0, ub=2).centre)
    assert Polytope(A_eq=np.ones(10), b_eq=1, lb=np.full(10, 0.1, "float32")).dim == 0


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    seed=st.integers(0, 10**6),
    n=st.sampled_from([3, 8, 60]),
    container=st.sampled_from([np.asarray, pd.DataFrame, sparse.csr_array, list]),
)
@example(seed=1, n=60, container=np.asarray)
def test_rank_uses_input_precision(seed, n, container):
    rng, rank = np.random.default_rng(seed), n // 3 + 1
    rows = rng.normal(size=(rank, n))
    A = rng.permutation(np.vstack([rows, rng.normal(size=(rank, rank)) @ rows]))
    b, single = A @ rng.uniform(0.2, 0.8, n), container(np.float32(A))
    polytope = Polytope(A_eq=single, b_eq=np.float32(b), lb=0, ub=1)
    assert polytope.dim == n - rank
    x = polytope.sample(5, chains=1, random_seed=0, progressbar=False).posterior["x"].values
    assert_allclose(x[0] @ A.T - b, 0, atol=1e-6 * np.abs(A).sum(axis=1).max())
    with pytest.raises(InfeasibleError):
        Polytope(A_eq=single, b_eq=np.float32(b + 0.1 * np.eye(len(b))[0]), lb=0, ub=1)


def test_independent_float32_rows_are_kept():
    rows = np.float32(np.random.default_rng(0).normal(size=(300, 320)))
    assert Polytope(A_eq=rows, b_eq=0, lb=-1, ub=1).dim == 20


def test_dependence_among_many_float32_rows():
    rng, size = np.random.default_rng(0), 2000
    eye = sparse.eye_array(size, format="csr")
    incidence = sparse.hstack([eye - eye[np.roll(np.arange(size), step)] for step in (1, 2)])
    A = sparse.csr_array(incidence * rng.uniform(0.5, 2, (size, 1)) * rng.uniform(0.5, 2, 2 * size))
    point = rng.uniform(0.2, 0.8, 2 * size)
    polytope = Polytope(A_eq=A.astype(np.float32), b_eq=np.float32(A @ point), lb=0, ub=1)
    assert polytope.dim == size + 1
    assert polytope.contains([point, polytope.centre]).all()
    assert not polytope.contains(point + 1e-4 * np.eye(1, 2 * size)[0])


def test_set_as_thin_as_float32_round_off_raises():
    row = np.float32(np.random.default_rng(0).normal(size=5))
    with pytest.raises(FloatingPointError, match="State intended equalities as equalities"):
        Polytope([row, row * np.float32(-3)], 0, lb=-1, ub=1)
