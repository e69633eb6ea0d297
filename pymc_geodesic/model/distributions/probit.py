"""Probit distributions: the signs of a Gaussian vector, and the index of its largest element."""

from typing import Any

import numpy as np
import pandas as pd
import pytensor.tensor as pt
from pymc.distributions.distribution import Discrete
from pytensor.graph.basic import Variable
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.variable import TensorVariable

from pymc_geodesic.common.arrays import Floats, Ints
from pymc_geodesic.model.distributions.parameters import (
    convert_gaussian,
    get_known_shape,
    get_known_value,
    is_data,
    require_broadcastable,
    require_positive_definite,
    require_shape,
)
from pymc_geodesic.model.distributions.probability import GaussianBox, compute_box_term

_MISSING = -1


class _ProbitRV(RandomVariable):
    dtype = "int64"

    def __str__(self) -> str:
        return f"{self.name}_rv"

    @staticmethod
    def draw_utilities(
        rng: np.random.Generator, mean: Floats, covariance: Floats, size: Any
    ) -> Floats:
        """The covariance may be singular."""
        if size is None:
            size = np.broadcast_shapes(mean.shape[:-1], covariance.shape[:-2])
        scale = np.sqrt(np.diagonal(covariance, axis1=-2, axis2=-1))
        divisor = np.where(scale > 0, scale, 1)
        values, vectors = np.linalg.eigh(covariance / divisor[..., None] / divisor[..., None, :])
        if not values.min(initial=0) > -1e-6:
            raise ValueError("The covariance of a probit must be positive semidefinite.")
        noise = rng.standard_normal((*size, covariance.shape[-1])) * np.sqrt(abs(values))
        return mean + scale * np.matvec(vectors, noise)


class MultivariateProbitRV(_ProbitRV):
    name = "MultivariateProbit"
    signature = "(a),(n,n)->(n)"
    _print_name = ("MultivariateProbit", "\\operatorname{MultivariateProbit}")

    def rng_fn(self, rng: np.random.Generator, *arguments: Any) -> Ints:
        return (self.draw_utilities(rng, *arguments) > 0).astype(np.int64)


class MultinomialProbitRV(_ProbitRV):
    name = "MultinomialProbit"
    signature = "(a),(n,n)->()"
    _print_name = ("MultinomialProbit", "\\operatorname{MultinomialProbit}")

    def rng_fn(self, rng: np.random.Generator, *arguments: Any) -> Ints:
        return self.draw_utilities(rng, *arguments).argmax(-1)


class MultivariateProbit(Discrete):
    """Correlated binary outcomes: 1 where a multivariate normal is positive, and 0 elsewhere.

    An observed outcome may be missing, and is then integrated out. Mark it by NaN or a mask, or
    by -1 inside ``pm.Data``. The trace's observed data have -1 there.

    Parameters
    ----------
    mu
        The mean of the latent normal, with an element for each outcome. Leading axes are a batch.
    cov, chol
        Its covariance, or the lower Cholesky factor of that. The data cannot tell the latent
        scales, so this is usually a correlation matrix.
    """

    rv_op = MultivariateProbitRV()

    def __new__(cls, name: str, *args: Any, observed: Any = None, **kwargs: Any) -> TensorVariable:
        if observed is None:
            return super().__new__(cls, name, *args, **kwargs)
        values = _read_outcomes(name, observed)
        if values is not None:
            if (values == _MISSING).any() and not (values == 0).any():
                raise ValueError(
                    f"The observed values of {name!r} contain -1 and no 0. Code the outcomes as 0 "
                    "and 1, since -1 marks a missing one."
                )
            if not isinstance(observed, Variable):
                observed = values = np.where(np.isnan(values), _MISSING, values)
            _require_outcomes(name, values, range(_MISSING, 2), "0, 1, or -1 for a missing one")
        rv = super().__new__(cls, name, *args, observed=observed, **kwargs)
        value, parameters = pt.as_tensor(observed), rv.owner.op.dist_params(rv.owner)
        require_shape(repr(name), value.shape, 1, parameters[1], parameters[0])
        # This refuses a model that is too large, before anything is compiled.
        compute_box_term(repr(name), _build_sign_box(value, *parameters), value)
        return rv

    @classmethod
    def dist(cls, mu: Any = 0, cov: Any = None, *, chol: Any = None, **kwargs: Any) -> Any:
        mean, covariance = convert_gaussian(mu, cov, chol)
        require_broadcastable(mu=(mean, 1), cov=(covariance, 2))
        require_shape("MultivariateProbit", kwargs.get("shape"), 1, covariance, mean)
        return super().dist([mean, covariance], **kwargs)

    def logp(value: TensorVariable, mean: Variable, covariance: Variable) -> TensorVariable:
        box = _build_sign_box(value, mean, covariance)
        is_valid = pt.eq(value, 0) | pt.eq(value, 1)
        # Only data can be missing. A step method must not propose that value.
        if is_data([value]):
            is_valid |= pt.eq(value, _MISSING)
        log_mass = compute_box_term("MultivariateProbit", box, value, is_outcome=True)
        return pt.switch(is_valid.all(-1), log_mass, -np.inf)

    def support_point(rv: TensorVariable, size: Any, mean: Variable, _: Variable) -> TensorVariable:
        return pt.broadcast_to(mean > 0, rv.shape).astype(rv.dtype)


class MultinomialProbit(Discrete):
    """A choice among options: the index of the largest element of a multivariate normal.

    Parameters
    ----------
    mu
        The mean utility, with an element for each option. Leading axes are a batch.
    cov, chol
        The covariance of the utilities, or its lower Cholesky factor, with a row for each option.
        Only differences of utilities matter, so one option's row and column may be zero.
    """

    rv_op = MultinomialProbitRV()

    def __new__(cls, name: str, *args: Any, observed: Any = None, **kwargs: Any) -> TensorVariable:
        if observed is None:
            return super().__new__(cls, name, *args, **kwargs)
        values = _read_outcomes(name, observed)
        if values is not None and np.isnan(values).any():
            raise ValueError(
                f"The observed values of {name!r} contain NaN. Drop those rows: a missing "
                "choice says nothing about the parameters."
            )
        if not isinstance(observed, Variable):
            observed = values
        rv = super().__new__(cls, name, *args, observed=observed, **kwargs)
        value, parameters = pt.as_tensor(observed), rv.owner.op.dist_params(rv.owner)
        require_shape(repr(name), value.shape, 0, parameters[1], parameters[0])
        if values is not None and (count := get_known_shape(parameters[1])[-1]) is not None:
            _require_outcomes(name, values, range(count), f"integers from 0 to {count - 1}")
            if count > 2 and values.ndim > 1 and _is_one_hot(values, count):
                raise ValueError(
                    f"The observed values of {name!r} are one-hot rows, but must be the index of "
                    "each choice. Pass `observed.argmax(-1)`."
                )
        # This refuses a model that is too large, before anything is compiled.
        compute_box_term(repr(name), _build_choice_box(value, *parameters), value[..., None])
        return rv

    @classmethod
    def dist(cls, mu: Any = 0, cov: Any = None, *, chol: Any = None, **kwargs: Any) -> Any:
        mean, covariance = convert_gaussian(mu, cov, chol, allow_singular=True)
        require_broadcastable(mu=(mean, 1), cov=(covariance, 2))
        require_shape("MultinomialProbit", kwargs.get("shape"), 0, covariance, mean)
        if get_known_shape(covariance)[-1] == 1:
            raise ValueError("MultinomialProbit needs a covariance of at least two options.")
        if (value := get_known_value(covariance)) is not None:
            differences = np.diff(np.diff(value, axis=-1), axis=-2)
            require_positive_definite("The differences of the utilities", differences, False)
        return super().dist([mean, covariance], **kwargs)

    def logp(value: TensorVariable, mean: Variable, covariance: Variable) -> TensorVariable:
        box = _build_choice_box(value, mean, covariance)
        is_valid = (value >= 0) & (value < covariance.shape[-1]) & pt.eq(value % 1, 0)
        log_mass = compute_box_term("MultinomialProbit", box, value[..., None], is_outcome=True)
        return pt.switch(is_valid, log_mass, -np.inf)

    def support_point(rv: TensorVariable, size: Any, mean: Variable, _: Variable) -> TensorVariable:
        return pt.broadcast_to(mean.argmax(-1), rv.shape).astype(rv.dtype)


def _build_sign_box(value: Variable, mean: Variable, covariance: Variable) -> GaussianBox:
    lower, upper = pt.where(pt.eq(value, 1), 0, -np.inf), pt.where(pt.eq(value, 0), 0, np.inf)
    return mean, covariance, lower, upper


def _build_choice_box(value: Variable, mean: Variable, covariance: Variable) -> GaussianBox:
    """The other options' utilities, less the chosen one's, are all negative."""
    count = get_known_shape(covariance)[-1] or covariance.shape[-1]
    options, ranks = pt.arange(count), pt.arange(count - 1)
    others = ranks + (ranks >= options[:, None])
    # A matrix of differences for each possible choice.
    contrasts = pt.eye(count, dtype="float64")[others] - pt.eye(count)[:, None, :]
    choice = pt.clip(value, 0, count - 1).astype("int64")
    chosen = contrasts[choice]
    differences = (chosen * mean[..., None, :]).sum(-1)
    if all(covariance.type.broadcastable[:-2]):
        # Rows that share the covariance need only one product for each option.
        shared = covariance.dimshuffle(covariance.ndim - 2, covariance.ndim - 1)
        covariance = (contrasts @ shared @ contrasts.mT)[choice]
    else:
        covariance = chosen @ covariance @ chosen.mT
    return differences, covariance, pt.as_tensor([-np.inf]), pt.as_tensor([0.0])


def _read_outcomes(name: str, observed: Any) -> Floats | None:
    """The values if they are known, with NaN for missing ones."""
    if isinstance(observed, Variable):
        values = get_known_value(observed)
        return None if values is None else values.astype(np.float64)
    try:
        if isinstance(observed, pd.Series | pd.DataFrame):
            return observed.astype("Float64").to_numpy(np.float64, na_value=np.nan)
        return np.ma.asarray(observed, dtype=np.float64).filled(np.nan)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"The observed values of {name!r} must be an array of numbers ({error}). Convert "
            "labels to integers, as by `pd.Categorical(labels, categories=options).codes`."
        ) from None


def _is_one_hot(values: Floats, count: int) -> bool:
    """Several such rows would otherwise be read as a batch of choices among options 0 and 1."""
    return values.shape[-1] == count < values.size and bool((values.sum(-1) == 1).all())


def _require_outcomes(name: str, values: Floats, allowed: range, description: str) -> None:
    if len(invalid := np.argwhere(~np.isin(values, allowed))):
        index = tuple(invalid[0].tolist())
        raise ValueError(
            f"The observed values of {name!r} must be {description}, but that at index "
            f"{list(index)} is {values[index]:g}."
        )
