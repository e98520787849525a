"""The layer under torch.func and forward-mode differentiation."""

import pytest
import torch
from cases import DEVICE, KERNELS, assert_close, device_of, make, small_layer
from torch import func
from torch.autograd import forward_ad
from torch.autograd.functional import jacobian

import tel_triton as tel


def compiled_grad(model, x):
    gradient = func.grad(lambda x: model(x).sum())
    return torch.compile(gradient, backend="aot_eager", fullgraph=True)(x)


def compiled_jvp(model, x):
    def tangent(x):
        return func.jvp(model, (x,), (x,))[1]

    return torch.compile(tangent, backend="aot_eager")(x)


TRANSFORMS = {
    "jacrev": lambda model, x: func.jacrev(model)(x),
    "jacfwd": lambda model, x: func.jacfwd(model)(x),
    "hessian": lambda model, x: func.hessian(model)(x),
    "jacrev twice": lambda model, x: func.jacrev(func.jacrev(model))(x),
    "vmap of jacrev": lambda model, x: func.vmap(func.jacrev(model))(x),
    "vmap over rows": lambda model, x: func.vmap(model, in_dims=1)(x.T),
    "vmap over batches": lambda model, x: func.vmap(model, in_dims=1)(torch.stack([x, -x], 1)),
    "batched gradients": lambda model, x: jacobian(model, x, vectorize=True),
    "compiled grad": compiled_grad,
    "compiled jvp": compiled_jvp,
}


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_transforms_agree_with_the_reference(transform):
    layer = small_layer()
    x = torch.randn(4, 3, device=DEVICE)
    got = transform(layer, x)
    layer.backend = "reference"
    assert got.any()
    assert_close([got], [transform(layer, x)])


@pytest.mark.parametrize("backend", KERNELS)
def test_per_sample_gradients_run_on_the_kernels(backend, request):
    layer = small_layer(backend)
    x = torch.randn(3, 3, device=device_of(backend))
    parameters = dict(layer.named_parameters())

    def loss(parameters, row):
        return func.functional_call(layer, parameters, row).square().sum()

    per_sample_gradients = func.vmap(func.grad(loss), in_dims=(None, 0))
    layer.backend = "reference"
    expected = per_sample_gradients(parameters, x)

    request.getfixturevalue("no_reference")
    layer.backend = backend
    assert_close(per_sample_gradients(parameters, x).values(), expected.values())


def test_vmap_over_an_ensemble_of_layers():
    layers = [small_layer(gamma=gamma) for gamma in (0.5, 2)]
    x = torch.randn(4, 3, device=DEVICE)

    def call(parameters, buffers):
        return func.functional_call(layers[0], (parameters, buffers), x)

    y = func.vmap(call)(*func.stack_module_state(layers))
    assert_close(y, [layer(x) for layer in layers])


def test_a_tensor_that_outlived_its_transform_is_an_ordinary_input():
    layer = small_layer()
    x = torch.randn(4, 3, device=DEVICE)
    escaped = []

    def loss(x):
        escaped.append(2 * x)
        return x.sum()

    func.grad(loss)(x)
    assert torch.equal(layer(escaped[0]), layer(2 * x))


@pytest.mark.parametrize(
    "backend", ["cpu", pytest.param("triton_dense", marks=pytest.mark.kernels)]
)
def test_forward_mode_on_a_named_backend_says_which_to_use(backend):
    x, *weights = (tensor.to(device_of(backend)) for tensor in make(2, 3, 2, 1, 2))
    with forward_ad.dual_level():
        dual_x = forward_ad.make_dual(x, x)
        with pytest.raises(NotImplementedError, match="backend='auto' or 'reference'"):
            tel.tree_ensemble(dual_x, *weights, backend=backend)


def test_forward_mode_that_reaches_the_kernels_raises():
    layer = small_layer()
    x = torch.randn(4, 3, device=DEVICE, requires_grad=True)
    y = layer(x)
    exported = torch.export.export(layer, (x.detach(),)).module()
    with forward_ad.dual_level():
        with pytest.raises(NotImplementedError, match="backend='reference'"):
            exported(forward_ad.make_dual(x.detach(), x))
        with pytest.raises(NotImplementedError, match="backend='reference'"):
            torch.autograd.grad(y, x, forward_ad.make_dual(y.detach(), y.detach()))
