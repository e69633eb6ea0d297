"""Fit an increasing, concave curve to Engel's data on income and spending on food."""

import argparse

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from statsmodels.datasets import engel

from pymc_geodesic import GeodesicWalk, constrain

KNOTS = np.array([350, 500, 650, 800, 1000, 1250, 1500, 2000, 2500, 3500, 5000])


def build_engel_model(households):
    income = households["income"].to_numpy()
    # The curve is linear between knots: `weights @ curve` is its value at each income.
    weights = np.transpose([np.interp(income, KNOTS, unit) for unit in np.eye(len(KNOTS))])
    with pm.Model(coords={"income": KNOTS}) as model:
        curve = pm.Normal("curve", 1000, 1000, dims="income")
        slope = pt.diff(curve) / np.diff(KNOTS)
        constrain("increasing", slope >= 0)
        constrain("concave", pt.diff(slope) <= 0)
        noise = pm.HalfNormal("noise", 0.5)
        pm.Normal("food", weights @ curve, noise * income, observed=households["foodexp"])
    return model


def plot_curve(households, idata, path):
    curves = np.concatenate(idata.posterior["curve"].values)
    figure, axis = plt.subplots(figsize=(7, 3.4), layout="constrained")
    axis.plot("income", "foodexp", ".", data=households, color="0.5", label="households")
    lines = axis.plot(KNOTS, curves[:: len(curves) // 80].T, color="C0", alpha=0.25, linewidth=0.8)
    lines[0].set_label("posterior draws, each increasing and concave")
    axis.set(xlabel="income (Belgian francs a year)", ylabel="spending on food")
    axis.legend(loc="lower right")
    figure.savefig(path, dpi=90)
    print(f"Saved {path}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a reduced run")
    parser.add_argument("--output", default="quickstart.png", help="where to save the picture")
    args = parser.parse_args()

    households = engel.load_pandas().data
    with build_engel_model(households):
        chains = 2 if args.quick else 4
        idata = pm.sample(step=GeodesicWalk(), chains=chains, random_seed=1)
    with pd.option_context("display.max_columns", None, "display.width", 100):
        print(az.summary(idata))
    print("Divergences:", int(idata.sample_stats["diverging"].sum()))
    plot_curve(households, idata, args.output)


if __name__ == "__main__":
    main()
