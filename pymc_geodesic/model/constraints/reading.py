"""Extract a model's region from its Potentials and the supports of its priors and likelihood."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pymc as pm
from pymc.distributions.transforms import LogTransform
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors, graph_inputs

from pymc_geodesic.common.errors import InfeasibleError
from pymc_geodesic.model.constraints.classification import (
    ClassifiedRelation,
    NonsmoothError,
    classify_relation,
)
from pymc_geodesic.model.constraints.conditions import build_condition_relation
from pymc_geodesic.model.constraints.distribution import is_polytope_uniform
from pymc_geodesic.model.constraints.membership import build_cap_relations
from pymc_geodesic.model.constraints.named_axes import lower_term
from pymc_geodesic.model.constraints.observations import (
    find_direct_inputs,
    has_unregistered_variable,
)
from pymc_geodesic.model.constraints.region import Region
from pymc_geodesic.model.constraints.relations import (
    ConstraintIndicator,
    Relation,
    Requirement,
    find_term_requirements,
)
from pymc_geodesic.model.constraints.slacks import (
    ConditionSlack,
    NonlinearSlack,
    Slack,
    name_slacks,
    read_slack,
)
from pymc_geodesic.model.constraints.smoothness import may_be_nan
from pymc_geodesic.model.constraints.supports import (
    SupportError,
    build_data_support_relations,
    build_support_relations,
    build_truncation_relations,
    get_default_transform,
    list_transform_stages,
)
from pymc_geodesic.model.distributions.truncated import has_truncated_parameters
from pymc_geodesic.model.graph.affine import AffineForm, Layout
from pymc_geodesic.model.graph.evaluation import get_shape
from pymc_geodesic.model.graph.linearity import FormReader, NonlinearError
from pymc_geodesic.model.graph.traversal import get_op

_log = logging.getLogger("pymc.geodesic")


def read_region(
    model: pm.Model | None = None,
    variables: Sequence[Variable] | None = None,
    *,
    reads_undeclared_nonlinear: bool = True,
) -> Region:
    """Read the constraints on ``variables``, by default all the continuous ones.

    If ``reads_undeclared_nonlinear`` is False, only `constrain` creates nonlinear constraints, and
    any others are enforced by rejection.
    """
    model = pm.modelcontext(model)
    if variables is None:
        variables = list_continuous_variables(model)
    return _RegionReader(model, list(variables), reads_undeclared_nonlinear).read()


def list_continuous_variables(model: pm.Model) -> list[Variable]:
    return [model.values_to_rvs[value] for value in model.continuous_value_vars]


def has_declared_constraints(model: pm.Model) -> bool:
    """Return whether ``model`` uses `constrain`, `PolytopeUniform` or truncated parameters."""
    return (
        any(map(is_polytope_uniform, model.free_RVs))
        or has_truncated_parameters(model)
        or bool(list_declared_constraints(model))
    )


def list_declared_constraints(model: pm.Model) -> list[Variable]:
    """Return the Potentials that `constrain` has added to ``model``."""
    return [
        potential
        for potential in model.potentials
        if any(isinstance(get_op(part), ConstraintIndicator) for part in ancestors([potential]))
    ]


class _RegionReader:
    def __init__(
        self, model: pm.Model, variables: list[Variable], reads_undeclared_nonlinear: bool
    ) -> None:
        self.model = model
        self.variables = variables
        self.sampled_names = {rv.name for rv in variables}
        self.form_reader = FormReader(model)
        self.reads_undeclared_nonlinear = reads_undeclared_nonlinear
        self._linear_support_cache: dict[str, bool] = {}

    def read(self) -> Region:
        proven: dict[Variable, list[Requirement]] = {}
        stated_slacks: list[Slack | NonlinearSlack] = []
        for potential in (lower_term(term, self.model) for term in self.model.potentials):
            proven[potential] = []
            sampled_constraints: list[ClassifiedRelation] = []
            for requirement in find_term_requirements(potential):
                constraints = self._read_requirement(potential.name, requirement)
                if constraints is None:
                    constraints = self._read_condition(requirement)
                    requirement = replace(requirement, is_condition=True)
                if constraints is not None:
                    proven[potential].append(requirement)
                    sampled_constraints += filter(self._has_sampled_variable, constraints)
            stated_slacks += self._build_slacks(potential.name, sampled_constraints)
        for rv in self.model.free_RVs:
            stated_slacks += self._read_truncation(rv)
        for rv in filter(is_polytope_uniform, self.variables):
            for cap in build_cap_relations(rv.owner.op.polytope, rv):
                stated_slacks.append(
                    NonlinearSlack.from_relation(f"{rv.name}.caps", cap, self.model)
                )
        data_slacks = [
            slack for rv in self.model.observed_RVs for slack in self._read_data_support(rv)
        ]
        likelihood_slack_names = {slack.name for slack in data_slacks}
        slacks = [slack for slack in stated_slacks + data_slacks if isinstance(slack, Slack)]
        nonlinear = [
            slack for slack in stated_slacks + data_slacks if type(slack) is NonlinearSlack
        ]
        nonlinear.sort(key=lambda slack: slack.matrix_form is not None)
        supports = self._close_under_supports(slacks, nonlinear)
        natural = [rv for rv in self.variables if rv.name in supports]
        support_slacks: list[Slack] = []
        for rv in natural:
            (slacks if is_polytope_uniform(rv) else support_slacks).extend(supports[rv.name])
        layout = Layout(
            {rv.name: self._get_coordinate_shape(rv, rv.name in supports) for rv in self.variables}
        )
        return Region(
            self.model,
            self.variables,
            natural,
            layout,
            slacks,
            support_slacks,
            nonlinear,
            likelihood_slack_names,
            proven,
            [slack for slack in stated_slacks if isinstance(slack, ConditionSlack)],
        )

    def _build_slacks(
        self, owner: str, constraints: list[ClassifiedRelation]
    ) -> list[Slack | NonlinearSlack]:
        names = name_slacks(owner, [constraint.relation.role for constraint in constraints])
        return list(map(self._build_slack, names, constraints, strict=True))

    def _build_slack(self, name: str, constraint: ClassifiedRelation) -> Slack | NonlinearSlack:
        if constraint.form is not None:
            return self._build_linear_slack(name, constraint.relation, constraint.form)
        slack_class = ConditionSlack if constraint.is_condition else NonlinearSlack
        slack = slack_class.from_relation(name, constraint.relation, self.model)
        # The barrier needs a matrix that is affine in x, where its variables are untransformed.
        has_barrier = constraint.matrix_form is not None and all(
            variable in self.sampled_names and self._can_drop_transform(self.model[variable])
            for variable in constraint.variables
        )
        return replace(slack, matrix_form=constraint.matrix_form) if has_barrier else slack

    def _read_truncation(self, rv: Variable) -> list[Slack | NonlinearSlack]:
        """Return the enforceable bounds of a `TruncatedMvNormal`. The density tests all bounds."""
        constraints: list[ClassifiedRelation] = []
        for relation in build_truncation_relations(rv, self.model):
            requirement = Requirement(relation.build_condition(), True, relation)
            constraints += self._read_requirement(rv.name, requirement) or []
        return self._build_slacks(rv.name, list(filter(self._has_sampled_variable, constraints)))

    def _read_data_support(self, rv: Variable) -> list[Slack | NonlinearSlack]:
        """Return the enforceable support constraints of observed ``rv``. The density tests all."""
        constraints = []
        for relation in build_data_support_relations(rv, self.model):
            with suppress(NonlinearError):
                classified = self._classify(rv.name, relation)
                if all(
                    constraint.variables and self.sampled_names.issuperset(constraint.variables)
                    for constraint in classified
                ):
                    constraints += [
                        constraint
                        for constraint in classified
                        if constraint.form is not None or self.reads_undeclared_nonlinear
                    ]
        return self._build_slacks(rv.name, constraints)

    def _classify(self, name: str, relation: Relation) -> list[ClassifiedRelation]:
        """Classify ``relation``.

        A variable without a linear support stays transformed, so an inequality on it is nonlinear.
        """
        return [
            constraint._replace(form=None)
            if not relation.is_equality
            and not all(map(self._has_linear_support, constraint.variables))
            else constraint
            for constraint in classify_relation(name, relation, self.model, self.form_reader)
        ]

    def _has_linear_support(self, name: str) -> bool:
        """Return whether ``name`` and the variables in its bounds have polytopes as supports."""
        if name not in self._linear_support_cache:
            self._linear_support_cache[name] = True
            try:
                forms = [
                    read_slack(name, part, self.form_reader)
                    for part in build_support_relations(self.model[name], self.model)
                ]
            except SupportError, NonlinearError:
                self._linear_support_cache[name] = False
            else:
                others = (other for form in forms for other in form.coefficients)
                self._linear_support_cache[name] = all(map(self._has_linear_support, others))
        return self._linear_support_cache[name]

    def _read_requirement(
        self, name: str, requirement: Requirement
    ) -> list[ClassifiedRelation] | None:
        """Return the constraints that enforce ``requirement``, or None if it can only be tested.

        The result may include constraints that only other step methods could violate.
        """
        if (relation := requirement.relation) is None:
            return None
        try:
            constraints = self._classify(name, relation)
            self._require_enforceable(requirement, constraints)
        except NonlinearError as error:
            if requirement.is_declared and not isinstance(error, NonsmoothError):
                raise
            return None
        if requirement.is_declared and not any(constraint.variables for constraint in constraints):
            self._require_satisfied(name, relation)
        for _, form, names, *_ in constraints:
            if self.sampled_names.isdisjoint(names):
                if names and self._depends_on_sampled_variables(names):
                    return None
                if not names and not requirement.is_declared:
                    return None
            elif form is not None and not self._has_only_sampled_variables(form):
                if requirement.is_declared or relation.is_equality:
                    raise self._build_coupling_error(f"Constraint {name!r}", form)
                _log.info(
                    f"Potential {name!r} has a constraint that depends on variables of another "
                    "step method, which is enforced by rejection."
                )
                return None
        return constraints

    def _read_condition(self, requirement: Requirement) -> list[ClassifiedRelation] | None:
        """Return ``requirement`` as a condition, or None if it stays a term of the density."""
        variable, relation = requirement.variable, requirement.relation
        names = [rv.name for rv in find_direct_inputs(variable, self.model)[0]]
        if self.sampled_names.isdisjoint(names):
            return None
        if not (relation and requirement.is_declared):
            is_testable = variable.dtype == "bool" and self.sampled_names.issuperset(names)
            if not is_testable or has_unregistered_variable(variable, self.model):
                return None
            relation = build_condition_relation(variable, requirement.value)
        return [ClassifiedRelation(relation, None, names, is_condition=True)]

    def _require_enforceable(
        self, requirement: Requirement, constraints: list[ClassifiedRelation]
    ) -> None:
        """Raise `NonlinearError` unless the kernel can enforce ``constraints`` as classified."""
        assert requirement.relation is not None
        # A comparison with NaN is false, so its negation admits points that a constraint excludes.
        is_negated = not (requirement.is_declared or requirement.value)
        if is_negated and may_be_nan(requirement.relation.slack, self.model.free_RVs):
            raise NonlinearError
        nonlinear = [
            constraint
            for constraint in constraints
            if constraint.form is None and self._has_sampled_variable(constraint)
        ]
        allows_nonlinear = self.reads_undeclared_nonlinear and all(
            self.sampled_names.issuperset(constraint.variables) for constraint in nonlinear
        )
        if nonlinear and not (requirement.is_declared or allows_nonlinear):
            raise NonlinearError

    def _has_sampled_variable(self, constraint: ClassifiedRelation) -> bool:
        return not self.sampled_names.isdisjoint(constraint.variables)

    def _has_only_sampled_variables(self, form: AffineForm) -> bool:
        return self.sampled_names.issuperset(form.coefficients)

    def _depends_on_sampled_variables(self, names: list[str]) -> bool:
        """Return whether a transform makes any of ``names`` depend on a sampled variable."""
        natural = self.model.replace_rvs_by_values([self.model[name] for name in names])
        values = {self.model.rvs_to_values[rv] for rv in self.variables}
        return not values.isdisjoint(graph_inputs(natural))

    def _close_under_supports(
        self, slacks: list[Slack], nonlinear: list[NonlinearSlack]
    ) -> dict[str, list[Slack]]:
        """Return the supports of constrained variables and, transitively, of those in bounds."""
        forms = [slack.form for slack in slacks] + [slack.matrix_form for slack in nonlinear]
        pending = [name for form in forms if form for name in form.coefficients]
        pending += [rv.name for rv in self.variables if self._has_untransformed_support(rv)]
        nonlinear_inputs = set(
            ancestors([slack.expression for slack in nonlinear], self.model.basic_RVs)
        )
        pending += [
            rv.name
            for rv in self.variables
            if rv in nonlinear_inputs and self._should_drop_transform(rv)
        ]
        supports: dict[str, list[Slack]] = {}
        while pending:
            name = pending.pop()
            if name not in supports:
                supports[name] = self._read_support(self.model[name])
                pending += [other for slack in supports[name] for other in slack.form.coefficients]
        return supports

    def _should_drop_transform(self, rv: Variable) -> bool:
        """Return whether ``rv``, which is in a nonlinear constraint, is sampled in natural units.

        A softmax or a logit would add much curvature to the constraint. A scale parameter is
        sampled more efficiently with its log transform.
        """
        transform = self.model.rvs_to_transforms[rv]
        if all(isinstance(stage, LogTransform) for stage in list_transform_stages(transform, rv)):
            return False
        return self._can_drop_transform(rv)

    def _can_drop_transform(self, rv: Variable) -> bool:
        return self._has_linear_support(rv.name) and self._has_enforceable_support(rv)

    def _has_untransformed_support(self, rv: Variable) -> bool:
        """Return whether ``rv`` has a bounded support that no transform enforces."""
        if is_polytope_uniform(rv):
            return True
        if self.model.rvs_to_transforms[rv] is not None or get_default_transform(rv) is None:
            return False
        return self._has_enforceable_support(rv)

    def _has_enforceable_support(self, rv: Variable) -> bool:
        """Return whether the support of ``rv`` is linear and involves only sampled variables."""
        try:
            self._read_support(rv)
        except SupportError:
            return False
        return True

    def _read_support(self, rv: Variable) -> list[Slack]:
        parts: list[tuple[Relation, AffineForm]] = []
        for relation in build_support_relations(rv, self.model):
            try:
                form = read_slack(rv.name, relation, self.form_reader)
            except NonlinearError:
                raise SupportError(
                    f"{rv.name!r} is constrained, but the bounds of its prior are not linear in "
                    "the other variables, as an equality needs. Make the bound a variable of its "
                    "own, or a linear expression."
                ) from None
            if not self._has_only_sampled_variables(form):
                raise self._build_coupling_error(f"The support of {rv.name!r}", form)
            is_duplicate = any(
                relation.is_equality == earlier.is_equality and form.equals(earlier_form)
                for earlier, earlier_form in parts
            )
            if not is_duplicate and (form.offset < np.inf).any():
                parts.append((relation, form))
        names = name_slacks(rv.name, [relation.role for relation, _ in parts])
        return [
            self._build_linear_slack(name, *part) for name, part in zip(names, parts, strict=True)
        ]

    def _build_linear_slack(self, name: str, relation: Relation, form: AffineForm) -> Slack:
        slack = Slack.from_relation(name, relation, form, self.model)
        is_infeasible = np.isinf(form.offset) & (relation.is_equality | (form.offset < 0))
        if is_infeasible.any():
            label = slack.labels[np.flatnonzero(is_infeasible)[0]]
            raise InfeasibleError(f"No finite value satisfies {label}: its bound is infinite.")
        return slack

    def _get_coordinate_shape(self, rv: Variable, is_natural: bool) -> tuple[int, ...]:
        transform = self.model.rvs_to_transforms[rv]
        if is_natural or transform is None:
            return get_shape(rv)
        return get_shape(transform.forward(rv, *rv.owner.inputs))

    def _build_coupling_error(self, subject: str, form: AffineForm) -> SupportError:
        sampled = [name for name in form.coefficients if name in self.sampled_names]
        conditioned = [name for name in form.coefficients if name not in self.sampled_names]
        return SupportError(
            f"{subject} couples {sampled} to {conditioned}, which this GeodesicWalk does not "
            "sample. One step method must sample all the variables of a constraint, and they must "
            "be continuous: add them to `vars`, or omit `vars`."
        )

    def _require_satisfied(self, name: str, relation: Relation) -> None:
        """Check a constraint whose variables have all been fixed, for example by ``pm.do``."""
        if np.any(self.form_reader.read(relation.build_log_indicator()).offset < 0):
            raise InfeasibleError(
                f"The values fixed for its variables violate constraint {name!r}."
            )
