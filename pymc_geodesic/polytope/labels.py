"""Alignment of labelled and unlabelled arguments, following pandas.

Labelled axes are matched by label. An axis without labels is matched by position, which is
ambiguous if the labelled ones are in different orders.
"""

import sys
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import issparse

Labels = list[Any] | None


class Labelled(NamedTuple):
    values: Any
    """The data without labels, as lists, a NumPy array or a sparse array."""
    row_labels: Labels = None
    """The labels of a matrix's rows."""
    last_labels: Labels = None


def split_labels(value: Any, argument: str) -> Labelled:
    """Separate the data and labels of pandas and xarray objects, tables, and lists of vectors."""
    if isinstance(value, list | tuple):
        return (
            _split_row_labels(value, argument) if any(map(_has_labels, value)) else Labelled(value)
        )
    if not _has_labels(value):
        return Labelled(value)
    if _is_library_instance("xarray", value, "DataArray"):
        axes = [list(value.indexes[dim]) if dim in value.indexes else None for dim in value.dims]
    elif _is_library_instance("pandas", value, "Series", "DataFrame"):
        axes = [list(axis) for axis in value.axes]
    else:
        axes = [None, list(value.columns)]
    return Labelled(np.asarray(value), axes[0] if len(axes) == 2 else None, axes[-1])


def _is_library_instance(library: str, value: Any, *classes: str) -> bool:
    # These libraries are slow to import, and are already loaded if value belongs to one.
    module = sys.modules.get(library)
    return module is not None and isinstance(value, tuple(getattr(module, c) for c in classes))


def _has_labels(value: Any) -> bool:
    if _is_library_instance("xarray", value, "DataArray"):
        return value.ndim > 0
    return _is_library_instance("pandas", value, "Series", "DataFrame") or _is_library_instance(
        "polars", value, "DataFrame"
    )


def _split_row_labels(rows: Sequence[Any], argument: str) -> Labelled:
    parts = {f"{argument}[{i}]": split_labels(row, argument) for i, row in enumerate(rows)}
    labels = find_shared_order({name: part.last_labels for name, part in parts.items()})
    values = [
        reorder_by_labels(part.values, part.last_labels, labels, name)
        for name, part in parts.items()
    ]
    names = [getattr(row, "name", None) for row in rows]
    return Labelled(values, names if len(set(names) - {None}) == len(rows) else None, labels)


def are_default_labels(labels: Labels) -> bool:
    """Return whether ``labels`` are absent, or are pandas' default 0, 1, …."""
    return labels is None or labels == list(range(len(labels)))


def find_shared_order(axes: dict[str, Labels], *, sort_positions: bool = False) -> Labels:
    """Return the common order of corresponding ``axes``, or None if none has labels.

    With ``sort_positions``, labels 0, 1, … are put in that order where no axis needs another.
    """
    labelled = {argument: labels for argument, labels in axes.items() if labels is not None}
    if not labelled:
        return None
    first = next(
        (name for name, labels in labelled.items() if not are_default_labels(labels)),
        next(iter(labelled)),
    )
    order = labelled[first]
    is_permutation = set(order) == set(range(len(order)))
    # In combination with explicit labels, pandas' default labels are only positions.
    positional = [
        name
        for name, axis_labels in axes.items()
        if axis_labels is None or (are_default_labels(axis_labels) and not is_permutation)
    ]
    others = [
        name
        for name, axis_labels in labelled.items()
        if axis_labels != order and name not in positional
    ]
    if positional and others and set(labelled[others[0]]) == set(order):
        raise ValueError(
            f"{first} and {others[0]} have their labels in different orders, so the order of "
            f"{positional[0]}, which has none, is ambiguous. Give it labels too, or put the others "
            "in one order (see `reindex`)."
        )
    return sorted(order) if sort_positions and is_permutation and not positional else order


def reorder_by_labels(values: Any, labels: Labels, order: Labels, argument: str) -> Any:
    """Return ``values`` with its last axis, which has ``labels``, permuted into ``order``."""
    if labels is None or order is None or labels == order:
        return values
    # A trace stores its labels as strings.
    for source, target in ((labels, order), (list(map(str, labels)), list(map(str, order)))):
        if len(source) == len(target) == len(set(source)) and set(source) == set(target):
            index_of = {label: index for index, label in enumerate(source)}
            return np.asanyarray(values)[..., [index_of[label] for label in target]]
    if are_default_labels(labels):
        return values
    unmatched = sorted(set(labels) ^ set(order), key=str)[:5]
    problem = f"{unmatched} are in only one of them" if unmatched else "some are repeated"
    raise ValueError(
        f"The labels of {argument} do not match those of the other arguments: {problem}. Use "
        f"the same labels (see `reindex`), or pass {argument}.to_numpy() to match by position."
    )


def to_vector(value: Labelled) -> Labelled:
    """Convert ``value`` to a vector if it is a single row or column."""
    values = value.values.toarray() if issparse(value.values) else value.values
    if (value.row_labels or value.last_labels) and np.shape(values)[1:] == (1,) and len(values) > 1:
        return Labelled(np.asarray(values)[:, 0], None, value.row_labels)
    if value.row_labels and np.shape(values) == (1, 1):
        return Labelled(np.ravel(values))
    return Labelled(values, None, value.last_labels)


def require_distinct_labels(labels: list[Any]) -> None:
    if len(set(labels)) < len(labels):
        repeated = Counter(labels).most_common(1)[0][0]
        raise ValueError(f"The name {repeated!r} is repeated. Give each variable its own name.")
