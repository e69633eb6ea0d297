"""Independent uniform draws from a polytope, for PyMC's forward sampling."""

from weakref import WeakKeyDictionary

import numpy as np

from pymc_geodesic.common.arrays import Floats
from pymc_geodesic.polytope import Polytope
from pymc_geodesic.sampling.feasibility import Feasibility
from pymc_geodesic.sampling.independent import IndependentSource
from pymc_geodesic.sampling.selection import select_kernel

_TUNE_DRAWS = 300
_sources: WeakKeyDictionary[Polytope, IndependentSource] = WeakKeyDictionary()


def draw_uniform(polytope: Polytope, count: int, rng: np.random.Generator) -> Floats:
    """Return ``count`` draws from a chain that is warmed up once in each process."""
    if polytope not in _sources:
        _sources[polytope] = IndependentSource(select_kernel(polytope.reduced, "auto"), _TUNE_DRAWS)
    draws = _sources[polytope].draw(count, rng)
    Feasibility(polytope.constraints, polytope.reduced).require_feasible(draws)
    return draws
