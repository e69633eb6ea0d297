"""Comparison by value, where ``==`` would compare elementwise or by identity."""

from dataclasses import is_dataclass
from typing import Any

import numpy as np
from scipy.sparse import issparse


def have_equal_values(first: Any, second: Any) -> bool:
    """Return whether two dense or sparse arrays, or nested containers of them, are equal."""
    if issparse(first):
        return first.shape == second.shape and (first != second).nnz == 0
    if isinstance(first, np.ndarray | np.number | float):
        return np.array_equal(first, second, equal_nan=True)
    if type(first) is not type(second):
        return False
    if isinstance(first, dict):
        return first.keys() == second.keys() and all(
            have_equal_values(first[k], second[k]) for k in first
        )
    if isinstance(first, list | tuple):
        return len(first) == len(second) and all(map(have_equal_values, first, second, strict=True))
    return (
        have_equal_values(vars(first), vars(second))
        if is_dataclass(first)
        else bool(first == second)
    )


class ComparedByValue:
    """A base class for dataclasses that hold arrays. Declare them with ``eq=False``."""

    def __eq__(self, other: object) -> bool:
        return have_equal_values(self, other)
