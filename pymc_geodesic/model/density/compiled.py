"""Compile the log-density and the nonlinear constraints to Numba functions of ``(x, data)``."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from pymc.blocking import PointType
from pytensor.gradient import NullTypeGradError
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors, graph_inputs
from scipy.sparse import csr_array

from pymc_geodesic.common.arrays import Floats
from pymc_geodesic.geometry.target import Conditions, Density
from pymc_geodesic.metrics.nonlinear import ConstraintFunctions
from pymc_geodesic.model.constraints.region import Region
from pymc_geodesic.model.constraints.smoothness import find_nonsmooth_nodes
from pymc_geodesic.model.density.jacobian import JacobianGraph
from pymc_geodesic.model.density.matrices import add_matrices, restrict_domain
from pymc_geodesic.model.density.packing import PackedTerms
from pymc_geodesic.model.graph.affine import Layout
from pymc_geodesic.model.graph.cost import count_operations
from pymc_geodesic.model.graph.linker import select_mode
from pymc_geodesic.model.graph.recurrence import replace_scalar_scans
from pymc_geodesic.model.graph.rewrites import (
    promote_to_float64,
    replace_checks_with_nan,
)
from pymc_geodesic.model.graph.traversal import rebuild_graph
from pymc_geodesic.model.graph.vector_ops import rewrite_vector_operations


class ModelDensity:
    """The log-density and the nonlinear constraints, as functions of a region's vector ``x``."""

    def __init__(self, region: Region, packing: PackedTerms, point: PointType) -> None:
        self.packing = packing
        density_inputs = set(graph_inputs(packing.terms.values()))
        used_inputs = density_inputs | set(graph_inputs(packing.nonlinear + packing.conditions))
        forms = [slack.matrix_form for slack in region.nonlinear if slack.matrix_form]
        pairs = zip(region.variables, packing.sampled_inputs, strict=True)
        self.unused_variables = [
            rv
            for rv, variable in pairs
            if variable not in used_inputs
            and not any(rv.name in form.coefficients for form in forms)
        ]
        """The variables on which neither the density nor a nonlinear constraint depends."""
        self._check_bounds = region.model.check_bounds
        self._promoted = {
            variable: _promote_variable(variable)
            for variable in packing.sampled_inputs + packing.packed
        }
        self._sampled_inputs = [self._promoted[variable] for variable in packing.sampled_inputs]
        self._function: Any = None
        self._constraint_functions: list[Any] = []
        self._condition_function = self._compile_conditions() if packing.conditions else None
        varying = packing.sampled_inputs + packing.conditioned_inputs
        if packing.conditions or not density_inputs.isdisjoint(varying):
            self._compile_density()
        if packing.jacobian_pattern is not None:
            self._compile_constraints(packing.jacobian_pattern)
        self.load(point)

    def load(self, point: PointType) -> None:
        """Load ``point`` and the model's current data, which must be compatible with `packing`."""
        self.packing.load(point)
        self.constant = (
            self.packing.evaluate_constant_density(point) if self._function is None else 0.0
        )
        """The constant term of the model's log-density that `get_density` omits."""

    def get_density(self, region: Region, example_x: Floats | None = None) -> Density | None:
        """Return the density as the kernel calls it, or None if it is constant."""
        if self._function is None:
            return None
        function, data = self._function.vm.jit_fn, self.packing.data
        density = Density(
            function,
            data,
            has_gradient=self._has_gradient,
            cost=self._cost,
            conditions=self._get_conditions(),
            example_x=example_x,
        )
        if not any(slack.is_eigenvalue for slack in region.nonlinear):
            return density
        return restrict_domain(density, self._get_scalar_functions(region), region)

    def _get_conditions(self) -> Conditions | None:
        if self._condition_function is None:
            return None
        packing, used = self.packing, set(graph_inputs(self.packing.conditions))
        pairs = zip(packing.sampled_inputs, packing.layout.slices.values(), strict=True)
        indices = np.r_[np.zeros(0, int), *(span for variable, span in pairs if variable in used)]
        function = self._condition_function.vm.jit_fn
        return Conditions(function, packing.data, packing.condition_labels, indices)

    def _compile_conditions(self) -> Any:
        slacks = rebuild_graph(self.packing.conditions, promote_to_float64, self._promoted)
        return self._compile(_concatenate_raveled(slacks))

    def get_constraint_functions(self, region: Region) -> ConstraintFunctions | None:
        """Return the compiled nonlinear constraints of ``region``, or None if it has none."""
        return add_matrices(self._get_scalar_functions(region), region)

    def _get_scalar_functions(self, region: Region) -> ConstraintFunctions | None:
        if not self._constraint_functions:
            return None
        slacks, jacobian = (function.vm.jit_fn for function in self._constraint_functions)
        names = [label for slack in region.scalar_nonlinear for label in slack.labels]
        expressions = [slack.expression for slack in region.scalar_nonlinear]
        is_nonsmooth = bool(find_nonsmooth_nodes(expressions, set(region.model.free_RVs)))
        layout, data = self._jacobian_layout, self.packing.data
        return ConstraintFunctions(slacks, jacobian, data, names, layout, is_nonsmooth)

    def _compile_density(self) -> None:
        graphs = rebuild_graph(
            list(self.packing.terms.values()), promote_to_float64, self._promoted
        )
        terms = dict(zip(self.packing.terms, graphs, strict=True))
        gradients, self._has_gradient = _build_gradients(terms, self._sampled_inputs)
        output = replace_scalar_scans(
            _concatenate_raveled([pt.add(np.float64(0), *graphs), *gradients])
        )
        self._cost = count_operations(output)
        self._function = self._compile(output)

    def _compile_constraints(self, pattern: csr_array) -> None:
        slacks = _concatenate_raveled(
            rebuild_graph(self.packing.nonlinear, promote_to_float64, self._promoted)
        )
        jacobian = JacobianGraph(replace_checks_with_nan(slacks), self._sampled_inputs, pattern)
        self._jacobian_layout, row_weights = jacobian.layout, pt.dvector("row_weights")
        self._constraint_functions = [
            self._compile(slacks),
            self._compile(jacobian.build(row_weights), row_weights),
        ]

    def _compile(self, output: Variable, suffix: Variable | None = None) -> Any:
        """Compile ``output`` as a function of ``x``, followed by any ``suffix``, and data."""
        packing, inputs = self.packing, self._sampled_inputs
        layout = Layout({str(index): variable.type.shape for index, variable in enumerate(inputs)})
        x = pt.tensor("x", dtype="float64", shape=(layout.size if suffix is None else None,))
        data = pt.tensor("data", dtype="float64", shape=packing.data.shape)
        packed = [self._promoted[variable] for variable in packing.packed]
        views = _build_views(x, layout, inputs) | _build_views(data, packing.data_layout, packed)
        if suffix is not None:
            views[suffix] = x[layout.size :]
        (output,) = rebuild_graph(
            [replace_checks_with_nan(output)], rewrite_vector_operations, views
        )
        check_rewrite = (
            "check_parameter_to_ninf_switch" if self._check_bounds else "remove_check_parameter"
        )
        mode = select_mode("NUMBA").including(f"local_{check_rewrite}")
        with warnings.catch_warnings():
            # A black-box Op can only run in object mode, so the warning is not actionable.
            warnings.filterwarnings("ignore", message=".*object mode")
            return pytensor.function([x, data], output, mode=mode, on_unused_input="ignore")


def _concatenate_raveled(parts: Sequence[Variable]) -> Variable:
    return pt.concatenate([part.ravel().astype("float64") for part in parts])


def _promote_variable(variable: Variable) -> Variable:
    return variable.type.clone(dtype="float64")() if variable.dtype == "float32" else variable


def _build_views(
    vector: Variable, layout: Layout, variables: list[Variable]
) -> dict[Variable, Variable]:
    views = {}
    for variable, span in zip(variables, layout.slices.values(), strict=True):
        view = (
            vector[span.start] if variable.ndim == 0 else vector[span].reshape(variable.type.shape)
        )
        views[variable] = view.astype(variable.dtype)
    return views


def _build_gradients(
    terms: dict[str, Variable], inputs: list[Variable]
) -> tuple[list[Variable], bool]:
    """Return the gradient of the differentiable ``terms``, and whether all are differentiable."""

    def try_gradient(graphs: Sequence[Variable]) -> list[Variable] | None:
        # A condition is piecewise constant, so its operands need no derivative.
        conditions = [
            variable for variable in ancestors(graphs) if getattr(variable, "dtype", "") == "bool"
        ]
        total = pt.add(np.float64(0), *graphs)
        try:
            return pt.grad(total, inputs, conditions, disconnected_inputs="ignore")
        except NotImplementedError, NullTypeGradError:
            return None

    if (full_gradient := try_gradient(list(terms.values()))) is not None:
        return full_gradient, True
    nondifferentiable = [name for name, term in terms.items() if try_gradient([term]) is None]
    warnings.warn(
        f"The log-density of {', '.join(map(repr, nondifferentiable))} has no gradient. "
        "GeodesicWalk still samples exactly, but more slowly: give the Op a gradient if you can.",
        UserWarning,
        stacklevel=2,
    )
    partial_gradient = try_gradient(
        [term for name, term in terms.items() if name not in nondifferentiable]
    )
    assert partial_gradient is not None
    return partial_gradient, False
