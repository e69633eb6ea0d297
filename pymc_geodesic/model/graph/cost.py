"""A deterministic estimate of a graph's cost, which warm-up uses to choose the metric."""

from math import prod

import pytensor.scalar as ps
from pytensor.graph.basic import Apply, Variable
from pytensor.scan.op import Scan
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.math import Dot

from pymc_geodesic.model.graph.recurrence import Recurrence
from pymc_geodesic.model.graph.traversal import is_linear_algebra, sort_nodes

_ARITHMETIC_OPS = (
    ps.Add,
    ps.Sub,
    ps.Mul,
    ps.Neg,
    ps.Sqr,
    ps.Switch,
    ps.Cast,
    ps.Second,
    ps.LogicalComparison,
    ps.BinaryBitOp,
    ps.TrueDiv,
    ps.Abs,
    ps.Identity,
)
_SPECIAL_FUNCTION_COST = 20
_SCAN_STEP_COST, _DEFAULT_SCAN_STEP_COUNT = 800, 100
"""Each Scan step allocates small arrays. The default applies if the step count is not constant."""
_RECURRENCE_STEP_COST = 50
_BLACK_BOX_COST = 100_000


def count_operations(output: Variable) -> float:
    """Estimate the floating-point operation count of ``output``, a graph with static shapes."""
    return float(sum(map(count_node_operations, sort_nodes([output]))))


def count_node_operations(node: Apply) -> int:
    op = getattr(node.op, "core_op", node.op)
    size = _get_static_size(node.outputs[0])
    if isinstance(op, Dot):
        return 2 * size * (node.inputs[0].type.shape[-1] or 1)
    if isinstance(op, Elemwise):
        # A power with a scalar exponent is nearly always a square or its derivative.
        is_square = isinstance(op.scalar_op, ps.Pow) and _get_static_size(node.inputs[1]) == 1
        is_cheap = is_square or isinstance(op.scalar_op, _ARITHMETIC_OPS)
        return size * (1 if is_cheap else _SPECIAL_FUNCTION_COST)
    if is_linear_algebra(node):
        return round(_get_static_size(node.inputs[0]) ** 0.5) * size
    if isinstance(op, Scan):
        return _SCAN_STEP_COST * int(getattr(node.inputs[0], "data", _DEFAULT_SCAN_STEP_COUNT))
    if isinstance(op, Recurrence):
        return _RECURRENCE_STEP_COST * _DEFAULT_SCAN_STEP_COUNT
    is_known = type(op).__module__.startswith(("pytensor.", "pymc.", "pymc_geodesic."))
    return 0 if is_known else _BLACK_BOX_COST


def _get_static_size(variable: Variable) -> int:
    return prod(length or 1 for length in getattr(variable.type, "shape", ()))
