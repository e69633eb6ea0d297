"""`compare_hypotheses`: the Bayes factors of several hypotheses about one model."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from math import sqrt
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
from scipy.special import softmax

from pymc_geodesic.bridge_sampling.estimate import Estimate
from pymc_geodesic.bridge_sampling.tempering import require_error
from pymc_geodesic.common.errors import InfeasibleError
from pymc_geodesic.common.progress import report_progress
from pymc_geodesic.diagnostics.display import Table
from pymc_geodesic.evidence.integrals import (
    add_potentials,
    build_prior,
    find_unweighted_improper_variables,
    list_potential_names,
    require_integrable,
)
from pymc_geodesic.evidence.masses import DrawCounter, Mass, MassEstimator
from pymc_geodesic.evidence.propriety import require_proper_conditioning
from pymc_geodesic.evidence.reading import (
    UNCONSTRAINED,
    Hypothesis,
    HypothesisFunction,
    read_hypotheses,
    track_hypothesis,
)
from pymc_geodesic.jit.threads import limit_blas_threads
from pymc_geodesic.model.constraints.reading import read_region
from pymc_geodesic.model.prior_model import select_prior_terms


def compare_hypotheses(
    hypotheses: Mapping[str, HypothesisFunction],
    model: Any = None,
    *,
    potentials: Sequence[str] = (),
    error: float = 0.05,
    random_seed: Any = None,
    progressbar: bool = True,
) -> pd.DataFrame:
    """Estimate the Bayes factor of each hypothesis against the model without it.

    A hypothesis restricts the model's prior to a set. The function samples the model itself, so it
    needs no trace.

    Parameters
    ----------
    hypotheses : dict
        A function for each name. It receives the model's tensors by name, and returns a relation
        or a list of relations as `constrain` takes them, all of which must hold. For Bambi, the
        tensors are the parameters as it reports them.
    model : optional
        A model of PyMC, Bambi or pymc-marketing. The default is the model on the context stack.
        It is not modified. Any constraints that it already has apply to every row.
    potentials : list of str, optional
        The names of Potentials that belong to the prior, as in `log_bayes_factor`.
    error : float, default 0.05
        The target standard error of each log Bayes factor.
    random_seed : int or numpy.random.Generator, optional
        The seed of the estimator.
    progressbar : bool, default True
        Whether to show progress.

    Returns
    -------
    pandas.DataFrame
        A row for each hypothesis, in the given order, and a last one named ``"unconstrained"``.
        The columns are ``log_bayes_factor``, its Monte Carlo standard ``error``, ``bayes_factor``,
        and the ``posterior_probability`` if all rows are equally probable a priori. ``fit`` and
        ``complexity`` are the probabilities that the model's posterior and prior give to the set,
        and are NaN for an equality. `plot_hypotheses` plots the table.

    Raises
    ------
    TypeError
        If a hypothesis is not a function that returns relations.
    ValueError
        If a hypothesis is infeasible, or the model has an improper prior or a discrete variable.
    RuntimeError
        If the chains cannot produce a reliable estimate, as for separate modes.

    Examples
    --------
    >>> with pm.Model():
    ...     pm.Normal("y", pm.Normal("effect"), 0.5, observed=0.15)
    ...     table = compare_hypotheses(
    ...         {
    ...             "zero": lambda p: pt.eq(p["effect"], 0),  # The exact value is 0.769.
    ...             "large": lambda p: abs(p["effect"]) > 0.5,  # The exact value is -0.788.
    ...         },
    ...         random_seed=1,
    ...     )
    """
    require_error(error)
    rng = np.random.default_rng(random_seed)
    with report_progress("Comparing hypotheses", progressbar), limit_blas_threads():
        model, parsed = read_hypotheses(hypotheses, model)
        require_integrable(model)
        names = list_potential_names(potentials)
        priors = dict(_estimate_prior_masses(model, parsed, names, error / sqrt(2), rng))
        with report_progress("Sampling the posterior"):
            estimator = MassEstimator("the posterior", model, parsed, rng)
        masses = {
            item.name: (
                priors[item],
                _estimate_posterior_mass(estimator, item, priors[item], error),
            )
            for item in parsed
        }
    return _build_table(masses | {UNCONSTRAINED: (Mass(Estimate(0.0, 0.0)),) * 2})


def _estimate_prior_masses(
    model: pm.Model,
    hypotheses: list[Hypothesis],
    potentials: list[str],
    error: float,
    rng: np.random.Generator,
) -> Iterator[tuple[Hypothesis, Mass]]:
    """Count forward draws where possible, and compile a density only for the other hypotheses."""
    terms = select_prior_terms(read_region(model).proven, potentials)
    countable = [item for item in hypotheses if not item.has_equalities]
    variables = {rv for item in countable for rv in item.variables}
    prior, is_normalized = build_prior(model, terms, variables)
    remaining = list(hypotheses)
    if is_normalized and countable:
        try:
            counter = DrawCounter.from_prior(prior, variables, rng)
            for hypothesis in countable:
                if mass := counter.estimate_mass(hypothesis, error):
                    remaining.remove(hypothesis)
                    yield hypothesis, mass
        except NotImplementedError:
            # A distribution with no random method may have an unnormalised density too.
            is_normalized = False
    if not remaining:
        return
    prior, _ = build_prior(model, terms, {rv for item in remaining for rv in item.variables})
    improper = find_unweighted_improper_variables(prior, [terms[name] for name in potentials])
    estimator = MassEstimator(
        "the prior", prior, remaining, rng, improper, is_normalized=is_normalized
    )
    for hypothesis in remaining:
        with track_hypothesis(hypothesis.name):
            if hypothesis.has_equalities and not potentials:
                constrained = add_potentials(prior, {hypothesis.term.name: hypothesis.term})
                require_proper_conditioning(constrained, rng)
            mass = estimator.estimate_mass(hypothesis, error)
        if mass.codimension and not hypothesis.has_equalities:
            raise ValueError(
                f"Hypothesis {hypothesis.name!r} has prior probability zero: its inequalities hold "
                "only on their boundary. If you mean an equality, state it with `pt.eq`."
            )
        yield hypothesis, mass


def _estimate_posterior_mass(
    estimator: MassEstimator, hypothesis: Hypothesis, prior: Mass, error: float
) -> Mass:
    """Return a mass of zero if the likelihood's support excludes ``hypothesis``."""
    with track_hypothesis(hypothesis.name), suppress(InfeasibleError):
        mass = estimator.estimate_mass(hypothesis, sqrt(error**2 - prior.log_mass.error**2))
        if mass.codimension < prior.codimension:
            raise ValueError(
                f"Hypothesis {hypothesis.name!r} implies an observed equality, which has "
                "probability zero without it, so the Bayes factor is infinite."
            )
        if mass.codimension == prior.codimension:
            return mass
    return Mass(Estimate(-np.inf, 0.0), prior.codimension)


def _build_table(masses: Mapping[str, tuple[Mass, ...]]) -> pd.DataFrame:
    """Return the table for each name's prior and posterior mass."""
    rows = []
    for prior, posterior in masses.values():
        factor = posterior.log_mass - prior.log_mass
        logs = (np.nan if mass.codimension else mass.log_mass.value for mass in (posterior, prior))
        rows.append((factor.value, factor.error, *logs))
    log_factors, errors, log_fits, log_complexities = np.transpose(rows)
    with np.errstate(over="ignore"):
        columns = {
            "log_bayes_factor": log_factors,
            "error": errors,
            "bayes_factor": np.exp(log_factors),
            "posterior_probability": softmax(log_factors),
            "fit": np.exp(np.minimum(log_fits, 0)),
            "complexity": np.exp(np.minimum(log_complexities, 0)),
        }
    return Table(columns, index=list(masses))
