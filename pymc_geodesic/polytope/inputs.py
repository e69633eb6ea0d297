"""Validation of the user's arrays, and their conversion to `Constraints`."""

from typing import Any

import numpy as np
from scipy.sparse import csr_array, issparse

from pymc_geodesic.common.arrays import Floats, Ints
from pymc_geodesic.linalg import csr
from pymc_geodesic.linalg.roundoff import EPSILON
from pymc_geodesic.polytope.labels import (
    Labelled,
    Labels,
    are_default_labels,
    find_shared_order,
    reorder_by_labels,
    require_distinct_labels,
    split_labels,
    to_vector,
)
from pymc_geodesic.presolve.constraints import Constraints


def read_constraints(
    A_ub: Any, b_ub: Any, A_eq: Any, b_eq: Any, lb: Any, ub: Any, names: Any
) -> tuple[Constraints, Labels]:
    """Return validated copies of the arguments of `Polytope`, and any labels of the variables."""
    given = {"A_ub": split_labels(A_ub, "A_ub"), "A_eq": split_labels(A_eq, "A_eq")}
    given |= {"lb": to_vector(split_labels(lb, "lb")), "ub": to_vector(split_labels(ub, "ub"))}
    order = _find_variable_order(names, given)
    values = {
        argument: reorder_by_labels(each.values, each.last_labels, order, argument)
        for argument, each in given.items()
    }
    labels = None if names is None and are_default_labels(order) else order
    matrices = {argument: _read_matrix(values[argument], argument) for argument in ("A_ub", "A_eq")}
    lower, upper = (
        _read_vector(values["lb"], "lb", -np.inf),
        _read_vector(values["ub"], "ub", np.inf),
    )

    counts = {argument: rows.shape[1] for argument, rows in matrices.items() if rows is not None}
    counts |= {
        argument: len(bound) for argument, bound in (("lb", lower), ("ub", upper)) if bound.ndim
    }
    if labels is not None:
        counts.setdefault("names", len(labels))
    n = _count_variables(counts)
    precision = max(_get_precision(A_ub), _get_precision(A_eq))
    A_ub, b_ub, ub_names = _read_rows("ub", matrices["A_ub"], given["A_ub"].row_labels, b_ub, n)
    A_eq, b_eq, eq_names = _read_rows("eq", matrices["A_eq"], given["A_eq"].row_labels, b_eq, n)
    if np.isinf(b_eq).any():
        raise ValueError(
            f"b_eq[{np.isinf(b_eq).argmax()}] is infinite or None. Give a number, or drop that row."
        )
    names = [f"x[{j}]" for j in range(n)] if labels is None else [str(name) for name in labels]
    rows, bounds = (A_ub, b_ub, A_eq, b_eq), (np.full(n, lower), np.full(n, upper))
    return Constraints(*rows, *bounds, names, ub_names, eq_names, precision), labels


def read_points(x: Any, names: list[str], labels: Labels) -> Floats:
    """Return the points ``x``, with the last axis in the order of the polytope's variables."""
    values, _, point_labels = split_labels(x, "x")
    if (
        labels is None
        and not are_default_labels(point_labels)
        and point_labels
        and set(point_labels) == set(range(len(names)))
    ):
        raise ValueError(
            "The labels of x are its positions, out of order, so its meaning is ambiguous. Pass "
            "x.sort_index() to match by label, or x.to_numpy() to match by position."
        )
    if labels is not None or set(point_labels or ()) == set(names):
        values = reorder_by_labels(values, point_labels, labels or names, "x")
    points = _read_numbers(values, "x")
    if points.shape[-1:] != (len(names),):
        raise ValueError(
            f"x has shape {points.shape}. Its last axis must hold the {len(names)} variables."
        )
    return points


def read_indices(names: Any, labels: list) -> Ints:
    """Return the index of each variable in ``names``, which may be one name, or None for all."""
    if names is None:
        return np.arange(len(labels))
    index_of = {key: index for index, label in enumerate(labels) for key in (str(label), label)}
    is_single = isinstance(names, str) or not np.iterable(names)
    names = (
        [names] if is_single or (isinstance(names, tuple) and names in index_of) else list(names)
    )
    if unknown := [name for name in names if name not in index_of]:
        raise ValueError(
            f"names holds {unknown[:5]}, which the polytope does not have. Its variables' names "
            f"begin with {labels[:5]}."
        )
    return np.array([index_of[name] for name in names], dtype=np.int64)


def read_vertices(points: Any, names: Any) -> tuple[Floats, Labels]:
    """Return ``points`` as an array with one point in each row, and any labels of the variables."""
    given = split_labels(points, "points")
    order = _find_variable_order(names, {"points": given})
    values = reorder_by_labels(given.values, given.last_labels, order, "points")
    vertices = _read_numbers(values.toarray() if issparse(values) else values, "points")
    if vertices.ndim != 2 or vertices.size == 0:
        raise ValueError(
            f"points has shape {vertices.shape}. Give a row for each point and a column for each "
            "variable."
        )
    if not np.isfinite(vertices).all():
        raise ValueError(f"points[{np.isfinite(vertices).all(axis=1).argmin()}] is not finite.")
    if _get_precision(points) > EPSILON:
        vertices = vertices.astype(np.float32)
    return vertices, None if names is None and are_default_labels(order) else order


def _find_variable_order(names: Any, given: dict[str, Labelled]) -> Labels:
    if isinstance(names, str):
        raise TypeError(f"names must hold one name for each variable, such as [{names!r}, ...].")
    if names is None:
        axes = {argument: each.last_labels for argument, each in given.items() if _has_axis(each)}
        order = find_shared_order(axes, sort_positions=True)
    else:
        order = names.tolist() if isinstance(names, np.ndarray) else list(names)
    require_distinct_labels(order or [])
    return order


def _has_axis(value: Labelled) -> bool:
    values = value.values
    return bool(values) if isinstance(values, list | tuple) else getattr(values, "ndim", 0) > 0


def _get_precision(matrix: Any) -> float:
    """Return the machine epsilon of the least precise elements of ``matrix``."""
    if isinstance(matrix, list | tuple):
        return max(map(_get_precision, matrix), default=EPSILON)
    if isinstance(matrix, float | int | None):
        return EPSILON
    # A table's columns may each have a type of their own.
    columns = [matrix[c] for c in matrix.columns] if hasattr(matrix, "columns") else [matrix]
    arrays = [each.tocoo().data if issparse(each) else np.asarray(each) for each in columns]
    rounded = (a for a in arrays if a.dtype.kind == "f" and _restore_decimals(a).dtype == a.dtype)
    return max([EPSILON, *(float(np.finfo(a.dtype).eps) for a in rounded)])


def _restore_decimals(array: np.ndarray) -> np.ndarray:
    """Convert an ``array`` of short decimals in a narrow type to doubles: 0.1 in float32 is 0.1.

    Any other array is returned unchanged, since rounding it again would violate its exact
    relations.
    """
    if array.dtype.kind != "f" or array.dtype.itemsize >= 8:
        return array
    distinct, inverse = np.unique(array, return_inverse=True)
    digits = np.finfo(array.dtype).precision
    # Integer values, which include all large ones, are already exact.
    decimals = np.array([v if v % 1 == 0 else float(f"{v:.{digits}g}") for v in distinct.tolist()])
    is_decimal = np.array_equal(decimals.astype(array.dtype), distinct, equal_nan=True)
    return decimals[inverse].reshape(array.shape) if is_decimal else array


def _read_numbers(value: Any, argument: str, default: float = np.nan) -> Floats:
    """Return ``value`` as a new float array, with ``default`` for None and masked elements."""
    try:
        masked = np.ma.asarray(value)
        array = np.asarray(masked)
        if array.dtype == object:
            array = np.where([[x is None for x in array.flat]], default, array.ravel()).reshape(
                array.shape
            )
        if array.dtype.kind not in "biufO":
            raise TypeError(f"found {array.dtype}")
        return np.where(np.ma.getmask(masked), default, _restore_decimals(array).astype(float))
    except (TypeError, ValueError) as error:
        elements = value if isinstance(value, list | tuple) else [value]
        if any(hasattr(element, "owner") for element in elements):
            raise ValueError(
                f"{argument} holds a PyMC variable, but a Polytope must be constant: otherwise its "
                "volume would be missing from the density. Use pm.Flat with `constrain` instead."
            ) from None
        raise ValueError(
            f"{argument} must hold only real numbers, in rows of equal length ({error})."
        ) from None


def _read_matrix(value: Any, argument: str) -> csr_array | None:
    if value is None:
        return None
    if not issparse(value):
        value = _read_numbers(value, argument)
        if value.shape == (0,):
            return None
    if value.ndim not in (1, 2):
        raise ValueError(
            f"{argument} has shape {value.shape}. Give a matrix with a row for each constraint "
            "and a column for each variable, or a vector for a single constraint."
        )
    if value.ndim == 1:
        value = value.reshape((1, -1))
    if issparse(value):
        nonzeros = value.tocoo()
        rows, columns, values = nonzeros.row, nonzeros.col, _read_numbers(nonzeros.data, argument)
    else:
        rows, columns = value.nonzero()
        values = value[rows, columns]
    if not np.isfinite(values).all():
        index = np.isfinite(values).argmin()
        description = "NaN" if np.isnan(values[index]) else "infinite"
        raise ValueError(
            f"{argument}[{rows[index]}, {columns[index]}] is {description}. "
            "Coefficients must be finite; write 0 for a variable that is not in the constraint."
        )
    return csr.build_from_terms(rows.astype(np.int64), columns, values, value.shape)


def _read_vector(value: Any, argument: str, default: float) -> Floats:
    """Return ``value`` as a scalar or a vector. A single row or column counts as a vector."""
    array = _read_numbers(value, argument, default)
    if array.ndim == 2 and 1 in array.shape:
        array = array.ravel()
    if array.ndim > 1:
        raise ValueError(
            f"{argument} has shape {array.shape}. Give a vector, or one number for all."
        )
    if np.isnan(array).any():
        location = f"{argument}[{np.isnan(array).argmax()}]" if array.ndim else argument
        remedy = "Give a number" if argument == "b_eq" else f"Write {default} or None for no limit"
        raise ValueError(f"{location} is NaN. {remedy}.")
    return array


def _count_variables(counts: dict[str, int]) -> int:
    if len(set(counts.values())) > 1:
        summary = ", ".join(f"{argument} has {count}" for argument, count in counts.items())
        raise ValueError(
            f"The arguments disagree on the number of variables: {summary}. Give each matrix one "
            "column, and lb, ub and names one element, for each variable."
        )
    if not any(counts.values()):
        raise ValueError(
            "The number of variables is unknown. Give a matrix, names, or a bound as a vector, "
            "such as lb=np.zeros(n)."
        )
    return max(counts.values())


def _read_rows(
    kind: str, matrix: csr_array | None, labels: Labels, rhs: Any, n: int
) -> tuple[csr_array, Floats, list[str]]:
    A, b = f"A_{kind}", f"b_{kind}"
    if matrix is None:
        if rhs is not None and np.size(rhs):
            raise ValueError(f"{b} was given without {A}. Give both, or use lb and ub for bounds.")
        return csr_array((0, n)), np.zeros(0), []
    m = matrix.shape[0]
    if rhs is None and m:
        raise ValueError(f"{A} was given without {b}. Give both; {b}=0 serves for every row.")
    rhs = to_vector(split_labels(rhs, b))
    if are_default_labels(labels) and rhs.last_labels and set(rhs.last_labels) != set(labels or ()):
        labels = rhs.last_labels
    values = _read_vector(reorder_by_labels(rhs.values, rhs.last_labels, labels, b), b, np.inf)
    if values.ndim and len(values) != m:
        raise ValueError(
            f"{A} has {m} rows but {b} has {len(values)} elements. Give one for each row, or one "
            "number for all."
        )
    if labels is None or set(labels) == set(range(m)):
        labels = [f"{A}[{i}]" for i in range(m)]
    names = [str(label) for label in labels]
    return matrix, np.full(m, values), names
