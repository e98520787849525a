"""The untuned classifier's time: to fit, against CatBoost; to predict, against XGBoost; and as a table grows."""

from functools import partial
from statistics import median

import torch
from sklearn.datasets import make_classification
from xgboost import XGBClassifier

from tel_triton.bench.timing import seconds
from tel_triton.datasets import Examples
from tel_triton.interpret import feature_importances

from . import data
from .estimator_catboost import catboost
from .estimators import tel_estimator
from .run import Results, Run

SIZES = {"usual": (1, 30, 4), "rows": (10, 30, 4), "columns": (1, 300, 4), "classes": (1, 30, 40)}
GROWTH_STEPS = 200  # the same at every size, where early stopping would hide a step's cost


def table(rows: int, columns: int, classes: int) -> Examples:
    return Examples(
        *make_classification(rows, columns, n_informative=15, n_classes=classes, random_state=0)
    )


def fitting(
    device: torch.device, dataset: str, seed: int, max_rows: int | None, max_steps: int | None
) -> Results:
    training, _ = data.table(dataset, seed, max_rows)
    # Untimed, to load or compile the kernels. A short fit would miss those that only harder trees take.
    tel_estimator(training, device, max_steps).fit(*training)
    models = {
        "tel": tel_estimator(training, device, max_steps),
        "catboost": catboost(training, max_steps),
    }
    for name, model in models.items():
        elapsed = seconds(partial(model.fit, *training), device)
        row = {"job": "fit", "size": "PMLB sets", "model": name, "seconds": elapsed}
        yield row | {
            "rows": len(training.y),
            "steps": model.n_iter_ if name == "tel" else model.tree_count_,
        }


def predicting(device: torch.device, rows: int, max_steps: int | None) -> Results:
    training, new = table(rows + 10_000, 30, 4).divide(0, held_out=10_000)
    for name, model in {
        "tel": tel_estimator(training, device, max_steps),
        "xgboost": XGBClassifier(),
    }.items():
        model.fit(*training).predict_proba(new.x)
        for size, count, repeats in ("one row", 1, 200), ("10,000 rows", 10_000, 9):
            times = [
                seconds(partial(model.predict_proba, new.x[:count]), device) for _ in range(repeats)
            ]
            yield {"job": "predict_proba", "size": size, "model": name, "seconds": median(times)}


def growing(device: torch.device, size: str, rows: int, max_steps: int | None) -> Results:
    x, y = examples = table(rows * SIZES[size][0], *SIZES[size][1:])
    steps = max_steps or GROWTH_STEPS
    model = tel_estimator(
        examples, device, steps, patience=steps, **({"num_trees": 2} if max_steps else {})
    )
    jobs = {
        "fit": lambda: model.fit(x, y),
        "explain": lambda: model.explain(x[0]),
        "prune": lambda: model.prune(x, y),
        "export_text": model.export_text,
        "feature_importances": lambda: feature_importances(model, x),
    }
    for job, call in jobs.items():
        times = [
            seconds(call, device) for _ in range(1 if job == "fit" else 2)
        ]  # a first call may compile
        yield {"job": job, "size": size, "model": "tel", "seconds": times[-1]}


def measure(run: Run) -> Results:
    budget = run.budget
    rows, steps = min(3000, budget.max_rows or 3000), budget.max_steps
    datasets = budget.datasets[:: budget.timed_fit_stride]
    yield from run.sweep(
        fitting, dataset=datasets, seed=0, max_rows=budget.catboost_rows, max_steps=steps
    )
    yield from run.sweep(predicting, rows=rows, max_steps=steps)
    yield from run.sweep(growing, size=tuple(SIZES), rows=rows, max_steps=steps)
