import pickle
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import sparse

from pymc_geodesic.kernels.output import count_transition
from pymc_geodesic.sampling.chain import Chain
from pymc_geodesic.sampling.geodesic_factory import GeodesicFactory, Settings
from tests.polytopes import build_ordering, build_simplex
from tests.targets import (
    build_density,
    draw_random_inequalities,
    presolve_constraints,
    start_chain,
    start_untuned_chain,
)


@pytest.mark.parametrize("draw_count", [0, 17, 75, 120])
def test_state_replays_exactly(draw_count):
    target = build_density(5, B=np.random.default_rng(0).normal(size=(7, 5)) * 9)
    chain = start_chain(draw_random_inequalities(12, 5), target)
    chain.run(draw_count)
    if draw_count > 100:
        chain.stop_tuning()
    state, rng = pickle.loads(pickle.dumps((chain.save(), chain.rng)))
    resumed = Chain(
        GeodesicFactory(presolve_constraints(draw_random_inequalities(12, 5)), target).resume(
            state
        ),
        rng,
    )
    assert resumed.save() == state
    np.testing.assert_array_equal(resumed.run(100)[0], chain.run(100)[0])
    assert resumed.save() == chain.save() != state


def test_steps_and_runs_give_the_same_draws():
    stepped, run, steps = start_chain(build_simplex(6)), start_chain(build_simplex(6)), []
    for _ in range(80):
        stepped.step()
        steps.append(stepped.x.copy())
    np.testing.assert_array_equal(steps, run.run(80)[0])


def test_gradients_are_freed():
    chain = start_chain(build_simplex(500), build_density(500, alpha=2))
    chain.stop_tuning()
    chain.step()
    tracemalloc.start()
    for _ in range(100):
        chain.step()
    retained, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert retained < 100_000


def test_initial_point_is_kept_or_moved_inside():
    chain = start_chain(build_simplex(3), x=[0.2, 0.3, 0.5])
    np.testing.assert_allclose(chain.x, [0.2, 0.3, 0.5])
    chain = start_chain(build_simplex(3), x=[0, 0.5, 0.5])
    assert chain.x.min() > 0
    np.testing.assert_allclose(chain.x, [0, 0.5, 0.5], atol=1e-3)


def test_initial_points_are_dispersed():
    starts = np.array([start_chain(build_simplex(20), seed=seed).x for seed in range(8)])
    assert np.log(starts).std(axis=0).min() > 0.1


def test_back_end_is_chosen_per_block():
    dense, steps = draw_random_inequalities(500, 6), build_ordering(3000)["A_ub"]
    A = sparse.block_diag([dense["A_ub"], steps, dense["A_ub"]])
    b = np.concatenate([dense["b_ub"], np.zeros(2999), dense["b_ub"]])
    manifold = start_untuned_chain({"A_ub": A, "b_ub": b, "lb": -9, "ub": 9}).kernel.manifold
    assert [len(block.coefficients) for block in manifold.metric.factorization.dense] == [6, 6]
    assert len(manifold.metric.factorization.sparse.rhs) == 2999
    assert manifold.metric.leverage.sum() == pytest.approx(manifold.space.dim, abs=0.5)


@pytest.mark.parametrize(
    "option",
    [{"target_accept": 1}, {"legs": 0}, {"max_legs": 2.5}, {"backend": "gpu"}, {"step_size": 0}],
)
def test_invalid_settings_are_named(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        Settings(**option)


def test_chain_runs_any_kernel():
    class Counter:
        transitions_per_draw, statistic_names = 2, ("n_steps",)
        manifold = SimpleNamespace(x=np.zeros(1))

        def advance(self, count, rng, output):
            self.manifold.x = self.manifold.x + 1
            row, is_complete = count_transition(output)
            output.statistics["n_steps"][row] += 1
            output.draws[row] = self.manifold.x if is_complete else np.nan
            return 1

    chain = Chain(Counter(), np.random.default_rng(0))
    draws, statistics = chain.run(3, thin=5)
    assert (draws.ravel().tolist(), statistics["n_steps"].tolist()) == ([10, 20, 30], [10] * 3)
    assert [(chain.step()["n_steps"], chain.x[0]) for _ in range(2)] == [(2, 32), (2, 34)]
    assert list(chain.step()) == ["n_steps"]
