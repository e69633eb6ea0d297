"""The flux polytope of a cobra model, in net fluxes."""

from typing import Any

import numpy as np
from scipy.sparse import csr_array, diags_array, vstack

from pymc_geodesic.common.arrays import Floats
from pymc_geodesic.linalg.csr import build_selection_matrix, count_row_nonzeros
from pymc_geodesic.presolve import Caps, Constraints, add_caps


def read_flux_constraints(model: Any) -> Constraints:
    """Return the constraints of ``model`` on its reactions and then on any added variables.

    The solver represents each flux as a forward minus a reverse variable. A uniform distribution of
    those is not uniform in the flux, so each pair becomes one variable.
    """
    if not (hasattr(model, "reactions") and hasattr(model, "solver")):
        raise TypeError(f"model must be a cobra.Model, not {type(model).__name__}.")
    model.solver.update()
    for variable in model.variables:
        if variable.type != "continuous":
            raise ValueError(
                f"The variable {variable.name!r} is {variable.type}, so the model is not a "
                "polytope. Remove it, or sample the model as it was before it was added."
            )
    reactions = list(model.reactions)
    reverse_of = {reaction.id: reaction.reverse_id for reaction in reactions}
    forward_of = {reverse: forward for forward, reverse in reverse_of.items()}
    added = [v for v in model.variables if v.name not in reverse_of and v.name not in forward_of]
    names = [*reverse_of, *(variable.name for variable in added)]
    # Bounds are read from the solver's variables, because a reaction's own bounds omit any that
    # were set directly on them.
    forward = _read_limits([reaction.forward_variable for reaction in reactions])
    reverse = _read_limits([reaction.reverse_variable for reaction in reactions])
    bounds = np.hstack([forward - reverse[::-1], _read_limits(added)])

    rows = list(model.constraints)
    column_indices = {name: j for j, name in enumerate(names)}
    terms = [_read_net_terms(constraint, model, reverse_of, forward_of) for constraint in rows]
    matrix, absolute = (
        _build_matrix([pair[part] for pair in terms], column_indices) for part in (0, 1)
    )
    lower, upper = _read_limits(rows)
    caps = _read_caps(rows, matrix, absolute)
    lower[is_cap := count_row_nonzeros(absolute) > 0], upper[is_cap] = -np.inf, np.inf

    equal = (lower == upper).nonzero()[0]
    below, above = ((np.isfinite(side) & (lower != upper)).nonzero()[0] for side in (upper, lower))
    linear = Constraints(
        A_ub=vstack([matrix[below], -matrix[above]], format="csr"),
        b_ub=np.concatenate([upper[below], -lower[above]]),
        A_eq=matrix[equal],
        b_eq=lower[equal],
        lb=bounds[0],
        ub=bounds[1],
        names=names,
        ub_names=[f"{rows[i].name} <= {upper[i]:g}" for i in below]
        + [f"{rows[i].name} >= {lower[i]:g}" for i in above],
        eq_names=[rows[i].name for i in equal],
    )
    return add_caps(linear, caps)


def _build_matrix(rows: list[dict[str, float]], column_indices: dict[str, int]) -> csr_array:
    terms = [
        (i, column_indices[name], value)
        for i, row in enumerate(rows)
        for name, value in row.items()
        if value
    ]
    i, j, values = np.reshape(terms, (-1, 3)).T
    return csr_array(
        (values, (i.astype(int), j.astype(int))), shape=(len(rows), len(column_indices))
    )


def _read_caps(rows: list, linear: csr_array, absolute: csr_array) -> Caps:
    """Return the caps: the limits that bound absolute fluxes from above. Others are not convex."""
    indices, signs, bounds, names = [], [], [], []
    for index in np.flatnonzero(count_row_nonzeros(absolute)):
        row, weights = rows[index], absolute[[index]].data
        for sign, bound, relation in ((1, row.ub, "<="), (-1, row.lb, ">=")):
            if bound is None or np.isinf(bound) or _is_redundant(row, sign, bound):
                continue
            if np.any(sign * weights < 0):
                raise ValueError(
                    f"The constraint {row.name!r} bounds an absolute flux from below, which is not "
                    "linear in the net flux. Write it with `reaction.flux_expression`, or make "
                    "its reactions irreversible."
                )
            indices.append(index)
            signs.append(sign)
            bounds.append(sign * bound)
            names.append(f"{row.name} {relation} {bound:g}")
    signed = diags_array(np.array(signs, float)) @ build_selection_matrix(
        np.array(indices, int), len(rows)
    )
    return Caps(
        csr_array(signed @ linear), csr_array(signed @ absolute), np.array(bounds, float), names
    )


def _is_redundant(row: Any, sign: int, bound: float) -> bool:
    """Return whether a limit of ``row`` is redundant, as ``0 <= forward + reverse`` is."""
    terms = row.get_linear_coefficients(row.variables).items()
    return sign * bound >= 0 and all(
        sign * value <= 0 <= _read_limits([v])[0, 0] for v, value in terms
    )


def _read_limits(items: list) -> Floats:
    lower = [-np.inf if item.lb is None else item.lb for item in items]
    upper = [np.inf if item.ub is None else item.ub for item in items]
    return np.array([lower, upper], dtype=float)


def _read_net_terms(
    constraint: Any, model: Any, reverse_of: dict[str, str], forward_of: dict[str, str]
) -> tuple[dict[str, float], dict[str, float]]:
    """Return the coefficients on net fluxes and added variables, and those on absolute fluxes."""
    if not constraint.is_Linear or getattr(constraint, "indicator_variable", None) is not None:
        raise ValueError(f"The constraint {constraint.name!r} is not linear. Remove it.")
    coefficients = constraint.get_linear_coefficients(constraint.variables)
    terms = {variable.name: float(value) for variable, value in coefficients.items()}
    net, absolute = {}, {}
    for name in dict.fromkeys(forward_of.get(name, name) for name in terms):
        net[name] = terms.get(name, 0.0)
        if name in reverse_of and (backward := -terms.get(reverse_of[name], 0.0)) != net[name]:
            # If a reaction is irreversible, the variable of the other direction is zero.
            reaction = model.reactions.get_by_id(name)
            limits = _read_limits([reaction.forward_variable, reaction.reverse_variable])
            is_possible = np.count_nonzero(limits, axis=0) > 0
            if is_possible.all() and limits[0].any():
                raise ValueError(
                    f"The constraint {constraint.name!r} treats the two directions of {name!r} "
                    "differently, and one has a nonzero lower bound, so it is not a function of "
                    "the net flux. Write it with `reaction.flux_expression`."
                )
            if is_possible.all():
                net[name], absolute[name] = (net[name] + backward) / 2, (net[name] - backward) / 2
            elif is_possible[1]:
                net[name] = backward
    return net, absolute
