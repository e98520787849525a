"""The layer under torch.compile."""

from types import SimpleNamespace

import pytest
import torch
import torch._dynamo
from cases import DEVICE, assert_close, device_of, exact, make, small_layer, with_gradients

import tel_triton as tel
from tel_triton import checks, dispatch
from tel_triton._ops import operators
from tel_triton.cpu import backend as cpu_backend


@pytest.mark.parametrize(
    ("backend", "compiler"),
    [
        ("auto", "inductor"),
        ("cpu", "aot_eager"),
        ("cpu_dense", "aot_eager"),
        ("triton_sparse", "aot_eager"),
        ("triton_dense", "aot_eager"),
    ],
)
def test_compile_equals_eager(backend, compiler, no_reference):
    if backend.startswith("triton"):
        pytest.importorskip("triton")
    layer = small_layer(backend)
    compiled = torch.compile(layer, fullgraph=True, backend=compiler)
    for rows in (33, 65):
        x = torch.randn(3, rows, device=device_of(backend)).T
        assert_close(with_gradients(compiled, layer, x), with_gradients(layer, layer, x), 1e-5)


# With `fullgraph`, passing the limit on recompiling is an error.
@torch._dynamo.config.patch(recompile_limit=2)
def test_batch_sizes_and_gammas_do_not_recompile():
    layer = small_layer()
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    scheduler = tel.GammaScheduler(layer, 0.1, 100)
    for step in range(100):
        x = torch.randn(2 + step % 50, 3, device=DEVICE)
        y = compiled(x)
        expected_y, _grad_x, *expected_gradients = with_gradients(layer, layer, x.clone())
        # Gamma changes between the compiled forward and its backward.
        scheduler.step()
        gradients = torch.autograd.grad(y.square().sum(), list(layer.parameters()))
        assert_close([y, *gradients], [expected_y, *expected_gradients], 1e-5)


def test_a_float_gamma_does_not_recompile_for_each_value():
    tensors = [tensor.to(DEVICE) for tensor in make(4, 3, 2, 2, 2)]
    compiled = torch.compile(tel.tree_ensemble, fullgraph=True, backend="aot_eager")
    # These are more values than the default limit on recompiling.
    for step in range(1, 15):
        gamma = step / 5
        assert_close([compiled(*tensors, gamma=gamma)], exact(tensors, gamma=gamma)[:1])


def test_asking_about_a_cuda_graph_capture_does_not_break_the_graph():
    on_gpu = SimpleNamespace(is_cuda=True)

    @torch.compile(backend="eager", fullgraph=True)
    def step(x):
        return x - 1 if checks.is_capturing(on_gpu) else x + 1

    assert step(torch.zeros(())) == 1


class BackendWithFixedTape:
    """The CPU backend, with a tape of 2 · rows + 1 bytes that each hold the number of rows.

    Its gradients are views of one allocation.
    """

    def __init__(self):
        self.tapes_in_backward = []

    def memo_like(self, problem, name):
        gamma = problem.x.new_empty(())
        tape = problem.x.new_empty(2 * problem.x.shape[0] + 1, dtype=torch.uint8)
        return gamma, tape

    def forward(self, problem, name, keep):
        y, _ = cpu_backend.forward(problem, name, False)
        gamma, tape = self.memo_like(problem, name)
        gamma.copy_(problem.gamma)
        tape.fill_(len(problem.x))
        return y, (gamma, tape)

    def backward(self, problem, name, saved, grad_y, needs_grad):
        self.tapes_in_backward.append(saved[1].tolist())
        gradients = cpu_backend.backward(problem, name, (), grad_y, needs_grad)
        allocation = torch.cat([gradient.flatten() for gradient in gradients])
        parts = allocation.split([gradient.numel() for gradient in gradients])
        return [part.view_as(gradient) for part, gradient in zip(parts, gradients, strict=True)]


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
@torch._dynamo.config.patch(recompile_limit=1)
def test_a_fixed_tape_is_kept_when_compiled_but_not_when_exported(compiler, monkeypatch):
    layer = tel.TreeEnsemble(3, 2, 2, 2, backend="cpu")
    batches = [torch.randn(rows, 3) for rows in (5, 9)]
    expected = [with_gradients(layer, layer, x) for x in batches]

    backend = BackendWithFixedTape()
    monkeypatch.setitem(dispatch.BACKENDS, "cpu", backend)
    compiled = torch.compile(layer, fullgraph=True, backend=compiler)
    for x, results in zip(batches, expected, strict=True):
        torch._dynamo.mark_dynamic(x, 0)
        assert_close(with_gradients(compiled, layer, x), results, 1e-5)
    assert backend.tapes_in_backward == [[5] * 11, [9] * 19]

    graph = torch.export.export(layer, (batches[0].detach(),)).graph
    operator = torch.ops.tel_triton.forward_with_memo.default
    (call,) = graph.find_nodes(op="call_function", target=operator)
    _y, _gamma, tape = call.meta["val"]
    assert tape.numel() == 0


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_compiled_graph_holds_the_kernels_stamp_as_a_constant(dynamic):
    """Otherwise Inductor's cache would give a later release the tape sizes of this one."""
    graphs = []

    def record_graph(graph, _inputs):
        graphs.append(graph)
        return graph

    layer = tel.TreeEnsemble(3, 2, 2, 2, backend="cpu")
    torch.compile(layer, backend=record_graph, dynamic=dynamic, fullgraph=True)(torch.randn(5, 3))
    (graph,) = graphs
    assert f", {operators.kernels_stamp()})" in graph.code
