"""`unconstrain`: the same model in unconstrained coordinates."""

from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.continuous import FlatRV
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Variable
from pytensor.raise_op import CheckAndRaise

from pymc_geodesic.adaptation.curvature import count_distinct_rows
from pymc_geodesic.common.arrays import Floats
from pymc_geodesic.common.errors import RandomDensityError
from pymc_geodesic.common.progress import report_progress
from pymc_geodesic.initialization.manifold import get_planner
from pymc_geodesic.jit.threads import limit_blas_threads
from pymc_geodesic.model.constraints.named_axes import lower_term
from pymc_geodesic.model.constraints.reading import read_region
from pymc_geodesic.model.constraints.region import Region
from pymc_geodesic.model.constraints.relations import find_term_requirements
from pymc_geodesic.model.copying import copy_shared_variables
from pymc_geodesic.model.density.terms import build_natural_terms
from pymc_geodesic.model.graph.affine import Layout
from pymc_geodesic.model.graph.map_ops import map_to_polytope
from pymc_geodesic.model.graph.restate import restate_model
from pymc_geodesic.model.graph.traversal import substitute_variables, to_tensor
from pymc_geodesic.model.libraries.models import get_pymc_model
from pymc_geodesic.model.prior_model import Requirements, find_varying_potentials
from pymc_geodesic.model.problem import Problem, presolve_region
from pymc_geodesic.transforms.bijection import EntropicMap
from pymc_geodesic.transforms.evaluator import Evaluator
from pymc_geodesic.transforms.gaussian import fit_gaussian

_MAX_DENSE_DIM = 500
"""Above this dimension, dense whitening would cost more than the map, so it is diagonal."""
_TUNE, _MIN_DRAWS, _DRAWS_PER_DIMENSION = 300, 400, 5


class RemovedConstraints(NamedTuple):
    """The original constraints, for checking predictions with the result of `unconstrain`."""

    requirements: Requirements
    """The original requirements, as graphs of the new model's variables."""
    potentials: list[Variable]
    """The new model's Potentials that represent priors, which predictions correctly ignore."""


_REMOVED_CONSTRAINTS: WeakKeyDictionary[pm.Model, RemovedConstraints] = WeakKeyDictionary()


class _CoordinatesRV(FlatRV):
    name = "unconstrained"

    @classmethod
    def rng_fn(cls, rng: np.random.Generator, size: Any) -> Floats:
        raise ValueError(
            "The coordinates of `unconstrain` have no prior to draw from. Make prior draws with "
            "the original model, and for its evidence call `pymc_geodesic.log_evidence`."
        )


@report_progress("Fitting the map to unconstrained space")
def unconstrain(model: pm.Model | None = None, *, pilot: bool = True) -> pm.Model:
    """Build an equivalent unconstrained model, for NUTS, nutpie, ADVI, Laplace and Pathfinder.

    A smooth bijection maps one real vector, named ``unconstrained``, onto the feasible set. The
    constrained variables become Deterministics of that vector, with their own names and dims. All
    other variables and the data are copied. The constraints must be linear, and are fixed at the
    current data.

    Parameters
    ----------
    model : optional
        A model of PyMC, Bambi or pymc-marketing. The default is the model on the context stack.
    pilot : bool, default True
        Whether to fit the map to a short seeded run of `GeodesicWalk`, so that the posterior of the
        new vector is close to a standard normal. If it is False, or the model has minibatches, the
        map is fitted to a uniform density. The posterior is the same in both cases.

    Returns
    -------
    pm.Model
        The new model.

    Raises
    ------
    ValueError
        If a constraint is nonlinear in the free variables.

    Examples
    --------
    >>> with pm.Model() as model:
    ...     constrain("increasing", pt.diff(pm.Normal("x", shape=3)) >= 0)
    >>> with unconstrain(model):
    ...     approximation = pm.fit()
    """
    model = get_pymc_model(model).root
    region = read_region(model)
    # The likelihood tests its own support, as it does for any sampler.
    nonlinear = [
        slack.name
        for slack in [*region.nonlinear, *region.conditions]
        if slack.name not in region.likelihood_slack_names
    ]
    if nonlinear:
        raise ValueError(
            f"unconstrain needs linear constraints, and {nonlinear} are nonlinear in the model's "
            "free variables. Use `pm.sample()` and `pymc_geodesic.find_MAP()`, which support them, "
            "or restate them linearly, for example by centring a hierarchy."
        )
    model_variables = [*model.basic_RVs, *model.deterministics, *model.data_vars]
    copies = copy_shared_variables(model)
    new, terms = (
        pm.Model(model=None, check_bounds=model.check_bounds),
        _build_remaining_terms(region),
    )
    if region.natural:
        name = "unconstrained"
        while any(existing.startswith(name) for existing in model.named_vars):
            name += "_y"
        values, log_jacobian = _build_constrained_values(region, pilot, name, new)
        priors = [terms.pop(rv.name) for rv in region.natural if rv.name in terms]
        terms[f"{name}_density"] = _assert_unchanged_data(pt.add(log_jacobian, *priors), region)
        copies |= values
    restate_model(model, set(model_variables), terms, copies, target_model=new)
    counterparts = {variable: new[variable.name] for variable in model_variables}
    removed = {}
    for potential, proven in region.proven.items():
        indicators = substitute_variables(
            [part.build_log_indicator() for part in proven], counterparts
        )
        removed[potential] = [part for term in indicators for part in find_term_requirements(term)]
    priors = [term for term in new.potentials if term.name not in model.named_vars]
    _REMOVED_CONSTRAINTS[new] = RemovedConstraints(removed, priors)
    return new


def get_removed_constraints(model: pm.Model) -> RemovedConstraints | None:
    """Return the constraints that `unconstrain` removed, or None if it did not build ``model``."""
    return _REMOVED_CONSTRAINTS.get(model)


def _build_remaining_terms(region: Region) -> dict[str, Variable]:
    """Return the constrained variables' priors, and the Potentials without their constraints."""
    terms, names = build_natural_terms(region), [rv.name for rv in region.natural]
    varying = find_varying_potentials(region.model, region.proven)
    names = [name for name in [*names, *varying] if name in terms]
    # PyMC finds no gradient for named axes in a Potential, and would then choose Metropolis.
    return {name: lower_term(terms[name], region.model) for name in names}


def _build_constrained_values(
    region: Region, pilot: bool, name: str, new: pm.Model
) -> tuple[dict[Variable, Variable], Variable]:
    """Add the free vector ``name`` to ``new``, and return the mapped variables and log-Jacobian."""
    layout = Layout({rv.name: region.layout.shapes[rv.name] for rv in region.natural})
    reduced = presolve_region(replace(region, variables=region.natural, layout=layout))
    x, log_jacobian = pt.as_tensor(reduced.postsolved_centre), pt.zeros(())
    if dim := reduced.dim:
        planner, is_dense = get_planner(reduced), dim <= _MAX_DENSE_DIM
        draw_count = max(_MIN_DRAWS, is_dense * _DRAWS_PER_DIMENSION * dim)
        with limit_blas_threads():
            draws = _sample_pilot(region, draw_count) if pilot else None
            if draws is None:
                positions, mapping = None, EntropicMap.from_centre(planner)
            else:
                positions = planner.space.to_position(draws)
                mapping = EntropicMap.from_draws(planner, positions)
            mean, root = fit_gaussian(mapping, positions, dense=is_dense)
        _, z = _CoordinatesRV()(
            size=(dim,), rng=pt.random.shared_rng(seed=None), return_next_rng=True
        )
        z = new.register_rv(z, name)
        y = mean + (pt.dot(root, z) if is_dense else root * z)
        x, log_jacobian = map_to_polytope(Evaluator(mapping), y)
    values = {}
    for rv in region.natural:
        part = x[layout.slices[rv.name]].reshape(layout.shapes[rv.name])
        values[rv] = part.astype(rv.dtype)
    return values, log_jacobian


def _sample_pilot(region: Region, draw_count: int) -> Floats | None:
    """Draw the constrained variables, with any discrete variables fixed at their initial values.

    The result is None if the density is random or the chain barely moved.
    """
    with suppress(RandomDensityError):
        chain = Problem(region.model).create_chain(np.random.default_rng(0), _TUNE)
        values = region.layout.split(chain.warm_up(_TUNE).run(draw_count)[0])
        draws = np.hstack([values[rv.name].reshape(draw_count, -1) for rv in region.natural])
        if count_distinct_rows(draws) > draw_count / 10:
            return draws
    return None


def _assert_unchanged_data(term: Variable, region: Region) -> Variable:
    """Return ``term`` with a run-time assertion that the constraints' data have not changed."""
    model = region.model
    dims = [dim for rv in region.natural for dim in model.named_vars_to_dims.get(rv.name, ())]
    lengths = [model.dim_lengths[dim] for dim in dims if dim is not None]
    for data in dict.fromkeys([*region.find_constraint_data(), *lengths]):
        if isinstance(data, SharedVariable):
            current, original = (
                _ravel_data(data),
                _ravel_data(data.type.make_constant(data.get_value())),
            )
            is_same = (
                pt.eq(current.size, original.size)
                & pt.eq(current[: original.size], original[: current.size]).all()
            )
            message = (
                f"The constraints depend on {data.name!r}, which has changed since `unconstrain`. "
                "Set the data on the original model, and call `unconstrain` again."
            )
            term = CheckAndRaise(ValueError, message)(term, is_same)
    return term


def _ravel_data(data: Variable) -> Variable:
    return (data.toarray() if hasattr(data.type, "format") else to_tensor(data)).ravel()
