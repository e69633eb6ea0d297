"""Correlated Gaussians with a known sign for each coordinate."""

from dataclasses import dataclass

import numpy as np
import pymc as pm
from scipy import stats
from scipy.spatial.distance import cdist

import pymc_geodesic as pg
from benchmarks.moments import Moments
from benchmarks.polytopes import RawPolytope, build_polytope
from pymc_geodesic.common.arrays import Floats


@dataclass(frozen=True)
class OrthantGaussian:
    """A Gaussian with a mean of zero, restricted to ``signs * x >= 0``."""

    covariance: Floats
    signs: Floats
    reference: Moments | None = None
    names = ("x",)

    @property
    def polytope(self) -> RawPolytope:
        lb, ub = np.where(self.signs > 0, 0, -np.inf), np.where(self.signs > 0, np.inf, 0)
        return build_polytope(len(self.signs), lb=lb, ub=ub)

    def build_constrained_model(self) -> pm.Model:
        with pm.Model() as model:
            x = pm.MvNormal("x", np.zeros(len(self.signs)), self.covariance)
            pg.constrain("signs", self.signs * x >= 0)
        return model

    def build_transformed_model(self) -> pm.Model:
        size = len(self.signs)
        with pm.Model() as model:
            # PyMC does not apply the log transform to a multivariate distribution.
            x = pm.Deterministic("x", self.signs * pm.HalfFlat("magnitude", shape=size))
            pm.Potential("prior", pm.logp(pm.MvNormal.dist(np.zeros(size), self.covariance), x))
        return model

    def compute_natural_parameters(self) -> tuple[Floats, Floats]:
        """Return the precision P and the vector h of the log-density ``h x - x P x / 2``."""
        return np.linalg.inv(self.covariance), np.zeros(len(self.signs))

    def find_interior_point(self) -> Floats:
        """Return the signs, scaled down if they are further from the mean than a typical draw."""
        squared_distance = self.signs @ np.linalg.solve(self.covariance, self.signs)
        return self.signs * min(np.sqrt(len(self.signs) / squared_distance), 1.0)


def build_equicorrelated_orthant(size: int, correlation: float = 0.9) -> OrthantGaussian:
    covariance = (1 - correlation) * np.eye(size) + correlation
    return OrthantGaussian(
        covariance, np.ones(size), _integrate_equicorrelated_moments(size, correlation)
    )


def build_lkj_orthant(size: int, seed: int = 0) -> OrthantGaussian:
    """Build the positive orthant under a correlation matrix that is drawn from LKJ(1)."""
    # The correlation matrix of a Wishart with size + 1 degrees of freedom is LKJ(1).
    factor = np.random.default_rng(seed).normal(size=(size, size + 1))
    factor /= np.linalg.norm(factor, axis=1, keepdims=True)
    return OrthantGaussian(factor @ factor.T, np.ones(size))


def build_matern_signs(size: int, seed: int = 0) -> OrthantGaussian:
    """Build a Matérn 3/2 field at random sites in a square, given the signs of one realisation."""
    rng = np.random.default_rng(seed)
    sites = rng.random((size, 2))
    distances = cdist(sites, sites) / 0.1
    covariance = (1 + distances) * np.exp(-distances) + 0.01 * np.eye(size)
    field = rng.multivariate_normal(np.zeros(size), covariance, method="cholesky")
    return OrthantGaussian(covariance, np.sign(field))


def _integrate_equicorrelated_moments(size: int, correlation: float) -> Moments:
    """Integrate over the common factor, given which the coordinates are independent."""
    factor, sd = np.linspace(-3, 10, 2001), np.sqrt(1 - correlation)
    means = np.sqrt(correlation) * factor
    log_mass = stats.norm.logcdf(means / sd)
    weights = np.exp(stats.norm.logpdf(factor) + size * log_mass)
    first = means + sd * np.exp(stats.norm.logpdf(means / sd) - log_mass)
    mean, square = np.average([first, sd**2 + means * first], axis=1, weights=weights)
    return Moments.from_exact(np.full(size, mean), np.sqrt(square - mean**2))
