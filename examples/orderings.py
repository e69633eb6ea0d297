"""Compare orderings of the vote for Dole over seven levels of education.

The data are 944 voters of the American National Election Study of 1996. Each hypothesis is tested
against no constraint at all, under a narrow prior and under a wide one.
"""

import argparse

import matplotlib.pyplot as plt
import numpy as np
import pymc as pm
import pytensor.tensor as pt
from statsmodels.datasets import anes96

from pymc_geodesic import compare_hypotheses, plot_hypotheses

HYPOTHESES = {
    "rises": lambda p: p["change"] >= 0,
    "does not always rise": lambda p: ~pt.all(p["change"] >= 0),
    "falls": lambda p: p["change"] <= 0,
    "rises, then falls for a PhD": lambda p: [p["change"][:-1] >= 0, p["change"][-1] <= 0],
    "is the same for all": lambda p: pt.eq(p["change"], 0),
}
PRIOR_SDS = 0.5, 2.0


def build_vote_model(votes):
    with pm.Model() as model:
        log_odds = pm.Normal("log_odds", 0, pm.Data("prior_sd", 1.0), shape=len(votes))
        pm.Deterministic("change", pt.diff(log_odds))
        pm.Binomial("dole", votes["count"], logit_p=log_odds, observed=votes["sum"])
    return model


def plot_results(votes, tables, path):
    figure = plt.figure(figsize=(10, 5), layout="constrained")
    axes = figure.subplot_mosaic([["data", sd] for sd in tables], width_ratios=[2, 3])
    share = votes["sum"] / votes["count"]
    axes["data"].errorbar(
        votes.index, share, np.sqrt(share * (1 - share) / votes["count"]), fmt="o"
    )
    axes["data"].set(xlabel="level of education", ylabel="share for Dole, with standard error")
    for prior_sd, table in tables.items():
        plot_hypotheses(table, ax=axes[prior_sd]).set_title(f"prior sd {prior_sd:g}")
    figure.savefig(path, dpi=90)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="a reduced run")
    parser.add_argument("--output", default="orderings.png", help="where to save the picture")
    args = parser.parse_args()

    votes = anes96.load_pandas().data.groupby("educ")["vote"].agg(["sum", "count"]).astype(int)
    tables = {}
    with build_vote_model(votes):
        for prior_sd in PRIOR_SDS:
            pm.set_data({"prior_sd": prior_sd})
            error = 0.2 if args.quick else 0.05
            tables[prior_sd] = compare_hypotheses(HYPOTHESES, error=error, random_seed=1)
            print(f"With prior sd {prior_sd:g}, the share:\n{tables[prior_sd]}\n")
    plot_results(votes, tables, args.output)


if __name__ == "__main__":
    main()
