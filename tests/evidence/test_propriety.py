"""An equality in a hierarchy raises an error if, and only if, it makes the prior improper."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest

from pymc_geodesic import constrain, log_bayes_factor
from pymc_geodesic.evidence.propriety import require_proper_conditioning
from tests.model.oracles import sample_chains

pytestmark = pytest.mark.slow


def build_hierarchy(make_scale, equal_count):
    with pm.Model() as model:
        x = pm.Normal("x", pm.Normal("mu"), make_scale(), shape=4)
        constrain("equal", pt.eq(pt.diff(x[:equal_count]), 0))
    return model


def test_bayes_factor_names_improper_scale():
    with build_hierarchy(lambda: pm.HalfNormal("tau"), 2) as model:
        pm.Normal("y", model["x"], 0.1, observed=[0, 0, 2, -2])
    with pytest.raises(ValueError, match=r"improper.*as 'tau' goes to 0"):
        log_bayes_factor(sample_chains(model, 500), model, progressbar=False)


@pytest.mark.parametrize(
    ("make_scale", "equal_count"),
    [
        (lambda: pm.Gamma("tau", 2, 2), 3),
        (lambda: pm.Uniform("tau", 0, 5, shape=2)[[0, 0, 1, 1]], 2),
    ],
)
def test_non_integrable_scale_raises(make_scale, equal_count):
    with pytest.raises(ValueError, match="improper"):
        require_proper_conditioning(
            build_hierarchy(make_scale, equal_count), np.random.default_rng(0)
        )


@pytest.mark.parametrize(
    "make_scale", [lambda: pm.Gamma("tau", 2, 2), lambda: pt.sqrt(pm.Exponential("variance", 1))]
)
def test_integrable_scale_is_accepted(make_scale):
    model = build_hierarchy(make_scale, 2)
    assert require_proper_conditioning(model, np.random.default_rng(0)) is None
