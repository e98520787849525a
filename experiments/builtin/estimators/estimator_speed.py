"""How long does the untuned classifier take to fit, to predict and to be interpreted?

Protocol, in three parts:
    1. Time one `fit` on each PMLB table, beside CatBoost.
    2. Time `predict_proba` on one row and on many, beside XGBoost, as the median of repeated calls.
    3. Time `fit` and the tools for interpretation on a generated table, and again with ten times
       as many rows, columns or classes.

Columns, with a line for each timing:
    job: The method or function that is timed.
    size: "PMLB sets" in part 1, the rows predicted in part 2, and a key of `SIZES` in part 3.
    model: "tel", "catboost" or "xgboost".
    seconds: The wall time.
    rows: The training rows. In part 3, it is those of the usual size.
    steps: In part 1, the steps or trees that the model took.
"""

from functools import partial
from statistics import median
from typing import NamedTuple

import torch
from sklearn.datasets import make_classification
from xgboost import XGBClassifier

from experiments import data
from experiments.estimators import tel_estimator
from experiments.run import Results, Run
from tel_triton.bench.timing import seconds
from tel_triton.datasets import Examples
from tel_triton.interpret import feature_importances

from .estimator_catboost import catboost_estimator


class TableSize(NamedTuple):
    """The size of a generated table. Its rows are a multiple of the usual number."""

    row_factor: int = 1
    columns: int = 30
    classes: int = 4


SIZES = {
    "usual": TableSize(),
    "rows": TableSize(row_factor=10),
    "columns": TableSize(columns=300),
    "classes": TableSize(classes=40),
}
USUAL_ROWS = 3000
PREDICTED_ROWS = 10_000
# The label, the rows and the number of timed calls.
PREDICTIONS = (("one row", 1, 200), ("10,000 rows", PREDICTED_ROWS, 9))
# Part 3 fits this many steps at every size, since early stopping would hide the cost of a step.
GROWTH_STEPS = 200


def measure(run: Run) -> Results:
    """Run the three parts."""
    budget = run.budget
    max_steps = budget.max_steps
    datasets = budget.datasets[:: budget.timed_fit_stride]
    rows = min(USUAL_ROWS, budget.max_rows or USUAL_ROWS)
    yield from run.sweep(
        time_fit, dataset=datasets, seed=0, max_rows=budget.catboost_rows, max_steps=max_steps
    )
    yield from run.sweep(time_prediction, rows=rows, max_steps=max_steps)
    yield from run.sweep(time_growth, size=tuple(SIZES), rows=rows, max_steps=max_steps)


def time_fit(
    device: torch.device, dataset: str, seed: int, max_rows: int | None, max_steps: int | None
) -> Results:
    """Time both models' `fit` on one PMLB table."""
    training, _ = data.table(dataset, seed, max_rows)
    # An untimed fit loads or compiles the kernels. It is a whole one, since a short one would miss
    # the kernels that are used only once the routing has hardened.
    tel_estimator(training, device, max_steps).fit(*training)

    models = {
        "tel": tel_estimator(training, device, max_steps),
        "catboost": catboost_estimator(training, max_steps),
    }
    for name, model in models.items():
        elapsed = seconds(partial(model.fit, *training), device)
        yield {
            "job": "fit",
            "size": "PMLB sets",
            "model": name,
            "seconds": elapsed,
            "rows": len(training.y),
            "steps": model.n_iter_ if name == "tel" else model.tree_count_,
        }


def time_prediction(device: torch.device, rows: int, max_steps: int | None) -> Results:
    """Time both models' `predict_proba`, after fitting them on this many rows."""
    table = _generate_table(rows + PREDICTED_ROWS, SIZES["usual"])
    training, unseen = table.divide(seed=0, held_out=PREDICTED_ROWS)
    models = {"tel": tel_estimator(training, device, max_steps), "xgboost": XGBClassifier()}
    for name, model in models.items():
        model.fit(*training)
        # The first call may compile, so it is not timed.
        model.predict_proba(unseen.x)
        for label, predicted_rows, calls in PREDICTIONS:
            predict = partial(model.predict_proba, unseen.x[:predicted_rows])
            times = [seconds(predict, device) for _ in range(calls)]
            yield {"job": "predict_proba", "size": label, "model": name, "seconds": median(times)}


def time_growth(device: torch.device, size: str, rows: int, max_steps: int | None) -> Results:
    """Time each of the classifier's tools at one of `SIZES`, where `rows` is the usual number."""
    table = _generate_table(rows, SIZES[size])
    steps = max_steps or GROWTH_STEPS
    model = tel_estimator(table, device, steps, patience=steps)
    if max_steps:
        # A budget that cuts the steps only checks that this runs.
        model.set_params(num_trees=2)

    x, y = table
    jobs = {
        "fit": lambda: model.fit(x, y),
        "explain": lambda: model.explain(x[0]),
        "prune": lambda: model.prune(x, y),
        "export_text": model.export_text,
        "feature_importances": lambda: feature_importances(model, x),
    }
    for job, call in jobs.items():
        if job != "fit":
            # The first call may compile, so it is not timed.
            call()
        yield {"job": job, "size": size, "model": "tel", "seconds": seconds(call, device)}


def _generate_table(rows: int, size: TableSize) -> Examples:
    x, y = make_classification(
        n_samples=rows * size.row_factor,
        n_features=size.columns,
        n_informative=15,
        n_classes=size.classes,
        random_state=0,
    )
    return Examples(x, y)
