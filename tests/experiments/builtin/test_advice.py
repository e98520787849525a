"""The experiments behind the advice on training."""

import pytest
import torch

from experiments.builtin.advice import depth_scaling, hierarchical_leaves, training_advice


def test_every_setting_trains_a_different_model():
    # With `param_groups`, gamma 0.01 trains the same model as gamma 1.
    settings = set(training_advice.SETTINGS) - {"no target, gamma 0.01"}
    hard_gaps = set()
    for setting in settings:
        torch.manual_seed(0)
        row = training_advice.trial(torch.device("cpu"), setting, "vehicle", seed=0, steps=4)
        hard_gaps.add(row["hard_gap"])
    assert len(hard_gaps) == len(settings)


def test_a_lowered_target_is_reached():
    row = training_advice.trial(torch.device("cpu"), "target lowered to 2", "vehicle", 0, steps=120)
    assert row["leaves"] == pytest.approx(2, rel=0.25)


@pytest.mark.parametrize("model", ["random_target", "placed_target"])
def test_deep_trees_reach_their_target(model):
    row = depth_scaling.tree_trial(torch.device("cpu"), "vehicle", 0, 6, model, steps=40)
    assert row["reached_leaves"] == pytest.approx(depth_scaling.TARGET_LEAVES, rel=0.2)


@pytest.mark.parametrize("dataset", ["vehicle", "503_wind"])
def test_early_stopping_picks_a_step_by_the_validation_rows(dataset, monkeypatch):
    # These validation rows have the wrong targets, so their loss rises as the test rows' falls.
    fitting, validation, test = hierarchical_leaves._load(dataset, 0, None)
    wrong_y = (validation.y + 1) % 3 if validation.has_classes else -validation.y
    parts = [fitting, validation._replace(y=wrong_y), test]
    monkeypatch.setattr(hierarchical_leaves, "_load", lambda *_: parts)
    monkeypatch.setattr(hierarchical_leaves, "STEPS_BETWEEN_CHECKS", 1)

    final_losses = set()
    for model in hierarchical_leaves.MODELS:
        torch.manual_seed(0)
        row = hierarchical_leaves.trial(torch.device("cpu"), dataset, 0, model, None, steps=3)
        assert row["stopped_step"] == 1
        assert row["stopped_loss"] > row["final_loss"]
        final_losses.add(row["final_loss"])
    assert len(final_losses) == len(hierarchical_leaves.MODELS)
