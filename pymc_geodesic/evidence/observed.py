"""Constraints with ``observed=True`` as factors of the likelihood."""

from dataclasses import replace

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from scipy.linalg import null_space, svdvals
from scipy.sparse import vstack

from pymc_geodesic.common.memory import require_memory
from pymc_geodesic.model.constraints.region import Region
from pymc_geodesic.model.constraints.slacks import Slack
from pymc_geodesic.presolve import presolve


def remove_prior_constraints(region: Region) -> dict[str, Variable]:
    """Return each Potential by name, without the constraints that have ``observed=False``."""
    terms = region.build_residual_potentials()
    for potential, proven in region.proven.items():
        if observed := [part.build_log_indicator() for part in proven if part.is_observed]:
            terms[potential.name] = pt.add(terms[potential.name].sum(), *observed)
    return terms


def remove_observed_slacks(region: Region) -> Region:
    return replace(region, slacks=[slack for slack in region.slacks if not slack.is_observed])


def compute_observed_log_measure(region: Region) -> tuple[float, int]:
    """Return the log-factor from a volume integral to the observed equalities' density, and a rank.

    By the coarea formula the factor is ``-log det(A P Aᵀ) / 2``, where A holds the equalities' rows
    and P projects onto the prior's affine hull. For dependent rows the pseudo-determinant gives the
    density with respect to volume on their range. The rank is that of ``A P``.
    """
    observed: list[Slack] = [slack for slack in region.slacks if slack.is_observed]
    if not observed:
        return 0.0, 0
    prior = remove_observed_slacks(region)
    rank = presolve(prior.constraints).dim - presolve(region.constraints).dim
    if rank == 0:
        return 0.0, 0
    size, equalities = region.layout.size, prior.constraints.A_eq
    require_memory(24.0 * size**2, "The density of observed equalities", "Use fewer variables.")
    hull = null_space(equalities.toarray()) if equalities.shape[0] else np.eye(size)
    rows = [slack.form.to_matrix(region.layout) for slack in observed if slack.is_equality]
    projected = vstack(rows) @ hull if rows else np.zeros((0, size))
    if not rows or np.linalg.matrix_rank(projected) != rank:
        raise ValueError(
            "The observed constraints have probability zero, since inequalities among the model's "
            "constraints imply an equality. State that equality with pt.eq."
        )
    return -float(np.log(svdvals(projected)[:rank]).sum()), rank
