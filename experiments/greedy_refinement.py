"""What gradient descent adds to a greedy tree or forest."""

import numpy as np
import torch
from sklearn.ensemble import RandomForestClassifier
from sklearn.tree import DecisionTreeClassifier

from tel_triton import TreeEnsemble
from tel_triton.bench.training import random_batches, train
from tel_triton.greedy import soften

from . import data
from .estimators import tel_estimator
from .run import Results, Run
from .training import accuracy, auc, outputs, probabilities

STEPS, BATCH_SIZE, LEARNING_RATE = 300, 256, 0.01


def trial(device: torch.device, dataset: str, seed: int, max_steps: int | None) -> Results:
    training, test = data.standardised(dataset, seed)
    x, y = training.to(device)
    models = {
        "tree": DecisionTreeClassifier(max_depth=4, min_samples_leaf=5, random_state=seed),
        "forest": RandomForestClassifier(20, max_depth=6, random_state=seed),
    }
    for name, model in models.items():
        stages = {"greedy": model.fit(*training).predict_proba(test.x)}
        layer = TreeEnsemble.from_sklearn(model).to(device)
        row = {
            "model": name,
            "conversion_error": np.abs(
                outputs(layer, test.x).cpu().numpy() - stages["greedy"]
            ).max(),
        }
        soften(layer, logits=True)
        optimizer = torch.optim.Adam(layer.param_groups(LEARNING_RATE))
        train(layer, x, y, optimizer, random_batches(x, max_steps or STEPS, BATCH_SIZE))
        stages["refined"] = probabilities(layer, test.x)
        if name == "forest":  # single_tree.py measures the estimator's one tree
            stopped = tel_estimator(
                training, device, max_steps, init="greedy", encoding="linear", random_state=seed
            )
            stages["stopped"] = (
                stopped.set_params(num_trees=20, depth=6).fit(*training).predict_proba(test.x)
            )
        for stage, probability in stages.items():
            row |= {
                f"{stage}_auc": auc(test.y, probability),
                f"{stage}_accuracy": accuracy(test.y, probability),
            }
        yield row


def measure(run: Run) -> Results:
    budget = run.budget
    return run.sweep(
        trial, dataset=budget.datasets, seed=range(budget.variant_seeds), max_steps=budget.max_steps
    )
