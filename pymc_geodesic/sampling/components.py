"""Search a nonconvex set for its connected components, by short chains from dispersed starts."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import compress, cycle, islice, zip_longest
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from pymc_geodesic.adaptation.gaps import find_sign_change
from pymc_geodesic.adaptation.jumps import (
    Nonconvexity,
    evaluate_relative_slack,
    find_reflections,
)
from pymc_geodesic.common.arrays import Floats
from pymc_geodesic.common.errors import NoValidPointError
from pymc_geodesic.geometry.hamiltonian import compute_transient_threshold
from pymc_geodesic.geometry.manifold import Manifold
from pymc_geodesic.initialization.jitter import jitter_position
from pymc_geodesic.linalg.csr import count_row_nonzeros
from pymc_geodesic.sampling.chain import Chain
from pymc_geodesic.sampling.geodesic_factory import GeodesicFactory

_JITTER_RADII = np.geomspace(0.6, 20, 7)
"""In the metric of the relaxed posterior. The starts take them in turn."""
_FIRST_PILOTS = 8
_PILOTS_PER_COMPONENT, _MAX_COMPONENTS = 7, 6
"""The search ends once this many further pilots find nothing new. It then misses one more component
with an equal basin about once in 500 searches. With more components it terminates."""
_MAX_REFLECTIONS = 6
"""Further pilot chains start beyond this many gaps."""
_DISCARDED_DRAWS, _KEPT_DRAWS = 35, 30
"""Of a pilot chain. Its kept draws follow the second update of its metric."""
_SEGMENT_GRID = np.linspace(0, 1, 33)
_SIGNIFICANT_DIFFERENCE = 1.5
"""Between two pilots' means, in standard deviations: three standard errors at an ESS of 8."""


class Components(NamedTuple):
    starts: list[Floats]
    """Values of x from the components that may hold mass. Neighbours are from different ones."""
    component_count: int
    pairs: tuple[tuple[Floats, Floats], ...]
    """Typical values of x in the component with the most mass, and in each other one."""


class _Pilot(NamedTuple):
    manifold: Manifold
    draws: Floats
    log_density: float
    """The mean over the draws."""
    log_mass: float
    """That mean plus the entropy of independent coordinates with the draws' deviations."""
    center: Floats
    """The draws' mean, or the last draw if the mean is not feasible."""


def find_components(
    factory: GeodesicFactory, nonconvexity: Nonconvexity, x: Floats, rng: np.random.Generator
) -> Components | None:
    """Search around the default initial point ``x``. Return None unless the set is split."""
    starts = _disperse_starts(factory, x, rng)
    if not (pilots := _run_pilots(factory, islice(starts, _FIRST_PILOTS), rng)):
        return None
    # Jitter hardly moves any one of many coordinates, so it may leave every start on one side.
    manifold = max(pilots, key=attrgetter("log_mass")).manifold
    reflections = islice(find_reflections(manifold, nonconvexity, rng), _MAX_REFLECTIONS)
    pilots += _run_pilots(factory, reflections, rng)
    best = max(pilots, key=attrgetter("log_mass"))
    if all(_are_connected(best.manifold, best, pilot) for pilot in pilots):
        return None
    groups, known_count = _group_pilots(pilots), 1
    while known_count < len(groups) <= _MAX_COMPONENTS:
        known_count = len(groups)
        pilots += _run_pilots(factory, islice(starts, _PILOTS_PER_COMPONENT * known_count), rng)
        groups = _group_pilots(pilots)
    # Jumps within an incomplete list would make the chains agree on a wrong answer.
    others = groups[1:] if len(groups) <= _MAX_COMPONENTS else []
    return Components(
        [pilot.draws[-1] for row in zip_longest(*groups) for pilot in row if pilot],
        len(groups),
        tuple(_pair_means(groups[0], group) for group in others),
    )


def _group_pilots(pilots: list[_Pilot]) -> list[list[_Pilot]]:
    """Return the pilots of each component that may hold mass, in order of decreasing mass."""
    pilots = sorted(pilots, key=attrgetter("log_mass"), reverse=True)
    manifold, groups = pilots[0].manifold, list[list[_Pilot]]()
    # Both scores are rough, so a pilot is discarded only if both are far below the max.
    scores = np.array([(pilot.log_density, pilot.log_mass) for pilot in pilots])
    threshold = compute_transient_threshold(manifold.space.dim)
    is_kept = np.any(scores >= scores.max(axis=0) - threshold, axis=1)
    for pilot in compress(pilots, is_kept):
        matches = (group for group in groups if _are_connected(manifold, group[0], pilot))
        if (group := next(matches, None)) is None:
            groups.append([pilot])
        # A pilot with far less mass than the best of its component has not converged.
        elif pilot.log_mass >= group[0].log_mass - threshold:
            group.append(pilot)
    return groups


def _run_pilots(
    factory: GeodesicFactory, starts: Iterable[Floats], rng: np.random.Generator
) -> list[_Pilot]:
    pilots = []
    for x in starts:
        with suppress(NoValidPointError, FloatingPointError):
            manifold = factory.initialize(rng, x)
            draws, statistics = _run_short_chain(factory, manifold, rng)
            pilots.append(_summarize_pilot(manifold, draws, statistics["lp"].mean()))
    return pilots


def _disperse_starts(
    factory: GeodesicFactory, x: Floats, rng: np.random.Generator
) -> Iterator[Floats]:
    """Jitter ``x``, and draws of the posterior with only its convex barriers, in turn."""
    density = factory.density and replace(factory.density, conditions=None)
    density = None if density and density.needs_nonlinear_constraints else density
    matrices = factory.constraint_functions and factory.constraint_functions.select_matrices()
    relaxed = replace(factory, density=density, constraint_functions=matrices)
    try:
        manifold = relaxed.initialize(rng, x, jitters=True)
        yield (origin := manifold.x)
        is_dropped = factory.density and not density
        draws = origin[None] if is_dropped else _run_short_chain(relaxed, manifold, rng)[0]
    except NoValidPointError, FloatingPointError:
        # The density may be undefined, or improper, without those constraints.
        return
    yield draws[-1]
    centers = cycle(center for draw in draws for center in (draw, origin))
    for center, radius in zip(centers, cycle(_JITTER_RADII)):
        manifold.position[:] = manifold.space.to_position(center)
        jitter_position(manifold, rng, radius)
        yield manifold.x


def _run_short_chain(
    factory: GeodesicFactory, manifold: Manifold, rng: np.random.Generator
) -> tuple[Floats, np.ndarray]:
    chain = Chain(factory.start(rng, None, manifold), rng)
    chain.run(_DISCARDED_DRAWS)
    return chain.run(_KEPT_DRAWS)


def _summarize_pilot(manifold: Manifold, draws: Floats, log_density: float) -> _Pilot:
    space, mean = manifold.space, draws.mean(axis=0)
    is_free = count_row_nonzeros(space.postsolve_map) > 0
    entropy = space.dim * np.log(draws[:, is_free].std(axis=0) + 1e-300).mean()
    position = space.to_position(mean)
    is_inside = np.all(manifold.constraints.evaluate_slacks(position) > 0)
    center = mean if is_inside and manifold.compute_log_density(position) > -np.inf else draws[-1]
    return _Pilot(manifold, draws, log_density, log_density + entropy, center)


def _are_connected(manifold: Manifold, first: _Pilot, second: _Pilot) -> bool:
    """Whether their draws overlap, or the segment between their centers is feasible."""
    if np.array_equal(*_pair_means([first], [second])):
        return True
    start, end = (manifold.space.to_position(pilot.center) for pilot in (first, second))
    slacks = np.minimum(
        manifold.constraints.evaluate_slacks(start), manifold.constraints.evaluate_slacks(end)
    )

    def evaluate_slack(fraction: float) -> float:
        position = start + fraction * (end - start)
        slack = evaluate_relative_slack(manifold, np.arange(len(slacks)), slacks, position)
        return slack if slack < 0 or manifold.compute_log_density(position) > -np.inf else -1.0

    return find_sign_change(evaluate_slack, _SEGMENT_GRID) is None


def _pair_means(first: list[_Pilot], second: list[_Pilot]) -> tuple[Floats, Floats]:
    """Return the two means, made equal in each coordinate in which they differ only by chance.

    Otherwise the noise of many coordinates would add up, and no jump would be accepted.
    """
    samples = [np.concatenate([pilot.draws for pilot in group]) for group in (first, second)]
    start, end = (sample.mean(axis=0) for sample in samples)
    deviation = np.sqrt(sum(sample.var(axis=0) for sample in samples) / 2)
    return start, np.where(np.abs(end - start) > _SIGNIFICANT_DIFFERENCE * deviation, end, start)
