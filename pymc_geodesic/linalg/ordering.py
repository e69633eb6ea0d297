"""Fill-reducing orderings for sparse factorisations."""

import numpy as np
from scipy.sparse import block_array, csr_array, eye_array
from scipy.sparse.csgraph import connected_components, reverse_cuthill_mckee
from scipy.sparse.linalg import spilu

from pymc_geodesic.common.arrays import Bools, Ints
from pymc_geodesic.common.memory import get_memory_limit, require_memory
from pymc_geodesic.linalg import csr

_MAX_SHORT_ROW_LENGTH = 8
_MAX_SMALL_SIZE = 1000
"""Up to this many rows, even quadratic time is negligible."""
_BYTES_PER_NONZERO = 16
_BLOCK_RATIO = 0.6
"""The size of the dense block under minimum degree, relative to that under a cheap ordering."""


def order_saddle_system(matrix: csr_array, is_range: Bools) -> Ints:
    """Return an elimination order for ``[[*, matrixᵀ], [matrix, *]]``.

    The indices count the variables and then the rows. ``is_range`` marks the inequality rows.
    """
    n = matrix.shape[1]
    pattern = csr.replace_data(matrix, np.ones(matrix.nnz))
    # Short inequalities go first, which gives unbounded variables a stable pivot.
    is_early = is_range & (csr.count_row_nonzeros(matrix) <= _MAX_SHORT_ROW_LENGTH)
    early, late = is_early.nonzero()[0], (~is_early).nonzero()[0]
    short, other = pattern[early], pattern[late]
    graph = block_array([[short.T @ short, other.T], [other, None]], format="csr")
    remaining = np.concatenate([np.arange(n), n + late])
    order = order_by_minimum_degree(graph)
    return np.concatenate([n + early, remaining[order]])


def order_by_minimum_degree(graph: csr_array) -> Ints:
    """Return an elimination order for a symmetric matrix with the pattern of ``graph``."""
    size = graph.shape[0]
    rows, columns, degree = csr.get_row_indices(graph), graph.indices, csr.count_row_nonzeros(graph)
    # Minimum degree takes quadratic time on a dense row, which belongs last anyway.
    is_dense = (size > _MAX_SMALL_SIZE) & (degree > 4 * np.sqrt(size) + 16)
    keep = ~(is_dense[rows] | is_dense[columns])
    graph = csr.build_from_sorted(rows[keep], columns[keep], np.ones(keep.sum()), (size, size))
    _require_memory_for_fill(graph, degree)
    # SciPy exposes SuperLU's orderings only through a factorisation, so this one drops all fill.
    rank = spilu(
        (graph + size * eye_array(size)).tocsc(),
        drop_tol=1.0,
        fill_factor=1,
        permc_spec="MMD_AT_PLUS_A",
        diag_pivot_thresh=0,
        options={"SymmetricMode": True},
    ).perm_c
    return np.lexsort((rank, is_dense))


def _require_memory_for_fill(graph: csr_array, degree: Ints) -> None:
    """Raise `MemoryError` if the fill, estimated from two cheap orderings, cannot fit in memory.

    This runs first because minimum degree is slow where the fill is large.
    """
    max_block_size = int(np.sqrt(get_memory_limit() / _BYTES_PER_NONZERO) / _BLOCK_RATIO)
    if len(degree) > max_block_size:
        orders = reverse_cuthill_mckee(graph, symmetric_mode=True), degree.argsort(kind="stable")
        block_size = min(_find_dense_block_size(graph, order, max_block_size) for order in orders)
        require_memory(
            _BYTES_PER_NONZERO * (_BLOCK_RATIO * block_size) ** 2,
            "Factoring these constraints",
            "They couple too many variables together; split the problem or use fewer constraints.",
        )


def _find_dense_block_size(graph: csr_array, order: Ints, min_size: int) -> int:
    """Return the size of a dense block of the factor, searching above ``min_size``.

    Once a connected subgraph is eliminated, its neighbours form a clique.
    """
    block_size = 0
    for remaining_count in np.geomspace(min_size, len(order), 6)[1:-1].astype(int):
        eliminated, remaining = order[:-remaining_count], order[-remaining_count:]
        rows = graph[eliminated]
        count, component = connected_components(rows[:, eliminated], directed=False)
        neighbours = csr.build_selection_matrix(component, count).T.tocsr() @ rows[:, remaining]
        block_size = max(block_size, int(csr.count_row_nonzeros(neighbours).max()))
    return block_size
