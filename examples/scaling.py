"""Measure how the geodesic walk's step size and cost grow with the dimension n.

Lee and Vempala find that h ~ n^(-1/3) keeps the acceptance rate up on the cube, and prove that
h ~ n^(-3/4) does on any polytope. The Dikin walk, which steps in straight lines, needs h ~ 1/n.
Everything is measured in equilibrium, and counted in steps.
"""

import argparse
from functools import cache, partial

import matplotlib.pyplot as plt
import numpy as np
from scipy.optimize import brentq

from pymc_geodesic import Polytope
from pymc_geodesic.jit.threads import limit_blas_threads
from pymc_geodesic.reference import Chart, chebyshev_flow
from pymc_geodesic.sampling.chain import Chain
from pymc_geodesic.sampling.convergence import compute_ess
from pymc_geodesic.sampling.geodesic_factory import GeodesicFactory, Settings

# The best acceptance rates for Langevin and for random-walk proposals.
GEODESIC_ACCEPTANCE, DIKIN_ACCEPTANCE = 0.574, 0.234
CHAINS = 4


def build_cube(n, rng):
    return Polytope(lb=np.zeros(n), ub=1)


def build_simplex(n, rng):
    return Polytope(np.ones(n), 1, lb=0)


def build_random_polytope(n, rng):
    """Build 4n inequalities tangent to the unit ball, in opposite pairs to bound the set."""
    normals = rng.normal(size=(2 * n, n))
    normals /= np.linalg.norm(normals, axis=1, keepdims=True)
    return Polytope(np.r_[normals, -normals], 1)


FAMILY_NAMES = {
    build_cube: "cube",
    build_simplex: "simplex",
    build_random_polytope: "random constraints",
}


class OneStepWalk:
    """The paper's walk, with exact geodesics if ``flow`` is `chebyshev_flow`."""

    target_acceptance = GEODESIC_ACCEPTANCE

    def __init__(self, polytope, h, rng, flow=None):
        settings = Settings(legs=1, step_size=np.sqrt(h), learn_metric=False, flow=flow)
        self.chain = Chain.start(GeodesicFactory(polytope.reduced, settings=settings), rng, 0)
        self.chain.stop_tuning()

    def estimate_acceptance_rate(self, starts):
        total = 0.0
        for x in starts:
            self.chain.move_to(x)
            total += self.chain.step()["acceptance_rate"]
        return total / len(starts)

    def run(self, starts, draws, thin):
        runs = []
        for x in starts:
            self.chain.move_to(x)
            runs.append(self.chain.run(draws, thin)[0])
        return np.array(runs)


class DikinWalk:
    """Propose ``y ~ N(x, h G(x)⁻¹)`` and apply Metropolis's test, for several chains at once."""

    target_acceptance = DIKIN_ACCEPTANCE

    def __init__(self, polytope, h, rng):
        geometry = Chart(polytope).geometry
        self.A, self.b, self.h, self.rng = geometry.A, geometry.b, h, rng

    def estimate_acceptance_rate(self, starts):
        return self._propose(starts, self._factor_metric(starts))[2].mean()

    def run(self, starts, draws, thin):
        x, root = starts.copy(), self._factor_metric(starts)
        runs = np.empty((len(x), draws, x.shape[1]))
        for step in range(draws * thin):
            y, root_at_y, target_acceptance = self._propose(x, root)
            moves = self.rng.random(len(x)) < target_acceptance
            x[moves], root[moves] = y[moves], root_at_y[moves]
            runs[:, step // thin] = x
        return runs

    def _factor_metric(self, x):
        """Return the upper Cholesky factor of the metric."""
        scaled = self.A / (self.b - x @ self.A.T)[..., None]
        return np.linalg.cholesky(scaled.mT @ scaled).mT

    def _propose(self, x, root):
        noise = self.rng.normal(size=(*x.shape, 1))
        move = np.linalg.solve(root, noise)
        y = x + np.sqrt(self.h) * move[..., 0]
        inside = np.all(y @ self.A.T < self.b, axis=1)
        root_at_y = self._factor_metric(np.where(inside[:, None], y, x))
        log_ratio = np.log(root_at_y.diagonal(0, 1, 2) / root.diagonal(0, 1, 2)).sum(axis=1)
        log_ratio += (noise**2 - (root_at_y @ move) ** 2).sum(axis=(1, 2)) / 2
        return y, root_at_y, inside * np.exp(np.minimum(log_ratio, 0))


def run_adapted_walk(polytope, draws, rng):
    """Return draws from the adapted barrier walk, and its mean step count for each."""
    factory = GeodesicFactory(polytope.reduced, settings=Settings(move="geodesic"))
    chain = Chain.start(factory, rng, 200).warm_up(200)
    points, stats = chain.run(draws)
    return points, stats["n_steps"].mean()


def tune_step_size(make_kernel, polytope, starts, rng):
    """Return the h that gives the target acceptance rate, using the same noise for every trial."""
    seed = rng.integers(2**32)

    @cache
    def compute_acceptance_error(log_h):
        trial = make_kernel(polytope, np.exp(log_h), np.random.default_rng(seed))
        return trial.estimate_acceptance_rate(starts) - trial.target_acceptance

    log_h = -np.log(polytope.dim) / 2
    stride = np.copysign(1, compute_acceptance_error(log_h))
    while compute_acceptance_error(log_h + stride) * stride > 0:
        log_h += stride
    return np.exp(brentq(compute_acceptance_error, log_h, log_h + stride, xtol=0.02))


def estimate_autocorrelation_time(polytope, draws):
    """Return the mean over the log-slacks, which reveal slow mixing near the boundary."""
    geometry = Chart(polytope).geometry
    with np.errstate(invalid="raise"):
        log_slacks = np.log(geometry.b - draws @ geometry.A.T)
    return np.mean(log_slacks[..., 0].size / compute_ess(log_slacks))


def count_steps_per_effective_draw(kernel, polytope, starts, draws):
    """Increase the thinning until each chain is 50 autocorrelation times long."""
    thin = 1
    while (
        time := estimate_autocorrelation_time(polytope, kernel.run(starts, draws, thin))
    ) > draws / 50:
        thin = int(np.ceil(thin * time * 70 / draws))
    return thin * time


def measure_kernels(polytope, limits, proposals, rng):
    """Return the step size and the cost of each kernel that ``limits`` allows at this dimension."""
    n, sizes, costs = polytope.dim, {}, {}
    points, step_count = run_adapted_walk(polytope, 2 * proposals, rng)
    starts = points[::2]
    if n <= limits["exact"]:
        exact = partial(OneStepWalk, flow=chebyshev_flow)
        sizes["exact geodesics"] = tune_step_size(exact, polytope, starts[::4], rng)
    for name, make_kernel in {"one Lobatto step": OneStepWalk, "Dikin": DikinWalk}.items():
        if n <= limits["Dikin"] or make_kernel is OneStepWalk:
            sizes[name] = tune_step_size(make_kernel, polytope, starts, rng)
        if n <= limits["cost"]:
            kernel = make_kernel(polytope, sizes[name], rng)
            costs[name] = count_steps_per_effective_draw(kernel, polytope, starts[-CHAINS:], 400)
    if n <= limits["cost"]:
        costs["adapted walk"] = step_count * estimate_autocorrelation_time(polytope, points[None])
    return sizes, costs


def report_scaling(axis, title, results):
    """Plot and print one quantity, given for each n and walk, with its fitted power of n."""
    print(title)
    for name in results[min(results)]:
        n, values = np.array([(n, row[name]) for n, row in results.items() if name in row]).T
        exponent = np.polyfit(np.log(n), np.log(values), 1)[0]
        listed = ", ".join(f"{k:.0f}: {value:.3g}" for k, value in zip(n, values, strict=True))
        print(f"  {name:16} n^{exponent:+.2f}   {listed}")
        colour = ["exact geodesics", "one Lobatto step", "Dikin", "adapted walk"].index(name)
        axis.loglog(n, values, "o-", color=f"C{colour}", label=f"{name}: $n^{{{exponent:.2f}}}$")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="a reduced run")
    parser.add_argument("--output", default="scaling.png", help="where to save the picture")
    args = parser.parse_args()
    if args.quick:
        largest = {build_cube: 16, build_simplex: 16, build_random_polytope: 16}
        limits, proposals = {"exact": 8, "Dikin": 16, "cost": 8}, 24
    else:
        largest = {build_cube: 1024, build_simplex: 1024, build_random_polytope: 256}
        limits, proposals = {"exact": 32, "Dikin": 64, "cost": 32}, 400

    rng = np.random.default_rng(0)
    figure, axes = plt.subplots(2, 3, figsize=(11, 6.6), sharey="row", layout="constrained")
    for (family, limit), (top, bottom) in zip(largest.items(), axes.T, strict=True):
        name, sizes, costs = FAMILY_NAMES[family], {}, {}
        for n in 2 ** np.arange(2, limit.bit_length()):
            sizes[n], costs[n] = measure_kernels(family(n, rng), limits, proposals, rng)
        report_scaling(top, f"{name}: step size h", sizes)
        report_scaling(bottom, f"{name}: steps for each effective draw", costs)
        power, label = (1 / 3, "1/3") if family is build_cube else (3 / 4, "3/4")
        n = np.array([4, limit])
        guide = sizes[4]["exact geodesics"] * (n / 4) ** -power
        top.loglog(n, guide, "k:", label=f"the paper's slope: $n^{{-{label}}}$")
        top.set_title(name)
        bottom.set_xlabel("dimension n")
    for axis in axes.flat:
        axis.set_xscale("log", base=2)
        axis.legend(fontsize=8, loc="lower left" if axis in axes[0] else "upper left")
    axes[0, 0].set_ylim(bottom=axes[0, 0].get_ylim()[0] / 15)  # Space for the legends.
    axes[0, 0].set_ylabel("step size h at fixed acceptance")
    axes[1, 0].set_ylabel("steps for each effective draw")
    figure.savefig(args.output, dpi=85)


if __name__ == "__main__":
    with limit_blas_threads():
        main()
