"""`Polytope`, its input validation, its ranges and uniform sampling."""

from pymc_geodesic.polytope.polytope import Polytope

__all__ = ["Polytope"]
