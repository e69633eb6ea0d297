"""Chains on a family of densities that compiles once, so that these tests need no PyMC."""

import numba
import numpy as np
from scipy.sparse import csr_array

from pymc_geodesic import Polytope
from pymc_geodesic.geometry.target import Density
from pymc_geodesic.metrics.differences import JacobianLayout
from pymc_geodesic.metrics.nonlinear import ConstraintFunctions
from pymc_geodesic.metrics.parameters import complete_parameters
from pymc_geodesic.presolve import presolve
from pymc_geodesic.sampling.chain import Chain
from pymc_geodesic.sampling.geodesic_factory import GeodesicFactory, Settings


@numba.njit(cache=True, error_model="numpy")
def _evaluate_family(x, data):
    n = len(x)
    power, slope, freedom, limit = data[: 4 * n].reshape(4, n)
    rows = data[4 * n :].reshape(-1, n + 1)
    out = np.zeros(n + 1)
    for row in rows:
        residual = row[n]
        for i in range(n):
            residual -= row[i] * x[i]
        out[0] -= residual**2 / 2
        for i in range(n):
            out[1 + i] += residual * row[i]
    for i in range(n):
        out[0] += slope[i] * x[i] if x[i] < limit[i] else np.nan
        out[1 + i] += slope[i]
        if power[i] != 0:
            out[0] += power[i] * np.log(x[i])
            out[1 + i] += power[i] / x[i]
        if freedom[i] > 0:
            out[0] -= (freedom[i] + 1) / 2 * np.log1p(x[i] ** 2 / freedom[i])
            out[1 + i] -= (freedom[i] + 1) * x[i] / (freedom[i] + x[i] ** 2)
    return out


def build_density(n, *, alpha=1, slope=0, freedom=0, nan_above=np.inf, B=None, y=0):
    """Return the product of x^(alpha - 1), exp(slope x), Student's t, and N(y | B x, 1)."""
    B = np.zeros((0, n)) if B is None else B
    terms = [np.broadcast_to(t, n) for t in (np.subtract(alpha, 1), slope, freedom, nan_above)]
    rows = np.column_stack([B, np.broadcast_to(y, len(B))])
    return Density(
        _evaluate_family, np.concatenate([*terms, rows.ravel()], dtype=float), cost=4 * B.size
    )


@numba.njit(cache=True)
def _evaluate_quadrics(x, data):
    """The rows of ``data`` are each a level, then the n weights of the squares."""
    rows = data.reshape(-1, len(x) + 1)
    return rows[:, 0] + (rows[:, 1:] * x**2).sum(axis=1)


@numba.njit(cache=True)
def _compute_quadric_jacobian(x, data):
    return np.concatenate(
        (_evaluate_quadrics(x, data), (2 * data.reshape(-1, len(x) + 1)[:, 1:] * x).ravel())
    )


def build_shell(n, inner=None):
    """Return the constraints of the unit ball, and of a hole with squared radius ``inner``."""
    rows = [[1] + [-1] * n] + ([] if inner is None else [[-inner] + [1] * n])
    functions = _evaluate_quadrics, _compute_quadric_jacobian
    pattern = csr_array(np.ones((len(rows), n)))
    layout = JacobianLayout(
        pattern, np.arange(pattern.nnz), pattern.nnz, pattern.indices, np.zeros(n, bool)
    )
    return ConstraintFunctions(
        *functions, np.ravel(rows).astype(float), ["outer", "inner"][: len(rows)], layout
    )


def presolve_constraints(constraints):
    return presolve(Polytope(**constraints).constraints, substitute=False)


def start_chain(
    constraints,
    target=None,
    seed=0,
    x=None,
    constraint_functions=None,
    nonconvexity=None,
    tune=None,
    **settings,
):
    """Return a chain at the start of its warm-up. ``seed`` may be a generator."""
    rng, options = np.random.default_rng(seed), Settings(**{"move": "geodesic"} | settings)
    problem = presolve_constraints(constraints) if isinstance(constraints, dict) else constraints
    factory = GeodesicFactory(problem, target, options, constraint_functions, nonconvexity)
    return Chain(factory.start(rng, tune, factory.initialize(rng, x)), rng)


def start_untuned_chain(constraints, target=None, seed=0, **settings):
    """Return a chain with the exact geodesic kernel and its initial tuning."""
    chain = start_chain(constraints, target, seed, **settings)
    chain.stop_tuning()
    return chain


def use_random_metric(manifold, seed=0, rank=2):
    """Give the metric random weights, a diagonal and a low-rank factor."""
    rng, space = np.random.default_rng(seed), manifold.space
    weights, diagonal = (
        rng.uniform(0.2, 3, len(space.bound_coordinates)),
        rng.uniform(0.1, 5, space.size),
    )
    factor, slacks = rng.normal(size=(rank, space.size)), space.compute_slacks(manifold.position)
    parameters = complete_parameters(space, weights, slacks, space.scale, diagonal, factor)
    assert manifold.use_metric(parameters)


def run_chains(constraints, target=None, *, draws=2000, tune=1000, **settings):
    """Return the draws of four chains, and their statistics by name."""
    problem = presolve_constraints(constraints)
    runs = [
        start_chain(problem, target, rng, tune=tune, **settings).warm_up(tune).run(draws)
        for rng in np.random.default_rng(0).spawn(4)
    ]
    return tuple(np.array(part) for part in zip(*runs, strict=True))


def draw_random_inequalities(count, n, seed=0):
    A = np.random.default_rng(seed).normal(size=(count, n))
    return {"A_ub": A, "b_ub": np.linalg.norm(A, axis=1)}


MIXED = draw_random_inequalities(5, 6) | {
    "A_eq": [[1, 1, 1, 1, 1, 1], [1, -2, 0, 1, 0, 3]],
    "b_eq": [0.3, 0],
    "lb": [-1, -1, -1, None, None, -2],
    "ub": [1, None, 2, 1, None, 2],
}
"""General inequalities, equalities, and variables with two bounds, one and none."""
