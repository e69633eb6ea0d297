"""A multinomial probit for the choices of 210 travellers, with and without latent utilities."""

from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from statsmodels.datasets import modechoice

from pymc_geodesic import MultinomialProbit, constrain
from pymc_geodesic.common.arrays import Floats, Ints


def load_choices() -> tuple[Floats, Ints]:
    """Return the design matrices of air, train and bus relative to the car, and the choices."""
    data = modechoice.load_pandas().data
    choices = data["choice"].to_numpy().reshape(-1, 4).argmax(1)
    costs = (data[["gc", "ttme"]].to_numpy() / [100, 60]).reshape(-1, 4, 2)
    intercepts = np.broadcast_to(np.eye(3), (len(choices), 3, 3))
    return np.concatenate([intercepts, costs[:, :3] - costs[:, 3:]], axis=-1), choices


def build_marginal_probit() -> pm.Model:
    design, choices = load_choices()
    with pm.Model() as model:
        mean, chol = _add_priors(design)
        mean = pt.zeros((len(choices), 4))[:, :3].set(mean)
        MultinomialProbit("choice", mean, chol=pt.zeros((4, 4))[:3, :3].set(chol), observed=choices)
    return model


def build_latent_probit() -> pm.Model:
    design, choices = load_choices()
    with pm.Model() as model:
        mean, chol = _add_priors(design)
        latent = pm.MvNormal("z", mean, chol=chol, shape=(len(choices), 3))
        utility = pt.concatenate([latent, pt.zeros((len(choices), 1))], axis=1)
        rows = np.arange(len(choices))[:, None]
        others = np.array([np.delete(np.arange(4), choice) for choice in choices])
        constrain("choice", utility[rows, choices[:, None]] >= utility[rows, others])
    return model


def join_parameters(idata: Any) -> Floats:
    """Return the coefficients and the Cholesky factor, shaped (chain, draw, parameter)."""
    return np.dstack([idata.posterior[name].values for name in ("beta", "L")])


def _add_priors(design: Floats) -> tuple[Any, Any]:
    beta = pm.Normal("beta", 0, 2.5, shape=design.shape[-1])
    chol, _, _ = pm.LKJCholeskyCov("L", n=3, eta=2, sd_dist=pm.LogNormal.dist(0, 0.5, shape=3))
    return design @ beta, chol / chol[0, 0]
