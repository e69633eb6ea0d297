"""Nearly independent draws from a thinned chain, for forward sampling."""

import warnings
from math import ceil

import numpy as np

from pymc_geodesic.common.arrays import Floats
from pymc_geodesic.jit.threads import limit_blas_threads
from pymc_geodesic.kernels.protocol import KernelFactory
from pymc_geodesic.sampling.chain import Chain
from pymc_geodesic.sampling.convergence import compute_ess

_MIN_THINNING, _MAX_THINNING = 20, 1000
_THINNING_PER_AUTOCORRELATION_TIME = 3.5
"""It leaves a correlation of 0.001 between draws, and with the shared initial state."""


class IndependentSource:
    """Each call resumes from one warmed-up state, so its draws depend only on the generator.

    ``tune`` is the length of the warm-up, and of the pilot run that sets the thinning interval.
    """

    def __init__(self, factory: KernelFactory, tune: int) -> None:
        with limit_blas_threads():
            chain = Chain.start(factory, np.random.default_rng(0), tune).warm_up(tune)
            pilot, _ = chain.run(tune)
        self._factory, self._saved_state = factory, chain.save()
        varying = pilot[None, :, np.ptp(pilot, axis=0) > 0]
        autocorrelation_time = tune / compute_ess(varying).min() if varying.size else 0.0
        self._thinning = ceil(_THINNING_PER_AUTOCORRELATION_TIME * autocorrelation_time)

    def draw(self, count: int, rng: np.random.Generator) -> Floats:
        """Return ``count`` draws. Each call has its own chain, so the method is thread-safe."""
        if self._thinning > _MAX_THINNING:
            warnings.warn(
                "The walk mixes slowly on this distribution: forward draws that are "
                f"{_MAX_THINNING} transitions apart are still correlated.",
                RuntimeWarning,
                stacklevel=1,
            )
        with limit_blas_threads():
            chain = Chain.resume(self._factory, rng, self._saved_state)
            return chain.run(count, min(max(self._thinning, _MIN_THINNING), _MAX_THINNING))[0]
