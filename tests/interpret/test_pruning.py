"""Pruning removes the branches that held-out rows do not support, and changes nothing else."""

import pickle

import numpy as np
import pytest
import torch
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

from tel_triton import TreeEnsemble
from tel_triton.interpret import count_leaves, prune
from tel_triton.sklearn import TELClassifier


def identity_tree():
    """A hard tree that maps 0, 1, 2 and 3 to themselves, with 0 and 1 on the left."""
    cart = DecisionTreeRegressor().fit([[0], [1], [2], [3]], [0, 1, 2, 3])
    return TreeEnsemble.from_sklearn(cart)


def rows(counts):
    """This many rows of each of the values 0, 1, 2 and 3."""
    return torch.arange(4.0).repeat_interleave(torch.tensor(counts))[:, None]


def outputs(layer):
    """The layer's outputs for 0, 1, 2 and 3."""
    return layer(rows([1, 1, 1, 1])).flatten().tolist()


@pytest.mark.parametrize(
    ("counts", "expected", "depth"),
    [
        ([5, 5, 5, 5], [0, 1, 2, 3], 2),
        ([5, 5, 9, 1], [0, 1, 2.1, 2.1], 2),
        # The right subtree moves up, and takes the left one's rows.
        ([1, 1, 5, 5], [2, 2, 2, 3], 1),
        ([1, 1, 1, 1], [1.5, 1.5, 1.5, 1.5], 1),
    ],
)
def test_branches_with_few_rows_are_removed(counts, expected, depth):
    layer = identity_tree()
    pruned = prune(layer, rows(counts))
    assert outputs(pruned) == pytest.approx(expected)
    assert pruned.depth == depth
    assert count_leaves(pruned) == len(set(expected))
    assert outputs(layer) == [0, 1, 2, 3]


def test_leaves_whose_targets_do_not_differ_merge():
    x = rows([20, 20, 20, 20])
    noise = 0.1 * (torch.arange(80) % 2)
    y = (x[:, 0] == 3).float() + noise
    assert outputs(prune(identity_tree(), x, y)) == [0.5, 0.5, 2, 3]


def test_a_split_that_only_matters_with_those_below_it_stays():
    x = rows([20, 20, 20, 20])
    # Each side of the root has one leaf of each class.
    y = (x[:, 0] % 3 == 0).long()
    assert count_leaves(prune(identity_tree(), x, y)) == 4


def test_logits_merge_as_probabilities():
    layer = identity_tree()
    layer.leaf_weight.detach().flatten().copy_(torch.tensor([0.0, 0.0, 0.0, 100.0]))
    pruned = prune(layer, rows([5, 5, 9, 1]), logits=True)
    probability = pruned(torch.tensor([3.0])).sigmoid().item()
    assert probability == pytest.approx(0.9 * 0.5 + 0.1 * 1)


def test_a_pruned_layer_keeps_its_settings_and_trains_with_the_same_optimiser():
    settings = {
        "gamma": 0.5,
        "routing": "logistic",
        "sum_trees": False,
        "backend": "cpu",
        "sparse_grad": True,
    }
    x = torch.randn(200, 4, dtype=torch.float64)
    pruned = prune(TreeEnsemble(4, 2, 2, 3, dtype=x.dtype, **settings), x)
    assert {name: getattr(pruned, name) for name in settings} == settings
    pruned(x).sum().backward()
    # SparseAdam raises unless the gradients are row-sparse.
    torch.optim.SparseAdam(pruned.parameters()).step()


@pytest.mark.parametrize("routing", ["smooth_step", "logistic"])
def test_a_soft_layer_whose_branches_are_all_supported_is_unchanged(routing):
    layer = TreeEnsemble(4, 2, 3, 3, gamma=0.3, bias=False, routing=routing, sum_trees=False)
    x = torch.randn(500, 4)
    torch.testing.assert_close(prune(layer, x, min_rows=1e-3)(x), layer(x))


def test_an_overgrown_tree_shrinks_and_predicts_better():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(3000, 5)).astype(np.float32)
    y = (x[:, 0] > 0) ^ (rng.random(3000) < 0.2)
    cart = DecisionTreeClassifier(max_depth=7, random_state=0).fit(x[:500], y[:500])
    layer = TreeEnsemble.from_sklearn(cart)
    pruned = prune(layer, x[500:1000], y[500:1000], alpha=0.01)

    def accuracy(tree):
        predictions = tree(torch.tensor(x[1000:])).argmax(1).numpy()
        return np.mean(predictions == y[1000:])

    assert count_leaves(pruned) == 2
    assert count_leaves(layer) > 20
    assert accuracy(pruned) > accuracy(layer) + 0.02


def test_a_pruned_estimator_is_a_smaller_copy_that_counts_the_held_out_rows():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(800, 4))
    y = np.where((x[:, 0] > 0) ^ (rng.random(800) < 0.1), "ill", "well")
    model = TELClassifier(1, 4, max_steps=60).fit(x[:400], y[:400])
    text_before = model.export_text()
    pruned = model.prune(x[400:600], y[400:600], alpha=0.001)
    pruned = pickle.loads(pickle.dumps(pruned))

    assert model.export_text() == text_before
    assert pruned.export_text().count("leaf") == count_leaves(pruned)
    assert count_leaves(pruned) < count_leaves(model) / 2
    assert pruned.export_text().splitlines()[0].endswith("; 200 rows")
    assert pruned.score(x[600:], y[600:]) >= model.score(x[600:], y[600:]) - 0.01
    with pytest.raises(ValueError, match="'dead', which fit did not see"):
        model.prune(x[:2], ["ill", "dead"])


@pytest.mark.parametrize(("name", "value"), [("min_rows", 0), ("alpha", 0), ("alpha", 5)])
def test_bad_options_are_named(name, value):
    with pytest.raises(ValueError, match=name):
        prune(identity_tree(), rows([1, 1, 1, 1]), **{name: value})
