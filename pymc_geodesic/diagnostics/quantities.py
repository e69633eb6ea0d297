"""The variables and the slacks of a trace, as labelled columns of draws."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np
import pymc as pm
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors

from pymc_geodesic.common.arrays import Bools, Floats
from pymc_geodesic.diagnostics.domain import Domain, Source, resolve_source
from pymc_geodesic.diagnostics.recorded_data import copy_with_recorded_data
from pymc_geodesic.model import Slack
from pymc_geodesic.model.constraints.relations import is_observed_constraint
from pymc_geodesic.model.constraints.slacks import ConditionSlack, NonlinearSlack
from pymc_geodesic.model.graph.affine import AffineForm
from pymc_geodesic.model.graph.evaluation import evaluate_for_each
from pymc_geodesic.model.graph.restate import restate_model
from pymc_geodesic.model.libraries.bambi import get_bambi_model, is_bambi_trace
from pymc_geodesic.polytope import Polytope
from pymc_geodesic.sampling.traces import get_draws


@dataclass(frozen=True)
class Quantities:
    """Scalar functions of a draw."""

    labels: list[str]
    draws: Floats
    """The values, with shape (chain, draw, quantity)."""
    is_fixed: Bools
    """Whether the constraints fix each one. Constant draws may instead mean a stuck chain."""

    def __getitem__(self, mask: Bools) -> Quantities:
        if mask.all():
            return self
        labels = [self.labels[i] for i in np.flatnonzero(mask)]
        return Quantities(labels, self.draws[..., mask], self.is_fixed[mask])


def join_quantities(parts: Sequence[Quantities]) -> Quantities:
    return Quantities(
        [label for part in parts for label in part.labels],
        np.concatenate([part.draws for part in parts], axis=2),
        np.concatenate([part.is_fixed for part in parts]),
    )


class Trace:
    """The posterior of a trace, together with the feasible set that was sampled."""

    def __init__(self, idata: Any, domain: Domain) -> None:
        if (posterior := get_draws(idata)) is None:
            raise TypeError(
                "idata must be a trace with a posterior group, or one of its groups. This "
                f"{type(idata).__name__} lacks the dimensions `chain` and `draw`."
            )
        self.posterior, self.domain = posterior, domain
        self.sample_shape = posterior.sizes["chain"], posterior.sizes["draw"]
        if 0 in self.sample_shape:
            raise ValueError(f"idata has no draws: its (chain, draw) shape is {self.sample_shape}.")

    @property
    def names(self) -> list[str]:
        """The names of the free variables and Deterministics that the trace records."""
        candidates = self.domain.variables + self.domain.deterministics
        names = [name for name in candidates if name in self.posterior]
        if not names:
            raise ValueError(
                f"The trace has none of the variables {self.domain.variables}. Pass the model or "
                "polytope that was sampled as `model`."
            )
        return names

    def list_labels(self, name: str) -> list[str]:
        """List a label for each element of variable ``name``, such as ``beta[price]``."""
        if self.domain.model is None:
            return list(self.domain.constraints.names)
        variable = self.posterior[name]
        elements = product(*(variable.get_index(dim) for dim in variable.dims[2:]))
        return [f"{name}[{', '.join(map(str, key))}]" if key else name for key in elements]

    def read_values(self, name: str) -> Floats:
        """Return the draws of variable ``name``, with shape (chain, draw, element)."""
        if name not in self.posterior:
            raise ValueError(
                f"The trace has no variable {name!r}. Pass the model or polytope that was "
                "sampled as `model`, and include all constrained variables in `var_names`."
            )
        values = np.asarray(self.posterior[name].values, dtype=float)
        expected = self.domain.layout.shapes[name] if name in self.domain.coordinates else None
        if expected not in (None, values.shape[2:]):
            raise ValueError(
                f"{name!r} has shape {values.shape[2:]} in the trace, where the constraints expect "
                f"{expected}. Pass the model or polytope that was sampled as `model`."
            )
        if np.isnan(values).any() and name in self.domain.variables:
            raise ValueError(f"The draws of {name!r} contain NaN.")
        return values.reshape(*self.sample_shape, -1)

    def find_affine_form(self, name: str) -> AffineForm | None:
        """Return `Domain.find_affine_form`, or None if new data have changed the shape."""
        form = self.domain.find_affine_form(name)
        return form if form and form.shape == self.posterior[name].shape[2:] else None

    def read_variable(self, name: str) -> Quantities:
        values, form = self.read_values(name), self.find_affine_form(name)
        is_fixed = self.domain.is_fixed(form) if form else np.zeros(values.shape[2], dtype=bool)
        return Quantities(self.list_labels(name), values, is_fixed)

    def compute_slack(self, slack: Slack | NonlinearSlack) -> Quantities:
        """Evaluate ``slack`` at each draw. An element without a bound is +∞, and marked fixed."""
        if isinstance(slack, NonlinearSlack):
            return self._compute_nonlinear_slack(slack)
        form = slack.form
        values = {name: self.read_values(name) for name in form.coefficients}
        draws = form.evaluate(values, self.sample_shape).reshape(*self.sample_shape, -1)
        quantities = Quantities(
            slack.labels, draws, self.domain.is_fixed(form) | np.isinf(form.offset).ravel()
        )
        magnitude = np.abs(form.offset).ravel()
        for name, matrix in form.coefficients.items():
            magnitude = magnitude + abs(matrix) @ np.abs(values[name]).max(axis=(0, 1))
        _require_feasible(quantities, magnitude)
        return quantities

    def _compute_nonlinear_slack(self, slack: NonlinearSlack) -> Quantities:
        expression, inputs = slack.expression, self.domain.inputs
        leaves = set(ancestors([expression], inputs))
        input_draws = {
            rv: self.read_values(rv.name).reshape(-1, *self.posterior[rv.name].shape[2:])
            for rv in inputs
            if rv in leaves
        }
        draws = evaluate_for_each(expression, input_draws).reshape(*self.sample_shape, -1)
        is_fixed = np.isposinf(draws).all(axis=(0, 1))
        if isinstance(slack, ConditionSlack):
            # A step function may be constant on the whole set.
            is_fixed |= np.all(draws == draws[0, 0], axis=(0, 1))
        quantities = Quantities(slack.labels, draws, is_fixed)
        _require_feasible(quantities, np.abs(draws).max(axis=(0, 1)))
        return quantities

    def list_inequalities(self) -> list[Slack | NonlinearSlack]:
        return [
            *(slack for slack in self.domain.slacks if not slack.is_equality),
            *self.domain.nonlinear,
        ]

    def compute_joint_slacks(self) -> list[Quantities]:
        """Evaluate the slacks that are not fixed and depend on several coordinates.

        The slack of a simple bound is omitted, since it mixes exactly as its variable does.
        """
        parts = []
        for slack in self.list_inequalities():
            is_joint = np.ones(1, dtype=bool)
            if isinstance(slack, Slack):
                is_joint = (slack.form.to_matrix(self.domain.layout) != 0).sum(axis=1) > 1
            if is_joint.any():
                quantities = self.compute_slack(slack)
                quantities = quantities[is_joint & ~quantities.is_fixed]
                parts.append(
                    replace(quantities, labels=[f"slack of {name}" for name in quantities.labels])
                )
        return parts


def read_trace(idata: Any, source: Source) -> Trace:
    """Pair ``idata`` with the feasible set of ``source`` at the data that ``idata`` records."""
    source = resolve_source(get_bambi_model(source) if is_bambi_trace(get_draws(idata)) else source)
    if not isinstance(source, Polytope):
        source = copy_with_recorded_data(source, idata, _build_transform_graphs)
        if _has_only_prior_draws(idata):
            source = _remove_observed_constraints(source)
    return Trace(idata, Domain.from_source(source))


def _build_transform_graphs(model: pm.Model) -> list[Variable]:
    """Return each free variable as a function of the transformed value variables."""
    return model.replace_rvs_by_values(model.free_RVs)


def _has_only_prior_draws(idata: Any) -> bool:
    is_prior = hasattr(idata, "prior") or getattr(idata, "name", None) == "prior"
    return is_prior and not hasattr(idata, "posterior")


def _remove_observed_constraints(model: pm.Model) -> pm.Model:
    terms = {term.name: term for term in model.potentials if not is_observed_constraint(term)}
    if len(terms) == len(model.potentials):
        return model
    return restate_model(model, {*model.basic_RVs, *model.deterministics, *model.data_vars}, terms)


def _require_feasible(quantities: Quantities, magnitude: Floats) -> None:
    """Raise if a slack is negative by more than single-precision round-off at ``magnitude``."""
    minimum = quantities.draws.min(axis=(0, 1))
    for index in np.flatnonzero(minimum < -1e-5 * magnitude - 1e-7)[:1]:
        raise ValueError(
            f"The draws violate the constraint {quantities.labels[index]} by up to "
            f"{-minimum[index]:.3g}. Pass the model or polytope that was sampled as `model`, with "
            "the data that it had then."
        )
