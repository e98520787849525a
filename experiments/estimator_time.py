"""The untuned classifier's time to fit."""

import torch

from tel_triton.bench.timing import seconds

from . import data
from .estimators import tel_estimator
from .run import Results, Row, Run


def trial(device: torch.device, dataset: str, seed: int, max_steps: int | None) -> Row:
    training, _ = data.table(dataset, seed)
    tel_estimator(training, device, max_steps=20).fit(*training)  # untimed, to load or compile the kernels
    model = tel_estimator(training, device, max_steps)
    elapsed = seconds(lambda: model.fit(*training), device)
    return {"rows": len(training.y), "steps": model.n_iter_, "seconds": elapsed}


def measure(run: Run) -> Results:
    return run.sweep(trial, dataset=run.budget.datasets, seed=0, max_steps=run.budget.max_steps)
