"""Write the best settings of a GPU run into the library's table of tuned settings.

The tile settings come from sweep.csv. The threshold between the dense and the sparse algorithm
comes from the map in suite.csv, if there is one.
"""

import argparse
import json
import zipfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
from measuring import archive, rehearsal

from tel_triton.bench import results
from tel_triton.bench.cli import files
from tel_triton.bench.cli.errors import CommandError, blaming, reporting
from tel_triton.kernels.runtime.job import TABLE

# A smaller speed-up than this is noise.
MIN_GAIN = 1.03
# In sweep.csv, the column "changes" of the default settings.
DEFAULTS = "{}"
# The values of `dense_share` that are considered.
THRESHOLDS = np.geomspace(0.005, 0.9, 60)


def read_device_times(file: Path | zipfile.Path) -> pd.DataFrame:
    """Read a results file. If it has times of CUDA graphs, leave out those of eager calls."""
    frame = results.read(file)
    if (frame["mode"] == "graph").any():
        # A row that failed has no mode, and must stay.
        return frame[frame["mode"] != "eager"]
    return frame


def best_settings(sweep: pd.DataFrame) -> dict[str, float]:
    """For each setting, choose the candidate that was accurate everywhere and gained the most.

    Args:
        sweep: The rows of sweep.csv, in one mode.

    Returns:
        The settings that should differ from their defaults.
    """
    accurate = sweep.groupby("changes").filter(lambda rows: (rows.status == "ok").all())
    times = accurate.pivot(index="workload", columns="changes", values="median_ms")
    if DEFAULTS not in times:
        raise CommandError(
            "the default settings failed or were inaccurate on this GPU; fix that before tuning"
        )

    # A candidate's gain is the geometric mean of its speed-ups over the defaults.
    speed_ups = times.rdiv(times[DEFAULTS], axis=0)
    gains = np.exp(np.log(speed_ups).mean())

    # The largest gain comes last, so it overwrites the others for the same setting.
    settings = {}
    for changes, gain in gains.sort_values().items():
        if gain > MIN_GAIN:
            settings.update(json.loads(changes))
    return settings


def best_threshold(suite: pd.DataFrame) -> dict[str, float]:
    """Choose the share of splits reached above which the dense algorithm should run.

    Args:
        suite: The rows of suite.csv, in one mode.

    Returns:
        As "dense_share", the threshold with the least geometric mean of time over the map. It is
        left out if the map has no times.
    """
    cells = suite[suite.part == "map"]
    cells = cells.assign(share=cells.splits / (2.0**cells.depth - 1))
    times = cells.pivot(index=["depth", "gamma", "share"], columns="method", values="median_ms")
    times = times.dropna().reset_index()
    if times.empty:
        return {}

    def total_log_time(threshold: float) -> float:
        chosen_ms = times.triton_dense.where(times.share > threshold, times.triton_sparse)
        return np.log(chosen_ms).sum()

    # All the thresholds between two of the map's shares tie, so take the middle one.
    totals = np.array([total_log_time(threshold) for threshold in THRESHOLDS])
    best = THRESHOLDS[totals == totals.min()]
    # The setting is for bfloat16, and the plan doubles it for any other dtype.
    cost = 1 if (cells.dtype == "bfloat16").all() else 2
    return {"dense_share": round(float(np.median(best)) / cost, 4)}


@reporting("adopt.py")
def main(argv: list[str] | None = None) -> None:
    """Run the command."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--table", type=Path, default=TABLE)
    options = parser.parse_args(argv)

    sweep_file = archive.find(options.out, "sweep.csv")
    with blaming(str(sweep_file)):
        sweep = read_device_times(sweep_file)
        is_librarys_table = options.table.resolve() == TABLE.resolve()
        if is_librarys_table and (sweep.device == rehearsal.LABEL).any():
            raise CommandError(
                "a rehearsal's times must not reach the library's table; name another with --table"
            )
        settings = best_settings(sweep)
        key = sweep.table_key.iloc[0]
    with suppress(FileNotFoundError):
        suite_file = archive.find(options.out, "suite.csv")
        with blaming(str(suite_file)):
            settings |= best_threshold(read_device_times(suite_file))

    # The table has an entry for each architecture and release of Triton.
    files.check_folder(options.table.parent, [options.table.name])
    with blaming(options.table):
        table = json.loads(options.table.read_text()) if options.table.exists() else {}
        table[key] = settings
    files.write_text(options.table, json.dumps(table, indent=2, sort_keys=True) + "\n")
    print(f"Wrote {options.table}. {key}: {settings}")
    print("The changes were measured one at a time: run the tests stage again before committing.")


if __name__ == "__main__":
    main()
