"""`TruncatedMvNormal` as a density, a prior and a likelihood."""

import arviz as az
import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pymc.distributions.distribution import support_point
from scipy import sparse, stats

from pymc_geodesic import (
    GeodesicWalk,
    TruncatedMvNormal,
    compute_mvn_log_probability,
    find_MAP,
    log_evidence,
    pressed_constraints,
    unconstrain,
)
from pymc_geodesic.model import read_region
from pymc_geodesic.model.constraints.reading import has_declared_constraints
from pymc_geodesic.model.distributions.box_op import BoxLogProbability
from pymc_geodesic.model.graph.evaluation import evaluate_graph
from pymc_geodesic.model.graph.traversal import sort_nodes
from tests.gaussian.boxes import build_equicorrelation
from tests.montecarlo import FALSE_POSITIVE_RATE, assert_estimate, assert_mean, assert_moments

COVARIANCE, DIFFERENCES = build_equicorrelation(3, 0.5), np.diff(np.eye(3), axis=0)
QUIET = {"cores": 1, "progressbar": False, "compute_convergence_checks": False}


@pytest.mark.parametrize(("lower", "upper"), [(0, None), (None, 1.5), (-1, 2)])
@pytest.mark.parametrize("mean", [0.3, -20.0])
def test_one_dimension_equals_truncated_normal(mean, lower, upper):
    values, bounds = np.array([-2, 0, 0.7, 1.5, 3]), {"lower": lower, "upper": upper}
    found = pm.logp(TruncatedMvNormal.dist([mean], [[4]], **bounds), values[:, None])
    expected = pm.logp(pm.TruncatedNormal.dist(np.float64(mean), np.float64(2), **bounds), values)
    np.testing.assert_allclose(*evaluate_graph([found, expected]), rtol=1e-7)


@pytest.mark.parametrize(
    "matrix",
    [
        {"cov": COVARIANCE},
        {"chol": np.linalg.cholesky(COVARIANCE)},
        {"tau": np.linalg.inv(COVARIANCE)},
    ],
)
@pytest.mark.parametrize(
    ("A", "mass"), [(None, 1 / 4), (DIFFERENCES, 1 / 6), (sparse.csr_array(DIFFERENCES), 1 / 6)]
)
def test_density_is_normalised(matrix, A, mass):
    values = np.array([[0.1, 0.5, 2], [1, 1, 1], [1, -1, 2]])
    (found,) = evaluate_graph([pm.logp(TruncatedMvNormal.dist(0, lower=0, A=A, **matrix), values)])
    expected = stats.multivariate_normal.logpdf(values, cov=COVARIANCE) - np.log(mass)
    np.testing.assert_allclose(found, [*expected[:2], -np.inf], atol=1e-5)


@pytest.mark.parametrize("A", [None, DIFFERENCES])
def test_batches_have_draws_and_a_start_inside(A):
    means = np.array([[3.0, 0, -30], [0, 0, 0]])
    rv = TruncatedMvNormal.dist(
        means, COVARIANCE, lower=0, upper=[[0.1], [9]], A=A, shape=(5, 2, 3)
    )
    for values in (
        pm.draw(rv, random_seed=0, mode="FAST_COMPILE"),
        evaluate_graph([support_point(rv)])[0],
    ):
        assert values.shape == (5, 2, 3)
        assert np.isfinite(evaluate_graph([pm.logp(rv, values)])[0]).all()


def test_constant_normaliser_is_computed_once():
    x = pt.matrix()
    function = pytensor.function([x], pm.logp(TruncatedMvNormal.dist(0, COVARIANCE, lower=0), x))
    assert not any(
        isinstance(node.op, BoxLogProbability) for node in function.maker.fgraph.toposort()
    )


def test_shared_normaliser_is_one_box_whose_tolerance_follows_the_row_count():
    mean, rows = pt.vector(shape=(3,)), pt.matrix()
    term = pm.logp(TruncatedMvNormal.dist(mean, COVARIANCE, lower=0), rows)
    (node,) = [node for node in sort_nodes([term]) if isinstance(node.op, BoxLogProbability)]
    loose, tight = (
        evaluate_graph(node.inputs, {mean: np.zeros(3), rows: np.ones((count, 3))})[0]
        for count in (100, 10_000)
    )
    assert len(loose) == 1 and loose[0, -1] / tight[0, -1] == pytest.approx(10)


def test_support_joins_the_region():
    with pm.Model(coords={"group": ["a", "b"], "rank": [1, 2, 3]}) as model:
        floor, log_cap = pm.Normal("floor"), pm.Normal("log_cap")
        gap = pm.Data("gap", 0.5)
        bounds = {"lower": floor, "upper": pt.exp(log_cap)}
        TruncatedMvNormal("x", 0, COVARIANCE, **bounds, dims=("group", "rank"))
        TruncatedMvNormal("z", 0, COVARIANCE, lower=gap, A=DIFFERENCES)
    region = read_region(model)
    assert [slack.name for slack in region.slacks] == ["x.lower", "z.lower"]
    assert [slack.name for slack in region.nonlinear] == ["x.upper"]
    assert region.slacks[0].labels[1] == "x.lower[a, 2]"
    assert gap in region.find_constraint_data()


def test_bound_that_follows_a_discrete_variable_stays_in_the_density():
    with pm.Model() as model:
        TruncatedMvNormal("x", 0, COVARIANCE, lower=pm.Bernoulli("floor", 0.5), upper=3)
    assert [slack.name for slack in read_region(model).slacks] == ["x.upper"]


def test_observed_values_constrain_only_variable_bounds():
    data = np.array([[1.0, 2, 3], [4, 0.5, 6]])
    with pm.Model() as fixed:
        TruncatedMvNormal("y", pm.Normal("mu"), COVARIANCE, lower=0, observed=data)
    with pm.Model() as variable:
        TruncatedMvNormal("y", 0, COVARIANCE, lower=pm.Normal("floor", shape=3), observed=data)
    assert not has_declared_constraints(fixed) and has_declared_constraints(variable)
    np.testing.assert_array_equal(read_region(variable).constraints.b_ub, [1, 0.5, 3])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"observed": [[1, 2, 3], [1, -2, 3]]}, r"outside its support.*\[1, 1\], x is -2"),
        ({"observed": [[1, 3, 2]], "A": DIFFERENCES}, "A @ x is -1"),
        ({"observed": np.array([[1, np.nan, 3]])}, "missing elements"),
        ({"observed": [[1, np.nan, 3]]}, "missing elements"),
        ({"observed": np.ones((5, 2))}, "last axis must have length 3"),
        ({"shape": (5, 4)}, "last axis must have length 3"),
        ({"shape": 4}, "last axis must have length 3"),
        ({"upper": [1, 0, 1]}, "must be less than `upper`"),
        ({"cov": build_equicorrelation(3, -0.6)}, "positive definite"),
        ({"chol": np.eye(3)}, "exactly one"),
        ({"cov": None, "chol": COVARIANCE}, "lower triangular"),
        ({"A": np.eye(2)}, "with 3 columns"),
        ({"A": DIFFERENCES, "lower": np.zeros(3)}, r"`A` has shape \(2, 3\)"),
        ({"A": [[1, -1, 0], [0, 1, -1], [1, 0, -1]]}, "linearly dependent.*`constrain`"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pm.Model(), pytest.raises(ValueError, match=message):
        TruncatedMvNormal("x", **{"mu": 0, "cov": COVARIANCE, "lower": 0} | arguments)


def test_unaffordable_model_is_refused_with_its_cost():
    covariance, data = build_equicorrelation(60, 0.5), np.ones((1000, 60))
    with pm.Model():
        TruncatedMvNormal("constant", 0, covariance, lower=0, observed=data)
        with pytest.raises(ValueError, match=r"'y' has 1,000 rows in 60 dimensions.*CPU hours"):
            TruncatedMvNormal("y", pm.Normal("mu"), covariance, lower=0, observed=data)


@pytest.mark.slow
def test_hierarchical_prior_leaves_its_hyperparameters_unchanged():
    with pm.Model():
        mean, log_scale = pm.Normal("mu", shape=3), pm.Normal("log_scale", 0, 0.3)
        floor, covariance = pm.Normal("floor", 0, 0.5), pt.exp(2 * log_scale) * COVARIANCE
        A = np.r_[np.eye(3)[:1], DIFFERENCES]
        TruncatedMvNormal("x", mean, covariance, lower=floor, A=A, shape=(2, 3))
        posterior = pm.sample(2000, chains=2, random_seed=0, **QUIET).posterior
    for name, sd in ("mu", 1), ("log_scale", 0.3), ("floor", 0.5):
        assert_moments(posterior[name].values, 0, sd)
    assert (posterior["x"].values @ A.T >= posterior["floor"].values[..., None, None]).all()


@pytest.mark.slow
def test_mode_evidence_and_other_tools_follow_the_support():
    data = np.array([-1.0, 0.5, 2])
    with pm.Model() as model:
        pm.Normal("y", TruncatedMvNormal("x", 0, COVARIANCE, lower=0), observed=data)
        idata = pm.sample(chains=2, random_seed=0, **QUIET)
        prior = pm.sample_prior_predictive(100, random_seed=0).prior["x"]
        with pytest.raises(ValueError, match=r"pymc_geodesic\.find_MAP"):
            pm.find_MAP()
    assert prior.min() >= 0
    assert pressed_constraints(idata, model).index[0] == "x.lower[0]"

    # The posterior is this Gaussian, truncated to the same orthant.
    precision = np.linalg.inv(COVARIANCE) + np.eye(3)
    covariance, mean = np.linalg.inv(precision), np.linalg.solve(precision, data)
    proposals = np.random.default_rng(0).multivariate_normal(mean, covariance, 500_000)
    accepted = proposals[(proposals >= 0).all(1)]
    assert_mean(idata.posterior["x"].values, accepted.mean(0), stats.sem(accepted))
    mode = [0, *np.linalg.solve(precision[1:, 1:], data[1:])]
    np.testing.assert_allclose(find_MAP(model)["x"], mode, atol=1e-5)
    mass = stats.multivariate_normal.cdf(mean, cov=covariance, rng=0)
    evidence = stats.multivariate_normal.logpdf(data, cov=COVARIANCE + np.eye(3)) + np.log(4 * mass)
    assert_estimate(log_evidence(idata, model, random_seed=0, progressbar=False), evidence, 0.05)
    with unconstrain(model):
        mapped = pm.sample(chains=1, nuts_sampler="pymc", random_seed=0, **QUIET).posterior["x"]
    assert_mean(mapped.values, accepted.mean(0), stats.sem(accepted))


ROW_COUNT, KEPT_COUNT, THINNING = 15, 19, 8


def compute_ranks(model, step, round_count, rng):
    """Of true parameters among posterior draws. The data come from plain rejection."""
    ranks = []
    for _ in range(round_count):
        truth = {
            "mu": rng.normal(0, 0.5, 3),
            "log_sd": rng.normal(0, 0.3, 3),
            "rho": rng.uniform(0, 0.8),
        }
        sd = np.exp(truth["log_sd"])
        covariance = np.outer(sd, sd) * build_equicorrelation(3, truth["rho"])
        proposals = rng.multivariate_normal(truth["mu"], covariance, 50_000)
        pm.set_data({"data": proposals[(proposals >= 0).all(1)][:ROW_COUNT]}, model)
        options = {"tune": 150, "chains": 1, "random_seed": rng.integers(2**30), **QUIET}
        idata = pm.sample(KEPT_COUNT * THINNING, step=step, model=model, **options)
        draws = idata.posterior.isel(chain=0, draw=slice(None, None, THINNING))
        ranks.append(np.hstack([(draws[name].values < truth[name]).sum(0) for name in truth]))
    return np.array(ranks), idata


def are_uniform(ranks):
    """A shift shows in the mean rank, and a wrong spread in the mean distance from the middle."""
    possible, limit = (
        np.arange(KEPT_COUNT + 1),
        stats.norm.isf(FALSE_POSITIVE_RATE / (4 * ranks.shape[1])),
    )
    return all(
        np.abs(found.mean(0) - expected.mean()).max() < limit * expected.std() / np.sqrt(len(ranks))
        for found, expected in [
            (ranks, possible),
            (abs(ranks - possible.mean()), abs(possible - possible.mean())),
        ]
    )


@pytest.mark.slow
def test_calibration_passes_with_the_normaliser_and_fails_without():
    with pm.Model() as model:
        mean, sd = pm.Normal("mu", 0, 0.5, shape=3), pt.exp(pm.Normal("log_sd", 0, 0.3, shape=3))
        covariance = pt.outer(sd, sd) * build_equicorrelation(3, pm.Uniform("rho", 0, 0.8))
        data = pm.Data("data", np.ones((ROW_COUNT, 3)))
        TruncatedMvNormal("y", mean, covariance, lower=0, observed=data)
        log_mass = compute_mvn_log_probability(mean, covariance, 0, tolerance=1e-2)
        pm.Potential("cancellation", pm.Data("cancelled_count", 0.0) * log_mass)
        step = GeodesicWalk()
    ranks, idata = compute_ranks(model, step, 50, np.random.default_rng(0))
    assert are_uniform(ranks)
    pm.compute_log_likelihood(idata, model=model, progressbar=False)
    assert az.loo(idata, pointwise=True).elpd_i.shape == (ROW_COUNT,)
    pm.set_data({"cancelled_count": float(ROW_COUNT)}, model)
    assert not are_uniform(compute_ranks(model, step, 15, np.random.default_rng(0))[0])
