"""The estimators' times: against boosted trees, and as a table grows."""

import pandas as pd

RIVAL_LABELS = {"catboost": "CatBoost", "xgboost": "XGBoost"}
GROWN_SIZES = ["rows", "columns", "classes"]


def tables(frame: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """The times beside each rival's, and the factors by which they grow."""
    # A generated table has no name, and `pivot_table` would drop its lines.
    frame = frame.fillna({"dataset": ""})
    seconds = frame.pivot_table(
        values="seconds", index=["job", "size", "dataset"], columns="model", sort=False
    )
    milliseconds = seconds * 1000
    return {
        "estimator_speed": _against_rivals(milliseconds),
        "estimator_growth": _growth(milliseconds.tel),
    }


def _against_rivals(milliseconds: pd.DataFrame) -> pd.DataFrame:
    """A line for each job that a rival was timed on, with medians over the data sets."""
    rows = []
    for rival, label in RIVAL_LABELS.items():
        both_timed = milliseconds[["tel", rival]].dropna()
        for (job, size), times in both_timed.groupby(["job", "size"], sort=False):
            ratios = times.tel / times[rival]
            ratio = f"{ratios.median():.2f}"
            if len(ratios) > 1:
                ratio += f" ({ratios.min():.2f} to {ratios.max():.2f})"
            row = {
                "Job": f"`{job}`, {size}",
                "Against": label,
                "TEL, ms": _three_digits(times.tel.median()),
                "Theirs, ms": _three_digits(times[rival].median()),
                "Ratio": ratio,
            }
            rows.append(row)
    return pd.DataFrame(rows, columns=["Job", "Against", "TEL, ms", "Theirs, ms", "Ratio"])


def _growth(milliseconds: pd.Series) -> pd.DataFrame:
    """A line for each job that was timed at the usual size, and at ten times that."""
    by_size = milliseconds.unstack("size").droplevel("dataset").dropna(subset="usual")
    table = pd.DataFrame({"Usual, ms": by_size.usual.map(_three_digits)})
    for size in GROWN_SIZES:
        factors = by_size[size] / by_size.usual
        table[f"10× {size}"] = factors.map("{:.1f}×".format)
    return table.rename(index="`{}`".format).reset_index(names="Job")


def _three_digits(value: float) -> float:
    return float(f"{value:.3g}")
