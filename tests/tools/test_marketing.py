"""A media mix model with constraints, fitted through pymc-marketing's own methods."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest

from pymc_geodesic import constrain, pressed_constraints, unconstrain
from tests.model.oracles import assert_matches, stack_draws
from tests.scripts import run_python

pytestmark = pytest.mark.libraries

rng = np.random.default_rng(0)
X = pd.DataFrame({"date": pd.date_range("2024-01-01", periods=40, freq="W-MON")})
X[["tv", "web"]] = rng.gamma(2, 1, (40, 2))
Y = (5 + np.tanh(X["tv"] / 3) * 2 + np.tanh(X["web"] / 3) + rng.normal(0, 0.5, 40)).rename("y")
NAMES = ["saturation_beta", "saturation_lam", "adstock_alpha", "intercept_contribution", "y_sigma"]
OPTIONS = {"chains": 4, "cores": 1, "random_seed": 1, "progressbar": False}


def build_mmm():
    from pymc_marketing.mmm import MMM, GeometricAdstock, LogisticSaturation

    mmm = MMM(
        date_column="date",
        channel_columns=["tv", "web"],
        target_column="y",
        adstock=GeometricAdstock(l_max=3),
        saturation=LogisticSaturation(),
    )
    mmm.build_model(X, Y)
    return mmm


def build_bounds(p):
    sales = p["channel_contribution"].sum("date") * p["target_scale"]
    return [sales / p["channel_data"].sum("date") <= 0.8, p["saturation_beta"] <= 0.6]


def satisfies_bounds(draws):
    sales = draws["channel_contribution"].sum("date").values * Y.max()
    roas = sales / X[["tv", "web"]].sum().to_numpy()
    return ((roas <= 0.8) & (draws["saturation_beta"].values <= 0.6)).all(axis=-1)


@pytest.fixture(scope="module")
def fitted_mmm():
    mmm = build_mmm()
    constrain("bounds", build_bounds, model=mmm)
    mmm.fit(X, Y, draws=2000, target_accept=0.9, **OPTIONS)
    return mmm


def test_posterior_matches_feasible_nuts_draws(fitted_mmm):
    unconstrained = build_mmm().fit(X, Y, draws=25_000, target_accept=0.95, **OPTIONS)
    is_feasible = satisfies_bounds(unconstrained.posterior)
    assert 0.1 < is_feasible.mean() < 0.9 and satisfies_bounds(fitted_mmm.idata.posterior).all()
    assert_matches(
        stack_draws(fitted_mmm.idata, *NAMES),
        stack_draws(unconstrained, *NAMES)[:, ::8][is_feasible[:, ::8]],
    )
    assert "bounds.0[tv]" in pressed_constraints(fitted_mmm.idata, fitted_mmm).index


def test_prior_and_posterior_predictive(fitted_mmm):
    fitted_mmm.sample_prior_predictive(X, Y, samples=200, random_seed=1)
    assert satisfies_bounds(fitted_mmm.idata.prior).all()
    future_data = X.iloc[:10].assign(date=X["date"].iloc[:10] + pd.Timedelta(weeks=40))
    predicted = fitted_mmm.sample_posterior_predictive(
        future_data, extend_idata=False, progressbar=False
    )
    assert predicted["y"].sizes["date"] == 10
    assert abs(predicted["y"].mean() * Y.max() - Y.iloc[:10].mean()) < 0.5


def test_loaded_model_requires_constraints_to_refit(fitted_mmm, tmp_path):
    fitted_mmm.save(path := tmp_path / "mmm.nc")
    loaded = type(fitted_mmm).load(path)
    assert satisfies_bounds(loaded.idata.posterior).all()
    for refit in (
        lambda: loaded.fit(X, Y),
        lambda: loaded.fit(X, Y, method="map"),
        lambda: loaded.sample_prior_predictive(X, Y),
    ):
        with pytest.raises(ValueError, match=r"had the constraints \['bounds'\]"):
            refit()
    constrain("bounds", build_bounds, model=loaded)
    assert satisfies_bounds(loaded.fit(X, Y, draws=100, **OPTIONS).posterior).all()

    script = (
        "from pymc_marketing.mmm import MMM; mmm = MMM.load('mmm.nc')\n"
        "data = mmm.idata.fit_data.dataset.to_dataframe().reset_index()\n"
        "mmm.fit(data.drop(columns='y'), data['y'], draws=5, tune=5)"
    )
    result = run_python("-c", script, cwd=tmp_path)
    assert result.returncode and "pymc_geodesic.constrain" in result.stderr.splitlines()[-1]


def test_fit_records_constraint_from_model_context():
    mmm = build_mmm()
    with mmm.model:
        constrain("small", mmm.model["saturation_beta"] <= 0.1)
    assert mmm.fit(X, Y, draws=100, **OPTIONS).posterior["saturation_beta"].max() <= 0.1
    mmm.build_model(X, Y)
    with pytest.raises(ValueError, match=r"had the constraints \['small'\]"):
        mmm.fit(X, Y)


@pytest.mark.slow
def test_nuts_on_unconstrained_model_matches_posterior():
    mmm = build_mmm()
    constrain("order", lambda p: p["saturation_beta"].diff("channel") >= 0, model=mmm)
    geodesic_draws = stack_draws(mmm.fit(X, Y, draws=8000, **OPTIONS), *NAMES)
    # At 0.95, NUTS diverges and stalls on the ridge between a channel's beta and its rate.
    nuts_idata = pm.sample(6000, model=unconstrain(mmm), target_accept=0.99, **OPTIONS)
    assert_matches(stack_draws(nuts_idata, *NAMES), np.concatenate(geodesic_draws[:, ::8]))


def test_forecast_checks_only_per_date_constraints():
    mmm = build_mmm()
    constrain("week", lambda p: p["channel_contribution"].isel(date=15) <= 0.3, model=mmm)
    constrain("total", lambda p: p["channel_contribution"].sum("date") <= 12, model=mmm)
    mmm.fit(X, Y, draws=100, **OPTIONS)
    future_data = X.assign(date=X["date"] + pd.Timedelta(weeks=40), tv=1000.0)
    options = {"extend_idata": False, "progressbar": False}
    for week_count in (1, 2, 4, 40):
        predicted = mmm.sample_posterior_predictive(future_data.iloc[:week_count], **options)
        assert predicted["y"].sizes["date"] == week_count
    max_contribution = float(mmm.idata.posterior["channel_contribution"].max())
    constrain("weekly", lambda p: p["channel_contribution"] <= max_contribution, model=mmm)
    mmm.sample_posterior_predictive(X, **options)
    with pytest.raises(ValueError, match="violate constraint 'weekly'"):
        mmm.sample_posterior_predictive(future_data.iloc[:4], **options)


def cross_validate(mmm):
    from pymc_marketing.mmm.time_slice_cross_validation import TimeSliceCrossValidator

    validator = TimeSliceCrossValidator(
        n_init=36, forecast_horizon=3, date_column="date", sampler_config=OPTIONS | {"draws": 100}
    )
    validator.run(X, Y, mmm=mmm)
    return [result.idata.posterior for result in validator._cv_results]


def test_cross_validation_keeps_constraints_or_raises():
    mmm = build_mmm()
    constrain("small", lambda p: p["saturation_beta"] <= 0.1, model=mmm)
    assert [fold["saturation_beta"].max() <= 0.1 for fold in cross_validate(mmm)] == [True] * 2
    constrain("tensor", mmm.model["saturation_lam"] <= 9, model=mmm)
    with pytest.raises(ValueError, match=r"had the constraints \['tensor'\]"):
        cross_validate(mmm)


def test_observed_constraint_survives_saving(tmp_path):
    def add_study_constraint(mmm):
        constrain("study", lambda p: p["saturation_beta"] <= 0.1, observed=True, model=mmm)

    add_study_constraint(mmm := build_mmm())
    mmm.fit(X, Y, draws=100, **OPTIONS)
    mmm.save(path := tmp_path / "mmm.nc")
    loaded, reconfigured, cleared = (type(mmm).load(path) for _ in range(3))
    reconfigured.sampler_config = {"draws": 100}
    for refit in (
        lambda: cross_validate(loaded),
        lambda: loaded.fit(X, Y),
        lambda: reconfigured.fit(X, Y),
    ):
        with pytest.raises(ValueError, match=r"`observed=True` for \['study'\]"):
            refit()
    loaded.sample_prior_predictive(X, Y, samples=50, random_seed=1)
    assert loaded.idata.prior["saturation_beta"].max() > 0.1
    add_study_constraint(loaded)
    assert loaded.fit(X, Y, draws=100, **OPTIONS).posterior["saturation_beta"].max() <= 0.1
    del cleared.sampler_config["step"]
    assert cleared.fit(X, Y, draws=100, **OPTIONS).posterior["saturation_beta"].max() > 0.1
