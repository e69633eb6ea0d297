"""The stages of a solve: the back ends, the Woodbury correction and iterative refinement."""

import numpy as np
import pytest
from scipy import linalg

from pymc_geodesic import Polytope
from pymc_geodesic.metrics.barrier import (
    compute_log_det,
    factor_at_position,
    solve_metric,
    solve_with_correction,
)
from pymc_geodesic.metrics.coordinates import BarrierCoordinates
from pymc_geodesic.metrics.nonlinear import NonlinearConstraints
from pymc_geodesic.metrics.parameters import complete_parameters
from pymc_geodesic.metrics.planner import Planner, build_metric
from pymc_geodesic.metrics.postsolve import PostsolveMap
from pymc_geodesic.metrics.primal_plan import list_primal_plans
from pymc_geodesic.presolve import presolve
from tests.targets import MIXED


def build_factored_metric(backend, low_rank_scale=1.0):
    """Return the coordinates of `MIXED`, and a rank-two metric factored at their centre."""
    space = BarrierCoordinates(presolve(Polytope(**MIXED).constraints, substitute=False))
    low_rank_factor = low_rank_scale * np.random.default_rng(0).normal(size=(2, space.size))
    slack = space.compute_slacks(space.centre)
    parameters = complete_parameters(
        space, np.ones(len(slack)), slack, space.scale, np.ones(space.size), low_rank_factor
    )
    nonlinear = NonlinearConstraints.build(space, PostsolveMap.from_coordinates(space), None)
    plan = Planner(space, "sparse" if backend == "sparse" else "dense").plan(parameters)
    if backend == "primal":
        primal, _ = list_primal_plans(space, nonlinear.get_scaled_jacobian(), np.inf)
        plan = plan._replace(blocks=[], includes_low_rank=False, primal=primal)
    metric = build_metric(space, plan, nonlinear)
    assert factor_at_position(metric, space.centre)
    return space, metric


def compute_reduced_metric(metric, basis):
    low_rank = metric.low_rank_factor @ basis
    return (basis.T * metric.hessian_diagonal) @ basis + low_rank.T @ low_rank


@pytest.mark.parametrize("backend", ["dense", "sparse", "primal"])
def test_solve_and_log_det_match_dense_reference(backend):
    space, metric = build_factored_metric(backend)
    basis, rng = linalg.null_space(space.E.toarray()), np.random.default_rng(1)
    log_det_offsets = []
    for force in rng.normal(size=(3, space.size)):
        reduced = compute_reduced_metric(metric, basis)
        solve_metric(metric, force, solution := np.zeros(space.size))
        expected = basis @ np.linalg.solve(reduced, force @ basis)
        np.testing.assert_allclose(solution, expected, atol=1e-12)
        log_det_offsets.append(compute_log_det(metric) - np.linalg.slogdet(reduced)[1])
        assert factor_at_position(metric, space.centre + 0.1 * solution)
    assert np.ptp(log_det_offsets) < 1e-10


def test_equality_residual_affects_only_one_solve():
    space, metric = build_factored_metric("sparse")
    position, force, solution = space.centre + 1e-3, np.zeros(space.size), np.zeros(space.size)
    solve_with_correction(metric, position, force, solution)
    np.testing.assert_allclose(space.E @ (position + solution), space.f, atol=1e-12)
    solve_metric(metric, force, solution)
    assert not solution.any()


def test_refinement_reduces_error_when_ill_conditioned():
    assert build_factored_metric("sparse")[1].refinement.iteration_count == 0
    space, metric = build_factored_metric("sparse", low_rank_scale=1e5)
    assert metric.refinement.iteration_count > 0
    # For a force along a row of U, Woodbury's identity subtracts two nearly equal vectors.
    force, errors = metric.low_rank_factor[0].copy(), []
    for iteration_count in (metric.refinement.iteration_count, 0):
        metric.refinement.iteration_count = iteration_count
        solve_metric(metric, force, solution := np.zeros(space.size))
        errors.append(np.abs(metric.low_rank_factor @ solution - [1, 0]).max())
    assert errors[0] < 1e-9 < errors[1]
