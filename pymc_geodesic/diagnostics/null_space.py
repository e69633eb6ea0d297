"""Parameterise a model by the null space of its equalities, which NUTS proposals never satisfy."""

from dataclasses import replace

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.blocking import PointType
from pymc.logprob.utils import replace_rvs_by_values
from pytensor.graph.basic import Variable

from pymc_geodesic.common.arrays import Floats
from pymc_geodesic.common.memory import require_memory
from pymc_geodesic.diagnostics.domain import Domain
from pymc_geodesic.linalg.csr import count_row_nonzeros
from pymc_geodesic.linalg.subspaces import compute_null_space
from pymc_geodesic.model import Region
from pymc_geodesic.model.density.terms import build_density_terms
from pymc_geodesic.model.graph.evaluation import fold_constant
from pymc_geodesic.model.graph.traversal import substitute_variables

AUXILIARY_PREFIX = "auxiliary."
"""The prefix of the name of each variable that is not in the user's model."""
_NULL_SPACE_NAME = f"{AUXILIARY_PREFIX}null_coordinates"


def needs_null_space(region: Region, domain: Domain, point: PointType) -> bool:
    """Return whether the feasible set has fewer dimensions than PyMC's transformed ``point``."""
    values = [region.model.rvs_to_values[rv] for rv in region.variables]
    return domain.reduced.dim < sum(point[value.name].size for value in values)


class NullSpaceModel:
    """An equivalent model, in which the variables of equalities range over their affine hull.

    Their inequalities remain as log-indicators in the density. All other variables keep their
    transforms.
    """

    def __init__(self, region: Region, domain: Domain) -> None:
        if discrete := [value.name for value in region.model.discrete_value_vars]:
            raise ValueError(
                f"Cannot remove the equalities from a model with discrete variables, {discrete}. "
                "Pass `nuts_model=`, an equivalent model without equalities."
            )
        self._region, self._domain = region, domain
        self._equality_variables = _find_equality_variables(region, domain)
        reduced, indices = domain.reduced, np.arange(region.layout.size)
        variable_indices = [
            indices[region.layout.slices[rv.name]] for rv in self._equality_variables
        ]
        self._columns = columns = np.unique(
            reduced.postsolve_map[np.concatenate(variable_indices)].indices
        )
        require_memory(24.0 * len(columns) ** 2, "A basis of the null space", "Pass nuts_model=.")
        # The basis is orthonormal in units of `reduced.scale`, so NUTS is well scaled initially.
        rows = reduced.E[:, columns]
        self._basis = compute_null_space(rows[count_row_nonzeros(rows) > 0], reduced.scale[columns])
        self.model = self._build_model()

    def convert_point(self, x: Floats, point: PointType) -> PointType:
        """Return the new model's point for an original one, given as both ``x`` and ``point``."""
        reduced, values = self._domain.reduced, self._region.model.rvs_to_values
        displacement = ((reduced.restriction @ x - reduced.centre) / reduced.scale)[self._columns]
        point = point | {_NULL_SPACE_NAME: displacement @ self._basis}
        names = {_get_auxiliary_name(rv): values[rv].name for rv in self._region.variables}
        return {v.name: point[names.get(v.name, v.name)] for v in self.model.value_vars}

    def _build_model(self) -> pm.Model:
        region, old, equality_variables = self._region, self._region.model, self._equality_variables
        terms, nonlinear_slacks, condition_slacks, inputs = build_density_terms(
            replace(region, natural=equality_variables)
        )
        slacks = nonlinear_slacks + condition_slacks
        indicators = [pt.switch(pt.all(slack >= 0), 0.0, -np.inf) for slack in slacks]
        outputs = old.free_RVs + old.deterministics
        transforms = dict(old.rvs_to_transforms) | dict.fromkeys(equality_variables)
        graphs = replace_rvs_by_values(
            outputs, rvs_to_values=old.rvs_to_values | inputs, rvs_to_transforms=transforms
        )
        with pm.Model(model=None, check_bounds=old.check_bounds) as model:
            for dim, labels in old.coords.items():
                model.add_coord(dim, labels, length=int(fold_constant(old.dim_lengths[dim])))
            replacements = self._create_variables(inputs)
            density, *graphs = substitute_variables(
                [pt.add(np.float64(0), *terms.values(), *indicators), *graphs], replacements
            )
            values = {}
            for variable, graph in zip(outputs, graphs, strict=True):
                dims = old.named_vars_to_dims.get(variable.name)
                values[variable.name] = pm.Deterministic(variable.name, graph, dims=dims)
            pm.Potential(f"{AUXILIARY_PREFIX}density", density + self._build_log_indicator(values))
        return model

    def _create_variables(self, inputs: dict[Variable, Variable]) -> dict[Variable, Variable]:
        """Create the new free variables, and return a replacement for each original input."""
        reduced, layout, columns = self._domain.reduced, self._region.layout, self._columns
        size, centre = self._basis.shape[1], reduced.postsolved_centre
        null_coordinates = pm.Flat(_NULL_SPACE_NAME, shape=size) if size else None
        basis = reduced.scale[columns, None] * self._basis
        point = self._region.model.initial_point()
        replacements = {}
        for rv, old in inputs.items():
            if rv in self._equality_variables:
                variable_slice = layout.slices[rv.name]
                raveled = pt.as_tensor(centre[variable_slice])
                if null_coordinates is not None:
                    raveled += pt.dot(
                        reduced.postsolve_map[variable_slice][:, columns] @ basis, null_coordinates
                    )
                replacements[old] = raveled.reshape(layout.shapes[rv.name]).astype(old.dtype)
            else:
                replacements[old] = pm.Flat(_get_auxiliary_name(rv), shape=point[old.name].shape)
        return replacements

    def _build_log_indicator(self, values: dict[str, Variable]) -> Variable:
        """Return 0 if the linear inequalities hold at ``values``, and −∞ otherwise.

        Inequalities that are constant on the set are omitted, since round-off could violate them.
        """
        names, total = {rv.name for rv in self._equality_variables}, pt.zeros(())
        supports = [s for s in self._region.supports if not names.isdisjoint(s.form.coefficients)]
        for slack in self._region.slacks + supports:
            is_enforced = (
                ~self._domain.is_fixed(slack.form) & np.isfinite(slack.form.offset).ravel()
            )
            form = slack.form.take(np.flatnonzero(is_enforced))
            if form.size:
                slack_values = form.offset + sum(
                    pt.dot(matrix.toarray(), values[name].ravel())
                    for name, matrix in form.coefficients.items()
                )
                total += pt.switch(pt.all(slack_values >= 0), 0.0, -np.inf)
        return total


def _get_auxiliary_name(rv: Variable) -> str:
    return f"{AUXILIARY_PREFIX}value_of_{rv.name}"


def _find_equality_variables(region: Region, domain: Domain) -> list[Variable]:
    """Return the variables in explicit or implicit equalities that no transform enforces."""
    names = set()
    for slack in region.slacks + [slack for slack in region.supports if not slack.is_equality]:
        is_constant = domain.is_fixed(slack.form) & np.isfinite(slack.form.offset).ravel()
        constant_rows = slack.form.take(np.flatnonzero(is_constant))
        names |= {
            name for name, matrix in constant_rows.coefficients.items() if matrix.count_nonzero()
        }
    for rv in region.natural:
        if region.model.rvs_to_transforms[rv] is None and any(
            slack.is_equality and rv.name in slack.form.coefficients for slack in region.supports
        ):
            names.add(rv.name)
    return [rv for rv in region.natural if rv.name in names]
