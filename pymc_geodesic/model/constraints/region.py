"""A model's constraints: one linear system over the vector ``x``, and any nonlinear slacks."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pymc as pm
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Variable
from scipy.sparse import csr_array

from pymc_geodesic.common.arrays import Floats
from pymc_geodesic.linalg.roundoff import EPSILON
from pymc_geodesic.metrics.matrix import MatrixInequality
from pymc_geodesic.model.constraints.definiteness import split_matrices
from pymc_geodesic.model.constraints.relations import (
    Requirement,
    assume_satisfied,
)
from pymc_geodesic.model.constraints.slacks import (
    ConditionSlack,
    NonlinearSlack,
    Slack,
    name_coordinates,
)
from pymc_geodesic.model.constraints.supports import (
    build_data_support_relations,
    build_support_relations,
    build_truncation_relations,
)
from pymc_geodesic.model.graph.affine import Layout, concatenate_forms
from pymc_geodesic.model.graph.traversal import find_shared_data
from pymc_geodesic.presolve import Constraints


@dataclass(frozen=True)
class Region:
    """The feasible set of some of a model's variables, at the current data."""

    model: pm.Model
    variables: list[Variable]
    natural: list[Variable]
    """The constrained variables. The others are represented by their transformed values."""
    layout: Layout
    """The slice of the vector ``x`` for each variable's name."""
    slacks: list[Slack]
    """The linear relations stated by `constrain`, by Potentials or by `PolytopeUniform`."""
    supports: list[Slack]
    """The relations implied by the priors of the constrained variables."""
    nonlinear: list[NonlinearSlack]
    """The smooth relations that are not linear in ``x``. Those with a `matrix_form` are last."""
    likelihood_slack_names: set[str]
    """The names of the slacks, linear or nonlinear, that only the likelihood's support requires."""
    proven: dict[Variable, list[Requirement]]
    """For each Potential, the requirements that hold throughout the region."""
    conditions: list[ConditionSlack]
    """The relations that have no barrier, such as alternatives."""

    @cached_property
    def constraints(self) -> Constraints:
        """The joint system over ``x``."""
        slacks = self.slacks + self.supports
        A_ub, b_ub, ub_names = self._stack_rows(
            [slack for slack in slacks if not slack.is_equality]
        )
        A_eq, b_eq, eq_names = self._stack_rows([slack for slack in slacks if slack.is_equality])
        unbounded = np.full(self.layout.size, np.inf)
        names = [name for rv in self.variables for name in self._name_coordinates(rv)]
        precision = max([EPSILON, *(slack.precision for slack in slacks)])
        rows = A_ub, b_ub, A_eq, b_eq
        return Constraints(*rows, -unbounded, unbounded, names, ub_names, eq_names, precision)

    @property
    def scalar_nonlinear(self) -> list[NonlinearSlack]:
        """The nonlinear slacks whose graphs are compiled."""
        return [slack for slack in self.nonlinear if slack.matrix_form is None]

    @cached_property
    def matrices(self) -> list[MatrixInequality]:
        """An inequality in ``x`` for each element of the other nonlinear slacks."""
        forms = [slack.matrix_form for slack in self.nonlinear if slack.matrix_form]
        return [matrix for form in forms for matrix in split_matrices(form, self.layout)]

    def build_residual_potentials(self) -> dict[str, Variable]:
        """Return each Potential, by name, without the requirements that hold in the region."""
        rvs = self.model.basic_RVs
        return {
            term.name: assume_satisfied(term, requirements, rvs)
            for term, requirements in self.proven.items()
        }

    def find_constraint_data(self) -> list[SharedVariable]:
        """Return the shared data on which the region depends."""
        model = self.model
        relations = [part for rv in self.natural for part in build_support_relations(rv, model)]
        for rv in model.free_RVs:
            relations += build_truncation_relations(rv, model)
        if self.likelihood_slack_names:
            relations += [
                part
                for rv in model.observed_RVs
                for part in build_data_support_relations(rv, model)
            ]
        conditions = [part.variable for parts in self.proven.values() for part in parts]
        return find_shared_data([*conditions, *(part.slack for part in relations)], model.basic_RVs)

    def _stack_rows(self, slacks: list[Slack]) -> tuple[csr_array, Floats, list[str]]:
        form = concatenate_forms([slack.form for slack in slacks])
        labels = [label for slack in slacks for label in slack.labels]
        rows = np.flatnonzero(form.offset < np.inf)
        matrix = -form.to_matrix(self.layout)[rows]
        matrix.eliminate_zeros()
        return matrix, form.offset[rows], [labels[row] for row in rows]

    def _name_coordinates(self, rv: Variable) -> list[str]:
        is_transformed = rv not in self.natural and self.model.rvs_to_transforms[rv] is not None
        variable = self.model.rvs_to_values[rv] if is_transformed else rv
        return name_coordinates(variable, self.layout.shapes[rv.name], self.model)
