"""Supernodes: columns of a sparse factor that have the same pattern, and are processed by BLAS.

On a supernode's columns and the rows below them, the matrix is ``[[A, B], [Bᵀ, *]]``.
"""

import numpy as np

from pymc_geodesic.common.arrays import Floats
from pymc_geodesic.jit import Indices, Matrix, Record, Vector, blas, compiled
from pymc_geodesic.jit.loops import add_scaled, clear, copy
from pymc_geodesic.metrics.symbolic import Elimination, list_column_pairs


class Supernode(Record):
    first_column: int
    rows: Indices
    """The rows below the diagonal block."""
    update_indices: Indices
    """The index in the factor's values of each pair of `rows`, in upper-triangular order."""
    diagonal_block: Matrix
    panel: Matrix
    """Views of the factor's values: one triangle of A, and B. The inverse overwrites them."""
    inverse_root: Matrix
    """``L⁻¹``, where ``A = L Lᵀ``."""
    multipliers: Matrix
    """``-A⁻¹ B``."""

    # Workspace. All supernodes share the memory of the two matrices.
    update_matrix: Matrix
    whitened: Matrix
    column_values: Vector
    row_values: Vector


def build_supernodes(elimination: Elimination, values: Floats) -> list[Supernode]:
    """Allocate the supernodes of ``elimination``, with their blocks as views of ``values``."""
    starts, rows = elimination.supernode_starts, elimination.supernode_rows
    widths, heights = np.diff(elimination.supernode_columns), np.diff(starts)
    update_buffer = np.zeros(np.max(heights**2, initial=0))
    whitened_buffer = np.zeros(np.max(widths * heights, initial=0))
    pair_rows, pair_columns = list_column_pairs(starts)
    order = np.argsort(pair_columns, kind="stable")
    update_indices = np.split(
        elimination.locate_values(rows[pair_rows[order]], rows[pair_columns[order]]),
        np.cumsum(heights * (heights + 1) // 2),
    )
    nodes, offsets = [], elimination.offsets
    for index, (width, height) in enumerate(zip(widths, heights, strict=True)):
        diagonal_block, panel = np.split(values[offsets[index] : offsets[index + 1]], [width**2])
        nodes.append(
            Supernode(
                first_column=elimination.supernode_columns[index],
                rows=rows[starts[index] :][:height],
                update_indices=update_indices[index],
                diagonal_block=diagonal_block.reshape(width, width),
                panel=panel.reshape(width, height),
                inverse_root=np.zeros((width, width)),
                multipliers=np.zeros((width, height)),
                update_matrix=update_buffer[: height**2].reshape(height, height),
                whitened=whitened_buffer[: width * height].reshape(width, height),
                column_values=np.zeros(width),
                row_values=np.zeros(height),
            )
        )
    return nodes


@compiled
def eliminate_supernode(node: Supernode, values: Vector) -> bool:
    """Subtract ``Bᵀ A⁻¹ B`` from the later columns. Return False if A is not positive definite."""
    root, update_matrix, targets = node.inverse_root, node.update_matrix, node.update_indices
    if not blas.invert_root(node.diagonal_block):
        return False
    for i in range(len(root)):
        copy(node.diagonal_block[i], root[i])
    if len(update_matrix):
        blas.multiply_transposed(root, node.panel, node.whitened)
        blas.multiply_matrices(-1.0, root, node.whitened, node.multipliers)
        blas.multiply_transposed(node.whitened, node.whitened, update_matrix)
    for i in range(len(update_matrix)):
        row = update_matrix[i, i:]
        for j in range(len(row)):
            values[targets[j]] -= row[j]
        targets = targets[len(row) :]
    return True


@compiled
def invert_supernode(node: Supernode, values: Vector) -> None:
    """Apply Takahashi's recurrence. The later columns must already hold the selected inverse."""
    inverse, sources = node.update_matrix, node.update_indices
    blas.invert_from_root(node.inverse_root, node.diagonal_block)
    for i in range(len(inverse)):
        row, column = inverse[i, i:], inverse[i:, i]
        for j in range(len(row)):
            row[j] = column[j] = values[sources[j]]
        sources = sources[len(row) :]
    if len(inverse):
        blas.multiply_matrices(1.0, node.multipliers, inverse, node.panel)
        blas.add_products(node.panel, node.multipliers, node.diagonal_block)


@compiled
def solve_forward(node: Supernode, vector: Vector) -> None:
    """Apply the supernode's forward substitution and then ``A⁻¹`` to ``vector``."""
    segment = vector[node.first_column :][: len(node.diagonal_block)]
    rows, row_values = node.rows, node.row_values
    if len(rows):
        clear(row_values)
        blas.add_combination(1.0, segment, node.multipliers, row_values)
        for i in range(len(rows)):
            vector[rows[i]] += row_values[i]
    blas.solve_with_root(node.inverse_root, segment, node.column_values)


@compiled
def solve_backward(node: Supernode, vector: Vector) -> None:
    """Apply the supernode's back substitution to ``vector``."""
    segment = vector[node.first_column :][: len(node.diagonal_block)]
    rows, row_values = node.rows, node.row_values
    if len(rows):
        for i in range(len(rows)):
            row_values[i] = vector[rows[i]]
        blas.multiply(node.multipliers, row_values, node.column_values)
        add_scaled(1.0, node.column_values, segment)
