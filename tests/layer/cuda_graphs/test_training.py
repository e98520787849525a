"""`LazyAdam` and `GammaScheduler` under CUDA graphs: right in a replay, or refused in a capture."""

import pytest
import torch
from cases import assert_close
from torch import nn
from torch.optim import lr_scheduler

import tel_triton as tel
from tests.layer.helpers import gamma_sensitive_layer, loss_of, make_batch


class Training:
    """A layer, one batch, an optimiser and a schedule of gamma."""

    def __init__(self, device, lr, weight_decay=0.0, follows_gamma=True):
        self.layer = gamma_sensitive_layer(device)
        self.x = make_batch(device).detach()
        self.optimizer = tel.LazyAdam(tel.param_groups(self.layer, lr, weight_decay=weight_decay))
        follower = self.optimizer if follows_gamma else None
        self.gamma_scheduler = tel.GammaScheduler(self.layer, 0.5, 4, follower)

    def step(self):
        self.optimizer.zero_grad()
        loss_of(self.layer, self.x).backward()
        self.optimizer.step()

    def weights(self):
        return [parameter.detach().clone() for parameter in self.layer.parameters()]


def assert_replays_match_eager_steps(graphs, train):
    """`train(prepare)` returns weights. It must repeat `prepare(step)` in place of `step`."""

    def as_replay(step):
        graph, _ = graphs.capture(step)
        return graph.replay

    assert_close(train(as_replay), train(lambda step: step))


def assert_capture_refuses(graphs, work, message):
    """The error is caught inside the capture, so that the capture still ends in good order."""

    def attempt():
        # PyTorch warns of an empty graph.
        torch.zeros(1, device=graphs.device)
        with pytest.raises(RuntimeError, match=message):
            work()

    graphs.capture(attempt)


# What can be replayed.


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("follows_gamma", "weight_decay"), [(True, 0.0), (False, 0.5)])
def test_replayed_training_follows_both_schedulers(graphs, follows_gamma, weight_decay, dtype):
    def train(prepare):
        lr = torch.tensor(0.05, dtype=dtype, device=graphs.device)
        training = Training(graphs.device, lr, weight_decay, follows_gamma)
        rate_scheduler = lr_scheduler.ExponentialLR(training.optimizer, 0.5)
        training.step()
        step = prepare(training.step)
        for _ in range(3):
            rate_scheduler.step()
            training.gamma_scheduler.step()
            step()
        return training.weights()

    assert_replays_match_eager_steps(graphs, train)


def test_a_captured_step_follows_a_gamma_that_was_given_as_a_tensor(graphs):
    def train(prepare):
        training = Training(graphs.device, torch.tensor(0.05, device=graphs.device))
        training.step()
        training.layer.gamma = torch.tensor(1.5, device=graphs.device)
        step = prepare(training.step)
        training.layer.gamma = torch.tensor(0.75, device=graphs.device)
        step()
        return training.weights()

    assert_replays_match_eager_steps(graphs, train)


def test_a_strided_weight_is_replayed_at_any_rate(graphs):
    def train(prepare):
        weight = nn.Parameter(torch.ones(2, 3, device=graphs.device).T)
        # The gradient's zeros stand for nodes that no row reaches.
        weight.grad = torch.eye(2, 3, device=graphs.device).T
        lr = torch.tensor(0.1, device=graphs.device)
        optimizer = tel.LazyAdam([weight], lr, weight_decay=0.5)
        optimizer.step()
        step = prepare(optimizer.step)
        for rate in (0.0, 0.3):
            lr.fill_(rate)
            step()
        return [weight.detach().clone()]

    assert_replays_match_eager_steps(graphs, train)


# What is refused.


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("float rate", "a rate that no scheduler could change"),
        ("first step", "its first step"),
        ("sparse gradient", "sparse gradients"),
        ("earlier sparse gradient", "sparse gradients"),
        ("cycled betas", "cycle_momentum=False"),
        ("cast", "after loading, moving or casting"),
    ],
)
def test_lazy_adam_refuses_what_a_replay_would_get_wrong(graphs, fault, message):
    weight = nn.Parameter(torch.ones(4, 3, device=graphs.device))
    lr = 0.1 if fault == "float rate" else torch.tensor(0.1, device=graphs.device)
    optimizer = tel.LazyAdam([weight], lr)

    def set_gradient(is_sparse):
        gradient = torch.ones_like(weight)
        weight.grad = gradient.to_sparse(1) if is_sparse else gradient

    if fault != "first step":
        set_gradient(is_sparse=fault == "earlier sparse gradient")
        optimizer.step()
    if fault == "cast":
        weight.grad = None
        weight.data = weight.data.double()
    if fault == "cycled betas":
        lr_scheduler.OneCycleLR(optimizer, 0.1, 10)

    set_gradient(is_sparse=fault == "sparse gradient")
    assert_capture_refuses(graphs, optimizer.step, f"cannot capture LazyAdam with .*{message}")


@pytest.mark.parametrize("fault", [{"lr": 0.05}, {"weight_decay": 0.1}], ids=str)
def test_a_rate_that_could_not_follow_gamma_is_refused_and_none_is_scaled(graphs, fault):
    model = nn.ModuleList([gamma_sensitive_layer(graphs.device) for _ in range(2)])
    lr = torch.tensor(0.05, device=graphs.device)
    optimizer = torch.optim.Adam(tel.param_groups(model, lr), fused=True)
    sound_group, faulty_group = optimizer.param_groups[:2]
    faulty_group.update(fault)
    tel.GammaScheduler(model, 0.5, 4, optimizer)

    sound_rate = sound_group["lr"]
    assert_capture_refuses(graphs, optimizer.step, "the splits' rate can follow gamma only if")
    assert sound_group["lr"] is sound_rate


def test_a_gamma_scheduler_refuses_to_step_in_a_capture(graphs):
    scheduler = tel.GammaScheduler(gamma_sensitive_layer(graphs.device), 0.5, 4)
    assert_capture_refuses(graphs, scheduler.step, "outside the CUDA graph")
    assert scheduler.last_step == 0
