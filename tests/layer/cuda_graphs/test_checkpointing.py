"""Under CUDA graphs, a checkpointed pass is still recomputed with the gamma that it had."""

from functools import partial

import pytest
import torch
from cases import assert_close
from torch.utils.checkpoint import checkpoint

from tel_triton._layer import gamma_history
from tests.layer.helpers import (
    each_checkpoint_kind,
    gamma_sensitive_layer,
    gradient_at,
    loss_of,
    make_batch,
)

pytestmark = each_checkpoint_kind


class Identity(torch.autograd.Function):
    """Like a model's own autograd Functions, this uses a node's number even with gradients off."""

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient


def checkpointed_loss(layer, reentrant):
    """The loss as a function of x, checkpointed and warmed up."""

    def loss(x):
        return loss_of(layer, Identity.apply(x))

    # A capture cannot read the random generator's state.
    forward = partial(checkpoint, loss, use_reentrant=reentrant, preserve_rng_state=False)
    forward(make_batch(layer.leaf_weight.device)).backward()
    return forward


def test_a_backward_graph_recomputes_with_the_gamma_of_its_forward_graph(graphs, reentrant):
    layer = gamma_sensitive_layer(graphs.device)
    forward = checkpointed_loss(layer, reentrant)
    x = make_batch(graphs.device)

    forward_graph, loss = graphs.capture(partial(forward, x))
    # Neither a change nor a call between the two captures may affect them.
    layer.gamma = 5.0
    with torch.no_grad():
        layer(x)
    backward_graph, _ = graphs.capture(loss.backward)

    for gamma in (0.7, 1.3):
        layer.gamma = gamma
        forward_graph.replay()
        layer.gamma = 9.0
        backward_graph.replay()
        assert_close([x.grad], [gradient_at(gamma, x)])


def test_batches_in_graphs_of_their_own_keep_their_gammas(graphs, reentrant):
    layer = gamma_sensitive_layer(graphs.device)
    forward = checkpointed_loss(layer, reentrant)
    gammas = (0.7, 1.3, 3.0)
    batches = [make_batch(graphs.device) for _ in gammas]
    forwards = [graphs.capture(partial(forward, x)) for x in batches]
    backwards = [graphs.capture(loss.backward) for _, loss in forwards]

    for gamma, (graph, _) in zip(gammas, forwards, strict=True):
        layer.gamma = gamma
        graph.replay()
    for graph, _ in backwards:
        graph.replay()

    for gamma, x in zip(gammas, batches, strict=True):
        assert_close([x.grad], [gradient_at(gamma, x)])


def test_a_replay_that_sets_gamma_between_an_eager_forward_and_its_backward(graphs, reentrant):
    layer = gamma_sensitive_layer(graphs.device)
    forward = checkpointed_loss(layer, reentrant)

    def halve_gamma():
        layer.gamma = layer.gamma_value / 2

    halving_graph, _ = graphs.capture(halve_gamma)
    for gamma in (2.0, 1.0):
        x = make_batch(graphs.device)
        loss = forward(x)
        halving_graph.replay()
        loss.backward()
        assert_close([x.grad], [gradient_at(gamma, x)])
    assert layer.gamma == 0.5


def test_a_pass_whose_snapshot_is_forgotten_is_refused(graphs, reentrant, monkeypatch):
    monkeypatch.setattr(gamma_history, "MAX_CHANGES", 3)
    layer = gamma_sensitive_layer(graphs.device)
    forward = checkpointed_loss(layer, reentrant)

    def set_gamma():
        layer.gamma = 1.0

    # Once a change has been captured, eager calls take snapshots.
    graphs.capture(set_gamma)
    losses = [forward(make_batch(graphs.device)) for _ in range(5)]

    losses[2].backward()
    for loss in losses[:2]:
        with pytest.raises(RuntimeError, match="at most 3 calls of the layer apart"):
            loss.backward()
