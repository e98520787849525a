"""How accurate and how small is one readable tree, beside CART?

Protocol: for each table and seed, hold out a quarter of the training rows for pruning. On the rest,
fit CART, the estimator with one tree, and the same with a penalty that drops features from splits.
Score each before and after pruning.

Columns, with a line for each table, seed and model:
    model: "cart", "tel" or "tel sparse", each also with ", pruned".
    auc, log_loss: On the test rows.
    leaves: The tree's leaves.
    terms_per_split: The mean number of encoded features that a split uses.
"""

import pandas as pd
import torch
from sklearn.base import clone
from sklearn.tree import DecisionTreeClassifier

from experiments import data
from experiments.estimators import score, tel_estimator
from experiments.run import Results, Row, Run
from tel_triton.bench.user_data.table import CLASSES
from tel_triton.datasets import Examples
from tel_triton.interpret import count_leaves
from tel_triton.sklearn import TELClassifier

TARGETS = CLASSES

DEPTH = 4
PRUNING_SHARE = 0.25
SPARSITIES = {"tel": 0.0, "tel sparse": 0.1}


def measure(run: Run) -> Results:
    """Run a trial for each table and seed."""
    budget = run.budget
    seeds = range(budget.variant_seeds)
    return run.sweep(trial, dataset=budget.datasets, seed=seeds, max_steps=budget.max_steps)


def trial(device: torch.device, dataset: str, seed: int, max_steps: int | None) -> Results:
    """Fit, prune and score every tree on one division of a table."""
    training, test = data.table(dataset, seed)
    if isinstance(training.x, pd.DataFrame):
        # CART reads no labels, and both models should have the same inputs.
        training, test = data.as_inputs(training, test)
    fitting, pruning = training.divide(seed, held_out=PRUNING_SHARE)

    cart = DecisionTreeClassifier(max_depth=DEPTH, min_samples_leaf=5, random_state=seed)
    cart.fit(*fitting)
    models = {"cart": cart, "cart, pruned": _prune_cart(cart, fitting, pruning)}

    for name, sparsity in SPARSITIES.items():
        tree = tel_estimator(
            fitting, device, max_steps, num_trees=1, depth=DEPTH, sparsity=sparsity
        )
        tree.fit(*fitting)
        models[name] = tree
        models[f"{name}, pruned"] = tree.prune(*pruning)

    for name, model in models.items():
        yield {"model": name} | score(model, test) | _size(model)


def _prune_cart(
    cart: DecisionTreeClassifier, fitting: Examples, pruning: Examples
) -> DecisionTreeClassifier:
    """Of the trees on the cost-complexity path, the smallest with the best AUC on `pruning`."""
    # Rounding can make a cost slightly negative, which scikit-learn would refuse.
    costs = cart.cost_complexity_pruning_path(*fitting).ccp_alphas.clip(min=0)
    smallest_first = []
    for cost in reversed(costs):
        tree = clone(cart).set_params(ccp_alpha=cost)
        smallest_first.append(tree.fit(*fitting))
    return max(smallest_first, key=lambda tree: score(tree, pruning)["auc"])


def _size(model: TELClassifier | DecisionTreeClassifier) -> Row:
    if isinstance(model, DecisionTreeClassifier):
        return {"leaves": model.get_n_leaves(), "terms_per_split": 1.0}
    features_per_split = model.layer_.split_weight.count_nonzero(dim=2)
    used_splits = features_per_split[features_per_split > 0]
    return {"leaves": count_leaves(model), "terms_per_split": used_splits.float().mean().item()}
