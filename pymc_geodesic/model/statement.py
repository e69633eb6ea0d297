"""`constrain`, for a PyMC model or for the model of a library that builds one."""

from typing import Any

import numpy as np
from pytensor.tensor.variable import TensorVariable

from pymc_geodesic.common.progress import report_progress
from pymc_geodesic.model.libraries.bambi import constrain_bambi
from pymc_geodesic.model.libraries.marketing import constrain_marketing
from pymc_geodesic.model.libraries.models import Statement, get_pymc_model, is_from_package
from pymc_geodesic.polytope import Polytope


@report_progress("Reading the constraints")
def constrain(
    name: str,
    *relations: Any,
    within: Polytope | None = None,
    observed: bool = False,
    model: Any = None,
) -> TensorVariable:
    """Restrict the model's joint density to the set where ``relations`` hold.

    Parameters
    ----------
    name
        The name of the Potential that is added, which is 0 inside the set and −∞ outside.
    relations
        Comparisons such as ``pt.diff(beta) >= 0`` or ``pt.eq(w.sum(), 1)``, in the model's
        continuous variables, or combinations of them by ``&``, ``|``, ``~``, ``pt.all`` and
        ``pt.any``. Every element of each must hold. An inequality may use any Op, and an equality
        must be linear or between step functions. With ``within``, the one vector that must lie in
        the polytope, or an array whose last axis must. Any of these may be a function that returns
        it from a mapping of the model's tensors by name. For Bambi, those are the parameters as it
        reports them.
    within
        The polytope in which the vector given as ``relations`` must lie.
    observed
        Whether the relations are a datum about the fitted rows, such as an observed ranking. The
        posterior is the same, but they then count as likelihood: prior draws and predictions
        neither impose nor check them, and the evidence includes their probability.
    model
        A model of PyMC, Bambi or pymc-marketing; by default, the one on the context stack.

    Returns
    -------
    TensorVariable
        The Potential that was added to the model.

    Raises
    ------
    TypeError
        If an argument is not a relation between tensors, a relation involves a discrete variable,
        or the model is frozen.
    ValueError
        If an equality is nonlinear in the free variables, or is one of several alternatives.

    Examples
    --------
    >>> import pymc as pm
    >>> import pytensor.tensor as pt
    >>> from pymc_geodesic import constrain
    >>> with pm.Model() as model:
    ...     beta = pm.Normal("beta", shape=5)
    ...     potential = constrain("shape", pt.diff(beta) >= 0, pt.eq(beta.sum(), 1))

    A function receives the variables by name, which is the form that a Bambi model requires.

    >>> potential = constrain("floor", lambda p: p["beta"][0] >= -1, model=model)
    """
    if not isinstance(name, str):
        raise TypeError(
            f"The first argument is a name, not a {type(name).__name__}. Pass a string as `name`, "
            'as in constrain("positive", x >= 0).'
        )
    if not isinstance(observed, bool | np.bool_):
        raise TypeError(
            f"`observed` takes True or False, not a {type(observed).__name__}. Put the data in "
            "the relations themselves."
        )
    statement = Statement(name, relations, within, bool(observed))
    if is_from_package("bambi", model):
        return constrain_bambi(statement, model)
    if is_from_package("pymc_marketing", model):
        return constrain_marketing(statement, model)
    return statement.add_to(get_pymc_model(model))
