"""Bound propagation, which finds the limits that other limits imply through single rows."""

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components

from pymc_geodesic.common.arrays import Bools, Floats, Ints
from pymc_geodesic.linalg import csr
from pymc_geodesic.linalg.roundoff import ZERO_TOLERANCE
from pymc_geodesic.presolve.constraints import Constraints
from pymc_geodesic.presolve.system import INWARD, System

type _ImpliedBounds = tuple[Ints, Floats, Floats]

_MAX_PROPAGATIONS = 25
_MARGIN = 1e-9
"""A limit is unreachable if the implied one is tighter by this fraction of its absolute value."""
_MAX_EDGES = 20
"""The graph of implications may have this many edges for each nonzero of the matrix."""


class _Implications:
    """Each row as the equation ``row @ z - activity = 0``, once with each sign.

    The limit with index ``side * quantity_count + quantity`` is stored as a lower bound on
    ``INWARD[side] * quantity``. In each signed sum, the lower bounds of all terms but one give an
    upper bound on the remaining term.
    """

    def __init__(self, system: System) -> None:
        n, m, matrix = system.n, system.m, system.matrix
        rows = np.concatenate([csr.get_row_indices(matrix), np.arange(m)])
        quantity = np.concatenate([matrix.indices, n + np.arange(m)])
        weight = np.concatenate([matrix.data, -np.ones(m)])
        positive, negative = quantity + (n + m) * (weight < 0), quantity + (n + m) * (weight > 0)
        self.sum_count = 2 * m
        self.sums = np.concatenate([rows, m + rows])
        self.weight = np.tile(np.abs(weight), 2)
        self.source_limits = np.concatenate([positive, negative])
        self.target_limits = np.concatenate([negative, positive])

    def propagate_bounds(self, known: Floats) -> _ImpliedBounds:
        """Return the terms for which ``known`` implies a finite bound, it, and its round-off."""
        terms = self.weight * known[self.source_limits]
        is_infinite = np.isinf(terms)
        terms[is_infinite] = 0.0
        other_infinite_counts = (
            csr.sum_by_group(self.sums, is_infinite, self.sum_count)[self.sums] - is_infinite
        )
        useful = (other_infinite_counts == 0).nonzero()[0]
        sums, weight = self.sums[useful], self.weight[useful]
        if not len(useful):
            return useful, weight, weight
        magnitude = np.abs(terms)
        is_dominant = (
            magnitude > 0.75 * csr.sum_by_group(self.sums, magnitude, self.sum_count)[self.sums]
        )

        def subtract_from_total(values: Floats) -> Floats:
            return csr.sum_by_group(self.sums, values, self.sum_count)[sums] - values[useful]

        def sum_other_terms(values: Floats) -> Floats:
            # Subtracting a dominant term from the total would lose the rest.
            return subtract_from_total(values * is_dominant) + subtract_from_total(
                values * ~is_dominant
            )

        round_off = ZERO_TOLERANCE * sum_other_terms(magnitude) / weight
        return useful, sum_other_terms(terms) / weight, round_off


def find_implied_limits(system: System, *, keep_attained_bounds: bool) -> Bools:
    """Return a mask of the limits of a feasible ``system`` that can all be dropped together."""
    implications = _Implications(system)
    optional = system.has_limit
    lower_bounds = (INWARD * system.limits).ravel()
    implied = implications.propagate_bounds(lower_bounds)
    # Limits that are never attained can all be dropped, whichever of the others remain.
    redundant = optional & _find_unattained(implications, lower_bounds, implied).reshape(2, -1)
    optional &= ~redundant
    optional[:, : system.n] &= not keep_attained_bounds
    return redundant | _find_acyclic_implied(
        implications, lower_bounds, optional.ravel(), implied
    ).reshape(2, -1)


def compute_implied_bounds(constraints: Constraints) -> Floats:
    """Return the variables' lower and upper bounds, in two rows.

    Where a stated bound is infinite, it is replaced by one that propagation implies, if any.
    """
    system = System.from_constraints(constraints)
    implications, known = _Implications(system), (INWARD * system.limits).ravel()
    while True:
        terms, values, _ = implications.propagate_bounds(known)
        new = csr.max_by_group(implications.target_limits[terms], values, len(known), -np.inf)
        if not (is_found := np.isinf(known) & np.isfinite(new)).any():
            return (INWARD * known.reshape(2, -1))[:, : system.n]
        known[is_found] = new[is_found]


def _find_unattained(
    implications: _Implications, lower_bounds: Floats, implied: _ImpliedBounds
) -> Bools:
    """Return a mask of the limits that are strictly looser than the propagated bounds."""
    known = lower_bounds
    for _ in range(_MAX_PROPAGATIONS):
        terms, values, round_off = implied
        new = csr.max_by_group(
            implications.target_limits[terms], values - round_off, len(known), -np.inf
        )
        improved = (new > known).nonzero()[0]
        progress = new[improved] - known[improved] > 0.02 * np.abs(new[improved])
        known = np.maximum(known, new)
        if not progress.any():
            break
        implied = implications.propagate_bounds(known)
    with np.errstate(invalid="ignore"):
        return known - lower_bounds > _MARGIN * np.abs(lower_bounds)


def _find_acyclic_implied(
    implications: _Implications, lower_bounds: Floats, optional: Bools, implied: _ImpliedBounds
) -> Bools:
    """Return a mask of the ``optional`` limits that one row implies, except those in cycles."""
    count = len(lower_bounds)
    terms, values, round_off = implied
    targets = implications.target_limits[terms]
    terms = terms[optional[targets] & (values + round_off >= lower_bounds[targets])]
    candidate = np.zeros(count, dtype=bool)
    candidate[implications.target_limits[terms]] = True
    if not len(terms):
        return candidate
    uses_candidate = candidate[implications.source_limits]
    dependency_counts = csr.sum_by_group(implications.sums, uses_candidate, implications.sum_count)
    terms = terms[
        csr.argmin_by_group(
            implications.target_limits[terms], dependency_counts[implications.sums[terms]]
        )
    ]
    if dependency_counts[implications.sums[terms]].sum() > _MAX_EDGES * len(uses_candidate):
        terms = terms[dependency_counts[implications.sums[terms]] <= _MAX_EDGES]
    targets = implications.target_limits[terms]

    shape = (implications.sum_count, count)
    dependencies = csr_array(
        (
            np.ones(uses_candidate.sum()),
            (implications.sums[uses_candidate], implications.source_limits[uses_candidate]),
        ),
        shape=shape,
    )
    owner, nonzeros = csr.locate_row_nonzeros(dependencies, implications.sums[terms])
    other = dependencies.indices[nonzeros] != implications.source_limits[terms][owner]
    edges = targets[owner[other]], dependencies.indices[nonzeros[other]]
    graph = csr.build_from_sorted(*edges, np.ones(other.sum()), (count, count))
    _, component = connected_components(graph, connection="strong")
    redundant = np.zeros(count, dtype=bool)
    redundant[targets] = np.bincount(component)[component[targets]] == 1
    return redundant
