"""The errors that describe a constraint set, or a density on it."""

import contextlib
import os
from pathlib import Path

INTERNAL_FILE_PREFIXES = (f"{Path(__file__).parents[1]}{os.sep}", contextlib.__file__)
"""The frames that a warning skips to name the user's line. `report_progress` adds the second."""


class InfeasibleError(ValueError):
    """No point satisfies all the constraints."""


class UnboundedError(ValueError):
    """A uniform distribution was requested on a set of infinite volume."""


class NoValidPointError(ValueError):
    """The log-density or its gradient is not finite at a chain's initial point."""


class StepSizeCollapseError(FloatingPointError):
    """Warm-up has reduced the step size so far that the chain no longer moves."""


class TooCoupledError(ValueError):
    """So many nonlinear constraints are coupled that sampling would take hours."""


class RandomDensityError(ValueError):
    """The log-density is itself random, as with minibatches."""


class UnreliableError(RuntimeError):
    """No estimate with a reliable standard error could be computed."""
