"""`LazyAdam` under CUDA graphs, with weights that it updates in a copy, and with tensor options."""

import pytest
import torch
from torch import nn

import tel_triton as tel
from tests.layer.cuda_graphs.test_training import assert_capture_refuses


def test_a_float16_weight_is_replayed_in_steps_of_the_rate(graphs):
    weight = nn.Parameter(torch.zeros(4, 3, dtype=torch.float16, device=graphs.device))
    weight.grad = torch.full_like(weight, 1e-4)
    lr = torch.tensor(0.25, device=graphs.device)
    optimizer = tel.LazyAdam([{"params": [weight], "maximize": True}], lr)
    optimizer.step()

    graph, _ = graphs.capture(optimizer.step)
    lr.fill_(0.5)
    graph.replay()
    graph.replay()
    torch.testing.assert_close(weight.detach(), torch.full_like(weight, 0.25 + 0.5 + 0.5))


@pytest.mark.parametrize("name", ["betas", "eps", "weight_decay"])
def test_a_tensor_that_no_replay_would_read_is_refused(graphs, name):
    weight = nn.Parameter(torch.ones(4, 3, device=graphs.device))
    weight.grad = torch.ones_like(weight)
    number = torch.tensor(0.5)
    options = {name: (number, number) if name == "betas" else number}
    optimizer = tel.LazyAdam([weight], torch.tensor(0.1, device=graphs.device), **options)
    optimizer.step()
    assert_capture_refuses(graphs, optimizer.step, "a tensor for betas, eps or weight_decay")
