"""Small square matrices for compiled code, which needs each both as a matrix and as a vector."""

import numpy as np

from pymc_geodesic.jit import blas
from pymc_geodesic.jit.compiler import compiled
from pymc_geodesic.jit.record import Matrix, Record, Vector


class Square(Record):
    flat: Vector
    matrix: Matrix
    """A view of `flat`."""

    @classmethod
    def from_buffer(cls, flat: Vector, order: int) -> Square:
        return cls(flat=flat, matrix=flat.reshape(order, order))


def allocate_squares(order: int, *names: str) -> dict[str, Square]:
    return {name: Square.from_buffer(np.zeros(order**2), order) for name in names}


@compiled
def transpose(matrix: Matrix, out: Matrix) -> None:
    for i in range(len(out)):
        for j in range(len(out)):
            out[i, j] = matrix[j, i]


@compiled
def transform_congruently(
    scale: float, basis: Square, operand: Square, workspace: Square, out: Square
) -> None:
    """``out = scale * basis.T @ operand @ basis``, where ``out`` may be ``operand``."""
    blas.multiply_matrices(scale, operand.matrix, basis.matrix, workspace.matrix)
    blas.multiply_transposed(basis.matrix, workspace.matrix, out.matrix)
