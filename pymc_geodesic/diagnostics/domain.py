"""The feasible set of a trace, in one representation for both a model and a polytope."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.model.core import BaseModel
from pytensor.graph.basic import Variable
from scipy.sparse import csr_array, eye_array

from pymc_geodesic.common.arrays import Bools, Floats
from pymc_geodesic.linalg.subspaces import project_points
from pymc_geodesic.model import Region, Slack, read_region
from pymc_geodesic.model.constraints.membership import build_cap_relations
from pymc_geodesic.model.constraints.named_axes import lower_term
from pymc_geodesic.model.constraints.slacks import NonlinearSlack
from pymc_geodesic.model.graph.affine import AffineForm, Layout
from pymc_geodesic.model.graph.linearity import FormReader, NonlinearError
from pymc_geodesic.model.graph.traversal import substitute_variables
from pymc_geodesic.model.libraries.bambi import build_reported_model
from pymc_geodesic.model.libraries.models import get_pymc_model, is_from_package
from pymc_geodesic.polytope import Polytope
from pymc_geodesic.presolve import Constraints, Reduced, presolve

type Source = pm.Model | Polytope | None

_PROBE_COUNT = 3
_ROUNDOFF_TOLERANCE = 1e-10


@dataclass(frozen=True)
class Domain:
    """Constraints on a flattened vector, and the names of its variables in a trace."""

    constraints: Constraints
    reduced: Reduced
    layout: Layout
    slacks: list[Slack]
    nonlinear: list[NonlinearSlack]
    inputs: list[Variable]
    """The inputs of the nonlinear slacks, named as in a trace."""
    variables: list[str]
    """The names of the free variables."""
    coordinates: set[str]
    """The names of the continuous variables that the flattened vector holds untransformed."""
    model: pm.Model | None

    @classmethod
    def from_source(cls, source: Source) -> Domain:
        if isinstance(source := resolve_source(source), Polytope):
            return cls._from_polytope(source)
        region = read_region(source)
        return cls.from_region(region, presolve(region.constraints))

    @classmethod
    def from_region(cls, region: Region, reduced: Reduced) -> Domain:
        model = region.model
        untransformed = [rv for rv in region.variables if model.rvs_to_transforms[rv] is None]
        nonlinear = [
            slack
            for slack in [*region.nonlinear, *region.conditions]
            if slack.name not in region.likelihood_slack_names
        ]
        replacements = {rv: rv for rv in model.free_RVs}
        replacements |= {rv: model.rvs_to_values[rv] for rv in model.observed_RVs}
        return cls(
            region.constraints,
            reduced,
            region.layout,
            [
                s
                for s in region.slacks + region.supports
                if s.name not in region.likelihood_slack_names
            ],
            [
                replace(s, expression=substitute_variables([s.expression], replacements)[0])
                for s in nonlinear
            ],
            model.free_RVs,
            [rv.name for rv in model.free_RVs],
            {rv.name for rv in region.natural + untransformed},
            model,
        )

    @classmethod
    def _from_polytope(cls, polytope: Polytope) -> Domain:
        constraints = polytope.constraints
        identity = eye_array(len(constraints.names), format="csr")
        slacks = [
            _build_slack("inequalities", -constraints.A_ub, constraints.b_ub, constraints.ub_names),
            _build_slack(
                "equalities",
                -constraints.A_eq,
                constraints.b_eq,
                constraints.eq_names,
                is_equality=True,
            ),
            _build_slack("lower", identity, -constraints.lb, constraints.names),
            _build_slack("upper", -identity, constraints.ub, constraints.names),
        ]
        x, layout = (
            pt.tensor("x", dtype="float64", shape=constraints.lb.shape),
            Layout({"x": constraints.lb.shape}),
        )
        caps = [
            NonlinearSlack("caps", (None,), (cap.labels or (),), cap.slack)
            for cap in build_cap_relations(polytope, x)
        ]
        return cls(constraints, polytope.reduced, layout, slacks, caps, [x], ["x"], {"x"}, None)

    @property
    def deterministics(self) -> list[str]:
        return [] if self.model is None else [v.name for v in self.model.deterministics]

    def find_affine_form(self, name: str) -> AffineForm | None:
        """Return variable or Deterministic ``name`` as an affine form in `coordinates`, or None."""
        if name in self.coordinates:
            return AffineForm.from_variable(name, self.layout.shapes[name])
        if self.model is None or name in self.variables:
            return None
        try:
            form = FormReader(self.model).read(lower_term(self.model[name], self.model))
        except NonlinearError:
            return None
        return form if self.coordinates.issuperset(form.coefficients) else None

    def is_fixed(self, form: AffineForm) -> Bools:
        """Return whether each element of ``form`` is constant on the feasible set."""
        rows, reduced = form.to_matrix(self.layout), self.reduced
        variation = np.abs(rows @ self._probe_directions).max(axis=1)
        return variation <= _ROUNDOFF_TOLERANCE * (
            abs(rows) @ (abs(reduced.postsolve_map) @ reduced.scale)
        )

    @cached_property
    def _probe_directions(self) -> Floats:
        """Random tangent directions of the set, which detect any non-constant affine function."""
        E, scale = self.reduced.E, self.reduced.scale
        directions = scale[:, None] * np.random.default_rng(0).standard_normal(
            (len(scale), _PROBE_COUNT)
        )
        return self.reduced.postsolve_map @ project_points(
            E, np.zeros(E.shape[0]), directions, scale
        )


def resolve_source(source: Source) -> pm.Model | Polytope:
    """Return the PyMC model or polytope of ``source``, or for None the context stack's model."""
    if is_from_package("bambi", source):
        return build_reported_model(source)
    if is_from_package("pymc_marketing", source):
        return get_pymc_model(source)
    resolved = pm.Model.get_context(error_if_none=False) if source is None else source
    if not isinstance(resolved, BaseModel | Polytope):
        suffix = "" if source is None else f", not a {type(source).__name__}"
        raise TypeError(
            "A trace does not store its constraints: pass its pm.Model or Polytope as "
            f"`model`{suffix}."
        )
    return resolved


def _build_slack(
    name: str, matrix: csr_array, offset: Floats, labels: Sequence[str], is_equality: bool = False
) -> Slack:
    return Slack(name, (None,), (labels,), AffineForm({"x": matrix}, offset), is_equality)
