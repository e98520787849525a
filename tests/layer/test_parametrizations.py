"""The layer's methods, where its weights are pruned or parametrized."""

import pytest
import torch
from cases import assert_close
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

import tel_triton as tel

WRAPPERS = {
    "weight_norm": parametrizations.weight_norm,
    "hooked weight_norm": nn.utils.weight_norm,
    "no inverse": lambda layer, name: parametrize.register_parametrization(layer, name, nn.ReLU()),
    "pruned": lambda layer, name: prune.custom_from_mask(
        layer,
        name,
        torch.arange(getattr(layer, name).numel()).view_as(getattr(layer, name)) % 3 > 0,
    ),
}
NAMES = "split_weight", "split_bias", "leaf_weight"
pytestmark = [
    pytest.mark.parametrize("wrapper", WRAPPERS),
    pytest.mark.filterwarnings("ignore:.*weight_norm"),
]


def wrapped(wrapper, gamma=1.0, seed=0):
    torch.manual_seed(seed)
    layer = tel.TreeEnsemble(3, 2, 2, 3, gamma=gamma, dtype=torch.float64)
    for name in NAMES:
        WRAPPERS[wrapper](layer, name)
    return layer


@pytest.mark.parametrize("groups", [tel.param_groups, tel.TreeEnsemble.param_groups])
def test_training_is_the_same_at_any_gamma(wrapper, groups):
    x, outputs = torch.randn(30, 3, dtype=torch.float64), []
    for gamma in (1.0, 0.01):
        layer = wrapped(wrapper, gamma)
        optimizer = torch.optim.Adam(groups(layer, 0.02), eps=1e-12)
        assert {each for group in optimizer.param_groups for each in group["params"]} == set(
            layer.parameters()
        )
        scheduler = tel.GammaScheduler(layer, gamma / 2, 3, optimizer)
        for _ in range(3):
            optimizer.zero_grad()
            (layer.routing_entropy(x) + (layer(x) - x[:, :2]).square().mean()).backward()
            optimizer.step()
            scheduler.step()
        outputs.append(layer(x))
    assert_close(outputs[:1], outputs[1:], 1e-5)


@pytest.mark.parametrize("method", ["routing_entropy", "sparsity_report"])
def test_the_measures_see_the_present_weights(wrapper, method):
    layer, x = wrapped(wrapper), torch.randn(30, 3)
    with torch.no_grad():
        for parameter in layer.parameters():
            parameter.normal_()
    layer.float()
    first = getattr(layer, method)(x)
    layer(x)
    assert str(first) == str(getattr(layer, method)(x))


def test_reset_parameters_reaches_the_parameters_behind(wrapper):
    layer, x = wrapped(wrapper, seed=1), torch.randn(30, 3, dtype=torch.float64)
    torch.manual_seed(0)
    layer.reset_parameters()
    assert_close([layer(x)], [wrapped(wrapper)(x)], 1e-12)


def test_init_from_data_reaches_the_parameters_behind(wrapper):
    x = torch.randn(30, 3, dtype=torch.float64)
    placed, layer = tel.TreeEnsemble(3, 2, 2, 3, dtype=torch.float64), wrapped(wrapper)
    for each in (placed, layer):
        torch.manual_seed(1)
        each.init_from_data(x)
    for name in NAMES[:2]:
        WRAPPERS[wrapper](placed, name)
        assert_close([getattr(layer, name)], [getattr(placed, name)], 1e-12)


def test_a_checkpoint_loads_to_the_same_outputs(wrapper):
    source, target, x = (
        wrapped(wrapper, 0.3),
        wrapped(wrapper, seed=1),
        torch.randn(30, 3, dtype=torch.float64),
    )
    target.load_state_dict(source.state_dict())
    assert torch.equal(target(x), source(x))
