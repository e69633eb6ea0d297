"""The compiled Jacobian and its finite differences match exact first and second derivatives."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.graph.basic import Apply
from pytensor.graph.op import Op
from pytensor.graph.traversal import ancestors

from pymc_geodesic import constrain
from pymc_geodesic.jit.calls import get_function_address
from pymc_geodesic.metrics.differences import CurvatureDifferences, compute_curvature
from pymc_geodesic.model.density.jacobian import JacobianGraph
from pymc_geodesic.model.graph.dependence import find_jacobian_pattern
from pymc_geodesic.model.graph.evaluation import evaluate_graph
from pymc_geodesic.model.graph.linker import select_mode
from pymc_geodesic.model.graph.traversal import substitute_variables
from tests.model.graph.test_dependence import EXPRESSIONS
from tests.model.oracles import assert_matches, sample_chains, stack_draws


class BlackBoxSine(Op):
    """Its pullback is a black box with no derivative."""

    def make_node(self, *inputs):
        return Apply(self, list(inputs), [inputs[0].type()])

    def perform(self, node, inputs, outputs):
        outputs[0][0] = np.sin(inputs[0]) if len(inputs) == 1 else np.cos(inputs[0]) * inputs[1]

    def pullback(self, inputs, outputs, cotangents):
        if len(inputs) > 1:
            raise NotImplementedError
        return [self(inputs[0], cotangents[0])]


def _build_latent_process(z, m):
    covariance = pt.exp(-(np.subtract.outer(*[np.arange(12.0)] * 2) ** 2) * m[0] ** 2)
    return pt.linalg.cholesky(covariance + np.eye(12)) @ z.ravel()


CASES = {name: build for name, (build, _) in EXPRESSIONS.items()} | {
    "ball": lambda z, m: (z**2).sum() + (m**2).sum(),
    "nonlinear hierarchy": lambda z, m: pt.diff(pt.exp(m + m[0] * z)),
    "dense row and columns": lambda z, m: pt.join(0, pt.exp(z * m).ravel(), [(z**4).sum()]),
    "latent process": _build_latent_process,
    "product": lambda z, m: z.prod(axis=1) * m[0],
    "eigenvalues": lambda z, m: pt.linalg.eigh(z.reshape((3, 2, 2)) + m[:, None, None])[0],
    "no second derivative": lambda z, m: BlackBoxSine()(z * m),
    "scan": lambda z, m: pytensor.scan(
        lambda row, state: pt.tanh(state * row), z, m, return_updates=False
    ),
}
FAST_CASES = ("hierarchy", "ball")


def _differentiate(function, x, step):
    changes = [function(x + h) - function(x - h) for h in step * np.eye(len(x))]
    return np.transpose(changes) / (2 * step)


@pytest.mark.filterwarnings("ignore:.*object mode")
@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=() if name in FAST_CASES else pytest.mark.slow) for name in CASES],
)
def test_derivatives_match_central_differences(name):
    z, m = pt.tensor(shape=(4, 3), dtype="float64"), pt.tensor(shape=(3,), dtype="float64")
    output, rng = CASES[name](z, m).ravel(), np.random.default_rng(0)
    pattern = find_jacobian_pattern(output, [z, m], [], {})
    row_count, x, data = pattern.shape[0], rng.normal(size=15), np.zeros(1)
    graph, argument = JacobianGraph(output, [z, m], pattern), pt.dvector()
    views = {z: argument[:12].reshape((4, 3)), m: argument[12:15].reshape((3,))}
    function = pytensor.function(
        [argument, pt.dvector()],
        substitute_variables([graph.build(argument[15:])], views)[0],
        mode=select_mode("NUMBA"),
        on_unused_input="ignore",
    ).vm.jit_fn
    layout = graph.layout

    def evaluate_slacks(x):
        return evaluate_graph([output], {z: x[:12].reshape(4, 3), m: x[12:]})[0]

    def evaluate_derivatives(x):
        return function(x, data)[0][row_count:]

    jacobian = pattern.copy()
    jacobian.data = evaluate_derivatives(x)[layout.sources]
    expected = _differentiate(evaluate_slacks, x, 1e-6)
    np.testing.assert_allclose(jacobian.toarray(), expected, atol=1e-7)

    weights, curvature = np.zeros(layout.length), np.zeros(15)
    weights[layout.sources] = rng.normal(size=pattern.nnz)
    differences = CurvatureDifferences.build(layout, data)
    differences.jacobian_address = get_function_address(
        function, x, data, row_count + layout.length
    )
    slack = rng.uniform(0.2, 1, row_count)
    compute_curvature(differences, x, slack, evaluate_derivatives(x), weights, curvature)
    expected = _differentiate(lambda x: weights @ evaluate_derivatives(x), x, 1e-5)
    np.testing.assert_allclose(curvature, expected, atol=1e-4 * max(np.abs(expected).max(), 1))


def test_graph_size_is_linear_in_variable_count():
    def count_variables(count):
        inputs = [pt.tensor(shape=(2,), dtype="float64") for _ in range(count)]
        output = inputs[0]
        for variable in inputs[1:]:
            output = pt.tanh(output[::-1] * variable)
        pattern = find_jacobian_pattern(output, inputs, [], {})
        graph = JacobianGraph(output, inputs, pattern).build(pt.dvector())
        variables = list(ancestors([graph]))
        loops = [v.owner.op for v in variables if hasattr(getattr(v.owner, "op", None), "fgraph")]
        return len(variables) + sum(len(loop.fgraph.variables) for loop in loops)

    assert count_variables(12) < 2.3 * count_variables(6)


@pytest.mark.slow
def test_constraint_without_second_derivative_matches_rejection():
    with pm.Model() as model:
        constrain("wave", BlackBoxSine()(pm.Normal("x", 1, 0.6, shape=2)).sum() >= 1.5)
    exact = np.random.default_rng(0).normal(1, 0.6, (200_000, 2))
    draws = stack_draws(sample_chains(model, 500), "x")
    assert_matches(draws, exact[np.sin(exact).sum(axis=1) >= 1.5])
