"""Symbolic relations, the 0/−∞ terms that enforce them, and their extraction from such terms."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.traversal import ancestors
from pytensor.tensor.basic import Join, MakeVector
from pytensor.tensor.math import All, Any, Prod, Sum
from pytensor.tensor.random.type import RandomType

from pymc_geodesic.compat.guards import GradientGuard, require_supported_tool
from pymc_geodesic.compat.tools import find_calling_tool
from pymc_geodesic.linalg.roundoff import EPSILON
from pymc_geodesic.model.graph.evaluation import is_constant_equal_to
from pymc_geodesic.model.graph.op_groups import RESHAPING_OPS
from pymc_geodesic.model.graph.traversal import get_op, substitute_variables


@dataclass(frozen=True)
class Relation:
    """The elementwise relation ``left <= right``, or ``left == right``."""

    left: Variable
    right: Variable
    is_equality: bool = False
    role: str | None = None
    """A name that distinguishes it from the other relations of one variable or polytope."""
    labels: Sequence[str] | None = None
    """The names of the elements along the last axis."""
    precision: float = EPSILON
    """The relative round-off of coefficients that had lower precision before entering the graph."""
    dims: tuple[str, ...] | None = None
    """The names of its axes, if it was written with `pymc.dims`."""
    is_observed: bool = False
    """Whether it is an observation, which belongs to the likelihood and not to the prior."""

    @property
    def slack(self) -> Variable:
        return pt.as_tensor(self.right) - self.left

    def build_condition(self) -> Variable:
        """Return a boolean scalar: whether all elements satisfy ``left <= right`` exactly."""
        return pt.all(pt.as_tensor(self.left).astype("float64") <= self.right)

    def build_log_indicator(self) -> Variable:
        """Return a tensor that is 0 where the relation holds and −∞ elsewhere."""
        sides = [pt.as_tensor(self.left), pt.as_tensor(self.right)]
        left, right = inputs = [side.type() for side in sides]
        # The kernel reads the relation exactly. The tolerance is for other code that evaluates the
        # model at the draws, which satisfy their equalities only up to round-off.
        is_float32 = any(_is_single_precision_draw(variable) for variable in ancestors(sides))
        magnitude = abs(left) + abs(right)
        if self.is_equality:
            holds = abs(left - right) <= (1e-4 if is_float32 else 1e-8) * (1 + magnitude)
        else:
            holds = left - right <= (1e-6 if is_float32 else 1e-13) * magnitude
            holds &= left - right < np.inf
        term = pt.switch(holds, 0.0, -np.inf).astype("floatX")
        indicator = ConstraintIndicator(inputs, [GradientGuard()(term, left, right)], inline=True)
        indicator.is_equality, indicator.role, indicator.labels = (
            self.is_equality,
            self.role,
            self.labels,
        )
        indicator.precision, indicator.dims, indicator.is_observed = (
            self.precision,
            self.dims,
            self.is_observed,
        )
        return indicator(*sides)


def _is_single_precision_draw(variable: Variable) -> bool:
    """Return whether ``variable`` is a float32 random variable or graph input.

    Constants and shared data are excluded: they are exact, and PyTensor stores any round number as
    a float32 constant.
    """
    if getattr(variable, "dtype", None) != "float32" or isinstance(
        variable, Constant | SharedVariable
    ):
        return False
    return variable.owner is None or any(
        isinstance(x.type, RandomType) for x in variable.owner.inputs
    )


class ConstraintIndicator(OpFromGraph):
    """The log-indicator of a relation. Unlike a tag, an Op survives every copy of a model."""

    is_equality: bool = False
    role: str | None = None
    labels: Sequence[str] | None = None
    precision: float = EPSILON
    dims: tuple[str, ...] | None = None
    is_observed: bool = False

    def pullback(self, *args: Sequence[Variable]) -> list[Variable]:
        # OpFromGraph caches its pullback, so the inner `GradientGuard` sees only the first caller.
        require_supported_tool(find_calling_tool())
        return super().pullback(*args)


@dataclass(frozen=True)
class Requirement:
    """A subexpression that must equal `value` wherever the log-density is above −∞."""

    variable: Variable
    value: bool
    relation: Relation | None
    """The relation that this implies between the operands, if `variable` is a comparison."""
    is_condition: bool = False
    """Whether a region enforces it by a test, with no barrier."""

    @property
    def is_declared(self) -> bool:
        """Whether it comes from `constrain` or `PolytopeUniform`."""
        return isinstance(get_op(self.variable), ConstraintIndicator)

    @property
    def is_observed(self) -> bool:
        """Whether it comes from ``constrain(..., observed=True)``."""
        return self.is_declared and get_op(self.variable).is_observed

    def build_condition(self) -> Variable:
        """Return a boolean scalar for the requirement as written: strict comparisons are kept."""
        if self.relation and self.is_declared:
            return self.relation.build_condition()
        return pt.all((pt.neq if self.value else pt.eq)(self.variable, 0))

    def build_log_indicator(self) -> Variable:
        """Return a scalar 0/−∞ term from which `find_term_requirements` recovers it."""
        if self.is_declared:
            return self.variable.sum()
        return pt.switch(self.variable, *((0.0, -np.inf) if self.value else (-np.inf, 0.0))).sum()


def assume_satisfied(
    term: Variable, requirements: Iterable[Requirement], rvs: Iterable[Variable] = ()
) -> Variable:
    """Simplify ``term`` on the assumption that ``requirements`` hold, without copying ``rvs``."""
    replacements = {rv: rv for rv in rvs}
    for requirement in requirements:
        variable = requirement.variable
        # An indicator left in the graph, even for its shape, would still count as a constraint.
        shape = pt.add(*variable.owner.inputs).shape if requirement.is_declared else variable.shape
        shape = shape if None in variable.type.shape else variable.type.shape
        replacements[variable] = pt.full(shape, np.array(requirement.value, dtype=variable.dtype))
    return substitute_variables([term], replacements)[0]


def find_term_requirements(term: Variable) -> Iterator[Requirement]:
    """Yield the requirements for every element of the log-density ``term`` to be above −∞."""
    pending, visited = [term], set()
    while pending:
        term = pending.pop()
        if term.owner is None or term in visited:
            continue
        visited.add(term)
        op, inputs = get_op(term), term.owner.inputs
        if isinstance(op, ConstraintIndicator):
            options = op.is_equality, op.role, op.labels, op.precision, op.dims, op.is_observed
            relation = Relation(inputs[0], inputs[1], *options)
            yield Requirement(term, False, relation)
        elif isinstance(op, ps.Log):
            yield from find_condition_requirements(inputs[0], True)
        elif isinstance(op, ps.Switch):
            if branch := _find_required_branch(inputs, excluded_value=-np.inf):
                yield from find_condition_requirements(inputs[0], branch == 1)
                pending.append(inputs[branch])
        elif isinstance(op, ps.Add | Sum):
            pending += reversed(inputs)
        elif isinstance(op, ps.Sub):
            pending.append(inputs[0])
        else:
            pending += reversed(_get_preserved_inputs(term))


def is_observed_constraint(term: Variable) -> bool:
    """Return whether ``constrain(..., observed=True)`` created the Potential ``term``."""
    return any(requirement.is_observed for requirement in find_term_requirements(term))


def find_condition_requirements(condition: Variable, truth: bool) -> Iterator[Requirement]:
    """Yield the requirements for every element of ``condition`` to have the value ``truth``."""
    pending = [(condition, truth)]
    while pending:
        condition, truth = pending.pop()
        op = get_op(condition)
        inputs = condition.owner.inputs if condition.owner else []
        if isinstance(op, (ps.AND, ps.Mul, All, Prod) if truth else (ps.OR, Any)):
            pending += [(part, truth) for part in reversed(inputs)]
        elif isinstance(op, All | Any) and _reduces_single_elements(condition):
            pending.append((inputs[0], truth))
        elif isinstance(op, ps.Invert) and condition.dtype == "bool":
            pending.append((inputs[0], not truth))
        elif isinstance(op, ps.Switch) and truth and (branch := _find_required_branch(inputs, 0)):
            pending.append((inputs[0], branch == 1))
            if not is_constant_equal_to(inputs[branch], 1):
                pending.append((inputs[branch], True))
        elif parts := _get_preserved_inputs(condition):
            pending += [(part, truth) for part in reversed(parts)]
        else:
            yield Requirement(condition, truth, _parse_comparison(op, inputs, truth))


def _reduces_single_elements(reduction: Variable) -> bool:
    axes, (operand,) = reduction.owner.op.axis, reduction.owner.inputs
    axes = range(operand.ndim) if axes is None else axes
    return all(operand.type.shape[axis] == 1 for axis in axes)


def _parse_comparison(op: object, inputs: Sequence[Variable], truth: bool) -> Relation | None:
    if all(getattr(operand, "dtype", None) == "bool" for operand in inputs):
        return None
    # The boundary has measure zero, so strict and non-strict inequalities are equivalent.
    if isinstance(op, ps.LT | ps.LE | ps.GT | ps.GE):
        left, right = inputs if isinstance(op, ps.LT | ps.LE) == truth else reversed(inputs)
        return Relation(left, right)
    if isinstance(op, ps.EQ if truth else ps.NEQ):
        return Relation(inputs[0], inputs[1], is_equality=True)
    return None


def _get_preserved_inputs(variable: Variable) -> list[Variable]:
    """Return the inputs whose elements all appear in ``variable``, if its Op only arranges them."""
    op = get_op(variable)
    if isinstance(op, MakeVector):
        return list(variable.owner.inputs)
    if isinstance(op, Join):
        return [part for part in variable.owner.inputs if part.ndim > 0]
    if isinstance(op, (*RESHAPING_OPS, ps.Identity)):
        return [variable.owner.inputs[0]]
    if isinstance(op, ps.Cast):
        (source,) = variable.owner.inputs
        if source.dtype == "bool" or variable.dtype.startswith("float"):
            return [source]
    return []


def _find_required_branch(switch_inputs: Sequence[Variable], excluded_value: float) -> int | None:
    """Return the input index of the branch to take, if the other branch is ``excluded_value``."""
    if is_constant_equal_to(switch_inputs[2], excluded_value):
        return 1
    return 2 if is_constant_equal_to(switch_inputs[1], excluded_value) else None
