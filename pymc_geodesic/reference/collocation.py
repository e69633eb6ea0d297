"""Initial value problems by Chebyshev collocation (Lee and Vempala, Algorithm 3).

The solution is the polynomial whose derivative satisfies the equation at the Chebyshev nodes. Its
values there are the fixed point of Picard iteration, which evaluates the derivatives and integrates
their interpolant, and which contracts if the interval is short. States may have any shape. The time
axes come first, so ``solution(t)`` has the shape ``(*t.shape, *state.shape)``.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.polynomial import chebyshev
from numpy.typing import ArrayLike

from pymc_geodesic.common.arrays import Floats
from pymc_geodesic.common.counts import require_count

type Field = Callable[..., ArrayLike]

_MAX_ITERATIONS = 60
_MIN_ITERATIONS = 3
"""The change in iteration k behaves like (L ℓ)^k / k!, so it may grow at first and yet converge."""
_MAX_HALVINGS = 40
_ROUNDOFF = 8 * np.finfo(float).eps


class CollocationError(RuntimeError):
    """The equation could not be solved to the tolerance.

    Examples
    --------
    >>> try:
    ...     collocate(lambda t, u: -40 * u, 1.0)
    ... except CollocationError:
    ...     print("The interval is too long.")
    The interval is too long.
    """


@dataclass(frozen=True)
class Solution:
    """A piecewise polynomial that solves an equation on ``[0, duration]``.

    `collocate`, `solve_first_order` and `solve_second_order` return instances of this class.

    Attributes
    ----------
    breaks : ndarray of shape (piece_count + 1,)
        The endpoints of the pieces.
    coefficients : ndarray of shape (piece_count, degree + 1, ...)
        The Chebyshev coefficients of each piece.
    error : float
        The sum of the pieces' estimated errors, relative to ``1 + |u|``. It excludes the
        amplification of those errors by an unstable equation.
    evaluations : int
        The number of points at which the right-hand side was evaluated, including in failed pieces.

    Examples
    --------
    >>> solution = solve_first_order(lambda t, u: -u, 1.0)
    >>> solution.end.round(4)
    np.float64(0.3679)
    >>> bool(solution.error < 1e-10)
    True
    """

    breaks: Floats
    coefficients: Floats
    error: float
    evaluations: int

    def __call__(self, t: ArrayLike) -> Floats:
        """Evaluate the solution.

        Parameters
        ----------
        t : array_like
            Times in ``[0, duration]``.

        Returns
        -------
        ndarray of shape (*t.shape, *state_shape)
            The state at each time.

        Raises
        ------
        ValueError
            If a time is outside that interval.

        Examples
        --------
        >>> solve_first_order(lambda t, u: -u, 1.0)([0.5, 1.0]).round(4)
        array([0.6065, 0.3679])
        """
        t = np.asarray(t, dtype=float)
        if not np.all((t >= 0) & (t <= self.breaks[-1])):
            raise ValueError(f"The solution is known only for 0 <= t <= {self.breaks[-1]:g}.")
        piece = np.searchsorted(self.breaks[1:-1], t.ravel())
        left, right = self.breaks[piece], self.breaks[piece + 1]
        local = 2 * (t.ravel() - left) / (right - left) - 1
        basis = _evaluate_chebyshev_basis(local, self.coefficients.shape[1] - 1)
        states = np.einsum("tk,tk...->t...", basis, self.coefficients[piece])
        return states.reshape(t.shape + states.shape[1:])

    @property
    def end(self) -> Floats:
        """The state at the final time."""
        return self.coefficients[-1].sum(axis=0)


def collocate(
    field: Field,
    start: ArrayLike,
    duration: float = 1.0,
    *,
    degree: int = 16,
    vectorized: bool = False,
) -> Solution:
    """Solve ``u' = field(t, u)`` with a single polynomial (Algorithm 3).

    The iteration continues until its change is at the level of round-off, so `degree` determines
    the accuracy. `solve_first_order` instead splits the interval to reach a tolerance.

    Parameters
    ----------
    field : callable
        The right-hand side, ``field(t, u)``, which returns an array of the shape of ``u``.
    start : array_like
        The state at ``t = 0``.
    duration : float, default 1.0
        The final time.
    degree : int, default 16
        The degree of the polynomial.
    vectorized : bool, default False
        Whether `field` takes all nodes at once, along a leading axis of its arguments.

    Returns
    -------
    Solution
        The polynomial, with its estimated ``error``.

    Raises
    ------
    CollocationError
        If the iteration does not contract on ``[0, duration]``.
    ValueError
        If an argument is out of range or not finite, or `field` returns the wrong shape.

    Examples
    --------
    >>> collocate(lambda t, u: u, 1.0).end.round(6)
    np.float64(2.718282)
    """
    start = _validate_start(start, duration, degree)
    counted_field = _CountedField(field, vectorized)
    piece = _fit_piece(counted_field, start, 0.0, duration, degree, tolerance=8 * _ROUNDOFF)
    if piece is None:
        raise CollocationError(
            f"The iteration does not contract on [0, {duration:g}]. "
            "Reduce duration, or use solve_first_order, which splits the interval."
        )
    coefficients, error = piece
    return Solution(np.array([0.0, duration]), coefficients[None], error, counted_field.evaluations)


def solve_first_order(
    field: Field,
    start: ArrayLike,
    duration: float = 1.0,
    *,
    degree: int = 16,
    tolerance: float = 1e-10,
    vectorized: bool = False,
    max_pieces: int = 2000,
) -> Solution:
    """Solve ``u' = field(t, u)`` with ``u(0) = start`` on ``[0, duration]``.

    Each piece is halved until the iteration contracts on it and its estimated error is below
    `tolerance`.

    Parameters
    ----------
    field : callable
        The right-hand side, ``field(t, u)``, which returns an array of the shape of ``u``.
    start : array_like
        The state at ``t = 0``.
    duration : float, default 1.0
        The final time.
    degree : int, default 16
        The degree of each polynomial.
    tolerance : float, default 1e-10
        The maximum estimated error of each piece, relative to ``1 + |u|``.
    vectorized : bool, default False
        Whether `field` takes all nodes at once, along a leading axis of its arguments.
    max_pieces : int, default 2000
        The maximum number of subintervals.

    Returns
    -------
    Solution
        The piecewise polynomial ``u``.

    Raises
    ------
    CollocationError
        If no subdivision into at most `max_pieces` pieces reaches `tolerance`.
    ValueError
        If an argument is out of range or not finite, or `field` returns the wrong shape.

    Examples
    --------
    >>> logistic = solve_first_order(lambda t, u: u * (1 - u), 0.1, duration=10.0)
    >>> logistic([2.0, 10.0]).round(4)
    array([0.4509, 0.9996])
    """
    state = _validate_start(start, duration, degree)
    if not _ROUNDOFF <= tolerance < 1:
        raise ValueError(f"tolerance must be between {_ROUNDOFF:.0e} and 1, not {tolerance}.")
    counted_field = _CountedField(field, vectorized)
    pieces: list[Floats] = []
    breaks, length, total_error = [0.0], duration, 0.0
    while (left := breaks[-1]) < duration:
        if len(pieces) >= max_pieces or length < duration / 2**_MAX_HALVINGS:
            raise CollocationError(
                f"Collocation stalled at t = {left:.6g} of {duration:g}, after {len(pieces)} "
                f"pieces. The equation is singular, undefined or stiff there, or degree={degree} "
                f"or max_pieces={max_pieces} is too low for tolerance={tolerance:g}."
            )
        # Round-off must not leave a very short final piece.
        right = duration if left + 1.001 * length >= duration else left + length
        piece = _fit_piece(counted_field, state, left, right, degree, max(tolerance / 4, _ROUNDOFF))
        if piece is None or piece[1] > tolerance:
            length = (right - left) / 2
            continue
        coefficients, error = piece
        breaks.append(right)
        pieces.append(coefficients)
        total_error += error
        state = coefficients.sum(axis=0)
        length *= 1.5
    return Solution(np.array(breaks), np.array(pieces), total_error, counted_field.evaluations)


def solve_second_order(
    field: Field,
    position: ArrayLike,
    velocity: ArrayLike,
    duration: float = 1.0,
    *,
    degree: int = 16,
    tolerance: float = 1e-10,
    vectorized: bool = False,
    max_pieces: int = 2000,
) -> tuple[Solution, Solution]:
    """Solve ``u'' = field(t, u, u')`` on ``[0, duration]``.

    As in Theorem 69, ``u`` and ``u'`` form one system, which `solve_first_order` solves.

    Parameters
    ----------
    field : callable
        The right-hand side, ``field(t, u, u')``, which returns an array of the shape of ``u``.
    position, velocity : array_like
        The values of ``u`` and ``u'`` at ``t = 0``, with equal shapes.
    duration : float, default 1.0
        The final time.
    degree : int, default 16
        The degree of each polynomial.
    tolerance : float, default 1e-10
        The maximum estimated error of each piece, relative to ``1 + |u|``.
    vectorized : bool, default False
        Whether `field` takes all nodes at once, along a leading axis of its arguments.
    max_pieces : int, default 2000
        The maximum number of subintervals.

    Returns
    -------
    u, rate : Solution
        The solution and its first derivative.

    Raises
    ------
    CollocationError
        If no subdivision into at most `max_pieces` pieces reaches `tolerance`.
    ValueError
        If an argument is out of range or not finite, or `field` returns the wrong shape.

    Examples
    --------
    >>> u, rate = solve_second_order(lambda t, u, rate: -u, 0.0, 1.0)
    >>> u.end.round(4), rate.end.round(4)
    (np.float64(0.8415), np.float64(0.5403))
    """
    if np.shape(position) != np.shape(velocity):
        raise ValueError(
            f"position has shape {np.shape(position)} but velocity has {np.shape(velocity)}."
        )

    def evaluate_pair_field(t: Floats, pair: Floats) -> Floats:
        u, rate = pair[..., 0], pair[..., 1]
        return np.stack([rate, _validate_derivative(rate, field(t, u, rate))], axis=-1)

    pair = solve_first_order(
        evaluate_pair_field,
        np.stack([position, velocity], axis=-1),
        duration,
        degree=degree,
        tolerance=tolerance,
        vectorized=vectorized,
        max_pieces=max_pieces,
    )
    u, rate = (
        Solution(pair.breaks, pair.coefficients[..., index], pair.error, pair.evaluations)
        for index in range(2)
    )
    return u, rate


@dataclass
class _CountedField:
    """Evaluates `field` at many nodes, and counts the evaluations."""

    field: Field
    vectorized: bool
    evaluations: int = 0

    def __call__(self, times: Floats, states: Floats) -> Floats:
        self.evaluations += len(times)
        if self.vectorized:
            return _validate_derivative(states, self.field(times, states))
        pairs = zip(times, states, strict=True)
        return np.array([_validate_derivative(u, self.field(t, u)) for t, u in pairs])


def _fit_piece(
    counted_field: _CountedField,
    start: Floats,
    left: float,
    right: float,
    degree: int,
    tolerance: float,
) -> tuple[Floats, float] | None:
    """Return the coefficients and estimated error on ``[left, right]``, or None on failure."""
    rule = _build_rule(degree)
    half_length = (right - left) / 2
    times = left + half_length * (1 + rule.nodes)
    states = np.broadcast_to(start, (degree, *start.shape)).copy()
    previous_change = np.inf
    # An iterate may overflow or leave the field's domain, if the piece is too long.
    with np.errstate(all="ignore"):
        for iteration in range(_MAX_ITERATIONS):
            rates = counted_field(times, states)
            updated = start + half_length * _apply_matrix(rule.integral_at_nodes, rates)
            scale = 1 + np.abs(updated).max(axis=0)
            change = np.max(np.abs(updated - states) / scale, initial=0.0)
            states = updated
            if change <= tolerance:
                break
            has_stalled = iteration >= _MIN_ITERATIONS and change >= previous_change
            if has_stalled or not np.isfinite(change):
                return None
            previous_change = change
        else:
            return None

        coefficients = half_length * _apply_matrix(rule.integral_coefficients, rates)
        coefficients[0] += start
        # The defect p' − F(p) is close to a multiple of the Chebyshev polynomial T_d, which has
        # its maximum magnitude at the endpoints, and an integral of about 1/d of that.
        ends = np.stack([start, coefficients.sum(axis=0)])
        end_rates = counted_field(np.array([left, right]), ends)
        defect = _apply_matrix(rule.value_at_ends, rates) - end_rates
        error = change + 2 * half_length / degree * np.max(np.abs(defect) / scale, initial=0.0)
    return (coefficients, float(error)) if np.isfinite(error) else None


@dataclass(frozen=True)
class _CollocationRule:
    """Chebyshev nodes on [−1, 1], and linear maps of the interpolant through values at them."""

    nodes: Floats
    value_at_ends: Floats
    integral_coefficients: Floats
    integral_at_nodes: Floats


@cache
def _build_rule(degree: int) -> _CollocationRule:
    nodes = chebyshev.chebpts1(degree)
    interpolant = np.linalg.inv(_evaluate_chebyshev_basis(nodes, degree - 1))
    integral = chebyshev.chebint(interpolant, lbnd=-1).astype(float)
    return _CollocationRule(
        nodes=nodes,
        value_at_ends=_evaluate_chebyshev_basis(np.array([-1.0, 1.0]), degree - 1) @ interpolant,
        integral_coefficients=integral,
        integral_at_nodes=_evaluate_chebyshev_basis(nodes, degree) @ integral,
    )


def _evaluate_chebyshev_basis(points: Floats, degree: int) -> Floats:
    return np.cos(np.arccos(np.clip(points, -1, 1))[:, None] * np.arange(degree + 1))


def _apply_matrix(matrix: Floats, values: Floats) -> Floats:
    """Multiply by `matrix` along the leading axis of `values`."""
    return (matrix @ values.reshape(len(values), -1)).reshape(len(matrix), *values.shape[1:])


def _validate_derivative(state: Floats, derivative: ArrayLike) -> Floats:
    derivative = np.asarray(derivative, dtype=float)
    if derivative.shape != state.shape:
        raise ValueError(
            f"field returned shape {derivative.shape} for a state of shape {state.shape}."
        )
    return derivative


def _validate_start(start: ArrayLike, duration: float, degree: int) -> Floats:
    if not 0 < duration < np.inf:
        raise ValueError(f"duration must be positive and finite, not {duration}.")
    require_count("degree", degree)
    start = np.array(start, dtype=float)
    if not np.isfinite(start).all():
        raise ValueError("The initial state contains NaN or infinity.")
    return start
