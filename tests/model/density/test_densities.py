"""The compiled density with black-box Ops, single precision and general Potentials."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.graph.op import Op
from scipy import stats

from pymc_geodesic import GeodesicWalk, constrain, sample_prior_predictive
from pymc_geodesic.model.graph.evaluation import evaluate_graph
from tests.model.oracles import REFERENCE_DRAWS, assert_matches, sample_chains, stack_draws
from tests.montecarlo import assert_moments

pytestmark = pytest.mark.slow
NORMALS = np.random.default_rng(0).normal(size=(REFERENCE_DRAWS, 3))


class BlackBox(Op):
    """The log-likelihood of one unit-variance observation at zero for each element."""

    itypes, otypes = [pt.dvector], [pt.dscalar]

    def perform(self, node, inputs, outputs):
        outputs[0][0] = np.array(-inputs[0] @ inputs[0] / 2)


class BlackBoxGradient(Op):
    itypes, otypes = [pt.dvector], [pt.dvector]

    def perform(self, node, inputs, outputs):
        outputs[0][0] = -inputs[0]


class DifferentiableBlackBox(BlackBox):
    def grad(self, inputs, output_gradients):
        return [output_gradients[0] * BlackBoxGradient()(inputs[0])]


def build_ordered_model(likelihood):
    with pm.Model() as model:
        x = pm.Normal("x", shape=3)
        constrain("increasing", pt.diff(x) >= 0)
        pm.Potential("likelihood", likelihood(x))
    return model


def test_black_box_with_gradient():
    idata = sample_chains(build_ordered_model(DifferentiableBlackBox()), 1000)
    assert_matches(stack_draws(idata, "x"), np.sort(NORMALS) / np.sqrt(2))


def test_black_box_without_gradient():
    with pytest.warns(UserWarning, match="'likelihood' has no gradient"):
        idata = sample_chains(build_ordered_model(BlackBox()), 1000, step=None)
    assert_matches(stack_draws(idata, "x"), np.sort(NORMALS) / np.sqrt(2))


def test_general_potentials_stay_in_density():
    def build_truncated_term(x):
        return pt.switch((x @ x < 4) & (x[2] > 0), -x[0], -np.inf) + pt.log(x[1] + 1)

    idata = sample_chains(build_ordered_model(build_truncated_term), 5000)
    x = np.sort(NORMALS)
    x = x[((x**2).sum(1) < 4) & (x[:, 2] > 0) & (x[:, 1] > -1)]
    assert_matches(stack_draws(idata, "x"), x, np.log(x[:, 1] + 1) - x[:, 0])
    assert idata.sample_stats.invalid_logp.any()


def test_prior_includes_only_requested_potentials():
    model = build_ordered_model(lambda x: -x @ x / 2)
    with pytest.warns(UserWarning, match=r"potentials=\['likelihood'\]"):
        excluded = sample_prior_predictive(2000, model, random_seed=1)
    assert_matches(excluded.prior.x.values, np.sort(NORMALS))
    included = sample_prior_predictive(2000, model, potentials=["likelihood"], random_seed=1)
    assert_matches(included.prior.x.values, np.sort(NORMALS) / np.sqrt(2))


def test_single_precision():
    y = np.random.default_rng(0).normal(1000, 1, 2000).astype("float32")
    with pytensor.config.change_flags(floatX="float32"), pm.Model() as model:
        p, mean = pm.Dirichlet("p", np.ones(3)), pm.Normal("mean", 1000, 1000)
        constrain("c", pt.diff(p) >= 0)
        pm.Normal("y", mean, 1, observed=y)
        idata = sample_chains(model, step=None)
    assert idata.posterior.p.dtype == np.float32
    assert_matches(
        stack_draws(idata, "p"), np.sort(np.random.default_rng(0).dirichlet(np.ones(3), 100_000))
    )
    assert_moments(stack_draws(idata, "mean"), y.mean(dtype=float), 2000**-0.5)


def test_interventions_and_copies_are_sampled():
    with pm.Model() as model:
        floor = pm.Normal("floor")
        constrain("c", pm.Normal("x") >= floor)
    exact = stats.truncnorm(1, np.inf)
    for transformed_model in (
        pm.do(model, {"floor": 1.0}),
        pm.observe(model.copy(), {"floor": 1.0}),
    ):
        assert_moments(
            stack_draws(sample_chains(transformed_model, step=None), "x"), exact.mean(), exact.std()
        )


def test_variable_fixed_at_support_boundary():
    with pm.Model() as model:
        p = pm.Dirichlet("p", np.ones(4))
        constrain("structural zero", p[0] <= 0)
    p = stack_draws(sample_chains(model), "p")
    assert p[..., 0].max() < 1e-200
    assert_moments(p[..., 1:], 1 / 3, stats.beta.std(1, 2))


@pytest.mark.filterwarnings("ignore:.*experimental")
def test_dims_variables_with_constrained_variables():
    import pymc.dims

    with pm.Model(coords={"k": list("ab")}) as model:
        pymc.dims.HalfNormal("z", dims="k")
        constrain("c", pm.Normal("x", shape=2) >= 0)
    assert_moments(
        stack_draws(sample_chains(model), "z", "x"), stats.halfnorm.mean(), stats.halfnorm.std()
    )


def add_logistic_likelihood(x, rng):
    data = pm.Data("X", rng.normal(size=(50, 3)))
    pm.Bernoulli("y", logit_p=data @ x, observed=pm.Data("outcome", rng.integers(2, size=50)))


def add_imputed_likelihood(x, rng):
    y = np.where(np.arange(40) % 10, rng.normal(size=40), np.nan)
    with pytest.warns(pm.exceptions.ImputationWarning):
        pm.Normal("y", x[pm.Data("group", rng.integers(3, size=40))], observed=y)


def add_multivariate_likelihood(x, rng):
    pm.MvNormal("y", x, cov=np.eye(3) + pm.HalfNormal("shared"), observed=rng.normal(size=(20, 3)))


def add_mixture_likelihood(x, rng):
    pm.NormalMixture("y", pm.Dirichlet("w", np.ones(3)), x, 1.0, observed=rng.normal(size=40))


@pytest.mark.parametrize(
    "likelihood",
    [
        add_logistic_likelihood,
        add_imputed_likelihood,
        add_multivariate_likelihood,
        add_mixture_likelihood,
    ],
)
def test_compiled_density_matches_model(likelihood):
    rng = np.random.default_rng(0)
    with pm.Model() as model:
        x = pm.Normal("x", shape=3)
        constrain("increasing", pt.diff(x) >= 0)
        likelihood(x, rng)
        problem = GeodesicWalk().problem
    density, point = problem.build_factory().density, {}
    x = np.sort(rng.normal(size=problem.region.layout.size))

    def evaluate_density(x):
        return np.ravel(density.function(x, density.data))

    problem.coordinates.write(x, point)
    values = {value: point[value.name] for value in model.value_vars}
    assert evaluate_density(x)[0] == pytest.approx(evaluate_graph([model.logp()], values)[0])
    finite_differences = [
        (evaluate_density(x + h)[0] - evaluate_density(x - h)[0]) / 2e-6
        for h in 1e-6 * np.eye(len(x))
    ]
    np.testing.assert_allclose(evaluate_density(x)[1:], finite_differences, rtol=1e-5, atol=1e-5)
