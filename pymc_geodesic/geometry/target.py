"""The log-density as a function of the position."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from pymc_geodesic.common.arrays import Floats, Ints
from pymc_geodesic.common.memo import LatestResult
from pymc_geodesic.geometry.domain import Domain, DomainCheck, is_in_domain
from pymc_geodesic.jit import Record, Vector, compiled
from pymc_geodesic.jit.calls import call_compiled, get_function_address
from pymc_geodesic.jit.loops import add_product, all_finite, clear
from pymc_geodesic.metrics.coordinates import BarrierCoordinates
from pymc_geodesic.metrics.postsolve import PostsolveMap, postsolve_position

_POSTSOLVE_MAPS: LatestResult[PostsolveMap] = LatestResult()
"""They hold no workspace, so all chains share them."""


class Conditions(NamedTuple):
    """Constraints that have no barrier. The density is zero, and not evaluated, where one fails."""

    slacks: Any
    """A Numba function of ``(x, data)``, whose elements must all be at least 0."""
    data: Floats
    names: Sequence[str]
    variable_indices: Ints
    """The elements of x on which the slacks may depend."""


@dataclass(frozen=True)
class Density:
    """A Numba function of ``(x, data)`` that returns ``[log_density, *gradient]``.

    ``data`` may be overwritten between transitions.
    """

    function: Any
    data: Floats
    has_gradient: bool = True
    """It is False if the gradient omits a term of the density."""
    cost: float = 0.0
    """The approximate number of floating-point operations in one call."""
    domain: Domain | None = None
    """Outside it, the density is zero and `function` must not be called."""
    conditions: Conditions | None = None
    example_x: Floats | None = None
    """A point in `domain` for the trial calls that compile and inspect `function`."""

    def get_example_x(self, default: Floats) -> Floats:
        return default if self.example_x is None else self.example_x

    @property
    def needs_nonlinear_constraints(self) -> bool:
        """Whether it must not be called where a scalar nonlinear constraint is violated."""
        return bool(self.domain and self.domain.slacks)


class Target(Record):
    """Calls the density by its address, so that one compiled kernel serves every model."""

    address: int
    """It is zero for the uniform density."""
    data: Vector
    domain: tuple[DomainCheck, ...]
    """Zero or one check."""
    postsolve_map: PostsolveMap
    x: Vector
    result: Vector
    conditions_address: int
    conditions_data: Vector
    condition_slacks: Vector
    ignores_conditions: bool
    violates_conditions: bool
    """Whether a condition made the latest evaluation −∞."""

    @classmethod
    def build(cls, space: BarrierCoordinates, density: Density | None) -> Target:
        x = np.array(
            density.get_example_x(space.postsolved_centre) if density else space.postsolved_centre
        )
        address = density and get_function_address(density.function, x, density.data, 1 + len(x))
        conditions = density.conditions if density else None
        data, count = (conditions.data, len(conditions.names)) if conditions else (np.zeros(0), 0)
        conditions_address = conditions and get_function_address(conditions.slacks, x, data, count)
        return cls(
            address=address or 0,
            data=density.data if density else np.zeros(0),
            domain=[DomainCheck.build(space, density.domain)] if density and density.domain else [],
            postsolve_map=_POSTSOLVE_MAPS.get(
                space, None, lambda: PostsolveMap.from_coordinates(space)
            ),
            x=x,
            result=np.zeros(len(x) + 1),
            conditions_address=conditions_address or 0,
            conditions_data=data,
            condition_slacks=np.zeros(count),
        )


@compiled
def meets_conditions(target: Target, x: Vector) -> bool:
    """Update ``target.condition_slacks``, and return whether every condition holds at ``x``."""
    slacks, met_count = target.condition_slacks, 0
    is_defined = call_compiled(target.conditions_address, x, target.conditions_data, slacks)
    for j in range(len(slacks)):
        slacks[j] = slacks[j] if is_defined else np.nan
        met_count += slacks[j] >= 0
    return met_count == len(slacks)


@compiled
def evaluate_target(target: Target, position: Vector, gradient: Vector) -> float:
    """Write ``gradient`` and return the log-density, or −∞ if either is not finite."""
    clear(gradient)
    if target.address == 0:
        return 0.0
    result = target.result
    postsolve_position(target.postsolve_map, position, target.x)
    target.violates_conditions = not (
        target.conditions_address == 0
        or target.ignores_conditions
        or meets_conditions(target, target.x)
    )
    if target.violates_conditions:
        return -np.inf
    if len(target.domain) and not is_in_domain(target.domain[0], position, target.x):
        return -np.inf
    if not call_compiled(target.address, target.x, target.data, result):
        return -np.inf
    add_product(target.postsolve_map.linear.transposed, result[1:], gradient)
    return result[0] if all_finite(gradient) and np.isfinite(result[0]) else -np.inf
