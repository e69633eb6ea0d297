"""Laplace and Pathfinder, from pymc-extras."""

import pytest

from pymc_geodesic import unconstrain
from tests.tools.regression import assert_approximates, build_regression

pytestmark = pytest.mark.libraries

METHODS = {
    "laplace": {"draws": 4000},
    "exact Hessian": {"draws": 4000, "optimize_method": "trust-ncg"},
    "pathfinder": {"num_draws": 2000},
}


def fit_approximation(name, model):
    import pymc_extras as pmx

    method = "pathfinder" if name == "pathfinder" else "laplace"
    return pmx.fit(method=method, model=model, random_seed=1, progressbar=False, **METHODS[name])


@pytest.mark.parametrize("equality", [False, True])
@pytest.mark.parametrize("name", METHODS)
def test_approximation_fits_unconstrained_model(name, equality):
    posterior = fit_approximation(name, unconstrain(build_regression(equality))).posterior
    assert list(posterior["b"].coords["term"]) == ["a", "b", "c"]
    assert_approximates(posterior["b"].values, equality)


@pytest.mark.parametrize("name", METHODS)
def test_approximation_rejects_constrained_model(name):
    with pytest.raises(ValueError, match="unconstrain"):
        fit_approximation(name, build_regression())


def test_gradient_free_optimizer_rejects_constrained_model():
    import pymc_extras as pmx

    with pytest.raises(ValueError, match=r"pymc_geodesic\.find_MAP"):
        pmx.find_MAP(method="nelder-mead", model=build_regression())
