"""Store 64-bit integers exactly in float64 arrays, whose significands have only 53 bits."""

from collections.abc import Iterator

import numpy as np
from pytensor.graph.basic import Variable


def count_words(dtype: str) -> int:
    """Return the number of float64 values needed to store one value of ``dtype`` exactly."""
    return 2 if dtype in ("int64", "uint64") else 1


def split_words(value: Variable) -> list[Variable]:
    """Split ``value`` into `count_words` float64 variables: itself, or its high and low 32 bits."""
    if count_words(value.dtype) == 1:
        return [value.astype("float64")]
    radix = np.array(2**32, value.dtype)[()]
    return [(value // radix).astype("float64"), (value % radix).astype("float64")]


def join_words(words: Iterator[Variable], dtype: str) -> Variable:
    """Invert `split_words`, consuming `count_words` items of ``words``."""
    value = next(words).astype(dtype)
    if count_words(dtype) == 1:
        return value
    return value * np.array(2**32, dtype)[()] + next(words).astype(dtype)
