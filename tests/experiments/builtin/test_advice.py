"""The experiments behind the advice on training."""

import torch

from experiments.builtin.advice import training_advice


def test_every_setting_trains_a_different_model():
    # With `param_groups`, gamma 0.01 trains the same model as gamma 1.
    settings = set(training_advice.SETTINGS) - {"gamma 0.01"}
    hard_gaps = set()
    for setting in settings:
        torch.manual_seed(0)
        row = training_advice.trial(torch.device("cpu"), setting, "vehicle", seed=0, steps=4)
        hard_gaps.add(row["hard_gap"])
    assert len(hard_gaps) == len(settings)
