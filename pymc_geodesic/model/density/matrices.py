"""Add a region's matrix inequalities to its compiled functions. They need no compilation."""

from dataclasses import replace

import numpy as np

from pymc_geodesic.geometry.domain import Domain
from pymc_geodesic.geometry.target import Density
from pymc_geodesic.metrics.nonlinear import ConstraintFunctions
from pymc_geodesic.model.constraints.region import Region


def add_matrices(
    functions: ConstraintFunctions | None, region: Region
) -> ConstraintFunctions | None:
    """Extend ``functions``, which evaluate ``region.scalar_nonlinear``, to all nonlinear slacks."""
    if not region.matrices:
        return functions
    names = [label for slack in region.nonlinear for label in slack.labels]
    functions = functions or ConstraintFunctions.build_empty(region.layout.size)
    return replace(functions, names=names, matrices=region.matrices)


def restrict_domain(
    density: Density, functions: ConstraintFunctions | None, region: Region
) -> Density:
    """Keep ``density`` from being called with a matrix that must be definite and is not."""
    is_required = np.array(
        [slack.is_eigenvalue for slack in region.scalar_nonlinear for _ in slack.labels], bool
    )
    if not (functions and is_required.any()):
        return replace(density, domain=Domain(region.matrices))
    return replace(
        density, domain=Domain(region.matrices, functions.slacks, functions.data, is_required)
    )
