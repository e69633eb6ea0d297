"""The recipes and the tutorial run as they are printed, and do what their pages say."""

import re

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pytest
from scipy.special import softmax

from tests.montecarlo import assert_converged, assert_mean
from tests.scripts import ROOT, extract_code

PREAMBLE, *SECTIONS = re.split(
    r"^## ", (ROOT / "docs" / "recipes.md").read_text("utf-8"), flags=re.MULTILINE
)
RECIPES = {section.partition("\n")[0]: section for section in SECTIONS}
GRID = np.linspace(0, 1, 1001)


def run_markdown(text):
    """Run the Python blocks of `text`, and return their variables."""
    variables = {}
    exec(extract_code(text), variables)
    return variables


def run_recipe(title):
    return run_markdown(PREAMBLE + RECIPES[title])


def get_converged_draws(variables, name):
    draws = variables["idata"].posterior[name].to_numpy()
    assert_converged(draws)
    return draws


def compute_min_derivative(variables, coefficients, order):
    """Return the minimum over all draws and the whole interval of a spline's derivative."""
    return (coefficients @ variables["basis"](GRID, nu=order).T).min()


def test_every_recipe_has_test():
    source = (ROOT / "tests" / "test_recipes.py").read_text("utf-8")
    assert [title for title in RECIPES if f'"{title}"' not in source] == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("title", "orders"),
    [("A monotone spline", [1]), ("A convex spline", [1, 2]), ("A monotone Gaussian process", [1])],
)
def test_shape_holds_on_whole_interval(title, orders):
    variables = run_recipe(title)
    coefficients = get_converged_draws(variables, "coefficients")
    for order in orders:
        assert compute_min_derivative(variables, coefficients, order) >= 0


@pytest.mark.slow
@pytest.mark.libraries
def test_bambi_spline_is_increasing_and_convex():
    variables = run_recipe("A monotone or convex spline in Bambi")
    get_converged_draws(variables, variables["term"])
    grid = variables["pd"].DataFrame({"x": GRID[::10]})
    prediction = variables["model"].predict(variables["idata"], data=grid, inplace=False)
    (curves,) = (
        group["mu"].to_numpy() for group in prediction.children.values() if "mu" in group.data_vars
    )
    assert curves.shape[-1] == len(grid)
    assert np.diff(curves).min() >= 0 and np.diff(curves, n=2).min() >= 0


def assert_weighted_mean(draws, proposals, log_likelihood):
    """Compare `draws` with importance sampling from `proposals`, which are draws of the prior."""
    weights = softmax(log_likelihood)
    expected = weights @ proposals
    assert_mean(draws, expected, np.sqrt(weights**2 @ (proposals - expected) ** 2))


@pytest.mark.slow
def test_correlation_matrix_matches_importance_sampling():
    variables = run_recipe("A correlation matrix with zeros")
    proposals = np.random.default_rng(1).uniform(-1, 1, size=(200_000, 3))
    upper = np.zeros((len(proposals), 4, 4))
    upper[:, [0, 1, 2], [1, 2, 3]] = proposals
    eigenvalues, eigenvectors = np.linalg.eigh(np.eye(4) + upper + upper.mT)
    is_valid = eigenvalues[:, 0] > 0
    squares = (variables["measurements"] @ eigenvectors[is_valid]) ** 2
    variances = eigenvalues[is_valid, None]
    log_likelihood = -(squares / variances + np.log(variances)).sum(axis=(1, 2)) / 2
    assert_weighted_mean(get_converged_draws(variables, "r"), proposals[is_valid], log_likelihood)


@pytest.mark.slow
def test_unit_vector_matches_importance_sampling():
    variables = run_recipe("A unit vector")
    proposals = abs(np.random.default_rng(1).normal(size=(400_000, 3)))
    proposals /= np.linalg.norm(proposals, axis=1, keepdims=True)
    residuals = proposals @ variables["X"].T - variables["response"]
    draws = get_converged_draws(variables, "direction")
    assert_weighted_mean(draws, proposals, -(residuals**2).sum(axis=1) / 2)


@pytest.mark.slow
def test_var_is_stationary_with_signs():
    variables = run_recipe("A sign-restricted VAR")
    radii = abs(np.linalg.eigvals(get_converged_draws(variables, "lag"))).max(axis=-1)
    assert 0.99 < radii.max() < 1, "the constraint must hold, and be active"
    assert (np.sign(get_converged_draws(variables, "impact")) == [[1, -1], [1, 1]]).all()


@pytest.mark.slow
@pytest.mark.libraries
def test_media_mix_baseline_is_non_negative():
    variables = run_recipe("A non-negative baseline in a media mix")
    get_converged_draws(variables, "intercept_contribution")
    posterior = variables["idata"].posterior
    baseline = posterior["intercept_contribution"] + posterior["control_contribution"].sum(
        "control"
    )
    lowest = baseline.min("date")
    assert 0 <= lowest.min() < 0.1 * lowest.std(), "the constraint must hold, and be active"


def test_design_is_uniform():
    design = run_recipe("A uniform design as a DataFrame")["design"]
    assert design.shape == (200, 3) and list(design) == ["flour", "sugar", "butter"]
    np.testing.assert_allclose(design.sum(axis=1), 1)
    assert (design["sugar"] <= design["flour"]).all() and design.max(axis=None) <= 0.6
    # Exchanging flour and sugar gives the other half of a set that is symmetric in all three.
    assert_mean(design[["butter"]].to_numpy()[None], 1 / 3)


def test_fluxes_are_balanced():
    variables = run_recipe("Fluxes as a DataFrame")
    from cobra.util import create_stoichiometric_matrix

    fluxes = variables["fluxes"]
    stoichiometry = create_stoichiometric_matrix(variables["network"], "DataFrame")
    assert len(fluxes) == 4000 and list(fluxes) == list(stoichiometry)
    np.testing.assert_allclose(fluxes @ stoichiometry.T, 0, atol=1e-8)


@pytest.mark.slow
def test_tutorial_statements_hold(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plt.switch_backend("agg")
    variables = run_markdown((ROOT / "docs" / "tutorial.md").read_text("utf-8"))
    plt.close("all")
    nuts, idata, model = variables["nuts"], variables["idata"], variables["named_model"]
    assert nuts.sample_stats["diverging"].mean() > 0.9 and az.rhat(nuts)["curve"].max() > 1.1
    assert not idata.sample_stats["diverging"].any()
    assert_converged(idata.posterior["curve"], min_ess=1000)

    status = variables["pressed_constraints"](idata, model)["status"]
    assert (status.filter(like="concave") == "pressed").mean() > 0.5
    assert status["increasing[0]"] == status["increasing[1]"] == "clear"

    comparison = variables["comparison"]
    assert not comparison.loc["NUTS", "converged"]
    assert comparison.loc["NUTS, unconstrained", "walk_speedup"] > 0
