"""Compile a Scan over scalars, such as a time series' likelihood, to one scalar loop.

PyTensor's Scan spends most of its time allocating an array for every scalar at every step.
"""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from numba.np.unsafe.ndarray import to_fixed_tuple
from pytensor.compile.ops import ViewOp
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.op import Op
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.link.numba.dispatch.basic import (
    numba_funcify_and_cache_key,
    numba_njit,
    register_funcify_and_cache_key,
)
from pytensor.raise_op import Assert
from pytensor.scan.op import Scan
from pytensor.tensor.elemwise import Elemwise

from pymc_geodesic.model.graph.integers import count_words, join_words, split_words
from pymc_geodesic.model.graph.traversal import rebuild_graph, sort_nodes, substitute_variables

_ASSERT_IN_BOUNDS = Assert("The n_steps of a Scan exceeds the length of its arrays.")


class Recurrence(Op):
    """A loop that sets ``tape[writes + t] = step(*tape[reads + strides * t])`` at each time t."""

    __props__ = ("step",)

    def __init__(self, step: ps.Composite) -> None:
        self.step = step

    def make_node(self, tape: Variable, *indices_and_count: Variable) -> Apply:
        return Apply(self, [tape, *indices_and_count], [tape.type()])

    def do_constant_folding(self, *_: Any) -> bool:
        return False

    def perform(self, *_: Any) -> None:
        raise NotImplementedError("a Recurrence runs only in Numba")


@register_funcify_and_cache_key(Recurrence)
def _funcify_recurrence(op: Recurrence, **_: Any) -> tuple[Callable[..., Any], str | None]:
    step, key = numba_funcify_and_cache_key(op.step.fgraph, fgraph_name="recurrence_step")
    arity = op.step.nin

    @numba_njit
    def run_recurrence(
        initial_tape: Any, reads: Any, strides: Any, writes: Any, step_count: Any
    ) -> Any:
        tape, arguments = initial_tape.copy(), np.empty(arity)
        for time in range(step_count.item()):
            for k in range(arity):
                arguments[k] = tape[reads[k] + strides[k] * time]
            for k, value in enumerate(step(*to_fixed_tuple(arguments, arity))):
                tape[writes[k] + time] = value
        return tape

    # The key includes this file, so that PyTensor's cache is invalidated by an upgrade.
    return run_recurrence, key and hashlib.sha256(
        Path(__file__).read_bytes() + key.encode()
    ).hexdigest()


def replace_scalar_scans(output: Variable) -> Variable:
    """Return ``output`` with a `Recurrence` in place of each Scan over scalars."""
    copies: dict[Variable, Variable] = {}
    for node in sort_nodes([output]):
        if isinstance(node.op, Scan) and (step := _build_scalar_step(node.op)):
            results = _build_recurrence_outputs(
                node.op, step, substitute_variables(node.inputs, copies)
            )
            for old, new in zip(node.outputs, results, strict=True):
                copies[old] = pt.specify_shape(new, old.type.shape)
    return substitute_variables([output], copies)[0]


def _build_scalar_step(scan: Scan) -> ps.Composite | None:
    """Return the step of ``scan`` as a function of float64 scalars, or None if it needs arrays."""
    is_supported = scan.inner_inputs and not (scan.info.as_while or scan.info.n_untraced_sit_sot)
    if not (is_supported and all(map(_is_real_scalar, [*scan.inner_inputs, *scan.inner_outputs]))):
        return None
    tensors, outputs = _copy_inner_graph(scan)
    outputs = rewrite_graph(outputs, include=("canonicalize", "stabilize", "specialize"))
    inputs = [ps.float64() for tensor in tensors for _ in range(count_words(tensor.dtype))]
    words = iter(inputs)
    scalars = {tensor: join_words(words, tensor.dtype) for tensor in tensors}

    def to_scalar(variable: Variable) -> Variable:
        is_constant = isinstance(variable, Constant)
        return (
            ps.constant(variable.data[()], dtype=variable.dtype)
            if is_constant
            else scalars[variable]
        )

    for node in sort_nodes(outputs):
        if not isinstance(node.op, Elemwise | ViewOp) or not all(map(_is_real_scalar, node.inputs)):
            return None
        function = node.op.scalar_op if isinstance(node.op, Elemwise) else ps.identity
        results = function(*map(to_scalar, node.inputs), return_list=True)
        scalars |= zip(node.outputs, results, strict=True)
    results = [word for variable in outputs for word in split_words(to_scalar(variable))]
    # A Composite cannot return one of its inputs directly.
    return ps.Composite(inputs, [ps.identity(word) for word in results])


def _copy_inner_graph(scan: Scan) -> tuple[list[Variable], list[Variable]]:
    """Copy the inner inputs and outputs for in-place rewriting. A Scan's nodes cannot be cloned."""
    copies = {variable: variable.type() for variable in scan.inner_inputs}
    outputs = rebuild_graph(
        scan.inner_outputs, lambda node, inputs: node.op.make_node(*inputs).outputs, copies
    )
    return list(copies.values()), outputs


def _is_real_scalar(variable: Variable) -> bool:
    return (
        isinstance(variable.type, pt.TensorType)
        and variable.ndim == 0
        and "complex" not in variable.dtype
    )


def _build_recurrence_outputs(
    scan: Scan, step: ps.Composite, inputs: list[Variable]
) -> list[Variable]:
    """Compute the outputs of ``scan`` with a `Recurrence`.

    One vector, the tape, stores the sequences, states, non-recurrent outputs and non-sequences.
    """
    info, step_count = scan.info, inputs[0].astype("int64")
    read_taps = [*info.mit_mot_in_slices, *info.mit_sot_in_slices, *info.sit_sot_in_slices]
    write_taps = [*info.mit_mot_out_slices, *[(0,)] * (len(read_taps) - info.n_mit_mot)]
    # Each array is paired with its taps: the time offsets at which a step reads and writes it.
    arrays = [
        *((sequence, (0,), ()) for sequence in scan.outer_seqs(inputs)),
        *zip(inputs[1 + info.n_seqs :], read_taps, write_taps, strict=False),
        *(
            (pt.zeros(length, output.dtype), (), (0,))
            for length, output in zip(
                scan.outer_nitsot(inputs), scan.inner_nitsot_outs(scan.inner_outputs), strict=True
            )
        ),
    ]
    reads, writes, spans, start = [], [], [], pt.constant(0, dtype="int64")
    for array, input_taps, output_taps in arrays:
        lag, length = -min(0, *input_taps, *output_taps), array.shape[0]
        offsets = [start + word * length for word in range(count_words(array.dtype))]
        reads += [offset + lag + tap for tap in input_taps for offset in offsets]
        writes += [offset + lag + tap for tap in output_taps for offset in offsets]
        step_count = _ASSERT_IN_BOUNDS(
            step_count, lag + max(*input_taps, *output_taps, -lag) + step_count <= length
        )
        spans.append([slice(offset, offset + length) for offset in offsets])
        start = offsets[-1] + length
    constants = [word[None] for value in scan.outer_non_seqs(inputs) for word in split_words(value)]
    strides = pt.constant([1] * len(reads) + [0] * len(constants), dtype="int64")
    reads += [start + k for k in range(len(constants))]
    tape = pt.concatenate(
        [word for array, _, _ in arrays for word in split_words(array)] + constants
    )
    tape = Recurrence(step)(tape, pt.stack(reads), strides, pt.stack(writes), step_count)
    return [
        join_words((tape[span] for span in word_spans), array.dtype)
        for (array, _, _), word_spans in zip(
            arrays[info.n_seqs :], spans[info.n_seqs :], strict=True
        )
    ]
