"""Solve a linear program by following a slime mould's dynamics (Lee and Vempala, section 5.3).

For ``min c·x`` with ``A x = b`` and ``x >= 0``, the flow ``x' = W Aᵀ (A W Aᵀ)⁻¹ b − x``, with
``W = diag(x / c)``, converges to the optimum. The program here is a transport problem.
"""

import argparse

import matplotlib.pyplot as plt
import numpy as np
from scipy.integrate import solve_ivp
from scipy.optimize import linprog

from pymc_geodesic.reference import solve_first_order

CONVERGENCE_TIME = 200.0
"""A time by which the flow has reached the optimum."""
HORIZON = 10.0
"""The time at which the two methods' paths are compared."""


def build_transport_problem(rng, sources=4, sinks=6):
    """Return integer costs, the margins as equalities, and a positive feasible plan."""
    plan = rng.uniform(0.5, 2, (sources, sinks)).ravel()
    margins = np.r_[np.kron(np.eye(sources), np.ones(sinks)), np.tile(np.eye(sinks), sources)]
    A = margins[:-1]  # The last margin follows from the others.
    return rng.integers(1, 10, plan.size), A, A @ plan, plan


def build_log_dynamics(c, A, b):
    """Return the vector field of ``y = log x``, which keeps x positive and errors relative."""

    def evaluate_field(t, y):
        try:
            potentials = np.linalg.solve((A * np.exp(y) / c) @ A.T, b)
        except (
            np.linalg.LinAlgError
        ):  # The iterate diverged, so the solver will halve its interval.
            return np.full_like(y, np.nan)
        return potentials @ A / c - 1

    return evaluate_field


def integrate_euler(evaluate_field, x, duration, step_count):
    """Apply Euler's method to ``x`` itself, as in the paper's Lemma 71."""
    for _ in range(step_count):
        x = x + duration / step_count * x * evaluate_field(0, np.log(x))
    return np.log(x)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="a reduced run")
    parser.add_argument("--output", default="physarum.png", help="where to save the picture")
    args = parser.parse_args()

    c, A, b, start = build_transport_problem(np.random.default_rng(0))
    evaluate_field, y0 = build_log_dynamics(c, A, b), np.log(start)

    optimum = linprog(c, A_eq=A, b_eq=b, method="highs").fun
    path = solve_first_order(evaluate_field, y0, CONVERGENCE_TIME, tolerance=1e-12)
    x = np.exp(path.end)
    print(f"HiGHS       {optimum:.10f}")
    print(f"collocation {c @ x:.10f} after {path.evaluations:,} evaluations")
    np.testing.assert_allclose(np.r_[c @ x, A @ x], np.r_[optimum, b], rtol=1e-9)
    # The optimum is a fixed point of Euler's method too, so an inaccurate path also ends there.
    step_count = round(2 * CONVERGENCE_TIME)
    euler_optimum = np.exp(integrate_euler(evaluate_field, start, CONVERGENCE_TIME, step_count))
    print(f"Euler       {c @ euler_optimum:.10f} after {step_count} evaluations")

    exact = solve_ivp(evaluate_field, (0, HORIZON), y0, "DOP853", rtol=1e-13, atol=1e-13).y[:, -1]
    solutions = [
        solve_first_order(evaluate_field, y0, HORIZON, degree=digits + 2, tolerance=10.0**-digits)
        for digits in range(2, 13, 2)
    ]
    step_counts = 10 ** np.arange(2, 5 if args.quick else 7)
    runs = {
        "collocation": [(s.evaluations, s.end) for s in solutions],
        "Euler": [
            (step_count, integrate_euler(evaluate_field, start, HORIZON, step_count))
            for step_count in step_counts
        ],
    }

    figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.4), layout="constrained")
    times = np.linspace(0, CONVERGENCE_TIME, 200)
    left.semilogy(times, np.abs(np.exp(path(times)) @ c / optimum - 1))
    left.set(xlabel="time", ylabel="relative distance from HiGHS's optimum", title="The program")
    print(f"\n{'method':12} {'evaluations':>11}  relative error in x({HORIZON:g})")
    for method, results in runs.items():
        costs = [cost for cost, _ in results]
        errors = [np.abs(np.expm1(end - exact)).max() for _, end in results]
        right.loglog(costs, errors, "o-", label=method)
        for cost, error in zip(costs, errors, strict=True):
            print(f"{method:12} {cost:11,}  {error:.1e}")
    right.set(xlabel="linear solves", ylabel=f"relative error in x({HORIZON:g})", title="The path")
    right.legend()
    figure.savefig(args.output, dpi=90)


if __name__ == "__main__":
    main()
