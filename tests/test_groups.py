"""`param_groups`, which scales the splits' learning rate and weight decay by gamma."""

import pytest
import torch
from cases import assert_close
from torch import nn
from torch.optim import SGD, Adam, AdamW, lr_scheduler, swa_utils

import tel_triton as tel
from tests.layer.helpers import network


def rate_of_each_parameter(groups):
    rates = {}
    for group in groups:
        for parameter in group["params"]:
            assert parameter not in rates
            rates[parameter] = group["lr"]
    return rates


@pytest.mark.parametrize(
    "wrap", [lambda model: model, torch.compile, nn.DataParallel], ids=["plain", "compiled", "dp"]
)
@pytest.mark.parametrize(("split_lr", "rate_at_gamma_1"), [(None, 0.25), (2, 2), (0, 0)])
def test_every_parameter_is_in_one_group(wrap, split_lr, rate_at_gamma_1):
    # The model has shared parameters, frozen ones, one added to a layer, and a layer used twice.
    first = tel.TreeEnsemble(3, 3, gamma=0.5)
    second = tel.TreeEnsemble(3, 3, gamma=4, bias=False)
    tied = tel.TreeEnsemble(3, 3, gamma=4, bias=False)
    tied.split_weight = second.split_weight
    tied.leaf_weight = first.leaf_weight
    linear = nn.Linear(3, 3)
    tied_linear = nn.Linear(3, 3)
    tied_linear.weight = linear.weight
    first.split_bias.requires_grad_(False)
    linear.bias.requires_grad_(False)
    second.scale = nn.Parameter(torch.ones(()))
    model = wrap(nn.Sequential(linear, first, nn.Sequential(second, first), tied, tied_linear))

    expected = dict.fromkeys(model.parameters(), 0.25)
    expected[first.split_weight] = rate_at_gamma_1 * 0.5
    expected[first.split_bias] = rate_at_gamma_1 * 0.5
    expected[second.split_weight] = rate_at_gamma_1 * 4

    groups = tel.param_groups(model, 0.25, split_lr=split_lr)
    assert rate_of_each_parameter(groups) == expected
    # The groups override AdamW's default, which is not 0.
    assert [group["weight_decay"] for group in AdamW(groups).param_groups] == [0, 0, 0]


def test_a_bare_layer_gets_the_rates_of_its_own_method():
    layer = tel.TreeEnsemble(3, 2, gamma=0.5)
    expected = rate_of_each_parameter(layer.param_groups(1))
    assert rate_of_each_parameter(tel.param_groups(layer, 1)) == expected


def test_a_model_without_a_layer_gets_the_plain_rate():
    linear = nn.Linear(3, 2)
    assert rate_of_each_parameter(tel.param_groups(linear, 1)) == {linear.weight: 1, linear.bias: 1}


def one_cycle(optimizer, rates):
    return lr_scheduler.OneCycleLR(optimizer, rates, total_steps=10)


def cyclic(optimizer, rates):
    return lr_scheduler.CyclicLR(optimizer, [rate / 10 for rate in rates], rates, step_size_up=2)


def averaging(optimizer, rates):
    return swa_utils.SWALR(optimizer, [rate / 10 for rate in rates], anneal_epochs=3)


@pytest.mark.parametrize("make_scheduler", [one_cycle, cyclic, averaging])
def test_a_scheduler_that_is_given_each_groups_rate_keeps_the_splits_factor(make_scheduler):
    optimizer = Adam(tel.param_groups(network(gamma=0.01), 0.1))
    scheduler = make_scheduler(optimizer, [group["lr"] for group in optimizer.param_groups])
    for _ in range(8):
        optimizer.step()
        scheduler.step()
        split_rate, other_rate = scheduler.get_last_lr()
        assert split_rate == pytest.approx(0.01 * other_rate)


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, got generator"):
        tel.param_groups(network().parameters(), 0.1)
    for name in ("lr", "split_lr", "weight_decay"):
        options = {"lr": 0.1, name: -1}
        with pytest.raises(ValueError, match=f"^{name} must be at least 0, got -1"):
            tel.param_groups(network(), **options)


@pytest.mark.parametrize("anneals", [False, True])
@pytest.mark.parametrize("optimizer_class", [AdamW, Adam, SGD])
def test_training_with_weight_decay_is_the_same_at_any_gamma(optimizer_class, anneals):
    x = torch.randn(30, 3, dtype=torch.float64)
    adaptive = optimizer_class is not SGD
    options = {"eps": 1e-30} if adaptive else {}

    def output_after_training(gamma, weight_decay):
        model = network(gamma)
        groups = tel.param_groups(
            model, 0.05, split_lr=0.02, weight_decay=weight_decay, adaptive=adaptive
        )
        optimizer = optimizer_class(groups, **options)
        final_gamma = gamma / 3 if anneals else gamma
        scheduler = tel.GammaScheduler(model, final_gamma, 4, optimizer)
        for _ in range(6):
            optimizer.zero_grad()
            (model(x) - x[:, :2]).square().mean().backward()
            optimizer.step()
            scheduler.step()
        return model(x)

    expected = output_after_training(gamma=1, weight_decay=0.5)
    for gamma in (1e-3, 50):
        assert_close([output_after_training(gamma, weight_decay=0.5)], [expected], 1e-9)
    without_decay = output_after_training(gamma=1, weight_decay=0)
    assert not torch.allclose(without_decay, expected, rtol=1e-2)
