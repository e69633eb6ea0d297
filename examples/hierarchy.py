"""Fit a rising curve for each level of education, in a non-centred hierarchy.

In the 1996 American National Election Study, the chance of voting for Dole should rise from the
most liberal voters to the most conservative ones. Some cells of the table have no voter at all.
"""

import argparse

import matplotlib.pyplot as plt
import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy import stats
from statsmodels.datasets import anes96

from pymc_geodesic import constrain, sample_prior_predictive, summary

EDUCATION = [
    "grades 1-8",
    "some high school",
    "high school",
    "some college",
    "college",
    "master's",
    "doctorate",
]
VIEWS = np.arange(1, 8)


def build_vote_model(voters):
    level, view = (voters[column].to_numpy(int) - 1 for column in ("educ", "selfLR"))
    with pm.Model(coords={"education": EDUCATION, "view": VIEWS}) as model:
        mu, tau = pm.Normal("mu", 0, 3, dims="view"), pm.HalfNormal("tau", 1)
        log_odds = mu + tau * pm.Normal("z", dims=("education", "view"))
        constrain("rising", pt.diff(log_odds) >= 0)
        pm.Deterministic("share", pm.math.sigmoid(log_odds), dims=("education", "view"))
        pm.Bernoulli("vote", logit_p=log_odds[level, view], observed=voters["vote"])
    return model


def plot_results(voters, idata, prior, path):
    figure, axes = plt.subplots(2, 4, figsize=(10, 4.6), layout="constrained")
    bands = idata.posterior["share"].quantile([0.05, 0.5, 0.95], ("chain", "draw"))
    for code, (level, ax) in enumerate(zip(EDUCATION, axes.flat, strict=False), start=1):
        low, middle, high = bands.sel(education=level)
        cells = voters[voters["educ"] == code].groupby("selfLR")["vote"].agg(["mean", "size"])
        ax.fill_between(VIEWS, low, high, alpha=0.3, linewidth=0)
        ax.plot(VIEWS, middle)
        ax.scatter(cells.index, cells["mean"], s=3 + cells["size"], color="0.2", zorder=3)
        ax.set(
            title=level,
            xticks=[1, 4, 7],
            xticklabels=["left", "centre", "right"],
            ylim=(-0.05, 1.05),
        )
    for ax in axes[:, 0]:
        ax.set_ylabel("share for Dole")

    ax, grid = axes.flat[-1], np.linspace(0, 1.5, 46)
    ax.plot(grid, stats.halfnorm.pdf(grid), color="0.2", label="prior as written")
    for label, tau in (
        ("constrained prior", prior.prior["tau"]),
        ("posterior", idata.posterior["tau"]),
    ):
        ax.hist(tau.values.ravel(), grid, density=True, histtype="step", label=label)
    ax.set(title="spread between groups", xlabel="tau", yticks=[])
    ax.legend(frameon=False, fontsize="small")
    figure.savefig(path, dpi=90)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="a reduced run")
    parser.add_argument("--output", default="hierarchy.png", help="where to save the picture")
    args = parser.parse_args()

    voters = anes96.load_pandas().data
    with build_vote_model(voters) as model:
        idata = pm.sample(chains=2 if args.quick else 4, random_seed=1)
        prior = sample_prior_predictive(100 if args.quick else 1000, random_seed=1)
    print(summary(idata, model))
    print(
        f"The constraint moves the prior mean of tau from 0.80 to {prior.prior['tau'].mean():.2f}."
    )
    plot_results(voters, idata, prior, args.output)


if __name__ == "__main__":
    main()
