"""Independent chains on the factors of a product set."""

import pickle
from functools import cache

import numpy as np
import pytest
from scipy import sparse, stats

from pymc_geodesic import Polytope
from pymc_geodesic.presolve.blocks import split_into_factors
from pymc_geodesic.sampling import product
from pymc_geodesic.sampling.chain import Chain
from pymc_geodesic.sampling.driver import ChainJob
from tests.montecarlo import assert_converged, assert_mean, assert_moments
from tests.polytopes import build_simplex

BLOCK_COUNT = 30
TOTALS = np.arange(1.0, BLOCK_COUNT + 1)
PERMUTATION = np.random.default_rng(0).permutation(6 * BLOCK_COUNT + 2)


@cache
def build_product():
    """Return shuffled simplices and orderings, a fixed variable, and a sum over all simplices."""
    identity = sparse.eye_array(BLOCK_COUNT)
    simplices = sparse.kron(identity, [[1, 1, 1, 0, 0, 0]]).toarray()
    orderings = sparse.kron(identity, [[0, 0, 0, 1, -1, 0], [0, 0, 0, 0, 1, -1]]).toarray()
    total = np.append(np.tile([1, 0, 0, 0, 0, 0], BLOCK_COUNT), [0, -1])
    A_eq = np.vstack([np.pad(simplices, [(0, 0), (0, 2)]), total])
    lb = np.append(np.zeros(6 * BLOCK_COUNT), [7, -np.inf])
    ub = np.append(np.tile([np.inf] * 3 + [1] * 3, BLOCK_COUNT), [7, np.inf])
    A_ub = np.pad(orderings, [(0, 0), (0, 2)])[:, PERMUTATION]
    equalities = A_eq[:, PERMUTATION], np.append(TOTALS, 0)
    return Polytope(A_ub, np.zeros(len(A_ub)), *equalities, lb=lb[PERMUTATION], ub=ub[PERMUTATION])


def build_factory():
    factory = product.select_product_kernel(build_product().reduced, "auto")
    assert isinstance(factory, product.ProductFactory)
    return factory


def test_draws_are_uniform_and_factors_are_independent():
    factory, rngs = build_factory(), np.random.default_rng(0).spawn(4)
    runs = [Chain.start(factory, rng, 30).warm_up(30).run(1000) for rng in rngs]
    draws, statistics = map(np.array, zip(*runs, strict=True))
    assert build_product().contains(draws).all()
    assert_converged(draws)
    x = draws[..., np.argsort(PERMUTATION)]
    blocks = x[..., :-2].reshape(4, -1, BLOCK_COUNT, 6)
    blocks[..., :3] /= TOTALS[:, None]
    exact = stats.beta([1, 1, 1, 1, 2, 3], [2, 2, 2, 3, 2, 1])
    assert_moments(blocks, exact.mean(), exact.std())
    # Factors that shared their variates would raise the variance of the sum over blocks.
    assert_mean((blocks - exact.mean()).sum(axis=2) ** 2, BLOCK_COUNT * exact.var())
    assert_mean(x[..., -2:], [7, TOTALS.sum() / 3])
    assert 0.99 < statistics["acceptance_rate"].mean() <= 1
    assert (statistics["min_slack"] > 0).all()


@pytest.mark.parametrize("thin", [1, 3])
def test_draws_do_not_depend_on_batches_or_process(thin):
    def run_job(counts, transfer):
        job, batches = ChainJob(build_factory(), np.random.default_rng(0), 7, thin), []
        for count in counts:
            job, draws, _ = transfer(job).advance(count)
            batches.append(draws)
        return np.concatenate(batches)

    expected = run_job([7, 60], lambda job: job)
    actual = run_job([3, 4, 1, 59], lambda job: pickle.loads(pickle.dumps(job)))
    np.testing.assert_array_equal(actual, expected)


def test_factors_partition_the_set():
    reduced = build_product().reduced
    indices, factors = zip(*split_into_factors(reduced, 20), strict=True)
    assert sorted(np.concatenate(indices)) == list(range(len(reduced.centre)))
    assert sum(factor.dim for factor in factors) == reduced.dim == 5 * BLOCK_COUNT
    assert sum(factor.A.nnz + factor.E.nnz for factor in factors) == reduced.A.nnz + reduced.E.nnz
    assert max(len(factor.centre) for factor in factors) < 25
    assert split_into_factors(Polytope(**build_simplex(50)).reduced, 20) == []
