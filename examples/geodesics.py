"""Draw geodesics of the log-barrier metric, which approach the boundary but never reach it."""

import argparse

import matplotlib.pyplot as plt
import numpy as np
from scipy.spatial import ConvexHull

from pymc_geodesic.reference import Geometry

CORNERS = np.array([[0, 0], [4, 0], [5, 1.6], [3, 3.2], [0.4, 2.4]])
LENGTH = 4.0


def build_unit_circle(count):
    angles = np.linspace(0, 2 * np.pi, count, endpoint=False)
    return np.c_[np.cos(angles), np.sin(angles)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a reduced run")
    parser.add_argument("--output", default="geodesics.png", help="where to save the picture")
    args = parser.parse_args()

    facets = ConvexHull(CORNERS).equations
    geometry = Geometry(facets[:, :2], -facets[:, 2])
    figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.3), layout="constrained")

    for x in np.array([[2.4, 1.4], [0.3, 0.25], [2.2, 0.15], [4.6, 1.55], [1.6, 2.55], [3.7, 0.4]]):
        left.fill(*(x + build_unit_circle(60) @ geometry.frame(x).T / 2).T, color="C0", alpha=0.35)
        left.plot(*x, ".", color="C0")
    left.set_title("Steps of equal length")

    start = np.array([1.2, 0.6])
    for direction in build_unit_circle(8 if args.quick else 36) @ geometry.frame(start).T:
        path = geometry.geodesic(start, LENGTH * direction).position(np.linspace(0, 1, 100))
        right.plot(*path.T, color="C0", linewidth=1)
    right.plot(*start, "o", color="C1")
    right.set_title("Geodesics of equal length")

    for axis in (left, right):
        axis.fill(*CORNERS.T, fill=False)
        axis.set(aspect="equal")
        axis.set_axis_off()
    figure.savefig(args.output, dpi=90)


if __name__ == "__main__":
    main()
