"""How many trees and parameters do TEL and XGBoost need for a given AUC, as usually tuned?

Protocol: `tabular.tune_and_test` at each number of trees. XGBoost may stop early. Tuning for AUC
ignores size, so each model runs both at a tuned depth and at depth 2, where it is smallest.

Columns, with a line for each search: those of `tabular.tune_and_test`, and:
    max_trees: The trees allowed. `trees` is fewer where XGBoost stopped early.
    depths: "depth 2" or "tuned depth".
"""

from experiments.run import Results, Row, Run
from experiments.tabular import model_sizes, tune_and_test
from tel_triton.bench.user_data.table import CLASSES

TARGETS = CLASSES

# The settings that each value of the column `depths` holds fixed.
DEPTHS: dict[str, Row] = {"depth 2": {"depth": 2}, "tuned depth": {}}


def measure(run: Run) -> Results:
    """Run a search for each seed, table, model, number of trees and choice of depth."""
    budget = run.budget
    seeds = range(budget.seeds)
    return run.each(task, seeds, budget.compactness_datasets, model_sizes(budget), DEPTHS)


def task(run: Run, seed: int, dataset: str, size: tuple[str, int], depths: str) -> Results:
    """Tune and test one `size`, which is a model and its number of trees."""
    model, trees = size
    row = tune_and_test(run, model, dataset, seed, trees=trees, **DEPTHS[depths])
    yield {"max_trees": trees, "depths": depths} | row
