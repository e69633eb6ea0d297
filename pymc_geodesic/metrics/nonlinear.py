"""Nonlinear constraints ``c(x) > 0``. Each adds a position-dependent rank-one term to the metric.

With the Jacobian J and the scaled Jacobian ``Ĵ = diag(1 / c) J``, the terms sum to ``Ĵᵀ Ĵ``. For
linear constraints, that equals the Hessian of the logarithmic barrier.

A matrix inequality has one slack but many rows of Ĵ, which `matrix` computes. The rows are ordered
as the scalar constraints, the slack of each matrix, and then the other rows of each matrix.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from pymc_geodesic.common.arrays import Floats
from pymc_geodesic.jit import Indices, Matrix, Record, Vector, blas, compiled, inlined
from pymc_geodesic.jit.calls import call_compiled, get_function_address
from pymc_geodesic.jit.loops import (
    SparseOperator,
    SparseRows,
    add_product,
    add_row_combination,
    all_finite,
    clear,
    copy,
    multiply_rows,
)
from pymc_geodesic.linalg.csr import PatternProduct, build_pattern_product, get_row_indices
from pymc_geodesic.metrics.coordinates import BarrierCoordinates
from pymc_geodesic.metrics.differences import (
    CurvatureDifferences,
    JacobianLayout,
    compute_curvature,
)
from pymc_geodesic.metrics.matrix import (
    MatrixBarrier,
    MatrixInequality,
    add_matrix_force,
    compute_least_eigenvalue,
    is_definite,
    linearize_matrix,
    list_row_owners,
    stack_row_patterns,
)
from pymc_geodesic.metrics.postsolve import PostsolveMap, postsolve_position

_MAX_SPARSE_DENSITY = 0.5
"""A Jacobian with a larger fraction of nonzeros is stored as a dense matrix."""
_VACUOUS_SLACK = 1e300
"""The slack of a vacuous constraint: one with an infinite bound, or one that reads ``0 >= 0``."""


@dataclass(frozen=True)
class ConstraintFunctions:
    """Numba functions of ``(argument, data)`` that evaluate nonlinear constraints."""

    slacks: Any
    """Maps x to c."""
    jacobian: Any
    """Maps x to c followed by the derivatives. If x is followed by a weight for each row, their
    product with the inner columns of J replaces the derivatives. Only inner colours need that."""
    data: Floats
    names: Sequence[str]
    layout: JacobianLayout
    is_nonsmooth: bool = False
    """Whether J has a discontinuity, as that of an absolute value does."""
    matrices: Sequence[MatrixInequality] = ()
    """They have the last of `names`, and no part in the functions above or in `layout`."""

    @classmethod
    def build_empty(cls, variable_count: int) -> ConstraintFunctions:
        layout = JacobianLayout.for_piecewise_linear(csr_array((0, variable_count)))
        return cls(None, None, np.zeros(0), [], layout)

    def select_matrices(self) -> ConstraintFunctions | None:
        """Return the matrix inequalities alone, or None if there are none."""
        if not self.matrices:
            return None
        empty = self.build_empty(self.layout.pattern.shape[1])
        return replace(empty, names=self.names[-len(self.matrices) :], matrices=self.matrices)

    @property
    def pattern(self) -> csr_array:
        """The sparsity pattern in x of all the rows of Ĵ."""
        return stack_row_patterns(self.layout.pattern, self.matrices)


def build_jacobian_product(space: BarrierCoordinates, pattern: csr_array) -> PatternProduct:
    """Build the map from the nonzeros of J to those of the Jacobian with respect to the position.

    A nearly dense result is made dense, so that BLAS can multiply it.
    """
    product = build_pattern_product(pattern, space.postsolve_map)
    rows = product.pattern
    if rows.nnz <= _MAX_SPARSE_DENSITY * rows.shape[0] * space.size:
        return product
    targets = (get_row_indices(rows) * space.size + rows.indices)[product.targets]
    return product._replace(pattern=csr_array(np.ones(rows.shape)), targets=targets)


class NonlinearConstraints(Record):
    slacks_address: int
    jacobian_address: int
    data: Vector
    postsolve_map: PostsolveMap
    derivative_map: SparseOperator
    """The map from the derivatives in x to those in the position, on the pattern of `rows`."""
    differences: CurvatureDifferences
    shift: Vector
    """An offset for each slack. It is zero unless constraints are relaxed, as in initialisation."""
    weight: float
    """The barrier weight of every scalar constraint. It is 1 except during Newton ascent."""
    scalar_count: int
    matrices: tuple[MatrixBarrier, ...]
    row_owners: Indices
    """For each row of Ĵ, the index of its constraint."""

    # Values at the last linearised position:
    slack: Vector
    rows: SparseRows
    """``sqrt(weight) Ĵ``."""
    dense_rows: Matrix
    """A view of the values of `rows` if their pattern is dense, and otherwise empty."""
    responses: Vector
    """``Ĵ P`` on the pattern of `rows`."""
    leverage: Vector
    """For each constraint. That of a matrix is divided by its weight."""
    force: Vector
    """The contribution of these constraints to ``-∇ ½ log det G``."""

    # Workspace:
    argument: Vector
    """x followed by the weights of the derivatives."""
    result: Vector
    """c followed by the derivatives."""
    x_gradient: Vector
    row_coefficients: Vector

    @classmethod
    def build(
        cls,
        space: BarrierCoordinates,
        postsolve_map: PostsolveMap,
        functions: ConstraintFunctions | None,
    ) -> NonlinearConstraints:
        """Compile ``functions`` and allocate their state. None gives an empty set."""
        x = space.postsolved_centre
        functions = functions or ConstraintFunctions.build_empty(len(x))
        pattern, sources, derivative_count, *_ = functions.layout
        product, count = build_jacobian_product(space, functions.pattern), pattern.shape[0]
        rows, owners = (
            SparseRows.from_csr(product.pattern),
            list_row_owners(count, functions.matrices),
        )
        is_dense, is_scalar = (
            product.pattern.nnz == len(owners) * space.size,
            product.sources < pattern.nnz,
        )
        nonlinear = cls(
            data=functions.data,
            postsolve_map=postsolve_map,
            derivative_map=SparseOperator.from_coo(
                product.targets[is_scalar],
                sources[product.sources[is_scalar]],
                product.factors[is_scalar],
            ),
            differences=CurvatureDifferences.build(functions.layout, functions.data),
            shift=np.zeros(len(functions.names)),
            weight=1,
            scalar_count=count,
            matrices=[
                MatrixBarrier.build(space, matrix, rows, np.flatnonzero(owners == index))
                for index, matrix in enumerate(functions.matrices, count)
            ],
            row_owners=owners,
            row_coefficients=np.zeros(len(owners)),
            slack=np.zeros(len(functions.names)),
            rows=rows,
            dense_rows=rows.values.reshape(len(owners), space.size)
            if is_dense
            else np.zeros((0, 0)),
            responses=np.zeros(product.pattern.nnz),
            leverage=np.zeros(len(functions.names)),
            force=np.zeros(space.size),
            argument=np.concatenate([x, np.zeros(derivative_count)]),
            result=np.zeros(count + derivative_count),
            x_gradient=np.zeros(len(x)),
        )
        if count:
            data = functions.data
            nonlinear.slacks_address = get_function_address(functions.slacks, x, data, count)
            nonlinear.jacobian_address = get_function_address(
                functions.jacobian, x, data, count + derivative_count
            )
            nonlinear.differences.jacobian_address = nonlinear.jacobian_address
        return nonlinear

    def evaluate_slacks(self, position: Floats) -> Floats:
        """Return `evaluate_nonlinear_slacks` at ``position`` in a new array, which may be empty."""
        slack = np.zeros(len(self.slack))
        if len(slack):
            evaluate_nonlinear_slacks(self, position, slack)
        return slack

    def get_weights(self) -> Floats:
        """Return the barrier weight of each constraint."""
        scalar_weights = np.full(self.scalar_count, self.weight)
        return np.append(scalar_weights, [matrix.weight for matrix in self.matrices])

    def get_metric_rows(self) -> csr_array:
        """Return a copy of `rows`."""
        rows, shape = self.rows, (len(self.row_owners), len(self.force))
        return csr_array((rows.values.copy(), rows.columns, rows.starts), shape)

    def get_scaled_jacobian(self) -> csr_array:
        """Return the gradients of the log-slacks at the last linearised position."""
        rows, starts = self.rows, self.rows.starts[: len(self.slack) + 1]
        values = rows.values[: starts[-1]] / np.repeat(np.sqrt(self.get_weights()), np.diff(starts))
        shape = len(self.slack), len(self.force)
        return csr_array((values, rows.columns[: starts[-1]], starts), shape)


@compiled
def multiply_jacobian(nonlinear: NonlinearConstraints, displacement: Vector, out: Vector) -> None:
    """Compute ``out = Ĵ displacement``."""
    if len(nonlinear.dense_rows):
        blas.multiply(nonlinear.dense_rows, displacement, out)
    else:
        multiply_rows(nonlinear.rows, displacement, out)


@compiled
def add_transposed_jacobian_product(
    nonlinear: NonlinearConstraints, scale: float, coefficients: Vector, out: Vector
) -> None:
    """Compute ``out += scale * Ĵᵀ coefficients``."""
    if len(nonlinear.dense_rows):
        blas.add_combination(scale, coefficients, nonlinear.dense_rows, out)
    else:
        add_row_combination(scale, coefficients, nonlinear.rows, out)


@compiled
def add_scalar_rows(nonlinear: NonlinearConstraints, coefficients: Vector, out: Vector) -> None:
    """Add to ``out`` a combination of the rows of Ĵ that belong to scalar constraints."""
    copy(coefficients, nonlinear.row_coefficients[: nonlinear.scalar_count])
    add_transposed_jacobian_product(nonlinear, 1.0, nonlinear.row_coefficients, out)


@compiled
def evaluate_nonlinear_slacks(
    nonlinear: NonlinearConstraints, position: Vector, out: Vector
) -> None:
    """Write the shifted slacks at ``position``. They may be negative, and are NaN if undefined."""
    count, matrices = nonlinear.scalar_count, nonlinear.matrices
    if count:
        evaluate_scalar_slacks(nonlinear, position, out[:count])
    for j in range(len(matrices)):
        slack = compute_least_eigenvalue(matrices[j].affine, position, nonlinear.shift[count + j])
        out[count + j] = _VACUOUS_SLACK if slack > _VACUOUS_SLACK else slack


@compiled
def evaluate_scalar_slacks(nonlinear: NonlinearConstraints, position: Vector, out: Vector) -> None:
    x = nonlinear.argument[: len(nonlinear.x_gradient)]
    postsolve_position(nonlinear.postsolve_map, position, x)
    is_defined = call_compiled(nonlinear.slacks_address, x, nonlinear.data, out)
    for j in range(len(out)):
        out[j] = _shift_slack(nonlinear, j, out[j]) if is_defined else np.nan


@compiled
def is_strictly_feasible(nonlinear: NonlinearConstraints, position: Vector) -> bool:
    """Return whether every slack is positive at ``position``.

    This overwrites ``nonlinear.slack``, so it is only for constraints that are not in the metric.
    """
    slack, count, matrices = nonlinear.slack, nonlinear.scalar_count, nonlinear.matrices
    positive_count = 0
    if count:
        evaluate_scalar_slacks(nonlinear, position, slack[:count])
    for j in range(count):
        positive_count += slack[j] > 0
    for j in range(len(matrices)):
        positive_count += is_definite(matrices[j].affine, position, nonlinear.shift[count + j])
    return positive_count == len(slack)


@inlined
def _shift_slack(nonlinear: NonlinearConstraints, index: int, slack: float) -> float:
    shifted = slack + nonlinear.shift[index]
    return _VACUOUS_SLACK if slack == 0 or shifted > _VACUOUS_SLACK else shifted


@compiled
def linearize_constraints(nonlinear: NonlinearConstraints, position: Vector) -> bool:
    """Update the slacks and Ĵ. Return False if ``position`` is not strictly feasible."""
    count, matrices = nonlinear.scalar_count, nonlinear.matrices
    if count and not _linearize_scalar_constraints(nonlinear, position):
        return False
    for j in range(len(matrices)):
        shift = nonlinear.shift[count + j]
        slack = linearize_matrix(matrices[j], position, shift, nonlinear.rows.values)
        if not slack > 0:
            return False
        nonlinear.slack[count + j] = min(slack, _VACUOUS_SLACK)
    return True


@compiled
def _linearize_scalar_constraints(nonlinear: NonlinearConstraints, position: Vector) -> bool:
    count, result = nonlinear.scalar_count, nonlinear.result
    x, sqrt_weight = nonlinear.argument[: len(nonlinear.x_gradient)], np.sqrt(nonlinear.weight)
    starts, values = nonlinear.rows.starts, nonlinear.rows.values
    postsolve_position(nonlinear.postsolve_map, position, x)
    if not call_compiled(nonlinear.jacobian_address, x, nonlinear.data, result):
        return False
    clear(values)
    add_product(nonlinear.derivative_map.matrix, result[count:], values)
    for j in range(count):
        nonlinear.slack[j] = slack = _shift_slack(nonlinear, j, result[j])
        if not slack > 0:
            return False
        scale = sqrt_weight / slack
        for nonzero in range(starts[j], starts[j + 1]):
            if result[j] == 0 and values[nonzero] != 0:
                return False
            values[nonzero] = values[nonzero] * scale if slack < _VACUOUS_SLACK else 0.0
    return True


@compiled
def compute_nonlinear_force(nonlinear: NonlinearConstraints) -> bool:
    """Update the leverages and the force, overwriting ``nonlinear.responses``.

    Return False if the force is not finite.
    """
    force, count, matrices = nonlinear.force, nonlinear.scalar_count, nonlinear.matrices
    clear(force)
    if count:
        _add_scalar_force(nonlinear)
    for j in range(len(matrices)):
        nonlinear.leverage[count + j] = add_matrix_force(
            matrices[j], nonlinear.rows.values, nonlinear.responses, force
        )
    return all_finite(force)


@compiled
def _add_scalar_force(nonlinear: NonlinearConstraints) -> None:
    """Add ``Ĵᵀ σ - ∇ sum(B * J(x))``, with leverages σ and with ``B = diag(1 / c) Ĵ P`` fixed."""
    force, x_gradient, responses = nonlinear.force, nonlinear.x_gradient, nonlinear.responses
    starts, values = nonlinear.rows.starts, nonlinear.rows.values
    x, weights = nonlinear.argument[: len(x_gradient)], nonlinear.argument[len(x_gradient) :]
    count = nonlinear.scalar_count
    for j in range(count):
        leverage, scale = 0.0, -1 / nonlinear.slack[j]
        for nonzero in range(starts[j], starts[j + 1]):
            leverage += values[nonzero] * responses[nonzero]
            responses[nonzero] *= scale
        nonlinear.leverage[j] = leverage
    clear(weights)
    add_product(nonlinear.derivative_map.transposed, responses, weights)
    slack, derivatives = nonlinear.slack[:count], nonlinear.result[count:]
    compute_curvature(nonlinear.differences, x, slack, derivatives, weights, x_gradient)
    add_scalar_rows(nonlinear, nonlinear.leverage, force)
    add_product(nonlinear.postsolve_map.linear.transposed, x_gradient, force)
