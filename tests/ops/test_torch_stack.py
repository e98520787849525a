"""The layer under PyTorch's compilers, transforms and training tools."""

import io
from types import SimpleNamespace

import pytest
import torch
import torch._dynamo
from cases import DEVICE, KERNELS, TRITON, assert_close, device_of, exact, make
from torch import func, nn
from torch.autograd import forward_ad
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

import tel_triton as tel
from tel_triton import dispatch, kernels, reference
from tel_triton._ops import operators
from tel_triton.cpu import backend as cpu


def small_layer(backend="auto", **options):
    layer = tel.TreeEnsemble(3, 2, 2, 2, device=device_of(backend), **options)
    nn.init.normal_(layer.leaf_weight)
    return layer


def with_gradients(model, layer, x):
    y = model(x.requires_grad_())
    return [y, *torch.autograd.grad(y.square().sum(), [x, *layer.parameters()])]


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.fixture
def no_reference(monkeypatch):
    monkeypatch.setattr(reference, "tree_ensemble", lambda *_: pytest.fail("went dense"))


@pytest.mark.parametrize("routing", ["smooth_step", "logistic"])
@pytest.mark.parametrize("bias", [True, False])
def test_first_and_second_derivatives_in_float64(bias, routing):
    tensors = [
        *make(3, 2, 2, 2, 2, bias=bias, dtype=torch.float64),
        torch.tensor(2.0, dtype=torch.float64),
    ]
    tensors = [tensor.to(DEVICE).requires_grad_() for tensor in tensors]

    def function(*tensors):
        return tel.tree_ensemble(*tensors[:-1], gamma=tensors[-1], routing=routing, sum_trees=bias)

    assert torch.autograd.gradcheck(function, tensors, check_forward_ad=True, nondet_tol=1e-12)
    assert torch.autograd.gradgradcheck(function, tensors, fast_mode=True, nondet_tol=1e-12)


@pytest.mark.parametrize("backend", KERNELS)
def test_gradient_penalty(backend):
    def penalty_gradients(name):
        layer.backend = name
        (slope,) = torch.autograd.grad(layer(x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), [x, *layer.parameters()])

    layer, x = (
        small_layer(backend),
        torch.randn(5, 3, device=device_of(backend), requires_grad=True),
    )
    assert_close(penalty_gradients(backend), penalty_gradients("reference"))


@pytest.mark.parametrize("backend", KERNELS)
def test_per_sample_gradients_stay_sparse(backend, request):
    layer, x = small_layer(backend), torch.randn(3, 3, device=device_of(backend))
    parameters = dict(layer.named_parameters())
    per_sample = func.vmap(
        func.grad(lambda values, row: func.functional_call(layer, values, row).square().sum()),
        (None, 0),
    )
    layer.backend = "reference"
    expected = per_sample(parameters, x)
    request.getfixturevalue("no_reference")
    layer.backend = backend
    assert_close(per_sample(parameters, x).values(), expected.values())


@pytest.mark.parametrize(
    "transform",
    [
        func.jacrev,
        func.jacfwd,
        func.hessian,
        lambda model: func.jacrev(func.jacrev(model)),
        lambda model: func.vmap(func.jacrev(model)),
        lambda model: lambda x: func.vmap(model, 1)(x.T),
        lambda model: lambda x: func.vmap(model, 1)(torch.stack([x, -x], 1)),
        lambda model: lambda x: torch.autograd.functional.jacobian(model, x, vectorize=True),
        lambda model: torch.compile(
            func.grad(lambda x: model(x).sum()), backend="aot_eager", fullgraph=True
        ),
        lambda model: torch.compile(lambda x: func.jvp(model, (x,), (x,))[1], backend="aot_eager"),
    ],
)
def test_transforms_agree_with_the_reference(transform):
    layer, x = small_layer(), torch.randn(4, 3, device=DEVICE)
    got = transform(layer)(x)
    layer.backend = "reference"
    assert got.any()
    assert_close([got], [transform(layer)(x)])


def test_a_tensor_that_outlived_its_transform_is_an_ordinary_input():
    layer, x, kept = small_layer(), torch.randn(4, 3, device=DEVICE), []
    func.grad(lambda x: kept.append(2 * x) or x.sum())(x)
    assert torch.equal(layer(*kept), layer(2 * x))


def test_vmap_over_an_ensemble_of_layers():
    layers, x = [small_layer(gamma=gamma) for gamma in (0.5, 2)], torch.randn(4, 3, device=DEVICE)
    y = func.vmap(lambda *state: func.functional_call(layers[0], state, x))(
        *func.stack_module_state(layers)
    )
    assert_close(y, [layer(x) for layer in layers])


@pytest.mark.parametrize("backend", ["cpu", TRITON[-1]])
def test_forward_mode_on_a_named_backend_names_the_way_out(backend):
    x, *weights = (tensor.to(device_of(backend)) for tensor in make(2, 3, 2, 1, 2))
    with (
        forward_ad.dual_level(),
        pytest.raises(NotImplementedError, match="backend='auto' or 'reference'"),
    ):
        tel.tree_ensemble(forward_ad.make_dual(x, x), *weights, backend=backend)


def test_forward_mode_that_reaches_the_kernels_raises():
    layer, x = small_layer(), torch.randn(4, 3, device=DEVICE, requires_grad=True)
    y, exported = layer(x), torch.export.export(layer, (x.detach(),)).module()
    with forward_ad.dual_level():
        with pytest.raises(NotImplementedError, match="backend='reference'"):
            exported(forward_ad.make_dual(x.detach(), x))
        with pytest.raises(NotImplementedError, match="backend='reference'"):
            torch.autograd.grad(y, x, forward_ad.make_dual(y.detach(), y.detach()))


@pytest.mark.parametrize("backend", KERNELS)
def test_opcheck(backend, deterministic):
    """Deterministic mode fills a tape's unused bytes, which opcheck compares too."""
    tensors = [tensor.to(device_of(backend)).requires_grad_() for tensor in make(3, 2, 2, 1, 2)]
    inputs = (
        *tensors,
        torch.tensor(2.0, device=device_of(backend)),
        "smooth_step",
        True,
        torch.float32,
        backend,
    )
    torch.library.opcheck(operators.forward_op, (*inputs, 1))
    if backend == "cpu":
        torch.library.opcheck(
            operators.backward_op, (*inputs, None, torch.randn(3, 2), True, False, True, True)
        )


@pytest.mark.parametrize(
    ("backend", "compiler"),
    [
        ("auto", "inductor"),
        *((each, "aot_eager") for each in ("cpu", "cpu_dense", "triton_sparse", "triton_dense")),
    ],
)
def test_compile_equals_eager(backend, compiler, no_reference):
    if backend.startswith("triton"):
        pytest.importorskip("triton")
    layer = small_layer(backend)
    compiled = torch.compile(layer, fullgraph=True, backend=compiler)
    layer.backend = backend
    for rows in (33, 65):
        x = torch.randn(3, rows, device=device_of(backend)).T
        assert_close(with_gradients(compiled, layer, x), with_gradients(layer, layer, x), 1e-5)


@torch._dynamo.config.patch(recompile_limit=2)  # past it, fullgraph raises
def test_batch_sizes_and_gammas_do_not_recompile():
    layer = small_layer()
    compiled, scheduler = (
        torch.compile(layer, fullgraph=True, backend="aot_eager"),
        tel.GammaScheduler(layer, 0.1, 100),
    )
    for step in range(100):
        x = torch.randn(2 + step % 50, 3, device=DEVICE)
        y, expected = compiled(x), with_gradients(layer, layer, x.clone())
        scheduler.step()  # between forward and backward
        assert_close(
            [y, *torch.autograd.grad(y.square().sum(), list(layer.parameters()))],
            [expected[0], *expected[2:]],
            1e-5,
        )


def test_a_float_gamma_compiles():
    tensors = [tensor.to(DEVICE) for tensor in make(4, 3, 2, 2, 2)]
    compiled = torch.compile(tel.tree_ensemble, fullgraph=True, backend="aot_eager")
    for step in range(1, 15):  # past the limit on recompiling, which fullgraph makes an error
        assert_close([compiled(*tensors, gamma=step / 5)], exact(tensors, gamma=step / 5)[:1])


@pytest.mark.parametrize("strict", [False, True])
def test_export_takes_any_batch(strict, no_reference):
    layer, batch = small_layer(gamma=0.7), torch.export.Dim("batch")
    program = torch.export.export(
        layer, (torch.randn(2, 3, device=DEVICE),), dynamic_shapes=[{0: batch}], strict=strict
    )
    torch.export.save(program, file := io.BytesIO())
    file.seek(0)
    exported = torch.export.load(file).module()
    for rows in (1, 7):
        x = torch.randn(rows, 3, device=DEVICE)
        assert torch.equal(exported(x), layer(x))


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
@torch._dynamo.config.patch(recompile_limit=1)
def test_a_fixed_memo_survives_compiling(compiler, monkeypatch):
    """A backend whose tape is its rows' numbers, and whose gradients lie in one allocation."""
    tapes = []

    def memo_like(problem, name):
        return problem.x.new_empty(()), problem.x.new_empty(
            2 * problem.x.shape[0] + 1, dtype=torch.uint8
        )

    def forward(problem, name, keep):
        gamma, tape = memo_like(problem, name)
        return cpu.forward(problem, name, False)[0], (
            gamma.copy_(problem.gamma),
            tape.fill_(len(problem.x)),
        )

    def backward(problem, name, saved, grad_y, needs_grad):
        tapes.append(saved[1].tolist())
        gradients = cpu.backward(problem, name, (), grad_y, needs_grad)
        parts = torch.cat([gradient.flatten() for gradient in gradients]).split(
            [g.numel() for g in gradients]
        )
        return [part.view_as(gradient) for part, gradient in zip(parts, gradients, strict=True)]

    layer, rows = (
        tel.TreeEnsemble(3, 2, 2, 2, backend="cpu"),
        [torch.randn(count, 3) for count in (5, 9)],
    )
    expected = [with_gradients(layer, layer, x) for x in rows]
    monkeypatch.setattr(
        dispatch,
        "_module",
        lambda _: SimpleNamespace(forward=forward, backward=backward, memo_like=memo_like),
    )
    compiled = torch.compile(layer, fullgraph=True, backend=compiler)
    for x, results in zip(rows, expected, strict=True):
        torch._dynamo.mark_dynamic(x, 0)
        assert_close(with_gradients(compiled, layer, x), results, 1e-5)
    assert tapes == [[5] * 11, [9] * 19]
    exported = torch.export.export(layer, (rows[0].detach(),))
    (call,) = exported.graph.find_nodes(
        op="call_function", target=torch.ops.tel_triton.forward_with_memo.default
    )
    assert call.meta["val"][2].numel() == 0


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_compiled_graph_names_the_kernels_whose_tape_it_holds(dynamic):
    """Otherwise Inductor's cache would give a later release this one's sizes."""
    graphs, layer = [], tel.TreeEnsemble(3, 2, 2, 2, backend="cpu")
    torch.compile(layer, backend=lambda graph, _: graphs.append(graph) or graph, dynamic=dynamic)(
        torch.randn(5, 3)
    )
    assert f", {kernels.STAMP})" in graphs[0].code


@pytest.mark.filterwarnings("error::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_jit_trace(no_reference):
    layer = small_layer(gamma=0.7)
    torch.jit.save(torch.jit.trace(layer, torch.randn(2, 3, device=DEVICE)), file := io.BytesIO())
    traced, x = torch.jit.load(io.BytesIO(file.getvalue())), torch.randn(7, 3, device=DEVICE)
    assert_close(with_gradients(traced, traced, x), with_gradients(layer, layer, x), 1e-6)
    with pytest.raises(RuntimeError, match=r"x must have shape \[..., 3\]"):
        traced(x[:, :2])
    traced.leaf_weight = traced.leaf_weight[:, :2]
    with pytest.raises(RuntimeError, match="leaf_weight must have shape"):
        traced(x)


def test_make_fx_records_the_operator():
    x, *weights = make(4, 3, 2, 2, 2)
    traced = make_fx(lambda x, *weights: tel.tree_ensemble(x, *weights))(x, *weights)
    assert torch.equal(traced(-x, *weights), tel.tree_ensemble(-x, *weights))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("backend", KERNELS)
def test_activation_checkpointing(backend, reentrant):
    layer, x = (
        small_layer(backend),
        torch.randn(5, 3, device=device_of(backend), requires_grad=True),
    )
    layer.backend = backend
    layer.gamma = 2.0
    expected = with_gradients(layer, layer, x)[1:]
    y = checkpoint(layer, x, use_reentrant=reentrant)
    layer.gamma = 0.5  # the second forward pass must not see this, and the next step must
    y.square().sum().backward()
    assert_close([tensor.grad for tensor in (x, *layer.parameters())], expected, 1e-6)
    assert not torch.allclose(layer(x), y)


def test_a_gradient_scaler_skips_a_nan_step():
    layer, x = small_layer(), torch.randn(5, 3, device=DEVICE)
    optimizer, scaler = (
        torch.optim.SGD(layer.parameters(), 0.1),
        torch.amp.GradScaler(DEVICE, init_scale=4),
    )
    for row, moves in ((torch.full_like(x[:1], torch.nan), False), (x[:1], True)):
        before = layer.split_weight.clone()
        optimizer.zero_grad()
        with torch.autocast(DEVICE, torch.float16):
            loss = layer(torch.cat([x, row])).float().sum()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        assert torch.equal(layer.split_weight, before) != moves


@pytest.mark.parametrize("backend", KERNELS)
def test_a_call_leaves_its_arguments_resizable(backend):
    """FSDP frees a parameter by resizing its storage to nothing."""
    tensors = [tensor.to(device_of(backend)).requires_grad_() for tensor in make(5, 3, 2, 2, 2)]
    gamma, grad_y = (
        torch.tensor(2.0, device=device_of(backend)),
        torch.randn(5, 2, device=device_of(backend)),
    )
    tel.tree_ensemble(*tensors, gamma=gamma, backend=backend).backward(grad_y)
    assert all(tensor.untyped_storage().resizable() for tensor in (*tensors, gamma, grad_y))


def test_a_freed_parameter_is_an_error():
    tensors = make(5, 3, 2, 2, 2)
    tensors[1].untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="has no memory"):
        tel.tree_ensemble(*tensors, backend="cpu")


@pytest.mark.parametrize("name", ["x", "split_weight", "leaf_weight", "split_bias", "gamma"])
def test_a_dtensor_is_refused_by_name(name):
    arguments = dict(
        zip(("x", "split_weight", "leaf_weight", "split_bias"), make(5, 3, 2, 2, 2), strict=True)
    )
    arguments["gamma"] = torch.tensor(1.0)
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    try:
        arguments[name] = DTensor.from_local(arguments[name], init_device_mesh("cpu", (1,)))
        with pytest.raises(TypeError, match=f"{name} must not be a DTensor"):
            tel.tree_ensemble(**arguments)
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize("backend", KERNELS)
def test_a_subclass_that_wraps_its_data_sees_the_operators(backend):
    x, *weights = tensors = [
        tensor.to(device_of(backend)).requires_grad_() for tensor in make(5, 3, 2, 2, 2)
    ]
    grad_y = torch.randn(5, 2, device=x.device)
    y = tel.tree_ensemble(TwoTensor(x.detach(), -x.detach()), *weights, backend=backend)
    gradients = torch.autograd.grad(
        tel.tree_ensemble(*tensors, backend=backend), tensors, TwoTensor(-grad_y, grad_y)
    )
    assert_close([y.b], exact([-x, *weights])[:1])
    assert_close([gradient.b for gradient in gradients], exact(tensors, grad_y=grad_y)[1:])
