import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

from pymc_geodesic.metrics.symbolic import plan_elimination


@settings(max_examples=40, derandomize=True, deadline=None)
@given(seed=st.integers(0, 10**6), size=st.integers(2, 150))
def test_pattern_matches_dense_symbolic_elimination(seed, size):
    E = sparse.hstack(
        [sparse.eye_array(size), sparse.random_array((size, size), density=2 / size, rng=seed)]
    )
    elimination = plan_elimination(E.tocsr())
    pattern = (E @ E.T).toarray()[np.ix_(elimination.order, elimination.order)] > 0
    for column in range(elimination.simplicial_count):
        below = column + 1 + np.flatnonzero(pattern[column + 1 :, column])
        pattern[np.ix_(below, below)] = True
        assert (
            elimination.rows[elimination.starts[column] : elimination.starts[column + 1]].tolist()
            == below.tolist()
        )
    assert elimination.simplicial_count > 0
