"""`Problem`: a model's presolved region and compiled density, synchronized with its data."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from copy import copy, deepcopy
from dataclasses import replace
from itertools import compress
from typing import Any, cast

import numpy as np
import pymc as pm
from pymc.blocking import PointType
from pytensor.graph.basic import Variable

from pymc_geodesic.adaptation.jumps import Nonconvexity
from pymc_geodesic.common.arrays import Bools, Floats
from pymc_geodesic.common.equality import have_equal_values
from pymc_geodesic.common.errors import NoValidPointError, TooCoupledError, UnboundedError
from pymc_geodesic.common.progress import report_progress
from pymc_geodesic.geometry.manifold import Manifold
from pymc_geodesic.initialization.manifold import get_planner, initialize_manifold
from pymc_geodesic.model.constraints.convexity import find_nonconvex_slacks, find_tested_variables
from pymc_geodesic.model.constraints.distribution import is_polytope_uniform
from pymc_geodesic.model.constraints.intervals import compute_storage_error, warn_if_imprecise
from pymc_geodesic.model.constraints.reading import list_continuous_variables, read_region
from pymc_geodesic.model.constraints.region import Region
from pymc_geodesic.model.constraints.slacks import Slack
from pymc_geodesic.model.density.compiled import ModelDensity
from pymc_geodesic.model.density.coordinates import Coordinates
from pymc_geodesic.model.density.packing import PackedTerms
from pymc_geodesic.model.graph.affine import Layout
from pymc_geodesic.model.graph.traversal import find_shared_data
from pymc_geodesic.model.pinned_variables import raise_if_pinned, require_finite_limit
from pymc_geodesic.presolve import Reduced, presolve, require_bounded
from pymc_geodesic.sampling.chain import Chain
from pymc_geodesic.sampling.components import Components, find_components
from pymc_geodesic.sampling.geodesic_factory import GeodesicFactory, Settings

_log = logging.getLogger("pymc.geodesic")

_MAX_STORAGE_ERROR = 1e-4
"""Relative to the posterior's scale, and so about the fraction of draws made infeasible."""
_SEARCH_STREAM = 1
"""Appended to a seed, so that the search for components shares no random numbers with a chain."""


class Problem:
    """The region and the density of some variables of a model, by default the continuous ones.

    Without ``jacobian``, the density lacks the transforms' Jacobians, as for a mode.
    """

    region: Region
    reduced: Reduced
    density: ModelDensity

    def __init__(
        self, model: pm.Model, variables: Sequence[Variable] | None = None, *, jacobian: bool = True
    ) -> None:
        self.model, self._jacobian = model, jacobian
        self.variables = list_continuous_variables(model) if variables is None else variables
        observations = [model.rvs_to_values[rv] for rv in model.observed_RVs]
        self._shared = find_shared_data(
            [*model.basic_RVs, *model.potentials, *model.data_vars, *observations]
        )
        self._terms = model.basic_RVs + model.potentials
        self._load(None, None)

    def sync_with_model(self) -> None:
        """Apply the changes of ``pm.set_data``, and recompute only what they affect."""
        if self._terms != self.model.basic_RVs + self.model.potentials:
            raise ValueError(
                "The model has gained variables or constraints since this GeodesicWalk was made. "
                "Make the step after the model is complete."
            )
        if self._find_changed_data():
            self._load(self.region, self.density)

    def sync_values(self) -> None:
        """Do what `sync_with_model` does more quickly, if no shape has changed."""
        if self._find_changed_data().isdisjoint(self.region.find_constraint_data()):
            self.density.load(self.default_point)
        else:
            self._load(self.region, self.density, self.default_point)

    def restrict(self, slacks: Sequence[Slack]) -> Problem:
        """Return a problem that shares this compiled density, and also has the linear ``slacks``.

        Their variables must be untransformed in ``x``. The result does not follow ``pm.set_data``.
        """
        restricted = copy(self)
        region = replace(self.region, slacks=[*self.region.slacks, *slacks])
        restricted._prepare(region, None, self.density, self.default_point)
        return restricted

    def _find_changed_data(self) -> set[Variable]:
        pairs = zip(self._shared, self._loaded_data, strict=True)
        return {
            data for data, old in pairs if not have_equal_values(data.get_value(borrow=True), old)
        }

    @report_progress("Reading the constraints")
    def _load(
        self,
        previous_region: Region | None,
        density: ModelDensity | None,
        point: PointType | None = None,
    ) -> None:
        try:
            self._prepare(read_region(self.model, self.variables), previous_region, density, point)
        except (TooCoupledError, MemoryError) as error:
            region = read_region(self.model, self.variables, reads_undeclared_nonlinear=False)
            self._prepare(region, previous_region, density, point)
            _log.warning(
                f"The nonlinear constraints outside `constrain` are enforced by rejection. {error}"
            )

    def _prepare(
        self,
        region: Region,
        previous_region: Region | None,
        density: ModelDensity | None,
        point: PointType | None,
    ) -> None:
        if previous_region is not None and have_equal_values(
            region.constraints, previous_region.constraints
        ):
            reduced = self.reduced
        else:
            with report_progress("Presolving the constraints"):
                reduced = presolve_region(region)
        with np.errstate(all="ignore"):
            point = point or self.model.initial_point(random_seed=0)
        if density is not None and density.packing.is_compatible(region, point):
            density.load(point)
        else:
            density = self._compile_density(region, reduced, point)
        require_proper(region, reduced, density.unused_variables)
        example_x = _find_example_point(density, region, reduced)
        require_finite_limit(region, reduced, density.get_density(region, example_x))
        self._example_x = example_x
        self.region, self.reduced, self.density = region, reduced, density
        self.coordinates = Coordinates(region)
        self.nonconvexity = _describe_nonconvexity(region)
        self._search: tuple[Any, Components | None] | None = None
        self.default_point = point
        self._loaded_data = [deepcopy(shared.get_value(borrow=True)) for shared in self._shared]

    def _compile_density(self, region: Region, reduced: Reduced, point: PointType) -> ModelDensity:
        with report_progress("Compiling the model"):
            packing = PackedTerms(region, point, jacobian=self._jacobian)
            if region.scalar_nonlinear:
                # Planning refuses too many constraints, and is far quicker than compiling them.
                get_planner(reduced, "auto", packing.jacobian_pattern)
            return ModelDensity(region, packing, point)

    def create_chain(
        self,
        rng: np.random.Generator,
        tune: int | None,
        point: PointType | None = None,
        x: Floats | None = None,
        settings: Settings | None = None,
        *,
        searches_components: bool = True,
    ) -> Chain:
        """Return a chain that is about to warm up where `initialize_chain` starts it."""
        factory, manifold = self.initialize_chain(
            rng, point, x, settings, searches_components=searches_components
        )
        return Chain(factory.start(rng, tune, manifold), rng)

    def initialize_chain(
        self,
        rng: np.random.Generator,
        point: PointType | None = None,
        x: Floats | None = None,
        settings: Settings | None = None,
        *,
        searches_components: bool = True,
    ) -> tuple[GeodesicFactory, Manifold]:
        """Return a chain's factory, and its manifold at ``x``, at ``point``, or anywhere.

        If the set may have several components, chains whose generators were spawned together start
        in different ones, unless the user chose initial values.
        """
        factory = self.build_factory(settings)
        if self.nonconvexity and searches_components and (found := self.find_components(rng)):
            nonconvexity = self.nonconvexity._replace(component_pairs=found.pairs)
            factory = replace(factory, nonconvexity=nonconvexity)
            if x is None and not self._read_initial_values(point or self.default_point)[1].any():
                x = found.starts[sum(_get_seed_sequence(rng).spawn_key) % len(found.starts)]
        return factory, self.initialize(factory, rng, point, x)

    def resume_chain(
        self, rng: np.random.Generator, state: Any, point: PointType, settings: Settings
    ) -> Chain:
        """Return the chain that saved ``state``, given the other steps' variables in ``point``."""
        self.density.packing.load_conditioned_values(point)
        return Chain.resume(self.build_factory(settings), rng, state)

    def build_factory(self, settings: Settings | None = None) -> GeodesicFactory:
        density = self.density.get_density(self.region, self._example_x)
        functions = self.density.get_constraint_functions(self.region)
        settings = settings or Settings()
        return GeodesicFactory(self.reduced, density, settings, functions, self.nonconvexity)

    @report_progress("Searching for an initial point")
    def initialize(
        self,
        factory: GeodesicFactory,
        rng: np.random.Generator,
        point: PointType | None = None,
        x: Floats | None = None,
    ) -> Manifold:
        """Return a manifold at ``x``, or at the user's initial values with the rest jittered."""
        point = point or self.default_point
        self.density.packing.load_conditioned_values(point)
        if x is not None:
            return factory.initialize(rng, x)
        x, is_chosen = self._read_initial_values(point)
        try:
            if is_chosen.all():
                return factory.initialize(rng, x)
            manifold = factory.initialize(rng, x, jitters=True)
            if is_chosen.any():
                return factory.initialize(rng, np.where(is_chosen, x, manifold.x))
            return manifold
        except NoValidPointError:
            raise_if_pinned(self.region, self.reduced)
            raise

    @report_progress("Searching for separate components of the feasible set")
    def find_components(self, rng: np.random.Generator) -> Components | None:
        """Return None for a connected set. Generators spawned together share one search."""
        if self.nonconvexity is None or self.reduced.dim == 0:
            return None
        entropy: Any = _get_seed_sequence(rng).entropy
        if self._search is None or not np.array_equal(self._search[0], entropy):
            self.density.packing.load_conditioned_values(self.default_point)
            search_rng = np.random.default_rng([*np.ravel(entropy).tolist(), _SEARCH_STREAM])
            x, _ = self._read_initial_values(self.default_point)
            # A pilot chain must stay in one component, so it takes no jumps.
            factory = replace(self.build_factory(), nonconvexity=None)
            self._search = entropy, find_components(factory, self.nonconvexity, x, search_rng)
        return self._search[1]

    def transform_draws(self, draws: Floats) -> tuple[PointType, Floats]:
        """Return PyMC's values for each of ``draws``, and what its ``lp`` adds to the kernel's."""
        values, log_jacobians = self.coordinates.transform_draws(draws)
        return values, log_jacobians + self.density.constant

    def check_precision(self, manifold: Manifold) -> None:
        """Raise or warn if PyMC's transforms cannot resolve the posterior that warm-up found."""
        scales = self.region.layout.split(manifold.variable_scales)
        for rv in self.region.natural:
            error, scale = compute_storage_error(self.model, rv), scales[rv.name]
            if np.any((scale > 0) & (error > _MAX_STORAGE_ERROR * scale)):
                raise FloatingPointError(
                    f"PyMC can store {rv.name!r} only to {np.max(error):.0e}, since the bounds of "
                    "its prior are so far away, and its posterior is too narrow for that. State "
                    "its constraints with `constrain`, or give it `default_transform=None`."
                )
        transformed = [rv for rv in self.region.variables if rv not in self.region.natural]
        warn_if_imprecise(self.model, {rv: scales[rv.name] for rv in transformed})

    def _read_initial_values(self, point: PointType) -> tuple[Floats, Bools]:
        """Return x at ``point``, and a mask of the coordinates that a chain must start from."""
        region = self.region
        x = self.coordinates.read(point)
        chosen = [rv for rv in self.variables if self._is_chosen(rv, point)]
        if chosen and (region.nonlinear or region.conditions):
            chosen = list(self.variables)
        elif any(rv in region.natural for rv in chosen):
            # Jittering the other constrained variables could push a chosen one out of the region.
            chosen += region.natural
        is_chosen = np.zeros(len(x), bool)
        for rv in chosen:
            is_chosen[region.layout.slices[rv.name]] = True
        return np.where(np.isfinite(x), x, self.reduced.postsolved_centre), is_chosen

    def _is_chosen(self, rv: Variable, point: PointType) -> bool:
        key, initval = self.model.rvs_to_values[rv].name, self.model.rvs_to_initial_values.get(rv)
        if initval is not None and not (isinstance(initval, str) and initval == "support_point"):
            return True
        return not have_equal_values(point[key], self.default_point[key])


def _get_seed_sequence(rng: np.random.Generator) -> np.random.SeedSequence:
    return cast(np.random.SeedSequence, rng.bit_generator.seed_seq)


def _find_example_point(density: ModelDensity, region: Region, reduced: Reduced) -> Floats | None:
    """Return an x at which every matrix is definite, or None if the density needs none."""
    if (target := density.get_density(region)) and target.domain:
        functions = density.get_constraint_functions(region)
        # A local search may fail here, and still succeed from the user's initial values.
        with suppress(NoValidPointError):
            return initialize_manifold(reduced, None, functions, "auto", np.random.default_rng(0)).x
    return None


def _describe_nonconvexity(region: Region) -> Nonconvexity | None:
    """Return None if the set is proven convex."""
    rows = Layout({slack.name: tuple(map(len, slack.coords)) for slack in region.nonlinear})
    spans = compress(rows.slices.values(), find_nonconvex_slacks(region))
    constraint_groups = [np.r_[span] for span in spans]
    variable_groups = [np.r_[region.layout.slices[rv.name]] for rv in find_tested_variables(region)]
    if constraint_groups or variable_groups:
        return Nonconvexity(constraint_groups, variable_groups)
    return None


def presolve_region(region: Region) -> Reduced:
    rv, *other_terms = region.model.basic_RVs + region.model.potentials
    is_unrestricted = all(slack.name.startswith(rv.name) for slack in region.slacks)
    if is_polytope_uniform(rv) and rv.ndim == 1 and not other_terms and is_unrestricted:
        return rv.owner.op.polytope.reduced
    # Substituting a variable away would cost a density like Dirichlet(0.3) its precision at zero.
    return presolve(region.constraints, substitute=False)


def require_proper(region: Region, reduced: Reduced, variables: list[Variable]) -> None:
    """Raise if the region has a ray along ``variables``, on which the density does not depend."""
    unused = [rv for rv in variables if not is_polytope_uniform(rv)]
    if not unused:
        return
    constraints = region.constraints
    if len(unused) < len(region.variables):
        lb, ub = reduced.postsolved_centre, reduced.postsolved_centre
        for rv in unused:
            span = region.layout.slices[rv.name]
            lb[span], ub[span] = -np.inf, np.inf
        constraints = replace(constraints, lb=lb, ub=ub)
        reduced = presolve(constraints)
    try:
        require_bounded(constraints, reduced)
    except UnboundedError as error:
        raise UnboundedError(
            f"The posterior is improper, since the density is constant along a ray. {error}"
        ) from None
