"""Optimiser groups, and the splits' learning rate under a schedule of gamma."""

import copy
import io

import numpy as np
import pytest
import torch
from cases import assert_close
from torch import nn
from torch.optim import SGD, Adam, AdamW, lr_scheduler

import tel_triton as tel


def network(gamma=1.0):
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(3, 4), tel.TreeEnsemble(4, 2, 2, 2, gamma=gamma, dtype=torch.float64)
    ).double()


def rates(groups):
    pairs = [(parameter, group["lr"]) for group in groups for parameter in group["params"]]
    assert len(dict(pairs)) == len(pairs)
    return dict(pairs)


def step(model, optimizer):
    """How far a step of plain SGD on gradients of 1 moves the splits and the leaves: their rates in effect."""
    before = [weight.detach().clone() for weight in (model[1].split_weight, model[1].leaf_weight)]
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    optimizer.step()
    return [
        (old - new).mean().item()
        for old, new in zip(before, (model[1].split_weight, model[1].leaf_weight), strict=True)
    ]


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("wrap", [lambda model: model, torch.compile, nn.DataParallel])
def test_every_parameter_is_in_one_group(wrap):
    first, second, tied = (
        tel.TreeEnsemble(3, 3, gamma=gamma, bias=gamma < 1) for gamma in (0.5, 4, 4)
    )
    linear, again = nn.Linear(3, 3), nn.Linear(3, 3)
    tied.split_weight, tied.leaf_weight, again.weight = (
        second.split_weight,
        first.leaf_weight,
        linear.weight,
    )
    first.split_bias.requires_grad_(False)
    linear.bias.requires_grad_(False)
    second.scale = nn.Parameter(torch.ones(()))
    model = wrap(nn.Sequential(linear, first, nn.Sequential(second, first), tied, again))
    for split_lr, base in ((None, 0.25), (2, 2), (0, 0)):
        splits = {
            first.split_weight: base / 2,
            first.split_bias: base / 2,
            second.split_weight: base * 4,
        }
        groups = tel.param_groups(model, 0.25, split_lr=split_lr)
        assert rates(groups) == dict.fromkeys(model.parameters(), 0.25) | splits
        assert [group["weight_decay"] for group in AdamW(groups).param_groups] == [0, 0, 0]


def test_a_bare_layer_and_a_model_without_one():
    layer, linear = tel.TreeEnsemble(3, 2, gamma=0.5), nn.Linear(3, 2)
    assert rates(tel.param_groups(layer, 1)) == rates(layer.param_groups(1))
    assert rates(tel.param_groups(linear, 1)) == {linear.weight: 1, linear.bias: 1}


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, got generator"):
        tel.param_groups(network().parameters(), 0.1)
    for name in ("lr", "split_lr", "weight_decay"):
        with pytest.raises(ValueError, match=f"^{name} must be at least 0, got -1"):
            tel.param_groups(network(), **{"lr": 0.1, name: -1})


@pytest.mark.parametrize("anneals", [False, True])
@pytest.mark.parametrize("kind", [AdamW, Adam, SGD])
def test_training_with_weight_decay_is_the_same_at_any_gamma(kind, anneals):
    x, outputs = torch.randn(30, 3, dtype=torch.float64), []
    for gamma, weight_decay in ((1, 0.5), (1e-3, 0.5), (50, 0.5), (1, 0)):
        model = network(gamma)
        groups = tel.param_groups(
            model, 0.05, split_lr=0.02, weight_decay=weight_decay, adaptive=kind is not SGD
        )
        optimizer = kind(groups) if kind is SGD else kind(groups, eps=1e-30)
        scheduler = tel.GammaScheduler(model, gamma / 3 if anneals else gamma, 4, optimizer)
        for _ in range(6):
            optimizer.zero_grad()
            (model(x) - x[:, :2]).square().mean().backward()
            optimizer.step()
            scheduler.step()
        outputs.append(model(x))
    assert_close(outputs[1:3], [outputs[0]] * 2, 1e-9)
    assert not torch.allclose(outputs[3], outputs[0], rtol=1e-2)


def test_annealing_leaves_the_decay_of_a_step_alone():
    model = network(4.0)
    optimizer = AdamW(tel.param_groups(model, 0.1, weight_decay=0.5))
    tel.GammaScheduler(model, 0.01, 1, optimizer).step()
    expected = [0.95 * parameter for parameter in model.parameters()]
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    optimizer.step()
    assert_close(model.parameters(), expected, 1e-12)


def by_hand(optimizer):
    class Warmup:
        count = 0

        def step(self):
            self.count += 1
            for group in optimizer.param_groups:
                group["lr"] = 0.01 * self.count

    return Warmup()


class Plateau(lr_scheduler.ReduceLROnPlateau):
    def step(self):
        super().step(1.0)


SCHEDULES = {
    "exponential": lambda optimizer: lr_scheduler.ExponentialLR(optimizer, 0.8),
    "lambda": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step)),
    "cosine": lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 8, eta_min=0.01),
    "restarts": lambda optimizer: lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 3),
    "one cycle": lambda optimizer: lr_scheduler.OneCycleLR(
        optimizer, [0.2, 0.1], 9, cycle_momentum=False
    ),
    "sequential": lambda optimizer: lr_scheduler.SequentialLR(
        optimizer, [lr_scheduler.LinearLR(optimizer), lr_scheduler.StepLR(optimizer, 2)], [2]
    ),
    "plateau": lambda optimizer: Plateau(optimizer, patience=1),
}


class Training:
    def __init__(self, schedule, model=None, *, follows=True, gamma_first=True):
        self.model = model or network(2.0)
        self.optimizer = SGD(tel.param_groups(self.model, 0.1))
        makers = [
            lambda: tel.GammaScheduler(self.model, 2 / 2**5, 5, self.optimizer if follows else None)
        ]
        makers.insert(gamma_first, lambda: schedule(self.optimizer))
        self.schedulers = [make() for make in makers]

    def run(self, steps, order=1):
        found = []
        for _ in range(steps):
            found.append(step(self.model, self.optimizer))
            for scheduler in self.schedulers[::order]:
                scheduler.step()
        return np.array(found)

    @property
    def parts(self):
        return [self.model, self.optimizer, *self.schedulers]


def expected_rates(schedule):
    return Training(schedule, follows=False).run(8) * [
        [0.5 ** min(step, 5), 1] for step in range(8)
    ]


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("gamma_first", [True, False])
@pytest.mark.parametrize("schedule", [*SCHEDULES.values(), by_hand], ids=[*SCHEDULES, "by hand"])
def test_the_rate_follows_gamma_beside_any_schedule(schedule, gamma_first, order):
    assert Training(schedule, gamma_first=gamma_first).run(8, order) == pytest.approx(
        expected_rates(schedule)
    )


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("model_first", [True, False])
@pytest.mark.parametrize("name", SCHEDULES)
def test_a_resumed_run_goes_on_as_it_would_have(name, model_first, order):
    first = Training(SCHEDULES[name])
    first.run(3)
    states, model = through_a_file([part.state_dict() for part in first.parts]), network(2.0)
    if model_first:
        model.load_state_dict(states[0])
    resumed = Training(SCHEDULES[name], model)
    for part, state in list(zip(resumed.parts, states, strict=True))[::order]:
        part.load_state_dict(state)
    assert resumed.run(5) == pytest.approx(expected_rates(SCHEDULES[name])[3:])


def test_resuming_with_a_fresh_optimiser_or_a_copy_of_everything():
    model = network()
    scheduler = tel.GammaScheduler(model, 0.25, 2, optimizer := SGD(tel.param_groups(model, 0.1)))
    scheduler.step()
    *copies, copied_scheduler = copy.deepcopy((model, optimizer, scheduler))
    copied_scheduler.step()
    assert step(*copies) == pytest.approx([0.025, 0.1])
    fresh = SGD(tel.param_groups(model, 0.1))
    tel.GammaScheduler(model, 1, 1, fresh).load_state_dict(scheduler.state_dict())
    assert step(model, fresh) == pytest.approx([0.05, 0.1])


def by_the_user(model, lr):
    return [
        {"params": [model[1].leaf_weight], "lr": lr},
        {"params": model[1].split_parameters(), "lr": 2 * lr},
    ]


@pytest.mark.parametrize(
    ("groups", "power"),
    [
        (tel.param_groups, 1),
        (by_the_user, 1),
        (lambda model, lr: tel.param_groups(model, torch.tensor(lr)), 1),
        (lambda model, lr: model[1].param_groups(lr, adaptive=False), 2),
    ],
)
def test_a_second_schedule_takes_over_from_the_first(groups, power):
    model = network(2.0)
    optimizer = SGD(groups(model, 0.1))
    for gamma in (0.5, 0.125):
        tel.GammaScheduler(model, gamma, 1, optimizer).step()
        assert step(model, optimizer) == pytest.approx([0.1 * gamma**power, 0.1])


def test_each_layers_rate_follows_its_own_gamma():
    model = nn.Sequential(*network(), *network(100.0))
    optimizer = SGD(tel.param_groups(model, 0.1))
    tel.GammaScheduler(model, 0.01, 2, optimizer).step()
    assert step(model, optimizer)[0] == pytest.approx(0.01)
    assert step(model[2:], optimizer)[0] == pytest.approx(0.1)


def test_a_step_that_raises_does_not_scale_the_next_twice():
    model = network()
    tel.GammaScheduler(model, 0.5, 1, optimizer := SGD(tel.param_groups(model, 0.1))).step()
    with pytest.raises(ZeroDivisionError):
        optimizer.step(lambda: 1 / 0)
    assert step(model, optimizer) == pytest.approx([0.05, 0.1])


def test_an_optimiser_whose_rate_cannot_follow_is_refused():
    model = network()
    with pytest.raises(
        ValueError, match=r"mixes splits with other parameters.*tel_triton\.param_groups"
    ):
        tel.GammaScheduler(model, 0.1, 5, Adam(model.parameters()))
    with pytest.raises(ValueError, match="optimizer must hold the splits"):
        tel.GammaScheduler(model, 0.1, 5, Adam(tel.param_groups(network(), 0.1)))
    with pytest.raises(TypeError, match="optimizer must be a"):
        tel.GammaScheduler(model, 0.1, 5, tel.param_groups(model, 0.1))


def test_states_made_from_numpy_numbers_load():
    class Steps(tel.GammaScheduler):
        def get_gamma(self, base_gamma, step):
            return self.table[step] * self.options["scale"]

    model = network(np.float32(0.5))
    optimizer = AdamW(
        tel.param_groups(
            model, np.float64(0.1), split_lr=np.float32(1), weight_decay=np.float64(0.1)
        )
    )
    scheduler = Steps(model, np.float32(0.25), np.int64(2), optimizer)
    scheduler.table, scheduler.options = np.array([1.0, 0.5, 0.25]), {"scale": np.float32(0.5)}
    scheduler.step()
    step(model, optimizer)
    state, *_ = through_a_file([scheduler.state_dict(), optimizer.state_dict(), model.state_dict()])
    resumed = Steps(fresh := network(), 1, 1)
    resumed.load_state_dict(state)
    assert fresh[1].gamma == 0.25
    assert resumed.state_dict() == scheduler.state_dict()
