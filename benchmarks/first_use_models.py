"""Models whose compilation `first_use` times. As a command, it times one: ``MODEL SAMPLER``.

Each builder takes ``constrain``, which is None for the unconstrained model that nutpie samples.
"""

import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt

Constrain = Callable[..., Any] | None


def build_curve(constrain: Constrain) -> None:
    """Build a rising curve, which nutpie samples with PyMC's ordered transform."""
    rising = np.linspace(0, 1, 12)
    if constrain:
        x = pm.Normal("x", shape=12)
        constrain("rising", x[1:] >= x[:-1])
    else:
        x = pm.Normal("x", shape=12, transform=pm.distributions.transforms.ordered, initval=rising)
    pm.Normal("y", x, pm.HalfNormal("noise"), observed=np.random.default_rng(0).normal(rising, 0.3))


def build_sign_restricted_var(constrain: Constrain) -> None:
    """Build a VAR(2) in three series, with signs on four periods' responses to one shock."""
    from statsmodels.datasets import macrodata

    series = macrodata.load_pandas().data[["unemp", "infl", "tbilrate"]].to_numpy()[1:]
    series = series - series.mean(axis=0)
    B, v = pm.Normal("B", shape=(3, 6)), pm.Normal("v", shape=3)
    L, _, _ = pm.LKJCholeskyCov("L", n=3, eta=1, sd_dist=pm.HalfNormal.dist(3, shape=3))
    pm.MvNormal("y", np.hstack([series[1:-1], series[:-2]]) @ B.T, chol=L, observed=series[2:])
    responses = [pt.zeros(3), L @ v / pt.sqrt(v @ v)]
    for _ in range(3):
        responses.append(B[:, :3] @ responses[-1] + B[:, 3:] @ responses[-2])
    response = pm.Deterministic("response", pt.stack(responses[1:]))
    if constrain:
        constrain("signs", response * [1, -1, 1] >= 0)


def build_latent_process(constrain: Constrain) -> None:
    grid = np.linspace(-1, 1, 20)
    kernel = pm.HalfNormal("eta") ** 2 * pm.gp.cov.Matern52(1, pm.LogNormal("ell", 0, 0.3))
    f = pm.gp.Latent(cov_func=kernel).prior("f", grid[:, None])
    pm.Normal("y", f, 0.3, observed=np.random.default_rng(0).normal(np.tanh(3 * grid), 0.3))
    if constrain:
        constrain("rising", pt.diff(f) >= 0)


def build_media_mix(constrain: Constrain) -> None:
    """Build geometric adstock and logistic saturation, with a range for each channel's return."""
    rng = np.random.default_rng(0)
    spend = rng.gamma(3, 1 / 3, (78, 3))
    lagged = np.stack([np.pad(spend, ((lag, 0), (0, 0)))[:78] for lag in range(4)], axis=-1)
    weights = pm.Beta("decay", 1, 3, shape=3)[:, None] ** np.arange(4)
    adstock = (lagged * weights).sum(axis=-1) / weights.sum(axis=-1)
    saturated = pt.tanh(pm.Gamma("rate", 3, 2, shape=3) * adstock / 2)
    contribution = pm.Deterministic("contribution", pm.HalfNormal("beta", 2, shape=3) * saturated)
    mean = pm.Normal("intercept", 0, 2) + contribution.sum(axis=1)
    sales = rng.normal(1 + np.tanh(0.7 * spend).sum(axis=1), 0.3)
    pm.Normal("sales", mean, pm.HalfNormal("noise"), observed=sales)
    if constrain:
        returns = contribution.sum(axis=0) / spend.sum(axis=0)
        constrain("returns", returns >= 0.4, returns <= 0.7)


def build_correlations(constrain: Constrain) -> None:
    chol, correlation, _ = pm.LKJCholeskyCov("L", n=4, eta=2, sd_dist=pm.HalfNormal.dist(shape=4))
    y = np.random.default_rng(0).multivariate_normal(np.zeros(4), 0.2 + 0.8 * np.eye(4), 40)
    pm.MvNormal("y", np.zeros(4), chol=chol, observed=y)
    if constrain:
        constrain("positive", correlation[np.triu_indices(4, 1)] >= 0)


def build_eigenvalues(constrain: Constrain) -> None:
    """Build ten symmetric 3 × 3 tensors, with bounds on their eigenvalues."""
    rng, (rows, columns) = np.random.default_rng(0), np.triu_indices(3)
    index = np.zeros((3, 3), int)
    index[rows, columns] = index[columns, rows] = np.arange(6)
    mean = np.eye(3)[rows, columns]
    entries = pm.Normal("entries", mean, pm.HalfNormal("spread", 0.3), shape=(10, 6))
    pm.Normal("y", entries, 0.2, observed=rng.normal(mean, 0.3, (10, 6)))
    eigenvalues = pm.Deterministic("eigenvalues", pt.linalg.eigh(entries[:, index])[0])
    if constrain:
        constrain("bounded", eigenvalues[:, 0] >= 0.3, eigenvalues[:, 2] <= 2)


BUILDERS = {
    "curve": build_curve,
    "var": build_sign_restricted_var,
    "latent": build_latent_process,
    "media": build_media_mix,
    "correlations": build_correlations,
    "eigenvalues": build_eigenvalues,
}


def time_sampling(name: str, sampler: str) -> float:
    """Return the CPU seconds from the end of ``import pymc`` to the trace.

    The curve gets a default run of four chains, and the other models only their first draws.
    """
    start = time.process_time()
    options = {"chains": 4} if name == "curve" else {"chains": 1, "tune": 20, "draws": 1}
    with pm.Model():
        if sampler == "nutpie":
            BUILDERS[name](None)
            options["nuts_sampler"] = sampler
        else:
            from pymc_geodesic import constrain

            BUILDERS[name](constrain)
        pm.sample(cores=1, random_seed=1, quiet=True, compute_convergence_checks=False, **options)
    return time.process_time() - start


if __name__ == "__main__":
    print(time_sampling(*sys.argv[1:]))
