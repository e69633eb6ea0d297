"""Upper bounds on sums of absolute values, as nonlinear constraints that need no graph."""

import numpy as np

from pymc_geodesic.common.arrays import Floats
from pymc_geodesic.jit import compiled_with_runtime
from pymc_geodesic.linalg.csr import get_row_indices
from pymc_geodesic.metrics.differences import JacobianLayout
from pymc_geodesic.metrics.nonlinear import ConstraintFunctions
from pymc_geodesic.presolve import Caps


def build_cap_functions(caps: Caps) -> ConstraintFunctions:
    """Return the functions that evaluate the slacks of `caps` and their derivatives.

    Their ``data`` holds the cap count, the bounds, and then four numbers for each term: its row,
    its column, and the coefficients of the variable and of its absolute value.
    """
    pattern = (abs(caps.linear) + caps.absolute).tocsr()
    pattern.sort_indices()
    indices = get_row_indices(pattern), pattern.indices
    terms = np.column_stack([*indices, caps.linear[indices], caps.absolute[indices]])
    data = np.concatenate([[len(caps.bounds)], caps.bounds, terms.ravel()])
    layout = JacobianLayout.for_piecewise_linear(pattern)
    return ConstraintFunctions(
        _evaluate_slacks,
        _evaluate_jacobian,
        data,
        caps.names,
        layout,
        is_nonsmooth=True,
    )


@compiled_with_runtime
def _evaluate_jacobian(x: Floats, data: Floats) -> Floats:
    cap_count = int(data[0])
    terms = data[1 + cap_count :].reshape(-1, 4)
    result = np.concatenate((data[1 : 1 + cap_count], np.empty(len(terms))))
    for index, (row, column, linear, absolute) in enumerate(terms):
        result[cap_count + index] = slope = -linear - absolute * np.sign(x[int(column)])
        result[int(row)] += slope * x[int(column)]
    return result


@compiled_with_runtime
def _evaluate_slacks(x: Floats, data: Floats) -> Floats:
    return _evaluate_jacobian(x, data)[: int(data[0])]
