"""Reuse PyMC's function for initial points in each ``pm.sample`` call with one GeodesicWalk."""

from functools import partial
from typing import Any

from pymc.sampling import mcmc

from pymc_geodesic.common.memo import LatestResult
from pymc_geodesic.compat.call_stack import get_sample_locals
from pymc_geodesic.compat.wrapping import wrap_function

_FUNCTIONS: LatestResult[Any] = LatestResult()
"""For each step, the function for the variables and transforms of its latest call."""


def patch_initial_points(step_class: type) -> None:
    wrap_function(mcmc, "make_initial_point_fns_per_chain", partial(_get_functions, step_class))


def _get_functions(step_class: type, original: Any, *args: Any, **kwargs: Any) -> Any:
    """The function takes the seed as its argument, and reads the model's current data."""
    step, model = get_sample_locals().get("step"), kwargs.get("model")
    if (
        not isinstance(step, step_class)
        or model is None
        or kwargs.get("overrides") is not None
        or kwargs.get("jitter_rvs")
        or any(value is not None for value in model.rvs_to_initial_values.values())
    ):
        return original(*args, **kwargs)
    key = [(rv, model.rvs_to_transforms[rv]) for rv in model.free_RVs]
    return [_FUNCTIONS.get(step, key, lambda: original(*args, **kwargs)[0])] * kwargs["chains"]
