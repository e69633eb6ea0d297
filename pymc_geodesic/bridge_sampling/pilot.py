"""The pilot draws that the reference distribution is fitted to, and their validation."""

from collections.abc import Callable

import numpy as np
from scipy.sparse import vstack

from pymc_geodesic.common.arrays import Floats
from pymc_geodesic.common.errors import UnreliableError
from pymc_geodesic.presolve import Reduced
from pymc_geodesic.sampling.chain import Chain
from pymc_geodesic.sampling.convergence import assess_convergence, compute_ess

_MIN_DRAWS, _DRAWS_PER_DIMENSION = 1000, 10
_MAX_R_HAT = 1.1
"""This threshold detects separate modes. Slow mixing only increases the standard error."""
_MAX_DOUBLINGS = 5
_MAX_Z_SCORE = 6.0
"""A difference between two samples that none of thousands of variables reaches by chance."""


def run_pilot(
    name: str,
    chains: list[Chain],
    reduced: Reduced,
    trace_draws: Floats | None,
    checks_convergence: bool,
) -> Floats:
    """Return draws of x as rows: `trace_draws`, and draws from `chains` if those are too few.

    With `checks_convergence`, the chains always run. Raises `UnreliableError`, which refers to the
    target by `name`, if they run and do not converge.
    """
    required_count = max(_MIN_DRAWS, _DRAWS_PER_DIMENSION * reduced.dim)
    size = len(reduced.offset)
    existing = np.zeros((0, size)) if trace_draws is None else np.concatenate(trace_draws)
    if len(existing) >= required_count and not checks_convergence:
        return existing
    draws, count = np.zeros((len(chains), 0, size)), required_count // len(chains)
    # If there are many rows, only an evenly spaced subset is monitored.
    stride = 1 + reduced.has_many_rows * reduced.A.shape[0] // required_count
    monitored = vstack(
        [reduced.restriction, reduced.A[::stride] @ reduced.restriction], format="csr"
    )
    for _ in range(_MAX_DOUBLINGS + 1):
        draws = np.concatenate([draws, [chain.run(count)[0] for chain in chains]], axis=1)
        r_hat = assess_convergence(np.stack([x @ monitored.T for x in draws])).r_hat
        if r_hat <= _MAX_R_HAT:
            return np.vstack([existing, *draws])
        count = draws.shape[1]
    raise UnreliableError(
        f"The chains for {name} do not converge: R-hat is {r_hat:.2f} after {count:,} draws each. "
        "It may be improper, or have separate modes, or components of its set that are too far "
        "apart to cross, or a funnel that needs a non-centred parameterisation."
    )


def require_same_distribution(
    trace_draws: Floats, new_draws: Floats, compute_log_densities: Callable[[Floats], Floats]
) -> None:
    """Raise `ValueError` if a median test distinguishes `trace_draws` from `new_draws`.

    Both are shaped (chain, draw, variable). The test covers each variable, and the target's
    log-density, which `compute_log_densities` returns for the draws of one chain. A statistic that
    involved the reference would differ, since that is fitted to `trace_draws`.
    """
    samples = [
        np.concatenate([x, np.stack([compute_log_densities(chain) for chain in x])[..., None]], -1)
        for x in (trace_draws, new_draws)
    ]
    pooled = np.concatenate([sample.reshape(-1, sample.shape[-1]) for sample in samples])
    with np.errstate(invalid="ignore"):
        low, median, high = np.nanquantile(pooled, [0.25, 0.5, 0.75], axis=0, method="nearest")
        # A variable that the constraints fix varies only by round-off.
        is_varying = ~(high - low <= 1e-9 * np.abs(median))
    above = [(sample > median)[..., is_varying].astype(float) for sample in samples]
    differences = np.abs(above[0].mean(axis=(0, 1)) - above[1].mean(axis=(0, 1)))
    errors = np.sqrt(sum(0.25 / np.minimum(compute_ess(side), side[..., 0].size) for side in above))
    if np.any(differences > _MAX_Z_SCORE * errors):
        raise ValueError(
            f"The trace is not from this model's posterior: it differs from fresh draws by "
            f"{np.max(differences / errors):.0f} standard errors. Pass the model that idata was "
            "sampled from as `model`. If this is that model, its posterior has separate modes."
        )
