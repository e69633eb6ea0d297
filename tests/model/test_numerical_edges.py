"""Models at the limits of floating point are sampled correctly, or raise an informative error."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import stats

from pymc_geodesic import (
    GeodesicWalk,
    Polytope,
    PolytopeUniform,
    constrain,
    sample_prior_predictive,
)
from pymc_geodesic.model import read_region
from pymc_geodesic.model.constraints.intervals import IntervalFromZero
from pymc_geodesic.model.graph.evaluation import evaluate_graph
from pymc_geodesic.presolve import presolve
from pymc_geodesic.sampling.chain import Chain
from tests.model.oracles import assert_matches, sample_chains, stack_draws
from tests.montecarlo import assert_converged, assert_mean, assert_moments


@pytest.mark.slow
def test_sparse_dirichlet_with_upper_bound():
    with pm.Model() as model:
        constrain("cap", pm.Dirichlet("w", np.full(10, 0.02)) <= 0.8)
    exact = np.random.default_rng(0).dirichlet(np.full(10, 0.02), 400_000)
    step = GeodesicWalk(model=model)
    for seed in range(3):
        w = stack_draws(sample_chains(model, step=step, random_seed=seed), "w")
        assert w.max() <= 0.8
        assert_matches(w, exact[exact.max(axis=1) <= 0.8])


def assert_half_normal_above(lower_bound, draws):
    draws = (draws - lower_bound) / 1e-6
    assert draws.min() >= 0
    assert_converged(draws)
    assert_moments(draws, stats.halfnorm.mean(), stats.halfnorm.std())


@pytest.mark.slow
def test_narrow_posterior_in_wide_interval():
    with pm.Model() as model:
        box = pm.Uniform("box", -1e9, [1e9, 3e9])
        ray = pm.TruncatedNormal("ray", 0, 1e9, lower=[-1e12, -np.inf], upper=[np.inf, 1e12])
        x = pt.concatenate([box, ray, pm.Uniform("negative", -1e9, 0, shape=1)])
        pm.Normal("y", x, 1e-6, observed=np.full(5, -0.3))
        constrain("floor", x >= -0.3)
    assert_half_normal_above(
        -0.3, stack_draws(sample_chains(model, step=None), "box", "ray", "negative")
    )


@pytest.mark.slow
def test_wide_interval_with_potential_raises():
    def sample_with_upper_bound(upper):
        with pm.Model() as model:
            pm.Normal("y", x := pm.Uniform("x", -1e9, upper), 1e-6, observed=0.3)
            pm.Potential("floor", pt.switch(x >= 0.3, 0, -np.inf))
        return stack_draws(sample_chains(model), "x")

    with pytest.raises(FloatingPointError, match="can store 'x' only to"):
        sample_with_upper_bound(1e9)
    with pytest.raises(FloatingPointError, match="can store 'x' only to"):
        sample_with_upper_bound(3e9)


@pytest.mark.parametrize("bounds", [(-2, 5), (-2, None), (None, 5), (0.1, 5), (None, None)])
def test_shifted_interval_jacobian_matches_pymc(bounds):
    bounds = [None if bound is None else pt.constant(bound, dtype="float64") for bound in bounds]
    shifted = IntervalFromZero(lambda: bounds)
    standard = pm.logprob.transforms.IntervalTransform(lambda: bounds)
    x = pt.as_tensor(np.array([0.2, 1.0, 4.9]))
    y = pt.vector()
    derivative = pt.grad(shifted.backward(y).sum(), y)
    inputs = {y: evaluate_graph([shifted.forward(x)])[0]}
    round_trip, log_jacobian, derivative = evaluate_graph(
        [shifted.backward(y), shifted.log_jac_det(y), derivative], inputs
    )
    np.testing.assert_allclose(round_trip, x.data)
    np.testing.assert_allclose(
        log_jacobian, evaluate_graph([standard.log_jac_det(standard.forward(x))])[0]
    )
    np.testing.assert_allclose(log_jacobian, np.log(np.abs(derivative)), atol=1e-12)


@pytest.mark.parametrize("bound", [1.7e9, np.float32(1.7e9), np.full(2, 1.7e9, "float32")])
@pytest.mark.parametrize("sd", [600, 1e-4])
def test_prior_draws_satisfy_large_bound(bound, sd):
    with pm.Model():
        constrain("later", pm.Normal("t", 1.7e9, sd, shape=2) >= bound)
        offsets = (sample_prior_predictive(2000, random_seed=1).prior["t"].values - 1.7e9) / sd
    assert offsets.min() >= 0
    assert_mean(offsets, stats.halfnorm.mean())


def test_prior_draws_keep_integer_comparison_strict():
    with pm.Model():
        k = pm.DiscreteUniform("k", 0, 2, shape=3)
        pm.Potential("order", pt.switch(k[0] < k[1], 0, -np.inf))
        pm.Potential("apart", pt.switch(k[2] >= k[1], -np.inf, 0))
        draws = sample_prior_predictive(2000, random_seed=1).prior["k"].values
    assert (draws[..., [0, 2]] < draws[..., [1]]).all()
    assert_mean(draws, [2 / 5, 9 / 5, 2 / 5])


@pytest.mark.slow
def test_error_names_variable_fixed_at_zero_density():
    with pm.Model() as model:
        constrain("c", pm.Dirichlet("x", [2, 2, 2]) <= np.array([1, 1, 0]))
    with pytest.raises(
        ValueError, match=r"boundary of their prior's support.*x\.lower\[2\]"
    ) as error:
        sample_chains(model)
    assert "initvals" not in str(error.value)


def test_polytope_draws_are_thread_safe():
    polytope = Polytope(A_eq=np.ones(30), b_eq=1, lb=0)
    op = PolytopeUniform.dist(polytope).owner.op

    def draw_points(seed):
        return op.rng_fn(np.random.default_rng(seed), (20,))

    with ThreadPoolExecutor(3) as pool:
        np.testing.assert_array_equal(
            list(pool.map(draw_points, range(9))), list(map(draw_points, range(9)))
        )


@pytest.mark.slow
def test_gradient_division_by_zero_at_initial_point():
    y, grid = 0.6 ** np.arange(5), np.linspace(-1, 1.5, 10_001)[:, None]
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("r", 0, 0.5) ** np.arange(5), 0.1, observed=y)
    log_weights = -2 * grid[:, 0] ** 2 - 50 * ((grid ** np.arange(5) - y) ** 2).sum(axis=1)
    assert_mean(
        stack_draws(sample_chains(model), "r"), np.average(grid[:, 0], weights=np.exp(log_weights))
    )


class PartialIdentity(pt.Op):
    """The identity, which raises `LinAlgError` above 1."""

    itypes = otypes = (pt.dscalar,)

    def perform(self, node, inputs, outputs):
        if inputs[0] > 1:
            raise np.linalg.LinAlgError("not positive definite")
        outputs[0][0] = inputs[0].copy()

    def grad(self, inputs, gradients):
        return gradients


@pytest.mark.slow
def test_linalg_error_in_density_is_divergence():
    with pm.Model() as model:
        pm.Potential("p", -(PartialIdentity()(pm.Flat("x")) ** 2) / 2)
    idata, exact = sample_chains(model), stats.truncnorm(-np.inf, 1)
    assert (idata.sample_stats.diverging & idata.sample_stats.invalid_logp).any()
    assert_moments(stack_draws(idata, "x"), exact.mean(), exact.std())


def test_infeasible_draw_raises(monkeypatch):
    with pm.Model() as model:
        PolytopeUniform("w", Polytope(A_eq=[1, 1, 1], b_eq=1, lb=0))
    step, original_run = GeodesicWalk(model=model), Chain.run

    def run_with_offset(chain, count, thin=1):
        draws, statistics = original_run(chain, count, thin)
        draws[:, 0] += 1e-6
        return draws, statistics

    monkeypatch.setattr(Chain, "run", run_with_offset)
    with pytest.raises(FloatingPointError, match=r"violates w\.equalities\[A_eq\[0\]\]"):
        sample_chains(model, 5, tune=5, step=step)


@pytest.mark.parametrize("dense", [pt.cumsum, lambda x: x - x.mean()])
def test_oversized_relation_raises_memory_error(dense):
    with pm.Model(), pytest.raises(MemoryError, match="a variable of its own"):
        constrain("c", dense(pm.Normal("x", shape=600_000)) >= 0)


def test_rank_tolerance_follows_data_precision():
    rows = np.random.default_rng(0).normal(size=(2, 4))
    A = np.float32(np.vstack([rows, rows.sum(axis=0) / 3]))
    polytope = Polytope(A_eq=A, b_eq=0, lb=-1, ub=1)
    with pm.Model() as model:
        constrain("stated", pt.eq(A @ pm.Normal("x", shape=4), 0))
        constrain("within", pm.Normal("y", shape=4), within=polytope)
    for name in "xy":
        assert presolve(read_region(model, [model[name]]).constraints).dim == 2


def test_permuted_polytope_coordinates_raise():
    polytope = Polytope(lb=0, ub=[1, 9], names=["a", "b"])
    with pm.Model(coords={"item": ["b", "a"]}):
        with pytest.raises(ValueError, match="in another order"):
            PolytopeUniform("u", polytope, dims="item")
        with pytest.raises(ValueError, match="in another order"):
            constrain("c", 2 * pm.Normal("x", dims="item"), within=polytope)


@pytest.mark.slow
def test_empty_margin_raises_for_any_hyperparameters():
    row_totals = np.array([[10, 20], [3, 41]])[..., None]
    with pm.Model():
        concentration = pm.Data("scale", 1.0) * pm.Gamma("a", 4, 2, shape=(2, 3))
        p = pm.Dirichlet("p", concentration, shape=(2, 2, 3))
        column_totals = pm.Data("totals", np.array([[5.0, 9, 16], [1, 4, 39]]))
        constrain("margins", pt.eq((p * row_totals).sum(1), column_totals))
        step = GeodesicWalk()
        # At the default point the concentrations are 2, 1 and 0.5.
        for scale in (1.0, 0.5, 0.25):
            pm.set_data({"totals": [[5, 9, 16], [0, 5, 39]], "scale": scale})
            with pytest.raises(ValueError, match=r"boundary of .* support.*p\.lower\[1, 0, 0\]"):
                step.problem.sync_with_model()


@pytest.mark.slow
def test_variable_fixed_at_finite_density_is_sampled():
    with pm.Model() as model:
        constrain("c", pm.HalfNormal("x", pm.LogNormal("s"), shape=2) <= np.array([0, np.inf]))
    idata = sample_chains(model, 1000)
    assert np.all(idata.posterior["x"][..., 0] < 1e-100)
    assert_mean(np.log(idata.posterior["s"].values), -1)


@pytest.mark.slow
def test_potential_on_eigenvalues_is_sampled_exactly():
    with pm.Model() as model:
        moduli = abs(pt.linalg.eig(pm.Normal("F", 0, 0.5, shape=(2, 2)))[0])
        pm.Potential("stationary", pt.switch(moduli < 1, 0, -np.inf))
    exact = np.random.default_rng(0).normal(0, 0.5, (100_000, 2, 2))
    exact = exact[np.abs(np.linalg.eigvals(exact)).max(axis=1) < 1]
    assert_matches(stack_draws(sample_chains(model), "F"), exact.reshape(-1, 4))
