"""The graph of the nonlinear constraints' sparse Jacobian: two products, repeated over colours.

The outer variables, such as a covariance kernel's hyperparameters, use forward mode. The inner ones
use whichever mode is cheaper. `metrics.differences` takes the second derivatives from this graph.
"""

from contextlib import suppress
from functools import partial
from math import prod
from typing import NamedTuple

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import NullTypeGradError
from pytensor.graph.basic import Variable
from pytensor.graph.replace import vectorize_graph
from scipy.sparse import csr_array

from pymc_geodesic.common.arrays import Bools, Ints
from pymc_geodesic.linalg.colouring import colour_columns
from pymc_geodesic.linalg.csr import get_row_indices
from pymc_geodesic.metrics.differences import JacobianLayout
from pymc_geodesic.model.graph.cost import count_node_operations
from pymc_geodesic.model.graph.evaluation import evaluate_graph
from pymc_geodesic.model.graph.loop import build_loop
from pymc_geodesic.model.graph.rewrites import simplify_graphs
from pymc_geodesic.model.graph.traversal import (
    find_varying_nodes,
    rebuild_graph,
    sort_nodes,
    substitute_variables,
)
from pymc_geodesic.model.graph.vector_ops import rewrite_vector_operations

_NODE_COST = 500
"""The overhead of a node, such as an allocation, in floating-point operations."""


class _Plan(NamedTuple):
    cost: float
    """Of one Jacobian and its differences, in floating-point operations."""
    inner: list[Variable]
    is_reverse: bool
    """Whether the inner variables use reverse mode."""
    is_affine: bool
    """Whether the slacks are affine in the inner variables."""
    is_vectorized: bool
    """Whether all colours are computed at once, which is faster if no single product is needed."""
    outer_colours: Ints
    """For each column, or -1 if it is not outer."""
    inner_colours: Ints
    """For each row in reverse mode, and otherwise for each column."""


class JacobianGraph:
    """The derivatives of the vector ``slacks`` in ``inputs``, with the sparsity ``pattern``."""

    def __init__(self, slacks: Variable, inputs: list[Variable], pattern: csr_array) -> None:
        self._slacks, self._pattern = pt.specify_shape(slacks, pattern.shape[0]), pattern
        ends = np.cumsum([prod(variable.type.shape) for variable in inputs])
        spans = np.split(np.arange(pattern.shape[1]), ends[:-1])
        is_used = np.bincount(pattern.indices, minlength=pattern.shape[1]) > 0
        pairs = zip(inputs, spans, strict=True)
        self._columns = {variable: span for variable, span in pairs if is_used[span].any()}
        self._row_weights = self._slacks.type()
        cotangents = {self._slacks: self._row_weights}
        gradients = pt.grad(
            None, [*self._columns], known_grads=cotangents, disconnected_inputs="ignore"
        )
        self._vjps = dict(zip(self._columns, gradients, strict=True))
        self._index = pt.lscalar("colour")
        for plan in sorted(self._list_plans(), key=lambda plan: plan.cost):
            self._plan = plan
            # An Op's pullback may not be differentiable. One plan needs no forward mode.
            with suppress(NotImplementedError, NullTypeGradError):
                self._jvp = self._build_jvp()
                break
        self.layout = self._build_layout()

    def build(self, row_weights: Variable) -> Variable:
        """Return the slacks followed by the derivatives.

        If the vector ``row_weights`` is not empty, their product with the inner columns of the
        Jacobian replaces the derivatives.
        """
        plan, index, row_count = self._plan, self._index, self._pattern.shape[0]
        loops, is_product = {}, pt.constant(False)
        if plan.inner and (plan.is_reverse or not plan.is_affine):
            seed = pt.eq(plan.inner_colours, index) if plan.is_reverse else pt.zeros(row_count)
            if not plan.is_affine:
                is_product = row_weights.shape[0] > 0
                padded = pt.concatenate([row_weights, pt.zeros(row_count)])[:row_count]
                seed = pt.switch(is_product, pt.specify_shape(padded, row_count), seed)
            vjp = pt.concatenate([self._vjps[variable].ravel() for variable in plan.inner])
            (vjp,) = substitute_variables([vjp], {self._row_weights: seed.astype("float64")})
            count = pt.switch(is_product, 1, self._count_reverse_products())
            loops[vjp] = int(np.count_nonzero(self.layout.is_inner)), count
        if self._jvp is not None:
            forward_count = self._get_forward_colours().max() + 1
            loops[self._jvp] = row_count, pt.switch(is_product, 0, forward_count)
        # Shapes must be folded first, or they would enter a loop as inputs.
        slacks, *bodies = simplify_graphs([self._slacks, *loops])
        products = [
            _vectorize(body, length, index, int(evaluate_graph([count])[0]))
            if plan.is_vectorized
            else build_loop(
                rebuild_graph([body], rewrite_vector_operations)[0], length, index, count
            )
            for body, (length, count) in zip(bodies, loops.values(), strict=True)
        ]
        return pt.concatenate([slacks, *products])

    def _list_plans(self) -> list[_Plan]:
        """Plan both modes for each split into smaller outer and larger inner variables."""
        sizes = {variable: len(columns) for variable, columns in self._columns.items()}
        variables, plans = list(sizes), []
        primal_cost = self._estimate_cost(variables)
        nodes = sort_nodes(self._vjps.values())
        can_vectorize = all(
            type(node.op).__module__.startswith(("pytensor.", "pymc.")) for node in nodes
        )
        for min_inner_size in [*sorted(set(sizes.values())), np.inf]:
            inner = [variable for variable, size in sizes.items() if size >= min_inner_size]
            outer = [variable for variable, size in sizes.items() if size < min_inner_size]
            vjps = [self._vjps[variable] for variable in inner]
            varying = [v for node in find_varying_nodes(vjps, inner) for v in node.outputs]
            is_affine = set(vjps).isdisjoint(inner + varying)
            is_vectorized = is_affine and can_vectorize
            estimate_cost = partial(self._estimate_cost, is_vectorized=is_vectorized)
            outer_colours = self._colour_columns(outer)
            outer_count = int(outer_colours.max(initial=-1)) + 1
            row_colours = colour_columns(self._pattern[:, self._mask_columns(inner)].T.tocsr())
            for is_reverse, colours in ((True, row_colours), (False, self._colour_columns(inner))):
                count = int(colours.max(initial=-1)) + 1 if inner else 0
                if is_reverse:
                    cost = estimate_cost(outer, outer_count) + estimate_cost(inner, count)
                else:
                    cost = estimate_cost(variables, outer_count + count)
                cost = (1 + outer_count) * (primal_cost + cost)
                cost += 0 if is_affine else count * (primal_cost + estimate_cost(inner))
                modes = is_reverse, is_affine, is_vectorized
                plans.append(_Plan(cost, inner, *modes, outer_colours, colours))
        return plans

    def _estimate_cost(
        self, variables: list[Variable], count: int = 1, *, is_vectorized: bool = False
    ) -> float:
        """Estimate the cost of ``count`` products in ``variables`` by the nodes that use them."""
        nodes = find_varying_nodes([self._slacks], variables)
        overhead = _NODE_COST * len(nodes) * (1 if is_vectorized else count)
        return overhead + count * sum(map(count_node_operations, nodes))

    def _mask_columns(self, variables: list[Variable]) -> Bools:
        mask = np.zeros(self._pattern.shape[1], bool)
        for variable in variables:
            mask[self._columns[variable]] = True
        return mask

    def _colour_columns(self, variables: list[Variable]) -> Ints:
        """Return a colour for each column of ``variables``, and -1 for the other columns."""
        mask = self._mask_columns(variables)
        colours = np.full(len(mask), -1)
        colours[mask] = colour_columns(self._pattern[:, mask])
        return colours

    def _count_reverse_products(self) -> int:
        plan = self._plan
        return int(plan.inner_colours.max()) + 1 if plan.inner and plan.is_reverse else 0

    def _get_forward_colours(self) -> Ints:
        outer, inner = self._plan.outer_colours, self._plan.inner_colours
        if self._plan.is_reverse:
            return outer
        return np.where(inner >= 0, outer.max() + 1 + inner, outer)

    def _build_jvp(self) -> Variable | None:
        """Return the sum of the Jacobian's columns of one forward colour, if there are any."""
        colours = self._get_forward_colours()
        terms = [
            (self._vjps[variable] * pt.eq(colours[span].reshape(variable.type.shape), self._index))
            for variable, span in self._columns.items()
            if colours[span[0]] >= 0
        ]
        if not terms:
            return None
        # The VJP is linear in the weights, so its own VJP with respect to them is the JVP.
        total, weights = pt.add(*map(pt.sum, terms)), self._row_weights
        jvp = pt.grad(total, weights, disconnected_inputs="ignore")
        return substitute_variables([jvp], {weights: pt.zeros(weights.type.shape, "float64")})[0]

    def _build_layout(self) -> JacobianLayout:
        plan, pattern, is_inner = self._plan, self._pattern, self._mask_columns(self._plan.inner)
        rows, columns, row_count = get_row_indices(pattern), pattern.indices, pattern.shape[0]
        inner_count, forward_colours = np.count_nonzero(is_inner), self._get_forward_colours()
        forward_start = self._count_reverse_products() * inner_count
        inner_colours = plan.inner_colours[rows if plan.is_reverse else columns]
        sources = np.where(
            forward_colours[columns] >= 0,
            forward_start + forward_colours[columns] * row_count + rows,
            inner_colours * inner_count + (np.cumsum(is_inner) - 1)[columns],
        )
        colours = np.where(
            is_inner[columns],
            -1 if plan.is_affine else plan.outer_colours.max() + 1 + inner_colours,
            plan.outer_colours[columns],
        )
        length = int(forward_start + (forward_colours.max() + 1) * row_count)
        return JacobianLayout(pattern, sources, length, colours, is_inner, plan.is_reverse)


def _vectorize(body: Variable, length: int, index: Variable, count: int) -> Variable:
    """Return what `build_loop` does, as one graph with a batch axis."""
    if count == 1:
        return substitute_variables([body], {index: pt.constant(0, dtype="int64")})[0]
    batch = vectorize_graph(body, {index: pt.constant(np.arange(count, dtype=np.int64))})
    return pt.broadcast_to(batch, (count, length)).ravel()
