"""A checkpointed pass is recomputed with the gamma that it had, whatever has been set since."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from cases import BACKENDS, DEVICE, assert_close, device_of
from torch import nn
from torch.utils.checkpoint import checkpoint

import tel_triton as tel
from tel_triton._layer.gamma_history import MOST_CHANGES

each_kind = pytest.mark.parametrize("reentrant", [False, True])


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def gradients(program, wrap, backend="auto"):
    """What `program(layer, call, *batches)` leaves in the gradients, where `call` is the wrapped layer and more."""
    torch.manual_seed(0)
    layer = tel.TreeEnsemble(3, 2, 2, 2, gamma=2.0, backend=backend, device=device_of(backend))
    nn.init.normal_(layer.leaf_weight)
    batches = [torch.randn(5, 3, device=device_of(backend), requires_grad=True) for _ in range(3)]
    program(
        layer, wrap(lambda x: layer(x.tanh()).square().sum() + layer.routing_entropy(x)), *batches
    )
    return [tensor.grad for tensor in (*layer.parameters(), *batches) if tensor.grad is not None]


def assert_unchanged_by(wrap, program, backend="auto"):
    assert_close(
        gradients(program, wrap, backend), gradients(program, lambda call: call, backend), 1e-5
    )


def checkpointed(reentrant):
    return lambda call: partial(checkpoint, call, use_reentrant=reentrant)


def set_before_backward(layer, call, a, b, c):
    for gamma, x in ((0.7, a), (1.3, b)):
        loss = call(x)
        layer.gamma = 9.0
        layer.gamma = torch.tensor(gamma)
        loss.backward()


def batches_in_flight(layer, call, a, b, c):
    first = call(a)
    layer.gamma = 0.7
    second = call(b)
    layer.gamma = 1.3
    third = call(c)
    second.backward()
    layer.gamma = 4.0
    (first + third).backward()


def evaluation_between(layer, call, a, b, c):
    loss = call(a)
    layer.gamma = 0.7
    with torch.no_grad():
        layer(b)
    with torch.inference_mode():
        layer.gamma = 1.3
        layer.sparsity_report(b)
        layer(b)
    loss.backward()
    call(c).backward()


def backward_twice(layer, call, a, b, c):
    loss = call(a)
    layer.gamma = 0.7
    loss.backward(retain_graph=True)
    call(b).backward()
    loss.backward()


def set_during_backward(layer, call, a, b, c):
    first, second = call(a), call(b)
    second.register_hook(lambda _: setattr(layer, "gamma", 0.7))
    (first + second).backward()
    call(c).backward()


def loaded_before_backward(layer, call, a, b, c):
    loss = call(a)
    layer.load_state_dict({"gamma_value": torch.tensor(0.7)}, strict=False)
    loss.backward()


def cast_before_forward(layer, call, a, b, c):
    layer.gamma = 1.1
    layer.gamma_value.data = layer.gamma_value.bfloat16()
    set_before_backward(layer, call, a, b, c)


PROGRAMS = [
    set_before_backward,
    batches_in_flight,
    evaluation_between,
    backward_twice,
    set_during_backward,
    loaded_before_backward,
    cast_before_forward,
]


@each_kind
@pytest.mark.parametrize("program", PROGRAMS)
def test_checkpointing_changes_no_gradient(program, reentrant):
    assert_unchanged_by(checkpointed(reentrant), program)


@each_kind
@pytest.mark.parametrize("backend", BACKENDS)
def test_on_every_backend(backend, reentrant):
    assert_unchanged_by(checkpointed(reentrant), batches_in_flight, backend)


@pytest.mark.parametrize("inner", [False, True])
@pytest.mark.parametrize("outer", [False, True])
def test_nested_checkpoints(outer, inner):
    assert_unchanged_by(
        lambda call: checkpointed(outer)(checkpointed(inner)(call)), batches_in_flight
    )


@each_kind
@pytest.mark.parametrize(
    ("compiler", "backend"), [("aot_eager", "reference"), ("inductor", "auto")]
)
def test_a_compiled_layer_inside_a_checkpoint(compiler, backend, reentrant):
    def wrap(call):
        return checkpointed(reentrant)(torch.compile(call, backend=compiler, fullgraph=True))

    assert_unchanged_by(wrap, batches_in_flight, backend)


def test_a_checkpoint_inside_compiled_code():
    def wrap(call):
        return torch.compile(
            lambda x: checkpoint(call, x, use_reentrant=False), backend="aot_eager", fullgraph=True
        )

    assert_unchanged_by(wrap, batches_in_flight)


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_gamma_set_by_compiled_code(compiler):
    def program(layer, call, a, b, c):
        loss = call(a)
        torch.compile(
            lambda gamma: setattr(layer, "gamma", gamma), backend=compiler, fullgraph=True
        )(torch.tensor(0.75))
        assert layer.gamma == 0.75
        (loss + call(b)).backward()

    assert_unchanged_by(checkpointed(False), program)


@each_kind
def test_a_checkpointed_function_that_sets_gamma(reentrant):
    def program(layer, wrap, a, b, c):
        def both(x):
            layer.gamma = 0.7
            narrow = layer(x)
            layer.gamma = 3.0
            return (narrow * layer(x)).sum()

        (wrap(both)(a) + wrap(both)(b)).backward()

    got, expected = (
        gradients(program, lambda _, wrap=wrap: wrap)
        for wrap in (checkpointed(reentrant), lambda f: f)
    )
    assert_close(got, expected, 1e-5)


def test_a_layer_first_called_during_backward():
    x, seen = torch.randn(4, 3, device=DEVICE, requires_grad=True), []
    doubled = 2 * x
    layers = [tel.TreeEnsemble(3, 2, gamma=0.3, device=DEVICE) for _ in range(2)]
    layers[1].gamma = 0.2
    doubled.register_hook(lambda _: seen.extend(layer(x) for layer in layers))
    doubled.sum().backward()
    assert_close(seen, [layer(x) for layer in layers], 0)


def in_a_thread(call):
    def run(x):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(call, x).result()

    return run


@each_kind
def test_forward_in_another_thread_than_the_schedule(reentrant):
    def wrap(call):
        return in_a_thread(checkpointed(reentrant)(call))

    def usual_loop(layer, call, *batches):
        for gamma, x in zip((0.7, 1.3, 4.0), batches, strict=True):
            call(x).backward()
            layer.gamma = gamma

    assert_unchanged_by(wrap, usual_loop)
    assert_unchanged_by(wrap, set_before_backward)
    with pytest.raises(RuntimeError, match="gamma was set while several threads used the layer"):
        gradients(batches_in_flight, wrap)


def test_a_gamma_too_old_to_be_known_is_refused():
    def program(changes, layer, call, a, b, c):
        for step in range(5):
            layer(b)
            layer.gamma = 3 + step
        loss = call(a)
        for step in range(changes):
            layer.gamma = 1 + step / changes
            layer(b)
        loss.backward()

    assert_unchanged_by(checkpointed(False), partial(program, MOST_CHANGES))
    with pytest.raises(RuntimeError, match=f"gamma was set more than {MOST_CHANGES} times"):
        gradients(partial(program, MOST_CHANGES + 1), checkpointed(False))
