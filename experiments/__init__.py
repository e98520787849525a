"""The paper's experiments: `python -m experiments --help`.

Each name below is a script whose `measure(run)` yields the rows of NAME.csv.
"""

from pathlib import Path

RESULTS = Path(__file__).parent / "results"
NAMES = (
    "activations",
    "fractional_tree",
    "reached_leaves",
    "training_time",
    "speed",
    "routing_auc",
    "benchmark_auc",
    "compactness",
    "cnn_head",
)
