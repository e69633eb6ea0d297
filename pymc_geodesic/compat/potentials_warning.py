"""Filter out PyMC's warning that forward sampling ignores Potentials, where it ignores none.

Both predictive calls resolve their model with ``modelcontext`` immediately before they warn, so
the filter is added there and removed when they compile. Wrapping the calls themselves would miss
a ``from pymc import sample_prior_predictive`` that precedes the import of this package.
"""

import re
import warnings
from functools import partial
from typing import Any

import pymc as pm
from pymc.sampling import forward

from pymc_geodesic.compat.protocol import Hooks
from pymc_geodesic.compat.wrapping import wrap_function

_MESSAGE_PATTERN = "(?#pymc_geodesic)The effect of Potentials"
"""The regex comment distinguishes this filter from one that the user has added."""
_FILTER = ("ignore", re.compile(_MESSAGE_PATTERN, re.IGNORECASE), UserWarning, None, 0)


def patch_potentials_warning(hooks: Hooks) -> None:
    wrap_function(forward, "modelcontext", partial(_resolve_model, hooks))


def remove_warning_filter() -> None:
    # `warnings.filters` is not the list in force under `-X context_aware_warnings`.
    filters = warnings._get_filters()  # type: ignore[attr-defined]
    if _FILTER in filters:
        filters.remove(_FILTER)


def _resolve_model(hooks: Hooks, original: Any, *args: Any, **kwargs: Any) -> pm.Model:
    # A call that returned or raised before it compiled has left its filter behind.
    remove_warning_filter()
    model = original(*args, **kwargs)
    if model.potentials and hooks.has_only_constraints(model):
        warnings.filterwarnings("ignore", _MESSAGE_PATTERN, UserWarning)
    return model
