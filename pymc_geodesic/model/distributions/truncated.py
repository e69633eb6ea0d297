"""`TruncatedMvNormal`: a Gaussian on a polyhedron, normalised for each value of its parameters."""

from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.dist_math import check_parameters
from pymc.distributions.distribution import Continuous
from pymc.pytensorf import convert_observed_data
from pytensor.graph.basic import Variable
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.variable import TensorVariable

from pymc_geodesic.common.arrays import Floats
from pymc_geodesic.gaussian.draws import draw_truncated_gaussian
from pymc_geodesic.gaussian.ordering import BISECTION_ORDER, GIVEN_ORDER
from pymc_geodesic.model.distributions.parameters import (
    convert_array,
    convert_bounds,
    convert_gaussian,
    get_known_shape,
    get_known_value,
    is_data,
    require_broadcastable,
    require_shape,
)
from pymc_geodesic.model.distributions.probability import GaussianBox, compute_box_term
from pymc_geodesic.model.graph.evaluation import evaluate_graph
from pymc_geodesic.model.graph.traversal import get_op, is_constant

_MIN_SINGULAR_VALUE = 1e-7
"""For rows of unit length. Below it ``A @ cov @ A.T`` is singular in double precision."""


class TruncatedMvNormalRV(RandomVariable):
    """Its parameters are the mean, the covariance, the two bounds, and A unless that is absent."""

    name = "TruncatedMvNormal"
    signature = "(a),(n,n),(l),(u)->(n)"
    dtype = "floatX"
    _print_name = ("TruncatedMvNormal", "\\operatorname{TruncatedMvNormal}")

    def __str__(self) -> str:
        return f"{self.name}_rv"

    def rng_fn(self, rng: np.random.Generator, *arguments: Any) -> Floats:
        mean, covariance, lower, upper, *matrices, size = arguments
        matrix = matrices[0].reshape(matrices[0].shape[-2:]) if matrices else None
        return draw_truncated_gaussian(mean, covariance, lower, upper, matrix, size, rng)


class TruncatedMvNormal(Continuous):
    """A multivariate normal restricted to ``lower <= A @ x <= upper``, and normalised.

    Unlike `constrain`, it divides by the probability of that set for each value of its
    parameters, so it leaves the prior of those unchanged, and it can be observed.

    Parameters
    ----------
    mu
        The mean before truncation. Leading axes of it and of the others are a batch.
    cov, chol, tau
        Exactly one of the covariance before truncation, its lower Cholesky factor, and its inverse.
    lower, upper
        The bounds, which may be variables. None and infinite elements mean no bound.
    A
        A matrix of constants or data with linearly independent rows; by default the identity.

    Examples
    --------
    >>> with pm.Model():
    ...     mu = pm.Normal("mu", shape=3)
    ...     TruncatedMvNormal("x", mu, np.eye(3), lower=0, A=np.diff(np.eye(3), axis=0))
    """

    rv_type = TruncatedMvNormalRV

    def __new__(cls, name: str, *args: Any, observed: Any = None, **kwargs: Any) -> TensorVariable:
        if isinstance(observed, list | tuple):
            # PyMC looks for missing elements only in arrays.
            observed = np.array(observed, dtype=np.float64)
        data = None if observed is None else convert_observed_data(observed)
        if isinstance(data, np.ma.MaskedArray):
            raise ValueError(
                f"The observed values of {name!r} have missing elements, which TruncatedMvNormal "
                "cannot impute. Drop the incomplete rows."
            )
        rv = super().__new__(cls, name, *args, observed=data, **kwargs)
        value = rv if data is None else pt.as_tensor(data)
        parameters = rv.owner.op.dist_params(rv.owner)
        if data is not None:
            require_shape(repr(name), value.shape, 1, parameters[1], parameters[0])
            _require_support(name, value, *parameters[2:])
        # This refuses a model that is too large, before anything is compiled.
        compute_box_term(repr(name), _project_box(*parameters), value)
        return rv

    @classmethod
    def dist(
        cls,
        mu: Any = 0,
        cov: Any = None,
        *,
        chol: Any = None,
        tau: Any = None,
        lower: Any = None,
        upper: Any = None,
        A: Any = None,
        **kwargs: Any,
    ) -> TensorVariable:
        mean, covariance = convert_gaussian(mu, cov, chol, tau)
        size = get_known_shape(covariance)[-1]
        matrices = [] if A is None else [_convert_matrix(A, size)]
        shape = get_known_shape(matrices[0]) if matrices else (size, size)
        reason = f"{'`A`' if matrices else 'the covariance'} has shape {shape}"
        lower, upper = convert_bounds(lower, upper, shape[0], reason, allow_equal=False)
        require_broadcastable(mu=(mean, 1), cov=(covariance, 2), lower=(lower, 1), upper=(upper, 1))
        require_shape("TruncatedMvNormal", kwargs.get("shape"), 1, covariance, mean, lower, upper)
        return super().dist([mean, covariance, lower, upper, *matrices], **kwargs)

    @staticmethod
    def rv_op(*parameters: Variable, **kwargs: Any) -> TensorVariable:
        kwargs.setdefault("rng", pt.random.shared_rng(seed=None))
        op = TruncatedMvNormalRV(
            signature="(a),(n,n),(l),(u),(m,n)->(n)" if len(parameters) == 5 else None
        )
        return op(*parameters, return_next_rng=True, **kwargs)[1]

    def logp(value: TensorVariable, *parameters: TensorVariable) -> TensorVariable:
        mean, covariance, lower, upper, *matrices = parameters
        # The rows of A are mostly differences, whose negative correlations suit the given order.
        box, order = _project_box(*parameters), GIVEN_ORDER if matrices else BISECTION_ORDER
        log_mass = compute_box_term("TruncatedMvNormal", box, value, order=order)
        log_density = pm.MvNormal.logp(value, mean, covariance) - log_mass
        is_inside = _test_bounds(value, lower, upper, *matrices).all(-1)
        return check_parameters(
            pt.switch(is_inside, log_density, -np.inf), lower < upper, msg="lower < upper"
        )

    def support_point(rv: TensorVariable, size: Any, *parameters: TensorVariable) -> TensorVariable:
        """The mean, moved to half a standard deviation inside each bound or to their midpoint."""
        mean, covariance, lower, upper = _project_box(*parameters)
        scale = pt.sqrt(pt.diagonal(covariance, axis1=-2, axis2=-1))
        margin = pt.minimum(scale, upper - lower) / 2
        point = pt.clip(mean, lower + margin, upper - margin)
        if len(parameters) == 5:
            step = pt.linalg.solve(covariance, point - mean, b_ndim=1)
            gain = _project(parameters[1], parameters[4])
            point = parameters[0] + (gain * step[..., None, :]).sum(-1)
        return pt.broadcast_to(point, rv.shape).astype(rv.dtype)


def is_truncated_mv_normal(rv: Variable) -> bool:
    return isinstance(get_op(rv), TruncatedMvNormalRV)


def get_truncation(rv: Variable, value: Variable) -> tuple[Any, TensorVariable, Any]:
    """``lower``, ``A @ value`` and ``upper``, with None for a bound that can never be finite."""
    _, _, lower, upper, *matrices = rv.owner.op.dist_params(rv.owner)
    lower, upper = (
        None if is_constant(bound) and np.isinf(evaluate_graph([bound])[0]).all() else bound
        for bound in (lower, upper)
    )
    return lower, _project(value, *matrices), upper


def has_truncated_parameters(model: pm.Model) -> bool:
    """Whether a `TruncatedMvNormal` is free, or is observed between bounds that are variables."""
    return any(
        rv in model.free_RVs or not is_data(rv.owner.op.dist_params(rv.owner)[2:4])
        for rv in filter(is_truncated_mv_normal, model.basic_RVs)
    )


def _project(vectors: Variable, matrix: Variable | None = None) -> TensorVariable:
    """``A @ vector`` along the last axis. A `RandomVariable` prepends axes of length 1 to A."""
    return (
        vectors
        if matrix is None
        else pt.dot(vectors, matrix.dimshuffle(matrix.ndim - 1, matrix.ndim - 2))
    )


def _project_box(
    mean: Variable, covariance: Variable, lower: Variable, upper: Variable, *matrices: Variable
) -> GaussianBox:
    """``A @ x`` is a Gaussian in a box."""
    if matrices:
        mean = _project(mean + pt.zeros((matrices[0].shape[-1],)), *matrices)
        covariance = _project(_project(covariance, *matrices).mT, *matrices)
    return mean, covariance, lower, upper


def _test_bounds(
    value: Variable, lower: Variable, upper: Variable, *matrices: Variable
) -> TensorVariable:
    """Whether each row of A holds, up to the round-off of its product and of stored draws."""
    projected = _project(value, *matrices)
    magnitude = _project(abs(value), *(abs(matrix) for matrix in matrices))
    round_off = (1e-6 if value.dtype == "float32" else 1e-13) * magnitude
    return (lower <= projected + round_off) & (projected - round_off <= upper)


def _require_support(
    name: str, value: Variable, lower: Variable, upper: Variable, *matrices: Variable
) -> None:
    if not is_data([value]):
        return
    lower = lower if is_data([lower]) else pt.as_tensor(-np.inf)
    upper = upper if is_data([upper]) else pt.as_tensor(np.inf)
    parts = [_test_bounds(value, lower, upper, *matrices), _project(value, *matrices), lower, upper]
    is_inside, projected, low, high = np.broadcast_arrays(*evaluate_graph(parts))
    if len(outside := np.argwhere(~is_inside)):
        index = tuple(outside[0].tolist())
        raise ValueError(
            f"The observed values of {name!r} lie outside its support at {len(outside)} elements. "
            f"At index {list(index)}, {'A @ x' if matrices else 'x'} is {projected[index]:g} and "
            f"the bounds are {low[index]:g} and {high[index]:g}."
        )


def _convert_matrix(A: Any, size: int | None) -> TensorVariable:
    matrix = pt.atleast_2d(convert_array(A))
    if (value := get_known_value(matrix)) is None:
        raise TypeError("`A` must hold constants or data, and cannot depend on random variables.")
    if value.ndim != 2 or not len(value) or size not in (None, value.shape[1]):
        raise ValueError(f"`A` has shape {value.shape}, but must be a matrix with {size} columns.")
    if not np.isfinite(value).all():
        raise ValueError("`A` contains NaN or an infinite element.")
    if _compute_rank(value) < len(value):
        raise ValueError(
            f"The {len(value)} rows of `A` are linearly dependent, so the normaliser is not the "
            "probability of a box. State a two-sided limit as one row with `lower` and `upper`. "
            "Otherwise use pm.MvNormal with `constrain`, which restricts the joint density, and "
            "gives the same distribution if the parameters are constant."
        )
    return matrix


def _compute_rank(matrix: Floats) -> int:
    """After scaling the columns and the rows, so that it does not depend on their units."""
    for axis in (1, 0, 1):
        norms = np.linalg.norm(matrix, axis=axis, keepdims=True)
        matrix = matrix / np.where(norms > 0, norms, 1)
    return int(np.linalg.matrix_rank(matrix, tol=_MIN_SINGULAR_VALUE))
