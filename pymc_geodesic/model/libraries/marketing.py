"""Prevent a pymc-marketing model from being refitted without its constraints.

Loading or rebuilding one creates a new PyMC model, which lacks them. Constraints that were declared
by functions are added again at the next fit. A function cannot be saved, so the constraints' names
are recorded in ``sampler_config``, which is saved. The record is stored under ``step``, so that
``pm.sample`` raises and prints it even without this package. It would ignore an unknown key.
"""

import json
import sys
from dataclasses import dataclass, field
from typing import Any

import pymc as pm
from pytensor.graph.basic import Variable

from pymc_geodesic.compat.call_stack import get_caller_locals
from pymc_geodesic.model.constraints.reading import list_declared_constraints
from pymc_geodesic.model.constraints.relations import is_observed_constraint
from pymc_geodesic.model.libraries.models import Statement, get_pymc_model

# Saved models hold these two keys, so they must not change.
_NAMES_KEY = "needs pymc_geodesic.constrain to state again"
_OBSERVED_KEY = "with observed=True"
_REGISTRY_ATTRIBUTE = "_geodesic_registry"


@dataclass
class _Registry:
    """The constraints of a builder. As its attribute, it survives copies and a new config."""

    is_observed: dict[str, bool]
    """The ``observed`` flag of each constraint that the model has had, by name."""
    statements: dict[str, Statement] = field(default_factory=dict)
    config: dict[str, Any] | None = None
    """The ``sampler_config`` into which the names were last written."""


def is_constraint_record(step: Any) -> bool:
    """Return whether ``step`` is the record of constraint names in a ``sampler_config``."""
    return isinstance(step, dict) and _NAMES_KEY in step


def constrain_marketing(statement: Statement, builder: Any) -> Variable:
    """Add ``statement`` to the PyMC model of ``builder``, and record it for later fits."""
    model, registry = get_pymc_model(builder), _get_registry(builder)
    term = statement.add_to(model)
    registry.statements.pop(statement.name, None)
    if statement.is_reusable:
        registry.statements[statement.name] = statement
    _record_constraints(builder, registry)
    return term


def restore_constraints(model: pm.Model) -> None:
    """In a builder's ``fit`` or ``sample_prior_predictive``, add missing constraints, or raise.

    ``model`` is the builder's PyMC model, or the copy of it that is being sampled.
    """
    if "pymc_marketing" not in sys.modules:
        return
    # A PyMC model has no reference to its builder, and pymc-marketing passes PyMC only the model.
    builder: Any = get_caller_locals("pymc_marketing", "fit", "sample_prior_predictive").get("self")
    if not (hasattr(builder, "sampler_config") and hasattr(builder, "model")):
        return
    registry = _get_registry(builder)
    _record_constraints(builder, registry)
    is_fit = get_caller_locals("pymc_marketing", "fit").get("self") is builder
    missing_names = [
        name
        for name, is_observed in registry.is_observed.items()
        if name not in builder.model.named_vars and (is_fit or not is_observed)
    ]
    if unknown_names := [name for name in missing_names if name not in registry.statements]:
        observed_names = [name for name in unknown_names if registry.is_observed[name]]
        observed_advice = f", and `observed=True` for {observed_names}" if observed_names else ""
        raise ValueError(
            f"This {type(builder).__name__} had the constraints {unknown_names}, which were lost "
            "when it was loaded or rebuilt. Declare them again with "
            f"`constrain(name, function, model=mmm)`{observed_advice}. "
            'To continue without them, run `del mmm.sampler_config["step"]`.'
        )
    for name in missing_names:
        for target in dict.fromkeys([builder.model, model]):
            registry.statements[name].add_to(target)


def _get_registry(builder: Any) -> _Registry:
    """Return the registry of ``builder``, or a new one from the record in its configuration.

    Deleting the record from ``sampler_config`` empties the registry. Replacing the whole dictionary
    does not.
    """
    registry, config = getattr(builder, _REGISTRY_ATTRIBUTE, None), builder.sampler_config
    if registry is None:
        # A cross-validator fits copies of its argument, with a `sampler_config` of its own.
        template = get_caller_locals("pymc_marketing", "run").get("mmm")
        recorded = _read_record(config) or _read_record(getattr(template, "sampler_config", {}))
        return _Registry(recorded or _read_replaced_record(builder))
    is_deleted = registry.config is not None and "step" not in registry.config
    return _Registry({}) if is_deleted else registry


def _read_record(config: dict[str, Any]) -> dict[str, bool]:
    """Return the ``observed`` flag of each constraint that ``config`` records, by name."""
    if not is_constraint_record(step := config.get("step", {})):
        return {}
    return {name: name in step.get(_OBSERVED_KEY, ()) for name in step[_NAMES_KEY]}


def _read_replaced_record(builder: Any) -> dict[str, bool]:
    """Return the record that ``builder`` was saved with, unless the user deleted only that key."""
    attributes = getattr(getattr(builder, "idata", None), "attrs", {})
    saved_config = json.loads(attributes.get("sampler_config", "{}"))
    is_deleted = saved_config == builder.sampler_config | {"step": saved_config.get("step")}
    return {} if is_deleted else _read_record(saved_config)


def _record_constraints(builder: Any, registry: _Registry) -> None:
    """Add the model's constraints to the registry, and record its names in ``sampler_config``."""
    for term in list_declared_constraints(builder.model):
        registry.is_observed[term.name] = is_observed_constraint(term)
    if not (registry.is_observed or hasattr(builder, _REGISTRY_ATTRIBUTE)):
        return
    setattr(builder, _REGISTRY_ATTRIBUTE, registry)
    step = builder.sampler_config.get("step")
    if registry.is_observed and (step is None or is_constraint_record(step)):
        record = {_NAMES_KEY: list(registry.is_observed)}
        observed_names = [name for name, is_observed in registry.is_observed.items() if is_observed]
        if observed_names:
            record[_OBSERVED_KEY] = observed_names
        # The dictionary is copied, since the user's may configure other models too.
        builder.sampler_config = registry.config = builder.sampler_config | {"step": record}
