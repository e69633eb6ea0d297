"""`Estimate`: a logarithm with its Monte Carlo error."""

from dataclasses import dataclass
from math import floor, hypot, log, log10


@dataclass(frozen=True, repr=False)
class Estimate:
    """A Monte Carlo estimate of a natural logarithm, with its standard error.

    Estimates can be negated, and added to or subtracted from numbers and other estimates, as for
    the Bayes factor of two models. Their errors are assumed to be independent.
    ``float(estimate)`` returns `value`.

    Parameters
    ----------
    value : float
        The estimated logarithm.
    error : float
        The Monte Carlo standard error of `value`. If it is small, it is also the relative error of
        ``exp(value)``.

    Examples
    --------
    >>> from pymc_geodesic import Estimate
    >>> difference = Estimate(3.0, 0.3) - Estimate(1.0, 0.4)
    >>> difference
    2.00 ± 0.50 (the log of 7.39)
    >>> difference.value, difference.error
    (2.0, 0.5)
    """

    value: float
    error: float

    def __float__(self) -> float:
        return float(self.value)

    def __neg__(self) -> Estimate:
        return Estimate(-self.value, self.error)

    def __add__(self, other: Estimate | float) -> Estimate:
        error = other.error if isinstance(other, Estimate) else 0.0
        return Estimate(self.value + float(other), hypot(self.error, error))

    __radd__ = __add__

    def __sub__(self, other: Estimate | float) -> Estimate:
        return self + -other

    def __rsub__(self, other: float) -> Estimate:
        return -self + other

    def __repr__(self) -> str:
        digits = min(max(1 - floor(log10(self.error)), 0), 6) if self.error else 6
        exponential = self._format_exponential()
        return f"{self.value:.{digits}f} ± {self.error:.{digits}f} (the log of {exponential})"

    def _format_exponential(self) -> str:
        """Format ``exp(value)``, which may be outside the floating-point range."""
        exponent, fraction = divmod(self.value / log(10), 1)
        if -4 <= exponent < 3:
            return f"{10 ** (exponent + fraction):.3g}"
        mantissa, carry = f"{10**fraction:.2e}".split("e")
        return f"{mantissa}e{int(exponent) + int(carry):+d}"
