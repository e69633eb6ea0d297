"""Evaluate graphs for many draws at once, with no Python for each draw."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import pymc as pm
import pytensor
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.op import HasInnerGraph
from pytensor.graph.replace import vectorize_graph
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.scalar import Cast
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.math import Dot
from pytensor.tensor.type import TensorType

from pymc_geodesic.model.graph.evaluation import get_leaf_value, interpret_graph, perform_node
from pymc_geodesic.model.graph.linker import select_mode
from pymc_geodesic.model.graph.traversal import (
    find_dependents,
    lower_xtensors,
    restore_dims,
    sort_nodes,
    substitute_variables,
    to_tensor,
)

_CHUNK_BYTES = 32e6
"""The memory for the values, including intermediate ones, of the draws in one evaluation."""
_MAX_UFUNC_OPERANDS = 32


class BatchedFunction:
    """Computes ``outputs`` along a leading axis of ``inputs``, which are shaped like ``examples``.

    If NumPy can broadcast every Op, nothing is compiled. Otherwise a compiled loop runs them.
    """

    def __init__(
        self,
        model: pm.Model,
        inputs: Sequence[Variable],
        outputs: Sequence[Variable],
        examples: Sequence[np.ndarray],
    ) -> None:
        core_inputs = [
            TensorType(variable.dtype, example.shape)()
            for variable, example in zip(inputs, examples, strict=True)
        ]
        replacements = {
            old: restore_dims(old, new) for old, new in zip(inputs, core_inputs, strict=True)
        }
        graphs = lower_xtensors(list(map(to_tensor, substitute_variables(outputs, replacements))))
        batched = {core: TensorType(core.dtype, (None, *core.type.shape))() for core in core_inputs}
        self._inputs = list(batched.values())
        self._ndims = [graph.ndim for graph in graphs]
        self.dtypes = [np.dtype(graph.dtype) for graph in graphs]
        self._vectorized = vectorized = _vectorize_for_numpy(graphs, batched)
        self._evaluate: Callable[..., list[Any]] = (
            _compile_loop(model, graphs, batched)
            if vectorized is None
            else partial(self._interpret, vectorized)
        )
        self.update_shapes(examples)

    def update_shapes(self, examples: Sequence[np.ndarray]) -> None:
        """Set `shapes`, those of one draw of each output, which depend on the model's data."""
        arrays = [np.asarray(e, v.dtype)[None] for v, e in zip(self._inputs, examples, strict=True)]
        if (vectorized := self._vectorized) is None:
            stored = results = self._evaluate(*arrays)
        else:
            values: dict[Variable, Any] = {}
            results = self._interpret(vectorized, *arrays, values=values)
            stored = [values[v] for v in find_dependents(vectorized, self._inputs)]
        draw_bytes = sum(np.asarray(value).nbytes for value in stored)
        self._chunk_size = max(int(_CHUNK_BYTES / max(draw_bytes, 1)), 1)
        # An output that depends on no input may lack the leading axis.
        self.shapes = [
            np.shape(result)[np.ndim(result) - ndim :]
            for ndim, result in zip(self._ndims, results, strict=True)
        ]

    def evaluate_into(self, arrays: Sequence[np.ndarray], targets: Sequence[np.ndarray]) -> None:
        """Write each output to its array in ``targets``, given the inputs' ``arrays``."""
        for start in range(0, len(arrays[0]), self._chunk_size):
            span = slice(start, start + self._chunk_size)
            results = self._evaluate(*(array[span] for array in arrays))
            for target, result in zip(targets, results, strict=True):
                target[span] = result

    def _interpret(
        self, graphs: list[Variable], *arrays: np.ndarray, values: dict | None = None
    ) -> list[Any]:
        values = {} if values is None else values
        values.update(zip(self._inputs, arrays, strict=True))
        return interpret_graph(graphs, values, perform_node, get_leaf_value)


def _vectorize_for_numpy(
    graphs: list[Variable], batched: dict[Variable, Variable]
) -> list[Variable] | None:
    """Return ``graphs`` on the ``batched`` inputs, or None if they would loop in Python."""
    if any(isinstance(node.op, HasInnerGraph) for node in sort_nodes(graphs)):
        return None
    try:
        vectorized = vectorize_graph(graphs, batched)
    # Ops signal in many ways that they cannot be vectorized, and the compiled loop suits them all.
    except Exception:
        return None
    # Some functions, such as `logsumexp`, are numerically stable only after these rewrites.
    rewrites = ("canonicalize", "stabilize", "specialize")
    vectorized = rewrite_graph(vectorized, include=rewrites, clone=True)
    return None if any(map(loops_in_python, sort_nodes(vectorized))) else vectorized


def loops_in_python(node: Apply) -> bool:
    """Return whether interpreting ``node`` runs Python for each element or iteration."""
    op = node.op
    if isinstance(op, Elemwise):
        has_ufunc = getattr(op, "nfunc_spec", None) or isinstance(op.scalar_op, Cast)
        return not has_ufunc or len(node.inputs) >= _MAX_UFUNC_OPERANDS
    if isinstance(op, Blockwise):
        return not isinstance(op.core_op, Dot)
    return isinstance(op, HasInnerGraph)


def _compile_loop(
    model: pm.Model, graphs: list[Variable], batched: dict[Variable, Variable]
) -> Callable[..., list[Any]]:
    def build_step(*rows: Variable) -> list[Variable]:
        return substitute_variables(graphs, dict(zip(batched, rows, strict=True)))

    inputs = list(batched.values())
    looped = pytensor.scan(build_step, inputs, return_list=True, return_updates=False)
    # The model's `check_bounds` selects how invalid parameters are handled.
    with model:
        return pm.compile(inputs, looped, mode=select_mode(), on_unused_input="ignore")
