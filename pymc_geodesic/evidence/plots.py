"""A plot of the table that `compare_hypotheses` returns."""

from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.axes import Axes

_COLUMNS = ["log_bayes_factor", "error", "posterior_probability"]


def plot_hypotheses(table: pd.DataFrame, *, ax: Axes | None = None) -> Axes:
    """Plot each hypothesis's log Bayes factor with two standard errors, beside its probability.

    Parameters
    ----------
    table : pandas.DataFrame
        The table that `compare_hypotheses` returned, or some of its rows in any order.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default a new figure is created.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that hold the plot.

    Raises
    ------
    TypeError
        If ``table`` is not such a table.

    Examples
    --------
    >>> with pm.Model():
    ...     pm.Normal("y", pm.Normal("effect"), 0.5, observed=0.15)
    ...     ax = plot_hypotheses(compare_hypotheses({"positive": lambda p: p["effect"] > 0}))
    """
    if not (isinstance(table, pd.DataFrame) and set(_COLUMNS) <= set(table.columns)):
        raise TypeError(f"table must come from compare_hypotheses, with the columns {_COLUMNS}.")
    if ax is None:
        _, ax = plt.subplots(figsize=(7, 1 + 0.4 * len(table)), layout="constrained")
    values, errors, probabilities = table[_COLUMNS].to_numpy(float).T
    rows, lengths = np.arange(len(table)), np.where(np.isfinite(values), values, 0)
    bars = ax.barh(rows, lengths, 0.6, xerr=2 * errors, color=np.where(values > 0, "C0", "C3"))
    labels = [f"{value:z.2f}".replace("-", "−").replace("inf", "∞") for value in values]
    ax.bar_label(bars, labels, padding=4)
    ax.axvline(0, color="0.2", linewidth=1)
    ax.use_sticky_edges = False
    ax.margins(x=0.22)
    ax.set_yticks(rows, table.index, parse_math=False, usetex=False)
    ax.set(xlabel="log Bayes factor against the unconstrained model", ylim=(len(rows) - 0.5, -0.5))
    right_axis: Any = ax.secondary_yaxis("right")
    right_axis.set_yticks(rows, [f"{p:.3f}" if p >= 1e-3 else "< 0.001" for p in probabilities])
    right_axis.set_ylabel("posterior probability")
    return ax
