"""`Polytope.sample`, against exact answers."""

import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from scipy import stats

from pymc_geodesic import Polytope, UnboundedError
from pymc_geodesic.polytope import uniform
from pymc_geodesic.sampling import driver, selection
from pymc_geodesic.sampling.convergence import assess_convergence
from pymc_geodesic.sampling.geodesic_factory import Settings
from tests.montecarlo import assert_converged, assert_mean, assert_moments
from tests.polytopes import CASES, build_birkhoff, build_ordering, build_simplex
from tests.targets import draw_random_inequalities


def draw_points(polytope, *args, **options):
    options = {"random_seed": 0, "progressbar": False} | options
    return polytope.sample(*args, **options).posterior["x"].to_numpy()


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if "mean" in case[1]])
@pytest.mark.usefixtures("each_move")
def test_cases(name):
    constraints, expected = CASES[name]
    polytope = Polytope(**constraints)
    x = draw_points(polytope)
    assert polytope.contains(x).all()
    assert_moments(x, expected["mean"], expected["sd"])
    assert_converged(x)


@pytest.mark.parametrize(
    ("constraints", "exact"),
    [
        ({"lb": np.zeros(30), "ub": 1}, stats.uniform()),
        (build_simplex(30), stats.beta(1, 29)),
        (build_ordering(30), stats.beta(np.arange(1, 31), np.arange(30, 0, -1))),
    ],
    ids=["cube", "simplex", "ordering"],
)
@pytest.mark.usefixtures("each_move")
def test_moments_and_tails(constraints, exact):
    trace = Polytope(**constraints).sample(2000, random_seed=0, progressbar=False)
    x = trace.posterior["x"].to_numpy()
    assert_moments(x, exact.mean(), exact.std())
    assert_mean(x < exact.ppf(0.03), 0.03)
    assert not trace.sample_stats["diverging"].any()


@pytest.mark.parametrize("condition", [1e4, 1e8])
@pytest.mark.usefixtures("each_move")
def test_ill_conditioned_affine_invariance(condition):
    n, rng = 6, np.random.default_rng(0)
    left, right = stats.ortho_group.rvs(n, 2, random_state=rng)
    matrix, shift = left * np.geomspace(1, condition, n) @ right, rng.normal(size=n)
    rows = np.vstack([-np.eye(n), np.ones(n)])
    polytope = Polytope(rows @ matrix, np.eye(n + 1)[n] - rows @ shift)
    exact = stats.beta(1, n)
    assert_moments(draw_points(polytope) @ matrix.T + shift, exact.mean(), exact.std())


@pytest.mark.parametrize(
    "constraints",
    [draw_random_inequalities(60, 12), build_birkhoff(6)],
    ids=["inequalities", "table"],
)
@pytest.mark.usefixtures("each_move")
def test_gauge_power_is_uniform(constraints):
    polytope = Polytope(**constraints)
    slacks = polytope.slacks if "A_ub" in constraints else np.asarray
    gauge = np.max(1 - slacks(draw_points(polytope, 2000)) / slacks(polytope.centre), axis=-1)
    assert_moments(gauge**polytope.dim, 0.5, 12**-0.5)


@pytest.mark.usefixtures("each_move")
@settings(
    max_examples=15,
    derandomize=True,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(seed=st.integers(0, 10**6), n=st.integers(2, 7), row_count=st.integers(0, 9))
def test_draws_are_feasible_in_any_units(seed, n, row_count):
    rng = np.random.default_rng(seed)
    unit = 10 ** rng.uniform(-8, 8, n)
    A, total = rng.normal(size=(row_count, n)) / unit, rng.normal(size=n) / unit
    polytope = Polytope(A, rng.uniform(0.1, 1, row_count), total, 0, lb=-unit, ub=unit)
    x = draw_points(polytope, 50, chains=1)
    assert polytope.contains(x).all()
    assert np.all(x.std(axis=1) > 1e-5 * unit)


@pytest.mark.usefixtures("each_move")
def test_seed_is_reproducible_and_chains_differ():
    polytope = Polytope(**build_simplex(5))
    x = draw_points(polytope, 50, cores=1)
    np.testing.assert_array_equal(x, draw_points(polytope, 50, cores=2))
    assert len(np.unique(x[:, -1, 0])) == 4
    assert not np.array_equal(*(draw_points(polytope, 5, random_seed=None) for _ in range(2)))


@pytest.mark.usefixtures("each_move")
def test_single_draw_calls_are_unbiased():
    constraints, expected = CASES["one_draw_per_call"]
    polytope = Polytope(**constraints)
    x = np.array(
        [draw_points(polytope, 1, chains=1, random_seed=seed)[0, 0] for seed in range(300)]
    )
    assert_moments(x[None], expected["mean"], expected["sd"])


@pytest.mark.usefixtures("each_move")
def test_thinning_keeps_every_kth_draw():
    polytope = Polytope(**build_simplex(5))
    np.testing.assert_array_equal(
        draw_points(polytope, 100, thin=3), draw_points(polytope, 300)[:, 2::3]
    )


def test_min_ess_covers_coordinates_and_slacks():
    polytope = Polytope(**build_ordering(20))
    x = draw_points(polytope, min_ess=3000)
    convergence = assess_convergence(np.concatenate([x, polytope.slacks(x)], axis=2))
    assert 3000 <= convergence.ess < 9000
    assert convergence.r_hat <= 1.01


def test_interrupt_returns_partial_draws():
    class InterruptingExecutor(ThreadPoolExecutor):
        def submit(self, function, job, count):
            if job.draw_count > job.tune + 5:
                self.submit = raise_interrupt
            return super().submit(function, job, count)

    def raise_interrupt(*arguments):
        raise KeyboardInterrupt

    polytope = Polytope(**build_simplex(5))
    with InterruptingExecutor(1) as executor, pytest.warns(UserWarning, match="Interrupted"):
        x = draw_points(polytope, 10**7, chains=1, executor=executor)
    assert 0 < x.shape[1] < 10**7
    np.testing.assert_array_equal(x[:, :5], draw_points(polytope, 5, chains=1))


@pytest.mark.usefixtures("each_move")
def test_dask_executor_gives_same_draws():
    from distributed import Client

    polytope = Polytope(**build_birkhoff(4))
    with Client(n_workers=1, host="127.0.0.1", dashboard_address=None) as client:
        remote = draw_points(polytope, min_ess=500, executor=client.get_executor())
    np.testing.assert_array_equal(remote, draw_points(polytope, min_ess=500))


def test_unbounded_set_raises():
    with pytest.raises(UnboundedError, match=r"x\[\d\]"):
        draw_points(Polytope(**CASES["unbounded_cone"][0]))


def test_too_many_draws_raise_memory_error():
    with pytest.raises(MemoryError, match="GB"):
        draw_points(Polytope(**build_simplex(1000)), 10**10)


@pytest.mark.parametrize(
    "options",
    [
        {"draws": 0},
        {"chains": 1.5},
        {"thin": 0},
        {"tune": -1},
        {"min_ess": np.nan},
        {"move": "hop"},
    ],
)
def test_invalid_arguments_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        draw_points(Polytope(**build_simplex(3)), **options)


def test_sampling_needs_no_pymc():
    code = (
        "import sys; from pymc_geodesic import Polytope; Polytope(lb=[0, 0], ub=1).sample(5);"
        "assert not {'pymc', 'pytensor'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)


@pytest.mark.usefixtures("each_move")
def test_textbook_fluxes_are_feasible():
    import cobra

    polytope = Polytope.from_cobra(cobra.io.load_model("textbook"))
    trace = polytope.sample(random_seed=0, progressbar=False)
    assert trace.posterior["x"].sel(x_dim_0="PFK").min() >= 0
    assert polytope.contains(trace.posterior["x"].to_numpy()).all()
    assert_converged(trace.posterior["x"])


@pytest.mark.usefixtures("each_move")
def test_many_seldom_active_inequalities_do_not_diverge():
    signs = np.array(np.meshgrid(*[[-1, 1]] * 7)).reshape(7, -1).T
    trace = Polytope(signs, 1).sample(random_seed=0, progressbar=False)
    assert not trace.sample_stats["diverging"].any()
    exact = stats.beta(1, 7)
    assert_moments(np.abs(trace.posterior["x"].to_numpy()), exact.mean(), exact.std())


@pytest.mark.slow
def test_compiled_and_cached_code_give_same_draws(tmp_path):
    code = (
        "from pymc_geodesic import Polytope;"
        "polytope = Polytope([[1] * 40, range(40)], [9, 99], lb=0, ub=1);"
        "traces = [polytope.sample(50, random_seed=0, progressbar=False, move=move)"
        " for move in ('geodesic', 'billiard')];"
        "print([trace.posterior['x'].values.sum().hex() for trace in traces])"
    )
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    run = partial(subprocess.check_output, [sys.executable, "-c", code], env=environment)
    assert run() == run()


@pytest.mark.skipif(sys.platform == "win32", reason="sends a POSIX signal")
@pytest.mark.parametrize("cores", [1, 2])
def test_sigint_returns_partial_thinned_draws(cores):
    polytope = Polytope(**build_birkhoff(6))
    draw_points(polytope, 1)
    timer = threading.Timer(2, os.kill, (os.getpid(), signal.SIGINT))
    timer.start()
    with pytest.warns(UserWarning, match="Interrupted"):
        x = draw_points(
            polytope, 10**5, thin=1000, chains=2, cores=cores, compute_convergence_checks=False
        )
    assert x.shape[1] > 0 and polytope.contains(x).all()


def test_each_worker_thread_limits_blas(monkeypatch):
    limited = set()
    monkeypatch.setattr(
        driver, "limit_blas_threads", lambda: nullcontext(limited.add(threading.get_ident()))
    )
    draw_points(Polytope(**build_simplex(3)), 5, cores=2)
    assert limited - {threading.get_ident()}


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"step_size": 1e-3, "legs": 1}, "R-hat is"), ({"step_size": 30.0, "legs": 3}, "divergences")],
)
@pytest.mark.parametrize("draws", [50, 500])
def test_poorly_tuned_run_warns(monkeypatch, settings, message, draws):
    monkeypatch.setattr(selection, "_UNIFORM_SETTINGS", Settings(**settings))
    with pytest.warns(UserWarning) as caught:
        draw_points(Polytope(**build_simplex(5)), draws, move="geodesic")
    assert any(message in str(each.message) and each.filename == __file__ for each in caught)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("draws", [1, 20, None])
@pytest.mark.usefixtures("each_move")
def test_converged_run_does_not_warn(draws):
    assert draw_points(Polytope(**build_birkhoff(5)), draws).shape[1] == (draws or 1000)


@pytest.mark.parametrize("repeat_count", [1, 100])
def test_long_run_is_ranked_in_full_only_if_thinned_draws_fail(repeat_count):
    polytope = Polytope(lb=np.zeros(3), ub=1)
    draws = np.random.default_rng(0).random((4, 5000 // repeat_count, 3)).repeat(repeat_count, 1)
    passes = uniform._passes_when_thinned(polytope.constraints, polytope.reduced, draws)
    assert passes == (repeat_count == 1)
