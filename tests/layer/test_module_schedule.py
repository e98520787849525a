"""`GammaScheduler` on a model that holds several layers."""

import pytest
from torch import nn

import tel_triton as tel


def two_layers():
    """A model, and its two layers, of which the second is nested."""
    first = tel.TreeEnsemble(3, 3, gamma=1)
    second = tel.TreeEnsemble(3, 1, gamma=100)
    return nn.Sequential(first, nn.Sequential(second)), first, second


def test_the_schedule_is_geometric_and_resumes():
    model, first, second = two_layers()
    scheduler = tel.GammaScheduler(model, 0.01, 2)
    scheduler.step()
    assert [first.gamma, second.gamma] == scheduler.get_last_gamma() == pytest.approx([0.1, 1])

    model, first, second = two_layers()
    resumed = tel.GammaScheduler(model, 5, 99)
    resumed.load_state_dict(scheduler.state_dict())
    assert first.gamma == pytest.approx(0.1)
    for _ in range(3):
        resumed.step()
        assert first.gamma == second.gamma == 0.01


def test_the_schedule_needs_a_layer_and_a_valid_final_gamma():
    with pytest.raises(ValueError, match="model must hold a TreeEnsemble"):
        tel.GammaScheduler(nn.Linear(1, 1), 0.1, 5)
    model, _, _ = two_layers()
    with pytest.raises(ValueError, match="gamma must be from"):
        tel.GammaScheduler(model, 0, 5)
