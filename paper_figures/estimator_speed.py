"""The estimators' times: against boosted trees, and as a table grows."""

import pandas as pd

RIVALS = {"catboost": "CatBoost", "xgboost": "XGBoost"}


def tables(frame: pd.DataFrame) -> dict[str, pd.DataFrame]:
    times = (
        frame.fillna({"dataset": ""}).pivot_table(
            "seconds", ["job", "size", "dataset"], "model", sort=False
        )
        * 1000
    )
    lines = []
    for rival, name in RIVALS.items():
        for (job, size), pairs in (
            times[["tel", rival]].dropna().groupby(["job", "size"], sort=False)
        ):
            ratio = pairs.tel / pairs[rival]
            extent = f" ({ratio.min():.2f} to {ratio.max():.2f})" * (len(ratio) > 1)
            lines.append(
                [
                    f"`{job}`, {size}",
                    name,
                    *pairs.median().map(_rounded),
                    f"{ratio.median():.2f}{extent}",
                ]
            )
    growth = times.tel.unstack("size").droplevel("dataset").dropna(subset="usual")
    factors = (
        growth[["rows", "columns", "classes"]]
        .div(growth.usual, axis=0)
        .map("{:.1f}×".format)
        .add_prefix("10× ")
    )
    factors.insert(0, "Usual, ms", growth.usual.map(_rounded))
    return {
        "estimator_speed": pd.DataFrame(
            lines, columns=["Job", "Against", "TEL, ms", "Theirs, ms", "Ratio"]
        ),
        "estimator_growth": factors.rename("`{}`".format).rename_axis("Job").reset_index(),
    }


def _rounded(value: float) -> float:
    return float(f"{value:.3g}")
