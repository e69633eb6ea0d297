"""Bound the return on spend in a media mix model of pymc-marketing.

The data are simulated. Television and search are bought together, so sales alone cannot identify
their effects. A range for the return on search, as from an experiment, narrows both.
"""

import argparse

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from pymc_marketing.mmm import MMM, GeometricAdstock, LogisticSaturation

from pymc_geodesic import constrain, pressed_constraints

CHANNELS = ["television", "search"]
SEARCH_RANGE = 0.8, 1.3


def simulate_data(weeks=78):
    rng = np.random.default_rng(0)
    budget = rng.gamma(3, 1 / 3, (weeks, 1))
    spend = pd.DataFrame(budget * [60, 40] * rng.lognormal(0, 0.08, (weeks, 2)), columns=CHANNELS)
    effects = [250, 80] * np.tanh(spend / [120, 70])
    sales = (300 + effects.sum(axis=1) + rng.normal(0, 20, weeks)).rename("sales")
    dates = pd.date_range("2025-01-06", periods=weeks, freq="W-MON")
    return spend.assign(date=dates), sales, effects.sum() / spend.sum()


def bound_search_return(p):
    sales = p["channel_contribution"].sum("date") * p["target_scale"]
    search = (sales / p["channel_data"].sum("date")).isel(channel=CHANNELS.index("search"))
    return [search >= SEARCH_RANGE[0], search <= SEARCH_RANGE[1]]


def build_mmm(spend, sales):
    mmm = MMM(
        date_column="date",
        channel_columns=CHANNELS,
        target_column="sales",
        adstock=GeometricAdstock(l_max=4),
        saturation=LogisticSaturation(),
    )
    mmm.build_model(spend, sales)
    return mmm


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="a reduced run")
    parser.add_argument("--output", default="media_mix.png", help="where to save the picture")
    args = parser.parse_args()

    spend, sales, truth = simulate_data()
    figure, panels = plt.subplots(1, 2, figsize=(9, 3.4), layout="constrained")
    for label in ("sales alone", "with the range"):
        mmm = build_mmm(spend, sales)
        if label == "with the range":
            constrain("search_return", bound_search_return, model=mmm)
        idata = mmm.fit(spend, sales, draws=300 if args.quick else 1000, random_seed=1)
        returns = idata.posterior["channel_contribution"].sum("date") * sales.max()
        for channel, axes in zip(CHANNELS, panels, strict=True):
            draws = returns.sel(channel=channel).values.ravel() / spend[channel].sum()
            axes.hist(draws, 30, density=True, alpha=0.6, label=label)
    print(pressed_constraints(idata, mmm))
    for channel, axes in zip(CHANNELS, panels, strict=True):
        axes.axvline(truth[channel], color="0.2", label="truth")
        axes.set(xlabel=f"return on spend: {channel}", yticks=[])
    panels[0].legend(frameon=False)
    figure.savefig(args.output, dpi=90)


if __name__ == "__main__":
    main()
