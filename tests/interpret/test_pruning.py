"""Pruning, its test of significance, and the penalty on splits."""

import pickle

import numpy as np
import pytest
import torch
from scipy.stats import chi2_contingency
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

from tel_triton import TreeEnsemble
from tel_triton.interpret import count_leaves, prune, shrink_splits, split_penalty
from tel_triton.interpret.pruning import p_value
from tel_triton.sklearn import TELClassifier


def ladder():
    """A hard tree that maps 0, 1, 2 and 3 to themselves, with 0 and 1 on the left."""
    return TreeEnsemble.from_sklearn(
        DecisionTreeRegressor().fit([[0], [1], [2], [3]], [0, 1, 2, 3])
    )


def rows(*counts):
    return torch.arange(4.0).repeat_interleave(torch.tensor(counts))[:, None]


def outputs(layer):
    return layer(rows(1, 1, 1, 1)).flatten().tolist()


@pytest.mark.parametrize(
    ("counts", "expected", "depth"),
    [
        ((5, 5, 5, 5), [0, 1, 2, 3], 2),
        ((5, 5, 9, 1), [0, 1, 2.1, 2.1], 2),
        (
            (1, 1, 5, 5),
            [2, 2, 2, 3],
            1,
        ),  # the right subtree moves up, and takes the left one's rows
        ((1, 1, 1, 1), [1.5] * 4, 1),
    ],
)
def test_branches_with_few_rows_go(counts, expected, depth):
    layer = ladder()
    pruned = prune(layer, rows(*counts))
    assert outputs(pruned) == pytest.approx(expected)
    assert (pruned.depth, count_leaves(pruned)) == (depth, len(set(expected)))
    assert outputs(layer) == [0, 1, 2, 3]


def test_leaves_that_do_not_differ_merge():
    x = rows(20, 20, 20, 20)
    y = (x[:, 0] == 3) + torch.arange(80) % 2 * 0.1
    assert outputs(prune(ladder(), x, y)) == [0.5, 0.5, 2, 3]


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
    torch.optim.SparseAdam(pruned.parameters()).step()  # it refuses a dense gradient


def test_a_split_that_only_matters_with_those_below_it_stays():
    x = rows(20, 20, 20, 20)
    assert count_leaves(prune(ladder(), x, (x[:, 0] % 3 == 0).long())) == 4


def test_logits_merge_as_probabilities():
    layer = ladder()
    layer.leaf_weight.detach().flatten().copy_(torch.tensor([0.0, 0.0, 0.0, 100.0]))
    merged = prune(layer, rows(5, 5, 9, 1), logits=True)(torch.tensor([3.0]))
    assert merged.sigmoid().item() == pytest.approx(0.9 * 0.5 + 0.1 * 1)


@pytest.mark.parametrize("routing", ["smooth_step", "logistic"])
def test_a_supported_soft_layer_is_unchanged(routing):
    torch.manual_seed(0)
    layer = TreeEnsemble(4, 2, 3, 3, gamma=0.3, bias=False, routing=routing, sum_trees=False)
    x = torch.randn(500, 4)
    torch.testing.assert_close(prune(layer, x, min_rows=1e-3)(x), layer(x))


@pytest.mark.parametrize("table", [[[20, 9], [11, 17]], [[12, 5, 9], [4, 10, 11]]])
def test_hard_routing_gives_pearsons_test(table):
    side, label = np.divmod(np.repeat(np.arange(np.size(table)), np.ravel(table)), len(table[0]))
    share, targets = torch.tensor(side).double(), torch.eye(4).double()[label]
    expected = chi2_contingency(table, correction=False).pvalue
    assert p_value(torch.ones_like(share), share, targets) == pytest.approx(expected)


def test_soft_memberships_keep_the_tests_level():
    draws = torch.rand(
        1000, 3, 100, dtype=torch.float64, generator=torch.Generator().manual_seed(0)
    )
    rejected = [p_value(membership**3, share, y[:, None]) <= 0.05 for membership, share, y in draws]
    assert np.mean(rejected) == pytest.approx(0.05, abs=0.02)


def test_an_overgrown_tree_shrinks_and_predicts_better():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(3000, 5)).astype(np.float32)
    y = (x[:, 0] > 0) ^ (rng.random(3000) < 0.2)
    layer = TreeEnsemble.from_sklearn(
        DecisionTreeClassifier(max_depth=7, random_state=0).fit(x[:500], y[:500])
    )
    pruned = prune(layer, x[500:1000], y[500:1000], alpha=0.01)
    before, after = (
        (tree(torch.tensor(x[1000:])).argmax(1).numpy() == y[1000:]).mean()
        for tree in (layer, pruned)
    )
    assert count_leaves(pruned) == 2 < count_leaves(layer) / 10
    assert after > before + 0.02


def test_a_pruned_estimator_reads_smaller():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(800, 4))
    y = np.where((x[:, 0] > 0) ^ (rng.random(800) < 0.1), "ill", "well")
    model = TELClassifier(1, 4, max_steps=60).fit(x[:400], y[:400])
    text = model.export_text()
    pruned = pickle.loads(pickle.dumps(model.prune(x[400:600], y[400:600], alpha=0.001)))
    assert model.export_text() == text
    assert pruned.export_text().count("leaf") == count_leaves(pruned) < count_leaves(model) / 2
    assert pruned.export_text().splitlines()[0].endswith("; 200 rows")
    assert pruned.score(x[600:], y[600:]) >= model.score(x[600:], y[600:]) - 0.01
    with pytest.raises(ValueError, match="'dead', which fit did not see"):
        model.prune(x[:2], ["ill", "dead"])


@pytest.mark.parametrize("options", [{"min_rows": 0}, {"alpha": 0}, {"alpha": 5}])
def test_bad_levels_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        prune(ladder(), rows(1, 1, 1, 1), **options)


def test_the_penalty_spares_each_splits_largest_weight():
    weight = torch.tensor([[[0.25, -3.0, 2.0, -1.0]]], requires_grad=True)
    assert split_penalty(weight).item() == 3.25
    shrink_splits(weight, 0.5)
    assert weight.flatten().tolist() == [0, -3, 1.5, -0.5]


def test_classes_are_tested_without_inverting_their_covariance(monkeypatch):
    generator = torch.Generator().manual_seed(0)
    membership, share = torch.rand(2, 400, dtype=torch.float64, generator=generator)
    targets = torch.eye(9, dtype=torch.float64)[torch.randint(8, (400,), generator=generator)]
    general = p_value(membership, share, 2 * targets)
    monkeypatch.delattr(torch.linalg, "eigh")
    assert 0.01 < general < 0.99
    assert p_value(membership, share, targets) == pytest.approx(general, rel=1e-9)
