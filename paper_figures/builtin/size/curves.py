"""Curves of test AUC against a model's size, and the savings that can be read from them."""

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter, LogLocator

from paper_figures.common import LOOKS, look, points_with_bars, split_by

# A model is competitive with another if its test AUC is at most this much lower.
COMPETITIVE_MARGIN = 0.005
SIZE_LABELS = {"parameters": "Parameters", "max_trees": "Trees allowed", "trees": "Trees"}


def format_size_axis(axes: Axes, size: str) -> None:
    """Make the x axis a logarithmic one for `size`, a key of `SIZE_LABELS`."""
    axes.set(xlabel=SIZE_LABELS[size], xscale="log")
    axes.xaxis.set(major_locator=LogLocator(numticks=4), major_formatter=EngFormatter(sep=""))
    axes.minorticks_off()


def plot_curves(axes: Axes, results: pd.DataFrame, trees: str, size: str) -> None:
    """Plot each model's test AUC against its size.

    Args:
        axes: The panel.
        results: Those of one data set.
        trees: The column that holds the number of trees. Each of its values is a point.
        size: The column on the x axis.
    """
    # Points are joined only along the trees. Under tuning, more trees may have fewer parameters.
    linestyle = "-" if size == trees else "none"
    for model, curve in results.groupby("model"):
        style = look(model) | {"linestyle": linestyle, "linewidth": 1}
        points_with_bars(axes, curve, by=trees, x=size, y="test_auc", **style)
    format_size_axis(axes, size)


def savings_table(frame: pd.DataFrame, settings: list[str]) -> pd.DataFrame:
    """Compare the XGBoost that validates best with the smallest competitive size of each model.

    Args:
        frame: The results.
        settings: The columns that tell one size of a model from another.

    Returns:
        A line for each data set. A model's cell is "parameters (test AUC)".
    """
    rows = []
    for dataset, results in split_by(frame, "dataset").items():
        groups = results.groupby(["model", *settings], dropna=False)
        points = groups[["parameters", "test_auc", "validation_auc"]].mean()
        reference = points.loc["xgboost"].nlargest(1, "validation_auc").iloc[0]
        is_competitive = points.test_auc >= reference.test_auc - COMPETITIVE_MARGIN
        competitive = points[is_competitive].sort_values("parameters")

        row = {"Data set": dataset, "Best XGBoost": _describe(reference)}
        for model in ("tel", "xgboost"):
            candidates = competitive[competitive.index.get_level_values("model") == model]
            if candidates.empty:
                description = "none"
                saving = ""
            else:
                smallest = candidates.iloc[0]
                description = _describe(smallest)
                saving = f"{reference.parameters / smallest.parameters:.1f}×"
            label = LOOKS[model].label
            row[f"Smallest competitive {label}"] = description
            row[f"Saving, {label}"] = saving
        rows.append(row)
    return pd.DataFrame(rows)


def _describe(point: pd.Series) -> str:
    return f"{point.parameters:,.0f} ({point.test_auc:.3f})"
