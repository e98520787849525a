"""`GammaScheduler`'s curve and state. layer/test_rate_follower.py tests its effect on the rate."""

import numpy as np
import pytest
import torch
from torch import nn

import tel_triton as tel
from tests.layer.helpers import network, through_a_file


def two_layers():
    """A model, and its layers, which have gammas of 1 and 100."""
    layers = [tel.TreeEnsemble(3, 3, gamma=1), tel.TreeEnsemble(3, 1, gamma=100)]
    model = nn.Sequential(layers[0], nn.Sequential(layers[1]))
    return model, layers


def test_the_schedule_is_geometric_and_resumes():
    model, layers = two_layers()
    scheduler = tel.GammaScheduler(model, final_gamma=0.01, total_steps=2)
    scheduler.step()
    assert scheduler.get_last_gamma() == pytest.approx([0.1, 1])
    assert [layer.gamma for layer in layers] == scheduler.get_last_gamma()

    fresh_model, fresh_layers = two_layers()
    resumed = tel.GammaScheduler(fresh_model, final_gamma=5, total_steps=99)
    resumed.load_state_dict(scheduler.state_dict())
    assert fresh_layers[0].gamma == pytest.approx(0.1)
    for _ in range(3):
        resumed.step()
        assert [layer.gamma for layer in fresh_layers] == [0.01, 0.01]


def test_the_schedule_needs_a_layer_and_a_valid_end():
    with pytest.raises(ValueError, match="model must hold a TreeEnsemble"):
        tel.GammaScheduler(nn.Linear(1, 1), 0.1, 5)
    with pytest.raises(ValueError, match="gamma must be from"):
        tel.GammaScheduler(network(), 0, 5)


def test_states_made_from_numpy_numbers_load():
    class TableScheduler(tel.GammaScheduler):
        def get_gamma(self, base_gamma, step):
            return self.table[step] * self.options["scale"]

    model = network(np.float32(0.5))
    groups = tel.param_groups(
        model, np.float64(0.1), split_lr=np.float32(1), weight_decay=np.float64(0.1)
    )
    optimizer = torch.optim.AdamW(groups)
    scheduler = TableScheduler(model, np.float32(0.25), np.int64(2), optimizer)
    scheduler.table = np.array([1.0, 0.5, 0.25])
    scheduler.options = {"scale": np.float32(0.5)}
    scheduler.step()
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    optimizer.step()

    through_a_file(model.state_dict())
    through_a_file(optimizer.state_dict())
    fresh_model = network()
    resumed = TableScheduler(fresh_model, 1, 1)
    resumed.load_state_dict(through_a_file(scheduler.state_dict()))
    assert fresh_model[1].gamma == 0.25
    assert resumed.state_dict() == scheduler.state_dict()
