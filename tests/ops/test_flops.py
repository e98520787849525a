"""What `FlopCounterMode` counts, and what other dispatch modes and the profiler see."""

from itertools import product

import pytest
import torch
from cases import CPU, as_inputs, assert_close, make, python, run, small_layer
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

import tel_triton as tel
from tel_triton import dispatch

# For 5 rows, 3 features, 2 outputs and 4 trees of depth 3.
SIZES = (5, 3, 2, 4, 3)
SPLIT_FLOPS = 2 * 5 * 4 * 7 * 3
LEAF_FLOPS = 2 * 5 * 4 * 8 * 2
FORWARD_FLOPS = SPLIT_FLOPS + LEAF_FLOPS


def count(function, *arguments, **options):
    with FlopCounterMode(display=False) as counter:
        function(*arguments, **options)
    return counter.get_total_flops()


@pytest.mark.parametrize(
    ("backend", "sparse_grad"),
    [
        *product([*CPU, "reference"], [False, True]),
        pytest.param("triton_sparse", True, marks=pytest.mark.kernels),
        pytest.param("triton_dense", False, marks=pytest.mark.kernels),
    ],
)
def test_forward_and_backward_count_every_node(backend, sparse_grad):
    inputs = as_inputs(make(*SIZES), backend)
    options = {"backend": backend, "sparse_grad": sparse_grad}
    assert count(tel.tree_ensemble, *inputs, **options) == FORWARD_FLOPS
    assert count(lambda: tel.tree_ensemble(*inputs, **options).sum().backward()) == (
        3 * FORWARD_FLOPS
    )

    # Backward counts the same after a forward that was not counted, and computes the same.
    expected = run(make(*SIZES), "reference", grad_y=torch.ones(5, 2))[1:]
    for tensor in inputs:
        tensor.grad = None
    assert count(tel.tree_ensemble(*inputs, **options).sum().backward) == 2 * FORWARD_FLOPS
    assert [tensor.grad.is_sparse for tensor in inputs] == [False, *[sparse_grad] * 3]
    assert_close([tensor.grad.to_dense() for tensor in inputs], expected)


@pytest.mark.parametrize("wanted", range(4))
@pytest.mark.parametrize("sizes", [SIZES, (1, 1, 1, 1, 1)])
@pytest.mark.parametrize("options", [{}, {"routing": "hard"}, {"sum_trees": False}], ids=str)
def test_the_count_is_that_of_the_references_products(options, sizes, wanted):
    needs_grad = [index == wanted for index in range(4)]
    counts = [
        count(run, make(*sizes), backend, needs_grad=needs_grad, **options)
        for backend in ("cpu", "reference")
    ]
    assert counts[0] == counts[1] > 0


@pytest.mark.parametrize("backend", [*CPU, "reference"])
def test_torch_func_is_counted_and_traced(backend):
    x, *weights = make(*SIZES)
    gradient = torch.func.grad(lambda x: tel.tree_ensemble(x, *weights, backend=backend).sum())
    assert count(gradient, x) == 2 * FORWARD_FLOPS
    assert_close([make_fx(gradient)(x)(-x)], [gradient(-x)], 1e-6)


def test_make_fx_records_a_layer_with_sparse_gradients():
    layer = small_layer("cpu", sparse_grad=True)

    def step(x):
        y = layer(x)
        (gradient,) = torch.autograd.grad(y.sum(), layer.split_weight)
        return y, gradient.to_dense()

    x = torch.randn(5, 3)
    assert_close(make_fx(step)(x)(-x), step(-x), 1e-6)


def test_counting_keeps_a_sparse_step_sparse(monkeypatch):
    monkeypatch.setattr(dispatch, "backward", lambda *_: pytest.fail("made a dense gradient"))
    layer = tel.TreeEnsemble(3, 2, 4, 3, sparse_grad=True, backend="cpu")
    x = torch.randn(5, 3, requires_grad=True)
    assert count(lambda: layer(x).sum().backward()) == 3 * FORWARD_FLOPS


COUNT_AFTER_A_LATE_IMPORT = """
import sys
import torch
import tel_triton as tel

assert "torch.utils.flop_counter" not in sys.modules
from torch.utils.flop_counter import FlopCounterMode

with torch.device("meta"):
    layer = tel.TreeEnsemble(3, 2, 4, 3, backend="cpu")
    x = torch.empty(5, 3)
with FlopCounterMode(display=False) as counter:
    layer(x)
print(counter.get_total_flops())
"""


@pytest.mark.parametrize("is_imported_first", [False, True])
def test_the_order_of_imports_does_not_matter(is_imported_first):
    script = COUNT_AFTER_A_LATE_IMPORT
    if is_imported_first:
        script = "import torch.utils.flop_counter" + script.replace("not in", "in")
    assert int(python("-c", script)) == FORWARD_FLOPS


def test_a_profile_names_the_layer():
    layer = small_layer("cpu")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        layer(torch.randn(5, 3)).sum().backward()
    names = {event.key for event in profile.key_averages()}
    assert {"EagerTreeEnsemble", "EagerTreeEnsembleBackward"} <= names
