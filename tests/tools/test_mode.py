"""`find_MAP` against SciPy's solvers and closed forms."""

from functools import cache

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from scipy import optimize, stats

from pymc_geodesic import Polytope, PolytopeUniform, constrain, find_MAP
from tests.tools.regression import X, Y, build_regression

slow = pytest.mark.slow


def minimize_slsqp(compute_loss, start, inequalities, equalities=None):
    constraints = [{"type": "ineq", "fun": inequalities}]
    constraints += [{"type": "eq", "fun": equalities}] if equalities else []
    options = {"ftol": 1e-15, "maxiter": 1000}
    return optimize.minimize(
        compute_loss, start, method="SLSQP", jac="3-point", constraints=constraints, options=options
    ).x


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=1e-6, rtol=0)


def test_active_bound_holds_exactly():
    model = build_regression()
    pm.set_data({"floor": 0.25}, model=model)
    design, targets = np.vstack([X, np.eye(3)]), np.r_[Y, np.zeros(3)]
    expected = optimize.lsq_linear(design, targets, (0.25, np.inf), method="bvls").x
    actual = find_MAP(model)["b"]
    assert_close(actual, expected)
    assert list(actual == 0.25) == list(expected == 0.25) and (actual == 0.25).any()


@slow
def test_equality_with_transformed_scale():
    with pm.Model():
        b, noise = pm.Dirichlet("b", [1, 2, 1]), pm.HalfNormal("noise")
        constrain("cap", b <= 0.5)
        pm.Deterministic("variance", noise**2)
        pm.Normal("y", X @ b, noise, observed=Y)
        actual = find_MAP(start={"noise": 3})

    def compute_loss(v):
        return v[3] ** 2 / 2 - np.log(v[1]) - stats.norm.logpdf(Y, X @ v[:3], v[3]).sum()

    inequalities, equalities = (lambda v: np.r_[v[:3], 0.5 - v[:3]]), (lambda v: v[:3].sum() - 1)
    assert_close(
        [*actual["b"], actual["noise"]],
        minimize_slsqp(compute_loss, [0.3, 0.3, 0.4, 1], inequalities, equalities),
    )
    assert actual["b"][1] == 0.5
    assert actual["variance"] == pytest.approx(actual["noise"] ** 2)
    assert actual["noise_log__"] == pytest.approx(np.log(actual["noise"]))


@slow
@pytest.mark.parametrize(("size", "unit"), [(30, 1e-8), (30, 1e8), (2000, 1)])
def test_isotonic_regression_in_any_units(size, unit):
    y = np.linspace(0, 3, size) + np.random.default_rng(0).normal(size=size)
    with pm.Model():
        constrain("increasing", pt.diff(f := pm.Flat("f", shape=size)) >= 0)
        pm.Normal("y", f, unit, observed=y * unit)
        actual = find_MAP()["f"]
    assert_close(actual / unit, optimize.isotonic_regression(y).x)
    assert np.diff(actual).min() >= 0


@slow
@pytest.mark.parametrize("centre", [[3.0, 4.0, 0.0], [0.3, 0.4, 0.0], [0.6, 0.8, 0.0]])
def test_active_inactive_and_weakly_active_ball(centre):
    with pm.Model():
        constrain("ball", (pm.Normal("x", pm.Data("centre", centre)) ** 2).sum() <= 1)
        assert_close(find_MAP()["x"], centre / np.maximum(np.linalg.norm(centre), 1))


@slow
def test_noncentered_hierarchy():
    y = np.array([-1.0, 0.5, 2.0, 3.0, -0.3])
    with pm.Model():
        mu, tau, z = pm.Normal("mu"), pm.Gamma("tau", 3, 2), pm.Normal("z", shape=5)
        constrain("range", (f := mu + tau * z) >= 0, f <= 2)
        pm.Normal("y", f, 0.5, observed=y)
        actual = find_MAP()

    def compute_effects(v):
        return v[0] + v[1] * v[2:]

    def compute_loss(v):
        prior = (v[0] ** 2 + v[2:] @ v[2:]) / 2 - stats.gamma.logpdf(v[1], 3, scale=0.5)
        return prior + 2 * np.sum((y - compute_effects(v)) ** 2)

    expected = minimize_slsqp(
        compute_loss,
        np.r_[1, 1, np.zeros(5)],
        lambda v: np.r_[compute_effects(v), 2 - compute_effects(v)],
    )
    assert_close([actual["mu"], actual["tau"], *actual["z"]], expected)


@slow
@pytest.mark.parametrize("size", [4, 30])
def test_lasso_mode_at_nonsmooth_point(size):
    y = np.random.default_rng(0).normal(size=size)
    with pm.Model():
        constrain("budget", abs(pm.Normal("x", y)).sum() <= 1)
        actual = find_MAP()["x"]
    threshold = optimize.brentq(lambda t: np.maximum(abs(y) - t, 0).sum() - 1, 0, 10, xtol=1e-14)
    assert_close(actual, np.sign(y) * np.maximum(abs(y) - threshold, 0))


@slow
def test_laplace_prior_and_inexact_relaxation():
    with pm.Model():
        constrain("cap", (x := pm.Laplace("x", 0, 1, shape=3)) <= 1.5)
        pm.Normal("y", x, observed=[0.5, -2, 4])
        assert_close(find_MAP()["x"], [0, -1, 1.5])
    with pm.Model():
        constrain("outside", abs(pm.Normal("x", [0.1, 0.3])).sum() >= 1)
        assert_close(find_MAP(start={"x": [1, 1]})["x"], [0.4, 0.6])


@slow
def test_scale_with_mode_at_zero():
    with pm.Model():
        pm.HalfNormal("scale")
        constrain("c", pm.Normal("x", -1) >= 0)
        actual = find_MAP()
    assert_close([actual["scale"], actual["x"]], 0)


@slow
def test_unbounded_density_raises():
    with pm.Model():
        constrain("cap", pm.Dirichlet("w", [0.5, 2, 2]) <= 0.8)
        with pytest.raises(RuntimeError, match="grow without bound"):
            find_MAP()


def test_uniform_density_and_invalid_input():
    with pm.Model():
        PolytopeUniform("x", square := Polytope(lb=[0, 0], ub=1))
        assert square.contains(find_MAP()["x"])
        with pytest.raises(ValueError, match=r"\['z'\], which are not free"):
            find_MAP(start={"z": 1})
        pm.Poisson("k", 1)
        with pytest.raises(ValueError, match=r"discrete variables \['k'\]"):
            find_MAP()


@cache
def build_projection_model():
    with pm.Model() as model:
        x = pm.Normal("x", pm.Data("y", np.zeros(6)), pm.Data("unit", np.ones(6)))
        rows, plane = pm.Data("A", np.ones((14, 6))), pm.Data("E", np.ones(6))
        constrain("polytope", rows @ x <= pm.Data("b", np.ones(14)), pt.eq(plane @ x, 0))
    return model


@slow
@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(0, 10**6), st.booleans())
@example(310, False)
def test_random_projection_onto_polytope(seed, is_degenerate):
    """The dual of a projection is a non-negative least-squares problem."""
    rng = np.random.default_rng(seed)
    A, E, y = (
        rng.normal(size=(14, 6)),
        rng.normal(size=6),
        rng.normal(size=6) * 10 ** rng.uniform(-1, 3),
    )
    A[:, 0], b = abs(A[:, 0]) + 1, np.zeros(14) if is_degenerate else rng.uniform(0.1, 2, 14)
    E[0], unit = 0, 10 ** rng.uniform(-5, 5, 6)
    data = {"y": y * unit, "unit": unit, "A": A / unit, "E": E / unit, "b": b}
    pm.set_data(data, model=build_projection_model())
    rows = np.vstack([A, E, -E])
    # For a distant y the last residual would be lost to cancellation.
    scale = np.linalg.norm(y)
    system = np.vstack([-rows.T, (rows @ y - np.r_[b, 0, 0]) / scale])
    residual = system @ optimize.nnls(system, np.eye(7)[6])[0] - np.eye(7)[6]
    assert_close(
        find_MAP(build_projection_model())["x"] / unit, y - scale * residual[:6] / residual[6]
    )


@slow
def test_mode_on_optimal_face():
    from cobra.io import load_model

    fluxes = Polytope.from_cobra(network := load_model("textbook"))
    with pm.Model():
        growth = PolytopeUniform("v", fluxes)[list(fluxes.names).index("Biomass_Ecoli_core")]
        pm.Normal("measured", growth, 0.1, observed=2)
        actual = find_MAP()["v"]
    assert fluxes.contains(actual)
    assert_close(actual[list(fluxes.names).index("Biomass_Ecoli_core")], network.slim_optimize())
