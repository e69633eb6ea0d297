"""Reformulate a relation that is equivalent to linear ones, or to several smooth ones."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import reduce
from operator import mul

import numpy as np
import pymc as pm
import pytensor.scalar as ps
import pytensor.tensor as pt
from pymc.distributions import transforms as tr
from pytensor.graph.basic import Variable
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.math import Max, Min, Sum

from pymc_geodesic.model.constraints.expansion import expand_to_linear_form
from pymc_geodesic.model.constraints.relations import Relation
from pymc_geodesic.model.constraints.smoothness import find_nonsmooth_nodes
from pymc_geodesic.model.constraints.supports import get_default_transform
from pymc_geodesic.model.graph.evaluation import evaluate_graph, get_shape, is_constant_equal_to
from pymc_geodesic.model.graph.linearity import FormReader, NonlinearError
from pymc_geodesic.model.graph.op_groups import IDENTITY_OPS, REARRANGING_OPS
from pymc_geodesic.model.graph.traversal import get_op, is_constant, substitute_variables

# The inverse of each increasing function, which is infinite outside the function's range.
_INVERSES: dict[type, Callable[[Variable], Variable]] = {
    ps.Exp: lambda c: pt.log(pt.maximum(c, 0)),
    ps.Sigmoid: lambda c: pt.log(pt.maximum(c, 0)) - pt.log1p(-pt.minimum(c, 1)),
    ps.Softplus: lambda c: pt.maximum(c, 0) + pt.log(-pt.expm1(-pt.maximum(c, 0))),
    ps.Tanh: lambda c: pt.arctanh(pt.clip(c, -1, 1)),
    ps.Log: pt.exp,
    ps.Log1p: pt.expm1,
    ps.Sqrt: lambda c: pt.where(c < 0, -np.inf, c**2),
}
_MIN_ARGUMENTS = {ps.Log: 0.0, ps.Log1p: -1.0, ps.Sqrt: 0.0}


class Reformulator:
    """Rewrites a relation without changing its feasible set, up to the boundary, for any data."""

    def __init__(self, model: pm.Model, reader: FormReader) -> None:
        self._model, self._free_rvs, self._reader = model, set(model.free_RVs), reader

    def reformulate(self, relation: Relation) -> list[Relation]:
        """Return relations jointly equivalent to ``relation``, linear where that can be proven."""
        if self._is_linear(relation):
            return [relation]
        left, right = pt.as_tensor(relation.left), pt.as_tensor(relation.right)
        for sides in self._generate_rewrites(left, right, relation.is_equality):
            parts = [
                replace(relation, left=new_left, right=new_right) for new_left, new_right in sides
            ]
            parts = [reformulated for part in parts for reformulated in self.reformulate(part)]
            # A rewrite is accepted if it removes a nonsmooth node or yields linear constraints.
            max_count = max(map(self._count_nonsmooth_nodes, parts))
            is_smoother = max_count < self._count_nonsmooth_nodes(relation)
            if is_smoother or all(map(self._has_linear_expansion, parts)):
                return parts
        return [relation]

    def _has_linear_expansion(self, relation: Relation) -> bool:
        return self._is_linear(relation) or expand_to_linear_form(relation, self._model) is not None

    def _count_nonsmooth_nodes(self, relation: Relation) -> int:
        return len(find_nonsmooth_nodes([relation.slack], self._free_rvs))

    def _is_linear(self, relation: Relation) -> bool:
        return self._is_affine(relation.left) and self._is_affine(relation.right)

    def _is_affine(self, expression: Variable) -> bool:
        try:
            self._reader.read(pt.as_tensor(expression))
        except NonlinearError:
            return False
        return True

    def _is_nonrandom(self, expression: Variable) -> bool:
        return self._is_affine(expression) and not self._reader.read(expression).coefficients

    def _generate_rewrites(
        self, left: Variable, right: Variable, is_equality: bool
    ) -> Iterator[list[tuple[Variable, Variable]]]:
        """Yield lists of pairs ``left <= right``, each with one nonlinear operation inverted."""
        link = type(get_op(left))
        if link in _INVERSES and link is type(get_op(right)) and link not in _MIN_ARGUMENTS:
            yield [(left.owner.inputs[0], right.owner.inputs[0])]
        for side, other, is_left in ((left, right, True), (right, left, False)):
            if side.owner is not None and not self._is_affine(side):
                for pairs in self._invert_outer_op(side, other, is_left, is_equality):
                    yield pairs if is_left else [(b, a) for a, b in pairs]

    def _invert_outer_op(
        self, side: Variable, other: Variable, is_left: bool, is_equality: bool
    ) -> Iterator[list[tuple[Variable, Variable]]]:
        """Yield pairs ordered as ``(side, other)``, with the outermost Op of ``side`` inverted."""
        op, inputs = get_op(side), side.owner.inputs
        nonlinear = [operand for operand in inputs if not self._is_affine(operand)]
        if isinstance(op, IDENTITY_OPS):
            yield [(inputs[0], other)]
        elif isinstance(op, ps.Neg):
            yield [(-other, inputs[0])]
        elif isinstance(op, ps.Sub) and is_constant_equal_to(other, 0):
            yield [(inputs[0], inputs[1])]
        elif isinstance(op, ps.Add | ps.Sub) and len(nonlinear) == 1 and self._is_affine(other):
            if isinstance(op, ps.Add):
                yield [(nonlinear[0], other - pt.add(*(x for x in inputs if x not in nonlinear)))]
            elif nonlinear[0] is inputs[0]:
                yield [(inputs[0], other + inputs[1])]
            else:
                yield [(inputs[0] - other, inputs[1])]
        elif isinstance(op, ps.TrueDiv) and self._is_positive(inputs[1]):
            if is_constant_equal_to(other, 0):
                yield [(inputs[0], other)]
            elif self._is_nonrandom(inputs[1]):
                if self._should_move_scale(side, other):
                    yield [(inputs[0], other * inputs[1])]
            elif self._is_nonrandom(other):
                infinite_part = pt.where(pt.isinf(other), other, 0)
                yield [(inputs[0], pt.where(pt.isinf(other), 0, other) * inputs[1] + infinite_part)]
        elif len(factors := _list_factors(side)) > 1 and self._should_move_scale(side, other):
            is_sign_test = is_constant_equal_to(other, 0)
            scales = [
                x
                for x in factors
                if self._is_positive(x) and (is_sign_test or self._is_nonrandom(x))
            ]
            if scales and (other_factors := [x for x in factors if x not in scales]):
                bound = other if is_sign_test else other / reduce(mul, scales)
                yield [(reduce(mul, other_factors), bound)]
        elif type(op) in _INVERSES and self._is_nonrandom(other):
            bound = _INVERSES[type(op)](other.astype("float64"))
            min_argument = _MIN_ARGUMENTS.get(type(op))
            if min_argument is None or is_equality:
                yield [(inputs[0], bound)]
            elif is_left:
                yield [(inputs[0], bound), (pt.as_tensor(min_argument), inputs[0])]
            else:
                yield [(inputs[0], pt.maximum(bound, min_argument))]
        elif is_equality:
            return
        elif isinstance(op, ps.Abs) and is_left:
            yield [(inputs[0], other), (-inputs[0], other)]
        elif isinstance(op, ps.Maximum if is_left else ps.Minimum):
            yield [(operand, other) for operand in inputs]
        elif isinstance(op, Max if is_left else Min):
            axes = range(inputs[0].ndim) if op.axis is None else op.axis
            extra_ndim = other.ndim - side.ndim
            broadcast_bound = pt.expand_dims(
                pt.atleast_Nd(other, n=side.ndim), [a + max(extra_ndim, 0) for a in axes]
            )
            yield [(inputs[0], broadcast_bound)]
        elif _is_leading_broadcast(op):
            yield [(inputs[0], other)]
        if (
            isinstance(op, REARRANGING_OPS)
            and inputs[0].owner
            and isinstance(get_op(inputs[0]), tuple(_INVERSES))
        ):
            # An elementwise function commutes with a rearrangement of elements.
            function, (argument,) = inputs[0].owner.op, inputs[0].owner.inputs
            (rearranged,) = substitute_variables([side], {inputs[0]: argument.astype(side.dtype)})
            yield [(function(rearranged), other)]

    def _should_move_scale(self, side: Variable, other: Variable) -> bool:
        """Return whether a factor may move to ``other``. If so, it can never be moved back."""
        if self._is_affine(other):
            return True
        is_side_nonsmooth, is_other_nonsmooth = (
            bool(find_nonsmooth_nodes([x], self._free_rvs)) for x in (side, other)
        )
        return is_side_nonsmooth and not is_other_nonsmooth

    def _is_positive(self, expression: Variable) -> bool:
        """Return whether every element is positive, almost surely and for any data."""
        op = get_op(expression)
        if expression in self._free_rvs:
            return isinstance(
                get_default_transform(expression),
                tr.LogTransform | tr.LogOddsTransform | tr.SimplexTransform,
            )
        if is_constant(expression):
            return bool(np.all(evaluate_graph([expression])[0] > 0))
        if isinstance(op, ps.Exp | ps.Sigmoid | ps.Softplus):
            return True
        if isinstance(op, (*REARRANGING_OPS, ps.Sqrt, ps.Pow, ps.Sqr)):
            return self._is_positive(expression.owner.inputs[0])
        if isinstance(op, ps.Add | ps.Mul | ps.TrueDiv | Sum):
            return all(map(self._is_positive, expression.owner.inputs))
        return False


def _list_factors(product: Variable) -> list[Variable]:
    """Return the factors of ``product``, through nested products and rearranging Ops."""
    op = get_op(product)
    if isinstance(op, ps.Mul):
        return [
            factor
            for multiplicand in product.owner.inputs
            for factor in _list_factors(multiplicand)
        ]
    if (
        isinstance(op, REARRANGING_OPS)
        and len(factors := _list_factors(operand := product.owner.inputs[0])) > 1
    ):
        shape = get_shape(operand)
        broadcast_factors = (pt.broadcast_to(factor, shape) for factor in factors)
        nodes = (op.make_node(factor, *product.owner.inputs[1:]) for factor in broadcast_factors)
        return [node.outputs[product.index] for node in nodes]
    return [product]


def _is_leading_broadcast(op: object) -> bool:
    """Return whether ``op`` only prepends axes of length 1, which broadcasting would restore."""
    if not isinstance(op, DimShuffle):
        return False
    return list(op.new_order) == ["x"] * len(op.augment) + list(range(op.input_ndim))
