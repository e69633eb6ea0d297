"""A set of linear constraints, validated and presolved."""

from concurrent.futures import Executor
from dataclasses import replace
from functools import cache
from typing import Any, Literal, Self

import numpy as np

from pymc_geodesic.bridge_sampling.estimate import Estimate
from pymc_geodesic.common.arrays import Bools, Floats
from pymc_geodesic.common.progress import report_progress
from pymc_geodesic.polytope.cobra import read_flux_constraints
from pymc_geodesic.polytope.inputs import read_constraints, read_indices, read_points, read_vertices
from pymc_geodesic.presolve import Constraints, presolve_with_caps, require_bounded


class Polytope:
    """The set ``{x : A_ub x <= b_ub, A_eq x = b_eq, lb <= x <= ub}``, which may be unbounded.

    Parameters
    ----------
    A_ub, A_eq
        A row for each constraint: lists, NumPy, pandas or SciPy sparse. One row may be a vector.
    b_ub, b_eq
        An element for each row, or one number for all.
    lb, ub
        An element for each variable, or one number for all. Absent, None and infinite elements
        mean no bound; unlike in `scipy.optimize.linprog`, ``x >= 0`` is not the default.
    names
        A name for each variable; by default the labels of pandas or xarray arguments. Labelled
        arguments are matched with each other by label, and with the rest by position.

    Attributes
    ----------
    constraints
        The constraints as stated.
    reduced
        The same set after presolve.
    names
        The variables' names, ``x[0]``, ``x[1]``, ... if none were given.
    labels
        The names as they were given, or None.

    Raises
    ------
    InfeasibleError
        If the set is empty. The message names constraints that conflict.
    FloatingPointError
        If the set is too thin, in an oblique direction, for the precision of its coefficients.
    ValueError
        If an argument has the wrong shape or labels, or contains NaN.

    Examples
    --------
    >>> Polytope(A_eq=[1, 1, 1], b_eq=1, lb=0).dim
    2
    """

    def __init__(
        self,
        A_ub: Any = None,
        b_ub: Any = None,
        A_eq: Any = None,
        b_eq: Any = None,
        *,
        lb: Any = None,
        ub: Any = None,
        names: Any = None,
    ) -> None:
        self._initialize(*read_constraints(A_ub, b_ub, A_eq, b_eq, lb, ub, names))

    @classmethod
    def from_cobra(cls, model: Any) -> Self:
        """Build the polytope of a cobra model's steady-state net fluxes, named by reaction.

        Linear constraints added to the model are kept, and continuous variables added to it follow
        the reactions. In an upper bound, a forward plus a reverse variable is the absolute flux.
        The objective is ignored.

        Parameters
        ----------
        model
            A `cobra.Model`.

        Returns
        -------
        Polytope

        Raises
        ------
        ValueError
            If ``model`` has an integer variable, or a constraint that is nonlinear or nonconvex.

        Examples
        --------
        >>> from cobra.io import load_model
        >>> Polytope.from_cobra(load_model("textbook")).dim
        24
        """
        polytope = cls.__new__(cls)
        with report_progress("Reading the metabolic model"):
            constraints = read_flux_constraints(model)
        polytope._initialize(constraints, list(constraints.names))
        return polytope

    @classmethod
    def from_vertices(cls, points: Any, names: Any = None) -> Self:
        """Build the convex hull of ``points``.

        Parameters
        ----------
        points
            One point in each row. They may include interior points, and span fewer dimensions.
        names
            A name for each variable; by default the labels of a table's columns.

        Returns
        -------
        Polytope

        Raises
        ------
        ValueError
            If the facets need more than 100,000 simplices, or 2e7 over the dimension's square.

        Examples
        --------
        >>> Polytope.from_vertices([[1, 0, 0], [0, 1, 0], [0, 0, 1]]).dim
        2
        """
        # Qhull is slow to import, and only this method needs it.
        from pymc_geodesic.polytope.hull import compute_hull_constraints

        vertices, labels = read_vertices(points, names)
        with report_progress("Computing the convex hull"):
            hull = compute_hull_constraints(vertices)
        constraints, labels = read_constraints(*hull, None, None, labels)
        if len(constraints.b_eq):
            # The points satisfy the equalities only to their own precision.
            constraints = replace(constraints, precision=float(np.finfo(vertices.dtype).eps))
        polytope = cls.__new__(cls)
        polytope._initialize(constraints, labels)
        return polytope

    def _initialize(self, constraints: Constraints, labels: list | None) -> None:
        self.constraints = constraints
        with report_progress("Presolving the constraints"):
            self.reduced = presolve_with_caps(constraints)
        self.names = constraints.names
        self.labels = labels

    @property
    def dim(self) -> int:
        """The affine dimension."""
        return self.reduced.dim

    @property
    def centre(self) -> Floats:
        """A point in the relative interior, far from the boundary."""
        return self.reduced.postsolved_centre

    @property
    def fixed(self) -> dict[str, float]:
        """The value of each variable that the constraints fix, by name."""
        constant = np.flatnonzero(np.diff(self.reduced.postsolve_map.indptr) == 0).tolist()
        return {self.names[j]: float(self.reduced.offset[j]) for j in constant}

    def slacks(self, x: Any) -> Floats:
        """Compute the slacks ``b_ub - A_ub x``.

        Parameters
        ----------
        x
            One point, or an array with the variables along its last axis.

        Returns
        -------
        numpy.ndarray
            The slacks, with the rows of ``A_ub`` along the last axis.

        Examples
        --------
        >>> Polytope([[1, 1], [1, -1]], [3, 0]).slacks([1, 2])
        array([0., 1.])
        """
        return self.constraints.b_ub - _multiply_points(
            self.constraints.A_ub, read_points(x, list(self.names), self.labels)
        )

    def contains(self, x: Any, *, rtol: float = 1e-9) -> Bools | np.bool_:
        """Test whether points are in the set.

        Parameters
        ----------
        x
            One point, or an array with the variables along its last axis.
        rtol
            Each variable may deviate by round-off, and by ``rtol`` times the smaller of its
            absolute value and its scale in the set.

        Returns
        -------
        numpy.bool or numpy.ndarray
            One boolean for each point.

        Examples
        --------
        >>> Polytope([1, 1], 1, lb=0).contains([[0.5, 0.5], [0.5, 0.6]])
        array([ True, False])
        """
        # Numba is slow to import, and presolve does not need it.
        from pymc_geodesic.sampling.feasibility import Feasibility

        x = read_points(x, list(self.names), self.labels)
        with report_progress("Testing the points"):
            feasibility = Feasibility(self.constraints, self.reduced, rtol)
            violated = feasibility.find_violations(x.reshape(-1, x.shape[-1]))
        return violated.reshape(x.shape[:-1]) < 0

    def ranges(self, names: Any = None, progressbar: bool = True) -> Any:
        """Compute each variable's minimum and maximum over the set.

        For a cobra model this is flux variability analysis, with no objective.

        Parameters
        ----------
        names
            The variables to solve for, in the table's order; by default all.
        progressbar
            Whether to show a progress bar.

        Returns
        -------
        pandas.DataFrame
            A row for each variable, with its ``minimum`` and ``maximum``, which may be infinite.

        Raises
        ------
        FloatingPointError
            If a solution cannot be verified in double precision. The message names the variable.

        Examples
        --------
        >>> Polytope([1, 2], 4, lb=0, names=["a", "b"]).ranges(progressbar=False)
           minimum  maximum
        a      0.0      4.0
        b      0.0      2.0
        """
        # pandas is slow to import, and presolve does not need it.
        import pandas as pd

        from pymc_geodesic.polytope.ranges import compute_ranges

        labels = self.labels or list(self.names)
        indices = read_indices(names, labels)
        with report_progress("Finding ranges", progressbar):
            table = compute_ranges(self.constraints, self.reduced, indices, progressbar)
        return pd.DataFrame(table, [labels[i] for i in indices], ["minimum", "maximum"])

    def log_volume(
        self, *, error: float = 0.05, random_seed: Any = None, progressbar: bool = True
    ) -> Estimate:
        """Estimate the log of the Euclidean volume within the affine hull.

        Parameters
        ----------
        error
            The standard error to reach, which is about the volume's relative error. Time grows
            with the inverse of its square.
        random_seed
            Anything that ``numpy.random.default_rng`` accepts.
        progressbar
            Whether to show a progress bar.

        Returns
        -------
        Estimate
            The log volume and its standard error. A single point has volume 1.

        Raises
        ------
        UnboundedError
            If the set is unbounded.

        Examples
        --------
        >>> triangle = Polytope([1, 1], 1, lb=0)
        >>> estimate = triangle.log_volume(error=0.01, random_seed=0, progressbar=False)
        >>> round(float(np.exp(estimate.value)), 1)
        0.5
        """
        with report_progress("Checking that the set is bounded", progressbar):
            require_bounded(self.constraints, self.reduced, "finite volume")
        from pymc_geodesic.bridge_sampling.tempering import Integrand, estimate_log_integrals
        from pymc_geodesic.polytope.uniform import choose_tune_length
        from pymc_geodesic.sampling.chain import Chain
        from pymc_geodesic.sampling.geodesic_factory import GeodesicFactory
        from pymc_geodesic.sampling.selection import select_kernel

        @cache
        def get_factory() -> Any:
            if self.reduced.has_many_rows:
                return select_kernel(self.reduced, "auto")
            return GeodesicFactory(self.reduced)

        def create_chain(rng: np.random.Generator, index: int) -> Chain:
            factory = get_factory()
            tune = choose_tune_length(self.constraints) // factory.transitions_per_tuning_draw
            return Chain.start(factory, rng, tune).warm_up(tune)

        uniform = Integrand("the volume", self.reduced, create_chain)
        with report_progress("Estimating the volume", progressbar):
            rng = np.random.default_rng(random_seed)
            return estimate_log_integrals([uniform], error, rng, progressbar)

    def sample(
        self,
        draws: int | None = None,
        *,
        chains: int = 4,
        tune: int | None = None,
        thin: int = 1,
        cores: int | None = None,
        random_seed: Any = None,
        min_ess: float | None = None,
        executor: Executor | None = None,
        progressbar: bool = True,
        compute_convergence_checks: bool = True,
        move: Literal["auto", "geodesic", "billiard"] = "auto",
    ) -> Any:
        """Draw uniformly from the set, which must be bounded.

        Parameters
        ----------
        draws
            Kept draws for each chain: by default 1,000, or as many as ``min_ess`` requires.
        chains
            Independent chains, each with its own initial point and warm-up.
        tune
            Warm-up draws for each chain; by default enough for 100 trajectories, or 1,000 under a
            long cap on fluxes.
        thin
            Keep one draw in this many.
        cores
            Threads that run the chains; by default one for each core.
        random_seed
            Anything that ``numpy.random.default_rng`` accepts. A seed gives the same draws on any
            number of cores and on any executor.
        min_ess
            Sample until every coordinate and slack has this bulk and tail ESS, and an R-hat of at
            most 1.01 (1.05 if ``min_ess`` is under 400).
        executor
            Runs the chains instead of local threads, for example on a Dask, Ray or MPI cluster.
        progressbar
            Whether to show a progress bar.
        compute_convergence_checks
            Warn of divergences, a high R-hat or a low ESS, as ``pm.sample`` does.
        move
            The geodesic walk, or a billiard in a constant metric; by default the one with the lower
            estimated cost. The trace's attribute ``move`` records which ran. Unless it is
            ``"geodesic"``, blocks of variables that share no constraint get separate chains.

        Returns
        -------
        xarray.DataTree
            A trace with the variable ``x``. After Ctrl-C, it holds the draws so far.

        Raises
        ------
        UnboundedError
            If the set is unbounded.

        Examples
        --------
        >>> simplex = Polytope(A_eq=[1, 1, 1], b_eq=1, lb=0)
        >>> simplex.sample(500, random_seed=0, progressbar=False).posterior["x"].shape
        (4, 500, 3)
        """
        with report_progress("Checking that the set is bounded", progressbar):
            require_bounded(self.constraints, self.reduced)
        # Numba and xarray are slow to import, and only sampling needs them.
        from pymc_geodesic.polytope.uniform import sample_uniform

        with report_progress("Sampling", progressbar):
            return sample_uniform(
                self.constraints,
                self.reduced,
                draws,
                chains=chains,
                tune=tune,
                thin=thin,
                cores=cores,
                random_seed=random_seed,
                min_ess=min_ess,
                executor=executor,
                progressbar=progressbar,
                compute_convergence_checks=compute_convergence_checks,
                move=move,
            )

    def __repr__(self) -> str:
        c, r = self.constraints, self.reduced
        n, fixed = len(c.lb), list(self.fixed.items())
        stated_count = _count_finite(c.b_ub, c.lb, c.ub)
        reduced_count = _count_finite(r.lower, r.upper, r.row_lower, r.row_upper)
        lines = [
            f"Polytope of dimension {self.dim}",
            f"  as stated:      {_format_counts(n, len(c.b_eq), stated_count)}",
            f"  after presolve: {_format_counts(len(r.centre), len(r.f), reduced_count)}",
        ]
        if c.caps:
            lines.append(f"  caps on |x|:    {', '.join(c.caps.names)}")
        if fixed:
            shown = ", ".join(f"{name} = {value:g}" for name, value in fixed[:4])
            more = f" and {len(fixed) - 4} more" if len(fixed) > 4 else ""
            lines.append(f"  fixed:          {shown}{more}")
        return "\n".join(lines)


def _multiply_points(matrix: Any, x: Floats) -> Floats:
    """Return ``matrix @ point`` for each point along the last axis of ``x``."""
    return (matrix @ x.reshape(-1, x.shape[-1]).T).T.reshape(*x.shape[:-1], matrix.shape[0])


def _count_finite(*limits: Floats) -> int:
    return int(np.isfinite(np.concatenate(limits)).sum())


def _format_counts(variables: int, equalities: int, inequalities: int) -> str:
    return (
        f"{variables} variable{'' if variables == 1 else 's'}, "
        f"{equalities} equalit{'y' if equalities == 1 else 'ies'}, "
        f"{inequalities} inequalit{'y' if inequalities == 1 else 'ies'}"
    )
