"""How accurate and how large is TEL, beside XGBoost, logistic regression and CART?

Protocol: `tabular.tune_and_test`, for each seed, table and model. Every model gets the same number
of rounds.

Columns, with a line for each seed, table and model: those of `tabular.tune_and_test`. The results
are `test_auc` and `parameters`.
"""

from experiments.learners import LEARNERS
from experiments.run import Results, Run
from experiments.tabular import tune_and_test
from tel_triton.bench.user_data.table import CLASSES

TARGETS = CLASSES


def measure(run: Run) -> Results:
    """Run a search for each seed, table and model."""
    return run.each(task, range(run.budget.seeds), run.budget.datasets, LEARNERS)


def task(run: Run, seed: int, dataset: str, model: str) -> Results:
    """Tune and test one model."""
    yield tune_and_test(run, model, dataset, seed)
