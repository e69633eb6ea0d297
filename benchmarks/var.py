"""Compare the walk with rejection on stationary VARs with sign restrictions; rewrite the table."""

import time
from functools import partial
from statistics import median
from typing import Any, NamedTuple

import numpy as np
import pymc as pm
from scipy import linalg

from benchmarks import page
from benchmarks.measure import CHAINS, measure_cpu_time
from benchmarks.records import Records
from pymc_geodesic import GeodesicWalk, constrain, is_stationary
from pymc_geodesic.common.arrays import Floats
from pymc_geodesic.sampling.convergence import assess_convergence, compute_ess

SERIES_COUNTS = {"6 series": 6, "7 series": 7}
_PERIOD_COUNT, _PRIOR_SD, _NOISE_CORRELATION = 60, 0.5, 0.5
_BATCH_SIZE = 100_000


class Data(NamedTuple):
    """``y[t] = A @ y[t-1] + noise``. The noise covariance is known, so rejection is exact."""

    series: Floats
    noise_covariance: Floats
    signs: Floats


def simulate_var(series_count: int) -> Data:
    """Simulate persistent series with weak spillovers, whose signs are the restrictions."""
    rng, identity = np.random.default_rng(0), np.eye(series_count)
    signs = np.where(identity, 1, rng.choice([-1, 1], identity.shape))
    A = np.where(identity, 0.85, 0.08 * signs)
    A *= 0.97 / np.abs(np.linalg.eigvals(A)).max()
    covariance = np.where(identity, 1, _NOISE_CORRELATION)
    series = rng.multivariate_normal(np.zeros(series_count), covariance, _PERIOD_COUNT + 1)
    for period in range(_PERIOD_COUNT):
        series[period + 1] += A @ series[period]
    return Data(series, covariance, signs)


def build_model(data: Data) -> pm.Model:
    with pm.Model() as model:
        A = pm.Normal("A", 0, _PRIOR_SD, shape=data.signs.shape)
        constrain("signs", data.signs * A >= 0)
        constrain("stationary", is_stationary(A))
        pm.MvNormal("y", data.series[:-1] @ A.T, data.noise_covariance, observed=data.series[1:])
    return model


def compute_unrestricted_posterior(data: Data) -> tuple[Floats, Floats]:
    """Return the mean and the covariance of the flattened A, without the constraints."""
    X, y, noise_precision = data.series[:-1], data.series[1:], linalg.inv(data.noise_covariance)
    precision = np.kron(noise_precision, X.T @ X) + np.eye(data.signs.size) / _PRIOR_SD**2
    covariance = linalg.inv(precision)
    return covariance @ (noise_precision @ y.T @ X).ravel(), covariance


def draw_by_rejection(data: Data, seconds: float, seed: int) -> tuple[Floats, int]:
    """Return the draws that ``seconds`` of CPU time accept, and the number of proposals.

    A proposal is drawn one coefficient at a time, in single precision and with the least probable
    sign first, and is dropped at its first wrong sign. Only survivors need eigenvalues.
    """
    mean, covariance = compute_unrestricted_posterior(data)
    signs, rng = data.signs.ravel(), np.random.Generator(np.random.SFC64(seed))
    order = np.argsort(signs * mean / covariance.diagonal() ** 0.5)
    offsets = (signs * mean)[order].astype(np.float32)
    factor = np.linalg.cholesky(covariance[np.ix_(order, order)])
    factor = (signs[order, None] * factor).astype(np.float32)
    batches, deadline = [], time.process_time() + seconds
    while time.process_time() < deadline:
        normals = np.empty((0, _BATCH_SIZE), np.float32)
        for index, offset in enumerate(offsets):
            normals = np.vstack([normals, rng.standard_normal(normals.shape[1], np.float32)])
            normals = normals.compress(factor[index, : index + 1] @ normals >= -offset, axis=1)
        draws = signs * (offsets + (factor @ normals).T)[:, np.argsort(order)]
        eigenvalues = np.linalg.eigvals(draws.reshape(-1, *data.signs.shape))
        batches.append(draws[np.abs(eigenvalues).max(axis=1) < 1])
    return np.concatenate(batches), _BATCH_SIZE * len(batches)


def run_case(series_count: int, seed_count: int, rejection_seconds: float) -> dict[str, Any]:
    data = simulate_var(series_count)
    model, runs = build_model(data), []
    sample = partial(
        pm.sample,
        model=model,
        step=GeodesicWalk(model=model),
        chains=CHAINS,
        cores=1,
        progressbar=False,
        compute_convergence_checks=False,
    )
    sample(10, tune=200, chains=1, random_seed=0)
    for seed in range(1, seed_count + 1):
        idata, seconds = measure_cpu_time(partial(sample, random_seed=seed))
        draws = idata.posterior["A"].values.reshape(CHAINS, -1, data.signs.size)
        convergence, divergent = assess_convergence(draws), idata.sample_stats["diverging"].values
        runs.append((convergence.ess / seconds, convergence.r_hat, divergent.mean()))
    exact, proposal_count = draw_by_rejection(data, rejection_seconds, seed=0)
    errors = draws.std(axis=(0, 1)) * np.sqrt(1 / compute_ess(draws) + 1 / len(exact))
    rates, r_hats, divergent_fractions = zip(*runs, strict=True)
    return {
        "rate": median(rates),
        "r_hat": max(r_hats),
        "divergent_fraction": max(divergent_fractions),
        "accepted_count": len(exact),
        "acceptance": len(exact) / proposal_count,
        "rejection_rate": len(exact) / rejection_seconds,
        "max_z_score": np.max(np.abs(draws.mean(axis=(0, 1)) - exact.mean(axis=0)) / errors),
    }


def main() -> None:
    parser = page.build_parser("var", __doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--rejection-seconds", type=float, default=10.0)
    args = parser.parse_args()
    records = Records(args.results)
    for name in [] if args.report else page.select_names(parser, args.only, SERIES_COUNTS):
        records.put(name, run_case(SERIES_COUNTS[name], args.seeds, args.rejection_seconds))
    rows = [_build_row(name, result) for name, result in records.read().items()]
    page.rewrite_section(args.docs, "var", [page.format_table(rows)], records)


def _build_row(name: str, result: dict[str, Any]) -> dict[str, str]:
    return {
        "VAR": name,
        "Rejection keeps 1 in": page.format_number(1 / result["acceptance"]),
        "Rejection, draws a second": page.format_number(result["rejection_rate"]),
        "Walk, ESS a second": page.format_number(result["rate"]),
        "Ratio": page.format_number(result["rate"] / result["rejection_rate"]),
        "R-hat": f"{result['r_hat']:.3f}",
        "Divergent": f"{result['divergent_fraction']:.2%}",
        "Largest difference of a mean, in standard errors": f"{result['max_z_score']:.1f}",
    }


if __name__ == "__main__":
    main()
