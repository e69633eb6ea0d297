"""The result of presolve: the same set, with a strict interior."""

from dataclasses import dataclass

from scipy.sparse import csr_array

from pymc_geodesic.common.arrays import Floats
from pymc_geodesic.presolve.constraints import Caps


@dataclass(frozen=True, eq=False)
class Reduced:
    """The set of ``x = offset + postsolve_map @ z`` over the feasible ``z``.

    Those satisfy ``E z = f``, ``lower <= z <= upper`` and ``row_lower <= A z <= row_upper``. Each
    coordinate of ``z`` is one of the user's variables, so the slack of a bound of zero keeps its
    relative precision.
    """

    offset: Floats
    postsolve_map: csr_array
    restriction: csr_array
    """``z = restriction @ x`` for every ``x`` in the set."""
    E: csr_array
    """It has full row rank."""
    f: Floats
    lower: Floats
    upper: Floats
    A: csr_array
    """Each row has at least two nonzeros, and at least one finite limit."""
    row_lower: Floats
    row_upper: Floats
    centre: Floats
    """A ``z`` far from every limit: the analytic centre, if the set has one."""
    scale: Floats
    """The approximate range of each coordinate of ``z`` about the centre, positive and finite."""
    known_bounded: bool = False
    """Whether finding the centre proved the set bounded."""
    caps: Caps | None = None
    """Caps on the user's variables, which restrict the set further. The centre satisfies them."""
    remainders: csr_array | None = None
    """For single-precision input, ``[A_eq b_eq]`` minus what the kept equalities imply."""

    @property
    def dim(self) -> int:
        """The affine dimension."""
        return len(self.centre) - self.E.shape[0]

    @property
    def has_many_rows(self) -> bool:
        """Whether ``A`` has so many rows that most must be nearly parallel or seldom active."""
        return self.A.shape[0] > max(10 * self.dim, 50)

    @property
    def postsolved_centre(self) -> Floats:
        """The centre in the user's variables."""
        return self.offset + self.postsolve_map @ self.centre
