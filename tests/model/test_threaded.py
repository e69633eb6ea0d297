"""``pm.sample`` in threads, against PyMC's own loop."""

import logging
import threading
import time

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from pymc.progress_bar.rich_progress import RichProgressBackend
from pytensor import wrap_py
from xarray.testing import assert_allclose, assert_equal

from pymc_geodesic import GeodesicWalk, constrain
from pymc_geodesic.common import progress
from pymc_geodesic.model.graph import batching
from pymc_geodesic.model.problem import Problem
from pymc_geodesic.sampling import driver
from pymc_geodesic.sampling.chain import Chain
from pymc_geodesic.sampling.feasibility import Feasibility
from tests.model.oracles import sample_chains


@pytest.fixture(scope="module")
def model_and_step():
    with pm.Model(coords={"effect": list("abc")}) as model:
        beta = pm.HalfNormal("beta", dims="effect")
        rate = pm.Uniform("rate", 0, 2)
        constrain("shape", pt.diff(beta) >= 0, beta.sum() <= 1 + rate)
        pm.Deterministic("mean", pm.Data("X", np.arange(6.0).reshape(2, 3)) @ beta)
        pm.Deterministic("largest", pt.argmax(beta * [3, 2, 1]))
        pm.Deterministic("constant", pt.ones(2))
        return model, GeodesicWalk()


@pytest.fixture
def sample(model_and_step):
    """Return a function that samples, and asserts whether PyMC's loop made the draws."""

    def sample_model(draws=60, *, uses_pymc_loop=False, **options):
        model, step = model_and_step
        options = {"step": step, "tune": 70, "chains": 3} | options
        assert_same_loop = assert_pymc_loop if uses_pymc_loop else assert_threads
        return assert_same_loop(options.pop("model", model), draws, **options)

    return sample_model


def assert_threads(model, draws, **options):
    threads = set(threading.enumerate())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(GeodesicWalk, "setup_chain", lambda *_: pytest.fail("PyMC's loop ran"))
        idata = sample_chains(model, draws, **options)
    assert options.get("progressbar") or set(threading.enumerate()) <= threads
    return idata


def assert_pymc_loop(model, draws, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(driver.Driver, "run_batches", lambda *_: pytest.fail("threads ran"))
        return sample_chains(model, draws, **options)


def ignore_draw(trace, draw):
    pass


def assert_same_trace(actual, expected):
    """Only the values that PyTensor computes from a draw may differ, by round-off."""
    assert actual.groups == expected.groups
    for name, group in expected.children.items():
        actual_group, expected_group = actual[name].dataset, group.dataset
        assert actual_group.attrs.keys() == expected_group.attrs.keys()
        assert actual_group.dtypes == expected_group.dtypes
        assert_allclose(actual_group, expected_group, rtol=1e-12, atol=1e-14)
        exact = [key for key in expected_group if key.endswith("__") or "stats" in name]
        assert_equal(actual_group[exact], expected_group[exact])


@pytest.mark.parametrize(
    "options",
    [
        {"idata_kwargs": {"include_transformed": True}, "discard_tuned_samples": False},
        {"var_names": ["rate", "largest"], "initvals": [{"rate": 0.5}, None, {"rate": 1.5}]},
        {"tune": 0, "target_accept": 0.9},
    ],
)
def test_both_loops_give_same_trace(sample, options):
    expected = sample(uses_pymc_loop=True, callback=ignore_draw, **options)
    assert_same_trace(sample(cores=2, **options), expected)


def test_divergences_are_counted_after_tuning(sample, model_and_step):
    step = GeodesicWalk(model=model_and_step[0], step_size=3.0, legs=3)
    options = {"step": step, "discard_tuned_samples": False}
    idata = sample(**options)
    assert idata.warmup_sample_stats.diverging.any() and idata.sample_stats.diverging.any()
    assert_same_trace(idata, sample(uses_pymc_loop=True, callback=ignore_draw, **options))


def test_trace_is_independent_of_cores_and_batch_size(sample, monkeypatch):
    expected = sample(cores=1)
    assert_equal(sample(cores=3), expected)
    monkeypatch.setattr(driver, "_BATCH_SECONDS", 1e-4)
    assert_equal(sample(cores=2), expected)


def test_plain_sample_runs_cores_chains_at_once(sample, monkeypatch, caplog):
    barrier, stop_tuning, thread_ids = threading.Barrier(2, timeout=600), Chain.stop_tuning, set()

    def wait_for_other_thread(chain):
        if threading.get_ident() not in thread_ids:
            thread_ids.add(threading.get_ident())
            barrier.wait()
        return stop_tuning(chain)

    monkeypatch.setattr(Chain, "stop_tuning", wait_for_other_thread)
    with caplog.at_level(logging.INFO, logger="pymc"):
        sample(step=None, cores=2)
    assert len(thread_ids) == 2
    assert "Multithreaded sampling (3 chains in 2 jobs)" in caplog.text


def test_explicit_mp_ctx_and_trace_use_pymc_loop(sample, model_and_step):
    expected = sample()
    assert_same_trace(sample(uses_pymc_loop=True, cores=2, mp_ctx="fork"), expected)
    trace = pm.backends.NDArray(model=model_and_step[0])
    assert_same_trace(sample(uses_pymc_loop=True, trace=trace, chains=1), sample(chains=1))


def test_overridden_step_uses_pymc_loop(sample, model_and_step, monkeypatch):
    class Subclass(GeodesicWalk):
        def step(self, point):
            return super().step(point)

    monkeypatch.setattr(model_and_step[1], "__class__", Subclass)
    sample(uses_pymc_loop=True)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*has no gradient")
def test_density_in_object_mode_uses_pymc_loop():
    with pm.Model() as model:
        constrain("positive", (x := pm.Normal("x")) >= 0)
        pm.Potential("black_box", wrap_py([pt.dscalar], [pt.dscalar])(np.asarray)(x))
    for _ in range(2):
        assert_pymc_loop(model, 5, tune=5, chains=1)


@pytest.mark.slow
def test_nonconvex_set_with_linear_algebra_gives_same_trace():
    with pm.Model() as model:
        x = pm.Normal("x", shape=2)
        constrain("gap", x[0] ** 2 >= 1)
        factor = pt.linalg.cholesky(pt.outer(x, x) + np.eye(2))
        pm.MvNormal("y", np.zeros(2), chol=pm.Deterministic("factor", factor), observed=[1, 0])
    options = {"step": GeodesicWalk(model=model), "tune": 200}
    expected = assert_pymc_loop(model, 200, callback=ignore_draw, **options)
    assert_same_trace(assert_threads(model, 200, cores=4, **options), expected)


@pytest.mark.parametrize(("progressbar", "totals"), [(True, [130] * 3), ("combined", [390])])
def test_progress_bars_count_every_draw(sample, monkeypatch, progressbar, totals):
    advances, final_draws = [0] * len(totals), []

    def record_update(self, task_id, advance, failing, stats, is_last, total):
        advances[task_id] += advance
        final_draws.extend([stats["draw"]] * is_last)

    monkeypatch.setattr(RichProgressBackend, "update", record_update)
    sample(progressbar=progressbar, cores=2)
    assert advances == totals and final_draws == [total * 60 // 130 for total in totals]


@pytest.mark.parametrize(
    "options", [{"progressbar": True}, {}, {"progressbar": True, "quiet": True}]
)
@pytest.mark.parametrize("callback", [None, ignore_draw])
def test_progress_line_obeys_sample_options(sample, monkeypatch, capsys, options, callback):
    def initialize_slowly(*arguments, read=Problem._read_initial_values):
        time.sleep(0.2)
        return read(*arguments)

    monkeypatch.setattr(progress, "_DELAY_SECONDS", 0.001)
    monkeypatch.setattr(progress, "_REFRESH_SECONDS", 0.001)
    monkeypatch.setattr(Problem, "_read_initial_values", initialize_slowly)
    sample(chains=1, callback=callback, uses_pymc_loop=bool(callback), **options)
    is_shown = "Searching for an initial point...\n" in capsys.readouterr().err
    assert is_shown == (options == {"progressbar": True})


def test_interrupt_keeps_completed_draws(sample, monkeypatch):
    record = driver.DrawStore.record

    def record_until_interrupt(store, batch):
        if min(store.counts) >= 20:
            raise KeyboardInterrupt
        record(store, batch)

    expected = sample(20).posterior.dataset
    monkeypatch.setattr(driver.DrawStore, "record", record_until_interrupt)
    posterior = sample(10**6, cores=2).posterior.dataset
    assert 20 <= posterior.sizes["draw"] < 10**6
    # PyMC drops the chains that are much shorter, and renumbers the others.
    chains = [abs(expected.rate[:, 0] - rate).values.argmin() for rate in posterior.rate[:, 0]]
    assert len(set(chains)) == len(chains)
    expected = expected.isel(chain=chains).assign_coords(chain=posterior.chain)
    assert_allclose(posterior.isel(draw=slice(20)), expected, rtol=1e-12)


@pytest.mark.parametrize(("owner", "name"), [(Chain, "run"), (Feasibility, "require_feasible")])
def test_error_stops_all_threads(sample, monkeypatch, owner, name):
    def raise_error(*arguments):
        raise FloatingPointError("from a chain")

    threads = set(threading.enumerate())
    monkeypatch.setattr(owner, name, raise_error)
    with pytest.raises(FloatingPointError, match="from a chain"):
        sample(10**6, cores=2)
    assert set(threading.enumerate()) <= threads


def test_reused_step_builds_no_function_and_follows_data(sample, model_and_step, monkeypatch):
    model, _ = model_and_step
    sample()
    original_X, X = model["X"].get_value(), np.arange(12.0).reshape(4, 3)
    monkeypatch.setattr(batching, "_vectorize_for_numpy", lambda *_: pytest.fail("rebuilt"))
    model.set_data("X", X)
    try:
        posterior = sample().posterior
        np.testing.assert_allclose(posterior["mean"], posterior["beta"].values @ X.T)
        monkeypatch.setattr(model, "_make_initial_point", lambda **_: pytest.fail("recompiled"))
        assert_equal(sample().posterior, posterior)
    finally:
        monkeypatch.undo()
        model.set_data("X", original_X)
