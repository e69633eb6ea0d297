"""An Op that draws several variables, some of which have been replaced by expressions.

PyMC's imputation of a multivariate variable and pymc-extras' ``marginalize`` create joint Ops,
whose log-density needs the values of all their variables at once.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from pymc.distributions.distribution import _support_point, support_point
from pymc.logprob.abstract import MeasurableOp, _logprob
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.basic import Variable
from pytensor.graph.op import Op


class PartlyReplacedRV(OpFromGraph, MeasurableOp):
    """An Op that draws as ``joint_op`` does. Its extra inputs are the replaced outputs' values."""

    joint_op: Op
    replaced_indices: list[int]
    random_indices: list[int]

    def split_inputs(self, inputs: Sequence[Variable]) -> tuple[Sequence[Variable], ...]:
        """Split ``inputs`` into those of ``joint_op`` and the values of the replaced outputs."""
        count = len(self.replaced_indices)
        return inputs[:-count], inputs[-count:]


def replace_joint_outputs(
    rvs: Sequence[Variable], inputs: Sequence[Variable], replacements: Mapping[Variable, Variable]
) -> dict[Variable, Variable]:
    """Rebuild on new ``inputs`` each of ``rvs`` that is not in ``replacements``.

    ``rvs`` are all the model's variables among the outputs of one node. The caller must add the
    log-density terms of the replaced variables.
    """
    joint_op = rvs[0].owner.op
    replaced = [rv for rv in rvs if rv in replacements]
    random = [rv for rv in rvs if rv not in replacements]
    outer_inputs = [*inputs, *(replacements[rv] for rv in replaced)]
    inner_inputs = [variable.type() for variable in outer_inputs]
    inner_outputs = joint_op.make_node(*inner_inputs[: len(inputs)]).outputs
    op = PartlyReplacedRV(inner_inputs, inner_outputs, on_unused_input="ignore")
    op.joint_op = joint_op
    op.replaced_indices = [rv.index for rv in replaced]
    op.random_indices = sorted(rv.index for rv in random)
    outputs = op.make_node(*outer_inputs).outputs
    return {rv: outputs[rv.index] for rv in random}


@_logprob.register(PartlyReplacedRV)
def _compute_logp(op: PartlyReplacedRV, values: Any, *inputs: Variable, **kwargs: Any) -> Any:
    joint_inputs, replaced = op.split_inputs(inputs)
    by_index = dict(zip(op.random_indices + op.replaced_indices, [*values, *replaced], strict=True))
    indices = sorted(by_index)
    terms = _logprob(op.joint_op, [by_index[index] for index in indices], *joint_inputs, **kwargs)
    return [terms[indices.index(index)] for index in op.random_indices]


@_support_point.register(PartlyReplacedRV)
def _compute_support_point(op: PartlyReplacedRV, rv: Variable, *inputs: Variable) -> Variable:
    return support_point(op.joint_op.make_node(*op.split_inputs(inputs)[0]).outputs[rv.index])
