"""`is_positive_definite` under default settings, against closed forms and importance sampling."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from pytensor.compile.ops import wrap_py
from scipy import stats

from pymc_geodesic import (
    GeodesicWalk,
    InfeasibleError,
    constrain,
    find_MAP,
    is_positive_definite,
    pressed_constraints,
    sample_prior_predictive,
    slacks,
    summary,
    unconstrain,
)
from pymc_geodesic.model import read_region
from tests.model.oracles import assert_matches, sample_chains, sample_converged
from tests.montecarlo import assert_converged, assert_mean, assert_moments


def build_matrix(elements, order, diagonal=1.0):
    """Return a symmetric tensor or array with ``elements`` above its diagonal."""
    rows, columns = np.triu_indices(order, 1)
    indices = np.zeros((order, order), int)
    indices[rows, columns] = indices[columns, rows] = np.arange(len(rows))
    return elements[..., indices] * (1 - np.eye(order)) + diagonal * np.eye(order)


def compute_log_likelihood(covariance, y):
    squares = np.trace(np.linalg.solve(covariance, y.T @ y), axis1=-2, axis2=-1)
    return -(len(y) * np.linalg.slogdet(covariance)[1] + squares) / 2


@pytest.mark.parametrize(
    "order", [3, *(pytest.param(order, marks=pytest.mark.slow) for order in (10, 20))]
)
def test_uniform_correlation_matrices(order):
    with pm.Model() as model:
        r = pm.Flat("r", shape=order * (order - 1) // 2)
        constrain("valid", is_positive_definite(build_matrix(r, order)))
    idata, r = sample_converged(model, "r", cores=2)
    assert_moments(r, 0, (order + 1) ** -0.5)
    assert_mean((r**2).mean(axis=-1), 1 / (order + 1))
    least = np.linalg.eigvalsh(build_matrix(r, order))[..., 0]
    assert_converged(least)
    np.testing.assert_allclose(slacks(idata, model=model).posterior["valid"], least, rtol=1e-6)
    assert summary(idata, model=model).loc["slack of valid", "mean"] == pytest.approx(least.mean())
    assert pressed_constraints(idata, model=model).loc["valid", "status"] == "pressed"


@pytest.mark.slow
def test_correlations_with_zeros_and_signs_match_importance_sampling():
    rng = np.random.default_rng(0)
    y = rng.multivariate_normal(
        np.zeros(4), build_matrix(np.array([0.6, 0, 0.3, 0.5, 0, -0.4]), 4), 12
    )
    with pm.Model() as model:
        matrix = build_matrix(r := pm.Uniform("r", -1, 1, shape=6), 4)
        constrain("known", pt.eq(r[[1, 4]], 0), r[0] >= 0, r[5] <= 0, is_positive_definite(matrix))
        pm.MvNormal("y", np.zeros(4), cov=matrix, observed=y)
    _, draws = sample_converged(model, "r")
    reference = rng.uniform([0, 0, -1, -1, 0, -1], [1, 0, 1, 1, 0, 0], (2_000_000, 6))
    reference = reference[np.linalg.eigvalsh(build_matrix(reference, 4))[:, 0] > 0]
    assert_matches(draws, reference, compute_log_likelihood(build_matrix(reference, 4), y))


@pytest.mark.slow
@pytest.mark.parametrize("scales", [[1, 1, 1], [1e-4, 1, 1e4]])
def test_covariance_matches_inverse_wishart(scales):
    """With flat priors, 12 observations give an inverse Wishart with 8 degrees of freedom."""
    y = (
        np.random.default_rng(0).multivariate_normal(np.zeros(3), 0.7 + 0.3 * np.eye(3), 12)
        * scales
    )
    with pm.Model() as model:
        matrix = build_matrix(pm.Flat("c", shape=3), 3, pm.HalfFlat("v", shape=3))
        constrain("valid", is_positive_definite(matrix))
        pm.MvNormal("y", np.zeros(3), cov=matrix, observed=y)
    _, draws = sample_converged(model, "c", "v")
    precision = np.linalg.inv(build_matrix(draws[..., :3], 3, draws[..., None, 3:]))
    assert_mean(precision, 8 * np.linalg.inv(y.T @ y))
    mode = find_MAP(model=model)
    np.testing.assert_allclose(build_matrix(mode["c"], 3, mode["v"]), y.T @ y / 12, rtol=1e-5)


@pytest.mark.slow
def test_demand_system_is_concave_at_each_observation():
    """An almost ideal demand system for 8 goods, without the good that adding up determines."""
    rng = np.random.default_rng(0)
    shares, prices = rng.dirichlet(np.full(8, 40), 25)[:, :7], rng.normal(0, 0.3, (25, 7))
    curvature = shares[:, :, None] * (np.eye(7) - shares[:, None, :])
    y = prices @ (0.25 * curvature.mean(axis=0)) + rng.normal(0, 0.02, (25, 7))
    with pm.Model() as model:
        gamma = build_matrix(
            pm.Normal("cross", 0, 0.1, shape=21), 7, pm.Normal("own", 0, 0.1, shape=7)
        )
        constrain("concave", is_positive_definite(curvature - gamma))
        pm.Normal("y", prices @ gamma, 0.02, observed=y)
    _, draws = sample_converged(model, "cross", "own")

    def build_gamma(x):
        return build_matrix(x[..., :21], 7, x[..., None, 21:])

    design = (prices @ build_gamma(np.eye(28))).reshape(28, -1) / 0.02
    covariance = np.linalg.inv(design @ design.T + np.eye(28) / 0.1**2)
    reference = rng.multivariate_normal(covariance @ design @ y.ravel() / 0.02, covariance, 100_000)
    for matrix in curvature:
        reference = reference[np.linalg.eigvalsh(matrix - build_gamma(reference))[:, 0] > 0]
    assert len(reference) < 30_000, "the constraint does not bind"
    assert_matches(draws, reference)


@pytest.mark.slow
def test_matrix_that_is_not_affine_is_exact_in_two_components():
    with pm.Model() as model:
        x = pm.Normal("x", [0.3, 0])
        constrain("valid", is_positive_definite([[x[0] ** 2, 1 + x[1] ** 2], [1 + x[1] ** 2, 2]]))
    assert not read_region(model).matrices
    reference = np.random.default_rng(0).normal([0.3, 0], 1, (400_000, 2))
    is_definite = 2 * reference[:, 0] ** 2 > (1 + reference[:, 1] ** 2) ** 2
    assert_matches(sample_converged(model, "x")[1], reference[is_definite])


@pytest.mark.slow
@pytest.mark.parametrize("power", [1, 3])
def test_density_is_evaluated_only_inside_the_cone(power):
    arguments = []

    @wrap_py(itypes=[pt.dscalar], otypes=[pt.dscalar])
    def record_argument(value):
        arguments.append(float(value))
        return np.array(-0.5 * value**2)

    with pm.Model():
        r = pm.Normal("r", 2, 2) - 3
        element = r**3 if power == 3 else r
        constrain("valid", is_positive_definite([[1, element], [element, 1]]))
        pm.Potential("likelihood", record_argument(element))
        with pytest.warns(UserWarning, match="no gradient"):
            sample_chains(pm.modelcontext(None), 100, tune=100, chains=2)
    assert len(arguments) > 1000 and np.abs(arguments).max() < 1


@pytest.fixture(scope="module")
def batch_model():
    with pm.Model(coords={"group": ["a", "b"]}) as model:
        r = pm.Normal("r", pm.Data("mean", [2.0, 0.2]), 1, dims="group")
        matrices = pm.Data("diagonal", 1.0) * np.eye(2) + r[:, None, None] * (1 - np.eye(2))
        constrain("valid", is_positive_definite(matrices))
    return model


def test_mode_lies_on_the_boundary_of_the_cone(batch_model):
    np.testing.assert_allclose(find_MAP(model=batch_model)["r"], [1, 0.2], atol=1e-6)


@pytest.mark.slow
def test_prior_draws_and_the_walk_follow_the_data(batch_model):
    step = GeodesicWalk(model=batch_model)
    for limit in (0.5, 1.0):
        pm.set_data({"diagonal": limit}, model=batch_model)
        mean = np.array([2, 0.2])
        exact = stats.truncnorm(-limit - mean, limit - mean, mean)
        assert_moments(sample_converged(batch_model, "r", step=step)[1], exact.mean(), exact.std())
        prior = sample_prior_predictive(2000, model=batch_model, random_seed=0).prior
        assert_moments(prior["r"], exact.mean(), exact.std())


def test_unconstrain_names_the_matrix(batch_model):
    with pytest.raises(ValueError, match="'valid'"):
        unconstrain(batch_model)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda x: x[0], "needs a matrix"),
        (lambda x: x[:2], "square"),
        (lambda x: x, r"not symmetric: its elements \[0, 1\] and \[1, 0\]"),
        (lambda x: pt.stack([x + x.T, pt.exp(x)]), r"\[1, 0, 1\] and \[1, 1, 0\]"),
        (lambda x: x + x.T + np.diag([1, np.nan, 1]), "NaN"),
    ],
)
def test_invalid_matrix_is_refused(build, message):
    with pm.Model(), pytest.raises(ValueError, match=message):
        constrain("valid", is_positive_definite(build(pm.Normal("x", shape=(3, 3)))))


def test_large_matrix_is_refused_with_its_cost():
    with pm.Model(), pytest.raises(ValueError, match=r"\(200, 200\).*19,900 variables.* s, and"):
        constrain("valid", is_positive_definite(build_matrix(pm.Normal("r", shape=19_900), 200)))


def test_singular_matrix_is_named():
    with pm.Model(), pytest.raises(InfeasibleError, match=r"'valid'.*no interior"):
        a = pm.Uniform("a")
        constrain("valid", is_positive_definite([[a, -a], [-a, a]]))
        sample_chains(pm.modelcontext(None), 10)
