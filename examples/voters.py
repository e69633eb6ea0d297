"""Fill in a table of votes by party identification, from its margins and a small poll.

Both margins of the 944 voters in the 1996 American National Election Study count as known, the
cells as unknown. A poll of 60 of them, and the fact that Dole's share rises from Democrats to
Republicans, inform the cells. The study's own cells show how well that works.
"""

import argparse

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from statsmodels.datasets import anes96

from pymc_geodesic import GeodesicWalk, constrain, pressed_constraints, summary

PARTIES = ["strong D", "weak D", "leans D", "independent", "leans R", "weak R", "strong R"]
CANDIDATES = ["Clinton", "Dole"]


def count_votes(voters):
    table = pd.crosstab(voters["PID"], voters["vote"])
    return table.reindex(index=range(7), columns=range(2), fill_value=0).to_numpy()


def build_table_model(by_party, by_candidate, poll):
    with pm.Model(coords={"party": PARTIES, "candidate": CANDIDATES}) as model:
        cells = pm.HalfFlat("cells", dims=("party", "candidate"))
        # One of these nine equalities follows from the others, which does no harm.
        constrain("margins", pt.eq(cells.sum(1), by_party), pt.eq(cells.sum(0), by_candidate))
        dole = pm.Deterministic("dole", cells[:, 1] / by_party, dims="party")
        constrain("rising", pt.diff(dole) >= 0)
        pm.Binomial("poll", poll.sum(1), dole, observed=poll[:, 1])
    return model


def plot_shares(idata, table, poll, path):
    low, middle, high = idata.posterior["dole"].quantile([0.05, 0.5, 0.95], ("chain", "draw"))
    figure, axis = plt.subplots(figsize=(7, 3.4), layout="constrained")
    errors = [middle - low, high - middle]
    axis.errorbar(PARTIES, middle, errors, fmt="o", capsize=4, label="posterior, 90% interval")
    axis.plot(poll[:, 1] / np.maximum(poll.sum(1), 1), "x", color="0.4", label="poll of 60 alone")
    axis.plot(table[:, 1] / table.sum(1), "_", markersize=24, color="C1", label="all 944 voters")
    axis.set(xlabel="party identification", ylabel="share for Dole")
    axis.legend()
    figure.savefig(path, dpi=90)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="a reduced run")
    parser.add_argument("--output", default="voters.png", help="where to save the picture")
    args = parser.parse_args()

    voters = anes96.load_pandas().data
    table, poll = count_votes(voters), count_votes(voters.sample(60, random_state=0))
    with build_table_model(table.sum(1), table.sum(0), poll):
        idata = pm.sample(step=GeodesicWalk(), chains=2 if args.quick else 4, random_seed=1)
        print(summary(idata, var_names="cells"))
        print(pressed_constraints(idata).head())
    plot_shares(idata, table, poll, args.output)


if __name__ == "__main__":
    main()
