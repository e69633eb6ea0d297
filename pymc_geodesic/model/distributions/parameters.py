"""Convert and check the parameters of a Gaussian, as far as their shapes and values are known."""

import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.multivariate import quaddist_matrix
from pymc.distributions.shape_utils import convert_shape
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.traversal import graph_inputs
from pytensor.tensor.random.type import RandomType
from pytensor.tensor.variable import TensorVariable
from scipy import sparse

from pymc_geodesic.model.graph.evaluation import evaluate_graph, get_shape
from pymc_geodesic.model.graph.traversal import get_op

type PartialShape = tuple[int | None, ...]

ROUND_OFF = 1e-6
"""The relative error allowed in a matrix, which may have been computed in single precision."""

# Forward draws are vectorised or compiled; the object mode is only the call to them.
warnings.filterwarnings(
    "ignore", "Numba will use object mode to run (TruncatedMvNormal|Multi(variate|nomial)Probit)"
)


def is_data(variables: Iterable[Variable]) -> bool:
    """Whether they depend on constants and ``pm.Data`` alone."""
    return all(
        isinstance(leaf, Constant | SharedVariable) and not isinstance(leaf.type, RandomType)
        for leaf in graph_inputs(variables)
    )


def get_known_value(variable: Variable) -> np.ndarray | None:
    """The current value, or None unless it `is_data`."""
    return np.asarray(evaluate_graph([variable])[0]) if is_data([variable]) else None


def get_known_shape(variable: Variable) -> PartialShape:
    """The current shape, or the static one if that depends on a symbolic input."""
    try:
        return get_shape(variable)
    except ValueError:
        return variable.type.shape


def convert_array(array: Any) -> TensorVariable:
    """A float tensor, from a list, a pandas object or a sparse matrix too."""
    if isinstance(array, Variable | list | tuple):
        tensor = pt.as_tensor(array)
    else:
        tensor = pt.as_tensor(array.toarray() if sparse.issparse(array) else np.array(array))
    return tensor.astype("float64")


def convert_gaussian(
    mu: Any, cov: Any, chol: Any = None, tau: Any = None, *, allow_singular: bool = False
) -> tuple[TensorVariable, TensorVariable]:
    """The mean, whose last axis may have length 1, and the covariance."""
    given = {"cov": cov, "chol": chol, "tau": tau}
    given = {name: convert_array(matrix) for name, matrix in given.items() if matrix is not None}
    if len(given) != 1:
        raise ValueError(f"Give exactly one of `cov`, `chol` and `tau`, not {list(given)}.")
    ((name, matrix),) = given.items()
    shape = get_known_shape(matrix)
    if matrix.ndim < 2 or 0 in shape[-2:] or len(set(shape[-2:]) - {None}) > 1:
        raise ValueError(f"`{name}` must be a square matrix or a batch of them, not shape {shape}.")
    if name != "chol" and isinstance(get_op(matrix), pm.LKJCorr):
        # Whether it draws a correlation matrix or a Cholesky factor depends on PyMC's version.
        require_positive_definite(f"`{name}`", evaluate_graph([matrix])[0], allow_singular=True)
    if (value := get_known_value(matrix)) is not None:
        if name == "chol" and np.triu(value, 1).any():
            raise ValueError("`chol` must be lower triangular.")
        product = value @ value.mT if name == "chol" else value
        require_positive_definite(f"`{name}`", product, allow_singular and name != "tau")
    mean = convert_vector("mu", mu, shape[-1], f"`{name}` has shape {shape}")
    if (value := get_known_value(mean)) is not None and np.isinf(value).any():
        raise ValueError("`mu` must be finite.")
    return mean, quaddist_matrix(**given)


def convert_vector(name: str, vector: Any, length: int | None, reason: str) -> TensorVariable:
    """A tensor whose last axis has ``length`` elements, or a single one that broadcasts."""
    tensor = pt.atleast_1d(convert_array(vector))
    shape = get_known_shape(tensor)
    if None not in (length, shape[-1]) and shape[-1] not in (1, length):
        raise ValueError(
            f"`{name}` has shape {shape}, but {reason}. Its last axis must have length {length}."
        )
    if (value := get_known_value(tensor)) is not None and np.isnan(value).any():
        raise ValueError(f"`{name}` contains NaN.")
    return pt.specify_broadcastable(tensor, -1) if shape[-1] == 1 != length else tensor


def convert_bounds(
    lower: Any, upper: Any, length: int | None, reason: str, *, allow_equal: bool
) -> tuple[TensorVariable, TensorVariable]:
    """None stands for no bound."""
    lower = convert_vector("lower", _replace_none(lower, -np.inf), length, reason)
    upper = convert_vector("upper", _replace_none(upper, np.inf), length, reason)
    require_broadcastable(lower=(lower, 1), upper=(upper, 1))
    if is_data([lower, upper]):
        low, high = np.broadcast_arrays(*evaluate_graph([lower, upper]))
        if len(crossed := np.argwhere(low > high if allow_equal else low >= high)):
            index = tuple(crossed[0].tolist())
            raise ValueError(
                f"`lower` must be less than `upper`, but at index {list(index)} they are "
                f"{low[index]:g} and {high[index]:g}."
            )
    return lower, upper


def _replace_none(bound: Any, infinity: float) -> Any:
    if isinstance(bound, list | tuple):
        return [_replace_none(element, infinity) for element in bound]
    return infinity if bound is None else bound


def require_broadcastable(**parameters: tuple[Variable, int]) -> None:
    """Each parameter comes with the number of its axes that are not batch axes."""
    shapes = {
        name: get_known_shape(tensor)[: tensor.ndim - core_ndim]
        for name, (tensor, core_ndim) in parameters.items()
    }
    try:
        np.broadcast_shapes(*([length or 1 for length in shape] for shape in shapes.values()))
    except ValueError:
        raise ValueError(f"The batch shapes {shapes} do not broadcast together.") from None


def require_shape(
    subject: str, shape: Any, support_ndim: int, covariance: Variable, *vectors: Variable
) -> None:
    """``shape`` is that of a whole variable, from its ``shape``, ``dims`` or ``observed``."""
    if shape is None:
        return
    values = [get_known_value(pt.as_tensor(length)) for length in convert_shape(shape)]
    shape = tuple(None if value is None else int(value) for value in values)
    prefix = f"{subject} has shape {shape}, from its `shape`, `dims` or `observed`, but its"
    *covariance_batch, _, size = get_known_shape(covariance)
    if support_ndim and (not shape or len({size, shape[-1]} - {None}) > 1):
        raise ValueError(
            f"{prefix} covariance is {size} × {size}. The last axis must have length {size}."
        )
    batch = shape[: len(shape) - support_ndim]
    for own in [tuple(covariance_batch), *(get_known_shape(vector)[:-1] for vector in vectors)]:
        pairs = zip(own[::-1], batch[::-1], strict=False)
        if len(own) > len(batch) or any(a != 1 and len({a, b} - {None}) > 1 for a, b in pairs):
            raise ValueError(
                f"{prefix} parameters have the batch shape {own}, which does not broadcast to "
                f"{batch}."
            )


def require_positive_definite(subject: str, matrix: np.ndarray, allow_singular: bool) -> None:
    """The test is on the correlation matrix, and so does not depend on units."""
    if not np.isfinite(matrix).all():
        raise ValueError(f"{subject} contains NaN or an infinite element.")
    scale = np.sqrt(abs(np.diagonal(matrix, axis1=-2, axis2=-1)))
    scale = np.where(scale > 0, scale, 1)
    correlation = matrix / (scale[..., :, None] * scale[..., None, :])
    if abs(correlation - correlation.mT).max(initial=0) > ROUND_OFF:
        raise ValueError(f"{subject} must be symmetric. Pass a Cholesky factor as `chol`.")
    smallest = np.linalg.eigvalsh(correlation).min(initial=1)
    if smallest <= (-ROUND_OFF if allow_singular else matrix.shape[-1] * np.finfo(float).eps):
        raise ValueError(
            f"{subject} must give a positive {'semi' * allow_singular}definite covariance, but the "
            f"smallest eigenvalue of its correlation matrix is {smallest:.3g}."
        )
