"""A run-time loop over an index, whose graph is compiled once for any number of iterations."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.traversal import graph_inputs
from pytensor.link.numba.dispatch.basic import (
    numba_funcify_and_cache_key,
    numba_njit,
    register_funcify_and_cache_key,
)

from pymc_geodesic.model.graph.traversal import find_dependents, sort_nodes, substitute_variables


class IndexLoop(OpFromGraph):
    """Concatenates the inner graph's vectors for each index below the first input."""

    def make_node(self, *inputs: Variable) -> Apply:
        return Apply(self, super().make_node(*inputs).inputs, [pt.dvector()])

    def infer_shape(self, node: Apply, shapes: Any) -> list[tuple[Variable]]:
        return [(node.inputs[0] * node.inputs[1],)]


@register_funcify_and_cache_key(IndexLoop)
def _funcify_index_loop(op: IndexLoop, **options: Any) -> tuple[Callable[..., Any], str | None]:
    body, key = numba_funcify_and_cache_key(
        op.fgraph, squeeze_output=True, fgraph_name="loop_body", ofg_memo=options.get("ofg_memo")
    )

    @numba_njit
    def run_loop(count: Any, length: Any, *invariants: Any) -> Any:
        out = np.empty(count.item() * length.item())
        for index in range(count.item()):
            vector = body(np.array(index), length, *invariants)
            for k in range(length.item()):
                out[index * length.item() + k] = vector[k]
        return out

    # The key includes this file, so that the cache is invalidated by an upgrade.
    return run_loop, key and hashlib.sha256(Path(__file__).read_bytes() + key.encode()).hexdigest()


def build_loop(body: Variable, length: int, index: Variable, count: Variable) -> Variable:
    """Concatenate ``body``, a vector of this ``length``, for each ``index`` below ``count``.

    The subexpressions that do not depend on ``index`` are computed once, before the loop.
    """
    leaves = [leaf for leaf in graph_inputs([body]) if not isinstance(leaf, Constant)]
    invariant = find_dependents([body], leaves) - find_dependents([body], [index])
    operands = [body, *(v for node in sort_nodes([body], invariant) for v in node.inputs)]
    inputs = {variable: variable.type() for variable in operands if variable in invariant}
    loop = IndexLoop([index, pt.lscalar(), *inputs.values()], substitute_variables([body], inputs))
    return loop(count.astype("int64"), pt.constant(length, dtype="int64"), *inputs)
