"""The CPU backend's choice, workspace and threads."""

import multiprocessing
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle

import numpy as np
import pytest
import torch
from cases import CPU, ROUTINGS, assert_accurate, assert_close, exact, make, run

import tel_triton as tel
from tel_triton import Routing, cpu
from tel_triton.bench import timing
from tel_triton.cpu import backend, blocked_sums, dense, sparse, threads, wide
from tel_triton.cpu.arrays import Operands
from tel_triton.cpu.routing import branches, loops
from tel_triton.problem import WORKSPACE_BYTES
from tel_triton.routing.formula import NUMPY


@pytest.fixture(autouse=True)
def _always_a_team(monkeypatch):
    """Or else a busy machine would run these tests on one thread."""
    monkeypatch.setattr(threads, "_alone_until", 0.0)
    monkeypatch.setattr(threads, "_owed", 0.0)
    monkeypatch.setattr(threads, "MOST_SECONDS_OF_REST", 0)


@pytest.fixture
def kernels(monkeypatch, two_threads):
    """The (name, parts) of each kernel that runs."""
    seen, original = [], threads.run
    monkeypatch.setattr(
        threads,
        "run",
        lambda kernel, parts, *rest: (
            seen.append((kernel.__name__, parts)) or original(kernel, parts, *rest)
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
def test_wide_rows_take_library_products_in_chunks(
    chunks, routing, sum_trees, kernels, monkeypatch
):
    if chunks > 1:
        monkeypatch.setattr(wide, "_chunk_rows", lambda *_: 70)
    tensors = make(200, 260, 7, 9, 5, bias=sum_trees)
    assert_accurate(tensors, "cpu_dense", routing=routing, sum_trees=sum_trees)
    assert [name for name, _ in kernels] == ["route_trees"] * 2 * chunks


def test_wide_rows_stay_within_the_workspace(kernels):
    tensors = make(4096, 192, 1, 32, 9)  # one float32 for each row and leaf would be 268 MB
    assert (
        timing.peak_bytes(lambda: run(tensors, "cpu_dense"), torch.device("cpu"))
        < WORKSPACE_BYTES * 0.6
    )
    assert {name for name, _ in kernels} == {"route_trees"}


def test_backward_walks_again_when_the_tape_is_too_small(kernels, monkeypatch):
    monkeypatch.setattr(backend, "WORKSPACE_BYTES", 200_000)
    assert_accurate(make(300, 8, 2, 5, 8), "cpu", gamma=3)
    assert [name for name, _ in kernels] == ["walk", "walk"]


@pytest.mark.parametrize("gamma", [4, 1000])
def test_a_row_too_large_for_one_list_is_walked_in_pieces(gamma):
    tensors = make(3, 2, 2, 2, 15)
    assert (
        tel.reached_leaves(*tensors[:2], tensors[3], gamma=gamma, backend="cpu").max()
        > sparse.MAX_PATHS
    )
    assert_accurate(tensors, "cpu", gamma=gamma)


@pytest.mark.parametrize("name", CPU)
def test_memory_when_every_leaf_is_reached(name, two_threads):
    tensors = make(2048, 2, 1, 40, 10)  # one float32 for each row and leaf would be 335 MB
    assert (
        timing.peak_bytes(lambda: run(tensors, name, gamma=1e3), torch.device("cpu"))
        < WORKSPACE_BYTES / 8
    )


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float64, 1e-12)])
def test_large_gradients_start_as_fresh_pages(dtype, tolerance):
    tensors = make(4, 1100, 2, 1, 13, dtype=dtype)
    assert tensors[1].nbytes > backend.FRESH_PAGES_BYTES
    results = run(tensors, "cpu")
    assert_close(results, exact(tensors), tolerance)
    assert (results[2].dtype, results[2].data_ptr() % 64) == (dtype, 0)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("auto", {"gamma": 0.3}),
        ("auto", {"gamma": 100}),
        ("cpu", {"sparse_grad": True}),
        ("cpu", {"routing": "hard"}),
    ],
)
@pytest.mark.parametrize("bias", [True, False])
def test_bfloat16_weights_read_in_place_give_what_their_copies_do(bias, name, options, monkeypatch):
    monkeypatch.setattr("cases.DEVICE", "cpu")
    tensors = make(
        9, 45, 47, 3, 6, bias=bias, dtype=torch.bfloat16
    )  # these widths take every size of vector
    copied = run(tensors, name, **options)
    monkeypatch.setattr(backend, "MIN_NARROW_BYTES", 0)
    for got, expected in zip(run(tensors, name, **options), copied, strict=True):
        assert torch.equal(got.to_dense(), expected.to_dense())


def test_a_row_through_a_deep_bfloat16_layer_copies_no_weights():
    tensors = make(1, 45, 47, 3, 14, dtype=torch.bfloat16)
    tel.tree_ensemble(*tensors, gamma=0.3)  # compiling takes memory too
    assert (
        timing.peak_bytes(lambda: tel.tree_ensemble(*tensors, gamma=0.3), torch.device("cpu"))
        < tensors[1].nbytes / 4
    )


def test_dense_refuses_what_it_has_no_room_for():
    tensors = make(1, 1, 1, 1, 20)
    with pytest.raises(ValueError, match="'cpu_dense' has no room for depth 20"):
        tel.tree_ensemble(*tensors, backend="cpu_dense")
    assert_close([tel.tree_ensemble(*tensors, gamma=100)], exact(tensors, gamma=100)[:1])


def test_rows_past_32_bit_offsets():
    x = torch.empty(
        2**31 // 4096 + 16, 4096
    )  # 8.6 GB of pages that are read as zeros, and never stored
    x[-4:], *weights = make(4, 4096, 2, 1, 1)
    assert_close(
        [tel.tree_ensemble(x, *weights, backend="cpu")[-4:]], exact([x[-4:], *weights])[:1]
    )


@pytest.mark.parametrize("name", CPU)
def test_output_does_not_depend_on_the_number_of_threads(name, two_threads):
    tensors = make(300, 32, 4, 10, 6)
    shared = tel.tree_ensemble(*tensors, backend=name)
    torch.set_num_threads(1)
    assert torch.equal(shared, tel.tree_ensemble(*tensors, backend=name))


@pytest.mark.skipif(not threads.HAS_OPENMP, reason="needs OpenMP")
@pytest.mark.parametrize(
    ("losses", "teams"),
    [([0.02], 2), ([0.04], 1), ([0.008], 4), ([0.02, -0.02], 8), ([0.02, 0.0, 0.0], 4)],
    ids=["large", "huge", "small", "paid off", "not paid off"],
)
def test_teams_that_lose_more_than_they_win_are_rested_and_the_sums_stay_the_same(
    losses, teams, two_threads, monkeypatch
):
    tensors, team, now, measured = make(300, 32, 4, 10, 6), threads._team(dense.visit), [0.0], []
    expected, reported = run(tensors, "cpu_dense"), cycle(losses)
    monkeypatch.setattr(
        threads, "_team", lambda _: lambda *given: measured.append(team(*given)) or next(reported)
    )
    monkeypatch.setattr(threads, "perf_counter", lambda: now[0])
    for name, value in {"_alone_until": 0.0, "_owed": 0.0, "MOST_SECONDS_OF_REST": 1}.items():
        monkeypatch.setattr(threads, name, value)
    for now[0] in (0.0, 0.0, 0.0, 0.6):
        assert all(map(torch.equal, run(tensors, "cpu_dense"), expected))
    assert len(measured) == teams
    now[0] = 0.9
    run(tensors, "cpu_dense")
    assert len(measured) > teams
    assert np.isfinite(measured).all()


def test_losses_within_the_error_of_their_estimate_never_add_up(monkeypatch):
    monkeypatch.setattr(threads, "MOST_SECONDS_OF_REST", 1)
    for _ in range(1000):
        threads._account(threads.MIN_SECONDS_LOST / 2)
    assert not threads.is_alone()


def test_a_caller_that_is_alone_zeroes_gradients_without_pytorchs_threads(monkeypatch):
    tensors = make(4, 200, 2, 1, 8)
    expected = exact(tensors)
    monkeypatch.setattr(threads, "is_alone", lambda: True)
    results = run(tensors, "cpu")
    assert_close(results, expected)
    assert not results[2].untyped_storage().resizable()  # the memory is NumPy's


def test_callers_on_several_threads(two_threads):
    tensors = make(256, 8, 2, 10, 6)
    with ThreadPoolExecutor(3) as pool:
        for results in pool.map(lambda _: run(tensors, "cpu"), range(6)):
            assert_close(results, exact(tensors))


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.skipif(
    torch.cuda.is_available(), reason="PyTorch refuses autograd after a fork once it has used a GPU"
)
@pytest.mark.parametrize(("name", "features"), [("cpu", 8), ("cpu_dense", 8), ("cpu_dense", 256)])
def test_a_forked_child_returns(name, features, two_threads):
    tensors = make(512, features, 2, 10, 6)
    expected = run(tensors, name)

    def child():
        assert_close(run(tensors, name), expected, 1e-6)
        assert (
            torch.ones(2**20).sum() == 2**20
        )  # PyTorch's own threads, which an estimator's `predict` uses
        assert torch.get_num_threads() == (
            2 if hasattr(cpu.OPENMP, "omp_pause_resource_all") else 1
        )

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(60)
    process.kill()
    assert process.exitcode == 0
    assert all(map(torch.equal, run(tensors, name), expected))


@pytest.mark.parametrize("name", CPU)
def test_a_python_pool_stands_in_for_openmp(name, kernels, monkeypatch):
    monkeypatch.setattr(threads, "HAS_OPENMP", False)
    before = threads._pool.cache_info()
    assert_accurate(make(200, 32, 4, 9, 7), name)
    assert threads._pool.cache_info() != before
    assert {parts for _, parts in kernels} == {2}


@pytest.mark.parametrize("name", CPU)
def test_sums_over_millions_of_rows(name):
    tensors, options = make(2**22, 2, 1, 1, 2), {"grad_y": torch.ones(2**22, 1)}
    assert_close(run(tensors, name, **options), exact(tensors, **options))


def test_sums_over_a_quarter_of_a_million_leaves():
    """The leaves are nearly equal, so x's gradient is a small difference of large sums."""
    x, split_weight, leaf_weight, split_bias = make(2, 2, 1, 1, 18)
    assert_accurate([x, split_weight, 0.7 + 0.01 * leaf_weight, split_bias], "cpu", gamma=1e4)


def test_a_lone_row_wider_than_the_scratch():
    assert_accurate(make(1, 300, 200, 2, 2), "cpu", gamma=5)


def test_auto_takes_library_products_for_wide_shallow_trees(kernels, monkeypatch):
    monkeypatch.setattr("cases.DEVICE", "cpu")
    assert_accurate(make(2000, 700, 100, 5, 3), "auto", gamma=3)
    assert [name for name, _ in kernels] == ["route_trees"] * 2


def test_equal_terms_in_a_tree_too_large_to_copy():
    """Equal terms round the same way each time."""
    x, *weights = make(3, 2, 1, 1, 22)
    options, copies = {"gamma": 0.2, "routing": "smooth_step"}, 2**17
    assert sum(weight.nbytes for weight in weights) > WORKSPACE_BYTES // 4
    x = x[tel.reached_leaves(x, weights[0], weights[2], **options)[:, 0] > 1][:1]
    once = run([x, *weights], "cpu", grad_y=torch.full((1, 1), 0.1), **options)[2:]
    many = run(
        [x.expand(copies, 2), *weights], "cpu", grad_y=torch.full((copies, 1), 0.1), **options
    )[2:]
    assert all(gradient.any() for gradient in once)
    assert_close(many, [copies * gradient for gradient in once], 5e-5)


@pytest.mark.parametrize("slots", [1, 8, blocked_sums.MOST_SLOTS])
@pytest.mark.parametrize("has_tape", [True, False])
def test_the_stash_loses_nothing(has_tape, slots, kernels, monkeypatch):
    monkeypatch.setattr(blocked_sums, "MOST_SLOTS", slots)
    if not has_tape:
        monkeypatch.setattr(backend, "WORKSPACE_BYTES", 2_000_000)
    assert_accurate(
        make(5 * blocked_sums.SUM_CHUNK_ROWS + 7, 3, 5, 3, 5), "cpu", gamma=2, sum_trees=has_tape
    )
    assert kernels[-1] == ("replay" if has_tape else "walk", 2)


@pytest.mark.parametrize("needs_grad", [[True] * 4, [False, False, True, False]])
@pytest.mark.parametrize(("features", "kernel"), [(5, "visit"), (200, "route_trees")])
def test_each_slab_reads_its_own_rows(features, kernel, needs_grad, kernels, monkeypatch):
    monkeypatch.setattr(backend, "SLAB_ROWS", 150)
    assert_accurate(
        make(400, features, 3, 4, 4), "cpu_dense", needs_grad=needs_grad, sum_trees=needs_grad[0]
    )
    assert [name for name, _ in kernels] == [kernel] * 4


@pytest.mark.parametrize("sum_trees", [True, False])
@pytest.mark.parametrize(("features", "kernel"), [(20, "visit"), (200, "route_trees")])
def test_large_trees_take_turns_at_the_room_for_a_slab(
    features, kernel, sum_trees, kernels, monkeypatch
):
    tensors = make(400, features, 3, 5, 4)
    monkeypatch.setattr(backend, "SLAB_ROWS", 150)
    grad_y_bytes = 0 if sum_trees else 150 * 5 * 3 * 4
    monkeypatch.setattr(
        backend,
        "SLAB_BYTES",
        (sum(weight.nbytes for weight in tensors[1:]) + grad_y_bytes) * 2 // 5,
    )
    assert_accurate(tensors, "cpu_dense", sum_trees=sum_trees)
    assert [name for name, _ in kernels] == [kernel] * (1 + 3 * 3)


def test_a_tree_with_no_room_for_a_slab_stays_within_the_workspace(kernels, monkeypatch):
    monkeypatch.setattr(
        backend, "SLAB_ROWS", 3
    )  # 65,536 rows would take minutes, and need the same room
    tensors, results = make(8, 4200, 1, 1, 14), []
    assert tensors[1].nbytes > WORKSPACE_BYTES
    peak = timing.peak_bytes(lambda: results.extend(run(tensors, "cpu_dense")), torch.device("cpu"))
    assert peak - sum(result.nbytes for result in results) < WORKSPACE_BYTES
    assert [name for name, _ in kernels] == ["route_trees", "walk"]
    assert_close(results, run(tensors, "cpu"))


def test_outputs_too_wide_to_copy_for_a_slab_are_walked(kernels, monkeypatch):
    tensors = make(400, 2, 50, 5, 1)
    monkeypatch.setattr(backend, "SLAB_ROWS", 150)
    monkeypatch.setattr(backend, "SLAB_BYTES", sum(weight.nbytes for weight in tensors[1:]) // 2)
    assert_accurate(tensors, "cpu_dense", sum_trees=False)
    assert [name for name, _ in kernels] == ["visit", "walk"]


def test_a_new_curve_compiles_no_kernel():
    tensors, dispatchers = make(9, 3, 2, 2, 3), (sparse.walk, sparse.replay, dense.visit)
    expected = [run(tensors, name) for name in CPU]
    before = [len(dispatcher.overloads) for dispatcher in dispatchers]
    for name, results in zip(CPU, expected, strict=True):
        assert_close(
            run(tensors, name, routing=tel.Routing(lambda u: 3 * u**2 - 2 * u**3)), results, 1e-5
        )
    assert [len(dispatcher.overloads) for dispatcher in dispatchers] == before


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("routing", [*ROUTINGS, "counting of logistic", "squared of smooth_step"])
def test_a_routing_loop_is_precise_at_any_length_and_writes_no_further(routing, dtype):
    arrays = [tensor.numpy() for tensor in make(1, 1, 1, 1, 1, dtype=dtype)]
    operands = Operands(*arrays, backend.SCALARS[dtype](2), *loops(routing, dtype.itemsize))
    for length in (1, 7, 8, 9, 401):
        logit = (torch.linspace(-3, 3, length, dtype=dtype) ** 3).numpy()
        out = np.full((2, length + 8), -1, logit.dtype)
        branches(operands, logit, *out)
        expected = Routing.named(routing).branches.run(NUMPY, logit.astype(np.float64), 2.0)
        np.testing.assert_allclose(
            out[:, :length], np.broadcast_arrays(*expected), rtol=100 * torch.finfo(dtype).eps
        )
        assert (out[:, length:] == -1).all()
