"""Fit the vote for Dole in Bambi, with a curve that rises with income and an ordered factor.

The data are 944 voters of the American National Election Study of 1996.
"""

import argparse

import bambi as bmb
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytensor.tensor as pt
from statsmodels.datasets import anes96

from pymc_geodesic import constrain, pressed_constraints

SPLINE = "bs(income, df=6)"
LEANINGS = ["left", "centre", "right"]


def load_voters():
    data = anes96.load_pandas().data
    leaning = pd.cut(data["selfLR"], [0, 3, 4, 7], labels=LEANINGS)
    return data.assign(leaning=leaning, educ=data["educ"].astype(int).astype(str))


def build_vote_model(data, is_constrained):
    priors = {
        SPLINE: bmb.Prior("Normal", mu=0, sigma=1),
        "leaning": bmb.Prior("Normal", mu=0, sigma=3),
    }
    formula = f"vote ~ {SPLINE} + leaning + (1 | educ)"
    model = bmb.Model(formula, data, family="bernoulli", priors=priors)
    if is_constrained:
        # The first basis function and the first level are left out, so they are fixed at zero.
        constrain("rising", lambda p: [p[SPLINE][0] >= 0, pt.diff(p[SPLINE]) >= 0], model=model)
        constrain(
            "order", lambda p: [p["leaning"][0] >= 0, pt.diff(p["leaning"]) >= 0], model=model
        )
    return model


def plot_curves(model, idata, axes):
    incomes = np.linspace(1, 24, 47)
    for leaning in LEANINGS:
        grid = pd.DataFrame({"income": incomes, "leaning": leaning, "educ": "3"})
        probability = model.predict(idata, data=grid, inplace=False).posterior["p"]
        low, middle, high = probability.quantile([0.05, 0.5, 0.95], ("chain", "draw"))
        axes.plot(incomes, middle, label=leaning)
        axes.fill_between(incomes, low, high, alpha=0.25)
    axes.set(xlabel="band of income", ylim=(0, 1))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="a reduced run")
    parser.add_argument("--output", default="bambi_votes.png", help="where to save the picture")
    args = parser.parse_args()

    figure, panels = plt.subplots(1, 2, figsize=(9, 3.6), sharey=True, layout="constrained")
    for is_constrained, axes in enumerate(panels):
        model = build_vote_model(load_voters(), is_constrained)
        idata = model.fit(300 if args.quick else 1000, target_accept=0.9, random_seed=1)
        plot_curves(model, idata, axes)
        axes.set_title("rising with income" if is_constrained else "no constraints")
    print(pressed_constraints(idata, model))
    panels[0].set_ylabel("chance of a vote for Dole, with 90% band")
    panels[0].legend(loc="upper left", ncols=3, frameon=False)
    figure.savefig(args.output, dpi=90)


if __name__ == "__main__":
    main()
