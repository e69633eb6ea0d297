"""Find the portfolios of ten firms that track General Motors, under caps and a signed sum.

Returns are the yearly changes of market value in Grunfeld's data, 1935 to 1954. No firm may have
over a quarter of the portfolio, and the oil firms together no less than the electrical ones.
"""

import argparse

import matplotlib.pyplot as plt
import numpy as np
import pymc as pm
from statsmodels.datasets import grunfeld

from pymc_geodesic import GeodesicWalk, constrain, plot_polytope, pressed_constraints, summary

CAP = 0.25
OIL, ELECTRICAL = ["Atlantic Refining", "Union Oil"], ["General Electric", "Westinghouse"]


def build_tracking_model(returns, target):
    firms = returns.columns
    with pm.Model(coords={"firm": firms}) as model:
        weight = pm.Dirichlet("weight", np.ones(len(firms)), dims="firm")
        oil = pm.Deterministic("oil", weight[firms.get_indexer(OIL)].sum())
        electrical = pm.Deterministic("electrical", weight[firms.get_indexer(ELECTRICAL)].sum())
        constrain("cap", weight <= CAP)
        constrain("sectors", oil - electrical >= 0)
        error = pm.HalfNormal("error", 0.5)
        pm.Normal("target", returns.to_numpy() @ weight, error, observed=target)
    return model


def plot_weights(idata, model, path):
    weight = idata.posterior["weight"]
    weight = weight.sortby(weight.mean(("chain", "draw")))
    low, middle, high = weight.quantile([0.05, 0.5, 0.95], ("chain", "draw"))
    figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.6), layout="constrained")
    left.errorbar(middle, weight["firm"].values, xerr=[middle - low, high - middle], fmt="o")
    left.axvline(CAP, color="0.2", linewidth=1)
    left.set(xlabel="weight, with 90% interval and cap", xlim=(0, None))
    plot_polytope(idata, model, x="oil", y="electrical", ax=right)
    figure.savefig(path, dpi=90)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="a reduced run")
    parser.add_argument("--output", default="portfolio.png", help="where to save the picture")
    args = parser.parse_args()

    values = grunfeld.load_pandas().data.pivot(index="year", columns="firm", values="value")
    returns = values.pct_change().dropna()
    target = returns.pop("General Motors")
    with build_tracking_model(returns, target) as model:
        idata = pm.sample(step=GeodesicWalk(), chains=2 if args.quick else 4, random_seed=1)
    print(summary(idata, model))
    print(pressed_constraints(idata, model).head(12))
    plot_weights(idata, model, args.output)


if __name__ == "__main__":
    main()
