"""A Scan over scalars is compiled to a scalar loop with the same value and gradient."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.compile.mode import Mode
from pytensor.link.vm import VMLinker
from pytensor.scan.op import Scan
from pytensor.scan.utils import until

from pymc_geodesic.model.graph.recurrence import replace_scalar_scans
from pymc_geodesic.model.graph.traversal import sort_nodes
from pymc_geodesic.model.problem import Problem

pytestmark = pytest.mark.slow
INTERPRETED = Mode(VMLinker(use_cloop=False, c_thunks=False), "fast_compile")
ZERO, COUNTS = pt.zeros((), "float64"), pt.constant([0, 3, 1, 4, 1, 5, 2], dtype="int64")


def build_scan(step, **options):
    return pytensor.scan(step, return_updates=False, mode=INTERPRETED, **options)


def build_lagged_scan(x):
    return build_scan(
        lambda previous_input, current, old, new, a: (
            pt.tanh(a * old + current * new) + previous_input
        ),
        sequences=[{"input": x, "taps": [-1, 0]}],
        outputs_info=[{"initial": x[:3], "taps": [-3, -1]}],
        non_sequences=[x[0]],
    )


def build_backward_multi_output_scan(x):
    def step(current, count, level, total):
        return (
            0.5 * level + pt.switch(count > 1, current, current**2),
            total + count,
            pt.exp(level) / 9,
        )

    starts = [x[1], pt.zeros((), "int64"), None]
    level, total, non_recurrent = build_scan(
        step, sequences=[x, COUNTS], outputs_info=starts, go_backwards=True
    )
    return level * total + non_recurrent


def build_truncated_scan(x):
    return build_scan(
        lambda current, state: current - state / 2,
        sequences=[x],
        outputs_info=[ZERO],
        truncate_gradient=3,
    )


def build_chained_scans(x):
    return build_lagged_scan(
        build_scan(
            lambda state, c: pt.sin(state) + c, outputs_info=[x[0]], non_sequences=[x[2]], n_steps=6
        )
    )


def build_timestamp_scan(x):
    """Consecutive float64 values near 1.7e18 are 256 apart."""

    def step(time, previous, level, origin):
        return time, level * pt.exp((previous - time) / 9) + (time - origin) / 9

    origin = pt.constant(1_700_000_000_000_000_001)
    starts = [origin, x[1]]
    times, level = build_scan(
        step, sequences=[origin + COUNTS.cumsum()], outputs_info=starts, non_sequences=[origin]
    )
    return level * (times - origin)


def build_garch_logp(x):
    positive = pt.sigmoid(x[:4]) / 2
    return pm.logp(pm.GARCH11.dist(*(positive[k] for k in range(4)), shape=7), x)[None]


def build_vector_state_scan(x):
    return build_scan(
        lambda current, v: pt.tanh(v[::-1] + current), sequences=[x], outputs_info=[x[:2]]
    ).ravel()


def build_while_scan(x):
    return build_scan(
        lambda current, state: (state + current**2, until(state > 1)),
        sequences=[x],
        outputs_info=[ZERO],
    )


def find_scans(output):
    return [node for node in sort_nodes([output]) if isinstance(node.op, Scan)]


@pytest.mark.parametrize("build_series", [build_vector_state_scan, build_while_scan])
def test_unsupported_scans_are_unchanged(build_series):
    output = build_series(pt.dvector("x"))
    assert find_scans(replace_scalar_scans(output)) == find_scans(output) != []


@pytest.mark.parametrize(
    "build_series",
    [
        build_lagged_scan,
        build_backward_multi_output_scan,
        build_truncated_scan,
        build_chained_scans,
        build_timestamp_scan,
        build_garch_logp,
    ],
)
def test_value_and_gradient_match_scan(build_series):
    x = pt.tensor("x", dtype="float64", shape=(7,))
    values = build_series(x)
    total = pt.sum(values * pt.cos(pt.arange(values.shape[0])))
    output = pt.concatenate([total[None], pt.grad(total, x)])
    rewritten = replace_scalar_scans(output)
    assert find_scans(rewritten) == []
    point = np.random.default_rng(0).normal(size=7)
    expected = pytensor.function([x], output, mode=INTERPRETED)(point)
    np.testing.assert_allclose(pytensor.function([x], rewritten, mode="NUMBA")(point), expected)


def test_time_series_density_matches_model():
    with pm.Model() as model:
        weights = pm.Uniform("weights", 0, 0.5, shape=3)
        observed = np.random.default_rng(0).normal(size=30)
        pm.GARCH11("y", weights[0], weights[1], weights[2], 1.0, observed=observed)
    density, x = Problem(model).build_factory().density, np.array([0.3, -1.0, 0.5])
    point = {"weights_interval__": x}
    expected = [model.compile_logp(mode="NUMBA")(point), *model.compile_dlogp(mode="NUMBA")(point)]
    np.testing.assert_allclose(np.ravel(density.function(x, density.data)), expected)


@pytest.mark.parametrize("dtype, sign", [("int64", 1), ("int64", -1), ("uint64", 1)])
def test_large_integer_data_are_exact(dtype, sign):
    """The data are small at compilation, so the density must detect that they have become large."""
    offsets = np.array([1, 4, 9], dtype)
    with pm.Model() as model:
        rate, times = pm.Normal("rate"), pytensor.shared(offsets, "times")
        _, levels = pytensor.scan(
            lambda time, previous, level, rate: (time, level + rate * (time - previous)),
            sequences=[times],
            outputs_info=[times[0], ZERO],
            non_sequences=[rate],
            return_updates=False,
        )
        pm.Normal("y", levels, observed=np.zeros(3))
    problem = Problem(model)
    times.set_value(offsets + np.array(sign * 1_700_000_000_000_000_001, dtype))
    problem.sync_with_model()
    density = problem.build_factory().density
    expected = -2 * np.log(2 * np.pi) - (1 + 3**2 + 8**2) / 2
    assert density.function(np.ones(1), density.data)[0][0] == pytest.approx(expected)
