"""`GammaScheduler`'s curve and state. layer/test_rate_follower.py tests its effect on the rate."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.optim import SGD, lr_scheduler

import tel_triton as tel
from tests.layer.helpers import network, through_a_file

# PyTorch's schedulers warn, since these tests step them without the optimiser.
pytestmark = pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step")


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


def test_the_schedule_goes_to_an_absolute_step_and_leaves_the_rates():
    model = network()
    optimizer = SGD(tel.param_groups(model, 0.1))
    scheduler = tel.GammaScheduler(model, 2**-8, 8, optimizer)
    lr_scheduler.ExponentialLR(optimizer, 0.5).step()
    for step, halvings in [(5, 5), (np.int64(2), 2), (None, 3), (0, 0), (99, 8)]:
        scheduler.step(step)
        assert model[1].gamma == pytest.approx(2**-halvings)
        assert scheduler.get_last_lr() == [0.05, 0.05]

    for step in (-1, 0.5):
        with pytest.raises(ValueError, match="epoch must be a number of steps"):
            scheduler.step(step)
    assert scheduler.last_step == 99


def test_a_fresh_state_has_only_the_keys_that_stored_ones_have():
    """torch.distributed.checkpoint refuses a checkpoint that lacks any of them."""
    model, layers = two_layers()
    layers[0].requires_grad_(False)
    optimizer = SGD(tel.param_groups(model, 0.1))
    optimizer_state = optimizer.state_dict()
    scheduler = tel.GammaScheduler(model, 0.1, 5, optimizer)
    assert set(scheduler.state_dict()) == {"final_gamma", "total_steps", "last_step", "base_gammas"}
    assert optimizer.state_dict() == optimizer_state


# Frozen layers.


@pytest.mark.parametrize("has_optimizer", [False, True])
def test_a_frozen_copy_keeps_its_gamma_until_it_is_unfrozen(has_optimizer):
    head = tel.TreeEnsemble(3, 2)
    teacher = copy.deepcopy(head).requires_grad_(False)
    model = nn.ModuleList([teacher, head])
    optimizer = SGD(tel.param_groups(model, 0.1)) if has_optimizer else None
    scheduler = tel.GammaScheduler(model, 1 / 16, 4, optimizer)

    scheduler.step()
    assert [teacher.gamma, head.gamma] == scheduler.get_last_gamma() == [1, 0.5]
    teacher.requires_grad_(True)
    head.requires_grad_(False)
    scheduler.step()
    assert [teacher.gamma, head.gamma] == scheduler.get_last_gamma() == [0.25, 0.5]


@pytest.mark.parametrize("is_pruned", [False, True])
@pytest.mark.parametrize(
    ("trained", "gamma"), [("leaf_weight", 1), ("split_bias", 0.5), ("split_weight", 0.5)]
)
def test_a_layer_is_frozen_when_no_parameter_of_its_splits_is_trained(trained, gamma, is_pruned):
    layer = tel.TreeEnsemble(3, 2).requires_grad_(False)
    parameter = getattr(layer, trained)
    if is_pruned:
        prune.identity(layer, "split_weight")
    parameter.requires_grad_(True)
    tel.GammaScheduler(layer, 0.5, 1).step()
    assert layer.gamma == gamma


@pytest.mark.parametrize("is_frozen_on_loading", [False, True])
def test_a_layer_that_was_frozen_midway_resumes_with_its_own_gamma(is_frozen_on_loading):
    model = network()
    scheduler = tel.GammaScheduler(model, 1 / 16, 4)
    scheduler.step()
    model.requires_grad_(False)
    scheduler.step()

    fresh_model = network().requires_grad_(not is_frozen_on_loading)
    resumed = tel.GammaScheduler(fresh_model, 1 / 16, 4)
    fresh_model.load_state_dict(model.state_dict())
    resumed.load_state_dict(through_a_file(scheduler.state_dict()))
    assert fresh_model[1].gamma == 0.5


# Inside PyTorch's schedulers. ExponentialLR halves a rate wherever GammaScheduler halves gamma.


def chained(optimizer, halving):
    return lr_scheduler.ChainedScheduler([halving(), lr_scheduler.ConstantLR(optimizer, 1.0)])


def after_a_pause(optimizer, halving):
    phases = [lr_scheduler.ConstantLR(optimizer, 1.0), halving()]
    return lr_scheduler.SequentialLR(optimizer, phases, milestones=[3])


def twice(optimizer, halving):
    return lr_scheduler.SequentialLR(optimizer, [halving(), halving()], milestones=[3])


@pytest.mark.parametrize("resumes", [False, True])
@pytest.mark.parametrize("combine", [chained, after_a_pause, twice])
def test_gamma_moves_as_the_rate_of_exponential_lr_does(combine, resumes):
    def new_training():
        model = network()
        optimizer = SGD(tel.param_groups(model, 0.1))
        scheduler = combine(optimizer, lambda: tel.GammaScheduler(model, 2**-8, 8, optimizer))
        return model, optimizer, scheduler

    plain_optimizer = SGD(network().parameters(), lr=1.0)
    plain = combine(plain_optimizer, lambda: lr_scheduler.ExponentialLR(plain_optimizer, 0.5))
    training = new_training()
    for _ in range(7):
        if resumes:
            states = through_a_file([part.state_dict() for part in training])
            training = new_training()
            for part, state in zip(training, states, strict=True):
                part.load_state_dict(state)
        model, _, scheduler = training
        assert model[1].gamma == pytest.approx(plain.get_last_lr()[0])
        assert scheduler.get_last_lr() == [0.1, 0.1]
        scheduler.step()
        plain.step()


def test_a_warmup_that_hands_over_reaches_the_full_rate():
    model = network(2.0)
    optimizer = SGD(tel.param_groups(model, 0.1))
    warmup = lr_scheduler.ConstantLR(optimizer, 0.01, total_iters=2)
    annealing = tel.GammaScheduler(model, 1, 1, optimizer)
    scheduler = lr_scheduler.SequentialLR(optimizer, [warmup, annealing], milestones=[2])
    for _ in range(3):
        scheduler.step()
    assert scheduler.get_last_lr() == [0.2, 0.1]
    assert model[1].gamma == 1


def test_a_layer_with_a_target_keeps_its_gamma_and_its_rate():
    model, (scheduled, steered) = two_layers()
    steered.target_leaves = 2
    optimizer = SGD(tel.param_groups(model, lr=0.01))
    scheduler = tel.GammaScheduler(model, 0.01, total_steps=2, optimizer=optimizer)
    rates = []
    optimizer.register_step_pre_hook(
        lambda *_: rates.extend(group["lr"] for group in optimizer.param_groups)
    )

    model(torch.randn(50, 3))
    gamma = steered.gamma
    scheduler.step()
    # Loading sets the steered gamma, which the rate must not follow either.
    model.load_state_dict(model.state_dict())
    scheduler.load_state_dict(scheduler.state_dict())
    optimizer.step()

    assert steered.gamma == gamma < 100
    assert scheduler.get_last_gamma() == pytest.approx([0.1, gamma])
    assert rates == pytest.approx([0.001, 1, 0.01])

    scheduled.target_leaves = 2
    with pytest.raises(ValueError, match="every TreeEnsemble in the model has target_leaves"):
        scheduler.step()
    with pytest.raises(ValueError, match="every TreeEnsemble in the model has target_leaves"):
        tel.GammaScheduler(model, 0.01, total_steps=2)
