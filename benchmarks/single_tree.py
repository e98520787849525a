"""One readable tree, sparse and pruned, against CART: python -m benchmarks.single_tree"""

from collections.abc import Iterator
from itertools import product

import numpy as np
from sklearn.base import clone
from sklearn.model_selection import train_test_split
from sklearn.tree import DecisionTreeClassifier

from tel_triton.datasets import PMLB_CLASSIFICATION
from tel_triton.interpret import count_leaves
from tel_triton.sklearn import TELClassifier

from .tables import Result, record, score, split

SEEDS = range(2)
DEPTH = 4


def size(model: TELClassifier | DecisionTreeClassifier) -> Result:
    if isinstance(model, DecisionTreeClassifier):
        return {"leaves": model.get_n_leaves(), "terms_per_split": 1.0}
    terms = model.layer_.split_weight.count_nonzero(dim=2)
    return {"leaves": count_leaves(model), "terms_per_split": terms[terms > 0].float().mean().item()}


def measure() -> Iterator[Result]:
    for dataset, seed in product(PMLB_CLASSIFICATION, SEEDS):
        x, x_test, y, y_test = split(dataset, seed)
        x, x_held, y, y_held = train_test_split(x, y, test_size=0.25, stratify=y, random_state=seed)
        cart = DecisionTreeClassifier(max_depth=DEPTH, min_samples_leaf=5, random_state=seed).fit(x, y)
        costs = cart.cost_complexity_pruning_path(x, y).ccp_alphas.clip(min=0)
        smaller = [clone(cart).set_params(ccp_alpha=cost).fit(x, y) for cost in costs[::-1]]
        best = np.argmax([score(tree, x_held, y_held)["auc"] for tree in smaller])
        models = {"cart": cart, "cart, pruned": smaller[best]}
        for name, sparsity in (("tel", 0.0), ("tel sparse", 0.1)):
            models[name] = TELClassifier(num_trees=1, depth=DEPTH, sparsity=sparsity).fit(x, y)
            models[f"{name}, pruned"] = models[name].prune(x_held, y_held)
        for name, model in models.items():
            yield ({"dataset": dataset, "seed": seed, "model": name} | score(model, x_test, y_test) | size(model))


if __name__ == "__main__":
    print(record("single_tree", measure()).pivot_table(["auc", "leaves", "terms_per_split"], "model").round(4))
