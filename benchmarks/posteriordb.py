"""Eight posteriors of posteriordb (Magnusson et al.), none with constraints, written for PyMC."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt

from benchmarks.moments import Moments
from benchmarks.posteriors import ModelPosterior

Data = dict[str, Any]


def load_posterior(directory: Path, name: str) -> ModelPosterior:
    _, file, build = MODELS[name]
    stored = json.loads((directory / f"{file}.json").read_text())
    model = build(
        {key: np.array(v) if isinstance(v, list) else v for key, v in stored["data"].items()}
    )
    posterior = ModelPosterior(model, model.free_RVs + model.deterministics)
    posterior.reference = stored["reference"] and _read_moments(
        stored["reference"], posterior.labels
    )
    return posterior


def _read_moments(reference: dict[str, dict[str, float]], labels: list[str]) -> Moments:
    """Read the means of ``labels`` only, since the files give no error for a standard deviation."""
    mean, error = (
        np.array([reference.get(label, {}).get(key, np.nan) for label in labels])
        for key in ("mean", "mcse_mean")
    )
    unknown = np.full(len(labels), np.nan)
    return Moments(np.array([mean, unknown]), np.array([error, unknown]))


def _scan_recurrence(
    step: Callable[..., Any], sequence: Any, initial: Any, *parameters: Any
) -> Any:
    return pytensor.scan(
        step,
        sequences=[sequence],
        outputs_info=[initial],
        non_sequences=list(parameters),
        return_updates=False,
    )


def build_garch(data: Data) -> pm.Model:
    y, initial = data["y"], pt.as_tensor(np.float64(data["sigma1"] ** 2))
    with pm.Model() as model:
        mu, alpha0 = pm.Flat("mu"), pm.HalfFlat("alpha0")
        alpha1 = pm.Uniform("alpha1", 0, 1)
        beta1 = pm.Uniform("beta1", 0, 1 - alpha1)
        pm.Potential("flat_on_triangle", pt.log1p(-alpha1))
        later = _scan_recurrence(
            lambda shock, v, b: shock + b * v, alpha0 + alpha1 * (y[:-1] - mu) ** 2, initial, beta1
        )
        pm.Normal("y", mu, pt.sqrt(pt.concatenate([initial[None], later])), observed=y)
    return model


def build_eight_schools(data: Data) -> pm.Model:
    with pm.Model() as model:
        mu, tau = pm.Normal("mu", 0, 5), pm.HalfCauchy("tau", 5)
        theta = pm.Deterministic("theta", mu + tau * pm.Normal("z", shape=data["J"]))
        pm.Normal("y", theta, data["sigma"], observed=data["y"])
    return model


def build_arma(data: Data) -> pm.Model:
    y = data["y"]
    with pm.Model() as model:
        mu, phi, theta = pm.Normal("mu", 0, 10), pm.Normal("phi", 0, 2), pm.Normal("theta", 0, 2)
        sigma = pm.HalfCauchy("sigma", 2.5)
        residuals = y - mu - phi * pt.concatenate([mu[None], y[:-1]])
        errors = _scan_recurrence(
            lambda u, e, t: u - t * e, residuals, pt.zeros((), "float64"), theta
        )
        pm.Potential("y", pm.logp(pm.Normal.dist(0, sigma), errors))
    return model


def build_kilpisjarvi(data: Data) -> pm.Model:
    with pm.Model() as model:
        alpha = pm.Normal("alpha", data["pmualpha"], data["psalpha"])
        beta = pm.Normal("beta", data["pmubeta"], data["psbeta"])
        pm.Normal("y", alpha + beta * data["x"], pm.HalfFlat("sigma"), observed=data["y"])
    return model


def build_gp_poisson(data: Data) -> pm.Model:
    squared = np.subtract.outer(data["x"], data["x"]) ** 2.0
    with pm.Model() as model:
        rho, alpha = pm.Gamma("rho", 25, 4), pm.HalfNormal("alpha", 2)
        covariance = alpha**2 * pt.exp(-squared / (2 * rho**2)) + 1e-10 * np.eye(data["N"])
        f = pm.Deterministic("f", pt.linalg.cholesky(covariance) @ pm.Normal("z", shape=data["N"]))
        pm.Poisson("k", pt.exp(f), observed=data["k"])
    return model


def build_blr(data: Data) -> pm.Model:
    with pm.Model() as model:
        mean = data["X"] @ pm.Normal("beta", 0, 10, shape=data["D"])
        pm.Normal("y", mean, pm.HalfNormal("sigma", 10), observed=data["y"])
    return model


def build_accel_gp(data: Data) -> pm.Model:
    def add_gp_term(tag: str) -> Any:
        size = pm.HalfStudentT(f"sdgp_{tag}", nu=3, sigma=36)
        scale = pm.InverseGamma(f"lscale_{tag}", 1.124909, 0.0177)
        frequency = data[f"slambda_{tag}"][:, 0]
        root = size * pt.sqrt(np.sqrt(2 * np.pi) * scale) * pt.exp(-((scale * frequency) ** 2) / 4)
        return data[f"Xgp_{tag}"] @ (root * pm.Normal(f"zgp_{tag}", shape=len(frequency)))

    with pm.Model() as model:
        mean = pm.StudentT("Intercept", nu=3, mu=-13, sigma=36) + add_gp_term("1")
        log_noise = pm.StudentT("Intercept_sigma", nu=3, mu=0, sigma=10) + add_gp_term("sigma_1")
        pm.Normal("y", mean, pt.exp(log_noise), observed=data["Y"])
    return model


def build_radon(data: Data) -> pm.Model:
    def add_county_effects(tag: str) -> Any:
        offsets = pm.HalfNormal(f"sigma_{tag}") * pm.Normal(f"{tag}_raw", shape=data["J"])
        return (pm.Normal(f"mu_{tag}", 0, 10) + offsets)[data["county_idx"] - 1]

    with pm.Model() as model:
        mean = add_county_effects("alpha") + add_county_effects("beta") * data["floor_measure"]
        pm.Normal("y", mean, pm.HalfNormal("sigma_y"), observed=data["log_radon"])
    return model


MODELS = {
    "garch": ("garch11 (4)", "garch-garch11", build_garch),
    "schools": (
        "eight schools (10)",
        "eight_schools-eight_schools_noncentered",
        build_eight_schools,
    ),
    "arma": ("arma11 (4)", "arma-arma11", build_arma),
    "kilpisjarvi": ("kilpisjarvi (3)", "kilpisjarvi_mod-kilpisjarvi", build_kilpisjarvi),
    "gp_pois": ("gp_pois_regr (13)", "gp_pois_regr-gp_pois_regr", build_gp_poisson),
    "blr": ("sblrc (6)", "sblrc-blr", build_blr),
    "accel_gp": ("accel_gp (66)", "mcycle_gp-accel_gp", build_accel_gp),
    "radon": ("radon (175)", "radon_mn-radon_variable_intercept_slope_noncentered", build_radon),
}
"""Each posterior's title, file name and model builder."""
