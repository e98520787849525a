"""`TreeEnsemble.from_sklearn`, which makes a layer of scikit-learn's trees."""

import numpy as np
import pytest
import torch
from sklearn.datasets import load_diabetes, load_wine
from sklearn.ensemble import (
    ExtraTreesClassifier,
    GradientBoostingRegressor,
    RandomForestClassifier,
    RandomForestRegressor,
)
from sklearn.exceptions import NotFittedError
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

from tel_triton import TreeEnsemble, reached_leaves


def predict(layer, x):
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
    model.fit(x[::2], y[::2])
    layer = TreeEnsemble.from_sklearn(model)
    layer.backend = backend
    np.testing.assert_allclose(predict(layer, x), model.predict_proba(x), atol=1e-6)


@pytest.mark.parametrize(
    "model",
    [
        DecisionTreeRegressor(max_depth=7, random_state=0),
        RandomForestRegressor(4, max_depth=5, random_state=0),
    ],
)
@pytest.mark.parametrize("outputs", [1, 2])
def test_regressors_keep_their_predictions(model, outputs):
    x, y = load_diabetes(return_X_y=True)
    if outputs == 2:
        y = np.stack([y, -y], axis=1)
    model.fit(x, y)
    layer = TreeEnsemble.from_sklearn(model)
    expected = model.predict(x).reshape(len(x), outputs)
    np.testing.assert_allclose(predict(layer, x), expected, rtol=1e-6)


def test_neighbouring_floats_stay_apart():
    # Each threshold lies halfway between two float32 values, so rounding to the nearest would raise
    # half of them.
    y = np.arange(9)
    x = (2.0**23 + y)[:, None]
    layer = TreeEnsemble.from_sklearn(DecisionTreeRegressor().fit(x, y))
    np.testing.assert_array_equal(predict(layer, x)[:, 0], y)


def test_a_split_that_only_separates_missing_values_has_a_finite_bias():
    tree = DecisionTreeClassifier().fit([[1.0], [2.0], [np.nan], [np.nan]], [0, 0, 1, 1])
    layer = TreeEnsemble.from_sklearn(tree)
    assert layer.split_bias.isfinite().all()
    x = [[1.5], [1e30]]
    np.testing.assert_array_equal(predict(layer, x), tree.predict_proba(x))


def test_a_tree_without_splits_predicts_its_mean():
    tree = DecisionTreeRegressor().fit([[0], [0]], [1, 3])
    layer = TreeEnsemble.from_sklearn(tree)
    assert predict(layer, [[-5], [5]]).tolist() == [[2], [2]]


def test_a_node_at_max_depth_predicts_the_mean_of_its_rows():
    x, y = load_diabetes(return_X_y=True)
    deep_tree = DecisionTreeRegressor(random_state=0).fit(x, y)
    shallow_tree = DecisionTreeRegressor(max_depth=2).fit(x, y)
    layer = TreeEnsemble.from_sklearn(deep_tree, max_depth=2)
    assert layer.depth == 2
    np.testing.assert_allclose(predict(layer, x)[:, 0], shallow_tree.predict(x), rtol=1e-6)


@pytest.mark.parametrize(("gamma", "reaches_every_real_leaf"), [(1.0, False), (1e12, True)])
def test_soft_routing_never_goes_both_ways_at_a_padding_split(gamma, reaches_every_real_leaf):
    tree = DecisionTreeClassifier().fit([[0], [1], [2], [3]], [0, 1, 0, 1])
    layer = TreeEnsemble.from_sklearn(tree)
    assert 2**layer.depth > tree.get_n_leaves()
    x = torch.tensor([[1.0]])
    reached = reached_leaves(x, layer.split_weight, layer.split_bias, gamma=gamma)
    assert reached.item() == (tree.get_n_leaves() if reaches_every_real_leaf else 1)


def test_a_deep_forest_is_refused_with_the_depth_that_fits():
    generator = np.random.default_rng(0)
    x = generator.random((4000, 12))
    y = generator.integers(2, size=4000)
    forest = RandomForestClassifier(4, random_state=0).fit(x, y)
    # 4 trees × 2**22 leaves × 15 floats take 0.94 GiB.
    with pytest.raises(ValueError, match=r"GiB.*max_depth=22 or less"):
        TreeEnsemble.from_sklearn(forest)


def test_wrong_models_are_refused():
    x, y = load_wine(return_X_y=True)
    with pytest.raises(TypeError, match="GradientBoostingRegressor"):
        TreeEnsemble.from_sklearn(GradientBoostingRegressor(n_estimators=1).fit(x, y))
    with pytest.raises(NotFittedError):
        TreeEnsemble.from_sklearn(DecisionTreeClassifier())
    with pytest.raises(ValueError, match="one target"):
        TreeEnsemble.from_sklearn(DecisionTreeClassifier().fit(x, np.stack([y, y], axis=1)))
    with pytest.raises(ValueError, match="max_depth"):
        TreeEnsemble.from_sklearn(DecisionTreeClassifier().fit(x, y), max_depth=0)
