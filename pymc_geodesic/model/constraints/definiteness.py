"""`is_positive_definite`, and reading such a relation as matrix inequalities."""

from math import prod
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.tensor.variable import TensorVariable

from pymc_geodesic.common.errors import TooCoupledError
from pymc_geodesic.metrics.matrix import MatrixInequality
from pymc_geodesic.model.constraints.relations import Relation
from pymc_geodesic.model.graph.affine import AffineForm, Layout
from pymc_geodesic.model.graph.eigenvalue import build_least_eigenvalue, get_eigenvalue_operand
from pymc_geodesic.model.graph.evaluation import evaluate_graph, get_shape, is_constant_equal_to
from pymc_geodesic.model.graph.linearity import FormReader, NonlinearError
from pymc_geodesic.model.graph.traversal import to_tensor

_SYMMETRY_TOLERANCE = 1e-6
"""Relative to the two elements and their diagonal. It allows for data in single precision."""
MAX_BARRIER_OPERATIONS = 1e9
"""The limit on the rows of the barriers times the squares of their variable counts. It admits one
44 × 44 matrix of free elements."""
_SECONDS_PER_OPERATION = 2e-10


def is_positive_definite(matrix: Any) -> TensorVariable:
    """Return the relation that a symmetric matrix is positive definite, for `constrain`.

    If the matrix is affine in the model's variables, the walk follows its log-determinant barrier.
    In any case the walk evaluates the density only where the relation holds.

    Parameters
    ----------
    matrix
        A symmetric tensor, or nested lists of tensors and numbers. The last two axes are the rows
        and the columns, and any leading axes are a batch. Pass ``-matrix`` for negative definite.

    Returns
    -------
    TensorVariable
        A boolean for each matrix. Its slack is the least eigenvalue.

    Raises
    ------
    ValueError
        If ``matrix`` is not square. `constrain` raises if it is not symmetric.

    Examples
    --------
    A correlation matrix in which the first and the last variable are uncorrelated:

    >>> import pymc as pm
    >>> from pymc_geodesic import constrain, is_positive_definite
    >>> with pm.Model():
    ...     r = pm.Uniform("r", -1, 1, shape=2)
    ...     matrix = [[1, r[0], 0], [r[0], 1, r[1]], [0, r[1], 1]]
    ...     potential = constrain("valid", is_positive_definite(matrix))
    """
    matrix = _stack_nested(matrix)
    if matrix.ndim < 2:
        raise ValueError(
            f"is_positive_definite needs a matrix, but `matrix` has {matrix.ndim} axes. Arrange "
            "its elements in rows and columns, for example with pt.set_subtensor."
        )
    if None not in matrix.type.shape[-2:]:
        _require_square(matrix.type.shape)
    return build_least_eigenvalue(matrix) > 0


def _stack_nested(value: Any) -> TensorVariable:
    if isinstance(value, np.ndarray) and value.dtype == object:
        value = value.tolist()
    if isinstance(value, list | tuple):
        return pt.stack([_stack_nested(part) for part in value])
    return pt.as_tensor(to_tensor(value))


def get_definite_matrix(relation: Relation) -> Variable | None:
    """Return the matrix if ``relation`` is the result of `is_positive_definite`."""
    matrix = get_eigenvalue_operand(pt.as_tensor(relation.right))
    is_zero = matrix is not None and is_constant_equal_to(pt.as_tensor(relation.left), 0)
    return matrix if is_zero and not relation.is_equality else None


def read_matrix_form(name: str, matrix: Variable, model: pm.Model) -> AffineForm | None:
    """Validate the ``matrix`` of constraint ``name``, and return its form if it is affine."""
    _require_symmetric(name, matrix, model)
    try:
        form = FormReader(model).read(matrix)
    except NonlinearError:
        return None
    values = [form.offset, *(part.data for part in form.coefficients.values())]
    if not all(np.isfinite(part).all() for part in values):
        raise ValueError(f"The matrix of constraint {name!r} contains NaN or an infinite element.")
    _require_affordable(name, form)
    return form


def _require_symmetric(name: str, matrix: Variable, model: pm.Model) -> None:
    """Test ``matrix`` at a random point, where an asymmetry shows almost surely."""
    _require_square(get_shape(matrix))
    rng = np.random.default_rng(0)
    point = {rv: rng.uniform(0.1, 0.9, get_shape(rv)).astype(rv.dtype) for rv in model.free_RVs}
    with np.errstate(all="ignore"):
        (values,) = evaluate_graph([matrix], point)
        root = np.sqrt(np.abs(np.diagonal(values, axis1=-2, axis2=-1)))
        scale = np.abs(values) + root[..., None] * root[..., None, :]
        differences = np.argwhere(np.abs(values - values.mT) > _SYMMETRY_TOLERANCE * scale)
    if len(differences):
        *batch, row, column = differences[0].tolist()
        raise ValueError(
            f"The matrix of constraint {name!r} is not symmetric: its elements "
            f"{[*batch, row, column]} and {[*batch, column, row]} differ. Build it from one "
            "triangle, or pass (S + S.mT) / 2."
        )


def _require_affordable(name: str, form: AffineForm) -> None:
    """Raise if the barriers of the matrices ``form`` exceed `MAX_BARRIER_OPERATIONS`."""
    order, counts = form.shape[-1], np.zeros(prod(form.shape[:-2]))
    for matrix in form.coefficients.values():
        rows, columns = matrix.nonzero()
        pairs = np.unique(rows.astype(np.int64) // order**2 * matrix.shape[1] + columns)
        counts += np.bincount(pairs // matrix.shape[1], minlength=len(counts))
    if (operations := order * (order + 1) / 2 * counts @ (counts + order)) > MAX_BARRIER_OPERATIONS:
        raise TooCoupledError(
            f"Constraint {name!r} has the shape {form.shape}, with {counts.max():,.0f} variables "
            f"in a matrix. Each integration step would take {operations:.1e} operations, or about "
            f"{operations * _SECONDS_PER_OPERATION:.1f} s, and the limit is "
            f"{MAX_BARRIER_OPERATIONS:.0e}. Use fewer or smaller matrices, or a Cholesky factor "
            "such as that of pm.LKJCholeskyCov."
        )


def split_matrices(form: AffineForm, layout: Layout) -> list[MatrixInequality]:
    """Return an inequality in x for each matrix in the batch ``form``."""
    symmetric, order = (form + form.transpose()) * 0.5, form.shape[-1]
    linear = symmetric.to_matrix(layout)
    linear.eliminate_zeros()
    return [
        MatrixInequality(offset, linear[index * order**2 : (index + 1) * order**2])
        for index, offset in enumerate(symmetric.offset.reshape(-1, order, order))
    ]


def _require_square(shape: tuple[int | None, ...]) -> None:
    if shape[-1] != shape[-2] or shape[-1] == 0:
        raise ValueError(
            f"is_positive_definite needs square matrices with at least one row, but `matrix` has "
            f"the shape {shape}."
        )
