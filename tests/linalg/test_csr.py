"""The CSR operations, against the same operations on dense arrays."""

from math import fsum

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import csr_array

from pymc_geodesic.linalg import csr
from tests.linalg.matrices import PROPERTY, RNGS, draw_matrix

SIZES, POSITIVE_SIZES = st.integers(0, 7), st.integers(1, 7)


def assert_stores_exactly(matrix, expected):
    """Assert equal values, and that ``matrix`` stores no zero and no duplicate."""
    assert_array_equal(matrix.toarray(), expected, strict=True)
    assert matrix.nnz == np.count_nonzero(expected)


@PROPERTY
@given(RNGS, SIZES, SIZES)
def test_row_reductions(rng, m, n):
    dense, vector = draw_matrix(rng, m, n), rng.normal(size=n)
    matrix = csr_array(dense)
    assert_array_equal(csr.count_row_nonzeros(matrix), np.count_nonzero(dense, axis=1))
    assert_array_equal(csr.get_row_indices(matrix), dense.nonzero()[0])
    assert_array_equal(csr.sum_rows(matrix, matrix.data**2), (dense**2).sum(axis=1))
    assert_allclose(csr.multiply_accurately(matrix, vector), dense @ vector, atol=1e-13)
    assert_allclose(csr.compute_row_norms(matrix, vector), np.linalg.norm(dense * vector, axis=1))


def test_round_off_does_not_grow_with_row_length():
    vector = np.full(10**6, 0.1)
    product = csr.multiply_accurately(csr_array(np.ones((1, len(vector)))), vector)
    assert_allclose(product, fsum(vector), rtol=1e-14)


@PROPERTY
@given(RNGS, SIZES)
def test_group_reductions(rng, count):
    groups, values = rng.integers(0, 5, count), rng.normal(size=count)
    is_member = groups == np.arange(6)[:, None]
    sums = csr.sum_by_group(groups, values, 6)
    assert_allclose(sums, is_member @ values, atol=1e-14, strict=True)
    for initial in (0.0, -np.inf):
        expected = np.where(is_member, values, -np.inf).max(axis=1, initial=initial)
        assert_array_equal(csr.max_by_group(groups, values, 6, initial), expected)
    expected = [np.where(mask, values, np.inf).argmin() for mask in is_member if mask.any()]
    assert_array_equal(csr.argmin_by_group(groups, values), expected)


@PROPERTY
@given(RNGS, SIZES, SIZES)
def test_scaling_leaves_input_unchanged(rng, m, n):
    dense, rows, columns = draw_matrix(rng, m, n), rng.normal(size=m), rng.normal(size=n)
    matrix = csr_array(dense)
    assert_stores_exactly(csr.replace_data(matrix, matrix.data**2), dense**2)
    assert_stores_exactly(csr.scale_matrix(matrix, rows, columns), rows[:, None] * dense * columns)
    assert_stores_exactly(matrix, dense)


@PROPERTY
@given(RNGS, POSITIVE_SIZES, SIZES, SIZES)
def test_row_selection_with_repeats(rng, m, n, count):
    dense, rows = draw_matrix(rng, m, n), rng.integers(0, m, count)
    matrix = csr_array(dense)
    new_rows, indices = csr.locate_row_nonzeros(matrix, rows)
    assert_array_equal([new_rows, matrix.indices[indices]], dense[rows].nonzero())
    assert_array_equal(matrix.data[indices], dense[rows][dense[rows] != 0])
    assert_stores_exactly(csr.build_selection_matrix(rows, m), np.eye(m)[rows])


@pytest.mark.parametrize(("point_count", "batch_count"), [(0, 1), (600_000, 4), (10**8, 10)])
def test_split_rows_covers_each_row_once(point_count, batch_count):
    batches = [np.arange(10)[rows] for rows in csr.split_rows(csr_array((10, 2)), point_count)]
    assert len(batches) == batch_count
    assert_array_equal(np.concatenate(batches), np.arange(10))


@PROPERTY
@given(RNGS, POSITIVE_SIZES, POSITIVE_SIZES, st.integers(0, 40))
def test_construction_from_triplets(rng, m, n, count):
    rows, columns = rng.integers(0, m, count), rng.integers(0, n, count)
    terms, dense = rng.choice([-1.0, 1, 2], count), np.zeros((m, n))
    np.add.at(dense, (rows, columns), terms)
    assert_stores_exactly(csr.build_from_terms(rows, columns, terms, (m, n)), dense)
    assert_stores_exactly(csr.build_from_sorted(*dense.nonzero(), dense[dense != 0], (m, n)), dense)


@pytest.mark.parametrize("unit", [1e-30, 1, 1e30])
def test_cancellation_is_relative_to_terms(unit):
    terms = unit * np.array([0.1, 0.2, -0.3, 1, 1e-9 - 1, 1e-20])
    matrix = csr.build_from_terms(np.zeros(6, int), np.array([0, 0, 0, 1, 1, 2]), terms, (1, 3))
    assert_allclose(matrix.toarray() / unit, [[0, 1e-9, 1e-20]], rtol=1e-6)


@PROPERTY
@given(RNGS, SIZES, SIZES, SIZES)
def test_multiply_matrices(rng, m, k, n):
    left, right = draw_matrix(rng, m, k, 0.7), draw_matrix(rng, k, n, 0.7)
    assert_stores_exactly(csr.multiply_matrices(csr_array(left), csr_array(right)), left @ right)


@PROPERTY
@given(RNGS, SIZES, SIZES, SIZES, st.booleans())
def test_pattern_product_accepts_new_data(rng, m, k, n, has_mask):
    left, right = csr_array(draw_matrix(rng, m, k)), draw_matrix(rng, k, n)
    kept = rng.random(m) < (0.5 if has_mask else 1)
    product = csr.build_pattern_product(left, csr_array(right), kept if has_mask else None)
    expected_pattern = (abs(left) @ abs(right) > 0) & kept[:, None]
    assert_stores_exactly(product.pattern, expected_pattern.astype(float))
    left.data = rng.normal(size=left.nnz)
    actual = product.pattern * 0.0
    np.add.at(actual.data, product.targets, product.factors * left.data[product.sources])
    assert_allclose(actual.toarray(), kept[:, None] * left.toarray() @ right, atol=1e-13)


@PROPERTY
@given(RNGS, SIZES, POSITIVE_SIZES)
def test_blocks_match_transitive_closure(rng, m, n):
    dense = draw_matrix(rng, m, n, 0.2)
    adjacency = np.block([[np.eye(n), dense.T], [dense, np.eye(m)]]) != 0
    is_connected = np.linalg.matrix_power(adjacency, m + n)
    count, labels = csr.label_blocks(csr_array(dense))
    assert_array_equal(labels[:, None] == labels, is_connected)
    assert set(labels) == set(range(count))
