"""Compound steps: keep the names of statistics distinct, and start from a feasible point."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

from pymc.blocking import PointType, StatsType
from pymc.step_methods.compound import CompoundStep

from pymc_geodesic.compat.wrapping import report_changed_internals, wrap_function


def flatten_steps(items: Iterable[Any]) -> Iterator[Any]:
    """Yield the leaves of nested lists, tuples and compound steps.

    Every attribute of a compound step is searched, so that no attribute name is relied on.
    """
    for item in items:
        if isinstance(item, CompoundStep):
            yield from flatten_steps(getattr(item, "__dict__", {}).values())
        elif isinstance(item, list | tuple):
            yield from flatten_steps(item)
        else:
            yield item


def find_steps(item: Any, step_class: type) -> list[Any]:
    """Return the instances of ``step_class`` among the leaves of ``item``."""
    return [step for step in flatten_steps([item]) if isinstance(step, step_class)]


def patch_compound_step(step_class: type) -> None:
    wrap_function(CompoundStep, "__init__", partial(_initialize_compound, step_class))


def _initialize_compound(
    step_class: type, original: Any, compound: CompoundStep, *args: Any, **kwargs: Any
) -> None:
    """Rename the statistics before ``original`` runs, since it copies their names."""
    args = tuple(map(_materialize_iterable, args))
    kwargs = {name: _materialize_iterable(value) for name, value in kwargs.items()}
    if geodesic_steps := find_steps([*args, *kwargs.values()], step_class):
        with report_changed_internals("join a compound step", "CompoundStep"):
            _prefix_statistics(args[0] if args else kwargs["methods"], step_class)
        compound.step = partial(_step_from_feasible_point, compound, geodesic_steps)
    original(compound, *args, **kwargs)


def _materialize_iterable(argument: Any) -> Any:
    """Convert an iterable of steps to a list, so that it can be both searched and passed on."""
    is_unchanged = isinstance(argument, str | list | tuple | dict)
    return list(argument) if isinstance(argument, Iterable) and not is_unchanged else argument


def _prefix_statistics(steps: list[Any], step_class: type) -> None:
    """A statistic that two ``steps`` emit gains an axis, which breaks ArviZ's plots."""
    geodesic_steps: list[Any] = [step for step in steps if isinstance(step, step_class)]
    other_steps = flatten_steps(step for step in steps if step not in geodesic_steps)
    has_name_conflict = any(
        "diverging" in getattr(step, "stats_dtypes_shapes", ()) for step in other_steps
    )
    for index, step in enumerate(geodesic_steps, start=has_name_conflict):
        step.set_statistics_prefix("" if index == 0 else f"geodesic{index if index > 1 else ''}_")


def _step_from_feasible_point(
    compound: CompoundStep, geodesic_steps: list[Any], point: PointType
) -> tuple[PointType, StatsType]:
    """PyMC's default initial point is often infeasible, and a step that ran first would fail."""
    for step in geodesic_steps:
        point = step.ensure_feasible(point)
    return type(compound).step(compound, point)
