"""Split a set into factors that share no constraint."""

import numpy as np
from scipy import sparse

from pymc_geodesic.common.arrays import Ints
from pymc_geodesic.linalg import csr
from pymc_geodesic.presolve.reduced import Reduced


def split_into_factors(reduced: Reduced, target_size: int) -> list[tuple[Ints, Reduced]]:
    """Return the indices in ``z`` and the set of each factor, whose variables are those of ``z``.

    Small blocks are merged into factors of about ``target_size`` variables and rows. If there is
    only one factor, or a cap may couple them, the list is empty.
    """
    variable_count, equality_count = len(reduced.centre), reduced.E.shape[0]
    if reduced.caps or variable_count == 0:
        return []
    _, labels = csr.label_blocks(sparse.vstack([reduced.E, reduced.A], format="csr"))
    sizes = np.bincount(labels)
    order = np.argsort(sizes, kind="stable")
    factor_labels = np.empty_like(sizes)
    starts = np.cumsum(sizes[order]) - sizes[order]
    factor_labels[order] = np.unique(starts // target_size, return_inverse=True)[1]
    if (factor_count := int(factor_labels.max()) + 1) == 1:
        return []
    groups = [
        _group_indices(part, factor_count)
        for part in np.split(factor_labels[labels], np.cumsum([variable_count, equality_count]))
    ]
    return [(indices[0], _restrict(reduced, *indices)) for indices in zip(*groups, strict=True)]


def _group_indices(labels: Ints, count: int) -> list[Ints]:
    stops = np.cumsum(np.bincount(labels, minlength=count))
    return np.split(np.argsort(labels, kind="stable"), stops[:-1])


def _restrict(reduced: Reduced, variables: Ints, equalities: Ints, rows: Ints) -> Reduced:
    identity = sparse.eye_array(len(variables), format="csr")
    return Reduced(
        offset=np.zeros(len(variables)),
        postsolve_map=identity,
        restriction=identity,
        E=reduced.E[equalities][:, variables],
        f=reduced.f[equalities],
        lower=reduced.lower[variables],
        upper=reduced.upper[variables],
        A=reduced.A[rows][:, variables],
        row_lower=reduced.row_lower[rows],
        row_upper=reduced.row_upper[rows],
        centre=reduced.centre[variables],
        scale=reduced.scale[variables],
        known_bounded=reduced.known_bounded,
    )
