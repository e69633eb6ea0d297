"""Gillman's bound on graphs whose spectrum is known, and on the chains of `Polytope.sample`."""

import numpy as np
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.signal import lfilter

from examples import expander as example
from pymc_geodesic import Polytope, draws_needed, event_probability


def build_cycle(size=8, loop_weight=1.0):
    """Return a cycle's edge weights, and the second eigenvalue of the random walk on it."""
    shift = np.roll(np.eye(size), 1, axis=0)
    return loop_weight * np.eye(size) + shift + shift.T, (
        loop_weight + 2 * np.cos(2 * np.pi / size)
    ) / (loop_weight + 2)


def build_weighted_cube(weights=(1.0, 2.0, 5.0)):
    vertices = np.arange(2 ** len(weights))
    flips = vertices[:, None] ^ vertices
    edges = sum(weight * (flips == 2**axis) for axis, weight in enumerate(weights))
    return edges, 1 - 2 * min(weights) / sum(weights)


def build_two_vertices(left=9.0, right=3.0):
    return np.array([[left, 1], [1, right]]), 1 - 1 / (left + 1) - 1 / (right + 1)


GRAPHS = pytest.mark.parametrize("graph", [build_cycle, build_weighted_cube, build_two_vertices])


def compute_stationary_distribution(edges):
    return edges.sum(axis=1) / edges.sum()


def simulate_walks(edges, chains, draws, rng):
    """Return the vertices visited by random walks that start at vertex 0."""
    thresholds = np.cumsum(edges / edges.sum(axis=1, keepdims=True), axis=1)[:, :-1]
    visited = np.zeros((draws, chains), dtype=int)
    for t in range(1, draws):
        visited[t] = (rng.random((chains, 1)) > thresholds[visited[t - 1]]).sum(axis=1)
    return visited.T


def compute_visit_distribution(edges, is_in_event, draws):
    """Return the distribution of the number of visits to a set, starting at vertex 0."""
    transition = edges / edges.sum(axis=1, keepdims=True)
    joint = np.zeros((draws + 1, len(edges)))
    joint[0, 0] = 1
    for _ in range(draws):
        joint[:, is_in_event] = np.roll(joint[:, is_in_event], 1, axis=0)
        joint = joint @ transition
    return joint.sum(axis=1)


def simulate_autoregression(correlation, rng, shape=(4, 5000)):
    """Simulate a reversible chain whose eigenvalues are the powers of ``correlation``."""
    return lfilter([np.sqrt(1 - correlation**2)], [1, -correlation], rng.normal(size=shape))


@GRAPHS
@pytest.mark.parametrize("chains", [1, 3])
def test_bound_holds_for_exact_distribution(graph, chains):
    edges, second_eigenvalue = graph()
    pi, is_in_event = (
        compute_stationary_distribution(edges),
        np.arange(len(edges)) < len(edges) // 2,
    )
    spectrum = np.linalg.eigvals(edges / edges.sum(axis=1, keepdims=True))
    assert np.sort(spectrum.real)[-2] == pytest.approx(second_eigenvalue)
    draws = draws_needed(
        0.3, gap=1 - second_eigenvalue, confidence=0.5, warm_start=pi[0] ** -0.5, chains=chains
    )
    one_chain = compute_visit_distribution(edges, is_in_event, draws)
    pooled = (np.polynomial.Polynomial(one_chain) ** chains).coef
    frequency = np.arange(len(pooled)) / (chains * draws)
    assert pooled.sum() == pytest.approx(1)
    assert pooled[np.abs(frequency - pi[is_in_event].sum()) >= 0.3].sum() <= 0.5


def test_single_chain_matches_gillman_bound():
    states = np.arange(10_000)[None] % 2
    result = event_probability(states, states == 0, gap=0.4, warm_start=3, confidence=0.9)
    error = result.interval[1] - 0.5
    bound = 2 * (1 + error * 0.4 / 10) * 3 * np.exp(-(error**2) * 0.4 * 10_000 / 20)
    assert bound == pytest.approx(0.1)


@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.floats(0.1, 0.45), st.floats(0.1, 1), st.floats(1, 1e6), st.integers(1, 4))
def test_draws_needed_is_minimal(error, gap, warm_start, chains):
    constants = {"gap": gap, "warm_start": warm_start}

    def compute_half_width(draws):
        states = np.tile(np.arange(draws) % 2, (chains, 1))
        return np.ptp(event_probability(states, states == 0, **constants).interval) / 2

    draws = draws_needed(error, chains=chains, **constants)
    assert compute_half_width(draws) <= error < compute_half_width(draws - 1)


@GRAPHS
def test_estimates_on_graphs(graph):
    edges, second_eigenvalue = graph()
    rng = np.random.default_rng(0)
    runs = simulate_walks(edges, 80, 2500, rng).reshape(20, 4, -1)
    results = [event_probability(np.eye(len(edges))[run], run == 0) for run in runs]
    expected = compute_stationary_distribution(edges)[0]
    assert all(r.interval[0] < expected < r.interval[1] for r in results)
    # The maximum of several noisy autocorrelation times biases the gap slightly downwards.
    assert 0.8 < np.median([r.gap for r in results]) / (1 - second_eigenvalue) < 1.05
    scores = np.array([(r.probability - expected) / r.mcse for r in results])
    assert abs(np.mean(scores**2) - 1) < 4 * np.sqrt(2 / len(scores))


def test_gap_of_antithetic_chain_uses_squares():
    x = simulate_autoregression(-0.9, np.random.default_rng(1))
    assert event_probability(x, x > 0).gap == pytest.approx(1 - 0.9**2, rel=0.3)


def test_gap_detects_slow_linear_combination():
    rng = np.random.default_rng(2)
    fast, slow = simulate_autoregression(0, rng), 1e-3 * simulate_autoregression(0.9, rng)
    states = np.dstack([fast + slow, fast - slow, 2 * fast, np.ones_like(fast)])
    assert event_probability(states, fast > 0).gap == pytest.approx(0.1, rel=0.3)


def test_separated_or_constant_chains_give_unit_interval():
    separated = np.random.default_rng(3).normal(size=(2, 1000)) + np.array([[-9], [9]])
    assert event_probability(separated, separated > 0).interval == (0, 1)
    constant = np.ones((2, 1000))
    assert event_probability(constant, constant > 0).interval == (0, 1)


def test_unobserved_event_has_positive_upper_limit():
    x = simulate_autoregression(0, np.random.default_rng(4))
    result = event_probability(x, x > 10)
    assert result.probability == result.interval[0] == 0 < result.interval[1] < 0.1
    assert np.isnan(result.mcse)


@pytest.mark.parametrize("gap", [None, 0.5])
@pytest.mark.parametrize("warm_start", [None, 2.0])
def test_proven_requires_gap_and_warm_start(gap, warm_start):
    x = simulate_autoregression(0, np.random.default_rng(5), (2, 100))
    result = event_probability(x, x > 0, gap=gap, warm_start=warm_start)
    assert result.proven == (gap is not None and warm_start is not None)
    assert ("proven" if result.proven else "estimated") in str(result)


def test_input_formats_give_equal_results():
    x = simulate_autoregression(0.5, np.random.default_rng(6), (3, 500))
    posterior = xr.Dataset({"x": (("chain", "draw"), x)})
    tree = xr.DataTree.from_dict({"posterior": posterior})
    expected = event_probability(x, lambda states: states > 0)
    for trace in (posterior, tree, tree["posterior"]):
        for event in (lambda p: p["x"] > 0, x > 0, (posterior["x"] > 0).T):
            assert event_probability(trace, event) == expected


def test_autocorrelated_log_density_lowers_gap():
    rng = np.random.default_rng(7)
    groups = {"posterior": ("x", 0.0), "sample_stats": ("lp", 0.9)}
    tree = xr.DataTree.from_dict(
        {
            group: xr.Dataset(
                {name: (("chain", "draw"), simulate_autoregression(correlation, rng))}
            )
            for group, (name, correlation) in groups.items()
        }
    )
    assert event_probability(tree, lambda p: p["x"] > 0).gap == pytest.approx(0.1, rel=0.3)


def test_coverage_on_simplex():
    simplex, runs = Polytope(A_eq=np.ones(5), b_eq=1, lb=0), 60
    expected = (1 - 0.3) ** 4
    results = [
        event_probability(
            simplex.sample(2000, chains=2, cores=1, random_seed=seed, progressbar=False),
            lambda posterior: posterior["x"][..., 0] > 0.3,
        )
        for seed in range(runs)
    ]
    assert all(r.interval[0] < expected < r.interval[1] for r in results)
    assert np.median([r.interval[0] for r in results]) > 0, "the intervals are uninformative"
    scores = np.array([(r.probability - expected) / r.mcse for r in results])
    assert abs(np.mean(scores)) < 4 / np.sqrt(runs)
    assert abs(np.mean(scores**2) - 1) < 4 * np.sqrt(2 / runs)


@pytest.mark.parametrize("side", [8, 21])
def test_example_graph_symmetry_and_gap(side):
    x, y = np.divmod(np.arange(side**2), side)
    transition = np.zeros((side**2, side**2))
    for edge in range(8):
        to_x, to_y = example.get_neighbour(x, y, edge, side)
        transition[x * side + y, to_x * side + to_y] += 1 / 8
    assert np.array_equal(transition, transition.T)
    assert 1 - np.linalg.eigvalsh(transition)[-2] >= example.GAP


STATES = np.arange(20.0).reshape(2, 10)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: event_probability(STATES, STATES), "must be boolean"),
        (lambda: event_probability(STATES, STATES[0] > 0), "one value for each draw"),
        (lambda: event_probability(STATES[0], STATES[0] > 0), "single chain"),
        (lambda: event_probability(xr.DataTree(), STATES > 0), "posterior group"),
        (lambda: event_probability(STATES, STATES > 0, gap=0), "gap"),
        (lambda: event_probability(STATES, STATES > 0, confidence=95), "confidence"),
        (lambda: event_probability(STATES, STATES > 0, warm_start=0.5), "warm_start"),
        (lambda: draws_needed(0, gap=0.5), "error"),
        (lambda: draws_needed(0.1, gap=np.nan), "gap"),
        (lambda: draws_needed(0.1, gap=0.5, chains=0), "chains"),
    ],
)
def test_invalid_input_raises(call, message):
    with pytest.raises(ValueError, match=message):
        call()
