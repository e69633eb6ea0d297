"""Chains of any kernel, the selection of a kernel, convergence diagnostics and traces."""

from pymc_geodesic.sampling.compilation import install_listeners

install_listeners()
