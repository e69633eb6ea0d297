"""Fit a multinomial probit to the modes that 210 travellers chose, and compare two covariances.

Each went by air, train, bus or car, between Sydney, Canberra and Melbourne in 1987. Drivers were
undersampled, so the shares are those of the sample and not of all travellers.
"""

import argparse

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pymc as pm
import pytensor.tensor as pt
from statsmodels.datasets import modechoice

from pymc_geodesic import GeodesicWalk, MultinomialProbit

MODES = ["air", "train", "bus", "car"]
EXTRA_WAITS = np.arange(-30, 31, 10)
"""In minutes, at the airport."""


def build_model(attributes, choices, is_correlated):
    """``attributes`` holds the cost and the waiting time of each mode, for each traveller."""
    with pm.Model(coords={"mode": MODES[:3], "attribute": ["cost", "wait"]}) as model:
        intercept = pm.Normal("intercept", 0, 2.5, dims="mode")
        slope = pm.Normal("slope", 0, 2.5, dims="attribute")
        mean = pt.concatenate([intercept, [0.0]]) + pm.Data("attributes", attributes) @ slope
        if is_correlated:
            # The car is the reference, and the scale of air's utility is fixed at 1.
            sd = pm.LogNormal.dist(0, 0.5, shape=3)
            factor, _, _ = pm.LKJCholeskyCov("L", n=3, eta=2, sd_dist=sd)
            chol = pt.zeros((4, 4))[:3, :3].set(factor / factor[0, 0])
        else:
            chol = np.eye(4) / np.sqrt(2)
        MultinomialProbit("choice", mean, chol=chol, observed=choices, shape=mean.shape[0])
    return model


def predict_shares(model, idata, attributes):
    """Return each mode's share for each extra wait, shaped (draw, wait, mode)."""
    scenarios = np.tile(attributes, (len(EXTRA_WAITS), 1, 1, 1))
    scenarios[:, :, 0, 1] = np.maximum(scenarios[:, :, 0, 1] + EXTRA_WAITS[:, None] / 60, 0)
    pm.set_data({"attributes": np.concatenate(scenarios)}, model)
    predicted = pm.sample_posterior_predictive(
        idata, model, predictions=True, random_seed=1, progressbar=False
    )
    choices = predicted.predictions["choice"].values.reshape(-1, *scenarios.shape[:2])
    return np.eye(len(MODES))[choices].mean(axis=2)


def plot_results(shares, choices, estimates, path):
    figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3.8), layout="constrained")
    low, middle, high = np.quantile(shares, [0.05, 0.5, 0.95], axis=0)
    for index, mode in enumerate(MODES):
        colour = f"C{index}"
        left.fill_between(EXTRA_WAITS, low[:, index], high[:, index], fc=colour, alpha=0.2)
        left.plot(EXTRA_WAITS, middle[:, index], color=colour, label=mode)
        left.scatter(0, np.mean(choices == index), color=colour, edgecolor="black", zorder=3)
        pairs = [np.exp(loo.elpd_i.values[choices == index]) for loo in estimates.values()]
        right.scatter(*pairs, s=12, color=colour, alpha=0.7)
    left.set(
        title="Predicted shares, with 90% bands (dots: observed)",
        xlabel="change in the wait at the airport, minutes",
        ylabel="share of travellers",
    )
    left.legend(frameon=False, ncols=4)
    right.axline((0, 0), slope=1, color="0.6", linewidth=1)
    x_label, y_label = (f"{name} utilities: elpd {loo.elpd:.1f}" for name, loo in estimates.items())
    right.set(title="Leave-one-out probability of each choice", xlabel=x_label, ylabel=y_label)
    figure.savefig(path, dpi=90)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="a reduced run")
    parser.add_argument("--output", default="travel_modes.png", help="where to save the picture")
    args = parser.parse_args()

    data = modechoice.load_pandas().data
    choices = data["choice"].to_numpy().reshape(-1, 4).argmax(axis=1)
    attributes = (data[["gc", "ttme"]].to_numpy() / [100, 60]).reshape(-1, 4, 2)
    draws, tune, chains = (100, 100, 1) if args.quick else (400, 300, 2)
    estimates = {}
    for name in ("independent", "correlated"):
        with build_model(attributes, choices, name == "correlated") as model:
            idata = pm.sample(
                draws, tune=tune, chains=chains, step=GeodesicWalk(), cores=1, random_seed=1
            )
            pm.compute_log_likelihood(idata, progressbar=False)
        estimates[name] = az.loo(idata, pointwise=True)
    print(az.summary(idata, var_names=["intercept", "slope"]))
    print(az.compare(estimates))
    plot_results(predict_shares(model, idata, attributes), choices, estimates, args.output)


if __name__ == "__main__":
    main()
