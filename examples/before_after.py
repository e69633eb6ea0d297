"""Sample a model whose constraints are Potentials by adding only `step=GeodesicWalk()`.

The share for Dole in the 1996 American National Election Study is taken to rise over 24 bands of
income. The constraints do not appear in the gradient, so the trajectories of NUTS violate them.
"""

import argparse

import matplotlib.pyplot as plt
import numpy as np
import pymc as pm
import pytensor.tensor as pt
from statsmodels.datasets import anes96

from pymc_geodesic import GeodesicWalk, summary


def build_model(voters):
    votes = voters.groupby(voters["income"].astype(int))["vote"]
    with pm.Model(coords={"income": votes.size().index}) as model:
        start = np.linspace(-1.5, 0.5, votes.ngroups)
        log_odds = pm.Normal("log_odds", 0, 1.5, dims="income", initval=start)
        pm.Potential("rising", pt.switch(pt.all(pt.diff(log_odds) >= 0), 0, -np.inf))
        pm.Binomial("dole", votes.size().to_numpy(), logit_p=log_odds, observed=votes.sum())
    return model


def describe_convergence(idata, model):
    table, diverging = summary(idata, model), idata.sample_stats["diverging"].values
    return (
        f"{diverging.mean():.0%} divergent, R-hat {table['r_hat'].max():.2f}, "
        f"bulk ESS {table['ess_bulk'].min():,.0f}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="a reduced run")
    parser.add_argument("--output", default="before_after.png", help="where to save the picture")
    args = parser.parse_args()
    budget = {"draws": 200, "tune": 200, "chains": 2} if args.quick else {"chains": 4}

    with build_model(anes96.load_pandas().data) as model:
        # Jitter would make the initial point infeasible, so NUTS runs without it.
        before = pm.sample(nuts_sampler="pymc", init="adapt_diag", random_seed=1, **budget)
        after = pm.sample(step=GeodesicWalk(), random_seed=1, **budget)

    figure, axes = plt.subplots(1, 2, figsize=(9, 3.4), sharey=True, layout="constrained")
    for axis, name, idata in zip(axes, ["NUTS", "GeodesicWalk"], [before, after], strict=True):
        description = describe_convergence(idata, model)
        print(f"{name}: {description}")
        axis.plot(idata.posterior["log_odds"].sel(income=12).T, linewidth=0.5, alpha=0.7)
        axis.set(title=f"{name}\n{description}", xlabel="draw")
    axes[0].set_ylabel("log odds for Dole in band 12")
    figure.savefig(args.output, dpi=90)


if __name__ == "__main__":
    main()
