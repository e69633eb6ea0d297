"""Equivalent forms of a restricted prior that are faster to compile and to sample."""

from contextlib import suppress

import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors

from pymc_geodesic.model.constraints.relations import Relation, find_term_requirements
from pymc_geodesic.model.constraints.slacks import Slack, name_slacks, read_slack
from pymc_geodesic.model.graph.affine import Layout, concatenate_forms
from pymc_geodesic.model.graph.evaluation import get_shape
from pymc_geodesic.model.graph.linearity import FormReader, NonlinearError
from pymc_geodesic.model.graph.restate import restate_model
from pymc_geodesic.model.graph.traversal import find_shared_data, to_tensor

_MIN_MERGED_RELATIONS = 20
"""Fewer relations than this compile quickly without merging."""
_MAX_MERGED_COEFFICIENTS = 1000
"""A relation with more nonzero coefficients is evaluated faster by its own graph."""
_LOCATION_SCALE_FAMILIES = {
    pm.Normal: ("mu", "sigma"),
    pm.StudentT: ("nu", "mu", "sigma"),
    pm.Laplace: ("mu", "b"),
    pm.Logistic: ("mu", "s"),
    pm.Cauchy: ("alpha", "beta"),
}
"""The keyword of each parameter. The last two are the location and the scale."""


def merge_linear_constraints(prior: pm.Model) -> pm.Model:
    """Return ``prior`` with its many small linear relations as one sparse system of each kind.

    PyTensor's compilation time is superlinear in the graph's size, to which each relation adds.
    Every Potential of ``prior`` must be 0 or −∞.
    """
    requirements = {term: list(find_term_requirements(term)) for term in prior.potentials}
    if sum(map(len, requirements.values())) < _MIN_MERGED_RELATIONS:
        return prior
    reader, slacks, terms = FormReader(prior), [], {}
    for term, parts in requirements.items():
        unmerged = []
        for name, part in zip(name_slacks(term.name, [None] * len(parts)), parts, strict=True):
            if part.relation and (slack := _read_small_slack(name, part.relation, prior, reader)):
                slacks.append(slack)
            else:
                unmerged.append(part.build_log_indicator())
        if unmerged:
            terms[term.name] = pt.add(pt.zeros(()), *unmerged)
    for name, is_equality in (("merged inequalities", False), ("merged equalities", True)):
        if selected := [slack for slack in slacks if slack.is_equality == is_equality]:
            terms[name] = _stack_slacks(selected, prior).build_log_indicator().sum()
    return restate_model(prior, set(prior.free_RVs), terms)


def _read_small_slack(
    name: str, relation: Relation, prior: pm.Model, reader: FormReader
) -> Slack | None:
    """Return the slack of a small linear relation in continuous variables and no data, or None."""
    with suppress(NonlinearError):
        form = read_slack(name, relation, reader)
        is_continuous = all(prior[key].dtype.startswith("float") for key in form.coefficients)
        size = sum(matrix.nnz for matrix in form.coefficients.values())
        has_data = find_shared_data([relation.slack], prior.basic_RVs)
        if is_continuous and 0 < size <= _MAX_MERGED_COEFFICIENTS and not has_data:
            return Slack.from_relation(name, relation, form, prior)
    return None


def _stack_slacks(slacks: list[Slack], prior: pm.Model) -> Relation:
    form = concatenate_forms([slack.form for slack in slacks])
    layout = Layout({name: get_shape(prior[name]) for name in form.coefficients})
    x = pt.concatenate([to_tensor(prior[name]).ravel() for name in layout.shapes])
    matrix = form.to_matrix(layout).tocoo()
    return Relation(
        pt.zeros(form.size, "float64")[matrix.row].inc(-matrix.data * x[matrix.col]),
        pt.as_tensor(form.offset),
        slacks[0].is_equality,
        labels=[label for slack in slacks for label in slack.labels],
        precision=max(slack.precision for slack in slacks),
    )


def noncenter_prior(prior: pm.Model) -> pm.Model:
    """Return ``prior`` with each variable of random scale as ``location + scale * noise``.

    Without data a centred hierarchy is a funnel, in which no step size suits every scale. The
    variables keep their names, as Deterministics. Those in equalities stay centred, since an
    equality must be linear.
    """
    requirements = (part for term in prior.potentials for part in find_term_requirements(term))
    equalities = [
        part.variable for part in requirements if part.relation and part.relation.is_equality
    ]
    in_equalities = set(ancestors(equalities, prior.basic_RVs))
    for name in [rv.name for rv in prior.free_RVs if rv not in in_equalities]:
        prior = _noncenter_variable(prior, prior[name])
    return prior


def _noncenter_variable(prior: pm.Model, rv: Variable) -> pm.Model:
    op = rv.owner.op
    family = next((family for family in _LOCATION_SCALE_FAMILIES if isinstance(op, family)), None)
    if family is None or prior.rvs_to_transforms[rv] is not None:
        return prior
    *shape_parameters, location, scale = op.dist_params(rv.owner)

    def find_parents(*parameters: Variable) -> set[Variable]:
        return set(ancestors(parameters, prior.free_RVs)).intersection(prior.free_RVs)

    is_continuous = all(
        parent.dtype.startswith("float") for parent in find_parents(location, scale)
    )
    if not (find_parents(scale) and is_continuous) or find_parents(*shape_parameters):
        return prior
    with pm.Model(model=None, check_bounds=prior.check_bounds) as new:
        parameters = dict(
            zip(_LOCATION_SCALE_FAMILIES[family], [*shape_parameters, 0, 1], strict=True)
        )
        noise = family(f"{rv.name} (standardized)", **parameters, shape=get_shape(rv))
    terms = {term.name: term for term in prior.potentials}
    value = (location + scale * noise).astype(rv.dtype)
    return restate_model(
        prior, {*prior.free_RVs, *prior.deterministics}, terms, {rv: value}, target_model=new
    )
