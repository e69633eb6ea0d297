"""Plots of draws inside their polytope, and of a comparison with NUTS."""

from collections.abc import Iterator
from difflib import get_close_matches
from itertools import compress
from numbers import Integral
from typing import Any, NamedTuple

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.sparse import csr_array, vstack

from pymc_geodesic.common.arrays import Bools, Floats
from pymc_geodesic.common.progress import report_progress
from pymc_geodesic.diagnostics.comparison import Comparison
from pymc_geodesic.diagnostics.domain import Domain, Source
from pymc_geodesic.diagnostics.outline import Projection
from pymc_geodesic.diagnostics.quantities import Trace, read_trace

_MAX_POINTS = 4000
_MARKER_OPTIONS: dict[str, Any] = {"markersize": 5, "markeredgewidth": 0}
# By default Matplotlib parses a label that contains dollar signs as mathtext.
_PLAIN_TEXT_OPTIONS: dict[str, Any] = {"parse_math": False, "usetex": False}


class _Axis(NamedTuple):
    label: str
    draws: Floats
    row: csr_array
    offset: float
    is_unconstrained: bool
    """Whether the quantity appears in no linear constraint, in which case `row` is zero."""


@report_progress("Projecting the polytope")
def plot_polytope(
    idata: Any,
    model: Source = None,
    x: str | int | None = None,
    y: str | int | None = None,
    *,
    zoom: bool = False,
    ax: Axes | None = None,
) -> Axes:
    """Plot the draws of two coordinates inside the projection of the feasible set onto them.

    The outline is that of the linear constraints only. Divergent draws are red.

    Parameters
    ----------
    idata : DataTree or Dataset
        A trace from ``pm.sample`` or `Polytope.sample`, or one of its groups.
    model : pm.Model or Polytope, optional
        The model or polytope that was sampled. The default is the model on the context stack.
    x, y : str or int, optional
        Row labels of `summary`, such as ``"beta[2]"``, for variables or linear Deterministics, or
        row indices in that table. The defaults are the first coordinates that are not fixed.
    zoom : bool, default False
        Whether to limit the view to the neighbourhood of the draws. The view is always limited in
        this way in a direction in which the set is unbounded.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default a new figure is created.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that hold the plot.

    Raises
    ------
    ValueError
        If ``x`` or ``y`` is not in the trace, or is a Deterministic that is not linear in the
        constrained variables.

    Examples
    --------
    >>> triangle = Polytope([1, 1], 1, lb=0, names=["a", "b"])
    >>> idata = triangle.sample(1000, random_seed=1, progressbar=False)
    >>> plot_polytope(idata, triangle, x="a", y="b").get_xlabel()
    'a'
    """
    trace = read_trace(idata, model)
    defaults = (label for label in _iterate_varying_labels(trace) if label not in (x, y))
    labels = [next(defaults, 0) if label is None else label for label in (x, y)]
    axes = [_find_axis(trace, label) for label in labels]
    points = np.stack([axis.draws.ravel() for axis in axes], axis=1)
    vertices, view = _compute_outline_and_view(trace.domain, axes, points, zoom)

    if ax is None:
        _, ax = plt.subplots(figsize=(5, 4), layout="constrained")
    ax.fill(*vertices.T, facecolor="0.94", edgecolor="0.2", label="feasible set")
    stride = -(-len(points) // _MAX_POINTS)
    ax.plot(*points[::stride].T, ".", color="C0", alpha=0.3, label="draws", **_MARKER_OPTIONS)
    if (diverged := _read_divergences(idata, len(points))).any():
        ax.plot(
            *points[diverged][::stride].T, ".", color="C3", label="divergences", **_MARKER_OPTIONS
        )
        ax.legend(markerscale=2)
    if nonlinear_names := [slack.name for slack in trace.domain.nonlinear]:
        title = f"The outline omits the nonlinear constraints {', '.join(nonlinear_names)}"
        ax.set_title(title, size="small", **_PLAIN_TEXT_OPTIONS)
    ax.set(xlim=view[:, 0], ylim=view[:, 1])
    ax.locator_params(nbins=6)
    ax.set_xlabel(axes[0].label, **_PLAIN_TEXT_OPTIONS)
    ax.set_ylabel(axes[1].label, **_PLAIN_TEXT_OPTIONS)
    return ax


def _iterate_varying_labels(trace: Trace) -> Iterator[str]:
    for name in trace.names:
        if name in trace.domain.coordinates:
            quantities = trace.read_variable(name)
            yield from compress(quantities.labels, ~quantities.is_fixed)


def _find_axis(trace: Trace, label: str | int) -> _Axis:
    domain = trace.domain
    locations = {
        key: (name, index)
        for name in trace.names
        for index, key in enumerate(trace.list_labels(name))
    }
    if (
        isinstance(label, Integral)
        and str(label) not in locations
        and 0 <= int(label) < len(locations)
    ):
        label = list(locations)[int(label)]
    if (label := str(label)) not in locations:
        suggestions = get_close_matches(label, locations, cutoff=0.5) or list(locations)[:3]
        raise ValueError(
            f"The trace has no coordinate {label!r}. Its labels look like {suggestions}; pass one "
            "as `x` or `y`."
        )
    name, index = locations[label]
    draws = trace.read_values(name)[..., index]
    if form := trace.find_affine_form(name):
        return _Axis(
            label, draws, form.to_matrix(domain.layout)[[index]], form.offset.flat[index], False
        )
    if name not in domain.variables:
        raise ValueError(
            f"{name!r} is not linear in the constrained variables, so the outline cannot be drawn "
            "along it. Pass another `x` or `y`, or use az.plot_pair."
        )
    return _Axis(label, draws, csr_array((1, domain.layout.size)), draws.flat[0], True)


def _compute_outline_and_view(
    domain: Domain, axes: list[_Axis], points: Floats, zoom: bool
) -> tuple[Floats, Floats]:
    """Return the outline's vertices, and the view's lower and upper limits as two rows."""
    rows = vstack([axis.row for axis in axes], format="csr")
    projection = Projection(domain.reduced, rows, np.array([axis.offset for axis in axes]))
    draw_limits = np.array([points.min(0), points.max(0)])
    is_unconstrained = [axis.is_unconstrained for axis in axes]
    view = np.where(is_unconstrained, draw_limits, _pad_limits(draw_limits, 0.2))
    if not zoom:
        extent = projection.compute_extent()
        view = np.where(np.isinf(extent) | is_unconstrained, view, extent)
    view = _pad_limits(view, 0.04)
    # An unbounded set is clipped outside the view, so that no edge looks like a constraint.
    window = _pad_limits(view, 0.05)
    vertices = projection.trace_outline(window)
    if any(is_unconstrained):
        low, high = np.where(is_unconstrained, window, [vertices.min(0), vertices.max(0)])
        vertices = np.array([low, [high[0], low[1]], high, [low[0], high[1]]])
    return vertices, view


def _pad_limits(limits: Floats, fraction: float) -> Floats:
    size, magnitude = limits[1] - limits[0], np.abs(limits).max(axis=0)
    size = np.where(size > 1e-12 * magnitude, size, np.where(magnitude > 0, magnitude, 1.0))
    return limits + fraction * np.array([-size, size])


def _read_divergences(idata: Any, draw_count: int) -> Bools:
    """Return, for each draw, whether any step method diverged."""
    diverged = np.zeros(draw_count, dtype=bool)
    stats = getattr(idata, "sample_stats", None)
    for name, flags in ({} if stats is None else stats.data_vars).items():
        if name.endswith("diverging"):
            diverged |= flags.values.reshape(draw_count, -1).any(axis=1)
    return diverged


def plot_comparison(comparison: Comparison) -> Figure:
    """Plot each sampler's efficiency, and its chains for the quantity with the minimum ESS.

    Parameters
    ----------
    comparison : pandas.DataFrame
        The whole table that `compare_with_nuts` returned.

    Returns
    -------
    matplotlib.figure.Figure
        A trace plot for each sampler, above bar charts of ESS per second and per gradient.

    Raises
    ------
    TypeError
        If ``comparison`` is any other table, such as a selection of its rows or columns.

    Examples
    --------
    >>> with pm.Model():
    ...     constrain("increasing", pt.diff(pm.Normal("x", shape=3)) >= 0)
    ...     figure = plot_comparison(compare_with_nuts(random_seed=1))
    """
    if not isinstance(comparison, Comparison):
        raise TypeError(
            "comparison must be the whole table that compare_with_nuts returned, not a "
            f"{type(comparison).__name__}."
        )
    figure = plt.figure(figsize=(9, 5), layout="constrained")
    grid = figure.add_gridspec(2, height_ratios=[3, 2])
    top, bottom = figure.add_subfigure(grid[0]), figure.add_subfigure(grid[1])

    panels = top.subplots(1, len(comparison), sharey=True)
    for panel, (sampler, row) in zip(panels, comparison.iterrows(), strict=True):
        panel.plot(comparison.min_ess_draws[sampler].T, linewidth=0.5, alpha=0.7)
        subtitle = f"R-hat: {row['r_hat']:.3f}, divergences: {row['divergences']:,}"
        panel.set(title=f"{sampler}\n{subtitle}", xlabel="draw")
    panels[0].set_ylabel(comparison.min_ess_label, **_PLAIN_TEXT_OPTIONS)

    titles = {"ess_per_second": "ESS per second", "ess_per_gradient": "ESS per gradient"}
    for panel, (column, title) in zip(bottom.subplots(1, 2), titles.items(), strict=True):
        # The ESS of a run that has not converged is unreliable, so its bar is omitted.
        values = comparison[column].where(comparison["converged"], 0.0)
        bars = panel.barh(list(comparison.index), values)
        bar_labels = [
            f"{v:,.0f}" if v >= 100 else f"{v:.2g}" if v else "not converged" for v in values
        ]
        panel.bar_label(bars, bar_labels, padding=3)
        panel.set(xlabel=title, xlim=(0, 1.25 * values.max() or 1), ylim=(len(values) - 0.5, -0.5))
    return figure
