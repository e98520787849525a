"""Gamma under `torch.compile(mode="reduce-overhead")`, which makes CUDA graphs of its own."""

import pytest
import torch
from cases import assert_close
from torch.utils.checkpoint import checkpoint

from tel_triton._layer.gamma_history import change_gamma
from tests.layer.helpers import gamma_sensitive_layer, gradient_at, loss_of, make_batch

pytestmark = pytest.mark.usefixtures("fresh_compiler")

# One for each step: a warm-up, a capture, and then replays.
GAMMAS = (0.75, 1.25, 3.0, 1.5, 0.5)


def test_the_operators_of_the_history_are_tagged_to_stay_out_of_cuda_graphs():
    layer = gamma_sensitive_layer("cpu")
    stays_out = {}

    def note_operators(graph_module, _inputs):
        for node in graph_module.graph.nodes:
            if "tel_triton" in str(node.target):
                overload = getattr(node.target, "default", node.target)
                stays_out[overload.name()] = torch.Tag.cudagraph_unsafe in overload.tags
        return graph_module

    @torch.compile(backend=note_operators, fullgraph=True)
    def step(x, gamma):
        layer.gamma = gamma
        return layer(x)

    step(make_batch("cpu"), torch.tensor(0.5))
    assert stays_out == {
        "tel_triton::record_change": True,
        "tel_triton::gamma_in_force": True,
        "tel_triton::forward_with_memo": False,
    }


def test_the_gamma_that_a_layer_keeps_is_made_outside_cuda_graphs():
    producers = []

    def note_producer(graph_module, _inputs):
        (result,) = graph_module.graph.output_node().args[0]
        producers.append(str(result.target))
        return graph_module

    compiled = torch.compile(change_gamma, backend=note_producer, fullgraph=True)
    kept = compiled(torch.ones((), dtype=torch.float64), torch.tensor(0.5))
    assert kept == 0.5
    assert producers == ["tel_triton.record_change"]


def warmed_up_layer():
    """The first call checks the kernels' results, which a capture cannot do."""
    layer = gamma_sensitive_layer("cuda")
    loss_of(layer, make_batch("cuda")).backward()
    layer.zero_grad()
    return layer


@pytest.mark.gpu
def test_gamma_set_in_compiled_code():
    layer = warmed_up_layer()

    @torch.compile(mode="reduce-overhead", fullgraph=True)
    def forward(x, gamma):
        layer.gamma = gamma
        return loss_of(layer, x)

    for gamma in GAMMAS:
        torch.compiler.cudagraph_mark_step_begin()
        x = make_batch("cuda")
        loss = forward(x, torch.tensor(gamma, device="cuda"))
        assert_close(torch.autograd.grad(loss, x), [gradient_at(gamma, x)])

    # The next step of any compiled code takes back the memory pool, and with it every tensor that a
    # graph returned.
    torch.compiler.cudagraph_mark_step_begin()
    unrelated = torch.compile(lambda x: x.sin(), mode="reduce-overhead")
    unrelated(torch.ones(8, device="cuda"))
    assert layer.gamma == GAMMAS[-1]
    assert float(layer.given_gamma) == GAMMAS[-1]


@pytest.mark.gpu
def test_gamma_set_between_a_checkpointed_forward_and_its_backward():
    layer = warmed_up_layer()

    @torch.compile(mode="reduce-overhead", fullgraph=True)
    def forward(x):
        return checkpoint(lambda x: loss_of(layer, x.clone()), x, use_reentrant=False)

    for gamma in GAMMAS:
        torch.compiler.cudagraph_mark_step_begin()
        x = make_batch("cuda")
        layer.gamma = gamma
        loss = forward(x)
        layer.gamma = 9.0
        assert_close(torch.autograd.grad(loss, x), [gradient_at(gamma, x)])
