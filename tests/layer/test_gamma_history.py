"""A checkpointed pass is recomputed with the gamma that it had, whatever has been set since.

A *scenario* is a function `scenario(layer, loss_of, batches)` that interleaves forward passes,
changes of gamma and backward passes. Most tests run one twice, with and without checkpointing
around `loss_of`, and compare the gradients.
"""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from cases import BACKENDS, DEVICE, assert_close, device_of
from torch.utils.checkpoint import checkpoint

import tel_triton as tel
from tel_triton._layer.gamma_history import MAX_CHANGES
from tests.layer.helpers import each_checkpoint_kind, gamma_sensitive_layer, make_batch

pytestmark = pytest.mark.usefixtures("fresh_compiler")


def penalised_loss(layer, x):
    """This asks for gamma twice, and makes nodes before, between and after."""
    return layer(x.tanh()).square().sum() + layer.routing_entropy(x)


def gradients_after(scenario, wrap, backend="auto", loss=penalised_loss):
    """Run a scenario with `wrap` around the loss, and return the gradients that it leaves."""
    device = device_of(backend)
    layer = gamma_sensitive_layer(device, backend)
    batches = [make_batch(device) for _ in range(3)]
    scenario(layer, wrap(lambda x: loss(layer, x)), batches)
    leaves = [*layer.parameters(), *batches]
    return [leaf.grad for leaf in leaves if leaf.grad is not None]


def assert_same_gradients(scenario, wrap, **options):
    wrapped = gradients_after(scenario, wrap, **options)
    plain = gradients_after(scenario, lambda function: function, **options)
    assert_close(wrapped, plain, 1e-5)


def checkpointed(function, reentrant=False):
    return partial(checkpoint, function, use_reentrant=reentrant)


# Scenarios.


def set_before_backward(layer, loss_of, batches):
    for gamma, x in zip((0.7, 1.3), batches[:2], strict=True):
        loss = loss_of(x)
        layer.gamma = 9.0
        layer.gamma = torch.tensor(gamma)
        loss.backward()


def several_forwards_before_backward(layer, loss_of, batches):
    first = loss_of(batches[0])
    layer.gamma = 0.7
    second = loss_of(batches[1])
    layer.gamma = 1.3
    third = loss_of(batches[2])
    second.backward()
    layer.gamma = 4.0
    (first + third).backward()


def evaluation_before_backward(layer, loss_of, batches):
    loss = loss_of(batches[0])
    layer.gamma = 0.7
    with torch.no_grad():
        layer(batches[1])
    with torch.inference_mode():
        layer.gamma = 1.3
        layer.sparsity_report(batches[1])
        layer(batches[1])
    loss.backward()
    loss_of(batches[2]).backward()


def backward_twice(layer, loss_of, batches):
    loss = loss_of(batches[0])
    layer.gamma = 0.7
    loss.backward(retain_graph=True)
    loss_of(batches[1]).backward()
    loss.backward()


def set_during_backward(layer, loss_of, batches):
    def set_gamma(_gradient):
        layer.gamma = 0.7

    first = loss_of(batches[0])
    second = loss_of(batches[1])
    second.register_hook(set_gamma)
    (first + second).backward()
    loss_of(batches[2]).backward()


def loaded_before_backward(layer, loss_of, batches):
    loss = loss_of(batches[0])
    layer.load_state_dict({"gamma_value": torch.tensor(0.7)}, strict=False)
    loss.backward()


def cast_before_forward(layer, loss_of, batches):
    layer.gamma = 1.1
    layer.gamma_value.data = layer.gamma_value.bfloat16()
    set_before_backward(layer, loss_of, batches)


SCENARIOS = [
    set_before_backward,
    several_forwards_before_backward,
    evaluation_before_backward,
    backward_twice,
    set_during_backward,
    loaded_before_backward,
    cast_before_forward,
]


# Eager mode.


@each_checkpoint_kind
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_checkpointing_changes_no_gradient(scenario, reentrant):
    assert_same_gradients(scenario, partial(checkpointed, reentrant=reentrant))


@each_checkpoint_kind
@pytest.mark.parametrize("backend", BACKENDS)
def test_on_every_backend(backend, reentrant):
    wrap = partial(checkpointed, reentrant=reentrant)
    assert_same_gradients(several_forwards_before_backward, wrap, backend=backend)


@pytest.mark.parametrize("inner_is_reentrant", [False, True])
@pytest.mark.parametrize("outer_is_reentrant", [False, True])
def test_nested_checkpoints(outer_is_reentrant, inner_is_reentrant):
    def wrap(function):
        inner = checkpointed(function, inner_is_reentrant)
        return checkpointed(inner, outer_is_reentrant)

    assert_same_gradients(several_forwards_before_backward, wrap)


@each_checkpoint_kind
def test_a_checkpointed_function_that_sets_gamma(reentrant):
    def loss_at_two_gammas(layer, x):
        layer.gamma = 0.7
        narrow = layer(x)
        layer.gamma = 3.0
        wide = layer(x)
        return (narrow * wide).sum()

    def two_batches(layer, loss_of, batches):
        (loss_of(batches[0]) + loss_of(batches[1])).backward()

    wrap = partial(checkpointed, reentrant=reentrant)
    assert_same_gradients(two_batches, wrap, loss=loss_at_two_gammas)


def test_a_layer_that_is_first_called_during_backward_uses_its_present_gamma():
    layers = [tel.TreeEnsemble(3, 2, gamma=0.3, device=DEVICE) for _ in range(2)]
    layers[1].gamma = 0.2
    x = make_batch(DEVICE)
    outputs_in_backward = []

    def call_the_layers(_gradient):
        outputs_in_backward.extend(layer(x) for layer in layers)

    doubled = 2 * x
    doubled.register_hook(call_the_layers)
    doubled.sum().backward()
    assert_close(outputs_in_backward, [layer(x) for layer in layers], 0)


def test_a_gamma_too_old_to_be_known_is_refused():
    def many_changes_before_backward(layer, loss_of, batches, num_changes):
        # Changes before the forward pass must not count towards the limit.
        for step in range(5):
            layer(batches[1])
            layer.gamma = 3 + step
        loss = loss_of(batches[0])
        for step in range(num_changes):
            layer.gamma = 1 + step / num_changes
            layer(batches[1])
        loss.backward()

    at_the_limit = partial(many_changes_before_backward, num_changes=MAX_CHANGES)
    assert_same_gradients(at_the_limit, checkpointed)

    past_the_limit = partial(many_changes_before_backward, num_changes=MAX_CHANGES + 1)
    with pytest.raises(RuntimeError, match=f"gamma was set more than {MAX_CHANGES} times"):
        gradients_after(past_the_limit, checkpointed)


@each_checkpoint_kind
def test_a_backward_that_fails_leaves_no_gamma_behind(reentrant):
    def run_out_of_memory(gradient):
        raise MemoryError

    def scenario(layer, loss_of, batches):
        first = loss_of(batches[0])
        layer.gamma = 0.7
        failing_input = 1 * batches[1]
        failing_input.register_hook(run_out_of_memory)
        with pytest.raises(MemoryError):
            loss_of(failing_input).backward()
        layer.zero_grad()
        first.backward()

    assert_same_gradients(scenario, partial(checkpointed, reentrant=reentrant))


def test_a_layer_without_gradients_inside_a_checkpoint():
    def loss(teacher, x):
        with torch.no_grad():
            target = teacher(x).sum(1, keepdim=True)
        return (x * target).square().sum()

    assert_same_gradients(several_forwards_before_backward, checkpointed, loss=loss)


# Threads.


def run_in_a_thread(function, *arguments):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *arguments).result()


@each_checkpoint_kind
def test_forward_in_another_thread_than_the_schedule(reentrant):
    def wrap(function):
        return partial(run_in_a_thread, checkpointed(function, reentrant))

    def set_after_backward(layer, loss_of, batches):
        for gamma, x in zip((0.7, 1.3, 4.0), batches, strict=True):
            loss_of(x).backward()
            layer.gamma = gamma

    assert_same_gradients(set_after_backward, wrap)
    assert_same_gradients(set_before_backward, wrap)
    with pytest.raises(RuntimeError, match="gamma was set while several threads used the layer"):
        gradients_after(several_forwards_before_backward, wrap)


@each_checkpoint_kind
def test_a_change_from_another_thread_does_not_hide_earlier_changes(reentrant):
    def scenario(layer, loss_of, batches):
        first = loss_of(batches[0])
        layer.gamma = 0.7
        second = loss_of(batches[1])
        run_in_a_thread(setattr, layer, "gamma", 1.3)
        (first + second).backward()

    assert_same_gradients(scenario, partial(checkpointed, reentrant=reentrant))


@each_checkpoint_kind
def test_an_evaluation_in_another_thread_forgets_no_change(reentrant):
    def scenario(layer, loss_of, batches):
        first = loss_of(batches[0])
        layer.gamma = 0.7
        loss_of(batches[1]).backward()
        run_in_a_thread(torch.no_grad()(layer), batches[2])
        first.backward()

    assert_same_gradients(scenario, partial(checkpointed, reentrant=reentrant))


@each_checkpoint_kind
def test_each_step_in_a_new_thread(reentrant):
    """A new thread numbers its nodes from 0, and often gets the identifier of one that ended."""

    def step(layer, loss_of, x, next_gamma):
        loss_of(x).backward()
        layer.gamma = next_gamma

    def scenario(layer, loss_of, batches):
        for number in range(20):
            run_in_a_thread(step, layer, loss_of, batches[0], 0.5 + number / 10)

    assert_same_gradients(scenario, partial(checkpointed, reentrant=reentrant))


# torch.compile.


@each_checkpoint_kind
@pytest.mark.parametrize(
    ("compiler", "backend"), [("aot_eager", "reference"), ("inductor", "auto")]
)
def test_a_compiled_layer_inside_a_checkpoint(compiler, backend, reentrant):
    def wrap(function):
        compiled = torch.compile(function, backend=compiler, fullgraph=True)
        return checkpointed(compiled, reentrant)

    assert_same_gradients(several_forwards_before_backward, wrap, backend=backend)


def test_a_checkpoint_inside_compiled_code():
    def wrap(function):
        @torch.compile(backend="aot_eager", fullgraph=True)
        def compiled(x):
            return checkpoint(function, x, use_reentrant=False)

        return compiled

    assert_same_gradients(several_forwards_before_backward, wrap)


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_gamma_set_by_compiled_code(compiler):
    def scenario(layer, loss_of, batches):
        @torch.compile(backend=compiler, fullgraph=True)
        def set_gamma(gamma):
            layer.gamma = gamma

        first = loss_of(batches[0])
        set_gamma(torch.tensor(0.75))
        assert layer.gamma == 0.75
        (first + loss_of(batches[1])).backward()

    assert_same_gradients(scenario, checkpointed)
