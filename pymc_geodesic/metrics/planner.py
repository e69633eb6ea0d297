"""Choose a back end for each independent block of the constraints, and build the metric."""

from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
from scipy import sparse

from pymc_geodesic.common.arrays import Bools, Floats, Ints
from pymc_geodesic.common.errors import TooCoupledError
from pymc_geodesic.common.memory import require_memory
from pymc_geodesic.linalg import csr
from pymc_geodesic.linalg.conditioning import condition_rows
from pymc_geodesic.metrics import costs
from pymc_geodesic.metrics.barrier import Metric
from pymc_geodesic.metrics.coordinates import BarrierCoordinates
from pymc_geodesic.metrics.dense import (
    Tableau,
    build_dense_block,
    compute_block_basis,
    pivot_tableau,
)
from pymc_geodesic.metrics.factorization import Factorization
from pymc_geodesic.metrics.nonlinear import NonlinearConstraints, build_jacobian_product
from pymc_geodesic.metrics.parameters import MetricParameters
from pymc_geodesic.metrics.primal import build_primal_factor, factor_primal
from pymc_geodesic.metrics.primal_plan import PrimalPlan, list_primal_plans
from pymc_geodesic.metrics.refinement import build_refinement
from pymc_geodesic.metrics.sparse import SparseFactor, build_sparse_factor, measure_row_dependence
from pymc_geodesic.metrics.symbolic import Elimination, plan_elimination
from pymc_geodesic.metrics.woodbury import build_woodbury_correction

Backend = Literal["auto", "dense", "sparse"]

_MAX_CONDITION = 1e6
"""Above this condition estimate, a solve is too inaccurate for an integration step."""
_MIN_COST_FOR_PRIMAL, _MIN_PRIMAL_SPEEDUP = 50_000, 1.5
"""Linear constraints get a primal factor only if a step costs more nanoseconds than the first
value, and the speed-up exceeds the second. The other back ends are more accurate at tiny slacks."""
MAX_COUPLED_CONSTRAINTS = 1000
"""They share one dense factor. With this many on as many variables, a step takes about 0.2 s."""
_BYTES_PER_ELEMENT = 40


class Equalities(NamedTuple):
    """The equalities ``E v = f`` that are assigned to the sparse back end."""

    rows: Ints
    """Their indices among the equalities of the `BarrierCoordinates`."""
    E: sparse.csr_array
    f: Floats
    elimination: Elimination


class MetricPlan(NamedTuple):
    """A metric's parameters, and the assignment of coordinates to back ends under them."""

    parameters: MetricParameters
    equalities: Equalities
    blocks: list[Tableau]
    includes_low_rank: bool
    """Whether one dense factor covers every coordinate, and therefore includes U."""
    has_nonlinear: bool
    """False if the nonlinear constraints are absent or inactive."""
    primal: PrimalPlan | None = None

    @property
    def is_single_block(self) -> bool:
        """Whether one block of the dense back end holds the whole metric."""
        return self.includes_low_rank and not self.primal

    @property
    def is_diagonal(self) -> bool:
        """Whether the parameters affect only the Hessian diagonal of the sparse back end."""
        has_other_terms = self.has_nonlinear or len(self.parameters.low_rank_factor)
        return not (self.blocks or self.primal or has_other_terms or self.parameters.potential)


class Planner:
    """Estimates the cost of each back end on ``space``, and chooses between them.

    ``jacobian_pattern`` is the sparsity pattern in x of the nonlinear constraints, if any.
    """

    def __init__(
        self,
        space: BarrierCoordinates,
        backend: Backend,
        jacobian_pattern: sparse.csr_array | None = None,
    ) -> None:
        self.space, self.backend, self._jacobian_pattern = space, backend, jacobian_pattern
        self._nonlinear_count = 0 if jacobian_pattern is None else jacobian_pattern.shape[0]
        block_count, labels = csr.label_blocks(space.E)
        self._coordinate_labels, self._row_labels = labels[: space.size], labels[space.size :]
        sizes = np.bincount(self._coordinate_labels, minlength=block_count)
        dims = sizes - np.bincount(self._row_labels, minlength=block_count)
        dense_cost = costs.estimate_dense_cost(sizes, dims)
        column_counts = np.bincount(space.E.indices, minlength=space.size)
        assembly_cost = costs.estimate_assembly_cost(column_counts)
        sparse_cost = np.bincount(self._coordinate_labels, assembly_cost, block_count)

        # For some blocks the cost of assembly rules out the sparse back end before any analysis.
        may_be_dense = (dims > 0) & (backend != "sparse")
        self._is_dense = may_be_dense & (dense_cost < sparse_cost)
        _require_factor_memory(np.minimum(sizes * dims, sparse_cost), "the metric's factor")
        self._equalities = self._plan_sparse_equalities(self._is_dense)
        elimination = self._equalities.elimination
        ordered_labels = self._row_labels[self._equalities.rows[elimination.order]]
        sparse_cost += np.bincount(ordered_labels, elimination.column_costs, block_count)
        if np.any((is_dense := may_be_dense & (dense_cost < sparse_cost)) != self._is_dense):
            self._is_dense, self._equalities = is_dense, self._plan_sparse_equalities(is_dense)
        self._blockwise_cost = float(np.where(self._is_dense, dense_cost, sparse_cost).sum())
        sparse_count = self._equalities.E.nnz + len(self._equalities.elimination.rows)
        dense_count = int(np.sum(sizes * dims * self._is_dense))
        self.solve_cost = costs.estimate_solve_cost(space.size, sparse_count, dense_count)
        self._full_dense_cost = float(costs.estimate_dense_cost(space.size, space.dim))
        dense_solve_cost = costs.estimate_solve_cost(space.size, 0, space.size * space.dim)
        self._full_dense_cost += costs.estimate_low_rank_cost(
            self._nonlinear_count, space.size, dense_solve_cost
        )
        self._primal_plans = self._list_primal_plans()
        self._check_coupled_count()

    def _list_primal_plans(self) -> list[PrimalPlan]:
        space, backend, cost = self.space, self.backend, self._estimate_nonprimal_cost(0)
        if self._jacobian_pattern is not None and space.dim and backend != "dense":
            pattern = build_jacobian_product(space, self._jacobian_pattern).pattern
            plans = list_primal_plans(space, pattern, cost if backend == "auto" else np.inf)
            return [plan for plan in plans if backend == "auto" or not plan.is_dense]
        if backend == "auto" and space.is_row.sum() > space.dim and cost > _MIN_COST_FOR_PRIMAL:
            budget = cost / _MIN_PRIMAL_SPEEDUP
            plans = list_primal_plans(space, sparse.csr_array((0, space.size)), budget)
            return [plan for plan in plans if not plan.is_dense and plan.estimate_cost(0) < budget]
        return []

    def _check_coupled_count(self) -> None:
        count = min([self._nonlinear_count, *(plan.coupled_count for plan in self._primal_plans)])
        if count > MAX_COUPLED_CONSTRAINTS:
            seconds = self.estimate_linear_algebra_cost(0) / 1e9
            raise TooCoupledError(
                f"{count:,} nonlinear constraints are coupled through their variables, and the "
                f"limit is {MAX_COUPLED_CONSTRAINTS:,}: each integration step would take about "
                f"{seconds:.1f} s, and a run takes 100,000 steps or more. Pass fewer elements to "
                "`constrain`, or restate the constraint as a linear one."
            )

    def rescale(self, factor: float) -> Planner:
        """Return the planner for the coordinates multiplied by ``factor``."""
        if factor == 1:
            return self
        return Planner(self.space.rescale(factor), self.backend, self._jacobian_pattern)

    def estimate_step_cost(self, rank: int, gradient_flops: float = 0.0) -> float:
        """Estimate the nanoseconds of one integration step when U has ``rank`` rows.

        Without inequalities the factor is constant, and a step takes one solve.
        """
        size = self.space.size
        if self.space.bounded_count or self._nonlinear_count:
            return costs.estimate_step_cost(
                size, gradient_flops
            ) + self.estimate_linear_algebra_cost(rank)
        return self.estimate_constant_step_cost(rank, gradient_flops)

    def estimate_constant_step_cost(self, rank: int, gradient_flops: float) -> float:
        """Estimate the same under a constant metric, without any reflections."""
        size = self.space.size
        solve_cost = self.solve_cost + costs.estimate_solve_cost(0, 0, rank * size)
        solve_cost = min(solve_cost, costs.estimate_solve_cost(size, 0, size * self.space.dim))
        return costs.estimate_unconstrained_step_cost(size, gradient_flops) + solve_cost

    def estimate_linear_algebra_cost(self, rank: int) -> float:
        """Estimate the nanoseconds of a step's linear algebra when U has ``rank`` rows."""
        primal_costs = (plan.estimate_cost(rank) for plan in self._primal_plans)
        return min([self._estimate_nonprimal_cost(rank), *primal_costs])

    def _estimate_nonprimal_cost(self, rank: int) -> float:
        """Estimate the same with every nonlinear constraint as a Woodbury row."""
        blockwise_cost = self._blockwise_cost + costs.estimate_low_rank_cost(
            rank + self._nonlinear_count, self.space.size, self.solve_cost
        )
        if self.backend == "auto":
            return min(blockwise_cost, self._full_dense_cost)
        return blockwise_cost if self.backend == "sparse" else self._full_dense_cost

    def plan(
        self,
        parameters: MetricParameters,
        previous: MetricPlan | None = None,
        *,
        stays_typical: bool = False,
    ) -> MetricPlan:
        """Choose the back ends for ``parameters``, reusing the equalities of ``previous`` if equal.

        ``stays_typical`` asserts that no slack will be far smaller than it is in a typical draw.
        """
        space, rank = self.space, len(parameters.low_rank_factor)
        has_nonlinear = self._nonlinear_count > 0
        if primal := self._choose_primal_plan(parameters, stays_typical):
            return MetricPlan(
                parameters, self._empty_equalities, [], primal.is_dense, has_nonlinear, primal
            )
        if self._estimate_nonprimal_cost(rank) == self._full_dense_cost:
            _require_factor_memory(space.size * space.dim, "the dense back end")
            tableau = pivot_tableau(
                np.arange(space.size),
                self._full_basis,
                parameters.scale,
                parameters.low_rank_factor,
            )
            if self.backend == "dense" or not parameters.is_singular[tableau.basic_indices].any():
                return MetricPlan(
                    parameters, self._empty_equalities, [tableau], True, has_nonlinear
                )
        blocks, is_dense, empty_factor = [], self._is_dense.copy(), parameters.low_rank_factor[:0]
        for label, (coordinates, basis) in self._block_bases.items():
            tableau = pivot_tableau(coordinates, basis, parameters.scale, empty_factor)
            # A dense block is accurate enough for a singular bound only on a nonbasic variable.
            is_dense[label] = not parameters.is_singular[tableau.basic_indices].any()
            if is_dense[label]:
                blocks.append(tableau)
        if previous and np.array_equal(previous.equalities.rows, self._find_sparse_rows(is_dense)):
            equalities = previous.equalities
        elif np.array_equal(is_dense, self._is_dense):
            equalities = self._equalities
        else:
            equalities = self._plan_sparse_equalities(is_dense)
        return MetricPlan(parameters, equalities, blocks, False, has_nonlinear)

    def _choose_primal_plan(
        self, parameters: MetricParameters, stays_typical: bool
    ) -> PrimalPlan | None:
        """Return the cheapest primal plan, unless another back end is cheaper or more accurate."""
        rank = len(parameters.low_rank_factor)
        primal = min(self._primal_plans, key=lambda plan: plan.estimate_cost(rank), default=None)
        if primal is None or not (
            self._nonlinear_count or (stays_typical and _is_well_conditioned(primal, parameters))
        ):
            return None
        is_cheaper = primal.estimate_cost(rank) < self._estimate_nonprimal_cost(rank)
        if not (is_cheaper or self.backend == "sparse"):
            return None
        # As in a dense block, only a nonbasic variable is accurate enough for a singular bound.
        is_basic = csr.count_row_nonzeros(primal.basis) > 1
        is_required = self._nonlinear_count > MAX_COUPLED_CONSTRAINTS
        return primal if is_required or not parameters.is_singular[is_basic].any() else None

    def condition_plan(self, plan: MetricPlan, metric: Metric | None) -> MetricPlan:
        """Return ``plan``, or a copy with recombined equalities if they are nearly dependent.

        ``metric`` is built from ``plan`` and factored at a typical point, or None if that failed.
        """
        rows, E, _, elimination = plan.equalities
        if len(rows) < 2 or (
            metric
            and measure_row_dependence(metric.factorization.sparse, E, elimination) < _MAX_CONDITION
        ):
            return plan
        E, f = condition_rows(self.space.E[rows], self.space.f[rows], plan.parameters.scale)
        return plan._replace(equalities=Equalities(rows, E, f, plan_elimination(E)))

    def _find_sparse_rows(self, is_dense: Bools) -> Ints:
        return np.flatnonzero(~is_dense[self._row_labels])

    def _plan_sparse_equalities(self, is_dense: Bools) -> Equalities:
        rows = self._find_sparse_rows(is_dense)
        E = self.space.E[rows]
        return Equalities(rows, E, self.space.f[rows], plan_elimination(E))

    @cached_property
    def linear_planner(self) -> Planner:
        """The planner for the same space without its nonlinear constraints."""
        return Planner(self.space, self.backend) if self._nonlinear_count else self

    @cached_property
    def _empty_equalities(self) -> Equalities:
        return self._plan_sparse_equalities(np.ones_like(self._is_dense))

    @cached_property
    def _full_basis(self) -> Floats:
        space = self.space
        return compute_block_basis(space, np.arange(space.size), np.arange(len(space.f)))

    @cached_property
    def _block_bases(self) -> dict[int, tuple[Ints, Floats]]:
        """The coordinates and null-space basis of each dense block, by its label."""
        bases = {}
        for label in np.flatnonzero(self._is_dense).tolist():
            coordinates = np.flatnonzero(self._coordinate_labels == label)
            rows = np.flatnonzero(self._row_labels == label)
            bases[label] = coordinates, compute_block_basis(self.space, coordinates, rows)
        return bases


def _is_well_conditioned(plan: PrimalPlan, parameters: MetricParameters) -> bool:
    """Return whether the condition at typical slacks leaves a margin for a run's smallest ones."""
    factor = build_primal_factor(plan, parameters.low_rank_factor[:0], np.zeros(0))
    hessian_diagonal = parameters.scale**-2.0
    is_factored = factor_primal(factor, hessian_diagonal, np.zeros(len(hessian_diagonal)))
    return is_factored and factor.condition_estimate < _MAX_CONDITION


def _require_factor_memory(element_counts: Floats | int, purpose: str) -> None:
    require_memory(_BYTES_PER_ELEMENT * float(np.sum(element_counts)), purpose)


def build_metric(
    space: BarrierCoordinates,
    plan: MetricPlan,
    nonlinear: NonlinearConstraints,
    factor: SparseFactor | None = None,
) -> Metric:
    """Allocate the metric for ``plan``, without factoring it.

    To reuse the ``factorization.sparse`` of a metric with the same equalities, pass ``factor``.
    """
    parameters, nonlinear_count = plan.parameters, len(nonlinear.row_owners)
    bound_count, rank = len(parameters.weights), len(parameters.low_rank_factor)
    included, excluded = np.split(parameters.low_rank_factor, [rank * plan.includes_low_rank])
    factor = factor or build_sparse_factor(*plan.equalities[1:])
    dense = [
        build_dense_block(
            tableau, space.bounded_count, parameters.diagonal, included, factor.inverse_diagonal
        )
        for tableau in plan.blocks
    ]
    for index, matrix in enumerate(nonlinear.matrices):
        matrix.weight = 1 if parameters.matrix_weights is None else parameters.matrix_weights[index]
    primal, woodbury_indices = [], np.arange(nonlinear_count)
    if plan.primal:
        primal = [build_primal_factor(plan.primal, included, nonlinear.rows.values)]
        woodbury_indices = np.flatnonzero(~plan.primal.is_included)
    return Metric(
        lower=space.lower,
        upper=space.upper,
        weights=parameters.weights.copy(),
        diagonal=parameters.diagonal,
        low_rank_factor=parameters.low_rank_factor,
        nonlinear=nonlinear,
        is_constant=bool(parameters.potential) or bound_count + len(nonlinear.slack) == 0,
        inverse_slack=np.zeros(bound_count),
        bound_hessian=np.zeros(bound_count),
        hessian_diagonal=np.zeros(space.size),
        variance=np.zeros(space.size),
        leverage=np.zeros(bound_count),
        factorization=Factorization(sparse=factor, dense=dense, primal=primal),
        woodbury=build_woodbury_correction(excluded, woodbury_indices, nonlinear_count),
        refinement=build_refinement(space.size, rank, nonlinear_count),
        low_rank_product=np.zeros(rank),
        zero_force=np.zeros(space.size),
    )
