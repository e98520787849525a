"""Turn a GPU run's sweep.csv and suite.csv into the library's table of settings and dense/sparse threshold."""

import argparse
import json
from contextlib import suppress
from pathlib import Path

import archive
import numpy as np
import pandas as pd
import rehearsal

from tel_triton.kernels.runtime.job import TABLE

MIN_GAIN = 1.03  # less is noise


def device_times(out: Path, name: str) -> pd.DataFrame:
    """Replayed graphs, if there was a GPU to capture them."""
    frame = archive.read(out, name)
    return frame[frame["mode"] != "eager"] if (frame["mode"] == "graph").any() else frame


def best_settings(sweep: pd.DataFrame) -> dict[str, float]:
    """For each group of settings, the candidate that was accurate everywhere and gained the most."""
    sweep = sweep.groupby("changes").filter(lambda rows: (rows.status == "ok").all())
    times = sweep.pivot(index="workload", columns="changes", values="median_ms")
    if "{}" not in times:
        raise SystemExit(
            "the default settings failed or were inaccurate on this GPU; fix that before tuning"
        )
    gains = np.exp(np.log(times.rdiv(times["{}"], axis=0)).mean()).sort_values()
    return {
        name: value
        for changes in gains[gains > MIN_GAIN].index
        for name, value in json.loads(changes).items()
    }


def best_threshold(suite: pd.DataFrame) -> dict[str, float]:
    """The share of splits reached that, as a threshold, loses the least time over the map."""
    cells = suite[suite.part == "map"].assign(
        share=lambda rows: rows.splits / (2.0**rows.depth - 1)
    )
    times = (
        cells.pivot(index=["depth", "gamma", "share"], columns="method", values="median_ms")
        .dropna()
        .reset_index()
    )
    if times.empty:
        return {}

    def loss(threshold: float) -> float:
        return np.log(times.triton_dense.where(times.share > threshold, times.triton_sparse)).sum()

    thresholds = np.geomspace(0.005, 0.9, 60)
    losses = np.array([loss(threshold) for threshold in thresholds])
    return {"dense_share": round(float(np.median(thresholds[losses == losses.min()])), 4)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--table", type=Path, default=TABLE)
    arguments = parser.parse_args()
    sweep = device_times(arguments.out, "sweep.csv")
    if arguments.table == TABLE and (sweep.device == rehearsal.LABEL).any():
        raise SystemExit(
            "a rehearsal's times must not reach the library's table; name another with --table"
        )
    table = json.loads(arguments.table.read_text()) if arguments.table.exists() else {}
    key = sweep.table_key.iloc[0]
    table[key] = best_settings(sweep)
    with suppress(FileNotFoundError):
        table[key] |= best_threshold(device_times(arguments.out, "suite.csv"))
    arguments.table.write_text(json.dumps(table, indent=2, sort_keys=True) + "\n")
    print(
        f"{key}: {table[key]}\nThe changes were measured one at a time: run the tests stage again before committing."
    )


if __name__ == "__main__":
    main()
