"""The constraints that are read from a model, and the errors for unsupported ones."""

import pickle

import cloudpickle
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from pymc.distributions import transforms as tr
from pymc.model.transform.optimization import freeze_dims_and_data
from pytensor.graph.traversal import graph_inputs
from pytensor.tensor.variable import TensorConstant
from scipy import sparse

from pymc_geodesic import InfeasibleError, Polytope, PolytopeUniform, UnboundedError, constrain
from pymc_geodesic.model import read_region
from pymc_geodesic.model.density.coordinates import Coordinates
from pymc_geodesic.model.graph.evaluation import evaluate_graph
from pymc_geodesic.presolve import presolve

TRIANGLE = Polytope([[1, 1]], [1], lb=0, names=["a", "b"])


def read_inequalities(model):
    """Return the inequalities of ``model`` as a set of tuples (coefficients..., bound)."""
    system = read_region(model).constraints
    return set(map(tuple, np.column_stack([system.A_ub.toarray(), system.b_ub])))


QUADRANT_POTENTIALS = {
    "switch": lambda x: pt.switch(x >= 1, 0, -np.inf),
    "pm.math": lambda x: pm.math.switch(pm.math.gt(x, 1), 0.0, -np.inf),
    "reversed": lambda x: pt.switch(x < 1, -np.inf, 0),
    "all": lambda x: pt.switch(pt.all(x > 1), 0, -np.inf),
    "all of a list": lambda x: pt.switch(pt.all([x[0] > 1, x[1] > 1]), 0, -np.inf),
    "split axis": lambda x: pt.split_dims(pt.switch(x > 1, 0, -np.inf), (2, 1), 0),
    "and": lambda x: pt.switch((x[0] > 1) & (x[1] > 1), 0, -np.inf),
    "any": lambda x: pt.switch(pt.any(x < 1), -np.inf, 0),
    "or": lambda x: pt.switch((x[0] < 1) | (x[1] < 1), -np.inf, 0),
    "not": lambda x: pt.switch(~(x < 1), 0, -np.inf).sum(),
    "log": lambda x: pm.math.log(pm.math.switch(x > 1, 1, 0)),
    "log, reversed": lambda x: pt.log(pt.switch(x < 1, 0.0, 1.0)),
    "log of a product": lambda x: pt.log((x[0] > 1) * (x[1] > 1)),
    "sum": lambda x: pt.where(x[0] > 1, 0, -np.inf) + pt.where(x[1] > 1, 0, -pt.inf) - x[0] ** 2,
    "nested": lambda x: pt.switch(x[0] > 1, pt.switch(x[1] > 1, -x[0], -np.inf), -np.inf),
    "with a nonlinear constraint": lambda x: pt.switch((x > 1) & (x @ x < 9), 0, -np.inf),
}
OTHER_POTENTIALS = {
    "penalty": lambda x: pt.switch(x > 1, 0, -1e10),
    "either": lambda x: pt.switch(pt.any(x > 1), 0, -np.inf),
    "not both": lambda x: pt.switch((x[0] > 1) & (x[1] > 1), -np.inf, 0),
    "nonlinear": lambda x: pt.switch(x**2 > 1, 0, -np.inf),
    "soft": lambda x: pt.log(pt.switch(x > 1, 1, 0.1)),
    "conditional": lambda x: pt.switch(x[0] > 0, pt.switch(x[1] > 1, 0, -np.inf), 0),
    "mixture": lambda x: pt.logsumexp(pt.switch(x > 1, 0, -np.inf)),
    "elements dropped": lambda x: pt.switch(x > 1, 0, -np.inf)[:0],
}


@pytest.mark.parametrize("name", QUADRANT_POTENTIALS | OTHER_POTENTIALS)
def test_linear_constraints_in_potentials(name):
    with pm.Model() as model:
        pm.Potential("c", (QUADRANT_POTENTIALS | OTHER_POTENTIALS)[name](pm.Normal("x", shape=2)))
    assert read_inequalities(model) == (
        {(-1, 0, -1), (0, -1, -1)} if name in QUADRANT_POTENTIALS else set()
    )


def test_slacks_carry_dims_and_labels():
    with pm.Model(coords={"party": ["D", "R"], "year": [1, 2, 3]}):
        T = pm.HalfNormal("T", dims=("party", "year"))
        constrain("margins", pt.eq(T.sum(0), 1), pt.diff(T) >= 0, [np.inf, 1, np.inf] >= T)
        region = read_region()
    totals, increasing, caps = region.slacks
    assert (totals.dims, increasing.dims, caps.dims) == (
        ("year",),
        ("party", None),
        ("party", "year"),
    )
    assert totals.is_equality and not increasing.is_equality
    assert region.constraints.names[3] == "T[R, 1]"
    assert region.constraints.ub_names[4:7] == [
        "margins.2[D, 2]",
        "margins.2[R, 2]",
        "T.lower[D, 1]",
    ]
    draws = np.random.default_rng(0).random((4, 5, 2, 3))
    np.testing.assert_allclose(increasing.form.evaluate({"T": draws}, (4, 5)), np.diff(draws))


PRIORS = {
    "HalfNormal": lambda: pm.HalfNormal("v"),
    "Exponential": lambda: pm.Exponential("v", 1, shape=2),
    "Gamma": lambda: pm.Gamma("v", 2, 1, shape=(2, 2)),
    "Beta": lambda: pm.Beta("v", 2, 2, shape=3),
    "Uniform": lambda: pm.Uniform("v", [-1, 0], 3),
    "TruncatedNormal": lambda: pm.TruncatedNormal("v", 0, 1, lower=[-np.inf, 0], upper=[1, np.inf]),
    "Truncated": lambda: pm.Truncated("v", pm.Normal.dist(), upper=2),
    "Pareto": lambda: pm.Pareto("v", 2, 3),
    "Dirichlet": lambda: pm.Dirichlet("v", np.ones((2, 3))),
    "ZeroSumNormal": lambda: pm.ZeroSumNormal("v", shape=(3, 4), n_zerosum_axes=2),
    "ordered": lambda: pm.Normal("v", shape=(2, 3), transform=tr.ordered),
    "descending": lambda: pm.Normal("v", shape=3, transform=tr.Ordered(True, ascending=False)),
    "ordered HalfNormal": lambda: pm.HalfNormal("v", shape=3, transform=tr.ordered),
    "ordered Uniform": lambda: pm.Uniform("v", [0, 1, 2], 5, transform=tr.ordered),
    "ordered Dirichlet": lambda: pm.Dirichlet("v", np.ones(4), transform=tr.ordered),
    "ordered ZeroSumNormal": lambda: pm.ZeroSumNormal("v", shape=4, transform=tr.ordered),
    "softplus": lambda: pm.HalfNormal("v", shape=2, default_transform=tr.log_exp_m1),
    "random bound": lambda: pm.Uniform("v", 0, 2 * pm.HalfNormal("top") + 1, shape=2),
}


@pytest.mark.parametrize("name", PRIORS)
def test_support_equals_transform_range(name):
    with pm.Model() as model:
        v = PRIORS[name]()
        constrain("c", v <= np.inf)
    region = read_region(model)
    system, coordinates = region.constraints, Coordinates(region)
    rng = np.random.default_rng(0)
    point = {key: rng.normal(size=value.shape) for key, value in model.initial_point().items()}

    x = coordinates.read(point)
    assert (system.A_ub @ x < system.b_ub).all()
    np.testing.assert_allclose(system.A_eq @ x, system.b_eq, atol=1e-12)
    assert len(read_inequalities(model)) == len(system.b_ub)
    reduced = presolve(system)
    assert reduced.dim == sum(value.size for value in point.values())

    written = {}
    log_jacobian = coordinates.write(x, written)
    for key, value in point.items():
        np.testing.assert_allclose(written[key], value, strict=True)
    values = {value: point[value.name] for value in model.value_vars}
    with_jacobian, without_jacobian = evaluate_graph(
        [model.logp(), model.logp(jacobian=False)], values
    )
    assert log_jacobian == pytest.approx(with_jacobian - without_jacobian)

    # The transform also round-trips points near the boundary of the polytope.
    for _ in range(5):
        direction = coordinates.read({k: rng.normal(size=v.shape) for k, v in point.items()}) - x
        rates = system.A_ub @ direction
        max_steps = (system.b_ub - system.A_ub @ x)[rates > 1e-12] / rates[rates > 1e-12]
        near_boundary = x + 0.999 * max_steps.min(initial=100) * direction
        coordinates.write(near_boundary, written)
        np.testing.assert_allclose(coordinates.read(written), near_boundary, atol=1e-9)


def test_only_constrained_variables_lose_their_transforms():
    with pm.Model():
        a, b = pm.HalfNormal("a"), pm.Dirichlet("b", np.ones(3))
        untransformed = pm.Beta("untransformed", 1, 1, default_transform=None)
        constrain("c", a <= 1)
        region = read_region()
    assert region.natural == [a, untransformed] and b in region.variables
    assert region.layout.shapes == {"a": (), "b": (2,), "untransformed": ()}


COPIES = {
    "copy": lambda model: model.copy(),
    "pickle": lambda model: pickle.loads(cloudpickle.dumps(model)),
    "freeze": freeze_dims_and_data,
    "observe": lambda model: pm.observe(model, {"y": 1.0}),
    "do": lambda model: pm.do(model, {"y": 1.0}),
}


@pytest.mark.parametrize("name", COPIES)
def test_model_copies_preserve_constraints(name):
    with pm.Model() as model:
        w, x = PolytopeUniform("w", TRIANGLE), pm.Normal("x")
        constrain("c", pt.eq(w[0], x), x <= pm.Data("cap", 0.5))
        pm.Normal("y", x)
    system = read_region(COPIES[name](model)).constraints
    assert list(system.b_ub) == [0.5, 1, 0, 0] and list(system.eq_names) == ["c.0"]


def test_interventions_update_constraints():
    with pm.Model() as model:
        x, y = pm.Normal("x"), pm.Normal("y")
        constrain("c", x <= y, y <= 5)
    assert (
        read_inequalities(pm.do(model, {"y": 2.0}))
        == read_inequalities(pm.observe(model, {"y": 2.0}))
        == {(1, 2)}
    )
    with pytest.raises(InfeasibleError, match="fixed for its variables violate constraint 'c'"):
        read_region(pm.do(model, {"y": 6.0}))


def test_nested_models_and_graphviz():
    with pm.Model() as model:
        x = pm.Normal("x")
        with pm.Model("inner"):
            constrain("c", PolytopeUniform("w", TRIANGLE, dims="part")[0] <= x)
    assert read_region(model).constraints.ub_names[0] == "inner::c"
    assert model.coords["part"] == ("a", "b")
    source = pm.model_to_graphviz(model).source
    assert "PolytopeUniform" in source and "Potential" in source
    assert "PolytopeUniform" in model.str_repr()


def test_sparse_polytope_stays_sparse():
    n = 3000
    chain = Polytope(sparse.eye_array(n - 1, n) - sparse.eye_array(n - 1, n, k=1), 0)
    with pm.Model():
        potential = constrain("c", pm.Normal("x", shape=(2, n)), within=chain)
        assert read_region().constraints.A_ub.nnz == 4 * (n - 1)
    constants = [leaf for leaf in graph_inputs([potential]) if isinstance(leaf, TensorConstant)]
    assert max(leaf.data.size for leaf in constants) < 2 * n


def test_potential_tolerates_only_roundoff():
    with pm.Model():
        x = pm.Normal("x", shape=2)
        potential = constrain("c", pt.eq(x.sum(), 0.3), x >= 0, x <= [np.inf, 1])
    points = [[0.1, 0.2], [0.1, 0.2001], [-1e-12, 0.3]]
    values = [evaluate_graph([potential], {x: np.array(point)})[0] for point in points]
    assert values == [0, -np.inf, -np.inf]


INVALID_CALLS = {
    r"pt\.eq\(left, right\)": lambda x: constrain("c", x.sum() == 1),
    "not linear.*product of two": lambda x: constrain("c", pt.eq(x[0] * x[1], 1)),
    "not linear.*abs": lambda x: constrain("c", pt.eq(abs(x), 1)),
    r"v / norm\(v\)": lambda x: constrain("c", pt.eq(pt.linalg.norm(x), 1)),
    "among its alternatives": lambda x: constrain("c", pt.eq(x[0], 0) | (x[1] > 0)),
    "equality among": lambda x: constrain("c", ~pt.all(pt.neq(x, 0))),
    "not part of this model": lambda x: constrain("c", (x > pm.Normal.dist()) | (x < 0)),
    "discrete variable 'n'": lambda x: constrain("c", (x > 0) | (pm.Poisson("n", 1) > 0)),
    "Write comparisons": lambda x: constrain("c", x),
    "NaN": lambda x: constrain("c", x <= [1, np.nan]),
    "check the shapes": lambda x: constrain("c", x <= pm.Data("d", np.ones(3))),
    "first argument is a name": lambda x: constrain(x >= 0),
    "at least one relation": lambda x: constrain("c"),
    "within=polytope": lambda x: constrain("c", x, TRIANGLE),
    "give one vector": lambda x: constrain("c", x >= 0, within=TRIANGLE),
    "has 2 variables": lambda x: constrain("c", x[:1], within=TRIANGLE),
    "discrete variable 'k'": lambda x: constrain("c", x <= pm.Poisson("k", 1)),
    "must have length 2": lambda x: PolytopeUniform("w", TRIANGLE, shape=3),
    "volume": lambda x: PolytopeUniform("w", x),
    "missing from the density. Use pm.Flat": lambda x: PolytopeUniform("w", Polytope(lb=0, ub=x)),
}


@pytest.mark.parametrize("message", INVALID_CALLS)
def test_invalid_input_raises(message):
    with pm.Model(), pytest.raises((TypeError, ValueError), match=message):
        INVALID_CALLS[message](pm.Normal("x", shape=2))


def test_unbounded_uniform_raises():
    with pm.Model(), pytest.raises(UnboundedError, match="far"):
        PolytopeUniform("w", Polytope(lb=0, ub=[1, np.inf], names=["near", "far"]))


def test_non_polytope_supports_raise():
    with pm.Model():
        constrain("c", pt.eq(pm.Uniform("x", 0, pt.exp(pm.Normal("a")), shape=2).sum(), 1))
        with pytest.raises(ValueError, match="'x' is constrained, but the bounds"):
            read_region()
    with pm.Model():
        packed = pm.LKJCholeskyCov(
            "L", n=2, eta=1, sd_dist=pm.HalfNormal.dist(), compute_corr=False
        )
        constrain("c", pt.eq(packed[0], 1))
        with pytest.raises(ValueError, match="'L' is constrained, but its support"):
            read_region()


def test_constraint_shared_with_another_step_raises():
    with pm.Model() as model:
        x, y = pm.Normal("x"), pm.Normal("y")
        z = pm.Uniform("z", y, 9)
        constrain("c", x <= y, z <= 1)
    with pytest.raises(ValueError, match=r"'c' couples \['x'\] to \['y'\]"):
        read_region(model, [x])
    with pytest.raises(ValueError, match=r"support of 'z' couples \['z'\] to \['y'\]"):
        read_region(model, [z])
