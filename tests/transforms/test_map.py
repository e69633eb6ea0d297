"""The entropic map: special cases, round trips, and its Jacobian by finite differences."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit, softmax

from pymc_geodesic import Polytope
from pymc_geodesic.initialization.manifold import get_planner
from pymc_geodesic.presolve import presolve
from pymc_geodesic.transforms.bijection import EntropicMap
from pymc_geodesic.transforms.evaluator import Evaluator, pull_back, push_forward

DIFFERENCES = np.diff(np.eye(6), axis=0)
MARGINS = np.vstack([np.kron(np.eye(3), np.ones(3)), np.kron(np.ones(3), np.eye(3))])
POLYTOPES = {
    "general": Polytope(np.random.default_rng(0).normal(size=(20, 5)), 1),
    "many rows": Polytope(np.random.default_rng(0).normal(size=(300, 3)), 1),
    "cone": Polytope(np.vstack([-DIFFERENCES, np.diff(DIFFERENCES, axis=0)]), 0),
    "table": Polytope(A_eq=MARGINS, b_eq=[1, 2, 3, 3, 2, 1], lb=0, ub=1.5),
    "units": Polytope([[1e6, 1e-6, 0]], 1, lb=[0, 0, -1e9], ub=[None, None, 1e9]),
}


def build_evaluator(polytope, backend="auto"):
    reduced = presolve(polytope.constraints, substitute=False)
    return Evaluator(EntropicMap.from_centre(get_planner(reduced, backend)))


def map_forward(evaluator, y):
    """Return x and the log-Jacobian at `y`."""
    x_size = len(evaluator.entropic_map.space.offset)
    result = push_forward(np.array(y, float), evaluator.handle)
    return result[:x_size], result[x_size]


def get_y_scale(evaluator):
    return np.sqrt(evaluator.entropic_map.hessian_diagonal[evaluator.entropic_map.nonbasic_indices])


def assert_round_trip(polytope, evaluator, z):
    entropic_map, scale = evaluator.entropic_map, get_y_scale(evaluator)
    x, log_jacobian = map_forward(evaluator, z * scale)
    assert polytope.contains(x) and np.isfinite(log_jacobian)
    links = entropic_map.compute_links(entropic_map.space.to_position(x[None]))
    np.testing.assert_allclose(entropic_map.to_unconstrained(links)[0] / scale, z, atol=1e-7)


def test_orthant_map_is_log():
    evaluator, z = build_evaluator(Polytope(lb=np.zeros(4))), np.array([-200, -1, 0.5, 30])
    x, log_jacobian = map_forward(evaluator, z * get_y_scale(evaluator))
    centre, centre_log_jacobian = map_forward(evaluator, np.zeros(4))
    np.testing.assert_allclose(x / centre, np.exp(z), rtol=1e-9)
    assert log_jacobian - centre_log_jacobian == pytest.approx(z.sum())


def test_interval_map_is_logit():
    evaluator, z = build_evaluator(Polytope(lb=np.zeros(3), ub=1)), np.array([-50, 0.3, 9])
    x, _ = map_forward(evaluator, z * get_y_scale(evaluator))
    np.testing.assert_allclose(x, expit(z), rtol=1e-9)


@pytest.mark.parametrize("backend", ["dense", "sparse"])
def test_simplex_map_is_softmax(backend):
    evaluator = build_evaluator(Polytope(A_eq=np.ones(5), b_eq=1, lb=0), backend)
    logits = np.zeros(5)
    logits[evaluator.entropic_map.nonbasic_indices] = z = np.array([-15, -1, 0.5, 4])
    x, _ = map_forward(evaluator, z * get_y_scale(evaluator))
    np.testing.assert_allclose(x, softmax(logits), rtol=1e-5)


@pytest.mark.parametrize("backend", ["dense", "sparse"])
@pytest.mark.parametrize("name", POLYTOPES)
def test_round_trips_and_derivatives(name, backend):
    polytope, rng = POLYTOPES[name], np.random.default_rng(1)
    evaluator = build_evaluator(polytope, backend)
    scale, space = get_y_scale(evaluator), evaluator.entropic_map.space
    x_scale, constants = abs(space.postsolve_map) @ space.scale, []
    for z in rng.normal(size=(5, polytope.dim)):
        assert_round_trip(polytope, evaluator, z)
        y, steps = z * scale, 1e-5 * np.diag(scale)
        perturbed = np.array(
            [[np.append(*map_forward(evaluator, y + s * h)) for h in steps] for s in (1, -1)]
        )
        derivatives = (perturbed[0] - perturbed[1]) / 2e-5
        log_volume = np.log(np.linalg.svd(derivatives[:, :-1] / x_scale, compute_uv=False)).sum()
        constants.append(log_volume - map_forward(evaluator, y)[1])

        argument = push_forward(y, evaluator.handle)
        weights = rng.normal(size=len(x_scale) + 1) / np.append(x_scale, 1)
        argument[: len(weights)] = weights
        actual = pull_back(argument, evaluator.handle) * scale
        np.testing.assert_allclose(actual, derivatives @ weights, atol=1e-6)
    assert np.ptp(constants) < 1e-6


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(0, 10**6), st.integers(1, 6), st.integers(0, 12), st.integers(0, 2))
def test_random_polytopes_round_trip(seed, dim, inequality_count, equality_count):
    rng, size = np.random.default_rng(seed), dim + equality_count
    units = 10 ** rng.uniform(-4, 4, size)
    A_ub = rng.normal(size=(inequality_count, size)) / units
    A_eq = rng.normal(size=(equality_count, size)) / units
    polytope = Polytope(
        A_ub, np.ones(inequality_count), A_eq, np.zeros(equality_count), lb=-3 * units
    )
    assert_round_trip(polytope, build_evaluator(polytope), rng.normal(size=dim))


def test_evaluator_is_thread_safe_and_picklable():
    evaluator = build_evaluator(POLYTOPES["general"])
    points = np.random.default_rng(2).normal(size=(2000, 5))
    expected = [push_forward(y, evaluator.handle) for y in points]
    copy = pickle.loads(pickle.dumps(evaluator))
    with ThreadPoolExecutor(12) as pool:
        actual = list(pool.map(lambda y: push_forward(y, copy.handle), points))
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("value", [1e300, np.nan, np.inf])
def test_unresolvable_input_has_zero_density(value):
    x, log_jacobian = map_forward(build_evaluator(POLYTOPES["table"]), np.full(4, value))
    assert log_jacobian == -np.inf and POLYTOPES["table"].contains(x)
