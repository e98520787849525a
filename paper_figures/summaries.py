"""For each experiment that has no figure, the function that makes its table."""

from collections.abc import Callable

import pandas as pd

from .common import mean_and_error


def estimator_defaults(frame: pd.DataFrame) -> pd.DataFrame:
    means = frame.pivot_table(["auc", "log_loss", "rmse"], "dataset", "model", sort=False)
    means.loc["mean"] = means.drop(columns="rmse").mean()  # each RMSE has its own unit
    return means.set_axis([f"{score}, {model}" for score, model in means], axis=1)


def estimator_catboost(frame: pd.DataFrame) -> pd.DataFrame:
    losses = frame.pivot_table("loss", ["source", "dataset"], "model", sort=False)
    ratios = losses.drop(columns="catboost").div(losses.catboost, axis=0)
    summary = ratios.groupby("source", sort=False).agg(["median", "max"]).stack(future_stack=True)
    return (
        pd.concat([ratios, summary]).rename_axis(["source", "dataset"]).add_suffix(" over catboost")
    )


def estimator_time(frame: pd.DataFrame) -> pd.DataFrame:
    return (
        frame[["rows", "steps", "seconds"]]
        .agg(["min", "median", "max"])
        .rename_axis("over data sets")
    )


def greedy_refinement(frame: pd.DataFrame) -> pd.DataFrame:
    means = {column: "mean" for column in frame if column.endswith(("_auc", "_accuracy"))}
    return frame.groupby("model", sort=False).agg(means | {"conversion_error": "max"})


def training_advice(frame: pd.DataFrame) -> pd.DataFrame:
    """A cell has a value for each data set."""
    groups = frame.groupby(["setting", "dataset"], sort=False)
    means = groups[["leaves", "hard_gap"]].mean().map("{:.2f}".format)
    cells = pd.concat([groups.accuracy.agg(mean_and_error), means], axis=1)
    table = cells.groupby("setting", sort=False).agg(" / ".join).rename_axis("Setting")
    return table.set_axis(["Test accuracy", "Leaves reached, of 64", "`hard_gap`"], axis=1)


SUMMARIES: dict[str, Callable[[pd.DataFrame], pd.DataFrame]] = {
    "estimator_defaults": estimator_defaults,
    "estimator_catboost": estimator_catboost,
    "estimator_time": estimator_time,
    "greedy_refinement": greedy_refinement,
    "missing_values": lambda frame: frame.pivot_table("auc", "mechanism", "model", sort=False),
    "single_tree": lambda frame: frame.pivot_table(
        ["auc", "leaves", "terms_per_split"], "model", sort=False
    ),
    "training_advice": training_advice,
}
