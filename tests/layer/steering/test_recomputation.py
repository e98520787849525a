"""With a target, checkpointed and compiled passes give the gamma and gradients of plain ones."""

from functools import partial

import pytest
import torch
from cases import DEVICE, assert_close
from torch import nn
from torch.distributed._composable import checkpoint as checkpoint_module
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

import tel_triton as tel
from tests.layer.helpers import each_checkpoint_kind, steered_layer

pytestmark = pytest.mark.usefixtures("fresh_compiler")


def make_rows():
    return torch.randn(20, 3, device=DEVICE, requires_grad=True)


def twice_with_penalties(layer, x):
    """Each of these four calls has another gamma than the last, or follows one that had."""
    before = layer.routing_entropy(x)
    y = layer(layer(x.tanh()).tanh())
    return before + y.square().sum() + layer.routing_entropy(x)


def accumulate(layer, loss_of, batches):
    first = loss_of(batches[0])
    second = loss_of(batches[1])
    second.backward(retain_graph=True)
    third = loss_of(batches[2])
    (first + third).backward()


def results_of(wrap, scenario=accumulate, loss=twice_with_penalties, **options):
    """Gamma and the gradients, after a scenario with `wrap` around the loss."""
    layer = steered_layer(DEVICE, **options)
    batches = [make_rows() for _ in range(3)]
    scenario(layer, wrap(lambda x: loss(layer, x)), batches)
    gradients = [each.grad for each in (*layer.parameters(), *batches) if each.grad is not None]
    return [layer.gamma_value, *(gradient.to_dense() for gradient in gradients)]


def assert_same_as_plain(wrap, **options):
    assert_close(results_of(wrap, **options), results_of(lambda loss: loss, **options), 1e-4)


def checkpointed(function, reentrant=False, **options):
    return partial(checkpoint, function, use_reentrant=reentrant, **options)


@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_each_call_and_its_backward_use_the_gamma_from_before_it(backend):
    layer = steered_layer(DEVICE, backend=backend)
    x = make_rows()
    weights = (layer.split_weight, layer.leaf_weight, layer.split_bias)
    y = expected = x
    gammas = []
    for _ in range(3):
        gammas.append(layer.gamma)
        y = layer(y)
        expected = tel.tree_ensemble(expected, *weights, gamma=gammas[-1])

    assert gammas[0] > 1.05 * gammas[1] > 1.05**2 * gammas[2]
    assert_close([y], [expected])
    gradients = torch.autograd.grad(y.square().sum(), (x, *weights))
    assert_close(gradients, torch.autograd.grad(expected.square().sum(), (x, *weights)))


@each_checkpoint_kind
@pytest.mark.parametrize("options", [{}, {"backend": "reference"}, {"sparse_grad": True}])
def test_a_checkpoint(options, reentrant):
    assert_same_as_plain(partial(checkpointed, reentrant=reentrant), **options)


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("inner_is_reentrant", [False, True])
@pytest.mark.parametrize("outer_is_reentrant", [False, True])
def test_nested_checkpoints(outer_is_reentrant, inner_is_reentrant):
    def three_times(function):
        return lambda x: function(x) + function(2 * x).sqrt() + function(3 * x).sqrt()

    def wrap(function):
        inner = checkpointed(function, inner_is_reentrant)
        return checkpointed(three_times(inner), outer_is_reentrant)

    assert_close(results_of(wrap), results_of(three_times), 1e-4)


@each_checkpoint_kind
@pytest.mark.parametrize(
    ("name", "before", "after"),
    [("target_leaves", 2, None), ("target_leaves", None, 2), ("training", True, False)],
)
def test_a_setting_that_changes_before_backward(name, before, after, reentrant):
    def scenario(layer, loss_of, batches):
        setattr(layer, name, before)
        first = loss_of(batches[0])
        setattr(layer, name, after)
        second = loss_of(batches[1])
        layer.gamma = 9.0
        (first + second).backward()
        second = loss_of(batches[2])
        second.backward()

    assert_same_as_plain(partial(checkpointed, reentrant=reentrant), scenario=scenario)


@each_checkpoint_kind
def test_a_second_backward_through_a_checkpoint(reentrant):
    def scenario(layer, loss_of, batches):
        loss = loss_of(batches[0])
        loss.backward(retain_graph=True)
        loss.backward()

    assert_same_as_plain(partial(checkpointed, reentrant=reentrant), scenario=scenario)


@each_checkpoint_kind
def test_a_checkpoint_under_no_grad_leaves_gamma_still(reentrant):
    layer = steered_layer(DEVICE)
    x = make_rows()
    with torch.no_grad():
        checkpoint(layer, x, use_reentrant=reentrant)
    assert layer.gamma == 2


@each_checkpoint_kind
def test_parametrized_splits_are_not_taken_for_frozen_ones(reentrant):
    layer = nn.utils.parametrizations.weight_norm(steered_layer(DEVICE, bias=False), "split_weight")
    checkpoint(layer, make_rows(), use_reentrant=reentrant)
    assert layer.gamma < 2


@pytest.mark.parametrize("policy", [CheckpointPolicy.MUST_SAVE, CheckpointPolicy.MUST_RECOMPUTE])
def test_selective_checkpointing(policy):
    contexts = partial(create_selective_checkpoint_contexts, lambda *_, **__: policy)
    assert_same_as_plain(partial(checkpointed, context_fn=contexts))


def test_a_checkpoint_that_is_made_of_module_hooks():
    class Loss(nn.Module):
        def __init__(self, function):
            super().__init__()
            self.function = function

        def forward(self, x):
            return self.function(x)

    assert_same_as_plain(lambda function: checkpoint_module(Loss(function)))


def test_other_hooks_on_saved_tensors_inside_a_checkpoint():
    def wrap(function):
        def offloaded(x):
            with torch.autograd.graph.save_on_cpu():
                loss = function(x)
            return loss + function(x)

        return offloaded

    assert_close(results_of(lambda loss: checkpointed(wrap(loss))), results_of(wrap), 1e-4)


def test_an_unknown_kind_of_recomputation_is_refused():
    layer = steered_layer(DEVICE)
    x = make_rows()

    def recompute(_gradient):
        with torch.enable_grad(), torch.autograd.graph.save_on_cpu():
            layer(x)

    y = layer(x)
    y.register_hook(recompute)
    with pytest.raises(RuntimeError, match="a kind of checkpointing that it does not know"):
        y.sum().backward()


# torch.compile.


def compiled(function, compiler="aot_eager"):
    return torch.compile(function, backend=compiler, fullgraph=True)


def one_after_another(layer, loss_of, batches):
    first = loss_of(batches[0])
    loss_of(batches[1]).backward()
    first.backward()


assert_compiles = partial(assert_same_as_plain, scenario=one_after_another)


def test_compiled_code_is_not_recompiled_as_gamma_moves():
    with torch._dynamo.config.patch(error_on_recompile=True):
        assert_compiles(compiled)


@each_checkpoint_kind
def test_compiled_code_inside_a_checkpoint(reentrant):
    assert_compiles(lambda function: checkpointed(compiled(function), reentrant))


@pytest.mark.parametrize(("compiler", "reentrant"), [("aot_eager", True), ("inductor", False)])
def test_a_checkpoint_inside_compiled_code(compiler, reentrant):
    def wrap(function):
        return compiled(lambda x: checkpoint(function, x, use_reentrant=reentrant), compiler)

    assert_compiles(wrap)


def test_compiled_code_follows_the_mode_and_a_new_target():
    def gammas(wrap):
        layer = nn.utils.parametrizations.weight_norm(steered_layer(DEVICE), "split_weight")
        forward = wrap(layer)
        x = make_rows()
        forward(x)
        seen = [layer.gamma]
        layer.target_leaves = 7
        forward(x)
        seen.append(layer.gamma)
        with torch.no_grad():
            forward(x)
        layer.eval()
        forward(x)
        return [*seen, layer.gamma]

    assert gammas(compiled) == pytest.approx(gammas(lambda layer: layer))


def test_compiled_code_with_sparse_gradients():
    assert_compiles(partial(torch.compile, backend="aot_eager"), sparse_grad=True)
