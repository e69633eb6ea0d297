"""Infer the 95 fluxes of E. coli's core metabolism from measurements of five.

The network is cobra's `textbook` model. The measurements are simulated: one uniform draw from
its polytope is taken as the true flux, and noise is added.
"""

import argparse

import cobra
import matplotlib.pyplot as plt
import numpy as np
import pymc as pm

from pymc_geodesic import GeodesicWalk, Polytope, PolytopeUniform, plot_polytope, summary

ERRORS = {"EX_glc__D_e": 0.1, "EX_o2_e": 0.5, "EX_co2_e": 0.5, "EX_ac_e": 0.1, "EX_etoh_e": 0.1}


def build_flux_model(polytope, measured):
    columns = [polytope.names.index(reaction) for reaction in measured.index]
    with pm.Model() as model:
        flux = PolytopeUniform("flux", polytope, dims="reaction")
        pm.Normal("measured", flux[columns], list(ERRORS.values()), observed=measured)
    return model


def plot_fluxes(idata, model, uniform, truth, path):
    figure, axes = plt.subplots(1, 2, figsize=(9, 3.6), layout="constrained")
    panels = {"Measured": ("EX_o2_e", "EX_co2_e"), "Not measured": ("CYTBD", "CS")}
    for axis, (title, (x, y)) in zip(axes, panels.items(), strict=True):
        plot_polytope(idata, model, x=f"flux[{x}]", y=f"flux[{y}]", ax=axis)
        axis.plot(x, y, ".", data=uniform, color="0.65", markersize=2, zorder=1, label="prior")
        axis.plot(truth[x], truth[y], "+", color="C1", markersize=10, label="truth")
        axis.set_title(title)
    axes[0].legend()
    figure.savefig(path, dpi=90)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="a reduced run")
    parser.add_argument("--output", default="fluxes.png", help="where to save the picture")
    args = parser.parse_args()

    polytope = Polytope.from_cobra(cobra.io.load_model("textbook"))
    print(polytope)
    uniform = polytope.sample(chains=1, random_seed=0).posterior["x"][0].to_pandas()
    truth = uniform.iloc[-1]
    measured = truth[list(ERRORS)] + np.random.default_rng(0).normal(0, list(ERRORS.values()))
    with build_flux_model(polytope, measured) as model:
        idata = pm.sample(step=GeodesicWalk(), chains=2 if args.quick else 4, random_seed=1)
    table = summary(idata, model)
    print(table.head(12))
    print(table["status"].value_counts())
    plot_fluxes(idata, model, uniform, truth, args.output)


if __name__ == "__main__":
    main()
