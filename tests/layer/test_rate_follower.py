"""The splits' learning rate follows gamma, once a `GammaScheduler` is given the optimiser."""

import copy

import numpy as np
import pytest
import torch
from cases import assert_close
from torch import nn
from torch.optim import SGD, Adam, AdamW, lr_scheduler

import tel_triton as tel
from tests.layer.helpers import network, through_a_file


def rates_of_a_step(model, optimizer):
    """Take a step of plain SGD on gradients of 1, and return how far [splits, leaves] moved."""
    layer = model[1]
    splits_before = layer.split_weight.detach().clone()
    leaves_before = layer.leaf_weight.detach().clone()
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    optimizer.step()
    split_rate = (splits_before - layer.split_weight).mean().item()
    leaf_rate = (leaves_before - layer.leaf_weight).mean().item()
    return [split_rate, leaf_rate]


def test_each_layers_rate_follows_its_own_gamma():
    first = network(gamma=1.0)
    second = network(gamma=100.0)
    model = nn.Sequential(first, second)
    optimizer = SGD(tel.param_groups(model, 0.1))
    # Halfway through, the gammas are 0.1 and 1.
    tel.GammaScheduler(model, 0.01, 2, optimizer).step()
    assert rates_of_a_step(first, optimizer)[0] == pytest.approx(0.01)
    assert rates_of_a_step(second, optimizer)[0] == pytest.approx(0.1)


def test_annealing_does_not_change_how_much_a_step_decays_the_weights():
    model = network(4.0)
    optimizer = AdamW(tel.param_groups(model, 0.1, weight_decay=0.5))
    tel.GammaScheduler(model, 0.01, 1, optimizer).step()
    expected = [0.95 * parameter for parameter in model.parameters()]
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    optimizer.step()
    assert_close(model.parameters(), expected, 1e-12)


def groups_made_by_hand(model, lr):
    """For a layer whose gamma is 2."""
    return [
        {"params": [model[1].leaf_weight], "lr": lr},
        {"params": model[1].split_parameters(), "lr": 2 * lr},
    ]


def groups_with_a_tensor_rate(model, lr):
    return tel.param_groups(model, torch.tensor(lr))


def groups_for_plain_sgd(model, lr):
    return model[1].param_groups(lr, adaptive=False)


@pytest.mark.parametrize(
    ("make_groups", "power"),
    [
        (tel.param_groups, 1),
        (groups_made_by_hand, 1),
        (groups_with_a_tensor_rate, 1),
        (groups_for_plain_sgd, 2),
    ],
)
def test_a_second_schedule_takes_over_from_the_first(make_groups, power):
    model = network(2.0)
    optimizer = SGD(make_groups(model, 0.1))
    for gamma in (0.5, 0.125):
        tel.GammaScheduler(model, gamma, 1, optimizer).step()
        assert rates_of_a_step(model, optimizer) == pytest.approx([0.1 * gamma**power, 0.1])


def test_a_step_that_raises_does_not_scale_the_next_twice():
    model = network()
    optimizer = SGD(tel.param_groups(model, 0.1))
    tel.GammaScheduler(model, 0.5, 1, optimizer).step()
    with pytest.raises(ZeroDivisionError):
        optimizer.step(lambda: 1 / 0)
    assert rates_of_a_step(model, optimizer) == pytest.approx([0.05, 0.1])


def test_an_optimiser_whose_rate_cannot_follow_is_refused():
    model = network()

    with_one_group = Adam(model.parameters())
    message = r"mixes splits with other parameters.*tel_triton\.param_groups"
    with pytest.raises(ValueError, match=message):
        tel.GammaScheduler(model, 0.1, 5, with_one_group)

    of_another_model = Adam(tel.param_groups(network(), 0.1))
    with pytest.raises(ValueError, match="optimizer must hold the splits"):
        tel.GammaScheduler(model, 0.1, 5, of_another_model)

    not_an_optimiser = tel.param_groups(model, 0.1)
    with pytest.raises(TypeError, match="optimizer must be a"):
        tel.GammaScheduler(model, 0.1, 5, not_an_optimiser)


def test_the_rate_follows_in_a_deep_copy_and_in_a_fresh_optimiser():
    model = network()
    optimizer = SGD(tel.param_groups(model, 0.1))
    scheduler = tel.GammaScheduler(model, 0.25, 2, optimizer)
    scheduler.step()

    model_copy, optimizer_copy, scheduler_copy = copy.deepcopy((model, optimizer, scheduler))
    scheduler_copy.step()
    assert rates_of_a_step(model_copy, optimizer_copy) == pytest.approx([0.025, 0.1])

    fresh_optimizer = SGD(tel.param_groups(model, 0.1))
    tel.GammaScheduler(model, 1, 1, fresh_optimizer).load_state_dict(scheduler.state_dict())
    assert rates_of_a_step(model, fresh_optimizer) == pytest.approx([0.05, 0.1])


def test_a_state_taken_during_a_step_or_after_a_failed_one_has_unscaled_rates():
    model = network()
    optimizer = SGD(tel.param_groups(model, 0.1, weight_decay=0.5))
    tel.GammaScheduler(model, 0.5, 1, optimizer).step()
    expected = optimizer.state_dict()["param_groups"]

    def save_and_fail():
        assert optimizer.state_dict()["param_groups"] == expected
        # Saving has not undone the scaling of the step that is under way.
        assert optimizer.param_groups[0]["lr"] == 0.05
        raise InterruptedError

    with pytest.raises(InterruptedError):
        optimizer.step(save_and_fail)
    assert optimizer.state_dict()["param_groups"] == expected


def test_the_rate_follows_when_the_parameters_are_replaced():
    """Accelerate does this to the model and the optimiser, when it shards them."""
    model = network()
    optimizer = SGD(tel.param_groups(model, 0.1))
    scheduler = tel.GammaScheduler(model, 0.5, 1, optimizer)

    old_parameters = list(model.parameters())
    model.load_state_dict(model.state_dict(), assign=True)
    replacements = dict(zip(old_parameters, model.parameters(), strict=True))
    for group in optimizer.param_groups:
        group["params"] = [replacements[parameter] for parameter in group["params"]]

    scheduler.step()
    assert rates_of_a_step(model, optimizer) == pytest.approx([0.05, 0.1])


def test_a_group_that_is_added_later_follows_or_is_refused():
    model = nn.Sequential(network(), network(), network())
    optimizer = SGD(tel.param_groups(model[0], 0.1))
    scheduler = tel.GammaScheduler(model, 0.25, 2, optimizer)
    for group in tel.param_groups(model[1], 0.1):
        optimizer.add_param_group(group)
    scheduler.step()
    assert rates_of_a_step(model[1], optimizer) == pytest.approx([0.05, 0.1])

    optimizer.add_param_group({"params": model[2][1].parameters()})
    with pytest.raises(ValueError, match="mixes splits with other parameters"):
        optimizer.step()


def test_a_group_follows_the_layer_in_it_that_is_not_frozen():
    frozen = network().requires_grad_(False)
    trained = network()
    splits = frozen[1].split_parameters() + trained[1].split_parameters()
    optimizer = SGD([{"params": splits}, {"params": [trained[1].leaf_weight]}], lr=0.1)
    scheduler = tel.GammaScheduler(nn.Sequential(frozen, trained), 0.25, 2, optimizer)
    scheduler.step()
    assert rates_of_a_step(trained, optimizer) == pytest.approx([0.05, 0.1])
    assert copy.deepcopy(scheduler).get_last_gamma() == [1, 0.5]


# Beside a learning-rate scheduler. Some of these multiply the rate, and others overwrite it.


class HandWrittenWarmup:
    def __init__(self, optimizer):
        self.optimizer = optimizer
        self.steps = 0

    def step(self):
        self.steps += 1
        for group in self.optimizer.param_groups:
            group["lr"] = 0.01 * self.steps


class EndlessPlateau(lr_scheduler.ReduceLROnPlateau):
    def step(self):
        super().step(metrics=1.0)


def one_cycle(optimizer):
    return lr_scheduler.OneCycleLR(optimizer, [0.2, 0.1], 9, cycle_momentum=False)


def warmup_then_steps(optimizer):
    phases = [lr_scheduler.LinearLR(optimizer), lr_scheduler.StepLR(optimizer, 2)]
    return lr_scheduler.SequentialLR(optimizer, phases, milestones=[2])


RESUMABLE_SCHEDULERS = {
    "exponential": lambda optimizer: lr_scheduler.ExponentialLR(optimizer, 0.8),
    "lambda": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step)),
    "cosine": lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 8, eta_min=0.01),
    "restarts": lambda optimizer: lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 3),
    "one cycle": one_cycle,
    "sequential": warmup_then_steps,
    "plateau": lambda optimizer: EndlessPlateau(optimizer, patience=1),
}
RATE_SCHEDULERS = RESUMABLE_SCHEDULERS | {"by hand": HandWrittenWarmup}

INITIAL_GAMMA = 2.0
HALVINGS = 5
STEPS = 8


class Training:
    """SGD under a learning-rate scheduler, while gamma halves at each of the first steps."""

    def __init__(self, name, model, *, follows_gamma=True, gamma_is_first=True):
        self.model = model
        self.optimizer = SGD(tel.param_groups(model, 0.1))
        follower = self.optimizer if follows_gamma else None

        def gamma_scheduler():
            return tel.GammaScheduler(model, INITIAL_GAMMA / 2**HALVINGS, HALVINGS, follower)

        def rate_scheduler():
            return RATE_SCHEDULERS[name](self.optimizer)

        if gamma_is_first:
            self.schedulers = [gamma_scheduler(), rate_scheduler()]
        else:
            self.schedulers = [rate_scheduler(), gamma_scheduler()]
        self.parts = [self.model, self.optimizer, *self.schedulers]

    def run(self, steps, steps_in_reverse=False):
        """The rates of the splits and of the leaves, [steps, 2]."""
        schedulers = self.schedulers[::-1] if steps_in_reverse else self.schedulers
        rates = []
        for _ in range(steps):
            rates.append(rates_of_a_step(self.model, self.optimizer))
            for scheduler in schedulers:
                scheduler.step()
        return np.array(rates)


def expected_rates(name):
    """The learning-rate scheduler's own rates, with the splits' scaled as gamma is."""
    rates = Training(name, network(INITIAL_GAMMA), follows_gamma=False).run(STEPS)
    halvings_so_far = np.arange(STEPS).clip(max=HALVINGS)
    rates[:, 0] *= 0.5**halvings_so_far
    return rates


@pytest.mark.parametrize("steps_in_reverse", [False, True])
@pytest.mark.parametrize("gamma_is_first", [True, False])
@pytest.mark.parametrize("name", RATE_SCHEDULERS)
def test_the_rate_follows_gamma_beside_any_scheduler(name, gamma_is_first, steps_in_reverse):
    training = Training(name, network(INITIAL_GAMMA), gamma_is_first=gamma_is_first)
    assert training.run(STEPS, steps_in_reverse) == pytest.approx(expected_rates(name))


@pytest.mark.parametrize("loads_in_reverse", [False, True])
@pytest.mark.parametrize("model_loads_early", [True, False])
@pytest.mark.parametrize("name", RESUMABLE_SCHEDULERS)
def test_a_resumed_run_goes_on_as_it_would_have(name, model_loads_early, loads_in_reverse):
    steps_before = 3
    first = Training(name, network(INITIAL_GAMMA))
    first.run(steps_before)
    states = through_a_file([part.state_dict() for part in first.parts])

    model = network(INITIAL_GAMMA)
    if model_loads_early:
        # The new optimiser is then built for the annealed gamma.
        model.load_state_dict(states[0])
    resumed = Training(name, model)
    loads = list(zip(resumed.parts, states, strict=True))
    if loads_in_reverse:
        loads.reverse()
    for part, state in loads:
        part.load_state_dict(state)

    assert resumed.run(STEPS - steps_before) == pytest.approx(expected_rates(name)[steps_before:])
