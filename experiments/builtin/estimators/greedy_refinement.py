"""What does gradient descent add to a greedy tree or forest?

Protocol: for each table and seed, fit a scikit-learn tree and a forest. Convert each to a layer,
soften it, and train it for a fixed number of steps. For the forest, also fit the estimator from a
greedy start, which stops early. `single_tree` measures the estimator with one tree.

Columns, with a line for each table, seed and model:
    model: "tree" or "forest".
    conversion_error: The largest change in a test row's probability that the conversion makes.
    greedy_auc, greedy_accuracy: Of scikit-learn's model, on the test rows.
    refined_auc, refined_accuracy: Of the trained layer.
    stopped_auc, stopped_accuracy: Of the estimator.
"""

import numpy as np
import torch
from sklearn.ensemble import RandomForestClassifier
from sklearn.tree import DecisionTreeClassifier

from experiments import data
from experiments.estimators import tel_estimator
from experiments.run import Results, Run
from experiments.training import accuracy, auc, outputs, probabilities
from tel_triton import TreeEnsemble
from tel_triton.bench.training import random_batches, train
from tel_triton.bench.user_data.table import CLASSES
from tel_triton.datasets import Examples
from tel_triton.greedy import soften

TARGETS = CLASSES

STEPS = 300
BATCH_SIZE = 256
LEARNING_RATE = 0.01
FOREST_TREES = 20
FOREST_DEPTH = 6


def measure(run: Run) -> Results:
    """Run a trial for each table and seed."""
    budget = run.budget
    seeds = range(budget.variant_seeds)
    return run.sweep(trial, dataset=budget.datasets, seed=seeds, max_steps=budget.max_steps)


def trial(device: torch.device, dataset: str, seed: int, max_steps: int | None) -> Results:
    """Score the tree and the forest at each stage."""
    training, test = data.standardised(dataset, seed)
    models = {
        "tree": DecisionTreeClassifier(max_depth=4, min_samples_leaf=5, random_state=seed),
        "forest": RandomForestClassifier(FOREST_TREES, max_depth=FOREST_DEPTH, random_state=seed),
    }
    for name, model in models.items():
        model.fit(*training)
        predictions = {"greedy": model.predict_proba(test.x)}

        layer = TreeEnsemble.from_sklearn(model).to(device)
        converted = outputs(layer, test.x).cpu().numpy()
        conversion_error = np.abs(converted - predictions["greedy"]).max()

        _refine(layer, training, device, steps=max_steps or STEPS)
        predictions["refined"] = probabilities(layer, test.x)

        if name == "forest":
            estimator = tel_estimator(
                training,
                device,
                max_steps,
                num_trees=FOREST_TREES,
                depth=FOREST_DEPTH,
                init="greedy",
                encoding="linear",
                random_state=seed,
            )
            estimator.fit(*training)
            predictions["stopped"] = estimator.predict_proba(test.x)

        row = {"model": name, "conversion_error": conversion_error}
        for stage, probability in predictions.items():
            row[f"{stage}_auc"] = auc(test.y, probability)
            row[f"{stage}_accuracy"] = accuracy(test.y, probability)
        yield row


def _refine(layer: TreeEnsemble, training: Examples, device: torch.device, steps: int) -> None:
    x, y = training.to(device)
    soften(layer, logits=True)
    optimizer = torch.optim.Adam(layer.param_groups(LEARNING_RATE))
    train(layer, x, y, optimizer, random_batches(x, steps, BATCH_SIZE))
