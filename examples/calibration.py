"""Simulation-based calibration of a constrained regression with unknown noise.

Each round draws parameters from the constrained prior, simulates data from them, and ranks the
parameters among the posterior draws. If the sampler is exact, every rank is uniform.
"""

import argparse
import logging

import matplotlib.pyplot as plt
import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy import stats

from pymc_geodesic import GeodesicWalk, constrain

X = np.random.default_rng(0).normal(size=(12, 4))
CAP = 3.0
DRAW_COUNT, THIN = 49, 10
QUANTITIES = [*(f"beta[{i}]" for i in range(4)), "sigma", "slack of the cap", "log-likelihood"]


def draw_truth(rng):
    """Return an exact draw from the constrained prior, made by rejection and not by the walk."""
    while True:
        beta = np.sort(np.abs(rng.normal(size=4)))
        if beta.sum() <= CAP:
            return beta, abs(rng.normal())


def compute_quantities(beta, sigma, y):
    """Return the parameters, a slack, and the log-likelihood, which detects ignored data."""
    log_likelihood = stats.norm.logpdf(y, beta @ X.T, sigma[:, None]).sum(axis=1)
    return np.column_stack([beta, sigma, CAP - beta.sum(axis=1), log_likelihood])


def simulate_ranks(rounds, seed=0):
    """Return the ranks, from 0 to `DRAW_COUNT`, shaped (round, quantity)."""
    rng = np.random.default_rng(seed)
    with pm.Model():
        beta = pm.Normal("beta", shape=4)
        constrain("shape", beta[0] >= 0, pt.diff(beta) >= 0, beta.sum() <= CAP)
        observed = pm.Data("observed", np.zeros(len(X)))
        pm.Normal("y", X @ beta, pm.HalfNormal("sigma"), observed=observed)
        step = GeodesicWalk()

        ranks = []
        for _ in range(rounds):
            true_beta, true_sigma = draw_truth(rng)
            y = rng.normal(X @ true_beta, true_sigma)
            pm.set_data({"observed": y})
            posterior = pm.sample(
                DRAW_COUNT * THIN,
                tune=500,
                chains=1,
                step=step,
                # PyMC copies a Generator, so passing `rng` would give every round the same noise.
                random_seed=rng.integers(2**30),
                progressbar=False,
                compute_convergence_checks=False,
            ).posterior.isel(chain=0, draw=slice(None, None, THIN))
            draws = compute_quantities(posterior.beta.values, posterior.sigma.values, y)
            truth = compute_quantities(true_beta[None], np.array([true_sigma]), y)
            ranks.append((draws < truth).sum(axis=0))
    return np.array(ranks)


def count_ranks(ranks, bins):
    return np.array([np.bincount(r * bins // (DRAW_COUNT + 1), minlength=bins) for r in ranks.T])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="a reduced run")
    parser.add_argument("--output", default="calibration.png", help="where to save the picture")
    args = parser.parse_args()
    rounds, bins = (50, 5) if args.quick else (1000, 10)

    logging.getLogger("pymc").setLevel(logging.WARNING)
    counts = count_ranks(simulate_ranks(rounds), bins)
    band = stats.binom.interval(0.99, rounds, 1 / bins)
    figure, axes = plt.subplots(
        1, len(counts), figsize=(13, 2.4), sharey=True, layout="constrained"
    )
    print(f"{'quantity':18} p-value of uniform ranks, over {rounds} rounds")
    for name, row, axis in zip(QUANTITIES, counts, axes, strict=True):
        print(f"{name:18} {stats.chisquare(row).pvalue:.3f}")
        axis.axhspan(*band, color="0.88")
        axis.stairs(row, np.linspace(0, DRAW_COUNT + 1, bins + 1), linewidth=2)
        axis.set(title=name, xlabel="rank")
    axes[0].set_ylabel("rounds (grey: 99% band)")
    figure.savefig(args.output, dpi=110)
    print(f"Saved {args.output}")


if __name__ == "__main__":
    main()
