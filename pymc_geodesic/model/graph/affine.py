"""Sparse arrays whose elements are affine functions of named variables."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from scipy.sparse import csr_array

from pymc_geodesic.common.arrays import Floats, Ints
from pymc_geodesic.common.memory import require_memory
from pymc_geodesic.linalg.csr import count_row_nonzeros

Shape = tuple[int, ...]

_BYTES_PER_COEFFICIENT = 200
"""The peak memory for each coefficient, including the copies that presolve makes."""


@dataclass(frozen=True)
class Layout:
    """The slices of named arrays in one vector, stored consecutively and each in C order."""

    shapes: dict[str, Shape]

    @cached_property
    def slices(self) -> dict[str, slice]:
        slices, start = {}, 0
        for name, shape in self.shapes.items():
            slices[name] = slice(start, start := start + prod(shape))
        return slices

    @property
    def size(self) -> int:
        return sum(map(prod, self.shapes.values()))

    def split(self, x: Floats) -> dict[str, Floats]:
        """Return views of the named arrays in ``x``, which may have leading batch axes."""
        return {
            name: x[..., self.slices[name]].reshape(x.shape[:-1] + shape)
            for name, shape in self.shapes.items()
        }


@dataclass(frozen=True)
class AffineForm:
    """The array ``offset + Σ (coefficients[name] @ variable.ravel()).reshape(offset.shape)``.

    `coefficients` has a matrix for every variable in the expression, even an all-zero one, so the
    set of variables does not depend on the values of data.
    """

    coefficients: dict[str, csr_array]
    offset: Floats

    @classmethod
    def from_constant(cls, value: ArrayLike) -> AffineForm:
        return cls({}, np.asarray(value, dtype=np.float64))

    @classmethod
    def from_variable(cls, name: str, shape: Shape) -> AffineForm:
        return cls({name: sparse.eye_array(prod(shape), format="csr")}, np.zeros(shape))

    @property
    def shape(self) -> Shape:
        return self.offset.shape

    @property
    def size(self) -> int:
        return self.offset.size

    @property
    def flat_indices(self) -> Ints:
        """The flat index of each element. Rearrange these and call `take` to rearrange the form."""
        return np.arange(self.size).reshape(self.shape)

    def equals(self, other: AffineForm) -> bool:
        return (
            np.array_equal(self.offset, other.offset)
            and self.coefficients.keys() == other.coefficients.keys()
            and all(
                (matrix != other.coefficients[name]).nnz == 0
                for name, matrix in self.coefficients.items()
            )
        )

    def take(self, indices: Ints) -> AffineForm:
        """Return the elements at the flat ``indices``, as a form with the shape of ``indices``."""
        rows = indices.ravel()
        for matrix in self.coefficients.values():
            _require_coefficient_memory(float(count_row_nonzeros(matrix)[rows].sum()))
        coefficients = {name: matrix[rows] for name, matrix in self.coefficients.items()}
        return AffineForm(coefficients, self.offset.ravel()[rows].reshape(indices.shape))

    def broadcast_to(self, shape: Shape) -> AffineForm:
        return self if shape == self.shape else self.take(np.broadcast_to(self.flat_indices, shape))

    def scatter_add(
        self, sources: Ints, targets: Ints, weights: ArrayLike, shape: Shape
    ) -> AffineForm:
        """Return a form of ``shape`` with ``out.flat[target] += weight * self.flat[source]``."""
        sources, targets, weights = map(np.ravel, np.broadcast_arrays(sources, targets, weights))
        linear_map = csr_array(
            (weights.astype(np.float64), (targets, sources)), shape=(prod(shape), self.size)
        )
        for matrix in self.coefficients.values():
            term_counts = np.bincount(targets, count_row_nonzeros(matrix)[sources])
            _require_coefficient_memory(np.minimum(term_counts, matrix.shape[1]).sum())
        coefficients = {name: linear_map @ matrix for name, matrix in self.coefficients.items()}
        return AffineForm(coefficients, (linear_map @ self.offset.ravel()).reshape(shape))

    def __add__(self, other: AffineForm) -> AffineForm:
        shape = np.broadcast_shapes(self.shape, other.shape)
        left, right = self.broadcast_to(shape), other.broadcast_to(shape)
        coefficients = dict(left.coefficients)
        for name, matrix in right.coefficients.items():
            coefficients[name] = coefficients[name] + matrix if name in coefficients else matrix
        return AffineForm(coefficients, np.asarray(left.offset + right.offset))

    def __mul__(self, factor: ArrayLike) -> AffineForm:
        sources, weights = np.broadcast_arrays(self.flat_indices, factor)
        targets = np.arange(sources.size).reshape(sources.shape)
        return self.scatter_add(sources, targets, weights, sources.shape)

    def __neg__(self) -> AffineForm:
        coefficients = {name: -matrix for name, matrix in self.coefficients.items()}
        return AffineForm(coefficients, np.asarray(-self.offset))

    def __sub__(self, other: AffineForm) -> AffineForm:
        return self + -other

    def sum(self, axes: Sequence[int]) -> AffineForm:
        axes = tuple(axis % len(self.shape) for axis in axes)
        reduced_shape = tuple(length for axis, length in enumerate(self.shape) if axis not in axes)
        targets = np.expand_dims(np.arange(prod(reduced_shape)).reshape(reduced_shape), axes)
        return self.scatter_add(self.flat_indices, targets, 1.0, reduced_shape)

    def cumsum(self, axis: int) -> AffineForm:
        indices = np.moveaxis(self.flat_indices, axis, 0)
        _require_coefficient_memory(self.size * len(indices) / 2)
        targets, sources = np.tril_indices(len(indices))
        return self.scatter_add(indices[sources], indices[targets], 1.0, self.shape)

    def transpose(self) -> AffineForm:
        """Swap the last two axes."""
        return self.take(np.swapaxes(self.flat_indices, -1, -2))

    def premultiply(self, matrix: Floats | sparse.sparray) -> AffineForm:
        """Return ``matrix @ self`` for operands with two or more axes. Leading axes broadcast."""
        if matrix.shape[-1] != self.shape[-2]:
            raise ValueError(f"shapes {matrix.shape} and {self.shape} do not match in a product")
        batch_shape = np.broadcast_shapes(matrix.shape[:-2], self.shape[:-2])
        shape = (*batch_shape, matrix.shape[-2], self.shape[-1])
        if sparse.issparse(matrix):
            nonzeros = sparse.coo_array(matrix)
            index, weights = nonzeros.coords, nonzeros.data
        else:
            dense = np.broadcast_to(matrix, batch_shape + matrix.shape[-2:])
            index = np.nonzero(dense)
            weights = dense[index]
        *batch_indices, rows, columns = index
        sources = np.broadcast_to(self.flat_indices, batch_shape + self.shape[-2:])[
            (*batch_indices, columns)
        ]
        targets = np.arange(prod(shape)).reshape(shape)[(*batch_indices, rows)]
        return self.scatter_add(sources, targets, weights[:, None], shape)

    def to_matrix(self, layout: Layout) -> csr_array:
        """Return the coefficient matrix of the vector that ``layout`` describes."""
        blocks = [
            self.coefficients[name]
            if name in self.coefficients
            else csr_array((self.size, prod(shape)))
            for name, shape in layout.shapes.items()
        ]
        return sparse.hstack(blocks, format="csr")

    def evaluate(self, values: Mapping[str, Floats], batch_shape: Shape = ()) -> Floats:
        """Evaluate the form at ``values``, whose leading axes have the shape ``batch_shape``."""
        total = np.broadcast_to(self.offset, batch_shape + self.shape)
        for name, matrix in self.coefficients.items():
            batch = np.reshape(values[name], (prod(batch_shape), matrix.shape[1]))
            total = total + (matrix @ batch.T).T.reshape(total.shape)
        return total


def _require_coefficient_memory(coefficient_count: float) -> None:
    require_memory(
        _BYTES_PER_COEFFICIENT * float(coefficient_count),
        f"A constraint with {coefficient_count:.1e} coefficients",
        "Each element of a cumsum, or of `x - x.mean()`, depends on many others. Make the "
        "cumulative sum or the mean a variable of its own, and constrain that.",
    )


def concatenate_forms(forms: Sequence[AffineForm]) -> AffineForm:
    """Return the elements of all ``forms`` as one vector-valued form."""
    blocks_by_name: dict[str, list[tuple[int, sparse.coo_array]]] = {}
    size = 0
    for form in forms:
        for name, matrix in form.coefficients.items():
            blocks_by_name.setdefault(name, []).append((size, matrix.tocoo()))
        size += form.size
    coefficients = {}
    for name, blocks in blocks_by_name.items():
        rows = np.concatenate([block.row.astype(np.int64) + start for start, block in blocks])
        columns = np.concatenate([block.col for _, block in blocks])
        weights = np.concatenate([block.data for _, block in blocks])
        column_count = blocks[0][1].shape[1]
        coefficients[name] = csr_array((weights, (rows, columns)), shape=(size, column_count))
    return AffineForm(coefficients, np.concatenate([[], *(form.offset.ravel() for form in forms)]))
