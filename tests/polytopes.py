"""Inputs for `Polytope` that several test files share."""

import json
from pathlib import Path

import numpy as np
from scipy import sparse

_ARGUMENTS = ("A_ub", "b_ub", "A_eq", "b_eq", "lb", "ub")
CASES = {
    case["name"]: ({key: case[key] for key in _ARGUMENTS}, case["expect"])
    for case in json.loads(Path(__file__).with_name("cases.json").read_text())
}


def build_simplex(n):
    return {"A_eq": np.ones(n), "b_eq": 1, "lb": 0}


def build_ordering(n):
    differences = sparse.eye_array(n - 1, n) - sparse.eye_array(n - 1, n, k=1)
    return {"A_ub": differences, "b_ub": 0, "lb": 0, "ub": 1}


def build_birkhoff(n):
    ones, eye = np.ones((1, n)), sparse.eye_array(n)
    margins = sparse.vstack([sparse.kron(eye, ones), sparse.kron(ones, eye)])
    return {"A_eq": margins, "b_eq": 1, "lb": 0}


def count_inequalities(reduced):
    limits = [reduced.lower, reduced.upper, reduced.row_lower, reduced.row_upper]
    return np.isfinite(np.concatenate(limits)).sum()


def build_lattice(side):
    """Return the constraints of a surface between 0 and 1 that increases along both axes."""
    differences, eye = -np.diff(np.eye(side), axis=0), sparse.eye_array(side)
    rows = sparse.vstack(
        [sparse.kron(differences, eye), sparse.kron(eye, differences)], format="csr"
    )
    return {"A_ub": rows, "b_ub": 0, "lb": 0, "ub": 1}


def draw_unit_vectors(count, dim):
    vectors = np.random.default_rng(0).normal(size=(count, dim))
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def build_simplex_with_copies(dim, copy_count, facet=-1):
    """Return ``A_ub, b_ub`` of the unit simplex, with copies of one facet perturbed by 1e-6."""
    A, b = np.vstack([-np.eye(dim), np.ones(dim)]), np.r_[np.zeros(dim), 1]
    noise = 1e-6 * np.random.default_rng(0).normal(size=(copy_count, dim + 1))
    return np.vstack([A, A[facet] + noise[:, 1:]]), np.r_[b, b[facet] + noise[:, 0]]
