"""The layer's methods, where its weights are pruned or parametrized."""

import pytest
import torch
from cases import assert_close
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

import tel_triton as tel
from tel_triton.greedy import soften


def parametrize_with_no_inverse(layer, name):
    parametrize.register_parametrization(layer, name, nn.ReLU())


def prune_every_third_entry(layer, name):
    weight = getattr(layer, name)
    is_kept = torch.arange(weight.numel()).view_as(weight) % 3 > 0
    prune.custom_from_mask(layer, name, is_kept)


WRAPPERS = {
    "weight_norm": parametrizations.weight_norm,
    "hooked weight_norm": nn.utils.weight_norm,
    "no inverse": parametrize_with_no_inverse,
    "pruned": prune_every_third_entry,
}

pytestmark = [
    pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS),
    pytest.mark.filterwarnings("ignore:.*weight_norm"),
]


def plain_layer(gamma=1.0):
    return tel.TreeEnsemble(3, 2, num_trees=2, depth=3, gamma=gamma, dtype=torch.float64)


def wrapped_layer(wrap, gamma=1.0, seed=0):
    torch.manual_seed(seed)
    layer = plain_layer(gamma)
    for name in ("split_weight", "split_bias", "leaf_weight"):
        wrap(layer, name)
    return layer


def make_rows():
    return torch.randn(30, 3, dtype=torch.float64)


@pytest.mark.parametrize("make_groups", [tel.param_groups, tel.TreeEnsemble.param_groups])
def test_training_is_the_same_at_any_gamma(wrap, make_groups):
    x = make_rows()

    def output_after_training(gamma):
        layer = wrapped_layer(wrap, gamma)
        optimizer = torch.optim.Adam(make_groups(layer, 0.02), eps=1e-12)
        optimised = {parameter for group in optimizer.param_groups for parameter in group["params"]}
        assert optimised == set(layer.parameters())

        scheduler = tel.GammaScheduler(layer, gamma / 2, 3, optimizer)
        for _ in range(3):
            optimizer.zero_grad()
            # The penalty comes first, when the weights that hooks compute are stale.
            penalty = layer.routing_entropy(x)
            error = (layer(x) - x[:, :2]).square().mean()
            (penalty + error).backward()
            optimizer.step()
            scheduler.step()
        return layer(x)

    assert_close([output_after_training(1.0)], [output_after_training(0.01)], 1e-5)


@pytest.mark.parametrize("method", ["routing_entropy", "sparsity_report"])
def test_the_diagnostics_see_the_present_weights(wrap, method):
    layer = wrapped_layer(wrap)
    x = torch.randn(30, 3)
    with torch.no_grad():
        for parameter in layer.parameters():
            parameter.normal_()
    layer.float()

    measure = getattr(layer, method)
    before_forward = measure(x)
    layer(x)
    assert str(before_forward) == str(measure(x))


def test_reset_parameters_sets_the_parameters_behind_the_weights(wrap):
    layer = wrapped_layer(wrap, seed=1)
    x = make_rows()
    torch.manual_seed(0)
    layer.reset_parameters()
    expected = wrapped_layer(wrap, seed=0)
    assert_close([layer(x)], [expected(x)], 1e-12)


def test_init_from_data_gives_the_same_weights_before_and_after_wrapping(wrap):
    x = make_rows()
    placed_first = plain_layer()
    wrapped_first = wrapped_layer(wrap)
    for layer in (placed_first, wrapped_first):
        torch.manual_seed(1)
        layer.init_from_data(x)

    for name in ("split_weight", "split_bias"):
        wrap(placed_first, name)
        assert_close([getattr(wrapped_first, name)], [getattr(placed_first, name)], 1e-12)


def test_soften_gives_the_same_leaves_before_and_after_wrapping(wrap):
    softened_first = plain_layer()
    wrapped_first = plain_layer()
    for layer in (softened_first, wrapped_first):
        nn.init.constant_(layer.leaf_weight, 0.75)
    soften(softened_first, logits=True)
    for layer in (softened_first, wrapped_first):
        wrap(layer, "leaf_weight")
    soften(wrapped_first, logits=True)
    assert_close([wrapped_first.leaf_weight], [softened_first.leaf_weight], 1e-12)


def test_a_checkpoint_loads_to_the_same_outputs(wrap):
    source = wrapped_layer(wrap, gamma=0.3)
    target = wrapped_layer(wrap, seed=1)
    x = make_rows()
    target.load_state_dict(source.state_dict())
    assert torch.equal(target(x), source(x))
