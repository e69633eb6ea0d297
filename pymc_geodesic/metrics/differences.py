"""The second-derivative term of the nonlinear constraints' force, by finite differences.

The term is ``∇ sum(B * J(x))`` with B held constant. A kick may apply any function of the position,
so the truncation error changes only the acceptance rate, and not the invariant distribution.

The steps are fractions of ``c_i B_ij``, the metric's covariance of ``log c_i`` and ``x_j``. So they
depend on no unit, and are far shorter than the distance to any constraint.
"""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from pymc_geodesic.common.arrays import Bools, Floats, Ints
from pymc_geodesic.jit import Indices, Record, Vector, compiled
from pymc_geodesic.jit.calls import call_compiled
from pymc_geodesic.jit.loops import all_finite, clear, copy
from pymc_geodesic.linalg.csr import get_row_indices

_RELATIVE_STEP = 1e-6


class JacobianLayout(NamedTuple):
    """The location of J's nonzeros in a vector of derivatives, and the differences that they need.

    The nonzeros of one colour share one evaluation at a perturbed point. For the *inner* columns it
    is a vector-Jacobian product in those columns. For the *outer* columns, such as hyperparameters,
    it is all of J, which also gives the mixed derivatives.
    """

    pattern: csr_array
    sources: Ints
    """For each nonzero of `pattern`, its index among the derivatives."""
    length: int
    """The number of derivatives."""
    colours: Ints
    """For each nonzero. The outer colours come first. It is -1 if no difference is needed."""
    is_inner: Bools
    """For each column."""
    is_coloured_by_row: bool = False
    """Whether an inner colour is a set of rows. Any other colour is a set of columns."""

    @classmethod
    def for_piecewise_linear(cls, pattern: csr_array) -> JacobianLayout:
        """Return the layout of a J with no curvature, whose nonzeros are listed in order."""
        count, is_inner = pattern.nnz, np.ones(pattern.shape[1], bool)
        return cls(pattern, np.arange(count), count, np.full(count, -1), is_inner)


class CurvatureDifferences(Record):
    jacobian_address: int
    data: Vector

    # The fields of `JacobianLayout`:
    row_starts: Indices
    rows: Indices
    columns: Indices
    sources: Indices
    nonzeros_by_colour: Indices
    colour_starts: Indices
    outer_colour_count: int
    is_coloured_by_row: bool
    is_inner: Indices
    inner_columns: Indices

    # Workspace:
    column_steps: Vector
    argument: Vector
    """The perturbed x followed by the row weights of a product."""
    total_row_weights: Vector
    jacobian_result: Vector
    product_result: Vector

    @classmethod
    def build(cls, layout: JacobianLayout, data: Floats) -> CurvatureDifferences:
        pattern, colours, is_inner = layout.pattern, layout.colours, layout.is_inner
        row_count, column_count = pattern.shape
        order = np.argsort(colours, kind="stable")
        return cls(
            data=data,
            row_starts=pattern.indptr,
            rows=get_row_indices(pattern),
            columns=pattern.indices,
            sources=layout.sources,
            nonzeros_by_colour=order,
            colour_starts=np.searchsorted(colours[order], np.arange(colours.max(initial=-1) + 2)),
            outer_colour_count=colours[~is_inner[pattern.indices]].max(initial=-1) + 1,
            is_coloured_by_row=layout.is_coloured_by_row,
            is_inner=is_inner,
            inner_columns=np.flatnonzero(is_inner),
            column_steps=np.zeros(column_count),
            argument=np.zeros(column_count + row_count),
            total_row_weights=np.zeros(row_count),
            jacobian_result=np.zeros(row_count + layout.length),
            product_result=np.zeros(row_count + np.count_nonzero(is_inner)),
        )


@compiled
def compute_curvature(
    differences: CurvatureDifferences,
    x: Vector,
    slack: Vector,
    derivatives: Vector,
    weights: Vector,
    out: Vector,
) -> None:
    """Compute ``out = ∇ (weights @ derivatives)`` at ``x``, or zero where that is undefined."""
    clear(out)
    if len(differences.colour_starts) == 1:
        return
    rows, columns, sources = differences.rows, differences.columns, differences.sources
    steps = differences.column_steps
    clear(steps)
    for nonzero in range(len(rows)):
        step = _RELATIVE_STEP * abs(weights[sources[nonzero]] * slack[rows[nonzero]])
        steps[columns[nonzero]] = max(steps[columns[nonzero]], step)
    for j in range(len(x)):
        # The step that floating point actually takes.
        steps[j] = (x[j] + steps[j]) - x[j]
    is_defined = True
    if differences.outer_colour_count:
        is_defined = _add_outer_differences(differences, x, derivatives, weights, out)
    if differences.outer_colour_count < len(differences.colour_starts) - 1:
        is_defined &= _add_inner_differences(differences, x, slack, derivatives, weights, out)
    if not (is_defined and all_finite(out)):
        clear(out)


@compiled
def _add_outer_differences(
    differences: CurvatureDifferences, x: Vector, derivatives: Vector, weights: Vector, out: Vector
) -> bool:
    """Add every term with a derivative in an outer column. Return False if J is undefined."""
    rows, columns, sources = differences.rows, differences.columns, differences.sources
    starts, steps, result = (
        differences.colour_starts,
        differences.column_steps,
        differences.jacobian_result,
    )
    perturbed_x, perturbed = differences.argument[: len(x)], result[-len(derivatives) :]
    for colour in range(differences.outer_colour_count):
        nonzeros = differences.nonzeros_by_colour[starts[colour] : starts[colour + 1]]
        copy(x, perturbed_x)
        for nonzero in nonzeros:
            perturbed_x[columns[nonzero]] = x[columns[nonzero]] + steps[columns[nonzero]]
        if not call_compiled(differences.jacobian_address, perturbed_x, differences.data, result):
            return False
        for nonzero in nonzeros:
            row, step = rows[nonzero], steps[columns[nonzero]]
            if step == 0:
                continue
            total, mixed_weight = 0.0, weights[sources[nonzero]] / step
            for other in range(differences.row_starts[row], differences.row_starts[row + 1]):
                change = perturbed[sources[other]] - derivatives[sources[other]]
                total += weights[sources[other]] * change
                if differences.is_inner[columns[other]]:
                    out[columns[other]] += mixed_weight * change
            out[columns[nonzero]] += total / step
    return True


@compiled
def _add_inner_differences(
    differences: CurvatureDifferences,
    x: Vector,
    slack: Vector,
    derivatives: Vector,
    weights: Vector,
    out: Vector,
) -> bool:
    """Add the terms with both derivatives in inner columns. Return False if J is undefined.

    On each colour, B is the outer product of row weights w and a step v, which contributes
    ``w @ (J(x + v) - J(x))``.
    """
    rows, columns, sources = differences.rows, differences.columns, differences.sources
    starts, argument = differences.colour_starts, differences.argument
    result, total_row_weights = differences.product_result, differences.total_row_weights
    row_weights, product = argument[len(x) :], result[len(slack) :]
    clear(total_row_weights)
    for colour in range(differences.outer_colour_count, len(starts) - 1):
        copy(x, argument[: len(x)])
        clear(row_weights)
        for nonzero in differences.nonzeros_by_colour[starts[colour] : starts[colour + 1]]:
            row, column, weight = rows[nonzero], columns[nonzero], weights[sources[nonzero]]
            if differences.is_coloured_by_row:
                step = _RELATIVE_STEP * (slack[row] * weight)
                row_weights[row] = 1 / (_RELATIVE_STEP * slack[row])
            else:
                step = differences.column_steps[column]
                row_weights[row] = weight / step if step else 0.0
            argument[column] = x[column] + step
        if not call_compiled(differences.jacobian_address, argument, differences.data, result):
            return False
        for index in range(len(product)):
            out[differences.inner_columns[index]] += product[index]
        for index in range(len(row_weights)):
            total_row_weights[index] += row_weights[index]
    for nonzero in differences.nonzeros_by_colour[starts[differences.outer_colour_count] :]:
        out[columns[nonzero]] -= total_row_weights[rows[nonzero]] * derivatives[sources[nonzero]]
    return True
