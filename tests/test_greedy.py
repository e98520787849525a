"""Refining a greedily grown tree by gradient descent."""

import torch
from sklearn.datasets import load_breast_cancer
from sklearn.preprocessing import scale
from sklearn.tree import DecisionTreeClassifier

from tel_triton import TreeEnsemble
from tel_triton.greedy import soften
from tests.layer.helpers import accuracy, train_classifier


def test_refinement_beats_the_greedy_tree():
    features, labels = load_breast_cancer(return_X_y=True)
    x = torch.tensor(scale(features), dtype=torch.float32)
    y = torch.tensor(labels)
    tree = DecisionTreeClassifier(max_depth=2, random_state=0).fit(x[::2], labels[::2])

    layer = TreeEnsemble.from_sklearn(tree)
    soften(layer, logits=True)
    optimizer = torch.optim.Adam(layer.param_groups(0.01))
    train_classifier(layer, optimizer, x[::2], y[::2], steps=100)

    greedy_accuracy = tree.score(x[1::2], labels[1::2])
    assert accuracy(layer, x[1::2], y[1::2]) > greedy_accuracy + 0.02
