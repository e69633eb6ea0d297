"""`log_prior_probability`, `log_evidence` and `log_bayes_factor`."""

from collections.abc import Sequence
from typing import Any

from pymc_geodesic.bridge_sampling.estimate import Estimate
from pymc_geodesic.common.progress import report_progress
from pymc_geodesic.evidence.integrals import IntegralRatio
from pymc_geodesic.evidence.trace import read_model_and_posterior
from pymc_geodesic.model.copying import copy_model
from pymc_geodesic.model.libraries.models import get_pymc_model


def log_prior_probability(
    model: Any = None,
    *,
    potentials: Sequence[str] = (),
    error: float = 0.05,
    random_seed: Any = None,
    progressbar: bool = True,
) -> Estimate:
    """Estimate the log-probability that the unconstrained prior satisfies the constraints.

    Parameters
    ----------
    model : optional
        A model of PyMC, Bambi or pymc-marketing. The default is the model on the context stack.
        It is not modified.
    potentials : list of str, optional
        The names of Potentials that belong to the prior. In any other Potential, the conditions
        under which it is finite count as constraints, and the remainder counts as likelihood.
    error : float, default 0.05
        The target standard error. The run time is proportional to ``1 / error**2``.
    random_seed : int or numpy.random.Generator, optional
        The seed of the estimator.
    progressbar : bool, default True
        Whether to show progress.

    Returns
    -------
    Estimate
        The ``value`` of the logarithm, and its standard ``error``.

    Raises
    ------
    ValueError
        If the model has no constraints, an equality, an improper prior or a discrete free variable.
    RuntimeError
        If the chains cannot produce a reliable estimate, as for separate modes.

    Examples
    --------
    >>> with pm.Model():
    ...     constrain("increasing", pt.diff(pm.Normal("x", shape=3)) >= 0)
    ...     estimate = log_prior_probability(random_seed=1)  # The exact value is log(1 / 6).
    """
    with report_progress("Estimating the prior probability", progressbar):
        ratio = IntegralRatio(
            copy_model(get_pymc_model(model).root), potentials, error, random_seed
        )
        _require_constraints(ratio)
        if ratio.has_equalities():
            raise ValueError(
                "The constraints contain an explicit or implicit equality, whose prior probability "
                "is zero. To test it, call `log_bayes_factor`, which conditions on it."
            )
        ratio.add_unconstrained_prior(-1)
        ratio.add_prior(1)
        return ratio.estimate(progressbar)


def log_evidence(
    idata: Any,
    model: Any = None,
    *,
    potentials: Sequence[str] = (),
    error: float = 0.05,
    random_seed: Any = None,
    progressbar: bool = True,
) -> Estimate:
    """Estimate the log marginal likelihood, with the prior normalised over the feasible set.

    Parameters
    ----------
    idata : DataTree
        A converged trace of the constrained model, from any sampler. The estimator fits its
        reference distribution to the trace and validates it, but estimates from new draws. It uses
        the data that the trace records.
    model : optional
        A model of PyMC, Bambi or pymc-marketing. The default is the model on the context stack.
        It is not modified.
    potentials : list of str, optional
        The names of Potentials that belong to the prior. In any other Potential, the conditions
        under which it is finite count as constraints, and the remainder counts as likelihood.
    error : float, default 0.05
        The target standard error. The run time is proportional to ``1 / error**2``.
    random_seed : int or numpy.random.Generator, optional
        The seed of the estimator.
    progressbar : bool, default True
        Whether to show progress.

    Returns
    -------
    Estimate
        The ``value`` of the logarithm, and its standard ``error``.

    Raises
    ------
    ValueError
        If ``idata`` has not converged or is from another model, or the model has an improper prior
        or a discrete free variable.
    RuntimeError
        If the chains cannot produce a reliable estimate, as for separate modes.

    Examples
    --------
    >>> with pm.Model() as model:
    ...     constrain("positive", (mu := pm.Normal("mu")) >= 0)
    ...     pm.Normal("y", mu, observed=1.0)
    ...     idata = pm.sample(random_seed=1)
    >>> estimate = log_evidence(idata, model, random_seed=1)  # The exact value is -1.10.
    """
    with report_progress("Estimating the evidence", progressbar):
        recorded_model, posterior = read_model_and_posterior(idata, model)
        ratio = IntegralRatio(recorded_model, potentials, error, random_seed)
        ratio.add_prior(-1)
        ratio.add_joint(1, posterior)
        return ratio.estimate(progressbar)


def log_bayes_factor(
    idata: Any,
    model: Any = None,
    *,
    potentials: Sequence[str] = (),
    error: float = 0.05,
    random_seed: Any = None,
    progressbar: bool = True,
) -> Estimate:
    """Estimate the log Bayes factor of the model against the same model without its constraints.

    For inequalities, the Bayes factor is their posterior probability divided by their prior
    probability. For equalities, it is the Savage–Dickey density ratio.

    Parameters
    ----------
    idata : DataTree
        A converged trace of the constrained model, from any sampler. The estimator fits its
        reference distribution to the trace and validates it, but estimates from new draws. It uses
        the data that the trace records.
    model : optional
        A model of PyMC, Bambi or pymc-marketing. The default is the model on the context stack.
        It is not modified.
    potentials : list of str, optional
        The names of Potentials that belong to the prior. In any other Potential, the conditions
        under which it is finite count as constraints, and the remainder counts as likelihood.
    error : float, default 0.05
        The target standard error. The run time is proportional to ``1 / error**2``.
    random_seed : int or numpy.random.Generator, optional
        The seed of the estimator.
    progressbar : bool, default True
        Whether to show progress.

    Returns
    -------
    Estimate
        The ``value`` of the logarithm, and its standard ``error``.

    Raises
    ------
    ValueError
        If the model has no constraints, or for any of the reasons given in `log_evidence`.
    RuntimeError
        If the chains cannot produce a reliable estimate, as for separate modes.

    Examples
    --------
    >>> with pm.Model() as model:
    ...     constrain("positive", (mu := pm.Normal("mu")) >= 0)
    ...     pm.Normal("y", mu, observed=1.0)
    ...     idata = pm.sample(random_seed=1)
    >>> estimate = log_bayes_factor(idata, model, random_seed=1)  # The exact value is 0.42.
    """
    with report_progress("Estimating the Bayes factor", progressbar):
        recorded_model, posterior = read_model_and_posterior(idata, model)
        ratio = IntegralRatio(recorded_model, potentials, error, random_seed)
        return build_bayes_factor(ratio, posterior).estimate(progressbar)


def build_bayes_factor(ratio: IntegralRatio, posterior: Any) -> IntegralRatio:
    """Add the four integrals of the Bayes factor to ``ratio``, and return it."""
    _require_constraints(ratio)
    ratio.add_unconstrained_prior(1)
    ratio.add_prior(-1)
    ratio.add_joint(1, posterior)
    ratio.add_unconstrained_joint(-1)
    if ratio.observed_rank:
        raise ValueError(
            "The constraints imply an observed equality, which has probability zero without them, "
            "so the Bayes factor is infinite."
        )
    return ratio


def _require_constraints(ratio: IntegralRatio) -> None:
    if all(part.is_observed for parts in ratio.region.proven.values() for part in parts):
        raise ValueError(
            "The model has no constraints to test. State them with `constrain`: a prior's own "
            "support, as of a PolytopeUniform or an ordered transform, is part of the prior, "
            "and a constraint with observed=True is part of the likelihood."
        )
