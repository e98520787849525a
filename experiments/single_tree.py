"""One readable tree, sparse and pruned, against CART."""

import torch
from sklearn.base import clone
from sklearn.tree import DecisionTreeClassifier

from tel_triton.interpret import count_leaves
from tel_triton.sklearn import TELClassifier

from . import data
from .estimators import score, tel_estimator
from .run import Results, Row, Run

DEPTH = 4


def size(model: TELClassifier | DecisionTreeClassifier) -> Row:
    if isinstance(model, DecisionTreeClassifier):
        return {"leaves": model.get_n_leaves(), "terms_per_split": 1.0}
    terms = model.layer_.split_weight.count_nonzero(dim=2)
    return {
        "leaves": count_leaves(model),
        "terms_per_split": terms[terms > 0].float().mean().item(),
    }


def trial(device: torch.device, dataset: str, seed: int, max_steps: int | None) -> Results:
    training, test = data.table(dataset, seed)
    fitting, pruning = training.divide(seed, held_out=0.25)
    cart = DecisionTreeClassifier(max_depth=DEPTH, min_samples_leaf=5, random_state=seed).fit(
        *fitting
    )
    costs = cart.cost_complexity_pruning_path(*fitting).ccp_alphas.clip(min=0)
    smallest_first = (clone(cart).set_params(ccp_alpha=cost).fit(*fitting) for cost in costs[::-1])
    models = {
        "cart": cart,
        "cart, pruned": max(smallest_first, key=lambda tree: score(tree, pruning)["auc"]),
    }
    for name, sparsity in (("tel", 0.0), ("tel sparse", 0.1)):
        tree = tel_estimator(
            fitting, device, max_steps, num_trees=1, depth=DEPTH, sparsity=sparsity
        ).fit(*fitting)
        models |= {name: tree, f"{name}, pruned": tree.prune(*pruning)}
    for name, model in models.items():
        yield {"model": name} | score(model, test) | size(model)


def measure(run: Run) -> Results:
    budget = run.budget
    return run.sweep(
        trial, dataset=budget.datasets, seed=range(budget.variant_seeds), max_steps=budget.max_steps
    )
