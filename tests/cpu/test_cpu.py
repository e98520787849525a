"""The CPU backend's choice, workspace and threads."""

import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from cases import CPU, ROUTINGS, assert_accurate, assert_close, exact, make, run

import tel_triton as tel
from tel_triton.bench import timing
from tel_triton.cpu import backend, threads, walk, wide
from tel_triton.problem import WORKSPACE_BYTES


@pytest.fixture
def kernels(monkeypatch, two_threads):
    """The (name, parts) of each kernel that runs."""
    seen, original = [], threads.run
    monkeypatch.setattr(
        threads,
        "run",
        lambda kernel, team, parts, *rest: (
            seen.append((kernel.__name__, parts)) or original(kernel, team, parts, *rest)
        ),
    )
    return seen


@pytest.mark.parametrize(
    ("name", "gamma", "expected"),
    [
        ("auto", 0.1, ["walk", "replay"]),
        ("auto", 100, ["visit", "visit"]),
        ("cpu", 100, ["walk", "replay"]),
        ("cpu_dense", 0.1, ["visit", "visit"]),
    ],
)
def test_auto_chooses_by_sparsity_and_a_name_does_not(name, gamma, expected, kernels, monkeypatch):
    monkeypatch.setattr("cases.DEVICE", "cpu")
    assert_accurate(make(200, 32, 4, 9, 7), name, gamma=gamma)
    assert kernels == [(kernel, 2) for kernel in expected]


@pytest.mark.parametrize("sum_trees", [True, False])
@pytest.mark.parametrize("routing", ROUTINGS)
@pytest.mark.parametrize("chunks", [1, 3])
def test_wide_rows_take_library_products_in_chunks(chunks, routing, sum_trees, kernels, monkeypatch):
    if chunks > 1:
        monkeypatch.setattr(wide, "_chunk_rows", lambda *_: 70)
    tensors = make(200, 260, 7, 9, 5, bias=sum_trees)
    assert_accurate(tensors, "cpu_dense", routing=routing, sum_trees=sum_trees)
    assert [name for name, _ in kernels] == ["route_trees"] * 2 * chunks


def test_wide_rows_stay_within_the_workspace(kernels):
    tensors = make(4096, 192, 1, 32, 9)  # one float32 for each row and leaf would be 268 MB
    assert timing.peak_bytes(lambda: run(tensors, "cpu_dense"), torch.device("cpu")) < WORKSPACE_BYTES * 0.6
    assert {name for name, _ in kernels} == {"route_trees"}


def test_backward_walks_again_when_the_tape_is_too_small(kernels, monkeypatch):
    monkeypatch.setattr(backend, "WORKSPACE_BYTES", 200_000)
    assert_accurate(make(300, 8, 2, 5, 8), "cpu", gamma=3)
    assert [name for name, _ in kernels] == ["walk", "walk"]


@pytest.mark.parametrize("gamma", [4, 1000])
def test_a_row_too_large_for_one_list_is_walked_in_pieces(gamma):
    tensors = make(3, 2, 2, 2, 15)
    assert tel.reached_leaves(*tensors[:2], tensors[3], gamma=gamma, backend="cpu").max() > walk.MAX_PATHS
    assert_accurate(tensors, "cpu", gamma=gamma)


@pytest.mark.parametrize("name", CPU)
def test_memory_when_every_leaf_is_reached(name, two_threads):
    tensors = make(2048, 2, 1, 40, 10)  # one float32 for each row and leaf would be 335 MB
    assert timing.peak_bytes(lambda: run(tensors, name, gamma=1e3), torch.device("cpu")) < WORKSPACE_BYTES / 8


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float64, 1e-12)])
def test_large_gradients_start_as_fresh_pages(dtype, tolerance):
    tensors = make(4, 1100, 2, 1, 13, dtype=dtype)
    assert tensors[1].nbytes > backend.FRESH_PAGES_BYTES
    results = run(tensors, "cpu")
    assert_close(results, exact(tensors), tolerance)
    assert (results[2].dtype, results[2].data_ptr() % 64) == (dtype, 0)


def test_dense_refuses_what_it_has_no_room_for():
    tensors = make(1, 1, 1, 1, 20)
    with pytest.raises(ValueError, match="'cpu_dense' has no room for depth 20"):
        tel.tree_ensemble(*tensors, backend="cpu_dense")
    assert_close([tel.tree_ensemble(*tensors, gamma=100)], exact(tensors, gamma=100)[:1])


def test_rows_past_32_bit_offsets():
    x = torch.empty(2**31 // 4096 + 16, 4096)  # 8.6 GB of pages that are read as zeros, and never stored
    x[-4:], *weights = make(4, 4096, 2, 1, 1)
    assert_close([tel.tree_ensemble(x, *weights, backend="cpu")[-4:]], exact([x[-4:], *weights])[:1])


@pytest.mark.parametrize("name", CPU)
def test_output_does_not_depend_on_the_number_of_threads(name, two_threads):
    tensors = make(300, 32, 4, 10, 6)
    shared = tel.tree_ensemble(*tensors, backend=name)
    torch.set_num_threads(1)
    assert torch.equal(shared, tel.tree_ensemble(*tensors, backend=name))


def test_callers_on_several_threads(two_threads):
    tensors = make(256, 8, 2, 10, 6)
    with ThreadPoolExecutor(3) as pool:
        for results in pool.map(lambda _: run(tensors, "cpu"), range(6)):
            assert_close(results, exact(tensors))


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.skipif(torch.cuda.is_available(), reason="PyTorch refuses autograd after a fork once it has used a GPU")
def test_a_forked_child_still_has_threads(kernels):
    tensors = make(256, 8, 2, 10, 6)  # small enough that PyTorch itself stays off OpenMP
    expected = run(tensors, "cpu")

    def child():
        assert all(map(torch.equal, run(tensors, "cpu"), expected))
        assert kernels[-1] == ("replay", 2)

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(120)
    assert process.exitcode == 0


@pytest.mark.parametrize("name", CPU)
def test_sums_over_millions_of_rows(name):
    tensors, options = make(2**22, 2, 1, 1, 2), {"grad_y": torch.ones(2**22, 1)}
    assert_close(run(tensors, name, **options), exact(tensors, **options))
