"""A system of linear constraints as the user stated it, in validated arrays."""

from collections.abc import Sequence
from dataclasses import dataclass

from scipy.sparse import csr_array

from pymc_geodesic.common.arrays import Floats
from pymc_geodesic.linalg.roundoff import EPSILON


@dataclass(frozen=True)
class Caps:
    """``linear x + absolute |x| <= bounds``, with no negative element in ``absolute``."""

    linear: csr_array
    absolute: csr_array
    bounds: Floats
    names: Sequence[str]

    def compute_slacks(self, points: Floats) -> Floats:
        """Return the slack of each cap for each row of ``points``."""
        return self.bounds - points @ self.linear.T - abs(points) @ self.absolute.T


@dataclass(frozen=True)
class Constraints:
    """``A_ub x <= b_ub``, ``A_eq x = b_eq``, ``lb <= x <= ub``, with labels for messages."""

    A_ub: csr_array
    b_ub: Floats
    A_eq: csr_array
    b_eq: Floats
    lb: Floats
    ub: Floats
    names: Sequence[str]
    ub_names: Sequence[str]
    eq_names: Sequence[str]
    precision: float = EPSILON
    """The machine epsilon of the least precise input coefficients, such as those in float32."""
    caps: Caps | None = None
    """Caps that apply in addition. Only `presolve_with_caps` reads them."""

    @property
    def rank_tolerance(self) -> float:
        """The relative distance from the span of the other rows below which a row is dependent."""
        return 0.0 if self.precision <= EPSILON else 8 * self.precision
