"""Prove that the feasible set is convex, by the rules of disciplined convex programming."""

from enum import Flag

import numpy as np
import pymc as pm
import pytensor.scalar as ps
from pymc.distributions.transforms import LogTransform
from pytensor.graph.basic import Apply, Variable
from pytensor.tensor.basic import Join, MakeVector
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.math import Dot, Max, Min, Sum

from pymc_geodesic.common.arrays import Floats
from pymc_geodesic.model.constraints.observations import find_direct_inputs
from pymc_geodesic.model.constraints.region import Region
from pymc_geodesic.model.constraints.relations import find_term_requirements
from pymc_geodesic.model.graph.affine import AffineForm
from pymc_geodesic.model.graph.eigenvalue import LeastEigenvalue
from pymc_geodesic.model.graph.linearity import FormReader, NonlinearError
from pymc_geodesic.model.graph.op_groups import REARRANGING_OPS
from pymc_geodesic.model.graph.traversal import get_op, sort_nodes

_MAX_QUADRATIC_SIZE = 2000
"""Above this size, the eigenvalues of a quadratic form cost more than a search for components."""


class Curvature(Flag):
    UNKNOWN = 0
    CONVEX = 1
    CONCAVE = 2
    AFFINE = CONVEX | CONCAVE

    def negate(self) -> Curvature:
        return self if self in (Curvature.UNKNOWN, Curvature.AFFINE) else ~self


def find_nonconvex_slacks(region: Region) -> list[bool]:
    """Return, for each of ``region.nonlinear``, whether convexity is unproven in natural units."""
    reader, model = CurvatureReader(region.model), region.model
    # Any other transform implies a support that is not known to be convex.
    convex_supports = {
        rv
        for rv, transform in model.rvs_to_transforms.items()
        if rv in region.natural or transform is None or isinstance(transform, LogTransform)
    }
    return [
        Curvature.CONCAVE not in reader.read(slack.expression)
        or not convex_supports.issuperset(find_direct_inputs(slack.expression, model)[0])
        for slack in region.nonlinear
    ]


def find_tested_variables(region: Region) -> list[Variable]:
    """Return the sampled variables in the nonconvex constraints that have no barrier."""
    reader, model, variables = CurvatureReader(region.model), region.model, set()
    for slack in region.conditions:
        variables.update(find_direct_inputs(slack.expression, model)[0])
    for potential, proven in region.proven.items():
        enforced = {requirement.variable for requirement in proven}
        for requirement in find_term_requirements(potential):
            relation = requirement.relation
            if requirement.variable in enforced:
                continue
            if relation is None or Curvature.CONCAVE not in reader.read(relation.slack):
                variables.update(find_direct_inputs(requirement.variable, model)[0])
    return [rv for rv in region.variables if rv in variables]


class CurvatureReader:
    """Infers the curvature of all elements of an expression, at the model's current data."""

    def __init__(self, model: pm.Model) -> None:
        self._form_reader = FormReader(model)
        self._curvatures = dict.fromkeys(model.basic_RVs, Curvature.AFFINE)

    def read(self, expression: Variable) -> Curvature:
        for node in sort_nodes([expression], self._curvatures):
            for output in node.outputs:
                is_affine = self._read_form(output) is not None
                self._curvatures[output] = (
                    Curvature.AFFINE if is_affine else self._compose_curvature(node)
                )
        return self._get_curvature(expression)

    def _get_curvature(self, variable: Variable) -> Curvature:
        return self._curvatures.get(variable, Curvature.AFFINE)

    def _read_form(self, variable: Variable) -> AffineForm | None:
        try:
            return self._form_reader.read(variable) if hasattr(variable.type, "dtype") else None
        except NonlinearError, TypeError, ValueError:
            return None

    def _read_constant(self, variable: Variable) -> Floats | None:
        form = self._read_form(variable)
        return None if form is None or form.coefficients else form.offset

    def _compose_curvature(self, node: Apply) -> Curvature:
        op, inputs = get_op(node.outputs[0]), node.inputs
        op = op.core_op if isinstance(op, Blockwise) else op
        first_curvature, shared_curvature = self._get_curvature(inputs[0]), Curvature.AFFINE
        for operand in inputs:
            shared_curvature &= self._get_curvature(operand)
        if isinstance(op, LeastEigenvalue) and first_curvature is Curvature.AFFINE:
            return Curvature.CONCAVE
        if isinstance(op, REARRANGING_OPS):
            has_fixed_indices = all(
                self._read_constant(operand) is not None for operand in inputs[1:]
            )
            return first_curvature if has_fixed_indices else Curvature.UNKNOWN
        if isinstance(op, Sum) and isinstance(get_op(inputs[0]), ps.Mul):
            factors = inputs[0].owner.inputs
            if len({factor.type.broadcastable for factor in factors}) == 1:
                return first_curvature | self._read_inner_product(node.outputs[0], factors)
        if isinstance(op, ps.Add | ps.Identity | Sum | Join | MakeVector):
            return shared_curvature
        if isinstance(op, ps.Neg):
            return first_curvature.negate()
        if isinstance(op, ps.Sub):
            return first_curvature & self._get_curvature(inputs[1]).negate()
        if isinstance(op, ps.Mul):
            return self._read_scaling(inputs)
        if isinstance(op, Dot):
            return self._read_scaling(inputs) | self._read_inner_product(node.outputs[0], inputs)
        if isinstance(op, ps.TrueDiv) and self._read_constant(inputs[1]) is not None:
            return self._read_scaling(inputs)
        if isinstance(op, ps.Exp | ps.Softplus | ps.Maximum | Max):
            return shared_curvature & Curvature.CONVEX
        if isinstance(op, ps.Sqrt) and self._is_sum_of_squares(inputs[0]):
            return Curvature.CONVEX
        if isinstance(op, ps.Log | ps.Log1p | ps.Sqrt | ps.Minimum | Min):
            return shared_curvature & Curvature.CONCAVE
        if self._is_even_power(node.outputs[0]):
            return Curvature.CONVEX
        return Curvature.UNKNOWN

    def _read_scaling(self, factors: list[Variable]) -> Curvature:
        """Return the curvature of one expression times constants that each have a single sign."""
        constants = [self._read_constant(factor) for factor in factors]
        varying = [x for x, constant in zip(factors, constants, strict=True) if constant is None]
        curvature = self._get_curvature(varying[0]) if len(varying) == 1 else Curvature.UNKNOWN
        for constant in constants:
            if constant is not None and not np.all(constant >= 0):
                curvature = curvature.negate() if np.all(constant <= 0) else Curvature.UNKNOWN
        return curvature

    def _read_inner_product(self, product: Variable, factors: list[Variable]) -> Curvature:
        """Return the curvature of a scalar quadratic form, from the eigenvalues of its Hessian."""
        forms = [form for factor in factors if (form := self._read_form(factor)) is not None]
        is_scalar = all(product.type.broadcastable)
        if not (is_scalar and len(forms) == len(factors) == 2 and forms[0].size == forms[1].size):
            return Curvature.UNKNOWN
        left, right = (form.coefficients for form in forms)
        size = sum(matrix.shape[1] for matrix in left.values())
        if left.keys() != right.keys() or not 0 < size <= _MAX_QUADRATIC_SIZE:
            return Curvature.UNKNOWN
        hessian = np.block([[(left[a].T @ right[b]).toarray() for b in left] for a in left])
        min_eigenvalue, max_eigenvalue = np.linalg.eigvalsh(hessian + hessian.T)[[0, -1]]
        if min_eigenvalue >= -1e-12 * max_eigenvalue:
            return Curvature.CONVEX
        return Curvature.CONCAVE if max_eigenvalue <= -1e-12 * min_eigenvalue else Curvature.UNKNOWN

    def _is_even_power(self, variable: Variable, degree: int | None = None) -> bool:
        """Return whether ``variable`` is ``|u|^p`` with u affine, and p ≥ 1 or ``p == degree``."""
        op = get_op(variable)
        if not isinstance(op, ps.Abs | ps.Sqr | ps.Pow):
            return False
        base, exponent = variable.owner.inputs[0], np.array(1 + isinstance(op, ps.Sqr))
        if isinstance(op, ps.Pow):
            if (constant := self._read_constant(variable.owner.inputs[1])) is None:
                return False
            exponent = constant
        is_absolute = isinstance(op, ps.Abs) or isinstance(get_op(base), ps.Abs)
        argument = base.owner.inputs[0] if isinstance(get_op(base), ps.Abs) else base
        return bool(
            self._get_curvature(argument) is Curvature.AFFINE
            and np.all(exponent >= 1 if degree is None else exponent == degree)
            and (is_absolute or np.all(exponent % 2 == 0))
        )

    def _is_sum_of_squares(self, variable: Variable) -> bool:
        op = get_op(variable)
        op = op.core_op if isinstance(op, Blockwise) else op
        if isinstance(op, Dot) and all(variable.type.broadcastable):
            left, right = map(self._read_form, variable.owner.inputs)
            return bool(left and right and left.equals(right.transpose()))
        if isinstance(op, ps.Add | Sum | DimShuffle):
            return all(map(self._is_sum_of_squares, variable.owner.inputs))
        return self._is_even_power(variable, degree=2)
