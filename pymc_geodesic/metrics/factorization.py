"""The interface to the back ends. No other compiled code calls them.

Each back end is a module with a state record and three functions of the same signatures:

    factor_<name>(state, hessian_diagonal, variance) -> bool
    solve_<name>(state, force, out)
    compute_<name>_log_det(state) -> float

Either `primal` factors every coordinate, together with nonlinear constraints, or `sparse` does and
each block of `dense` then overwrites the results on its own coordinates. Together they hold G₀,
the metric without the terms in `woodbury`. P₀ is its inverse on the equalities' null space.
"""

from pymc_geodesic.jit import Record, Vector, inlined
from pymc_geodesic.metrics.dense import DenseBlock, compute_dense_log_det, factor_dense, solve_dense
from pymc_geodesic.metrics.primal import (
    PrimalFactor,
    compute_primal_log_det,
    compute_primal_responses,
    factor_primal,
    solve_primal,
)
from pymc_geodesic.metrics.sparse import (
    SparseFactor,
    compute_sparse_log_det,
    factor_sparse,
    load_sparse_residual,
    solve_sparse,
)


class Factorization(Record):
    sparse: SparseFactor
    dense: tuple[DenseBlock, ...]
    primal: tuple[PrimalFactor, ...]
    """Zero or one factor. With one, `sparse` has no equalities and `dense` is empty."""
    condition_estimate: float
    """The factor by which `solve_backends` amplifies round-off."""


@inlined
def factor_backends(
    factorization: Factorization, hessian_diagonal: Vector, variance: Vector
) -> bool:
    """Factor G₀ and write the diagonal of P₀ to ``variance``. Return False if G₀ is singular."""
    if len(factorization.primal):
        is_factored = factor_primal(factorization.primal[0], hessian_diagonal, variance)
        factorization.condition_estimate = factorization.primal[0].condition_estimate
    else:
        is_factored = factor_sparse(factorization.sparse, hessian_diagonal, variance)
        factorization.condition_estimate = 1.0
    for index in range(len(factorization.dense)):
        if is_factored:
            is_factored = factor_dense(factorization.dense[index], hessian_diagonal, variance)
    return is_factored


@inlined
def solve_backends(factorization: Factorization, force: Vector, out: Vector) -> None:
    """Compute ``out = P₀ force``, and cancel any residual from `load_equality_residual`."""
    if len(factorization.primal):
        solve_primal(factorization.primal[0], force, out)
    else:
        solve_sparse(factorization.sparse, force, out)
    for index in range(len(factorization.dense)):
        solve_dense(factorization.dense[index], force, out)


@inlined
def add_backend_log_det(factorization: Factorization, initial: float) -> float:
    """Return ``initial + log det G₀``, up to a constant."""
    if len(factorization.primal):
        total = initial + compute_primal_log_det(factorization.primal[0])
    else:
        total = initial + compute_sparse_log_det(factorization.sparse)
    for index in range(len(factorization.dense)):
        total += compute_dense_log_det(factorization.dense[index])
    return total


@inlined
def has_sparse_equalities(factorization: Factorization) -> bool:
    """Return whether `load_equality_residual` has an effect. Other back ends eliminate theirs."""
    return len(factorization.sparse.rhs) > 0


@inlined
def load_equality_residual(factorization: Factorization, position: Vector) -> None:
    """Make the next `solve_backends` also cancel the equality residual of ``position``."""
    load_sparse_residual(factorization.sparse, position)


@inlined
def compute_backend_responses(factorization: Factorization, out: Vector) -> bool:
    """Write ``Ĵ P₀`` on the pattern of Ĵ. Return False, writing nothing, if G₀ has no row of Ĵ."""
    if len(factorization.primal):
        compute_primal_responses(factorization.primal[0], out)
    return len(factorization.primal) > 0
