"""`PolytopeUniform`: the uniform distribution on a polytope."""

import warnings
from math import prod
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.distribution import Continuous, _support_point
from pymc.distributions.shape_utils import convert_shape
from pymc.logprob.abstract import _logprob
from pytensor.graph.basic import Variable
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.variable import TensorVariable

from pymc_geodesic.common.arrays import Floats
from pymc_geodesic.compat.call_stack import get_caller_locals
from pymc_geodesic.model.constraints.forward import draw_uniform
from pymc_geodesic.model.constraints.membership import (
    build_cap_relations,
    build_linear_relations,
    require_length,
    require_order,
)
from pymc_geodesic.model.graph.evaluation import fold_constant
from pymc_geodesic.model.graph.traversal import get_op
from pymc_geodesic.polytope import Polytope
from pymc_geodesic.presolve import require_bounded

# Forward draws run the compiled kernel; only the call to it uses object mode.
warnings.filterwarnings("ignore", "Numba will use object mode to run PolytopeUniform")


class PolytopeUniformRV(RandomVariable):
    __props__ = (*RandomVariable.__props__, "polytope")
    name = "PolytopeUniform"
    signature = "->(n)"
    dtype = "floatX"
    _print_name = ("PolytopeUniform", "\\operatorname{PolytopeUniform}")

    def __init__(self, *args: Any, polytope: Polytope, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.polytope = polytope

    def __str__(self) -> str:
        return f"{self.name}_rv"

    def _supp_shape_from_params(self, dist_params: Any, param_shapes: Any = None) -> tuple[Any]:
        return (pt.constant(len(self.polytope.centre), dtype="int64"),)

    def rng_fn(self, rng: np.random.Generator, size: Any) -> Floats:
        batch_shape = () if size is None else tuple(size)
        draws = draw_uniform(self.polytope, prod(batch_shape), rng)
        return draws.reshape(*batch_shape, draws.shape[-1])


class PolytopeUniform(Continuous):
    """The uniform distribution on a bounded polytope.

    The log-density is 0 inside the polytope, which omits its constant log-volume. The
    polytope must therefore be constant: it cannot depend on other variables.

    Parameters
    ----------
    name : str
        The name of the variable.
    polytope : Polytope
        The support. The variable's last axis indexes the coordinates of the polytope.
    **kwargs
        The usual arguments of a PyMC distribution. Any leading axes (from ``shape``, ``size`` or
        ``dims``) index independent draws. If the last of ``dims`` is new to the model, its
        coordinate labels are ``polytope.names``.

    Returns
    -------
    TensorVariable
        The random variable, registered in the current model. ``PolytopeUniform.dist(polytope)``
        returns an unregistered one.

    Raises
    ------
    TypeError
        If ``polytope`` is not a `Polytope`.
    UnboundedError
        If ``polytope`` is unbounded.
    ValueError
        If the last axis of ``shape`` does not have one element for each variable of ``polytope``,
        or the labels of the last of ``dims`` are a permutation of ``polytope.names``.

    Examples
    --------
    >>> import pymc as pm
    >>> from pymc_geodesic import Polytope, PolytopeUniform
    >>> with pm.Model():
    ...     w = PolytopeUniform("w", Polytope(A_eq=[[1, 1, 1]], b_eq=[1], lb=0, ub=0.5))
    """

    rv_type = PolytopeUniformRV

    def __new__(cls, name: str, polytope: Polytope, **kwargs: Any) -> TensorVariable:
        _require_polytope(polytope)
        model, dims = pm.modelcontext(None), kwargs.get("dims")
        if dims:
            last_dim = dims if isinstance(dims, str) else dims[-1]
            if last_dim not in model.coords:
                model.add_coord(last_dim, polytope.constraints.names)
            require_order(name, model.coords[last_dim], polytope)
        return super().__new__(cls, name, polytope, **kwargs)

    @classmethod
    def dist(cls, polytope: Polytope, *, shape: Any = None, **kwargs: Any) -> TensorVariable:
        _require_polytope(polytope)
        require_bounded(polytope.constraints, polytope.reduced)
        if shape is not None:
            lengths = tuple(
                int(fold_constant(pt.as_tensor(length))) for length in convert_shape(shape)
            )
            require_length("PolytopeUniform", lengths, polytope)
        return super().dist([], shape=shape, polytope=polytope, **kwargs)

    @staticmethod
    def rv_op(*, polytope: Polytope, **kwargs: Any) -> TensorVariable:
        kwargs.setdefault("rng", pt.random.shared_rng(seed=None))
        return PolytopeUniformRV(polytope=polytope)(return_next_rng=True, **kwargs)[1]


def _require_polytope(polytope: object) -> None:
    if not isinstance(polytope, Polytope):
        raise TypeError(
            "PolytopeUniform takes a constant Polytope as `polytope`, not a "
            f"{type(polytope).__name__}. A polytope that depends on random variables has a volume "
            "that varies with them, which the density would omit. To restrict the joint density "
            "instead, use pm.Flat and `constrain`."
        )


def is_polytope_uniform(rv: Variable) -> bool:
    return isinstance(get_op(rv), PolytopeUniformRV)


@_logprob.register(PolytopeUniformRV)
def _compute_logp(
    op: PolytopeUniformRV, values: Any, *inputs: Any, **kwargs: Any
) -> TensorVariable:
    if get_caller_locals("pymc.distributions.mixture", "mixture_logprob"):
        raise ValueError(
            "PolytopeUniform cannot be a component of pm.Mixture: its log-density omits the "
            "log-volume, which would bias the weights. Write the component as a pm.CustomDist "
            "whose logp subtracts `polytope.log_volume().value`."
        )
    (value,) = values
    relations = build_linear_relations(op.polytope, value) + build_cap_relations(op.polytope, value)
    indicators = [relation.build_log_indicator().sum(-1) for relation in relations]
    return pt.add(pt.zeros(()), *indicators)


@_support_point.register(PolytopeUniformRV)
def _compute_support_point(
    op: PolytopeUniformRV, rv: TensorVariable, *inputs: Any
) -> TensorVariable:
    return pt.broadcast_to(np.asarray(op.polytope.centre, dtype=rv.dtype), rv.shape)
