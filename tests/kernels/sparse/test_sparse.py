"""The sparse algorithm's tape, chunks and sums, and the work that it leaves undone."""

import pytest
import torch
from cases import KERNELS, assert_accurate, assert_close, error, exact, make, run, use_settings

import tel_triton as tel

pytest.importorskip("triton")

from tel_triton.kernels.sparse import launcher

pytestmark = [
    pytest.mark.kernels,
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
]  # NumPy's, on NaN
ON_TRITON = [
    each for each in KERNELS if not isinstance(each, str) and each.values[0].startswith("triton")
]


@pytest.mark.emulated
def test_eight_outputs_of_each_tree_in_half_precision():
    """Triton 3.6 compiles the walk for just these only if its tiles have the right rank."""
    tensors = make(9, 16, 8, 3, 4, dtype=torch.bfloat16)
    assert_close(
        run(tensors, "triton_sparse", sum_trees=False), exact(tensors, sum_trees=False), 2**-8
    )


@pytest.mark.parametrize(("size", "rows"), [(1, 40), (400, 9)])  # the second keeps its tape
@pytest.mark.emulated
def test_the_walk_in_chunks_of_rows_and_trees(size, rows, sum_trees, monkeypatch):
    monkeypatch.setattr(launcher, "SUM_BYTES", size)
    monkeypatch.setattr(launcher, "WORKSPACE_BYTES", 1)
    monkeypatch.setattr(launcher, "FLAG_DEPTH", 2)
    assert_accurate(make(rows, 3, 2, 3, 2), "triton_sparse", sum_trees=sum_trees)


@pytest.mark.emulated
def test_groups_whose_sums_have_no_room_are_walked_again_in_smaller_ones(
    sum_trees, deterministic, monkeypatch, launches
):
    use_settings(monkeypatch, walk_programs=0)
    monkeypatch.setattr(launcher.SparseLauncher, "_float64_trees", 2)
    monkeypatch.setattr(launcher, "SUM_BYTES", 32 * 3 * 4)  # for one warp's rows
    assert_accurate(make(9, 3, 2, 5, 2), "triton_sparse", sum_trees=sum_trees)
    walks = [
        (each["step"], each.get("is_kept"))
        for name, _, each in launches
        if name.startswith("sparse")
    ]
    assert walks == [(5, None), *[(2, 0)] * 4]


@pytest.mark.parametrize(("programs", "dtype"), [(0, torch.bfloat16), (16, torch.float32)])
@pytest.mark.emulated
def test_a_tape_that_fills(programs, dtype, either_mode, monkeypatch):
    use_settings(monkeypatch, walk_programs=programs)
    monkeypatch.setattr(
        launcher, "TAPE_BYTES", 8 * 32 * 2 * 16
    )  # room for 16 records, and no more than one path's
    tensors = make(7, 3, 2, 2, 3, dtype=dtype)
    assert_close(
        run(tensors, "triton_sparse", gamma=3),
        exact(tensors, gamma=3),
        max(1e-5, torch.finfo(dtype).eps / 2),
    )


@pytest.mark.parametrize("gamma", [2, 100])
@pytest.mark.emulated
def test_a_forks_gradient_is_the_same_however_many_tapefuls_it_takes(gamma, monkeypatch):
    tensors, grad_y, found = make(1, 3, 2, 2, 5), torch.randn(1, 2), []
    for programs, size in (
        (0, launcher.TAPE_BYTES),
        (1, 1),
    ):  # the settings tell the two plans apart
        use_settings(monkeypatch, walk_programs=0, block_programs=programs)
        monkeypatch.setattr(launcher, "TAPE_BYTES", size)
        found.append(run(tensors, "triton_sparse", gamma=gamma, grad_y=grad_y)[2:])
    assert all(map(torch.equal, *found))


@pytest.mark.parametrize(("features", "outputs"), [(3, 2), (70, 131)])
@pytest.mark.parametrize(
    ("gamma", "tape_bytes"), [(0.3, 2**20), (3, 1)], ids=["whole tape", "filled tape"]
)
@pytest.mark.emulated
def test_sums_are_zeroed_and_read_wherever_they_are_touched(
    features, outputs, gamma, tape_bytes, either_mode, monkeypatch, launches
):
    use_settings(
        monkeypatch, walk_programs=0, block_programs=tape_bytes
    )  # the second tells the plans apart
    monkeypatch.setattr(launcher, "FLAG_DEPTH", 5)
    monkeypatch.setattr(launcher, "TAPE_BYTES", tape_bytes)
    monkeypatch.setattr(launcher.SparseLauncher, "_float64_trees", 2)
    monkeypatch.setattr(
        torch, "empty_like", lambda like, **options: torch.full_like(like, torch.nan, **options)
    )
    tensors = make(9, features, outputs, 2, 5, dtype=torch.bfloat16)
    assert_close(run(tensors, "triton_sparse", gamma=gamma), exact(tensors, gamma=gamma), 2**-8)
    assert "flag_touched" in [name for name, *_ in launches]


def test_untouched_sums_cost_nothing(traffic):
    moved = []
    for depth in (launcher.FLAG_DEPTH - 1, launcher.FLAG_DEPTH):
        traffic.update(load=0, store=0)
        tensors = make(2, 32, 32, 1, depth, dtype=torch.bfloat16, bias=False)
        run(tensors, "triton_sparse", gamma=0.1)
        moved.append(traffic["store"] / (tensors[1].nbytes + tensors[2].nbytes))
    assert moved[0] > 3 > 1.1 > moved[1] > 1


def test_many_rows_are_summed_in_float64(monkeypatch):
    monkeypatch.setattr(launcher, "SLAB_ROWS", 16)
    assert_accurate(make(20, 3, 2, 2, 2), "triton_sparse")
    one_leaf, grad_y = (
        [torch.ones(32, 1), torch.ones(1, 1, 1), torch.ones(1, 2, 1)],
        torch.ones(32, 1),
    )
    grad_y[:16] = 2**21  # a running total of these is too large to notice a 1
    assert run(one_leaf, "triton_sparse", grad_y=grad_y)[-1].flatten().tolist() == [2**25 + 16, 0]


@pytest.mark.parametrize("chunks", [1, 2])
@pytest.mark.emulated
def test_the_deterministic_walk_sums_alike_in_any_order(
    chunks, deterministic, monkeypatch, launches
):
    use_settings(monkeypatch, block_programs=chunks)  # it tells the plans apart
    monkeypatch.setattr(launcher, "SUM_BYTES", 64 * 3 * 8 // chunks)
    (x, *weights), grad_y = make(64, 3, 2, 1, 2, dtype=torch.float64), torch.randn(64, 2).double()
    grad_y[32:] *= 1000  # so a bound from one chunk would be another
    forwards = run([x, *weights], "triton_sparse", grad_y=grad_y)
    backwards = run([x.flip(0), *weights], "triton_sparse", grad_y=grad_y.flip(0))
    assert all(map(torch.equal, forwards[2:], backwards[2:]))
    assert [name for name, *_ in launches].count("sparse_forward_kernel") == 2 * chunks
    assert max(map(error, forwards, exact([x, *weights], grad_y=grad_y))) < 1e-12


def test_the_walks_loads_follow_the_depth_and_not_the_size(traffic):
    loaded = []
    for depth in (7, 14):
        traffic["load"] = 0
        tel.tree_ensemble(*make(16, 8, 2, 1, depth), backend="triton_sparse", gamma=1e-9)
        loaded.append(traffic["load"])
    assert 0 < loaded[1] <= 2.1 * loaded[0]


@pytest.mark.parametrize("is_compiled", [False, True])
def test_the_walks_backward_visits_only_forks_and_reached_leaves(traffic, is_compiled):
    def forward(*tensors):
        return tel.tree_ensemble(*tensors, gamma=0.1, backend="triton_sparse")

    rows, features, outputs = 32, 64, 3
    x, split_weight, _, split_bias = tensors = make(rows, features, outputs, 1, 8)
    leaves = (
        tel.reached_leaves(x, split_weight, split_bias, gamma=0.1, backend="reference").sum().item()
    )
    forks = leaves - rows
    function = (
        torch.compile(forward, backend="aot_eager", fullgraph=True) if is_compiled else forward
    )
    y = function(x, *(tensor.requires_grad_() for tensor in tensors[1:]))
    traffic["load"] = 0
    y.sum().backward()
    assert forks > 0
    assert traffic["atomic"] == 4 * (forks * (features + 1) + leaves * outputs)
    assert traffic["load"] < 4 * features * (
        rows + 2 * forks
    )  # one path for each row would be 8 * rows
