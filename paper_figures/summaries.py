"""The tables of the experiments that have one table and no figure.

Each function takes a results file, and returns a table whose index becomes its first columns.
"""

from collections.abc import Callable

import pandas as pd

from .common import mean_and_error


def estimator_defaults(frame: pd.DataFrame) -> pd.DataFrame:
    """Each model's mean scores on each data set, and over all of them."""
    scores = [score for score in ("auc", "log_loss", "rmse") if score in frame]
    means = frame.pivot_table(values=scores, index="dataset", columns="model", sort=False)
    # Each data set's RMSE has its own unit, so they have no mean.
    if len(means) > 1:
        means.loc["mean"] = means.drop(columns="rmse", errors="ignore").mean()
    titles = [f"{score}, {model}" for score, model in means.columns]
    return means.set_axis(titles, axis="columns")


def estimator_catboost(frame: pd.DataFrame) -> pd.DataFrame:
    """Each model's loss over CatBoost's on each table, and each source's median and worst."""
    losses = frame.pivot_table(
        values="loss", index=["source", "dataset"], columns="model", sort=False
    )
    ratios = losses.drop(columns="catboost").div(losses.catboost, axis="index")
    by_source = ratios.groupby("source", sort=False).agg(["median", "max"])
    table = pd.concat([ratios, by_source.stack(future_stack=True)])
    return table.rename_axis(["source", "dataset"]).add_suffix(" over catboost")


def estimator_time(frame: pd.DataFrame) -> pd.DataFrame:
    """The range of fitting times in an estimator_time.csv, which release 0.1.0 wrote."""
    extremes = frame[["rows", "steps", "seconds"]].agg(["min", "median", "max"])
    return extremes.rename_axis("over data sets")


def greedy_refinement(frame: pd.DataFrame) -> pd.DataFrame:
    """Each model's mean scores at each stage, and its largest error of conversion."""
    score_columns = [column for column in frame if column.endswith(("_auc", "_accuracy"))]
    statistics = dict.fromkeys(score_columns, "mean") | {"conversion_error": "max"}
    return frame.groupby("model", sort=False).agg(statistics)


def hierarchical_leaves(frame: pd.DataFrame) -> pd.DataFrame:
    """Each deep model's loss over that of depth 4. A data set's loss is its mean over the seeds."""
    columns = {"stopped_loss": "stopped early", "final_loss": "last step"}
    rows = {}
    for column, ending in columns.items():
        losses = frame.pivot_table(values=column, index="dataset", columns="model", sort=False)
        shallow = losses.pop("depth 4")
        for model in losses:
            ratios = losses[model] / shallow
            rows[model, ending] = {
                "Median loss over depth 4's": f"{ratios.median():.3f}",
                "Least": f"{ratios.min():.2f}",
                "Most": f"{ratios.max():.2f}",
                "Tables where it is lower": f"{(ratios < 1).sum()} of {len(ratios)}",
            }
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis(["Model", "Weights"])


def missing_values(frame: pd.DataFrame) -> pd.DataFrame:
    """Each model's mean AUC under each mechanism of erasing."""
    return frame.pivot_table(values="auc", index="mechanism", columns="model", sort=False)


def single_tree(frame: pd.DataFrame) -> pd.DataFrame:
    """Each model's mean AUC and size."""
    return frame.pivot_table(values=["auc", "leaves", "terms_per_split"], index="model", sort=False)


def training_advice(frame: pd.DataFrame) -> pd.DataFrame:
    """Each setting's means over the seeds. A cell lists a value for each data set."""
    groups = frame.groupby(["setting", "dataset"], sort=False)
    by_dataset = pd.DataFrame(
        {
            "Test accuracy": groups.accuracy.agg(mean_and_error),
            "Leaves reached, of 64": groups.leaves.mean().map("{:.2f}".format),
            "`hard_gap`": groups.hard_gap.mean().map("{:.2f}".format),
        }
    )
    # Files from before `target_leaves` have no loss.
    if "log_loss" in frame:
        by_dataset.insert(1, "Test loss", groups.log_loss.mean().map("{:.3f}".format))
    return by_dataset.groupby("setting", sort=False).agg(" / ".join).rename_axis("Setting")


SUMMARIES: dict[str, Callable[[pd.DataFrame], pd.DataFrame]] = {
    "estimator_defaults": estimator_defaults,
    "estimator_catboost": estimator_catboost,
    "estimator_time": estimator_time,
    "greedy_refinement": greedy_refinement,
    "hierarchical_leaves": hierarchical_leaves,
    "missing_values": missing_values,
    "single_tree": single_tree,
    "training_advice": training_advice,
}
