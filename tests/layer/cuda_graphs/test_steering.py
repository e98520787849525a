"""A graph's replays steer gamma as eager steps do."""

from functools import partial

import pytest
import torch
from cases import assert_close
from torch.utils.checkpoint import checkpoint

from tests.layer.helpers import loss_of, make_batch, steered_layer


def loss_of_two_calls(layer, x):
    return loss_of(layer, layer(x))


def assert_same_step(layer, x, eager):
    """Take the step with the eager layer that the other has just taken, and compare."""
    eager_x = x.detach().requires_grad_()
    loss_of_two_calls(eager, eager_x).backward()
    assert_close([x.grad, layer.gamma_value], [eager_x.grad, eager.gamma_value])


def warmed_up(forward, layer):
    forward(make_batch(layer.leaf_weight.device)).backward()
    layer.zero_grad()
    layer.gamma = 2.0


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_forward_and_backward_graphs(graphs, reentrant):
    layer = steered_layer(graphs.device)
    eager = steered_layer(graphs.device)
    forward = partial(loss_of_two_calls, layer)
    if reentrant is not None:
        forward = partial(checkpoint, forward, use_reentrant=reentrant, preserve_rng_state=False)
    warmed_up(forward, layer)

    x = make_batch(graphs.device)
    forward_graph, loss = graphs.capture(partial(forward, x))
    backward_graph, _ = graphs.capture(loss.backward)
    assert layer.gamma == 2

    for _ in range(3):
        x.data.normal_()
        forward_graph.replay()
        backward_graph.replay()
        assert_same_step(layer, x, eager)
    assert layer.gamma < 1.5


@pytest.mark.gpu
def test_reduce_overhead(fresh_compiler):
    layer = steered_layer("cuda")
    eager = steered_layer("cuda")
    warmed_up(partial(loss_of_two_calls, layer), layer)

    @torch.compile(mode="reduce-overhead", fullgraph=True)
    def forward(x):
        return loss_of_two_calls(layer, x)

    for _ in range(5):
        torch.compiler.cudagraph_mark_step_begin()
        x = make_batch("cuda")
        forward(x).backward()
        assert_same_step(layer, x, eager)
        layer.zero_grad()


@pytest.mark.gpu
def test_an_eager_step_never_waits_for_the_gpu():
    layer = steered_layer("cuda")
    warmed_up(partial(loss_of, layer), layer)
    x = make_batch("cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss_of(layer, x).backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert layer.gamma < 2
