"""Points in the unit cube: a shifted lattice sequence, and the scrambled Sobol sequence."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic, overload

from pymc_geodesic.gaussian.special import compute_sine_map, prefer_wide_vectors
from pymc_geodesic.jit import Matrix, Vector, compiled, compiled_with_runtime

MAX_DIMENSION = 1000
MAX_LEVEL = 22
"""Each sequence has ``2**MAX_LEVEL`` points."""
MIN_FRACTION = 2.0**-52
"""The minimum distance of a point from a face of the cube."""

_LATTICE_GENERATORS = np.array([[1, 150889, 0], [1, 148129, 38701]])
"""For two and three coordinates, from a beam search over their bits for the least worst-case
error in a Korobov space, at each power of two up to 2**18 points."""


def _get_directions() -> Any:
    """`MAX_LEVEL` direction numbers for each coordinate, as 32-bit fractions.

    Point ``2**k`` of SciPy's sequence is the XOR of the direction numbers k and k - 1. Using it
    in place of number k only permutes each leading block of a power of two.
    """
    # Importing it is slow, and is needed only to compile.
    from scipy.stats import qmc

    engine, columns = qmc.Sobol(MAX_DIMENSION, scramble=False), []
    engine.random(1)
    for level in range(MAX_LEVEL):
        columns.append(engine.fast_forward(2**level - engine.num_generated).random(1)[0])
    return (2.0**32 * np.column_stack(columns)).astype(np.uint32)


@overload(_get_directions)
def _embed_directions() -> Callable[[], Any]:
    """The table takes a second to compute, so it is stored in the cached machine code."""
    directions = _get_directions()
    return lambda: directions


@intrinsic
def _reverse_bits(context: Any, word: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bitreverse(arguments[0])

    return types.uint32(types.uint32), generate


@compiled
def _hash_integer(value: int) -> Any:
    """The output function of SplitMix64."""
    state = np.uint64(value + 1) * np.uint64(0x9E3779B97F4A7C15)
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return state ^ (state >> np.uint64(31))


@compiled
def fill_lattice_points(points: Matrix, weights: Vector, seed: int, start: int) -> None:
    """Write a point into each column, and its weight, which has a mean of 1.

    The sine map makes an integrand smooth and periodic, so that the error falls quickly.
    """
    prefer_wide_vectors()
    for k in range(len(weights)):
        weights[k] = 1.0
    for i in range(len(points)):
        generator = np.uint32(_LATTICE_GENERATORS[len(points) - 2, i])
        shift = np.uint32(_hash_integer(seed * MAX_DIMENSION + i))
        for k in range(len(weights)):
            word = np.uint32(_reverse_bits(np.uint32(start + k)) * generator + shift)
            point, slope = compute_sine_map((word + 0.5) * 2.0**-32)
            points[i, k] = min(max(point, MIN_FRACTION), 1 - MIN_FRACTION)
            weights[k] *= slope


@compiled
def _choose_sobol_coordinate(index: int, dimension: int, seed: int) -> int:
    """Rotate the indices between consecutive powers of two, by an offset that follows the seed.

    Some pairs of Sobol coordinates are poorly distributed. Without the rotation, every box would
    have their large error in the derivative in the same correlation.
    """
    start = 1
    while 2 * start <= index:
        start *= 2
    if index < start:
        return index
    offset = np.int64(_hash_integer(seed * MAX_DIMENSION + start) >> np.uint64(48))
    return int(start + (index + offset) % (min(2 * start, dimension) - start))


@compiled_with_runtime
def fill_sobol_points(points: Matrix, seed: int, start: int) -> None:
    """Write a point into each column. Their count is a power of two that divides ``start``."""
    dimension, count = points.shape
    directions = _get_directions()
    # With the bits reversed, a sum or a product changes each bit by a function of the more
    # significant bits alone, which is a nested scrambling.
    words = np.empty(count, np.uint32)
    for i in range(dimension):
        numbers = directions[_choose_sobol_coordinate(i, dimension, seed)]
        first, level = np.uint32(0), 0
        while start >> level:
            if start >> level & 1:
                first = np.uint32(first ^ numbers[level])
            level += 1
        words[0], level = _reverse_bits(first), 0
        while 1 << level < count:
            number = _reverse_bits(numbers[level])
            for k in range(1 << level):
                words[np.uint64(k + (1 << level))] = words[k] ^ number
            level += 1
        key = _hash_integer(seed * MAX_DIMENSION + i)
        addend, multiplier = np.uint32(key), np.uint32(key >> np.uint64(32) | np.uint64(1))
        for k in range(count):
            word = np.uint32(np.uint32(words[k] + addend) * multiplier)
            word = np.uint32(word ^ word * np.uint32(0x9E3779B6))
            word = np.uint32(np.uint32(word + multiplier) * np.uint32(addend >> 8 | 1))
            word = np.uint32(word ^ word * np.uint32(0x7F4A7C16))
            points[i, k] = (_reverse_bits(word) + 0.5) * 2.0**-32
