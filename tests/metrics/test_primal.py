"""The primal back end and the Woodbury correction represent the same metric."""

import numpy as np
import pytest
from scipy import linalg, stats

from pymc_geodesic.metrics.barrier import solve_metric
from pymc_geodesic.metrics.nonlinear import build_jacobian_product
from pymc_geodesic.metrics.primal_plan import list_primal_plans
from tests.montecarlo import assert_moments
from tests.polytopes import build_lattice
from tests.targets import MIXED, build_shell, start_chain, start_untuned_chain, use_random_metric


@pytest.mark.parametrize("variant", ["woodbury", "sparse", "mixed", "dense"])
def test_solve_and_leverage_match_dense_reference(variant):
    functions = build_shell(6, 0.05)
    manifold = start_untuned_chain(
        MIXED, constraint_functions=functions, backend="dense", x=[0.3, 0.2, 0, 0, 0, 0]
    ).kernel.manifold
    use_random_metric(manifold)
    if variant != "woodbury":
        sparse, dense = list_primal_plans(
            manifold.space,
            build_jacobian_product(manifold.space, functions.layout.pattern).pattern,
            np.inf,
        )
        mixed = sparse._replace(is_included=np.array([False, True]))
        primal = {"sparse": sparse, "mixed": mixed, "dense": dense}[variant]
        manifold.use_plan(
            manifold.plan._replace(blocks=[], includes_low_rank=primal.is_dense, primal=primal)
        )
    metric, rows = manifold.metric, manifold.metric.nonlinear.get_scaled_jacobian().toarray()
    G = (
        np.diag(metric.hessian_diagonal)
        + metric.low_rank_factor.T @ metric.low_rank_factor
        + rows.T @ rows
    )
    basis = linalg.null_space(manifold.space.E.toarray())
    inverse = basis @ np.linalg.solve(basis.T @ G @ basis, basis.T)

    force = np.random.default_rng(0).normal(size=len(G))
    solve_metric(metric, force, solution := np.zeros(len(G)))
    np.testing.assert_allclose(solution, inverse @ force, atol=1e-10)
    np.testing.assert_allclose(metric.nonlinear.leverage, np.diag(rows @ inverse @ rows.T))
    bounded = slice(manifold.space.bounded_count)
    np.testing.assert_allclose(metric.variance[bounded], np.diag(inverse)[bounded])


def test_lattice_uses_primal_factor_and_has_exact_moments():
    """Under any partial order, the sorted values are the order statistics of uniform variates."""
    chains = [start_chain(build_lattice(14), seed=seed).warm_up(70) for seed in range(4)]
    assert all(chain.kernel.manifold.metric.factorization.primal for chain in chains)
    x = np.sort([chain.run(400)[0] for chain in chains])
    exact = stats.beta(np.arange(1, 197), np.arange(196, 0, -1))
    assert_moments(x, exact.mean(), exact.std())


def test_tiny_linear_slacks_disable_primal_factor():
    manifold = start_chain(build_lattice(14)).kernel.manifold
    typical = manifold.plan.parameters
    ill_scaled = typical._replace(
        scale=np.where(np.arange(manifold.space.size) % 3, 1, 1e-6) * typical.scale
    )
    assert manifold.planner.plan(typical, stays_typical=True).primal
    assert not manifold.planner.plan(ill_scaled, stays_typical=True).primal
    assert not manifold.planner.plan(typical).primal
