"""What gradient descent adds to a greedy tree or forest: python -m benchmarks.greedy_refinement"""

from collections.abc import Iterator
from itertools import product

import numpy as np
import torch
from sklearn.ensemble import RandomForestClassifier
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeClassifier

from tel_triton import TreeEnsemble
from tel_triton.datasets import PMLB_CLASSIFICATION
from tel_triton.greedy import soften
from tel_triton.sklearn import TELClassifier

from .tables import Result, auc, record, split

SEEDS = range(2)
STEPS, BATCH, LEARNING_RATE = 300, 256, 0.01


def refine(layer: TreeEnsemble, x: torch.Tensor, y: torch.Tensor) -> None:
    soften(layer, logits=True)
    optimizer = torch.optim.Adam(layer.param_groups(LEARNING_RATE))
    for rows in torch.randint(len(x), (STEPS, BATCH)):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(layer(x[rows]), y[rows]).backward()
        optimizer.step()


def measure() -> Iterator[Result]:
    for dataset, seed in product(PMLB_CLASSIFICATION, SEEDS):
        torch.manual_seed(seed)
        x, x_test, y, y_test = split(dataset, seed)
        x, x_test = map(StandardScaler().fit(x).transform, (x, x_test))
        models = {
            "tree": DecisionTreeClassifier(max_depth=4, min_samples_leaf=5, random_state=seed),
            "forest": RandomForestClassifier(20, max_depth=6, random_state=seed),
        }
        for name, model in models.items():
            greedy = model.fit(x, y).predict_proba(x_test)
            layer = TreeEnsemble.from_sklearn(model)
            error = np.abs(layer(torch.from_numpy(x_test)).detach().numpy() - greedy).max()
            refine(layer, torch.from_numpy(x), torch.from_numpy(y))
            refined = layer(torch.from_numpy(x_test)).detach().double().softmax(1).numpy()
            result: Result = {"dataset": dataset, "seed": seed, "model": name, "conversion_error": error}
            stages = {"greedy": greedy, "refined": refined}
            if name == "forest":  # single_tree.py measures the estimator's one tree
                stopped = TELClassifier(20, 6, init="greedy", encoding="linear", random_state=seed).fit(x, y)
                stages["stopped"] = stopped.predict_proba(x_test)
            for stage, probability in stages.items():
                result[f"{stage}_auc"] = auc(y_test, probability)
                result[f"{stage}_accuracy"] = np.mean(probability.argmax(1) == y_test)
            yield result


if __name__ == "__main__":
    table = record("greedy_refinement", measure())
    print(table.drop(columns="seed").groupby("model").mean(numeric_only=True).round(4).T)
    print("largest conversion error:", table.conversion_error.max())
