"""Estimate the size of a set by a walk on an expander, with far fewer random bits.

The graph is Margulis's, in Gabber and Galil's form: 8 edges at each point of a square grid that
wraps around, and a second eigenvalue of at most 5√2/8 at every size. A step costs 3 random bits,
where an independent point costs 2 log₂(side). The set is a quarter disc.
"""

import argparse
import math

import matplotlib.pyplot as plt
import numpy as np

from pymc_geodesic import draws_needed, event_probability

SIDE = 2**20
BITS_PER_POINT = 2 * math.log2(SIDE)
BITS_PER_STEP = 3
GAP = 1 - 5 * math.sqrt(2) / 8


def get_neighbour(x, y, edge, side=SIDE):
    """Follow edge 0 to 7, whose bits choose the axis, the sign and a shift of the shear."""
    along_x, sign, shift = edge & 1, (edge & 2) - 1, edge >> 2
    return (
        (x + along_x * sign * (2 * y + shift)) % side,
        (y + (1 - along_x) * sign * (2 * x + shift)) % side,
    )


def simulate_walks(rng, runs, draws):
    """Return random walks from uniform starts, so that the warm-start constant is exactly 1."""
    points = np.empty((draws, 2, runs), dtype=np.int64)
    points[0] = rng.integers(SIDE, size=(2, runs))
    for t in range(1, draws):
        points[t] = get_neighbour(*points[t - 1], rng.integers(8, size=runs))
    return points.transpose(2, 0, 1)


def is_in_disc(points):
    return (points**2).sum(axis=-1) < SIDE**2


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="a reduced run")
    parser.add_argument("--output", default="expander.png", help="where to save the picture")
    args = parser.parse_args()
    runs, draws = (30, 10_000) if args.quick else (200, 50_000)

    rng = np.random.default_rng(0)
    truth = sum(math.isqrt(SIDE**2 - 1 - x * x) + 1 for x in range(SIDE)) / SIDE**2
    walks = simulate_walks(rng, runs, draws)
    print(f"The disc holds {truth:.5f} of {SIDE**2:,} points. One walk of {draws:,} draws gives")
    print(" ", event_probability(walks[:1], is_in_disc, gap=GAP, warm_start=1))
    print(" ", event_probability(walks[:1], is_in_disc))
    print(f"A proven error of 0.01 takes {draws_needed(0.01, gap=GAP):,} draws.\n")

    counts = np.geomspace(10, draws, 12).round().astype(int)
    methods = {
        "expander walk": (walks, BITS_PER_POINT + BITS_PER_STEP * (counts - 1)),
        "independent": (rng.integers(SIDE, size=walks.shape), BITS_PER_POINT * counts),
    }
    figure, axes = plt.subplots(1, 2, figsize=(9, 3.4), sharey=True, layout="constrained")
    print(f"{'method':14} {'random bits':>11} {'RMS error':>10} {'bits × error²':>14}")
    for method, (points, bits) in methods.items():
        estimates = is_in_disc(points).cumsum(axis=1)[:, counts - 1] / counts
        errors = np.sqrt(np.mean((estimates - truth) ** 2, axis=0))
        print(
            f"{method:14} {bits[-1]:11,.0f} {errors[-1]:10.5f} {bits[-1] * errors[-1] ** 2:14.2f}"
        )
        for axis, cost in zip(axes, (counts, bits), strict=True):
            axis.loglog(cost, errors, "o-", label=method)
    axes[0].set(xlabel="points", ylabel=f"RMS error over {runs} runs")
    axes[1].set(xlabel="random bits")
    axes[1].legend()
    figure.savefig(args.output, dpi=90)


if __name__ == "__main__":
    main()
