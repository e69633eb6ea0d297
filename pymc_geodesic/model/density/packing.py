"""Rewrite a density's terms on inputs of static shape, with all mutable data in one vector."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.blocking import PointType
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.traversal import graph_inputs
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.basic import Alloc
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.type import TensorType
from scipy.sparse import csr_array

from pymc_geodesic.common.equality import have_equal_values
from pymc_geodesic.model.constraints.region import Region
from pymc_geodesic.model.density.terms import build_density_terms, require_deterministic
from pymc_geodesic.model.graph.affine import Layout
from pymc_geodesic.model.graph.dependence import find_jacobian_pattern
from pymc_geodesic.model.graph.evaluation import evaluate_graph, get_leaf_value
from pymc_geodesic.model.graph.integers import count_words, join_words, split_words
from pymc_geodesic.model.graph.rewrites import simplify_graphs
from pymc_geodesic.model.graph.traversal import (
    find_dependents,
    find_shared_data,
    get_op,
    restore_dims,
    sort_nodes,
    substitute_variables,
    to_tensor,
)

# A larger float constant is passed as data, so that models that differ only in their observations
# share one entry in PyTensor's disk cache.
_MAX_LITERAL_SIZE = 32
# Numba does not cache a function that embeds an array of a megabyte.
_MAX_LITERAL_BYTES = 500_000


class PackedTerms:
    """The log-density terms and nonlinear slacks, as graphs of `sampled_inputs` and `packed`.

    `sampled_inputs` are the slices of ``x``. `packed` are the slices of the vector `data`: first
    the variables of other step methods, then the precomputed subexpressions that depend only on the
    model's data.
    """

    def __init__(self, region: Region, point: PointType, *, jacobian: bool = True) -> None:
        model, self.layout = region.model, region.layout
        terms, nonlinear_slacks, condition_slacks, inputs = build_density_terms(
            region, jacobian=jacobian
        )
        require_deterministic(terms)
        sources = [*terms.values(), *nonlinear_slacks, *condition_slacks]
        self._nonlinear_names = [slack.name for slack in region.scalar_nonlinear]
        self.condition_labels = _list_condition_labels(region)
        conditioned = [rv for rv in inputs if rv not in region.variables]
        self._conditioned_keys = [model.rvs_to_values[rv].name for rv in conditioned]
        shapes = [
            *self.layout.shapes.values(),
            *(point[key].shape for key in self._conditioned_keys),
        ]
        originals = [inputs[rv] for rv in region.variables + conditioned]
        varying = list(map(_make_static_input, originals, shapes, strict=True))
        self.sampled_inputs = varying[: len(region.variables)]
        self.conditioned_inputs = varying[len(region.variables) :]

        # Dim lengths determine shapes and sparse matrices cannot be packed, so both are frozen.
        self._frozen, self._shared = {}, {}
        for shared in find_shared_data(sources):
            is_dense = isinstance(to_tensor(shared).type, TensorType)
            if is_dense and shared not in model.dim_lengths.values():
                self._shared[shared] = _make_static_input(shared, get_leaf_value(shared).shape)
            else:
                self._frozen[shared] = shared.type.make_constant(shared.get_value())
        replacements = dict(
            zip(originals, map(restore_dims, originals, varying, strict=True), strict=True)
        )
        replacements |= {
            data: restore_dims(data, variable) for data, variable in self._shared.items()
        } | self._frozen
        graphs = simplify_graphs(substitute_variables(sources, replacements))

        self._precomputed = _find_precomputable(graphs, varying, list(self._shared.values()))
        graphs = self._split_large_integers(graphs)
        value_shapes = map(np.shape, self._evaluate_precomputed())
        precomputed_inputs = list(
            map(_make_static_input, self._precomputed, value_shapes, strict=True)
        )
        graphs = substitute_variables(
            graphs, dict(zip(self._precomputed, precomputed_inputs, strict=True))
        )
        self.terms = dict(zip(terms, graphs[: len(terms)], strict=True))
        self.nonlinear = graphs[len(terms) : len(terms) + len(nonlinear_slacks)]
        self.conditions = graphs[len(terms) + len(nonlinear_slacks) :]
        self.packed = self.conditioned_inputs + precomputed_inputs
        self.data_layout = Layout(
            {str(i): variable.type.shape for i, variable in enumerate(self.packed)}
        )
        self.data = np.zeros(max(self.data_layout.size, 1))
        self._spans = list(self.data_layout.slices.values())
        self.jacobian_pattern = self._find_jacobian_pattern()
        """The sparsity pattern of the Jacobian of the nonlinear constraints."""
        self.load(point)

    def _split_large_integers(self, graphs: list[Variable]) -> list[Variable]:
        """Precompute the two words of each integer array that float64 cannot store exactly."""
        pairs = zip(self._precomputed, self._evaluate_precomputed(), strict=True)
        words = {
            variable: split_words(variable) for variable, value in pairs if _exceeds_float64(value)
        }
        self._precomputed = [
            word for variable in self._precomputed for word in words.get(variable, [variable])
        ]
        return substitute_variables(graphs, {v: join_words(iter(words[v]), v.dtype) for v in words})

    def is_compatible(self, region: Region, point: PointType) -> bool:
        """Return whether the graphs are valid for ``region``, ``point`` and the current data."""
        frozen, shared = self._frozen.items(), self._shared.items()
        return (
            region.layout == self.layout
            and [slack.name for slack in region.scalar_nonlinear] == self._nonlinear_names
            and _list_condition_labels(region) == self.condition_labels
            and all(
                have_equal_values(get_leaf_value(source), constant.data)
                for source, constant in frozen
            )
            and all(
                get_leaf_value(source).shape == variable.type.shape for source, variable in shared
            )
            and list(map(np.shape, self._evaluate_packed(point)))
            == list(self.data_layout.shapes.values())
            and not any(map(_exceeds_float64, self._evaluate_precomputed()))
            and have_equal_values(self._find_jacobian_pattern(), self.jacobian_pattern)
        )

    def _find_jacobian_pattern(self) -> csr_array | None:
        if not self.nonlinear:
            return None
        data = dict(
            zip(
                self.packed[len(self.conditioned_inputs) :],
                self._evaluate_precomputed(),
                strict=True,
            )
        )
        return find_jacobian_pattern(
            pt.concatenate(self.nonlinear), self.sampled_inputs, self.conditioned_inputs, data
        )

    def load(self, point: PointType) -> None:
        """Fill `data` from ``point`` and the model's current data."""
        for span, array in zip(self._spans, self._evaluate_packed(point), strict=True):
            self.data[span] = np.ravel(array)

    def load_conditioned_values(self, point: PointType) -> None:
        """Update only the variables of other step methods in `data`."""
        for span, key in zip(self._spans, self._conditioned_keys, strict=False):
            self.data[span] = point[key].ravel()

    def evaluate_constant_density(self, point: PointType) -> float:
        """Return the sum of the terms, which must not depend on ``x``."""
        values = dict(zip(self.packed, self._evaluate_packed(point), strict=True))
        return float(sum(evaluate_graph(list(self.terms.values()), values)))

    def _evaluate_packed(self, point: PointType) -> list[Any]:
        return [point[key] for key in self._conditioned_keys] + self._evaluate_precomputed()

    def _evaluate_precomputed(self) -> list[Any]:
        return evaluate_graph(
            self._precomputed,
            {variable: get_leaf_value(data) for data, variable in self._shared.items()},
        )


def _list_condition_labels(region: Region) -> list[str]:
    return [label for slack in region.conditions for label in slack.labels]


def _exceeds_float64(value: Any) -> bool:
    array = np.asarray(value)
    return count_words(array.dtype.name) == 2 and bool(np.any((array > 2**53) | (array < -(2**53))))


def _make_static_input(variable: Variable, shape: Sequence[int]) -> Variable:
    return TensorType(variable.dtype, tuple(shape))(variable.name)


def _find_precomputable(
    graphs: list[Variable], varying: list[Variable], data: list[Variable]
) -> list[Variable]:
    """Return the maximal subexpressions that depend only on ``data`` or large constants."""
    nodes = list(sort_nodes(graphs))
    # A check must stay in the graph, where it becomes −∞ and not an exception.
    checks = [node.outputs[0] for node in nodes if isinstance(node.op, CheckAndRaise)]
    runtime_variables = find_dependents(graphs, varying + checks)
    data_dependents = find_dependents(
        graphs, data + [leaf for leaf in graph_inputs(graphs) if _is_large_constant(leaf)]
    )
    precomputable, visited, pending = [], set(), list(graphs)
    while pending:
        variable = pending.pop()
        if variable in visited or variable not in data_dependents:
            continue
        visited.add(variable)
        is_view = isinstance(get_op(variable), DimShuffle | Alloc)
        if variable in runtime_variables or is_view or not isinstance(variable.type, TensorType):
            pending += variable.owner.inputs
        else:
            precomputable.append(variable)
    return precomputable


def _is_large_constant(leaf: Variable) -> bool:
    if not (isinstance(leaf, Constant) and isinstance(leaf.type, TensorType)):
        return False
    if leaf.dtype.startswith("float") and leaf.unique_value is None:
        return leaf.data.size > _MAX_LITERAL_SIZE
    return leaf.data.nbytes > _MAX_LITERAL_BYTES
