"""The kernel on matrix inequalities: its start, its invariance, and its default tuning."""

import numpy as np
import pytest

from pymc_geodesic import InfeasibleError
from pymc_geodesic.kernels import geodesic, trajectory
from tests.kernels.test_invariance import assert_invariant, disable_compilation
from tests.matrices import (
    build_correlation_inequality,
    build_inequality,
    build_matrix_functions,
    build_symmetric_basis,
    compute_eigenvalues,
    draw_correlations,
)
from tests.montecarlo import assert_moments
from tests.targets import start_chain, start_untuned_chain

CORRELATION = build_correlation_inequality(4)
BOX = {"lb": np.full(6, -1), "ub": np.ones(6)}
UNBOUNDED = {"lb": np.full(6, -np.inf)}


def start_correlation_chain(constraints=UNBOUNDED, **settings):
    functions = build_matrix_functions(CORRELATION)
    return start_untuned_chain(constraints, constraint_functions=functions, **settings)


@pytest.mark.parametrize(("constraints", "legs"), [(UNBOUNDED, 1), (BOX, 3)])
def test_exact_correlation_matrices_stay_exact(constraints, legs):
    chain = start_correlation_chain(constraints, legs=legs, step_size=0.9)
    assert_invariant(
        chain,
        draw_correlations(4, 5000, np.random.default_rng(1)),
        lambda x: np.hstack([x, x**2, np.log(compute_eigenvalues(CORRELATION, x))]),
    )


def test_wrong_force_is_detected(monkeypatch):
    """Metropolis's test corrects any force, so the error shows in the energy and not the draws."""

    def assert_energy_conserved():
        _, statistics = start_correlation_chain(legs=20, step_size=0.05).run(20)
        assert np.abs(statistics["energy_error"]).max() < 0.1, "energy is not conserved"

    disable_compilation(monkeypatch, geodesic, "_run_transitions", "run_transition")
    names = "integrate_trajectory", "take_step", "finish_trajectory", "_apply_kick"
    disable_compilation(monkeypatch, trajectory, *names)
    assert_energy_conserved()
    apply_kick = trajectory.apply_kick

    def apply_wrong_kick(hamiltonian, point, time, momentum):
        apply_kick(hamiltonian, point, time, momentum)
        momentum -= 0.2 * time * hamiltonian.metric.nonlinear.force

    monkeypatch.setattr(trajectory, "apply_kick", apply_wrong_kick)
    with pytest.raises(AssertionError, match="not conserved"):
        assert_energy_conserved()


def test_adapted_chain_matches_correlation_moments():
    chain = start_chain(BOX, constraint_functions=build_matrix_functions(CORRELATION), tune=300)
    draws, statistics = chain.warm_up(300).run(2000)
    assert_moments(draws[None], 0, 5**-0.5)
    least = compute_eigenvalues(CORRELATION, draws)[:, 0]
    assert np.all(statistics["min_slack"] <= least * (1 + 1e-9))


SCALES = 10.0 ** np.linspace(-4, 4, 4)
STARTS = {
    "zero": (UNBOUNDED, build_inequality(np.zeros((3, 3)), build_symmetric_basis(3))),
    "distant": (UNBOUNDED, build_inequality(-1e8 * np.eye(3), build_symmetric_basis(3))),
    "units": (UNBOUNDED, CORRELATION._replace(offset=np.diag(SCALES**2))),
    "thin": (BOX | {"ub": np.full(6, 1e-6 - 1 / 3)}, CORRELATION),
    "redundant": (
        UNBOUNDED,
        build_inequality(-np.eye(2), np.tile(build_symmetric_basis(2), (2, 1, 1))),
    ),
}


@pytest.mark.parametrize("name", STARTS)
@pytest.mark.parametrize("x", [0.0, -3.0])
def test_start_is_found_inside_the_cone(name, x):
    constraints, inequality = STARTS[name]
    functions = build_matrix_functions(inequality)
    chain = start_chain(constraints, constraint_functions=functions, x=np.full(6, x))
    assert np.all(np.linalg.cholesky(inequality.evaluate(chain.x)).diagonal() > 0)


@pytest.mark.parametrize(
    ("constraints", "inequality"),
    [
        (BOX | {"ub": np.full(6, -1 / 3)}, CORRELATION),
        (BOX | {"ub": np.full(6, -0.5)}, CORRELATION),
        (
            UNBOUNDED,
            build_inequality(
                np.zeros((3, 3)),
                (np.eye(3) - 1 / 3) @ build_symmetric_basis(3) @ (np.eye(3) - 1 / 3),
            ),
        ),
    ],
    ids=["one point", "empty", "rows sum to zero"],
)
def test_set_without_interior_is_named(constraints, inequality):
    functions = build_matrix_functions(build_inequality(np.eye(1), np.zeros((6, 1, 1))), inequality)
    with pytest.raises(InfeasibleError, match=r"'matrix\[1\]'.*no interior"):
        start_chain(constraints, constraint_functions=functions)
