"""A standard normal restricted to each of many intervals: masses and quantiles, in any tail.

A table has a column for each interval. Each function makes several short passes over the columns,
which the processor pipelines better than one long pass.
"""

import numpy as np

from pymc_geodesic.gaussian.special import (
    SQRT_TWO_PI,
    compute_exp,
    compute_log,
    compute_scaled_tail,
    compute_tail_quantile,
    prefer_wide_vectors,
)
from pymc_geodesic.jit import Matrix, Vector, compiled

# The rows of a table. The caller writes the first three.
LOWER, UPPER, WIDTH = range(3)
MASS, LOG_SCALE, LOWER_HAZARD, UPPER_HAZARD, QUANTILE, INVERSE_DENSITY = range(3, 9)
"""Masses and densities are divided by ``exp(LOG_SCALE)``, so that they do not underflow. A hazard
is the restricted density at that end. `INVERSE_DENSITY` is taken at the quantile."""
# Each interval is reflected so that its end nearer to zero is the lower one.
_NEAR, _NEAR_TAIL, _FAR_TAIL, _NEAR_DENSITY, _FAR_DENSITY, _SIGN, _RADIUS = range(9, 16)
TABLE_HEIGHT = 16

INFINITY = 1e100
"""Stands for an absent bound, so that its product with a zero density is zero."""
_MAX_TRAPEZOID_WIDTH = 2e-5
"""Below it a difference of tails has more round-off than the trapezoid rule has error."""


@compiled
def measure_intervals(table: Matrix, is_two_sided: bool) -> None:
    """Write the masses and the hazards. Unless ``is_two_sided``, each has an absent bound."""
    prefer_wide_vectors()
    count = table.shape[1]
    for k in range(count):
        near = max(table[LOWER, k], -table[UPPER, k])
        table[_NEAR, k], table[LOG_SCALE, k] = near, -0.5 * max(near, 0.0) ** 2
        table[_NEAR_DENSITY, k] = compute_exp(-0.5 * min(near, 0.0) ** 2)
    for k in range(count):
        table[_NEAR_TAIL, k] = table[_NEAR_DENSITY, k] * compute_scaled_tail(abs(table[_NEAR, k]))
    if is_two_sided:
        for k in range(count):
            far, offset = max(table[UPPER, k], -table[LOWER, k]), max(table[_NEAR, k], 0.0)
            density = compute_exp(0.5 * (offset - far) * (offset + far))
            table[_FAR_DENSITY, k] = density
            table[_FAR_TAIL, k] = density * compute_scaled_tail(far)
    else:
        for k in range(count):
            table[_FAR_DENSITY, k] = table[_FAR_TAIL, k] = 0.0
    for k in range(count):
        near, width, tail = table[_NEAR, k], table[WIDTH, k], table[_NEAR_TAIL, k]
        near_density, far_density = table[_NEAR_DENSITY, k], table[_FAR_DENSITY, k]
        difference = (tail if near > 0 else 1 - tail) - table[_FAR_TAIL, k]
        trapezoid = width * (near_density + far_density) * (0.5 / SQRT_TWO_PI)
        mass = trapezoid if width * max(near, 1.0) < _MAX_TRAPEZOID_WIDTH else difference
        is_reflected, scale = near != table[LOWER, k], 1 / (SQRT_TWO_PI * mass)
        table[MASS, k] = mass
        table[LOWER_HAZARD, k] = scale * (far_density if is_reflected else near_density)
        table[UPPER_HAZARD, k] = scale * (near_density if is_reflected else far_density)


@compiled
def compute_log_mass(table: Matrix, column: int) -> float:
    return np.log(table[MASS, column]) + table[LOG_SCALE, column]


@compiled
def invert_intervals(table: Matrix, fractions: Vector) -> None:
    """Write the `QUANTILE` above which each fraction of a measured interval's mass lies."""
    prefer_wide_vectors()
    count = table.shape[1]
    for k in range(count):
        near, mass, fraction = table[_NEAR, k], table[MASS, k], fractions[k]
        is_reflected = near != table[LOWER, k]
        above = table[_FAR_TAIL, k] + mass * (1 - fraction if is_reflected else fraction)
        below = table[_NEAR_TAIL, k] + mass * (fraction if is_reflected else 1 - fraction)
        is_negative = (near < 0) & (below < above)
        table[_SIGN, k] = 1.0 if is_negative == is_reflected else -1.0
        log_tail = compute_log(below if is_negative else above)
        table[_RADIUS, k] = np.sqrt(-2 * (table[LOG_SCALE, k] + log_tail))
    for k in range(count):
        table[QUANTILE, k] = compute_log(table[_RADIUS, k])
    for k in range(count):
        magnitude = compute_tail_quantile(table[_RADIUS, k], table[QUANTILE, k])
        table[QUANTILE, k] = table[_SIGN, k] * magnitude
    for k in range(count):
        exponent = table[LOG_SCALE, k] + 0.5 * table[QUANTILE, k] ** 2
        table[INVERSE_DENSITY, k] = SQRT_TWO_PI * table[MASS, k] * compute_exp(exponent)
