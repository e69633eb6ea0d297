"""Split a Boolean combination of linear comparisons into disjoint polytopes, called cells.

The complement of ``a & b`` is the union of ``~a`` and ``a & ~b``. Each cell is convex, so its mass
can be estimated however far it is from the others.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import product
from operator import and_, neg, or_
from typing import Any, NamedTuple

import numpy as np
import pymc as pm
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.tensor import basic, math

from pymc_geodesic.common.arrays import Bools, Floats
from pymc_geodesic.model.constraints.classification import classify_relation
from pymc_geodesic.model.constraints.relations import Relation, find_condition_requirements
from pymc_geodesic.model.constraints.slacks import Slack, name_slacks
from pymc_geodesic.model.graph.affine import AffineForm, concatenate_forms
from pymc_geodesic.model.graph.evaluation import evaluate_graph, get_shape
from pymc_geodesic.model.graph.linearity import FormReader, NonlinearError
from pymc_geodesic.model.graph.op_groups import REARRANGING_OPS
from pymc_geodesic.model.graph.traversal import get_op

_MAX_CELLS = 200
"""Of a formula and its negation together. Each cell may need a bridge of its own."""


class Cell(NamedTuple):
    form: AffineForm
    """A vector whose elements are non-negative in the cell."""
    is_strict: Bools
    """Which elements must be positive. That matters where equalities make one of them constant."""


@dataclass(frozen=True)
class Partition:
    """The points that satisfy all of `shared`, and lie in one of the disjoint `cells`."""

    shared: list[Slack]
    cells: list[Cell]

    def contains(self, values: Mapping[str, Floats], draw_count: int) -> Bools:
        """Test draws, which lie along the first axis of ``values``, against the inequalities."""

        def test_form(form: AffineForm, is_strict: Any = False) -> Bools:
            slacks = form.evaluate(values, (draw_count,)).reshape(draw_count, -1)
            return np.where(is_strict, slacks > 0, slacks >= 0).all(axis=1)

        in_cell = reduce(or_, (test_form(*cell) for cell in self.cells), np.zeros(draw_count, bool))
        return reduce(and_, (test_form(slack.form) for slack in self.shared), in_cell)


def read_partition(name: str, conditions: Sequence[Variable], model: pm.Model) -> Partition | None:
    """Return the set where all ``conditions`` hold, or None if it is not a few polytopes."""
    reader, shared, formula = _FormulaReader(name, model), [], _TRUE
    try:
        for condition in conditions:
            for requirement in find_condition_requirements(condition, True):
                if requirement.relation and (parts := reader.read_linear(requirement.relation)):
                    shared += parts
                else:
                    elements = reader.read(requirement.variable).ravel()
                    formula = reduce(and_, elements if requirement.value else ~elements, formula)
    except NonlinearError:
        return None
    names = name_slacks(name, [None] * len(shared))
    return Partition(
        [Slack.from_relation(key, *part, model) for key, part in zip(names, shared, strict=True)],
        list(reader.build_cells(formula)),
    )


@dataclass(frozen=True)
class _Formula:
    """The disjoint cells where a condition holds, and those where it does not.

    A cell is a set of literals: ``i`` if inequality i holds, counting from 1, and ``-i`` if not.
    """

    true_cells: list[frozenset[int]]
    false_cells: list[frozenset[int]]

    def __invert__(self) -> _Formula:
        return _Formula(self.false_cells, self.true_cells)

    def __and__(self, other: _Formula) -> _Formula:
        true_cells, false_cells = (
            [a | b for a, b in product(self.true_cells, cells) if a.isdisjoint(map(neg, b))]
            for cells in (other.true_cells, other.false_cells)
        )
        if len(true_cells) + len(false_cells) + len(self.false_cells) > _MAX_CELLS:
            raise NonlinearError(f"more than {_MAX_CELLS} alternatives")
        return _Formula(true_cells, self.false_cells + false_cells)

    def __or__(self, other: _Formula) -> _Formula:
        return ~(~self & ~other)


_TRUE = _Formula([frozenset()], [])


class _FormulaReader:
    """Reads Boolean tensors as arrays of `_Formula`, or raises `NonlinearError`."""

    def __init__(self, name: str, model: pm.Model) -> None:
        self._name, self._model, self._form_reader = name, model, FormReader(model)
        self._forms: list[AffineForm] = []
        self._is_strict: list[bool] = []

    def read_linear(self, relation: Relation) -> list[tuple[Relation, AffineForm]]:
        """Return linear relations that are jointly equivalent to ``relation``, or an empty list."""
        try:
            parts = classify_relation(self._name, relation, self._model, self._form_reader)
        except NonlinearError:
            return []
        linear = [(part.relation, part.form) for part in parts if part.form is not None]
        return linear if len(linear) == len(parts) else []

    def read(self, condition: Variable) -> np.ndarray:
        return np.asarray(self._read_op(condition), dtype=object)

    def build_cells(self, formula: _Formula) -> Iterator[Cell]:
        """Yield the cells where ``formula`` holds, except those with an unreachable bound."""
        inequalities = concatenate_forms(self._forms)
        for cell in formula.true_cells:
            literals = np.array(sorted(cell), int)
            rows = np.abs(literals) - 1
            form = inequalities.take(rows) * np.sign(literals)
            if np.all(form.offset > -np.inf):
                yield Cell(form, np.array(self._is_strict, bool)[rows] ^ (literals < 0))

    def _read_op(self, condition: Variable) -> Any:
        op = get_op(condition)
        if op is None or condition.dtype != "bool":
            raise NonlinearError("a condition that is not a comparison")
        inputs = condition.owner.inputs
        if isinstance(op, ps.LT | ps.LE):
            return self._read_comparison(inputs[0], inputs[1], is_strict=isinstance(op, ps.LT))
        if isinstance(op, ps.GT | ps.GE):
            return self._read_comparison(inputs[1], inputs[0], is_strict=isinstance(op, ps.GT))
        if isinstance(op, ps.EQ | ps.NEQ):
            is_equal = self._read_comparison(*inputs) & self._read_comparison(*inputs[::-1])
            return is_equal if isinstance(op, ps.EQ) else ~is_equal
        if isinstance(op, ps.Invert):
            return ~self.read(inputs[0])
        if isinstance(op, ps.AND | ps.OR):
            return reduce(and_ if isinstance(op, ps.AND) else or_, map(self.read, inputs))
        if isinstance(op, math.All):
            return np.bitwise_and.reduce(self.read(inputs[0]), op.axis, initial=_TRUE)
        if isinstance(op, math.Any):
            return np.bitwise_or.reduce(self.read(inputs[0]), op.axis, initial=~_TRUE)
        if isinstance(op, basic.MakeVector):
            return np.stack([self.read(element) for element in inputs])
        if isinstance(op, (*REARRANGING_OPS, basic.Join)):
            return self._read_rearrangement(condition)
        raise NonlinearError(f"the Op {op}")

    def _read_rearrangement(self, condition: Variable) -> Any:
        """Apply the Op of ``condition`` to the indices of its operands' elements."""
        node, elements, inputs = condition.owner, list[_Formula](), []
        for position, operand in enumerate(node.inputs):
            if operand.dtype == "bool" and (position == 0 or isinstance(node.op, basic.Join)):
                formulas = self.read(operand)
                indices = len(elements) + np.arange(formulas.size).reshape(formulas.shape)
                elements += formulas.ravel().tolist()
                inputs.append(pt.constant(indices, dtype="int64"))
            else:
                form = self._form_reader.read(operand)
                inputs.append(pt.constant(form.offset.astype(operand.dtype)))
        (indices,) = evaluate_graph([node.op.make_node(*inputs).outputs[condition.index]])
        return np.array(elements, dtype=object)[indices]

    def _read_comparison(self, left: Variable, right: Variable, is_strict: bool = False) -> Any:
        """Read ``left <= right``. If only its negation is convex, as for ``c < |x|``, read that."""
        relation = Relation(left, right)
        shape = get_shape(relation.slack)
        if parts := self.read_linear(relation):
            return self._add_inequalities([form for _, form in parts], shape, is_strict)
        if parts := self.read_linear(Relation(right, left)):
            return ~self._add_inequalities([form for _, form in parts], shape, not is_strict)
        raise NonlinearError("a nonlinear comparison")

    def _add_inequalities(
        self, forms: list[AffineForm], shape: tuple[int, ...], is_strict: bool
    ) -> Any:
        """Return an array of ``shape`` whose elements say that ``forms`` are non-negative there."""
        conjunction = np.full(shape, _TRUE)
        for form in forms:
            first = len(self._is_strict) + 1
            self._forms.append(form)
            self._is_strict += [is_strict] * form.size
            literals = range(first, first + form.size)
            atoms = [_Formula([frozenset([i])], [frozenset([-i])]) for i in literals]
            if conjunction.size == 1:
                conjunction &= reduce(and_, atoms, _TRUE)
            elif form.shape == shape:
                conjunction &= np.reshape(np.array(atoms, dtype=object), shape)
            else:
                raise NonlinearError("a reduction inside an array of comparisons")
        return conjunction
