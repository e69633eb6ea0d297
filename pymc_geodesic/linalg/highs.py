"""The package's only interface to HiGHS. Every call's status is checked, and every solve limited.

A program minimises ``cost @ x`` subject to ``limits[0] <= (x, matrix @ x) <= limits[1]``.
"""

from contextlib import nullcontext
from typing import Any, Literal, NamedTuple

import numpy as np
from scipy.sparse import csr_array, sparray

from pymc_geodesic.common.arrays import Floats
from pymc_geodesic.common.interrupts import defer_interrupt, is_interrupted

type Method = Literal["dual", "primal", "interior_point"]

_METHOD_OPTIONS: dict[Method, dict[str, Any]] = {
    "dual": {"solver": "simplex", "simplex_strategy": 1},
    "primal": {"solver": "simplex", "simplex_strategy": 4},
    "interior_point": {"solver": "ipm", "simplex_strategy": 1},
}
_ATTEMPTS: tuple[tuple[Method, str], ...] = (
    ("dual", "on"),
    ("dual", "off"),
    ("interior_point", "on"),
)
"""The method and HiGHS's ``presolve`` option for each attempt of `solve_lp`."""
_MAX_VIOLATION = 10 * 1e-9**0.5
"""The default tolerance of `solve_lp`, which is that of `scipy.optimize.linprog`."""
_MIN_POLLED_NONZEROS = 10_000
"""In a larger program, a callback for Ctrl-C costs little beside an iteration."""
_NONZEROS_PER_BATCH, _SECONDS_PER_BATCH = 2e7, 20.0
"""The work in a batch of iterations, and its timeout, which only a stalled solver reaches."""


class SolverError(FloatingPointError):
    """HiGHS returned no solution that could be verified."""


class UnboundedProgramError(SolverError):
    """HiGHS reported that the cost has no minimum."""


class Solution(NamedTuple):
    point: Floats
    column_duals: Floats
    row_duals: Floats


class HighsSolver:
    """A HiGHS instance for one matrix. Each solve starts from the basis of the previous one.

    Parameters
    ----------
    matrix
        The coefficients of the rows. The cost and all limits are zero until they are set.
    is_interruptible
        Whether to return to Python after each batch of iterations. HiGHS ignores signals, so
        otherwise a large program polls for Ctrl-C in a callback, which is slower.
    **options
        HiGHS's options.
    """

    def __init__(self, matrix: csr_array, *, is_interruptible: bool, **options: Any) -> None:
        # The import is slow, and most sets need no linear program.
        import highspy

        # The type stubs of highspy lack some methods.
        self._highs: Any = highspy.Highs()
        self._set_options(output_flag=False, **options)
        self._polls_interrupt = not is_interruptible and matrix.nnz > _MIN_POLLED_NONZEROS
        if self._polls_interrupt:
            self._highs.cbSimplexInterrupt.subscribe(_stop_if_interrupted)
            self._highs.cbIpmInterrupt.subscribe(_stop_if_interrupted)
        m, n = matrix.shape
        self._columns, self._rows = np.arange(n), np.arange(m)
        self._call("addVars", n, np.zeros(n), np.zeros(n))
        nonzeros = matrix.nnz, matrix.indptr, matrix.indices, matrix.data
        self._call("addRows", m, np.zeros(m), np.zeros(m), *nonzeros)

        # A simplex method that needs more iterations than this is cycling.
        max_iterations = 1000 + 10 * (m + n)
        batch_size = int(np.clip(_NONZEROS_PER_BATCH / (matrix.nnz + 1), 50, 2000))
        batch_count = 1 + max_iterations // batch_size
        if is_interruptible:
            self._max_runs, self._timeout, run_length = batch_count, _SECONDS_PER_BATCH, batch_size
        else:
            self._max_runs, self._timeout = 1, batch_count * _SECONDS_PER_BATCH
            run_length = max_iterations
        self._set_options(simplex_iteration_limit=run_length, ipm_iteration_limit=run_length)

    def set_cost(self, cost: Floats) -> None:
        self._call("changeColsCost", len(self._columns), self._columns, cost)

    def set_limits(self, limits: Floats) -> None:
        """Set the lower (first row) and upper limits of the variables and then of the rows."""
        n = len(self._columns)
        self._call("changeColsBounds", n, self._columns, *limits[:, :n])
        self._call("changeRowsBounds", len(self._rows), self._rows, *limits[:, n:])

    def clear_basis(self) -> None:
        self._call("clearSolver")

    def solve(self, method: Method) -> Solution:
        """Return an optimal vertex, or raise `UnboundedProgramError` or `SolverError`."""
        self._set_options(**_METHOD_OPTIONS[method])
        for _ in range(self._max_runs):
            # HiGHS compares time_limit with the total time of all runs.
            self._set_options(time_limit=self._highs.getRunTime() + self._timeout)
            with defer_interrupt() if self._polls_interrupt else nullcontext():
                has_failed = self._highs.run().name == "kError"
            if (status := self._highs.getModelStatus().name) != "kIterationLimit":
                break
        if status == "kUnbounded":
            raise UnboundedProgramError(f"HiGHS ended with the status {status}")
        if status != "kOptimal" or has_failed:
            detail = " after an error" if has_failed else ""
            raise SolverError(f"HiGHS ended with the status {status}{detail}")
        solution = self._highs.getSolution()
        return Solution(*map(np.array, (solution.col_value, solution.col_dual, solution.row_dual)))

    def get_ray(self) -> Floats:
        """Return the primal ray of a program that `solve` has found unbounded."""
        status, has_ray, ray = self._highs.getPrimalRay()
        if status.name == "kError" or not has_ray:
            raise SolverError("HiGHS reported an unbounded program without a ray")
        return np.array(ray)

    def _set_options(self, **options: Any) -> None:
        for name, value in options.items():
            if self._highs.setOptionValue(name, value).name != "kOk":
                raise ValueError(f"HiGHS rejected the option {name}={value!r}")

    def _call(self, name: str, *arguments: Any) -> None:
        # A warning, such as for a dropped tiny coefficient, leaves the model usable.
        if getattr(self._highs, name)(*arguments).name == "kError":
            raise SolverError(f"HiGHS's {name} returned the status kError")


def _stop_if_interrupted(event: Any) -> None:
    if is_interrupted():
        event.interrupt()


def solve_lp(
    cost: Floats,
    matrix: sparray,
    bounds: tuple[Any, Any],
    row_limits: tuple[Any, Any],
    *,
    max_violation: float = _MAX_VIOLATION,
) -> Solution:
    """Solve one program, trying the methods in turn until one finds an optimal vertex.

    Parameters
    ----------
    bounds, row_limits
        The lower and the upper limits of ``x`` and of ``matrix @ x``, as vectors or scalars.
    max_violation
        A solution that violates a limit by more than this is rejected.

    Raises
    ------
    UnboundedProgramError
        If no method succeeded, and one reported that ``cost`` has no minimum.
    SolverError
        If no method succeeded for another reason, such as infeasibility.
    """
    matrix = csr_array(matrix, dtype=float)
    m, n = matrix.shape
    limits = np.empty((2, n + m))
    for side in (0, 1):
        limits[side, :n], limits[side, n:] = bounds[side], row_limits[side]
    errors: list[SolverError] = []
    for method, presolve in _ATTEMPTS:
        solver = HighsSolver(matrix, is_interruptible=False, presolve=presolve)
        solver.set_limits(limits)
        solver.set_cost(cost)
        try:
            solution = solver.solve(method)
        except SolverError as error:
            errors.append(error)
            continue
        values = np.concatenate([solution.point, matrix @ solution.point])
        violation = np.max([limits[0] - values, values - limits[1]])
        if violation <= max_violation:
            return solution
        errors.append(SolverError(f"HiGHS's solution violates a limit by {violation:.3g}"))
    raise next((each for each in errors if isinstance(each, UnboundedProgramError)), errors[0])
