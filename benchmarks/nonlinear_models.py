"""Models with nonlinear constraints. ``is_linear`` fixes the hyperparameters in the constraints."""

from functools import partial

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from pymc_geodesic import constrain


def _simulate_sigmoid_data() -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    # Advance the generator past the hierarchy's data.
    _simulate_curves(rng, 6)
    x = np.sort(rng.uniform(-1, 1, 60))
    return x, np.tanh(4 * x) + 0.3 * rng.normal(size=60)


def _simulate_curves(rng: np.random.Generator, group_count: int) -> np.ndarray:
    effects, noise = rng.normal(size=(2, group_count, 6))
    return np.linspace(0, 1.5, 6) ** 2 / 1.5 + 0.15 * effects + 0.35 * noise


def build_hierarchy(group_count: int, slope: float, is_linear: bool) -> pm.Model:
    """Build a monotone hierarchy. With a large ``slope``, its constraints are seldom active."""
    y = _simulate_curves(np.random.default_rng(0), group_count) + slope * np.arange(6)
    with pm.Model() as model:
        mu, tau = pm.Normal("mu", slope * np.arange(6)), pm.HalfNormal("tau", 0.5)
        z = pm.Normal("z", shape=y.shape)
        constrain("rising", pt.diff(mu + (0.15 if is_linear else tau) * z) >= 0)
        pm.Normal("y", mu + tau * z, 0.35, observed=y)
    return model


def build_hsgp(is_linear: bool) -> pm.Model:
    """Build a Matérn 5/2 process in a basis of 20 sines that increases over 31 points."""
    (x, y), frequency = _simulate_sigmoid_data(), np.arange(1, 21) * np.pi / 5

    def evaluate_basis(x: np.ndarray) -> np.ndarray:
        return np.sin(frequency * (x[:, None] + 2.5)) / np.sqrt(2.5)

    def compute_scales(length: float, amplitude: float) -> np.ndarray:
        rate = 5**0.5 / length
        return amplitude * (16 / 3 * rate**5 / (rate**2 + frequency**2) ** 3) ** 0.5

    with pm.Model() as model:
        scales = compute_scales(pm.LogNormal("length", -0.3, 0.5), pm.HalfNormal("amplitude"))
        z, differences = (
            pm.Normal("z", shape=20),
            np.diff(evaluate_basis(np.linspace(-1, 1, 31)), axis=0),
        )
        constrain(
            "rising", differences @ ((compute_scales(1, 1) if is_linear else scales) * z) >= 0
        )
        pm.Normal("y", evaluate_basis(x) @ (scales * z), pm.HalfNormal("noise"), observed=y)
    return model


MODELS = {
    "hierarchy6": ("Monotone hierarchy, 6 groups", partial(build_hierarchy, 6, 0.0)),
    "hierarchy20": ("The same, 20 groups", partial(build_hierarchy, 20, 0.0)),
    "hierarchy200": ("The same, 200 groups", partial(build_hierarchy, 200, 0.0)),
    "steeper": ("6 groups, steeper: constraints near", partial(build_hierarchy, 6, 0.6)),
    "steep": ("6 groups, steep: constraints far", partial(build_hierarchy, 6, 1.5)),
    "hsgp": ("Monotone HSGP", build_hsgp),
}
