"""Polytopes as a user would state them, before any presolve."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse, stats

import pymc_geodesic as pg
from benchmarks.moments import Moments
from pymc_geodesic.common.arrays import Floats


@dataclass(frozen=True)
class RawPolytope:
    """``{x : A_ub x <= b_ub, A_eq x = b_eq, lb <= x <= ub}``."""

    A_ub: sparse.csr_array
    b_ub: Floats
    A_eq: sparse.csr_array
    b_eq: Floats
    lb: Floats
    ub: Floats
    reference: Moments | None = None
    """The moments of the uniform distribution, where they are known."""
    is_synthetic: bool = True
    """If true, a peer need not search for hidden equalities and redundant inequalities."""

    @property
    def size(self) -> int:
        return len(self.lb)

    def presolve(self) -> pg.Polytope:
        return pg.Polytope(self.A_ub, self.b_ub, self.A_eq, self.b_eq, lb=self.lb, ub=self.ub)

    def stack_inequalities(self) -> tuple[sparse.csr_array, Floats]:
        """Return the inequalities and the finite bounds together, as ``A x <= b``."""
        identity = sparse.eye_array(self.size)
        A = sparse.vstack([self.A_ub, -identity, identity], format="csr")
        b = np.concatenate([self.b_ub, -self.lb, self.ub])
        return A[np.isfinite(b)], b[np.isfinite(b)]


def multiply_draws(matrix: sparse.csr_array, draws: Floats) -> Floats:
    """Return ``matrix @ x`` for each x of (chain, draw, coordinate)."""
    return np.stack([(matrix @ chain.T).T for chain in draws])


def build_polytope(
    size: int,
    A_ub: Any = None,
    b_ub: Any = 0.0,
    A_eq: Any = None,
    b_eq: Any = 0.0,
    lb: Any = -np.inf,
    ub: Any = np.inf,
    reference: Moments | None = None,
) -> RawPolytope:
    """Build a `RawPolytope`, with empty matrices for absent ones and with scalars broadcast."""
    A_ub, A_eq = (
        sparse.csr_array((0, size) if A is None else A, dtype=float) for A in (A_ub, A_eq)
    )
    b_ub, b_eq = np.full(A_ub.shape[0], b_ub, float), np.full(A_eq.shape[0], b_eq, float)
    lb, ub = np.full(size, lb, float), np.full(size, ub, float)
    return RawPolytope(A_ub, b_ub, A_eq, b_eq, lb, ub, reference)


def build_difference_matrix(size: int) -> sparse.csr_array:
    return sparse.csr_array(
        sparse.eye_array(size - 1, size, k=1) - sparse.eye_array(size - 1, size)
    )


def build_cube(size: int) -> RawPolytope:
    return build_polytope(size, lb=-1, ub=1, reference=Moments.from_exact(np.zeros(size), 3**-0.5))


def build_simplex(size: int) -> RawPolytope:
    reference = compute_beta_moments(np.ones(size), size)
    return build_polytope(size, A_eq=np.ones((1, size)), b_eq=1, lb=0, reference=reference)


def build_ordering(size: int) -> RawPolytope:
    """Build the set ``0 <= x[0] <= x[1] <= ... <= 1``."""
    lb, ub = np.full(size, -np.inf), np.full(size, np.inf)
    lb[0], ub[-1] = 0, 1
    reference = compute_beta_moments(np.arange(1.0, size + 1), size + 1)
    return build_polytope(
        size, A_ub=-build_difference_matrix(size), lb=lb, ub=ub, reference=reference
    )


def build_lattice(side: int) -> RawPolytope:
    """Build the set of square grids of values between 0 and 1 that increase along both axes."""
    difference_matrix, identity = build_difference_matrix(side), sparse.eye_array(side)
    lb, ub = np.full(side**2, -np.inf), np.full(side**2, np.inf)
    lb[0], ub[-1] = 0, 1
    rows = sparse.vstack(
        [sparse.kron(difference_matrix, identity), sparse.kron(identity, difference_matrix)]
    )
    return build_polytope(side**2, A_ub=-rows, lb=lb, ub=ub)


def build_birkhoff(size: int) -> RawPolytope:
    """Build the set of doubly stochastic matrices with ``size`` rows."""
    identity, ones = sparse.eye_array(size), np.ones((1, size))
    margins = sparse.vstack([sparse.kron(identity, ones), sparse.kron(ones, identity)])
    reference = Moments.from_exact(np.full(size**2, 1 / size))
    return build_polytope(size**2, A_eq=margins, b_eq=1, lb=0, reference=reference)


def build_random_polytope(
    size: int, seed: int = 0, *, count: int, distance: float = 1.0
) -> RawPolytope:
    """Build ``count`` inequalities with random normals, all at ``distance`` from the origin."""
    normals = np.random.default_rng(seed).normal(size=(count, size))
    return build_polytope(size, normals / np.linalg.norm(normals, axis=1, keepdims=True), distance)


def compute_beta_moments(a: Floats, total: float) -> Moments:
    marginals = stats.beta(a, total - a)
    return Moments.from_exact(marginals.mean(), marginals.std())


def list_polytope_names(directory: Path) -> list[str]:
    """Return the names of the polytopes in ``directory``, smallest file first."""
    paths = sorted(directory.glob("*.npz"), key=lambda path: path.stat().st_size)
    return [path.stem for path in paths if not path.stem.startswith("ref_")]


def load_polytope(directory: Path, name: str) -> RawPolytope:
    with np.load(directory / f"{name}.npz") as file:
        A_ub, A_eq = (
            sparse.csr_array(
                (file[f"{A}_data"], file[f"{A}_indices"], file[f"{A}_indptr"]),
                shape=tuple(file[f"{A}_shape"]),
            )
            for A in ("A_ub", "A_eq")
        )
        raw = RawPolytope(A_ub, file["b_ub"], A_eq, file["b_eq"], file["lb"], file["ub"])
    path = directory / f"ref_{name}.npz"
    return replace(raw, is_synthetic=False, reference=Moments.load(path) if path.exists() else None)
