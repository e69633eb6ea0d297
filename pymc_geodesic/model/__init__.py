"""The PyMC layer: declare a model's constraints, extract them from its graph, and sample it."""

from pymc_geodesic.compat.patches import install_patches
from pymc_geodesic.model.constraints.autoregression import is_stationary
from pymc_geodesic.model.constraints.definiteness import is_positive_definite
from pymc_geodesic.model.constraints.distribution import PolytopeUniform
from pymc_geodesic.model.constraints.reading import read_region
from pymc_geodesic.model.constraints.region import Region
from pymc_geodesic.model.constraints.slacks import Slack
from pymc_geodesic.model.distributions.probability import compute_mvn_log_probability
from pymc_geodesic.model.distributions.probit import MultinomialProbit, MultivariateProbit
from pymc_geodesic.model.distributions.truncated import TruncatedMvNormal
from pymc_geodesic.model.hooks import ToolHooks
from pymc_geodesic.model.mode import find_MAP
from pymc_geodesic.model.prior import sample_prior_predictive
from pymc_geodesic.model.statement import constrain
from pymc_geodesic.model.step import GeodesicWalk
from pymc_geodesic.model.unconstrained import unconstrain

__all__ = [
    "GeodesicWalk",
    "MultinomialProbit",
    "MultivariateProbit",
    "PolytopeUniform",
    "Region",
    "Slack",
    "TruncatedMvNormal",
    "compute_mvn_log_probability",
    "constrain",
    "find_MAP",
    "is_positive_definite",
    "is_stationary",
    "read_region",
    "sample_prior_predictive",
    "unconstrain",
]

install_patches(ToolHooks())
