"""Every measurement but the kernels' own: `python -m experiments --help`.

A script NAME.py in this folder is an experiment if it defines `measure(run)`, which yields the rows of NAME.csv.
"""

from pathlib import Path

FOLDER = Path(__file__).parent
RESULTS = FOLDER / "results"
NAMES = tuple(
    script.stem
    for script in sorted(FOLDER.glob("*.py"))
    if b"\ndef measure(" in script.read_bytes()
)
# These run alone and on every thread, whatever `--jobs` says.
TIMINGS = ("depth_scaling", "estimator_speed", "speed", "training_time")
