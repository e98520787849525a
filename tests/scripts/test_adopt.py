"""kernels/adopt.py."""

import json
import os
import sys

import pandas as pd
from cases import ROOT, needs_triton, python

KEY = "sm_90, Triton 3.6"
TIMED = {"mode": "graph", "status": "ok", "device": "a GPU", "table_key": KEY, "workload": "deep"}


def sweep_table():
    """`list_step` gains only noise. `stages` gains the most, but is wrong on another workload."""
    times = {
        "{}": 1.0,
        '{"block_programs": 1024}': 0.9,
        '{"block_programs": 4096}': 0.8,
        '{"list_step": 16}': 0.99,
        '{"stages": 4}': 0.1,
    }
    rows = [TIMED | {"changes": changes, "median_ms": ms} for changes, ms in times.items()]
    inaccurate = {"workload": "all soft", "mode": None, "status": "inaccurate"}
    rows.append(TIMED | inaccurate | {"changes": '{"stages": 4}'})
    return pd.DataFrame(rows)


def map_table():
    """The dense algorithm is the faster once a row reaches more than 0.3 of the 127 splits."""
    rows = []
    for share in (0.1, 0.2, 0.4, 0.8):
        case = TIMED | {"part": "map", "depth": 7, "gamma": share, "splits": 127 * share}
        case["dtype"] = "tf32"
        rows.append(case | {"method": "triton_sparse", "median_ms": share})
        rows.append(case | {"method": "triton_dense", "median_ms": 0.3})
    return pd.DataFrame(rows)


@needs_triton
def test_results_become_the_table_of_settings(tmp_path):
    sweep_table().to_csv(tmp_path / "sweep.csv")
    map_table().to_csv(tmp_path / "suite.csv")
    table = tmp_path / "table.json"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])}
    python("kernels/adopt.py", tmp_path, "--table", table, env=environment)

    settings = json.loads(table.read_text())[KEY]
    # Under TF32, the threshold is twice the setting.
    assert 0.2 < 2 * settings.pop("dense_share") < 0.4
    assert settings == {"block_programs": 4096}
