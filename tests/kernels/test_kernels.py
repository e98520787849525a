"""What the Triton kernels do and leave undone: their work, their launches, and the choice between them."""

import pytest
import torch
from cases import DEVICE, TRITON, assert_accurate, make, run

import tel_triton as tel
from tel_triton import dispatch
from tel_triton.problem import WORKSPACE_BYTES, Shape
from tel_triton.routing import SMOOTH_STEP

pytest.importorskip("triton")
from triton.runtime.jit import KernelInterface

from tel_triton.bench import offline
from tel_triton.kernels import backend, choice, dense, sparse, tiles


def test_sparse_loads_follow_the_depth_and_not_the_size(traffic):
    loaded = []
    for depth in (7, 14):
        traffic["load"] = 0
        run(make(16, 8, 2, 1, depth), "triton_sparse", gamma=1e-9)
        loaded.append(traffic["load"])
    assert 0 < loaded[1] <= 2.1 * loaded[0]


def test_sparse_backward_writes_only_fractional_nodes_and_reached_leaves(traffic):
    rows, features, outputs, trees = 9, 8, 3, 2
    x, split_weight, _, split_bias = tensors = make(rows, features, outputs, trees, 5)
    leaves = tel.reached_leaves(x, split_weight, split_bias, gamma=0.4, backend="reference").sum().item()
    fractional = leaves - rows * trees
    run(tensors, "triton_sparse", gamma=0.4, wanted=[False, True, True, True])
    assert fractional > 0
    assert traffic["atomic"] == 4 * (fractional * (features + 1) + leaves * outputs)


@pytest.mark.parametrize("name", TRITON)
def test_frozen_parts_cost_less(name, traffic):
    work = []
    for wanted in ([True] * 4, [False, False, True, False], [False, True, False, True], [True, False, False, False]):
        traffic.update(load=0, atomic=0)
        run(make(4, 8, 2, 1, 2), name, gamma=9, wanted=wanted)
        work.append(traffic["load"] + traffic["atomic"])
    assert max(work[1:]) < work[0]


@pytest.mark.parametrize("name", TRITON)
def test_forward_and_deterministic_backward_have_no_atomics(name, traffic, request):
    tensors = make(3, 4, 2, 2, 7 if name == "triton_dense" else 2)
    tel.tree_ensemble(*tensors, backend=name)
    request.getfixturevalue("deterministic")
    run(tensors, name)
    assert traffic["store"] > 0
    assert traffic["atomic"] == 0


@pytest.mark.parametrize("is_deterministic", [False, True])
def test_each_slab_of_rows_is_summed_apart(is_deterministic, monkeypatch, request):
    if is_deterministic:
        request.getfixturevalue("deterministic")
    monkeypatch.setattr(tiles, "settings_for", lambda _: tiles.Settings())  # tiles of 16 rows
    monkeypatch.setattr(sparse, "SLAB_ROWS", 16)
    assert_accurate(make(20, 3, 2, 2, 2), "triton_sparse")
    one_leaf, grad_y = [torch.ones(32, 1), torch.ones(1, 1, 1), torch.ones(1, 2, 1)], torch.ones(32, 1)
    grad_y[:16] = 2**21  # a running total of these is too large to notice a 1
    assert run(one_leaf, "triton_sparse", grad_y=grad_y)[-1].flatten().tolist() == [2**25 + 16, 0]


@pytest.mark.parametrize(("gamma", "loser"), [(0.01, dense), (100, sparse)])
@pytest.mark.parametrize("sum_trees", [True, False])
def test_the_device_chooses_by_sparsity(gamma, loser, sum_trees, launches, monkeypatch):
    tensors = make(5, 4, 2, 2, 8)
    assert_accurate(tensors, "triton", gamma=gamma, sum_trees=sum_trees)
    expected = ["probe_kernel", "sparse_forward", "dense_forward", "sparse_backward", "dense_backward"]
    assert [name for name, *_ in launches] == expected
    for function in ("forward", "backward"):  # the other kernel does it all
        monkeypatch.setattr(loser, function, lambda *_: None)
    assert_accurate(tensors, "triton", gamma=gamma, sum_trees=sum_trees)


def test_the_probe_estimates_the_splits_reached():
    x, split_weight, leaf_weight, split_bias = (tensor.to(DEVICE) for tensor in make(300, 8, 1, 5, 8))
    problem = dispatch.Problem(
        x, split_weight, leaf_weight, split_bias, torch.tensor(1.0, device=DEVICE), SMOOTH_STEP, True, x.dtype
    )
    estimate = choice.probe(problem, tiles.plan(problem.shape, True, False, tiles.Settings()).walk, 1.0).mean()
    splits = (tel.decision_path(x, split_weight, split_bias).node < 255).sum() / (300 * 5)
    assert 0.75 < estimate / splits < 1.33


@pytest.mark.parametrize(
    ("depth", "routing", "kernel"), [(4, "smooth_step", "dense"), (8, "logistic", "dense"), (8, "hard", "sparse")]
)
def test_some_shapes_need_no_probe(depth, routing, kernel, launches, monkeypatch):
    monkeypatch.setattr(tiles, "settings_for", lambda _: tiles.Settings())
    run(make(2, 2, 1, 1, depth), "triton", routing=routing)
    assert [name for name, *_ in launches] == [f"{kernel}_forward", f"{kernel}_backward"]


@pytest.mark.parametrize("name", ["triton", "triton_dense", "triton_sparse"])
@pytest.mark.parametrize(
    "shape",
    [
        (65_536, 64, 8, 256, 10),  # 17 billion leaves
        (16, 4, 1000, 70_000, 1),  # more trees than a grid's second axis takes
        (2**23 + 16, 256, 2, 1, 8),  # and more tiles of rows
        (2**24, 64, 8, 64, 10),  # too large for a gradient for every slab
        (4096, 1024, 100, 320, 6),  # too large for library products
        (1000, 8, 20_000, 64, 8),  # partial sums would be large
    ],
)
def test_launches_and_workspace_are_bounded(shape, name, monkeypatch):
    grids, allocated = [], []
    monkeypatch.setattr(
        KernelInterface, "__getitem__", lambda _, grid: lambda *args, **__: grids.append(grid) or allocated.extend(args)
    )
    problem = offline.meta_problem(Shape(*shape))
    y, memo = dispatch.forward(problem, name, keep=True)
    gradients = dispatch.backward(problem, name, memo, y, [True] * 4)
    assert len(grids) <= 5
    assert all(len(grid) == 1 and 0 < grid[0] < 2**31 for grid in grids)
    own = {id(tensor) for tensor in (*problem, y, *gradients)}
    workspace = {id(tensor): tensor.nbytes for tensor in allocated if torch.is_tensor(tensor) and id(tensor) not in own}
    assert sum(workspace.values()) <= WORKSPACE_BYTES


def test_batch_sizes_and_gammas_share_one_set_of_constants(monkeypatch):
    constants = set()
    monkeypatch.setattr(
        KernelInterface,
        "__getitem__",
        lambda kernel, _: lambda *_, **options: constants.add((kernel, *options.items())),
    )
    for rows in range(1, 5000, 100):
        backend.forward(offline.meta_problem(Shape(rows, 8, 2, 10, 8)), "triton", False)
    assert len(constants) == 3


def test_precision_follows_pytorch(launches):
    try:
        for precision in ("highest", "high"):
            torch.set_float32_matmul_precision(precision)
            tel.tree_ensemble(*(tensor.to(DEVICE) for tensor in make(1, 1, 1, 1, 1)), backend="triton_dense")
    finally:
        torch.set_float32_matmul_precision("highest")
    assert [options["PRODUCTS"] for *_, options in launches] == [3, 1]
