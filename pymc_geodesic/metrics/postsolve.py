"""The map from a position to the user's variables, for compiled code."""

from pymc_geodesic.jit import Record, Vector, inlined
from pymc_geodesic.jit.loops import SparseOperator, add_product, copy
from pymc_geodesic.metrics.coordinates import BarrierCoordinates


class PostsolveMap(Record):
    """The affine map ``x = offset + linear.matrix @ position``."""

    offset: Vector
    linear: SparseOperator

    @classmethod
    def from_coordinates(cls, space: BarrierCoordinates) -> PostsolveMap:
        matrix = space.postsolve_map.tocoo()
        return cls(
            offset=space.offset,
            linear=SparseOperator.from_coo(matrix.row, matrix.col, matrix.data),
        )


@inlined
def postsolve_position(postsolve_map: PostsolveMap, position: Vector, x: Vector) -> None:
    """Write the user's variables at ``position`` to ``x``."""
    copy(postsolve_map.offset, x)
    add_product(postsolve_map.linear.matrix, position, x)
