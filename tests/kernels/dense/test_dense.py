"""The dense algorithm's tiers, lists, chunks and deterministic mode, and the work that it leaves undone."""

from collections import defaultdict

import pytest
import torch
from cases import (
    CURVES,
    KERNELS,
    assert_accurate,
    assert_close,
    exact,
    make,
    run,
    use_settings,
)

import tel_triton as tel

pytest.importorskip("triton")

from tel_triton.kernels.dense import deterministic, plan, row_lists
from tel_triton.kernels.runtime import device, replay

pytestmark = [
    pytest.mark.kernels,
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
]  # NumPy's, on NaN
ON_TRITON = [
    each for each in KERNELS if not isinstance(each, str) and each.values[0].startswith("triton")
]


@pytest.fixture
def fastest_choices(monkeypatch):
    """The interpreter has no compiler to ask, and would take each launch's leanest options."""
    if device.INTERPRETED:
        monkeypatch.setattr(replay, "choose", lambda call: call.choices.options[0])


@pytest.mark.parametrize("curve", CURVES)
@pytest.mark.parametrize("depth", [5, 7])
def test_a_users_curve_in_every_tier(curve, depth):
    assert_accurate(make(9, 4, 2, 1, depth), "triton_dense", routing=tel.Routing(CURVES[curve]))


@pytest.mark.parametrize(
    "features", [32, 64]
)  # the second is wide enough for the last tier to take x from registers
@pytest.mark.emulated
def test_both_passes_put_a_row_on_the_same_side_of_the_bands_edge(features):
    """Where a curve is steep at its edge, a fork that only backward saw would take one child's value for 0."""
    x, split_weight, leaf_weight = make(512, features, 4, 1, 7, bias=False)
    root = split_weight[0, 0].double()
    x = (x + ((0.5 - x.double() @ root) / root.square().sum())[:, None] * root).float()
    tensors, ramp = [x, split_weight, torch.ones_like(leaf_weight)], tel.Routing(lambda u: u)
    _, grad_x, _, _ = run(
        tensors, "triton_dense", gamma=1.0, routing=ramp, grad_y=torch.ones(512, 4)
    )
    assert grad_x.abs().max() < 1e-4  # y is 1 whatever the routing


def test_three_tiers():
    assert_accurate(make(2, 5, 2, 1, 13), "triton_dense", gamma=0.2)


@pytest.mark.emulated
def test_programs_loop_over_tiles_and_lists(sum_trees, monkeypatch):
    use_settings(monkeypatch, block_programs=0)
    assert_accurate(make(130, 5, 2, 1 if sum_trees else 2, 7), "triton_dense", sum_trees=sum_trees)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.emulated
def test_rows_in_registers_are_loaded_ahead(dtype, tf32, fastest_choices, monkeypatch, launches):
    use_settings(monkeypatch, block_programs=0)
    tensors = make(260, 40, 2, 1, 7, dtype=dtype)
    assert_close(
        run(tensors, "triton_dense", gamma=3),
        exact(tensors, gamma=3),
        max(3e-5, torch.finfo(dtype).eps),
    )
    assert [
        options["X_IN_REGISTERS"]
        for name, _, options in launches
        if name == "dense_backward_kernel"
    ] == [True, False]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.emulated
def test_two_terms_share_a_product_at_32_columns(dtype, tf32, launches):
    tensors = make(70, 27, 21, 1, 7, dtype=dtype)
    assert_close(
        run(tensors, "triton_dense", gamma=3),
        exact(tensors, gamma=3),
        max(3e-5, torch.finfo(dtype).eps),
    )
    heights = next(
        (each["X_SUMS"], each["Y_SUMS"])
        for name, _, each in launches
        if name == "dense_backward_kernel"
    )
    assert heights == ((64, 64) if device.current_gpu().has_wgmma else (32, 32))


@pytest.mark.parametrize(("outputs", "width"), [(1, 8), (8, 8), (9, 16)])
@pytest.mark.emulated
def test_two_terms_share_a_product_at_8_outputs(outputs, width, tf32, launches):
    tensors = make(70, 5, outputs, 1, 7)
    tensors[2] += 100  # only the differences between leaves have a gradient
    assert_close(run(tensors, "triton_dense", gamma=3), exact(tensors, gamma=3), 3e-3)
    assert (
        next(each["LEAVES"].width for name, _, each in launches if name == "dense_backward_kernel")
        == width
    )


def test_partial_sums_that_end_inside_a_word_of_marks(sum_trees, monkeypatch):
    monkeypatch.setattr(plan.Plan, "part_blocks", 7)
    monkeypatch.setattr(plan.Plan, "turn", lambda *_: deterministic.Turn(blocks=7, tiles=1, step=1))
    assert_accurate(make(9, 5, 2, 5, 8), "triton_dense", sum_trees=sum_trees, gamma=0.5)


@pytest.mark.emulated
def test_lists_of_several_segments(either_mode, monkeypatch):
    if device.INTERPRETED:  # it is slow, and has no binaries that hold the sizes
        monkeypatch.setattr(row_lists.SEGMENT_TILES, "value", 2)
    tiles = row_lists.SEGMENT_TILES.value
    monkeypatch.setattr(
        plan.Plan, "turn", lambda *_: deterministic.Turn(blocks=2, tiles=4 * tiles, step=2)
    )
    assert_accurate(make(tiles * 64 + 70, 5, 2, 1, 7), "triton_dense", gamma=0.1)


@pytest.mark.parametrize("turn", [(3, 2, 1), (1, 4, 2)], ids=str)
@pytest.mark.parametrize(
    ("shape", "sum_trees", "dtype"),
    [
        ((270, 5, 2, 2, 7), True, torch.float32),
        ((270, 5, 2, 19, 3), False, torch.float32),
        ((270, 131, 3, 1, 7), True, torch.bfloat16),
    ],
)
@pytest.mark.emulated
def test_a_deterministic_backward_in_ragged_turns(
    shape, sum_trees, dtype, turn, deterministic, monkeypatch, launches
):
    use_settings(monkeypatch, stream_depth=7, dense_share=0)
    monkeypatch.setattr(plan.Plan, "turn", lambda *_: deterministic.Turn(*turn))
    tensors, tolerance = make(*shape, dtype=dtype), max(1e-4, torch.finfo(dtype).eps)
    assert_close(
        run(tensors, "triton", sum_trees=sum_trees), exact(tensors, sum_trees=sum_trees), tolerance
    )
    assert {
        options["first_tile"] for name, _, options in launches if name == "dense_backward_kernel"
    } == {*range(0, 5, turn[1])}


@pytest.mark.skipif(not device.INTERPRETED, reason="it watches the interpreter")
@pytest.mark.parametrize("is_deterministic", [False, True])
def test_only_deterministic_blocks_never_share_an_atomics_address(
    is_deterministic, monkeypatch, launches, request
):
    from triton.runtime.interpreter import InterpreterBuilder

    owners, add = defaultdict(set), InterpreterBuilder.create_atomic_rmw

    def watched(builder, operation, pointers, values, mask, *rest):
        for address in pointers.data[mask.data].tolist():
            owners[len(launches), address].add(builder.grid_idx)
        return add(builder, operation, pointers, values, mask, *rest)

    monkeypatch.setattr(InterpreterBuilder, "create_atomic_rmw", watched)
    if is_deterministic:
        request.getfixturevalue("deterministic")
    run(make(130, 5, 2, 1, 7), "triton_dense")
    assert (max(map(len, owners.values())) == 1) == is_deterministic


@pytest.mark.parametrize(
    ("features", "outputs"), [(131, 70), (70, 40)]
)  # a large card holds the second
@pytest.mark.emulated
def test_wide_sides(features, outputs):
    assert_accurate(make(70, features, outputs, 5, 4), "triton_dense")


@pytest.mark.parametrize(("features", "outputs"), [(131, 3), (5, 70)])
@pytest.mark.emulated
def test_wide_rows_on_lists(features, outputs, sum_trees, monkeypatch, launches):
    use_settings(monkeypatch, stream_depth=7, dense_share=0, block_programs=0)
    assert_accurate(
        make(70, features, outputs, 1 if sum_trees else 2, 7), "triton", sum_trees=sum_trees
    )
    assert [
        options["STREAMS"] for name, _, options in launches if name == "dense_forward_kernel"
    ] == [True, True]


@pytest.mark.parametrize("backend", ON_TRITON[1:])
def test_blocks_in_chunks_of_rows_and_trees(backend, sum_trees, monkeypatch, launches):
    monkeypatch.setattr(plan, "CHUNK_BYTES", 1)
    monkeypatch.setattr(plan, "WORKSPACE_BYTES", 1)
    assert_accurate(make(70, 5, 2, 2, 7), backend, sum_trees=sum_trees)
    assert [name for name, *_ in launches].count("pack_grad_y") == 4


def test_the_blocks_work_follows_the_blocks_reached(traffic):
    work = []
    for gamma in (1e-6, 100):
        traffic["atomic"] = 0
        run(
            make(128, 16, 2, 1, 9),
            "triton_dense",
            gamma=gamma,
            needs_grad=[True, False, False, False],
        )
        work.append(traffic["atomic"])
    assert work == [4 * 16 * 128 * (1 + blocks) for blocks in (1, 8)]
