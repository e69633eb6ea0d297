"""Apply the low-rank terms of the metric that no back end holds, by Woodbury's identity.

For ``G = G₀ + Vᵀ V`` and the capacitance matrix ``I + V P₀ Vᵀ = L Lᵀ``, the inverse is
``P = P₀ - Wᵀ W`` with ``W = L⁻¹ V P₀``. V holds the rows of U, unless a dense factor of all
coordinates includes them, and then the rows of Ĵ that are not in a primal factor.
"""

import numpy as np

from pymc_geodesic.common.arrays import Floats, Ints
from pymc_geodesic.jit import Indices, Matrix, Record, Vector, blas, compiled, inlined
from pymc_geodesic.jit.loops import add_column_squares, clear, copy, sum_log_diagonal
from pymc_geodesic.metrics.factorization import (
    Factorization,
    compute_backend_responses,
    solve_backends,
)
from pymc_geodesic.metrics.nonlinear import NonlinearConstraints, multiply_jacobian


class WoodburyCorrection(Record):
    constraint_indices: Indices
    """The nonlinear constraints that are the last rows of V."""
    rows: Matrix
    """V."""
    inverse_root: Matrix
    """``L⁻¹``."""
    correction: Matrix
    """W."""
    condition_estimate: float
    """The largest diagonal element of the capacitance matrix."""

    # Workspace:
    correction_product: Vector
    jacobian_product: Vector
    constraint_responses: Matrix


def build_woodbury_correction(
    low_rank_factor: Floats, constraint_indices: Ints, constraint_count: int
) -> WoodburyCorrection:
    """Allocate for ``low_rank_factor`` and some of the ``constraint_count`` rows of Ĵ."""
    constraint_shape = len(constraint_indices), low_rank_factor.shape[1]
    rows = np.vstack([low_rank_factor, np.zeros(constraint_shape)])
    return WoodburyCorrection(
        constraint_indices=constraint_indices,
        rows=rows,
        inverse_root=np.zeros((len(rows), len(rows))),
        correction=np.zeros(rows.shape),
        correction_product=np.zeros(len(rows)),
        jacobian_product=np.zeros(constraint_count),
        constraint_responses=np.zeros(constraint_shape),
    )


@compiled
def load_constraint_rows(woodbury: WoodburyCorrection, nonlinear: NonlinearConstraints) -> None:
    """Copy the current values of Ĵ into the last rows of V."""
    jacobian, indices = nonlinear.rows, woodbury.constraint_indices
    for i in range(len(indices)):
        row = woodbury.rows[i - len(indices)]
        for nonzero in range(jacobian.starts[indices[i]], jacobian.starts[indices[i] + 1]):
            row[jacobian.columns[nonzero]] = jacobian.values[nonzero]


@inlined
def factor_woodbury(
    woodbury: WoodburyCorrection, factorization: Factorization, variance: Vector
) -> bool:
    """Compute W from a current ``factorization``, and subtract ``diag(Wᵀ W)`` from ``variance``.

    Return False if the capacitance matrix is not numerically positive definite.
    """
    woodbury.condition_estimate = 1.0
    return len(woodbury.rows) == 0 or _factor_capacitance(woodbury, factorization, variance)


@compiled
def _factor_capacitance(
    woodbury: WoodburyCorrection, factorization: Factorization, variance: Vector
) -> bool:
    rows, correction, capacitance = woodbury.rows, woodbury.correction, woodbury.inverse_root
    for row in range(len(rows)):
        solve_backends(factorization, rows[row], correction[row])
        clear(capacitance[row])
        capacitance[row, row] = 1.0
    blas.add_products(rows, correction, capacitance)
    for row in range(len(rows)):
        woodbury.condition_estimate = max(woodbury.condition_estimate, capacitance[row, row])
    if not blas.invert_root(capacitance):
        return False
    blas.whiten(woodbury.inverse_root, correction)
    add_column_squares(-1.0, correction, variance)
    return True


@inlined
def solve_woodbury(
    woodbury: WoodburyCorrection, factorization: Factorization, force: Vector, out: Vector
) -> None:
    """Compute ``out = (P₀ - Wᵀ W) force``."""
    solve_backends(factorization, force, out)
    blas.add_gram_product(-1.0, woodbury.correction, force, woodbury.correction_product, out)


@inlined
def compute_woodbury_log_det(woodbury: WoodburyCorrection) -> float:
    """Return ``log det G - log det G₀``."""
    return -2 * sum_log_diagonal(woodbury.inverse_root)


@compiled
def compute_jacobian_responses(
    woodbury: WoodburyCorrection, factorization: Factorization, nonlinear: NonlinearConstraints
) -> None:
    """Write ``Ĵ P``, on the pattern of Ĵ, to ``nonlinear.responses``."""
    indices, correction = woodbury.constraint_indices, woodbury.correction
    starts, columns, responses = nonlinear.rows.starts, nonlinear.rows.columns, nonlinear.responses
    product, dense_responses = woodbury.jacobian_product, woodbury.constraint_responses
    if compute_backend_responses(factorization, responses):
        for row in range(len(correction)):
            multiply_jacobian(nonlinear, correction[row], product)
            for constraint in range(len(product)):
                for nonzero in range(starts[constraint], starts[constraint + 1]):
                    responses[nonzero] -= product[constraint] * correction[row, columns[nonzero]]
    if len(indices):
        # For the rows of V, ``V P = L⁻ᵀ W`` avoids the cancellation in the subtraction above.
        for i in range(len(indices)):
            copy(correction[i - len(indices)], dense_responses[i])
        blas.unwhiten_last_rows(woodbury.inverse_root, dense_responses)
        for i in range(len(indices)):
            for nonzero in range(starts[indices[i]], starts[indices[i] + 1]):
                responses[nonzero] = dense_responses[i, columns[nonzero]]
