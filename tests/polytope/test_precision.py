"""Sets at the limit of double precision are sampled correctly, or raise an error."""

import numpy as np
import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from scipy import sparse, stats

from pymc_geodesic import Polytope, UnboundedError
from pymc_geodesic.kernels import geodesic
from pymc_geodesic.sampling.feasibility import Feasibility
from tests.montecarlo import assert_moments
from tests.targets import start_chain

QUIET = {"random_seed": 0, "progressbar": False, "cores": 1}


def build_affine_image(kind, n, thin, ratio, seed, shift=0):
    """Build a contracted and rotated unit simplex or cube.

    Return its ``A_ub, b_ub``, the inverse map, and the distribution of an original coordinate.
    """
    rng = np.random.default_rng(seed)
    rotation = np.linalg.qr(rng.normal(size=(n, n)))[0]
    inverse = np.linalg.inv(rotation * np.where(np.arange(n) < n - thin, 1, 1 / ratio))
    origin = shift * rng.normal(size=n)
    upper_rows = inverse.sum(0)[None] if kind == "simplex" else inverse
    A, b = np.vstack([-inverse, upper_rows]), np.r_[np.zeros(n), np.ones(len(upper_rows))]
    distribution = stats.beta(1, n if kind == "simplex" else 1)
    return (A, b + A @ origin), lambda x: (x - origin) @ inverse.T, distribution


@pytest.mark.usefixtures("each_move")
@settings(
    max_examples=60,
    derandomize=True,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(
    kind=st.sampled_from(["simplex", "cube"]),
    n=st.integers(3, 8),
    thin=st.integers(1, 2),
    decades=st.integers(0, 17),
    seed=st.integers(0, 10**6),
    shift=st.sampled_from([0, 1]),
)
@example(kind="simplex", n=4, thin=1, decades=12, seed=0, shift=0)
@example(kind="simplex", n=8, thin=4, decades=11, seed=0, shift=0)
def test_affine_image_is_exact_or_raises(kind, n, thin, decades, seed, shift):
    # Away from the origin, the facets of a thinner set coincide within the stated tolerance.
    decades = min(decades, 12) if shift else decades
    inequalities, invert, distribution = build_affine_image(
        kind, n, thin, 10.0**decades, seed, shift
    )
    try:
        polytope = Polytope(*inequalities)
        u = invert(polytope.sample(500, **QUIET).posterior["x"].values)
    except FloatingPointError as error:
        assert decades > 11 and "as thin as round-off" in str(error)
    except UnboundedError:
        assert decades > 14, "only facets parallel to the last digit may appear unbounded"
    else:
        assert polytope.dim == n
        assert u.min() > -1e-14 * 10.0**decades
        # In so short a run, the sample variance of a skewed distribution is far from normal, but
        # that of its ranks is not.
        assert_moments(distribution.cdf(u), 0.5, 12**-0.5)


@pytest.mark.parametrize("backend", ["dense", "sparse"])
def test_equality_residual_does_not_accumulate(backend):
    (A, b), invert, distribution = build_affine_image("simplex", 6, 3, 1e11, seed=0)
    chain = start_chain(Polytope(A, b).reduced, backend=backend, tune=100)
    chain.run(100)
    chain.stop_tuning()
    space, max_residual, draws = chain.kernel.manifold.space, 0.0, []
    for _ in range(20):
        draws.append(chain.run(200, thin=10)[0])
        max_residual = max(
            max_residual, np.abs(space.E @ chain.kernel.manifold.position - space.f).max()
        )
    # Without projection, the equality residual exceeds 2e-3 in this many draws.
    assert max_residual < 3e-4
    assert_moments(invert(np.array(draws)), distribution.mean(), distribution.std())


def test_long_billiard_run_stays_in_thin_set():
    inequalities, invert, distribution = build_affine_image(
        "simplex", 4, 1, 1e11, seed=33811, shift=1
    )
    options = QUIET | {"move": "billiard", "compute_convergence_checks": False}
    u = invert(Polytope(*inequalities).sample(20_000, **options).posterior["x"].values)
    assert_moments(distribution.cdf(u), 0.5, 12**-0.5)


def test_equalities_hold_when_factor_underflows():
    T = 2000
    eye, shift = sparse.eye_array(T), sparse.eye_array(T, k=1) + sparse.eye_array(T, k=1 - T)
    total = sparse.csr_array(np.repeat([0.0, 1, 0], T)[None])
    A, b = (
        sparse.vstack([sparse.hstack([shift - eye, -eye, eye]), total]),
        np.r_[np.zeros(T), T / 2],
    )
    polytope = Polytope(A_eq=A, b_eq=b, lb=0, ub=np.r_[np.full(T, 200), np.ones(2 * T)])
    options = QUIET | {"chains": 1, "tune": 10, "compute_convergence_checks": False}
    x = polytope.sample(3, **options).posterior["x"].values[0]
    assert np.abs(x @ A.T - b).max() < 1e-10


def test_infeasible_draw_raises_with_row_name(monkeypatch):
    advance = geodesic._run_transitions

    def advance_with_error(*arguments):
        done = advance(*arguments)
        arguments[-1].draws[:, 0] += 1e-7
        return done

    monkeypatch.setattr(geodesic, "_run_transitions", advance_with_error)
    with pytest.raises(FloatingPointError, match=r"violates A_eq\[0\] by 1e-07"):
        Polytope(A_eq=[1, 1, 1], b_eq=1, lb=0).sample(5, move="geodesic", **QUIET)


def test_feasibility_check_names_bounds_and_rows():
    polytope = Polytope([1, 1], 1, lb=0, names=["tea", "milk"])
    feasibility = Feasibility(polytope.constraints, polytope.reduced)
    feasibility.require_feasible(np.array([[0.5, 0.5 + 1e-16]]))
    for point, name in {(0.5, -1e-9): "bounds of milk", (0.5, 0.6): r"A_ub\[0\] by 0.1"}.items():
        with pytest.raises(FloatingPointError, match=name):
            feasibility.require_feasible(np.array([[0.1, 0.1], point]))


@pytest.mark.parametrize("distance", [1e3, 1e12, 1e30])
def test_distant_limit_does_not_loosen_tolerance(distance):
    box, wedge = (
        Polytope(lb=[0, 0], ub=[distance, 1]),
        Polytope([[-1, 1], [1, 0]], [0, distance], lb=-1),
    )
    points = [[-100, 0.5], [-1e-9, 0.5], [0.5, 0.5], [distance, 0.5]]
    assert box.contains(points).tolist() == wedge.contains(points).tolist() == [0, 0, 1, 1]
