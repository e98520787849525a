"""The experiments on the size of the layer."""

import pytest

pytest.importorskip("optuna")
pytest.importorskip("xgboost")

from experiments.builtin.size.matched_trees import matching_depth


def test_the_matching_depth_gives_the_nearest_size():
    # The layer's tree has 50 parameters. XGBoost's has 22, 46 or 94 at depth 3, 4 or 5.
    assert matching_depth(2, features=13, classes=2) == 4


def test_matched_trees_are_alike_in_size_and_all_grown(smoke, tmp_path):
    results = smoke("matched_trees", tmp_path, rounds=1, compactness_trees=(1, 99))
    depths = results.pivot(index=["seed", "trees"], columns="model", values="depth")
    assert list(depths.index) == [(0, 1), (0, 99), (1, 1), (1, 99)]
    expected = [matching_depth(depth, features=30, classes=2) for depth in depths.tel]
    assert list(depths.xgboost) == expected
