"""Jumps and relaxed trajectories keep exact draws exact, and connect the components of a set."""

from copy import deepcopy

import numpy as np
import pytest

from pymc_geodesic.adaptation.jumps import Nonconvexity
from pymc_geodesic.kernels.jumps import JumpSampler
from pymc_geodesic.sampling.chain import Chain
from pymc_geodesic.sampling.geodesic_factory import GeodesicFactory
from tests.kernels.test_invariance import assert_invariant
from tests.montecarlo import assert_mean
from tests.targets import build_density, build_shell, presolve_constraints, start_chain

STRIP = {"lb": [None, -0.2], "ub": [None, 0.2]}
"""It cuts the ring ``0.1 <= |x|² <= 1`` into two components."""
SLOPE = np.array([1.0, 3.0])


def start_tuned_chain():
    options = {
        "constraint_functions": build_shell(2, 0.1),
        "nonconvexity": Nonconvexity([np.array([1])], []),
    }
    return start_chain(STRIP, build_density(2, slope=SLOPE), **options).warm_up(150)


def draw_exactly(count):
    rng = np.random.default_rng(1)
    x = rng.uniform([-1, -0.2], [1, 0.2], (10 * count, 2))
    squares, is_accepted = (x**2).sum(axis=1), rng.random(len(x)) < np.exp(x @ SLOPE - 1.6)
    return x[is_accepted & (squares > 0.1) & (squares < 1)][:count]


def assert_chain_invariant(chain):
    assert_invariant(chain, draw_exactly(6000), lambda x: np.hstack([x, x**2, x > 0]))


def test_exact_draws_stay_exact():
    chain = start_tuned_chain()
    assert list(chain.kernel.state.jumps.gapped_rows) == [1]
    assert_chain_invariant(chain)


def test_reflection_that_changes_volume_is_detected():
    kernel = (chain := start_tuned_chain()).kernel
    kernel.use_jumps(kernel.state.jumps._replace(normals=0.8 * kernel.state.jumps.normals))
    with pytest.raises(AssertionError, match="standard errors"):
        assert_chain_invariant(chain)


@pytest.mark.parametrize("disabled_move", ["run_sweeps", "run_relaxed_transitions"])
def test_each_move_alone_weighs_components(monkeypatch, disabled_move):
    chain, exact = start_tuned_chain(), draw_exactly(200_000)
    monkeypatch.setattr(JumpSampler, disabled_move, lambda *arguments: 0)
    assert_mean(chain.run(6000)[0][None], exact.mean(axis=0), exact.std(axis=0) / len(exact) ** 0.5)


def test_resumed_chain_repeats_jumps():
    chain = start_tuned_chain()
    functions = build_shell(2, 0.1)
    factory = GeodesicFactory(
        presolve_constraints(STRIP), build_density(2, slope=SLOPE), constraint_functions=functions
    )
    resumed = Chain(factory.resume(chain.save()), deepcopy(chain.rng))
    draws = chain.run(50)[0]
    assert len(set(draws[:, 0] > 0)) == 2
    np.testing.assert_array_equal(np.vstack([resumed.run(count)[0] for count in (7, 43)]), draws)
