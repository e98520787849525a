"""Scikit-learn's trees as layers."""

import numpy as np
import pytest
import torch
from sklearn.datasets import load_breast_cancer, load_diabetes, load_wine
from sklearn.ensemble import (
    ExtraTreesClassifier,
    GradientBoostingRegressor,
    RandomForestClassifier,
    RandomForestRegressor,
)
from sklearn.exceptions import NotFittedError
from sklearn.preprocessing import scale
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

from tel_triton import TreeEnsemble, reached_leaves
from tel_triton.greedy import soften


def run(layer, x):
    return layer(torch.tensor(x, dtype=torch.float32)).detach().numpy()


@pytest.mark.parametrize("backend", ["auto", "cpu", "reference"])
@pytest.mark.parametrize(
    "model",
    [
        DecisionTreeClassifier(random_state=0),
        DecisionTreeClassifier(max_leaf_nodes=6, class_weight="balanced", random_state=0),
        RandomForestClassifier(7, random_state=0),
        ExtraTreesClassifier(3, max_depth=9, random_state=0),
    ],
)
def test_classifiers_keep_their_probabilities(model, backend):
    x, y = load_wine(return_X_y=True)
    layer = TreeEnsemble.from_sklearn(model.fit(x[::2], y[::2]))
    layer.backend = backend
    np.testing.assert_allclose(run(layer, x), model.predict_proba(x), atol=1e-6)


@pytest.mark.parametrize(
    "model", [DecisionTreeRegressor(max_depth=7), RandomForestRegressor(4, max_depth=5)]
)
@pytest.mark.parametrize("outputs", [1, 2])
def test_regressors_keep_their_predictions(model, outputs):
    x, y = load_diabetes(return_X_y=True)
    model.set_params(random_state=0).fit(x, np.stack([y, -y], 1) if outputs == 2 else y)
    expected = model.predict(x).reshape(len(x), outputs)
    np.testing.assert_allclose(run(TreeEnsemble.from_sklearn(model), x), expected, rtol=1e-6)


def test_neighbouring_floats_stay_apart():
    # Each threshold lies halfway between two float32 values, so rounding to nearest would raise half of them.
    x, y = (2.0**23 + np.arange(9))[:, None], np.arange(9)
    layer = TreeEnsemble.from_sklearn(DecisionTreeRegressor().fit(x, y))
    np.testing.assert_array_equal(run(layer, x)[:, 0], y)


def test_a_split_on_gaps_alone_has_a_finite_bias():
    tree = DecisionTreeClassifier().fit([[1.0], [2.0], [np.nan], [np.nan]], [0, 0, 1, 1])
    layer = TreeEnsemble.from_sklearn(tree)
    assert layer.split_bias.isfinite().all()
    np.testing.assert_array_equal(run(layer, [[1.5], [1e30]]), tree.predict_proba([[1.5], [1e30]]))


def test_a_tree_without_splits():
    layer = TreeEnsemble.from_sklearn(DecisionTreeRegressor().fit([[0], [0]], [1, 3]))
    assert run(layer, [[-5], [5]]).tolist() == [[2], [2]]


def test_max_depth_predicts_the_mean_of_each_cut_node():
    x, y = load_diabetes(return_X_y=True)
    layer = TreeEnsemble.from_sklearn(DecisionTreeRegressor(random_state=0).fit(x, y), max_depth=2)
    assert layer.depth == 2
    np.testing.assert_allclose(
        run(layer, x)[:, 0], DecisionTreeRegressor(max_depth=2).fit(x, y).predict(x), 1e-6
    )


def test_a_deep_forest_is_refused_with_the_depth_that_fits():
    rng = np.random.default_rng(0)
    forest = RandomForestClassifier(4, random_state=0).fit(
        rng.random((4000, 12)), rng.integers(2, size=4000)
    )
    with pytest.raises(
        ValueError, match=r"GiB.*max_depth=22 or less"
    ):  # 4 × 2**22 × 15 floats are 0.94 GiB
        TreeEnsemble.from_sklearn(forest)


def test_wrong_models_are_refused():
    x, y = load_wine(return_X_y=True)
    with pytest.raises(TypeError, match="GradientBoostingRegressor"):
        TreeEnsemble.from_sklearn(GradientBoostingRegressor(n_estimators=1).fit(x, y))
    with pytest.raises(NotFittedError):
        TreeEnsemble.from_sklearn(DecisionTreeClassifier())
    with pytest.raises(ValueError, match="one target"):
        TreeEnsemble.from_sklearn(DecisionTreeClassifier().fit(x, np.stack([y, y], 1)))
    with pytest.raises(ValueError, match="max_depth"):
        TreeEnsemble.from_sklearn(DecisionTreeClassifier().fit(x, y), max_depth=0)


@pytest.mark.parametrize("gamma", [1.0, 1e12])
def test_padding_stays_shut_under_soft_routing(gamma):
    tree = DecisionTreeClassifier().fit([[0], [1], [2], [3]], [0, 1, 0, 1])
    layer = TreeEnsemble.from_sklearn(tree)
    assert 2**layer.depth > tree.get_n_leaves()
    reached = reached_leaves(
        torch.tensor([[1.0]]), layer.split_weight, layer.split_bias, gamma=gamma
    )
    assert reached.item() == (tree.get_n_leaves() if gamma > 1 else 1)


def test_refinement_beats_the_greedy_tree():
    x, y = load_breast_cancer(return_X_y=True)
    x, labels = torch.tensor(scale(x), dtype=torch.float32), torch.tensor(y)
    tree = DecisionTreeClassifier(max_depth=2, random_state=0).fit(x[::2], y[::2])
    layer = TreeEnsemble.from_sklearn(tree)
    soften(layer, logits=True)
    optimizer = torch.optim.Adam(layer.param_groups(0.01))
    for _ in range(100):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(layer(x[::2]), labels[::2]).backward()
        optimizer.step()
    accuracy = (layer(x[1::2]).argmax(1) == labels[1::2]).float().mean()
    assert accuracy > tree.score(x[1::2], y[1::2]) + 0.02
