"""Check points against the constraints as the user stated them. Every draw passes this check."""

import numpy as np
from scipy.sparse import csr_array, vstack

from pymc_geodesic.common.arrays import Floats, Ints
from pymc_geodesic.jit import (
    Indices,
    Matrix,
    Record,
    Vector,
    compiled,
    compiled_with_runtime,
    fused_multiply_add,
    inlined,
)
from pymc_geodesic.jit.loops import SparseRows
from pymc_geodesic.linalg import csr
from pymc_geodesic.linalg.roundoff import FEASIBILITY_TOLERANCE, ZERO_TOLERANCE
from pymc_geodesic.presolve import Constraints, Reduced

RTOL = 1e-9
_MAX_BATCH_SIZE, _MAX_BATCH_ELEMENTS = 32, 200_000
"""Points are checked in batches, so that the loops vectorise and the data fit in the CPU cache."""


class _Limits(Record):
    """The stated linear constraints, and the data that determine their tolerances."""

    lb: Vector
    ub: Vector
    rows: SparseRows
    row_lower: Vector
    row_upper: Vector
    scale: Vector
    rtol: float
    roundoff: float
    row_roundoff: float
    """Rows that presolve found dependent agree with the others only to the input's precision."""
    remainders: SparseRows
    """The difference between each row and the combination of the other rows that replaces it."""
    postsolve_rows: SparseRows
    """With `offset`, the terms from which the postsolve map computes each variable."""
    offset: Vector
    block_labels: Indices
    """The connected component of each variable. Round-off propagates within a component."""
    block_count: int


class Feasibility:
    """A membership test for `constraints`, whose presolved form is `reduced`.

    The tolerance of a variable is `rtol` times the smaller of its magnitude and its scale in the
    set, plus the round-off of the terms from which it is computed.
    """

    def __init__(self, constraints: Constraints, reduced: Reduced, rtol: float = RTOL) -> None:
        self._constraints = constraints
        b_ub, b_eq, variable_count = constraints.b_ub, constraints.b_eq, len(constraints.lb)
        rows = vstack([constraints.A_ub, constraints.A_eq], format="csr")
        block_count, block_labels = csr.label_blocks(rows)
        remainders = csr_array((rows.shape[0], variable_count + 1))
        if reduced.remainders is not None:
            remainders = vstack([remainders[: len(b_ub)], reduced.remainders], format="csr")
        margin = np.abs(remainders[:, [-1]].toarray().ravel())
        self._limits = _Limits(
            lb=constraints.lb,
            ub=constraints.ub,
            rows=SparseRows.from_csr(rows),
            row_lower=np.concatenate([np.full(len(b_ub), -np.inf), b_eq]) - margin,
            row_upper=np.concatenate([b_ub, b_eq]) + margin,
            remainders=SparseRows.from_csr(remainders[:, :-1]),
            scale=abs(reduced.postsolve_map) @ reduced.scale,
            rtol=rtol,
            roundoff=min(rtol, FEASIBILITY_TOLERANCE),
            postsolve_rows=SparseRows.from_csr(reduced.postsolve_map @ reduced.restriction),
            offset=reduced.offset,
            row_roundoff=constraints.rank_tolerance,
            block_labels=block_labels[:variable_count],
            block_count=block_count,
        )

    def find_violations(self, points: Floats) -> Ints:
        """Return the index of the first constraint that each row of `points` violates, or -1.

        The bounds are indexed first, then the rows, and then the caps.
        """
        limits, violations = self._limits, np.full(len(points), -1, dtype=np.int64)
        batch_size = min(max(_MAX_BATCH_ELEMENTS // max(points.shape[1], 1), 1), _MAX_BATCH_SIZE)
        _find_linear_violations(limits, points, batch_size, violations)
        if caps := self._constraints.caps:
            tolerance = limits.rtol * (np.abs(points) @ (abs(caps.linear) + caps.absolute).T)
            is_violated = caps.compute_slacks(points) < -tolerance
            cap_index = len(limits.lb) + len(limits.row_lower) + is_violated.argmax(axis=1)
            violations = np.where((violations < 0) & is_violated.any(axis=1), cap_index, violations)
        return violations

    def require_feasible(self, draws: Floats) -> None:
        """Raise `FloatingPointError` if any row of `draws` is infeasible."""
        violations = self.find_violations(draws)
        if not len(violations) or (index := violations.max()) < 0:
            return
        constraints, limits, x = self._constraints, self._limits, draws[violations.argmax()]
        values = np.concatenate([x, constraints.A_ub @ x, constraints.A_eq @ x])
        lower, upper = np.r_[limits.lb, limits.row_lower], np.r_[limits.ub, limits.row_upper]
        names = [f"the bounds of {name}" for name in constraints.names]
        names += [*constraints.ub_names, *constraints.eq_names]
        excesses = np.maximum(lower - values, values - upper)
        if caps := constraints.caps:
            names, excesses = (
                [*names, *caps.names],
                np.r_[excesses, -caps.compute_slacks(x[None])[0]],
            )
        raise FloatingPointError(
            f"A draw violates {names[index]} by {excesses[index]:.3g}, which exceeds round-off, so "
            "the draws are unreliable. The set or the posterior is probably too thin for double "
            "precision: subtract large offsets, and state intended equalities as equalities."
        )


@compiled_with_runtime
def _find_linear_violations(
    limits: _Limits, points: Matrix, batch_size: int, violations: Ints
) -> None:
    for start in range(0, len(points), batch_size):
        count = min(batch_size, len(points) - start)
        x, sums = np.empty((points.shape[1], count)), np.empty((2, count))
        for k in range(count):
            for j in range(len(x)):
                x[j, k] = points[start + k, j]
        if _exceeds_least_tolerance(limits, x, sums[0], sums[1]):
            errors, block_max = np.empty(x.shape), np.zeros((limits.block_count, count))
            _check_batch(limits, x, errors, block_max, sums[0], sums[1], violations[start:])


@compiled
def _exceeds_least_tolerance(limits: _Limits, x: Matrix, value: Vector, magnitude: Vector) -> bool:
    """Test the columns of `x` with only the cheapest term of the tolerances of `_check_batch`."""
    roundoff, points, violation_count = limits.roundoff, range(x.shape[1]), 0
    for j in range(len(x)):
        lower, upper, values = limits.lb[j], limits.ub[j], x[j]
        for k in points:
            violation_count += not _is_within(lower, upper, values[k], roundoff * abs(values[k]))
    for row in range(len(limits.row_lower)):
        _multiply_row_with_magnitudes(limits.rows, row, x, x, value, magnitude)
        lower, upper = limits.row_lower[row], limits.row_upper[row]
        for k in points:
            violation_count += not _is_within(lower, upper, value[k], roundoff * magnitude[k])
    return violation_count > 0


@compiled
def _check_batch(
    limits: _Limits,
    x: Matrix,
    errors: Matrix,
    block_max: Matrix,
    value: Vector,
    tolerance: Vector,
    violations: Ints,
) -> None:
    """Record in `violations` the first constraint that each column of `x` violates.

    `errors`, `block_max`, `value` and `tolerance` are workspace.
    """
    labels, points = limits.block_labels, range(x.shape[1])
    rtol, roundoff = limits.rtol, limits.roundoff
    for j in range(len(x)):
        for k in points:
            block_max[labels[j], k] = max(block_max[labels[j], k], abs(x[j, k]))
    for j in range(len(x)):
        _multiply_row_with_magnitudes(limits.postsolve_rows, j, x, x, value, tolerance)
        max_error, offset = rtol * limits.scale[j], abs(limits.offset[j])
        block_magnitude = block_max[labels[j]]
        for k in points:
            error = min(rtol * abs(x[j, k]) + ZERO_TOLERANCE * block_magnitude[k], max_error)
            error += roundoff * abs(x[j, k])
            tolerance[k] = error + min(roundoff, ZERO_TOLERANCE) * (offset + tolerance[k])
            errors[j, k] = tolerance[k] + limits.row_roundoff * abs(x[j, k])
        _record_violations(j, limits.lb[j], limits.ub[j], x[j], tolerance, violations)
    remainders = limits.remainders
    for row in range(len(limits.row_lower)):
        _multiply_row_with_magnitudes(limits.rows, row, x, errors, value, tolerance)
        for nonzero in range(remainders.starts[row], remainders.starts[row + 1]):
            for k in points:
                tolerance[k] += abs(remainders.values[nonzero] * x[remainders.columns[nonzero], k])
        lower, upper = limits.row_lower[row], limits.row_upper[row]
        _record_violations(len(x) + row, lower, upper, value, tolerance, violations)


@inlined
def _multiply_row_with_magnitudes(
    matrix: SparseRows, row: int, x: Matrix, scales: Matrix, value: Vector, magnitude: Vector
) -> None:
    """Set ``value = matrix[row] @ x`` and ``magnitude = abs(matrix[row]) @ abs(scales)``."""
    for k in range(len(value)):
        value[k] = magnitude[k] = 0.0
    for nonzero in range(matrix.starts[row], matrix.starts[row + 1]):
        coefficient, j = matrix.values[nonzero], matrix.columns[nonzero]
        for k in range(len(value)):
            value[k] = fused_multiply_add(coefficient, x[j, k], value[k])
            magnitude[k] += abs(coefficient * scales[j, k])


@inlined
def _record_violations(
    index: int, lower: float, upper: float, value: Vector, tolerance: Vector, violations: Ints
) -> None:
    """Write `index` to the unset `violations` where `value` is out of bounds or not finite."""
    for k in range(len(value)):
        is_feasible = _is_within(lower, upper, value[k], tolerance[k])
        violations[k] = violations[k] if is_feasible | (violations[k] >= 0) else index


@inlined
def _is_within(lower: float, upper: float, value: float, tolerance: float) -> bool:
    return (lower - tolerance <= value) & (value <= upper + tolerance) & (abs(value) < np.inf)
