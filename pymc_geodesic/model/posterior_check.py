"""Find the constraints that a posterior predictive call evaluates at changed data."""

from functools import cache
from typing import Any

import numpy as np
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors

from pymc_geodesic.compat.protocol import ForwardCall
from pymc_geodesic.model.constraints.predictions import require_feasible_predictions
from pymc_geodesic.model.graph.affine import Shape
from pymc_geodesic.model.graph.evaluation import get_leaf_value
from pymc_geodesic.model.graph.traversal import find_shared_data
from pymc_geodesic.model.prior_model import Requirements


def check_predictions(call: ForwardCall, requirements: Requirements) -> None:
    """Check the requirements whose variables all come from the trace, so were not resampled."""
    unobserved = [
        (term.name, part)
        for term, parts in requirements.items()
        for part in parts
        if not part.is_observed
    ]
    if not (unobserved and call.points):
        return
    from_trace, redrawn = call.plan([*call.outputs, *(part.variable for _, part in unobserved)])
    predictors = set(ancestors(call.outputs, from_trace))
    changed = _find_changed_data(call, predictors)
    # `pm.do` turns a variable of the trace into data, and overrides the constraints on it.
    intervened = {data for data in call.model.data_vars if data.name in call.points[0]}

    @cache
    def stack_draws(variable: Variable) -> Any:
        return np.array([point[variable.name] for point in call.points], variable.dtype)

    for name, requirement in unobserved:
        parents = set(ancestors([requirement.variable], from_trace))
        inputs = [variable for variable in from_trace if variable in parents]
        data = {variable: shape for variable, shape in changed.items() if variable in parents}
        if data and not predictors.isdisjoint(inputs) and parents.isdisjoint(redrawn | intervened):
            draws = {variable: stack_draws(variable) for variable in inputs}
            require_feasible_predictions(name, requirement, draws, data, call.model)


def _find_changed_data(
    call: ForwardCall, candidates: set[Variable]
) -> dict[Variable, Shape | None]:
    """Map the ``candidates`` that differ from the trace to their recorded shape, or to None.

    None marks data that the trace does not record.
    """
    model = call.model
    changed: dict[Variable, Shape | None] = {}
    lengths = set(model.dim_lengths.values())
    for data in dict.fromkeys([*model.data_vars, *find_shared_data(call.outputs)]):
        if data in candidates and data not in lengths:
            recorded = call.recorded_data.get(data)
            if recorded is None:
                changed[data] = None
            elif not np.array_equal(np.atleast_1d(recorded), np.atleast_1d(get_leaf_value(data))):
                changed[data] = np.shape(recorded)
    return changed
