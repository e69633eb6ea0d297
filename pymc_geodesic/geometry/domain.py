"""The conditions outside which the density is never called, even where the metric omits them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from pymc_geodesic.common.arrays import Bools, Floats
from pymc_geodesic.jit import Indices, Record, Vector, compiled
from pymc_geodesic.jit.calls import call_compiled, get_function_address
from pymc_geodesic.metrics.coordinates import BarrierCoordinates
from pymc_geodesic.metrics.matrix import AffineMatrix, MatrixInequality, is_definite


class Domain(NamedTuple):
    matrices: Sequence[MatrixInequality] = ()
    slacks: Any = None
    """None, or a Numba function of ``(x, data)``."""
    data: Floats = np.zeros(0)
    is_required: Bools = np.zeros(0, bool)
    """For each result of `slacks`, whether it must be positive."""


class DomainCheck(Record):
    matrices: tuple[AffineMatrix, ...]
    address: int
    data: Vector
    required_indices: Indices
    slacks: Vector

    @classmethod
    def build(cls, space: BarrierCoordinates, domain: Domain) -> DomainCheck:
        x, data, count = space.postsolved_centre, domain.data, len(domain.is_required)
        return cls(
            matrices=[AffineMatrix.build(space, matrix) for matrix in domain.matrices],
            address=get_function_address(domain.slacks, x, data, count) if domain.slacks else 0,
            data=data,
            required_indices=np.flatnonzero(domain.is_required),
            slacks=np.zeros(count),
        )


@compiled
def is_in_domain(check: DomainCheck, position: Vector, x: Vector) -> bool:
    """Test the point that ``position`` and ``x`` both describe."""
    is_inside = check.address == 0 or call_compiled(check.address, x, check.data, check.slacks)
    for row in check.required_indices:
        is_inside &= check.slacks[row] > 0
    for index in range(len(check.matrices)):
        is_inside &= is_definite(check.matrices[index], position, 0.0)
    return is_inside
