"""Benchmarks of pymc_geodesic and its peers; docs/benchmarks.md describes them."""

import os

# These are read when NumPy loads, and child processes inherit them.
for _library in ("OPENBLAS", "OMP", "MKL", "NUMBA", "RAYON"):
    os.environ[f"{_library}_NUM_THREADS"] = "1"
