"""Register the step method with PyMC, and wrap the functions for which PyMC has no public hook.

PyMC tells a step method neither the model that it is being selected for nor the other steps that
it runs with. It excludes Potentials from forward sampling, and does not tell a Potential which
tool evaluates it. No wrapper changes the result for a model that does not use this package.
"""

from functools import partial
from typing import Any

import pymc as pm
from pymc.model.core import BaseModel, FrozenModel
from pymc.step_methods import STEP_METHODS

from pymc_geodesic.compat.compound import patch_compound_step
from pymc_geodesic.compat.convergence import patch_convergence_checks
from pymc_geodesic.compat.forward import patch_forward_sampling
from pymc_geodesic.compat.initial_points import patch_initial_points
from pymc_geodesic.compat.instantiation import patch_step_instantiation
from pymc_geodesic.compat.potentials_warning import patch_potentials_warning
from pymc_geodesic.compat.protocol import Hooks
from pymc_geodesic.compat.sampling_loop import patch_sampling_loop
from pymc_geodesic.compat.selection import patch_step_selection
from pymc_geodesic.compat.wrapping import wrap_function


def install_patches(hooks: Hooks) -> None:
    """Register ``hooks.step_class`` and install every wrapper. A second call does nothing."""
    if hooks.step_class in STEP_METHODS:
        return
    STEP_METHODS.append(hooks.step_class)
    # FrozenModel caches the original method of its base class, so it needs its own wrapper.
    for model_class in (BaseModel, FrozenModel):
        wrap_function(model_class, "logp", partial(_build_logp, hooks))
    patch_step_selection(hooks)
    patch_initial_points(hooks.step_class)
    patch_step_instantiation(hooks)
    patch_sampling_loop(hooks)
    patch_convergence_checks(hooks.step_class)
    patch_compound_step(hooks.step_class)
    patch_forward_sampling(hooks)
    patch_potentials_warning(hooks)


def _build_logp(hooks: Hooks, original: Any, model: pm.Model, *args: Any, **kwargs: Any) -> Any:
    """Every tool calls ``model.logp``, even one that takes no gradient or takes it with JAX."""
    if hooks.has_constraints(model):
        hooks.check_logp_caller(model)
    return original(model, *args, **kwargs)
