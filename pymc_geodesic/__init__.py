"""Constraints for PyMC models, sampled exactly by a geodesic walk."""

from importlib import import_module
from typing import Any

__version__ = "0.2.0"

# Names are imported on first access, so that the numerical layers run without importing PyMC.
_MODULE_BY_NAME = {
    "InfeasibleError": "common.errors",
    "UnboundedError": "common.errors",
    "Polytope": "polytope",
    "GeodesicWalk": "model",
    "PolytopeUniform": "model",
    "TruncatedMvNormal": "model",
    "MultivariateProbit": "model",
    "MultinomialProbit": "model",
    "compute_mvn_log_probability": "model",
    "constrain": "model",
    "is_positive_definite": "model",
    "is_stationary": "model",
    "find_MAP": "model",
    "unconstrain": "model",
    "sample_prior_predictive": "model",
    "Estimate": "bridge_sampling.estimate",
    "log_prior_probability": "evidence.hypotheses",
    "log_evidence": "evidence.hypotheses",
    "log_bayes_factor": "evidence.hypotheses",
    "compare_hypotheses": "evidence.comparison",
    "plot_hypotheses": "evidence.plots",
    "event_probability": "diagnostics.events",
    "draws_needed": "diagnostics.events",
    "compare_with_nuts": "diagnostics.comparison",
    "plot_comparison": "diagnostics.plots",
    "plot_polytope": "diagnostics.plots",
    "pressed_constraints": "diagnostics.tables",
    "slacks": "diagnostics.tables",
    "summary": "diagnostics.tables",
}
__all__ = list(_MODULE_BY_NAME)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_BY_NAME[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
