"""Constrained posteriors of a vector ``x``, in the form that each sampler needs."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy.optimize import linprog
from scipy.special import expit

import pymc_geodesic as pg
from benchmarks import polytopes
from benchmarks.moments import Moments
from benchmarks.polytopes import RawPolytope, build_difference_matrix, build_polytope
from pymc_geodesic.common.arrays import Floats, Ints

_COSTLY_ROW_COUNT = 20_000


@dataclass(frozen=True)
class LinearPredictor:
    """A predictor ``design @ x``. A design that is a vector of indices selects elements of x."""

    design: Floats | Ints

    def __call__(self, x: Any) -> Any:
        return x[self.design] if self.design.ndim == 1 else self.design @ x


@dataclass(frozen=True)
class GaussianData:
    predictor: LinearPredictor
    observed: Floats
    sd: Floats | float

    def __call__(self, x: Any) -> None:
        pm.Normal("y", self.predictor(x), self.sd, observed=self.observed)


@dataclass(frozen=True)
class Posterior:
    """A prior that is restricted to a polytope, and a likelihood."""

    polytope: RawPolytope
    likelihood: Callable[[Any], Any]
    prior_sd: float | None = None
    """The scale of independent normal priors about zero, or None for the uniform prior."""
    relations: Callable[[Any], list[Any]] | None = None
    """The polytope as one would write it in a model, if not by its matrices."""
    transformed_prior: Callable[[], Any] | None = None
    """The same restricted prior by one of PyMC's transforms."""
    reference: Moments | None = None
    names = ("x",)

    def build_constrained_model(self) -> pm.Model:
        with pm.Model() as model:
            if self.prior_sd is None:
                x = pg.PolytopeUniform("x", self.polytope.presolve())
            else:
                x = pm.Normal("x", 0, self.prior_sd, shape=self.polytope.size)
                A, b = self.polytope.stack_inequalities()
                relations = self.relations(x) if self.relations else [A.toarray() @ x <= b]
                pg.constrain("constraints", *relations)
            self.likelihood(x)
        return model

    def build_transformed_model(self) -> pm.Model:
        with pm.Model() as model:
            self.likelihood(self.transformed_prior())
        return model

    def compute_natural_parameters(self) -> tuple[Floats, Floats]:
        """Return the precision P and the vector h of the log-density ``h x - x P x / 2``."""
        data, identity = self.likelihood, np.eye(self.polytope.size)
        design = data.predictor(identity)
        weighted = design.T / np.square(data.sd)
        prior = identity / self.prior_sd**2 if self.prior_sd else 0
        return weighted @ design + prior, weighted @ data.observed

    def find_interior_point(self) -> Floats:
        return self.polytope.presolve().centre


class ModelPosterior:
    """A model that is the same for every sampler. Convergence is assessed on all its variables."""

    reference: Moments | None = None

    def __init__(self, model: pm.Model, variables: list[Any]) -> None:
        self._model, self.names = model, tuple(variable.name for variable in variables)
        self.labels = [
            f"{variable.name}[{index + 1}]" if variable.ndim else variable.name
            for variable in variables
            for index in range(int(variable.size.eval(mode="FAST_COMPILE")))
        ]
        self.polytope = build_polytope(len(self.labels))

    def build_constrained_model(self) -> pm.Model:
        return self._model

    build_transformed_model = build_constrained_model


def _simulate_gaussian(
    design: Floats | Ints, truth: Floats, sd: Floats | float, rng: np.random.Generator
) -> GaussianData:
    predictor = LinearPredictor(design)
    return GaussianData(predictor, rng.normal(predictor(truth), sd), sd)


def _simulate_logistic(design: Floats | Ints, truth: Floats, rng: np.random.Generator) -> Callable:
    predictor = LinearPredictor(design)
    observed = rng.binomial(1, expit(predictor(truth)))
    return lambda x: pm.Bernoulli("y", logit_p=predictor(x), observed=observed)


def _simulate_student(design: Floats, truth: Floats, rng: np.random.Generator) -> Callable:
    observed = design @ truth + rng.standard_t(4, len(design))
    return lambda x: pm.StudentT("y", nu=4, mu=design @ x, sigma=1, observed=observed)


def build_monotone_curve(size: int, seed: int = 0, *, costly: bool = False) -> Posterior:
    """Build an increasing curve, observed once at each point or by many binary outcomes."""
    rng, prior_sd = np.random.default_rng(seed), 2.0
    truth = np.tanh(np.linspace(-3, 3, size))
    if costly:
        likelihood = _simulate_logistic(rng.integers(size, size=_COSTLY_ROW_COUNT), truth, rng)
    else:
        likelihood = _simulate_gaussian(np.arange(size), truth, 0.3, rng)

    def add_ordered_prior() -> Any:
        transform, start = pm.distributions.transforms.ordered, np.linspace(-1, 1, size)
        return pm.Normal("x", 0, prior_sd, shape=size, transform=transform, initval=start)

    polytope = build_polytope(size, -build_difference_matrix(size))
    return Posterior(polytope, likelihood, prior_sd, lambda x: [pt.diff(x) >= 0], add_ordered_prior)


def build_monotone_surface(side: int, seed: int = 0) -> Posterior:
    """Build a surface that increases along both axes, observed once at each node."""
    truth = np.add.outer(*[np.linspace(0, 0.5, side)] * 2).ravel()
    polytope = replace(
        polytopes.build_lattice(side), lb=np.full(side**2, -np.inf), ub=np.full(side**2, np.inf)
    )
    return Posterior(
        polytope,
        _simulate_gaussian(np.arange(side**2), truth, 0.1, np.random.default_rng(seed)),
        prior_sd=2.0,
        relations=lambda x: [pt.diff(x.reshape((side, side)), axis=axis) >= 0 for axis in (0, 1)],
    )


def build_convex_curve(size: int, seed: int = 0) -> Posterior:
    """Build a convex curve between 0 and 1."""
    truth = 0.05 + 0.9 * np.linspace(-1, 1, size) ** 2
    return Posterior(
        build_polytope(
            size, -build_difference_matrix(size - 1) @ build_difference_matrix(size), lb=0, ub=1
        ),
        _simulate_gaussian(np.arange(size), truth, 0.1, np.random.default_rng(seed)),
        prior_sd=2.0,
        relations=lambda x: [pt.diff(x, n=2) >= 0, x >= 0, x <= 1],
    )


def build_nonnegative_regression(size: int, seed: int = 0, *, costly: bool = False) -> Posterior:
    """Build a regression with half its true coefficients zero, and predictors correlated by 0.9."""
    rng, prior_sd = np.random.default_rng(seed), 1.0
    correlation = 0.9 ** np.abs(np.subtract.outer(np.arange(size), np.arange(size)))
    rows = _COSTLY_ROW_COUNT if costly else 5 * size
    design = rng.multivariate_normal(np.zeros(size), correlation, rows, method="cholesky")
    truth = rng.exponential(0.2, size) * (rng.permutation(size) % 2)
    return Posterior(
        build_polytope(size, lb=0),
        _simulate_logistic(design, truth, rng)
        if costly
        else _simulate_gaussian(design, truth, 1.0, rng),
        prior_sd,
        relations=lambda x: [x >= 0],
        transformed_prior=lambda: pm.HalfNormal("x", prior_sd, shape=size),
    )


def build_dense_regression(
    size: int,
    seed: int = 0,
    *,
    family: Literal["gaussian", "logistic", "student"] = "gaussian",
    distance: float | None = None,
) -> Posterior:
    """Build a regression with ``3 * size`` random inequalities at ``distance`` from the origin.

    The default distance is the scale of the true coefficients, so that they are infeasible.
    """
    rng, scale = np.random.default_rng([seed, 1]), 0.3 * np.sqrt(20 / size)
    design, truth = rng.normal(size=(2 * size, size)), rng.normal(0, scale, size)
    simulate = {
        "gaussian": partial(_simulate_gaussian, sd=1.0),
        "logistic": _simulate_logistic,
        "student": _simulate_student,
    }[family]
    polytope = polytopes.build_random_polytope(
        size, seed, count=3 * size, distance=distance or scale
    )
    return Posterior(polytope, simulate(design, truth, rng=rng), prior_sd=1.0)


def build_distant_regression(size: int, seed: int = 0) -> Posterior:
    """Build the same regression, with constraints so distant that its posterior is Gaussian."""
    posterior = build_dense_regression(size, seed, distance=20.0)
    precision, linear = posterior.compute_natural_parameters()
    covariance = np.linalg.inv(precision)
    reference = Moments.from_exact(covariance @ linear, np.sqrt(np.diag(covariance)))
    return replace(posterior, reference=reference)


def build_dirichlet_multinomial(size: int, seed: int = 0) -> Posterior:
    rng, total = np.random.default_rng(seed), 10 * size
    counts = rng.multinomial(total, rng.dirichlet(np.ones(size)))
    return Posterior(
        polytopes.build_simplex(size),
        lambda x: pm.Multinomial("y", total, x, observed=counts),
        transformed_prior=lambda: pm.Dirichlet("x", np.ones(size)),
        reference=polytopes.compute_beta_moments(counts + 1.0, total + size),
    )


def build_flux_posterior(polytope: RawPolytope, size: int, seed: int = 0) -> Posterior:
    """Measure ``size`` fluxes, each to a tenth of its standard deviation over random vertices."""
    rng, p = np.random.default_rng(seed), polytope
    # Vertices, not draws, so that the data do not depend on any sampler under test.
    bounds = np.column_stack([p.lb, p.ub])
    objectives = rng.normal(size=(20, p.size))
    vertices = np.array([linprog(c, p.A_ub, p.b_ub, p.A_eq, p.b_eq, bounds).x for c in objectives])
    deviations = vertices.std(axis=0)
    measured = rng.choice(np.flatnonzero(deviations > 1e-3), size, replace=False)
    return Posterior(
        p, _simulate_gaussian(measured, vertices.mean(axis=0), deviations[measured] / 10, rng)
    )
