"""The reductions that examine one or two rows at a time."""

import numpy as np

from pymc_geodesic.common.errors import InfeasibleError
from pymc_geodesic.linalg import csr
from pymc_geodesic.linalg.roundoff import FEASIBILITY_TOLERANCE, ZERO_TOLERANCE
from pymc_geodesic.presolve.substitution import aggregate_doubletons, remove_fixed_variables
from pymc_geodesic.presolve.system import INWARD, System

_MAX_ROUNDS = 60
"""A chain of deductions takes one round for each step. Later stages complete a longer one."""


def simplify_system(system: System, *, substitute: bool) -> None:
    """Apply the reductions until none changes ``system``."""
    for _ in range(_MAX_ROUNDS):
        _convert_singleton_rows(system)
        if not (
            remove_fixed_variables(system)
            or _fix_forcing_rows(system)
            or aggregate_doubletons(system, homogeneous_only=not substitute)
            or _merge_parallel_rows(system)
        ):
            return
    remove_fixed_variables(system)
    _convert_singleton_rows(system)


def _convert_singleton_rows(system: System) -> None:
    """Convert singleton rows to bounds, and drop empty rows and rows without limits."""
    n, matrix = system.n, system.matrix
    lengths = csr.count_row_nonzeros(matrix)
    limits, magnitudes = system.limits[:, n:], system.magnitudes[:, n:]
    is_empty = lengths == 0
    if (INWARD * limits[:, is_empty] > FEASIBILITY_TOLERANCE * magnitudes[:, is_empty]).any():
        raise InfeasibleError
    singletons = (lengths == 1).nonzero()[0]
    if len(singletons):
        nonzeros = matrix.indptr[singletons]
        columns, weights = matrix.indices[nonzeros], matrix.data[nonzeros]
        system.tighten_limits(columns, limits[:, singletons], magnitudes[:, singletons], weights)
    system.drop_rows(((lengths < 2) | np.isinf(limits).all(axis=0)).nonzero()[0])
    system.fix_equal_limits()


def _fix_forcing_rows(system: System) -> bool:
    """Fix the variables of forcing rows, which hold only with every variable at a bound."""
    n, matrix = system.n, system.matrix
    rows, columns = csr.get_row_indices(matrix), matrix.indices
    for side in (0, 1):
        bound_side = np.where(matrix.data > 0, 1 - side, side)
        extreme_activity = csr.sum_rows(matrix, matrix.data * system.limits[bound_side, columns])
        magnitude = csr.sum_rows(
            matrix, np.abs(matrix.data) * system.magnitudes[bound_side, columns]
        )
        magnitude += system.magnitudes[side, n:]
        slack = INWARD[side] * (extreme_activity - system.limits[side, n:])
        if (slack < -FEASIBILITY_TOLERANCE * magnitude).any():
            raise InfeasibleError
        is_forced = (slack <= ZERO_TOLERANCE * magnitude)[rows]
        if is_forced.any():
            system.fix_at_limit(bound_side[is_forced], columns[is_forced])
            return True
    return False


def _merge_parallel_rows(system: System) -> bool:
    """Merge the limits of rows that are multiples of each other into one of those rows."""
    n, m, matrix = system.n, system.m, system.matrix
    if m < 2:
        return False
    rows, lengths = csr.get_row_indices(matrix), csr.count_row_nonzeros(matrix)
    leading = matrix.data[matrix.indptr[:-1]]
    normalized = matrix.data / leading[rows]
    # With the logarithm, every nonzero affects the hash, whatever its units.
    hash_terms = np.log(np.abs(normalized)) + np.sign(normalized) * np.pi + 1
    order = csr.sum_by_group(rows, hash_terms * np.sin(matrix.indices + 1.0), m).argsort()
    first, second = order[:-1], order[1:]
    is_parallel = lengths[first] == lengths[second]
    owner, left = csr.locate_row_nonzeros(matrix, first[is_parallel])
    right = left + (matrix.indptr[second] - matrix.indptr[first])[is_parallel][owner]
    differs = matrix.indices[left] != matrix.indices[right]
    differs |= np.abs(normalized[left] - normalized[right]) > ZERO_TOLERANCE * np.abs(
        normalized[left]
    )
    is_parallel[is_parallel] = csr.sum_by_group(owner, differs, is_parallel.sum()) == 0
    if not is_parallel.any():
        return False
    run_start = np.maximum.accumulate(np.where(is_parallel, 0, np.arange(1, m)))
    copies, originals = second[is_parallel], order[run_start[is_parallel]]
    limits, magnitudes = system.limits[:, n + copies], system.magnitudes[:, n + copies]
    system.tighten_limits(n + originals, limits, magnitudes, leading[copies] / leading[originals])
    system.drop_rows(copies)
    return True
