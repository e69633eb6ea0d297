"""The step method's contract with PyMC, mostly tested on one compiled model."""

import copy
import io
import logging
import pickle

import arviz as az
import cloudpickle
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
import threadpoolctl
from pymc.progress_bar import default_progress_theme
from pymc.step_methods.compound import CompoundStep
from pymc.step_methods.state import equal_dataclass_values
from rich.console import Console
from scipy import stats

from pymc_geodesic import (
    GeodesicWalk,
    InfeasibleError,
    UnboundedError,
    constrain,
    sample_prior_predictive,
)
from pymc_geodesic.model.graph.evaluation import evaluate_graph
from pymc_geodesic.sampling.chain import Chain
from tests.model.oracles import (
    assert_matches,
    draw_regression_posterior,
    sample_chains,
    stack_draws,
)
from tests.montecarlo import assert_mean

RNG = np.random.default_rng(0)
X = RNG.normal(size=(40, 3))
Y = X @ [0.1, 0.3, 0.3] + RNG.normal(size=40)
DATA = {"X": X, "y_data": Y, "cap": 1.0}


@pytest.fixture(scope="module")
def model_and_step():
    with pm.Model(coords={"effect": list("abc")}) as model:
        beta = pm.HalfNormal("beta", 2, dims="effect")
        sigma = pm.HalfNormal("sigma")
        constrain("shape", pt.diff(beta) >= 0, beta.sum() <= pm.Data("cap", 1.0))
        pm.Normal("y", pm.Data("X", X) @ beta, sigma, observed=pm.Data("y_data", Y))
        return model, GeodesicWalk()


@pytest.fixture
def model(model_and_step):
    yield model_and_step[0]
    pm.set_data(DATA, model=model_and_step[0])


@pytest.fixture
def step(model_and_step):
    return model_and_step[1]


@pytest.fixture(scope="module")
def idata(model_and_step):
    return sample_chains(
        model_and_step[0], step=model_and_step[1], idata_kwargs={"include_transformed": True}
    )


def draw_reference(X, y, cap):
    draws = draw_regression_posterior(X, y, 2)
    beta = draws[:, :3]
    return draws[(np.diff(beta, prepend=0) > 0).all(1) & (beta.sum(1) < cap)]


def sample_short(model, step, **options):
    return stack_draws(
        sample_chains(model, 20, step=step, **{"tune": 50, "chains": 2} | options), "beta", "sigma"
    )


def run_steps(step, point, count):
    return [point := step.step(point)[0] for _ in range(count)]


def test_posterior_matches_reference(idata):
    assert_matches(stack_draws(idata, "beta", "sigma"), draw_reference(X, Y, 1.0))
    assert not idata.sample_stats.diverging.any()


def test_statistics(model, idata):
    sample_stats = idata.sample_stats
    for name in (
        "energy",
        "acceptance_rate",
        "step_size",
        "n_steps",
        "solver_iterations",
        "min_slack",
    ):
        assert sample_stats[name].shape == (4, 2000) and np.isfinite(sample_stats[name]).all()
    assert (sample_stats.step_size.std("draw") < 1e-12).all()
    point = {value: idata.posterior[value.name].values[2, 7] for value in model.value_vars}
    assert sample_stats.lp[2, 7].item() == pytest.approx(evaluate_graph([model.logp()], point)[0])


def test_progress_bar_shows_statistics(model, step, monkeypatch):
    console = Console(file=io.StringIO(), width=80, theme=default_progress_theme)
    monkeypatch.setattr("pymc.progress_bar.rich_progress.Console", lambda **options: console)
    sample_short(model, step, progressbar=True)
    output = console.file.getvalue()
    assert {"Div.", "Step", "Grads", "Iters", "Slack"} <= set(output.split()), output


def test_seeded_draws_are_independent_of_cores(model, step):
    draws = sample_short(model, step)
    np.testing.assert_array_equal(draws, sample_short(model, step))
    np.testing.assert_allclose(draws, sample_short(model, step, cores=2, mp_ctx="fork"))
    assert not np.isin(draws[0], draws[1]).any()
    assert not np.isin(draws, sample_short(model, step, random_seed=2)).any()


@pytest.mark.slow
def test_spawned_workers(model, step):
    np.testing.assert_allclose(
        sample_short(model, step), sample_short(model, step, cores=2, mp_ctx="spawn")
    )


def test_forked_workers_use_one_blas_thread(model, step, monkeypatch):
    def count_threads(self, point, step=GeodesicWalk.step):
        point, (draw_stats,) = step(self, point)
        pools = [pool for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "blas"]
        return point, [
            draw_stats | {"n_steps": max((pool["num_threads"] for pool in pools), default=1)}
        ]

    monkeypatch.setattr(GeodesicWalk, "step", count_threads)
    with threadpoolctl.threadpool_limits(2):
        idata = sample_chains(model, 2, tune=0, step=step, chains=2, cores=2, mp_ctx="fork")
    assert (idata.sample_stats.n_steps == 1).all()


def get_initial_values(model, step, seed, **log_values):
    step.setup_chain(np.random.default_rng(seed), None)
    point = step.ensure_feasible(
        model.initial_point()
        | {f"{name}_log__": np.array(value) for name, value in log_values.items()}
    )
    return np.exp(point["beta_log__"]), np.exp(point["sigma_log__"])


def test_initial_points_are_feasible_and_jittered_unless_given(model, step):
    (first, _), (second, _) = (get_initial_values(model, step, seed) for seed in range(2))
    assert (np.diff(first, prepend=0) > 0).all() and first.sum() < 1 and (first != second).all()

    beta, sigma = get_initial_values(model, step, 0, beta=np.log([0.1, 0.2, 0.3]))
    np.testing.assert_allclose(beta, [0.1, 0.2, 0.3])
    assert sigma != 1
    (first, sigma), (second, _) = (
        get_initial_values(model, step, seed, sigma=np.log(3)) for seed in range(2)
    )
    assert sigma == pytest.approx(3)
    assert (np.diff(first, prepend=0) > 0).all() and first.sum() < 1 and (first != second).all()

    beta, _ = get_initial_values(model, step, 0, beta=[-np.inf, np.log(0.3), np.log(0.3)])
    assert (np.diff(beta, prepend=0) > 0).all()
    np.testing.assert_allclose(beta, [0, 0.3, 0.3], atol=0.01)


@pytest.mark.parametrize("steps_before", [0, 30, 120])
def test_sampling_state_replays_chain(model, step, steps_before):
    step.setup_chain(np.random.default_rng(0), 100)
    point = [
        model.initial_point(),
        *run_steps(step, model.initial_point(), min(steps_before, 100)),
    ][-1]
    if steps_before > 100:
        step.stop_tuning()
        point = run_steps(step, point, steps_before - 100)[-1]
    state, step_copy = pickle.dumps(step.sampling_state), copy.copy(step)
    expected = run_steps(step, point, 60)
    for restored_step in (step, step_copy):
        restored_step.sampling_state = pickle.loads(state)
        assert equal_dataclass_values(restored_step.sampling_state, pickle.loads(state))
        np.testing.assert_equal(run_steps(restored_step, point, 60), expected)
        assert not equal_dataclass_values(
            restored_step.chain_state, pickle.loads(state).chain_state
        )


def test_pickled_step_resumes_chain(model, step):
    step.setup_chain(np.random.default_rng(0), None)
    point = run_steps(step, model.initial_point(), 30)[-1]
    step_copy = pickle.loads(cloudpickle.dumps(step))
    np.testing.assert_equal(run_steps(step_copy, point, 30), run_steps(step, point, 30))


def test_step_follows_modified_point(model, step, monkeypatch):
    # With more transitions in a draw, almost no draw has all of them rejected.
    monkeypatch.setattr("pymc_geodesic.adaptation.trajectory_length._MAX_TRANSITIONS", 2)
    step.setup_chain(np.random.default_rng(0), None)
    point = run_steps(step, model.initial_point(), 300)[-1]
    step.stop_tuning()
    exact = draw_reference(X, Y, 1.0)[:2000]
    state = step.sampling_state
    moved = []
    for draw in np.log(exact):
        point["beta_log__"][...], point["sigma_log__"][...] = draw[:3], draw[3]
        point = step.step(point)[0]
        moved.append(np.exp(np.append(point["beta_log__"], point["sigma_log__"])))
    # A transition preserves the posterior, and a rejected one returns the input point.
    assert_mean(np.hstack([np.log(moved / exact), moved - exact])[None], 0)
    assert 0 < np.isclose(moved, exact, rtol=1e-9).all(axis=1).mean() < 0.5

    # The draw depends on that point, and not on the chain's previous position.
    def draw_next_beta(start, *, extra_step_count):
        step.sampling_state = state
        rng_state = copy.deepcopy(step.rng.bit_generator.state)
        run_steps(step, point, extra_step_count)
        step.rng.bit_generator.state = rng_state
        start_point = {"beta_log__": np.log(start[:3]), "sigma_log__": np.array(np.log(start[3]))}
        return step.step(start_point)[0]["beta_log__"]

    np.testing.assert_array_equal(
        draw_next_beta(exact[0], extra_step_count=0), draw_next_beta(exact[0], extra_step_count=9)
    )
    assert (
        draw_next_beta(exact[0], extra_step_count=0) != draw_next_beta(exact[1], extra_step_count=0)
    ).all()


def test_queued_draws_are_independent_of_batch_size(model, step, monkeypatch):
    batch_sizes, run = [], Chain.run
    monkeypatch.setattr(
        Chain, "run", lambda chain, count: run(chain, batch_sizes.append(count) or count)
    )

    options = {"callback": lambda trace, draw: None, "discard_tuned_samples": False}

    def sample_arrays():
        batch_sizes.clear()
        idata = sample_chains(model, 90, tune=70, chains=2, step=step, **options)
        return idata.posterior["beta"], idata.warmup_posterior["beta"], idata.sample_stats["lp"]

    batched = sample_arrays()
    assert max(batch_sizes) > 1
    monkeypatch.setattr("pymc_geodesic.model.queue._MAX_BATCH_SIZE", 1)
    for actual, expected in zip(batched, sample_arrays(), strict=True):
        np.testing.assert_array_equal(actual, expected)
    assert max(batch_sizes) == 1


def test_keyboard_interrupt_keeps_completed_draws(model, step):
    def raise_interrupt(trace, draw):
        if draw.draw_idx == 79:
            raise KeyboardInterrupt

    idata = sample_chains(model, 100, tune=50, chains=1, step=step, callback=raise_interrupt)
    assert idata.posterior.sizes["draw"] == 30


def test_new_data_needs_no_compilation(model, step):
    density = step.problem.density
    pm.set_data({"cap": 0.5, "y_data": Y / 2}, model=model)
    assert_matches(
        stack_draws(sample_chains(model, step=step), "beta", "sigma"), draw_reference(X, Y / 2, 0.5)
    )
    assert step.problem.density is density
    pm.set_data({"cap": 0.1}, model=model)
    assert sample_short(model, step, cores=2, mp_ctx="fork")[..., :3].sum(-1).max() < 0.1


def test_unchanged_data_reuses_region(model, step):
    sample_short(model, step)
    region = step.problem.region
    sample_short(model, step)
    assert step.problem.region is region


def test_infeasible_data_raises(model, step):
    pm.set_data({"cap": -1.0}, model=model)
    for _ in range(2):
        with pytest.raises(InfeasibleError, match=r"shape\.1"):
            sample_short(model, step)


@pytest.mark.slow
def test_data_with_new_shape(model, step):
    pm.set_data({"X": X[:25], "y_data": Y[:25]}, model=model)
    assert_matches(
        stack_draws(sample_chains(model, step=step), "beta", "sigma"),
        draw_reference(X[:25], Y[:25], 1.0),
    )


def test_sample_assigns_all_continuous_variables(model, caplog):
    with caplog.at_level(logging.INFO, logger="pymc"):
        sample_short(model, None, geodesic_walk={"target_accept": 0.9})
    assert "GeodesicWalk: [beta, sigma]" in caplog.text


def test_unconstrained_model_uses_nuts():
    with pm.Model() as model:
        pm.Normal("x")
    assert list(pm.sampling.mcmc.assign_step_methods(model)[1]) == [pm.NUTS]
    assert "step" not in vars(CompoundStep([]))


def test_poor_mixing_logs_rhat_warning(model, caplog):
    with caplog.at_level(logging.INFO, logger="pymc"):
        step = GeodesicWalk(model=model, legs=1, target_accept=0.9999)
        sample_chains(model, 100, tune=200, step=step, compute_convergence_checks=True)
    assert "rhat statistic is larger" in caplog.text


@pytest.mark.slow
def test_chebyshev_integrator_matches_reference(model):
    step = GeodesicWalk(model=model, legs=1, integrator="chebyshev")
    exact = draw_reference(X, Y, 1.0)
    draws = stack_draws(sample_chains(model, 1000, tune=300, chains=2, step=step), "beta", "sigma")
    assert_mean(draws, exact.mean(0), exact.std(0) / np.sqrt(len(exact)))


def test_netcdf(idata, tmp_path):
    idata.to_netcdf(tmp_path / "trace.nc")
    restored = az.from_netcdf(tmp_path / "trace.nc")
    np.testing.assert_array_equal(restored.sample_stats.min_slack, idata.sample_stats.min_slack)
    np.testing.assert_array_equal(restored.posterior.beta, idata.posterior.beta)


@pytest.mark.slow
def test_zarr(idata, tmp_path):
    import xarray

    idata.to_zarr(str(tmp_path / "trace.zarr"))
    restored = xarray.open_zarr(tmp_path / "trace.zarr", group="posterior")
    np.testing.assert_array_equal(restored.beta, idata.posterior.beta)


@pytest.mark.slow
def test_sampling_into_zarr_trace(model, step, tmp_path):
    from pymc.backends.zarr import ZarrTrace

    stored = sample_short(model, step, trace=ZarrTrace(store=str(tmp_path)))
    np.testing.assert_array_equal(stored, sample_short(model, step))


@pytest.mark.slow
@pytest.mark.filterwarnings("error:The effect of Potentials")
def test_posterior_predictive_and_loo(model, idata):
    idata = idata.isel(draw=slice(500)).copy()
    mean, sigma = stack_draws(idata, "beta") @ X.T, stack_draws(idata, "sigma")
    predicted = pm.sample_posterior_predictive(idata, model, random_seed=1, progressbar=False)
    assert_mean(((predicted.posterior_predictive.y.values - mean) / sigma) ** 2, 1.0)
    idata = pm.compute_log_likelihood(idata, model=model, progressbar=False)
    np.testing.assert_allclose(idata.log_likelihood.y, stats.norm.logpdf(Y, mean, sigma))
    assert az.loo(idata, pointwise=True).pareto_k.max() < 0.7


def test_prior_predictive_satisfies_constraints(model):
    idata = sample_prior_predictive(2000, model, random_seed=1)
    assert idata.prior.beta.dims == ("chain", "draw", "effect")
    beta, sigma = idata.prior.beta.values, idata.prior.sigma.values
    exact = np.sort(np.random.default_rng(0).dirichlet(np.ones(4), 100_000)[:, :3])
    assert_matches(beta, exact, -(exact**2).sum(1) / 8)
    assert_mean(sigma**2, 1.0)
    assert_mean(((idata.prior_predictive.y.values - beta @ X.T) / sigma[..., None]) ** 2, 1.0)


@pytest.mark.slow
def test_funnel_prior_in_nested_model():
    with pm.Model() as model, pm.Model("inner"):
        scale = pm.HalfNormal("scale")
        constrain("positive", pm.Normal("x", 0, scale, shape=4) >= 0)
        pm.Normal("cut", shape=2, transform=pm.distributions.transforms.ordered)
    prior = sample_prior_predictive(4000, model, random_seed=1).prior
    # A cone has the same probability at every scale, so the scale keeps its prior.
    assert_mean(np.log(prior["inner::scale"].values), -(np.euler_gamma + np.log(2)) / 2)
    assert_mean(prior["inner::x"].values, 2 / np.pi)
    assert_mean(prior["inner::cut"].values, np.array([-1, 1]) / np.sqrt(np.pi))


def test_constructor_leaves_transforms_unchanged():
    with pm.Model() as model:
        pm.Uniform("x", -1e9, 1e9)
        transforms = dict(model.rvs_to_transforms)
        GeodesicWalk()
    assert model.rvs_to_transforms == transforms


@pytest.mark.slow
@pytest.mark.parametrize(("noise", "is_reported"), [(1e-5, True), (1.0, False)])
def test_imprecise_unconstrained_variable_is_reported(noise, is_reported, caplog):
    with pm.Model() as model:
        constrain("positive", pm.Normal("z") >= 0)
        pm.Normal("y", pm.Uniform("x", -1e9, 1e9), noise, observed=0.3)
    with caplog.at_level(logging.WARNING, logger="pymc"):
        sample_chains(model, 10, chains=1)
    assert ("can store 'x' only to 2e-07" in caplog.text) == is_reported


def test_sample_precompiles_from_initvals():
    """The density is zero at the default initial point, so only ``initvals`` are valid."""
    with pm.Model() as model:
        constrain("positive", (x := pm.Normal("x")) >= 0)
        pm.Potential("likelihood", pt.log(pm.Bernoulli("k", 0.1)) - x)
        step = GeodesicWalk()
    step.precompile()
    assert not step._is_compiled
    sample_chains(model, 5, tune=5, step=step, initvals={"k": 1}, chains=2, cores=2, mp_ctx="fork")
    assert step._is_compiled


def test_precompile_propagates_errors(model, step, monkeypatch):
    def raise_error(chain, count):
        raise FloatingPointError("from the kernel")

    monkeypatch.setattr(Chain, "run", raise_error)
    monkeypatch.setattr(step, "_is_compiled", False)
    with pytest.raises(FloatingPointError, match="from the kernel"):
        step.precompile()


def test_constraint_added_after_step_raises():
    with pm.Model():
        x = pm.Uniform("x", default_transform=None)
        step = GeodesicWalk()
        constrain("late", x >= 0.5)
    with pytest.raises(ValueError, match="after the model is complete"):
        step.setup_chain(np.random.default_rng(0), None)


def test_invalid_arguments_raise(model):
    for message, options in {
        "integrator must be": {"integrator": "euler"},
        "target_accept": {"target_accept": 1.5},
        "legs": {"legs": 0},
    }.items():
        with pytest.raises(ValueError, match=message):
            GeodesicWalk(model=model, **options)
    with pytest.raises(ValueError, match="no Potential named"):
        sample_prior_predictive(model=model, potentials=["other"])
    with pm.Model():
        k = pm.Poisson("k", 1)
        with pytest.raises(ValueError, match="needs a continuous"):
            GeodesicWalk()
        with pytest.raises(ValueError, match=r"discrete variables \['k'\]"):
            GeodesicWalk([k])
        pm.Potential("noisy", pm.Normal("x") * pm.Normal.dist())
        with pytest.raises(ValueError, match="'noisy' is random"):
            GeodesicWalk()


def test_infeasible_and_improper_models_raise():
    with pm.Model():
        x = pm.Flat("x", shape=2)
        constrain("positive", x >= 0, x[0] <= 1)
        with pytest.raises(UnboundedError, match=r"x\[1\]"):
            GeodesicWalk()
        p = pm.Beta("p", 2, 2)
        with pytest.raises(UnboundedError, match=r"improper.*x\[1\]"):
            GeodesicWalk()
        constrain("large", p >= x[1] + 2)
        with pytest.raises(InfeasibleError, match="large") as error:
            GeodesicWalk()
    assert "p.upper" in str(error.value) and "positive.0[1]" in str(error.value)
