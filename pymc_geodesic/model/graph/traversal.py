"""Traverse and rebuild PyTensor graphs."""

from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping, Sequence
from typing import Any

from pytensor.compile.ops import ViewOp
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.replace import clone_replace
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.graph.traversal import ancestors, graph_inputs
from pytensor.scalar import Second
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.linalg.solvers.core import SolveBase
from pytensor.tensor.random.type import RandomType
from pytensor.tensor.shape import Shape, Shape_i
from pytensor.tensor.signal.conv import Convolve1d

type NodeRewriter = Callable[[Apply, list[Variable]], Sequence[Variable] | None]
"""Maps an original node and its rebuilt inputs to its new outputs, or to None to keep its Op."""


def get_op(variable: Variable) -> Any:
    """Return the Op that computes ``variable``: the scalar Op of an Elemwise, None for an input."""
    op = getattr(variable.owner, "op", None)
    return op.scalar_op if isinstance(op, Elemwise) else op


def is_constant(variable: Variable) -> bool:
    """Return whether ``variable`` depends on no random variable and no shared data."""
    return all(isinstance(leaf, Constant) for leaf in graph_inputs([variable]))


def is_linear_algebra(node: Apply) -> bool:
    """Return whether ``node`` is a factorisation or a solve, possibly batched."""
    return "linalg" in type(getattr(node.op, "core_op", node.op)).__module__


def get_linear_inputs(op: Any) -> tuple[int, ...]:
    """Return the indices of the inputs in which ``op``, a convolution or a solve, is linear."""
    return (0, 1) if isinstance(op, Convolve1d) else (1,) if isinstance(op, SolveBase) else ()


def has_named_axes(variable: Variable) -> bool:
    """Return whether ``variable`` is an xtensor, as `pymc.dims` creates."""
    return hasattr(getattr(variable, "type", None), "dims")


def to_tensor(variable: Variable) -> Variable:
    return variable.values if has_named_axes(variable) else variable


def restore_dims(original: Variable, tensor: Variable) -> Variable:
    """Invert `to_tensor`: give ``tensor`` the dims of ``original``, if that is an xtensor."""
    if not has_named_axes(original):
        return tensor
    from pytensor.xtensor import as_xtensor

    return as_xtensor(tensor, dims=original.type.dims)


def lower_xtensors(graphs: list[Variable], leaves: Collection[Variable] = ()) -> list[Variable]:
    """Return ``graphs`` with tensor Ops in place of xtensor Ops, stopping at ``leaves``."""
    variables = list(ancestors(graphs, leaves))
    if not any(map(has_named_axes, variables)):
        return graphs
    placeholders = {variable: variable.type() for variable in variables if variable in leaves}
    graphs = rebuild_graph(graphs, _remove_xtensor_view, placeholders)
    graphs = rewrite_graph(clone_replace(graphs), include=("lower_xtensor",))
    return substitute_variables(graphs, {new: old for old, new in placeholders.items()})


def _remove_xtensor_view(node: Apply, inputs: list[Variable]) -> list[Variable] | None:
    """Remove the view that marks a Deterministic, which PyTensor does not lower."""
    return inputs if isinstance(node.op, ViewOp) and has_named_axes(inputs[0]) else None


def sort_nodes(outputs: Iterable[Variable], known: Container[Variable] = ()) -> Iterator[Apply]:
    """Yield in topological order the nodes that compute ``outputs`` from ``known`` variables."""
    visited: set[Apply] = set()
    # The stack is explicit because a sum built in a loop can exceed Python's recursion limit.
    stack = [(output, False) for output in reversed(list(outputs))]
    while stack:
        variable, is_ready = stack.pop()
        node = variable.owner
        if is_ready:
            yield node
        elif node is not None and node not in visited and variable not in known:
            visited.add(node)
            stack.append((variable, True))
            stack.extend((parent, False) for parent in reversed(node.inputs))


def find_dependents(outputs: Iterable[Variable], sources: Iterable[Variable]) -> set[Variable]:
    """Return ``sources`` and every ancestor of ``outputs`` that depends on them."""
    dependents = set(sources)
    for node in sort_nodes(outputs):
        if not dependents.isdisjoint(node.inputs):
            dependents.update(node.outputs)
    return dependents


def find_varying_nodes(outputs: Iterable[Variable], sources: Collection[Variable]) -> list[Apply]:
    """Return the nodes whose values, and not only whose shapes, depend on ``sources``."""
    varying, nodes = set(sources), []
    for node in sort_nodes(outputs, sources):
        operands = node.inputs[1:] if isinstance(get_op(node.outputs[0]), Second) else node.inputs
        if not varying.isdisjoint(operands) and not isinstance(node.op, Shape | Shape_i):
            varying.update(node.outputs)
            nodes.append(node)
    return nodes


def find_shared_data(
    outputs: Iterable[Variable], leaves: Collection[Variable] = ()
) -> list[SharedVariable]:
    """Return the shared arrays, such as ``pm.Data``, in ``outputs``, stopping at ``leaves``."""
    return [
        variable
        for variable in ancestors(outputs, leaves)
        if isinstance(variable, SharedVariable) and not isinstance(variable.type, RandomType)
    ]


def rebuild_graph(
    outputs: Sequence[Variable],
    rewrite_node: NodeRewriter | None = None,
    replacements: Mapping[Variable, Variable] | None = None,
) -> list[Variable]:
    """Return ``outputs`` with ``replacements`` made and ``rewrite_node`` applied to each node.

    The ancestors of a replaced variable are not visited. A node that is not rewritten is cloned if
    its inputs changed, and is otherwise shared with the original graph, which is never modified.
    """
    copies = dict(replacements or {})
    for node in sort_nodes(outputs, replacements or ()):
        inputs = [copies.get(parent, parent) for parent in node.inputs]
        new_outputs = rewrite_node(node, inputs) if rewrite_node else None
        if new_outputs is None:
            if inputs == node.inputs:
                continue
            new_outputs = node.clone_with_new_inputs(inputs).outputs
        for output, copy in zip(node.outputs, new_outputs, strict=True):
            copies.setdefault(output, copy)
    return [copies.get(output, output) for output in outputs]


def substitute_variables(
    outputs: Sequence[Variable], replacements: Mapping[Variable, Variable]
) -> list[Variable]:
    """Call `rebuild_graph` with ``replacements`` and no node rewriter."""
    return rebuild_graph(outputs, replacements=replacements)
