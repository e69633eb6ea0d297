"""ArviZ's own functions work on the traces of `GeodesicWalk` and `Polytope.sample`."""

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pymc as pm
import pytest
from matplotlib.collections import PathCollection
from scipy import stats

from pymc_geodesic import GeodesicWalk, Polytope, constrain, slacks, summary

Y = np.random.default_rng(0).normal([0.0, 0.2], 1.0, (15, 2))
CHAINS, DRAWS = 2, 500


def sample_model(other_step):
    with pm.Model() as model:
        x, sigma = pm.Normal("x", shape=2), pm.HalfNormal("sigma", 2)
        shift = 0.1 * pm.Bernoulli("k", 0.5) if other_step == "metropolis" else 0
        constrain("order", x[0] <= x[1])
        pm.Normal("y", x + shift, sigma, observed=Y)
        step = [GeodesicWalk([x]), pm.NUTS([sigma])] if other_step == "nuts" else GeodesicWalk()
        idata = pm.sample(DRAWS, tune=500, chains=CHAINS, cores=1, step=step, random_seed=0)
        pm.compute_log_likelihood(idata, progressbar=False)
    return idata, model


def sample_polytope():
    polytope = Polytope([1, -1], 0, lb=0, ub=1)
    return polytope.sample(DRAWS, chains=CHAINS, cores=1, random_seed=0), polytope


@pytest.fixture(
    scope="module",
    params=[
        "polytope",
        "alone",
        pytest.param("nuts", marks=pytest.mark.slow),
        pytest.param("metropolis", marks=pytest.mark.slow),
    ],
)
def sampled(request):
    return sample_polytope() if request.param == "polytope" else sample_model(request.param)


def render_axes():
    figure = plt.gcf()
    figure.canvas.draw()
    return [axis for axis in figure.axes if axis.has_data()]


def test_summary(sampled):
    idata, source = sampled
    expected, actual = az.summary(idata, var_names="x", round_to="none"), summary(idata, source)
    np.testing.assert_allclose(expected["mean"], actual["mean"][["x[0]", "x[1]"]])
    assert expected["ess_bulk"].min() > 100
    assert az.summary(slacks(idata, source), round_to="none")["ess_bulk"].min() > 100


@pytest.mark.parametrize("plot", ["plot_trace", "plot_rank", "plot_ess"])
def test_variable_plots(sampled, plot):
    getattr(az, plot)(sampled[0], var_names=["x"])
    assert len(render_axes()) >= 2


def test_trace_plot_of_slacks(sampled):
    az.plot_trace(slacks(*sampled))
    assert any(len(line.get_ydata()) == DRAWS for axis in render_axes() for line in axis.lines)


def test_energy_and_bfmi(sampled):
    az.plot_energy(sampled[0])
    assert render_axes()
    energy, bfmi = sampled[0].sample_stats["energy"].values, az.bfmi(sampled[0])
    expected = np.mean(np.diff(energy) ** 2, axis=1) / energy.var(axis=1, ddof=1)
    np.testing.assert_allclose(bfmi["energy"], expected, rtol=0.01)
    assert expected.min() > 0.3


def test_pair_plot_marks_divergences(sampled):
    idata = sampled[0].copy()
    flags = np.zeros((CHAINS, DRAWS), dtype=bool)
    flags[0, :7] = True
    idata.sample_stats["diverging"] = idata.sample_stats["diverging"].copy(data=flags)
    az.plot_pair(idata, var_names=["x"], visuals={"divergence": True})
    counts = []
    for axis in render_axes():
        counts += [len(line.get_xydata()) for line in axis.lines]
        scatters = [c for c in axis.collections if isinstance(c, PathCollection)]
        counts += [len(c.get_offsets()) for c in scatters]
    assert 7 in counts


def test_loo(sampled):
    idata, source = sampled
    if isinstance(source, Polytope):
        pytest.skip("uniform draws have no likelihood")
    posterior = idata.posterior
    mean = posterior["x"].values + 0.1 * np.asarray(posterior.get("k", 0))[..., None]
    density = stats.norm.pdf(Y, mean[:, :, None], posterior["sigma"].values[..., None, None])
    # This is raw importance sampling. Pareto smoothing barely changes it without outliers.
    expected = -np.log(np.mean(1 / density, axis=(0, 1))).sum()
    loo = az.loo(idata)
    assert loo.elpd == pytest.approx(expected, abs=0.1)
