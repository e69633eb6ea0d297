"""Affine forms read from graphs evaluate to the same values as the graphs."""

import tracemalloc

import numpy as np
import pymc as pm
import pytensor
import pytensor.sparse
import pytensor.tensor as pt
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytensor.compile.mode import Mode
from scipy import sparse

from pymc_geodesic.model.graph.linearity import FormReader, NonlinearError

RNG = np.random.default_rng(0)
A, B, STACK = RNG.normal(size=(2, 5)), RNG.normal(size=(4, 2)), RNG.normal(size=(2, 6, 3))
SPARSE = pytensor.sparse.as_sparse_variable(sparse.csr_matrix(A * (A > 0)))

with pm.Model(coords={"row": range(3), "column": range(4)}) as MODEL:
    s = pm.HalfNormal("s")
    x = pm.Normal("x", 0, s, shape=5)
    T = pm.Normal("T", dims=("row", "column"))
    data = pm.Data("data", np.arange(5.0))
    index = pm.Data("index", np.array([4, 0, 0]))
    total = pm.Deterministic("total", x.sum() + s)
    observed = pm.Normal("observed", x, observed=np.arange(5.0) ** 2)
VALUES = {"s": np.array(0.7), "x": RNG.normal(size=5), "T": RNG.normal(size=(3, 4))}


def assert_form_matches_graph(expression):
    function = pytensor.function(
        [s, x, T, observed], expression, mode=Mode("py", None), on_unused_input="ignore"
    )
    expected = function(*VALUES.values(), np.arange(5.0) ** 2)
    actual = FormReader(MODEL).read(expression).evaluate(VALUES)
    np.testing.assert_allclose(actual, expected, atol=1e-9, strict=True)


LINEAR = {
    "arithmetic": lambda: (3 - 2 * x + s) / 4 - (-x),
    "data": lambda: data * x - pt.exp(data) + x[index].sum(),
    "deterministic": lambda: total,
    "observed": lambda: observed * x,
    "diff": lambda: pt.diff(T, n=2, axis=1),
    "mean": lambda: T.mean(0) - T.mean(),
    "sum": lambda: T.sum(-1, keepdims=True) + T.sum(),
    "cumsum": lambda: T.cumsum(0) + T.cumsum()[:4],
    "matrix-vector": lambda: A @ x + x @ A.T + pt.dot(A, x) + pt.dot(x, data),
    "matrix-matrix": lambda: T @ B,
    "batched product": lambda: STACK @ T,
    "batched product on the right": lambda: T.T @ STACK.swapaxes(1, 2),
    "sparse product": lambda: pytensor.sparse.dot(SPARSE, x),
    "structured product": lambda: pytensor.sparse.structured_dot(SPARSE, x[:, None]),
    "einsum": lambda: pt.einsum("ij,j->i", A, x),
    "tensordot": lambda: pt.tensordot(T, B, 1),
    "outer": lambda: pt.outer(x, data),
    "kron": lambda: pt.linalg.kron(T, pt.as_tensor(B)),
    "concatenate": lambda: pt.concatenate([[0], x, T[0], s[None]]),
    "concatenate columns": lambda: pt.concatenate([T, np.ones((3, 1))], axis=1),
    "stack": lambda: pt.stack([x[0], s, 1.0, x[0]]),
    "split": lambda: pt.split(x, [2, 3])[1],
    "slices": lambda: T[::-1, 1:3],
    "pairs of indices": lambda: T[[0, 2], [1, 1]],
    "mask": lambda: x[data > 1],
    "set": lambda: T[1].set(x[:4]),
    "increment": lambda: T[1:].inc(x[:4]),
    "repeated increment": lambda: x[index].inc(T[:, 0]),
    "increment in two axes": lambda: T[[0, 0, 1], [1, 1, 2]].inc(s),
    "repeat": lambda: pt.repeat(x, [1, 0, 2, 1, 1]).sum() + pt.repeat(x, 2) + pt.tile(x, 2),
    "roll and pad": lambda: pt.pad(pt.roll(x, 2), 1),
    "diagonals": lambda: pt.diag(x)[:3, :3] + pt.diag(T) + pt.trace(T),
    "triangle": lambda: pt.tril(T),
    "where": lambda: pt.where(data > 2, x, s),
    "shape of a nonlinear part": lambda: x / pt.exp(T).shape[0] + pt.ones_like(x),
    "empty": lambda: pt.diff(x[:1]),
}


@pytest.mark.parametrize("name", LINEAR)
def test_linear_expressions_are_read(name):
    assert_form_matches_graph(LINEAR[name]())


NONLINEAR = {
    "product": lambda: x * s,
    "quotient": lambda: 1 / x,
    "square": lambda: x**2,
    "abs": lambda: abs(x),
    "floor, whose gradient is constant": lambda: pt.floor(x) + x,
    "cast to integer": lambda: x.astype("int64"),
    "comparison": lambda: (x > 0) * 1.0,
    "switch": lambda: pt.switch(x > 100, 0, x),
    "clip at extreme bounds": lambda: pt.clip(x, -1e30, 1e30),
    "max": lambda: x.max(),
    "cumprod": lambda: x.cumprod(),
    "sort": lambda: pt.sort(x),
    "quadratic form": lambda: x @ x,
    "random index": lambda: x[x.argmax()],
    "unregistered variable": lambda: x + pm.Normal.dist(),
}


@pytest.mark.parametrize("name", NONLINEAR)
def test_nonlinear_expressions_raise(name):
    with pytest.raises(NonlinearError):
        FormReader(MODEL).read(NONLINEAR[name]())


# Each maps a matrix to a matrix.
LINEAR_MAPS = [
    lambda m: m.T,
    lambda m: m[::-1] * 0.5 + s,
    lambda m: m - m.mean(0),
    lambda m: m.cumsum(1),
    lambda m: m.reshape((1, -1)),
    lambda m: pt.concatenate([m, -m[:1]]),
    lambda m: m[[0, 0, -1]],
    lambda m: m[0].set(x[1]),
    lambda m: m[:, [0, 0]].inc(x[:2]),
    lambda m: m @ pt.arange(2.0 * m.shape[1]).reshape((-1, 2)),
    lambda m: pt.tri(m.shape[0]) @ m,
    lambda m: m.sum(1)[:, None] + x,
]


@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(st.lists(st.sampled_from(LINEAR_MAPS), min_size=1, max_size=5))
def test_compositions_are_read(linear_maps):
    expression = T
    for linear_map in linear_maps:
        expression = linear_map(expression)
    assert_form_matches_graph(expression)


def test_deep_graph_avoids_recursion_limit():
    expression = s
    for _ in range(1200):
        expression = expression + 1
    assert FormReader(MODEL).read(expression).offset == 1200


def test_memory_is_linear_in_size():
    with pm.Model() as model:
        curve = pm.Normal("curve", shape=100_000)
    tracemalloc.start()
    form = FormReader(model).read(pt.diff(curve, n=2) / 3)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert form.coefficients["curve"].nnz == 3 * 99_998
    assert peak < 1000 * 100_000
