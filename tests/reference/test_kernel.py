"""The compiled kernel against the paper's formulas, and the paper's walk against exact moments."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from examples.scaling import DikinWalk
from pymc_geodesic import Polytope
from pymc_geodesic.metrics.parameters import complete_parameters
from pymc_geodesic.reference import Chart, chebyshev_flow, propose
from tests.montecarlo import assert_moments
from tests.reference.shapes import draw_constraints
from tests.targets import start_chain, start_untuned_chain

SIMPLEX = Polytope(A_eq=[1, 1, 1], b_eq=1, lb=0)
POLYTOPES = pytest.mark.parametrize(
    "polytope",
    [
        Polytope(*draw_constraints(np.random.default_rng(0))),
        Polytope([1, -1, 0, 2], 0.7, A_eq=[1, 1, 1, 1], b_eq=1, lb=0, ub=0.6),
    ],
    ids=["inequalities", "bounded simplex"],
)


def start_paper_chain(polytope, h, seed):
    options = {"learn_metric": False, "flow": chebyshev_flow}
    return start_untuned_chain(polytope.reduced, seed=seed, legs=1, step_size=np.sqrt(h), **options)


@POLYTOPES
def test_algorithm_2_matches_kernel_acceptance_ratio(polytope):
    h, chart = 0.3, Chart(polytope)
    chain, geometry = start_paper_chain(polytope, h, seed=1), chart.geometry
    log_ratios, kernel_log_ratios = [], []
    while len(log_ratios) < 10:
        x = chain.x[chart.free]
        statistics = chain.step()
        y = chain.x[chart.free]
        if not np.array_equal(x, y):
            noise = (geometry.log(x, y) - h / 2 * geometry.drift(x)) / np.sqrt(h)
            log_ratios.append(propose(geometry, x, noise, h).log_ratio)
            kernel_log_ratios.append(-statistics["energy_error"])
    assert min(log_ratios) < -0.01 and max(log_ratios) > 0.01
    assert_allclose(log_ratios, kernel_log_ratios, atol=1e-7)


@POLYTOPES
@pytest.mark.parametrize("backend", ["dense", "sparse"])
def test_lobatto_step_has_third_order_local_error(polytope, backend):
    def take_step(step, flow):
        """Take one step from a fixed point and momentum, with weights, a diagonal and a factor."""
        rng = np.random.default_rng(2)
        chain = start_untuned_chain(
            polytope.reduced, seed=rng, legs=1, step_size=step, backend=backend, flow=flow
        )
        manifold = chain.kernel.manifold
        space, start = manifold.space, chain.x.copy()
        slack = space.compute_slacks(manifold.position)
        weights, diagonal = (
            rng.uniform(0.3, 3, len(space.bound_coordinates)),
            rng.uniform(0, 9, space.size),
        )
        factor = 3 * rng.normal(size=(2, space.size))
        assert manifold.use_metric(
            complete_parameters(space, weights, slack, space.scale, diagonal, factor)
        )
        chain.step()
        assert np.linalg.norm(chain.x - start) > step / 100
        return chain.x

    errors = [
        np.linalg.norm(take_step(step, None) - take_step(step, chebyshev_flow))
        for step in (0.08, 0.04, 0.02)
    ]
    assert_allclose(-np.diff(np.log2(errors)), 3, atol=0.3)


@pytest.mark.slow
def test_paper_walk_is_uniform_at_large_step_size():
    draws = [start_paper_chain(SIMPLEX, 1.0, seed).run(1500)[0][100:] for seed in range(4)]
    assert_moments(np.log(draws), mean=-1.5, sd=np.sqrt(1.25))


def test_dikin_baseline_is_uniform():
    rng = np.random.default_rng(4)
    starts = rng.dirichlet(np.ones(3), size=100)[:, :2]
    draws = DikinWalk(Polytope([1, 1], 1, lb=0), 0.5, rng).run(starts, draws=200, thin=10)
    assert_moments(draws, mean=1 / 3, sd=np.sqrt(1 / 18))


def test_external_integrator_exception_propagates():
    def raise_interrupt(*arguments):
        raise KeyboardInterrupt

    chain = start_chain(SIMPLEX.reduced, flow=raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        chain.step()
