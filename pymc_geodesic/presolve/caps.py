"""Caps: upper bounds on sums of absolute values, such as a cell's total flux."""

from dataclasses import replace
from itertools import product

import numpy as np
from scipy.sparse import block_array, csr_array, eye_array, hstack, vstack

from pymc_geodesic.linalg import csr
from pymc_geodesic.presolve.bounded import is_bounded
from pymc_geodesic.presolve.constraints import Caps, Constraints
from pymc_geodesic.presolve.pipeline import presolve
from pymc_geodesic.presolve.reduced import Reduced

MAX_EXPANDED_TERMS = 8
"""A cap on this many terms is 256 linear inequalities, which cost as much as one nonsmooth one."""


def expand_signs(weights: csr_array) -> csr_array:
    """Stack one copy of ``weights`` for each combination of signs of a row's nonzeros."""
    signs = np.array(
        list(product([1.0, -1.0], repeat=int(csr.count_row_nonzeros(weights).max(initial=0))))
    )
    ranks = np.arange(weights.nnz) - weights.indptr[csr.get_row_indices(weights)]
    return vstack(
        [csr.replace_data(weights, weights.data * row[ranks]) for row in signs], format="csr"
    )


def add_caps(constraints: Constraints, caps: Caps) -> Constraints:
    """Add ``caps`` to ``constraints``.

    A cap with at most `MAX_EXPANDED_TERMS` terms becomes a linear inequality for each combination
    of signs. Longer ones remain caps.
    """
    is_short = csr.count_row_nonzeros(caps.absolute) <= MAX_EXPANDED_TERMS
    rows, bounds, names = [constraints.A_ub], [constraints.b_ub], list(constraints.ub_names)
    for index in np.flatnonzero(is_short).tolist():
        count = (signed := expand_signs(caps.absolute[[index]])).shape[0]
        rows.append(caps.linear[np.full(count, index)] + signed)
        bounds.append(np.full(count, caps.bounds[index]))
        names += [f"{caps.names[index]} ({k + 1} of {count})" for k in range(count)]
    long = np.flatnonzero(~is_short)
    kept = Caps(
        caps.linear[long],
        caps.absolute[long],
        caps.bounds[long],
        [caps.names[i] for i in long.tolist()],
    )
    A_ub, b_ub = vstack(rows, format="csr"), np.concatenate(bounds)
    return replace(
        constraints, A_ub=A_ub, b_ub=b_ub, ub_names=names, caps=kept if len(long) else None
    )


def presolve_with_caps(constraints: Constraints) -> Reduced:
    """Presolve the linear constraints, and choose a centre that also satisfies the caps."""
    if (caps := constraints.caps) is None:
        return presolve(constraints)
    n, extended = len(constraints.lb), _build_extended_formulation(constraints, caps)
    reduced_extended, reduced = presolve(extended), presolve(constraints)
    if reduced_extended.dim - (len(extended.lb) - n) < reduced.dim:
        raise ValueError(
            f"{list(caps.names)} can hold only with equality, so the set has no interior. Raise "
            "the bound slightly, or fix the sign of each variable in it."
        )
    scale = reduced.restriction @ (abs(reduced_extended.postsolve_map) @ reduced_extended.scale)[:n]
    return replace(
        reduced,
        centre=reduced.restriction @ reduced_extended.postsolved_centre[:n],
        scale=np.minimum(reduced.scale, scale),
        known_bounded=is_bounded(reduced_extended),
        caps=caps,
    )


def _build_extended_formulation(c: Constraints, caps: Caps) -> Constraints:
    """Return the extended formulation, with a variable ``u >= |x|`` for each term of ``caps``.

    A uniform distribution on it is not uniform in ``x``, so it is used only to test feasibility and
    boundedness, and to find a centre.
    """
    terms = np.unique(caps.absolute.indices)
    selection, identity = csr.build_selection_matrix(terms, len(c.lb)), eye_array(len(terms))
    capped = caps.linear, caps.absolute[:, terms]
    A_ub = block_array([[c.A_ub, None], capped, [selection, -identity], [-selection, -identity]])
    names, free = [f"|{c.names[j]}|" for j in terms], np.full(len(terms), np.inf)
    return Constraints(
        A_ub=A_ub.tocsr(),
        b_ub=np.concatenate([c.b_ub, caps.bounds, np.zeros(2 * len(terms))]),
        A_eq=hstack([c.A_eq, csr_array((len(c.b_eq), len(terms)))], format="csr"),
        b_eq=c.b_eq,
        lb=np.concatenate([c.lb, -free]),
        ub=np.concatenate([c.ub, free]),
        names=[*c.names, *names],
        ub_names=[*c.ub_names, *caps.names, *names, *names],
        eq_names=c.eq_names,
    )
