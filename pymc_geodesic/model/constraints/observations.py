"""Reject a relation on observed values alone, since it cannot affect the posterior."""

import numpy as np
import pymc as pm
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.type import RandomType

from pymc_geodesic.model.constraints.relations import Relation
from pymc_geodesic.model.graph.affine import AffineForm
from pymc_geodesic.model.graph.evaluation import get_shape
from pymc_geodesic.model.graph.linearity import FormReader, NonlinearError
from pymc_geodesic.model.graph.traversal import find_shared_data


def find_direct_inputs(graph: Variable, model: pm.Model) -> tuple[list[Variable], list[Variable]]:
    """Return the free and the observed variables in ``graph``, excluding their own ancestors."""
    parents = set(ancestors([graph], model.basic_RVs))
    return (
        [rv for rv in model.free_RVs if rv in parents],
        [rv for rv in model.observed_RVs if rv in parents],
    )


def has_unregistered_variable(graph: Variable, model: pm.Model) -> bool:
    """Return whether ``graph`` has a random variable that is not part of ``model``."""
    return any(isinstance(x.type, RandomType) for x in ancestors([graph], model.basic_RVs))


def is_partly_imputed(rv: Variable, model: pm.Model) -> bool:
    """Return whether ``rv`` is the observed part of a variable with imputed missing values."""
    return f"{rv.name.removesuffix('_observed')}_unobserved" in model.named_vars


def require_free_variables(name: str, relation: Relation, model: pm.Model) -> None:
    """Raise if the relation involves observed variables, or their data, and no free variable."""
    free, observed = find_direct_inputs(relation.slack, model)
    if not free:
        data = set(find_shared_data([relation.slack], model.basic_RVs))
        observed += [
            rv
            for rv in model.observed_RVs
            if rv not in observed
            and not data.isdisjoint(find_shared_data([model.rvs_to_values[rv]]))
        ]
        _raise_if_observed(f"Constraint {name!r} has a relation", observed)


def require_free_variables_in_rows(name: str, relation: Relation, model: pm.Model) -> None:
    """Raise if a row of a linear relation has only observed values, as with partial imputation."""
    if not (observed := find_direct_inputs(relation.slack, model)[1]):
        return
    known = {rv: AffineForm.from_variable(rv.name, get_shape(rv)) for rv in observed}
    try:
        form = FormReader(model, known).read(relation.slack)
    except NonlinearError:
        return
    rows_by_variable = {
        key: abs(matrix).sum(axis=1) > 0 for key, matrix in form.coefficients.items()
    }
    is_constant_row = np.isfinite(form.offset).ravel()
    for key in rows_by_variable.keys() - {rv.name for rv in observed}:
        is_constant_row &= ~rows_by_variable[key]
    _raise_if_observed(
        f"Constraint {name!r} has rows",
        [rv for rv in observed if np.any(is_constant_row & rows_by_variable.get(rv.name, False))],
    )


def _raise_if_observed(subject: str, observed: list[Variable]) -> None:
    if observed:
        raise ValueError(
            f"{subject} on the observed variables {[rv.name for rv in observed]} alone, which "
            "cannot affect the posterior. For truncated data, give the likelihood a truncated "
            "distribution: pm.TruncatedNormal, pm.Truncated, or for a multivariate normal "
            "pymc_geodesic.TruncatedMvNormal. Otherwise constrain only the elements that involve "
            "free variables."
        )
