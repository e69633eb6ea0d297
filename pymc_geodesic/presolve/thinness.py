"""Rejection of sets that are too thin in an oblique direction for their precision."""

import numpy as np

from pymc_geodesic.linalg import csr
from pymc_geodesic.linalg.roundoff import EPSILON
from pymc_geodesic.presolve.centre import Centre
from pymc_geodesic.presolve.constraints import Constraints
from pymc_geodesic.presolve.system import INWARD, System

_MAX_ASPECT_RATIO = 1e12
"""At this ratio of a row's terms to its slack, round-off is 2e-4 of the slack."""
_MIN_ROUND_OFF_MULTIPLE = 4
"""A set thinner than this many round-off errors of its coefficients may be an artefact of them."""


def build_thinness_error(reason: str) -> FloatingPointError:
    return FloatingPointError(
        f"{reason}: the set is about as thin as round-off error. State intended equalities as "
        "equalities, subtract large offsets, and give a very thin direction a variable of its own."
    )


def require_resolvable(constraints: Constraints, system: System, centre: Centre) -> None:
    """Raise `FloatingPointError` if round-off could dominate a row's slack at ``centre``.

    Bounds need no test: their slack is one subtraction, which is accurate at any scale.
    """
    n = system.n
    slack = np.where(
        system.has_limit,
        INWARD * (system.evaluate_quantities(centre.point) - system.limits),
        np.inf,
    )
    row_slack, rows = slack[:, n:].min(axis=0), system.matrix
    # If an offset dominates a slack, the estimated scales are themselves round-off.
    if np.any(row_slack < _MIN_ROUND_OFF_MULTIPLE * EPSILON * (abs(rows) @ np.abs(centre.point))):
        raise build_thinness_error("A row's slack at the centre is within its round-off")
    aspect_ratio = np.max(csr.compute_row_norms(rows, centre.scale) / row_slack, initial=0)
    limit = min(_MAX_ASPECT_RATIO, 1 / (_MIN_ROUND_OFF_MULTIPLE * constraints.precision))
    if aspect_ratio > limit:
        raise build_thinness_error(
            f"The set's aspect ratio is {aspect_ratio:.0e}, and at the precision of its "
            f"coefficients the limit is {limit:.0e}"
        )
