"""The kernels' contract, and the work that they leave undone."""

from collections import defaultdict

import pytest
import torch
from cases import CURVES, DEVICE, KERNELS, TRITON, assert_accurate, assert_close, error, exact, make, run, use_settings

import tel_triton as tel
from tel_triton import dispatch

pytest.importorskip("triton")

from tel_triton.kernels import card, dense_plan, lists, replay, sparse_launch, turns

pytestmark = [pytest.mark.kernels, pytest.mark.filterwarnings("ignore::RuntimeWarning")]  # NumPy's, on NaN
ON_TRITON = [each for each in KERNELS if not isinstance(each, str) and each.values[0].startswith("triton")]
STEEP = tel.Routing(lambda u: u**16 / (u**16 + (1 - u) ** 16))


@pytest.fixture(params=["any order", "deterministic"])
def either_mode(request):
    if request.param == "deterministic":
        request.getfixturevalue("deterministic")


@pytest.fixture(params=[(True, False), (True, True), (False, True)], ids=["sum", "sum in order", "per tree in order"])
def sum_trees(request):
    if request.param[1]:
        request.getfixturevalue("deterministic")
    return request.param[0]


@pytest.fixture
def fastest_choices(monkeypatch):
    """The interpreter has no compiler to ask, and would take each launch's leanest options."""
    if card.INTERPRETED:
        monkeypatch.setattr(replay, "choose", lambda call: call.choices.options[0])


@pytest.mark.parametrize("features", [8, 40])
@pytest.mark.parametrize("huge", ["x", "grad_y"])
@pytest.mark.parametrize("backend", ON_TRITON)
@pytest.mark.emulated
def test_a_huge_row_does_not_disturb_the_others(backend, huge, features):
    tensors, grad_y = make(9, features, 3, 2, 3), torch.randn(9, 3)
    (tensors[0] if huge == "x" else grad_y)[0] *= 1e8
    got, expected = run(tensors, backend, grad_y=grad_y), exact(tensors, grad_y=grad_y)
    assert_close([each[1:] for each in got[:2]], [each[1:] for each in expected[:2]])


@pytest.mark.parametrize("backend", ON_TRITON)
@pytest.mark.emulated
def test_unequal_scales_keep_each_feature_and_output_accurate(backend, either_mode):
    (x, split_weight, leaf_weight, split_bias), units = make(9, 8, 3, 2, 3), torch.logspace(-5, 5, 8)
    split_weight[0, 1] *= 1e7
    tensors = [x * units, split_weight / units, leaf_weight * torch.tensor([1, 1e-7, 1]), split_bias]
    grad_y = torch.randn(9, 3) * torch.tensor([1, 1, 1e-7])
    for got, expected in zip(run(tensors, backend, grad_y=grad_y)[:4], exact(tensors, grad_y=grad_y), strict=False):
        assert_close(got.unbind(-1), expected.unbind(-1))


@pytest.mark.parametrize("scale", [65_536, 1e-12])
@pytest.mark.parametrize("backend", ON_TRITON)
@pytest.mark.emulated
def test_a_scaled_loss(backend, scale, either_mode):
    assert_accurate(make(9, 8, 3, 2, 3), backend, grad_y=scale * torch.randn(9, 3))


@pytest.mark.parametrize("backend", ON_TRITON)
def test_bfloat16_trees_that_offset_one_another_are_rounded_once(backend):
    tensors = make(9, 4, 2, 8, 4, dtype=torch.bfloat16)
    tensors[2][:4] += 30
    tensors[2][4:] -= 30
    assert error(run(tensors, backend, gamma=1e-4)[0], exact(tensors, gamma=1e-4)[0]) < 2**-8


@pytest.mark.parametrize("backend", TRITON)
def test_long_rows(backend):
    assert_accurate(make(3, 4100, 2, 1, 2), backend, gamma=2)


@pytest.mark.parametrize("depth", [2, 4, 5, 7])
@pytest.mark.parametrize("backend", ON_TRITON)
def test_a_nan_split_spoils_only_its_tree(backend, depth):
    tensors = make(5, 3, 2, 3, depth)
    expected = exact(tensors, sum_trees=False, gamma=0.3)
    tensors[1][1, 0, 2] = torch.nan
    y, grad_x, *gradients = run(tensors, backend, sum_trees=False, gamma=0.3)
    assert y[:, 1].isnan().all()
    assert grad_x.isnan().all()
    assert gradients[0][1].isnan().any()
    assert_close(
        [y[:, ::2], *(each[::2] for each in gradients)], [expected[0][:, ::2], *(each[::2] for each in expected[2:])]
    )


@pytest.mark.parametrize("backend", ON_TRITON)
def test_a_nan_split_that_no_row_reaches_changes_nothing(backend):
    tensors = make(5, 3, 2, 1, 3)
    tensors[3][0, 0] = 100
    expected = exact(tensors)
    tensors[1][0, 2] = torch.nan
    assert_close(run(tensors, backend), expected)


@pytest.mark.parametrize("split", [1, 2, 5, 9, 20, 40, 100])
def test_a_nan_split_spoils_just_the_rows_that_reach_it(split):
    tensors = make(64, 40, 2, 1, 8 if split > 62 else 6)
    tensors[1][0, split, 0] = torch.nan
    found, expected = (run(tensors, backend, gamma=1.5)[0] for backend in ("triton_dense", "cpu"))
    assert 0 < expected.isnan().sum() < expected.numel()
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4, equal_nan=True)


@pytest.mark.parametrize(("depth", "split"), [(6, 0), (6, 1), (6, 2), (6, 20), (5, 4), (8, 2), (8, 40)])
def test_a_nan_split_leaves_no_wrong_gradient(depth, split):
    tensors = make(9, 5, 2, 1, depth)
    tensors[1][0, split, 0] = torch.nan
    for found, expected in zip(*(run(tensors, name, gamma=9) for name in ("triton_dense", "cpu")), strict=True):
        is_claimed = found.isfinite() & (found != 0)
        torch.testing.assert_close(found[is_claimed], expected[is_claimed], rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("bits", [0x7FFFFFFF, -1], ids=["as a GPU makes it", "negative"])
@pytest.mark.parametrize("backend", ON_TRITON)
def test_a_nan_leaf_is_not_swallowed(backend, bits):
    tensors = make(5, 3, 2, 1, 3)
    tensors[2].view(torch.int32).fill_(bits)
    assert run(tensors, backend)[0].isnan().all()


@pytest.mark.parametrize("curve", CURVES)
@pytest.mark.parametrize("depth", [5, 7])
def test_a_users_curve_in_every_tier(curve, depth):
    assert_accurate(make(9, 4, 2, 1, depth), "triton_dense", routing=tel.Routing(CURVES[curve]))


@pytest.mark.parametrize("features", [32, 64])  # the second is wide enough for the last tier to take x from registers
@pytest.mark.emulated
def test_both_passes_put_a_row_on_the_same_side_of_the_bands_edge(features):
    """Where a curve is steep at its edge, a fork that only backward saw would take one child's value for 0."""
    x, split_weight, leaf_weight = make(512, features, 4, 1, 7, bias=False)
    root = split_weight[0, 0].double()
    x = (x + ((0.5 - x.double() @ root) / root.square().sum())[:, None] * root).float()
    tensors, ramp = [x, split_weight, torch.ones_like(leaf_weight)], tel.Routing(lambda u: u)
    _, grad_x, _, _ = run(tensors, "triton_dense", gamma=1.0, routing=ramp, grad_y=torch.ones(512, 4))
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
    assert_close(run(tensors, "triton_dense", gamma=3), exact(tensors, gamma=3), max(3e-5, torch.finfo(dtype).eps))
    assert [options["X_IN_REGISTERS"] for name, _, options in launches if name == "block_backward"] == [True, False]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.emulated
def test_two_terms_share_a_product_at_32_columns(dtype, tf32, launches):
    tensors = make(70, 27, 21, 1, 7, dtype=dtype)
    assert_close(run(tensors, "triton_dense", gamma=3), exact(tensors, gamma=3), max(3e-5, torch.finfo(dtype).eps))
    heights = next((each["X_SUMS"], each["Y_SUMS"]) for name, _, each in launches if name == "block_backward")
    assert heights == ((64, 64) if card.current_card().has_wgmma else (32, 32))


@pytest.mark.parametrize(("outputs", "width"), [(1, 8), (8, 8), (9, 16)])
@pytest.mark.emulated
def test_two_terms_share_a_product_at_8_outputs(outputs, width, tf32, launches):
    tensors = make(70, 5, outputs, 1, 7)
    tensors[2] += 100  # only the differences between leaves have a gradient
    assert_close(run(tensors, "triton_dense", gamma=3), exact(tensors, gamma=3), 3e-3)
    assert next(each["LEAVES"].width for name, _, each in launches if name == "block_backward") == width


def test_partial_sums_that_end_inside_a_word_of_marks(sum_trees, monkeypatch):
    monkeypatch.setattr(dense_plan.Plan, "part_blocks", 7)
    monkeypatch.setattr(dense_plan.Plan, "turn", lambda *_: turns.Turn(blocks=7, tiles=1, step=1))
    assert_accurate(make(9, 5, 2, 5, 8), "triton_dense", sum_trees=sum_trees, gamma=0.5)


@pytest.mark.emulated
def test_lists_of_several_segments(either_mode, monkeypatch):
    if card.INTERPRETED:  # it is slow, and has no binaries that hold the sizes
        monkeypatch.setattr(lists.SEGMENT_TILES, "value", 2)
    tiles = lists.SEGMENT_TILES.value
    monkeypatch.setattr(dense_plan.Plan, "turn", lambda *_: turns.Turn(blocks=2, tiles=4 * tiles, step=2))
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
def test_a_deterministic_backward_in_ragged_turns(shape, sum_trees, dtype, turn, deterministic, monkeypatch, launches):
    use_settings(monkeypatch, stream_depth=7, dense_share=0)
    monkeypatch.setattr(dense_plan.Plan, "turn", lambda *_: turns.Turn(*turn))
    tensors, tolerance = make(*shape, dtype=dtype), max(1e-4, torch.finfo(dtype).eps)
    assert_close(run(tensors, "triton", sum_trees=sum_trees), exact(tensors, sum_trees=sum_trees), tolerance)
    assert {options["first_tile"] for name, _, options in launches if name == "block_backward"} == {
        *range(0, 5, turn[1])
    }


@pytest.mark.skipif(not card.INTERPRETED, reason="it watches the interpreter")
@pytest.mark.parametrize("is_deterministic", [False, True])
def test_only_deterministic_blocks_never_share_an_atomics_address(is_deterministic, monkeypatch, launches, request):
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


@pytest.mark.parametrize(("features", "outputs"), [(131, 70), (70, 40)])  # a large card holds the second
@pytest.mark.emulated
def test_wide_sides(features, outputs):
    assert_accurate(make(70, features, outputs, 5, 4), "triton_dense")


@pytest.mark.parametrize(("features", "outputs"), [(131, 3), (5, 70)])
@pytest.mark.emulated
def test_wide_rows_on_lists(features, outputs, sum_trees, monkeypatch, launches):
    use_settings(monkeypatch, stream_depth=7, dense_share=0, block_programs=0)
    assert_accurate(make(70, features, outputs, 1 if sum_trees else 2, 7), "triton", sum_trees=sum_trees)
    assert [options["STREAMS"] for name, _, options in launches if name == "block_forward"] == [True, True]


@pytest.mark.parametrize("backend", ON_TRITON[1:])
def test_blocks_in_chunks_of_rows_and_trees(backend, sum_trees, monkeypatch, launches):
    monkeypatch.setattr(dense_plan, "CHUNK_BYTES", 1)
    monkeypatch.setattr(dense_plan, "WORKSPACE_BYTES", 1)
    assert_accurate(make(70, 5, 2, 2, 7), backend, sum_trees=sum_trees)
    assert [name for name, *_ in launches].count("pack_grad_y") == 4


@pytest.mark.emulated
def test_eight_outputs_of_each_tree_in_half_precision():
    """Triton 3.6 compiles the walk for just these only if its tiles have the right rank."""
    tensors = make(9, 16, 8, 3, 4, dtype=torch.bfloat16)
    assert_close(run(tensors, "triton_sparse", sum_trees=False), exact(tensors, sum_trees=False), 2**-8)


@pytest.mark.parametrize(("size", "rows"), [(1, 40), (400, 9)])  # the second keeps its tape
@pytest.mark.emulated
def test_the_walk_in_chunks_of_rows_and_trees(size, rows, sum_trees, monkeypatch):
    monkeypatch.setattr(sparse_launch, "SUM_BYTES", size)
    monkeypatch.setattr(sparse_launch, "WORKSPACE_BYTES", 1)
    monkeypatch.setattr(sparse_launch, "FLAG_DEPTH", 2)
    assert_accurate(make(rows, 3, 2, 3, 2), "triton_sparse", sum_trees=sum_trees)


@pytest.mark.emulated
def test_groups_whose_sums_have_no_room_are_walked_again_in_smaller_ones(
    sum_trees, deterministic, monkeypatch, launches
):
    use_settings(monkeypatch, walk_programs=0)
    monkeypatch.setattr(sparse_launch.Walk, "_float64_trees", 2)
    monkeypatch.setattr(sparse_launch, "SUM_BYTES", 32 * 3 * 4)  # for one warp's rows
    assert_accurate(make(9, 3, 2, 5, 2), "triton_sparse", sum_trees=sum_trees)
    walks = [(each["step"], each.get("is_kept")) for name, _, each in launches if name.startswith("walk")]
    assert walks == [(5, None), *[(2, 0)] * 4]


@pytest.mark.parametrize(("programs", "dtype"), [(0, torch.bfloat16), (16, torch.float32)])
@pytest.mark.emulated
def test_a_tape_that_fills(programs, dtype, either_mode, monkeypatch):
    use_settings(monkeypatch, walk_programs=programs)
    monkeypatch.setattr(
        sparse_launch, "TAPE_BYTES", 8 * 32 * 2 * 16
    )  # room for 16 records, and no more than one path's
    tensors = make(7, 3, 2, 2, 3, dtype=dtype)
    assert_close(run(tensors, "triton_sparse", gamma=3), exact(tensors, gamma=3), max(1e-5, torch.finfo(dtype).eps / 2))


@pytest.mark.parametrize("gamma", [2, 100])
@pytest.mark.emulated
def test_a_forks_gradient_is_the_same_however_many_tapefuls_it_takes(gamma, monkeypatch):
    tensors, grad_y, found = make(1, 3, 2, 2, 5), torch.randn(1, 2), []
    for programs, size in ((0, sparse_launch.TAPE_BYTES), (1, 1)):  # the settings tell the two plans apart
        use_settings(monkeypatch, walk_programs=0, block_programs=programs)
        monkeypatch.setattr(sparse_launch, "TAPE_BYTES", size)
        found.append(run(tensors, "triton_sparse", gamma=gamma, grad_y=grad_y)[2:])
    assert all(map(torch.equal, *found))


@pytest.mark.parametrize(
    ("backend", "rows", "depth", "gamma"), [("triton_sparse", 7, 4, 100.0), ("triton_dense", 70, 7, 0.5)]
)
def test_backward_leaves_the_tape_as_it_was(backend, rows, depth, gamma, either_mode, monkeypatch):
    monkeypatch.setattr(sparse_launch, "TAPE_BYTES", 8 * 32 * 2 * 20)
    monkeypatch.setattr(dense_plan.Plan, "turn", lambda *_: turns.Turn(blocks=2, tiles=1, step=1))
    tensors = [tensor.to(DEVICE) for tensor in make(rows, 3, 2, 1, depth)]
    problem = dispatch.Problem(*tensors, gamma, tel.Routing.named("smooth_step"), True, torch.float32)
    y, memo = dispatch.forward(problem, backend, True)
    before = memo[1].clone()
    dispatch.backward(problem._replace(gamma=memo[0]), backend, memo, y, [True] * 4)
    assert len(before) > 0
    assert torch.equal(before, memo[1])


@pytest.mark.parametrize(("features", "outputs"), [(3, 2), (70, 131)])
@pytest.mark.parametrize(("gamma", "tape_bytes"), [(0.3, 2**20), (3, 1)], ids=["whole tape", "filled tape"])
@pytest.mark.emulated
def test_sums_are_zeroed_and_read_wherever_they_are_touched(
    features, outputs, gamma, tape_bytes, either_mode, monkeypatch, launches
):
    use_settings(monkeypatch, walk_programs=0, block_programs=tape_bytes)  # the second tells the plans apart
    monkeypatch.setattr(sparse_launch, "FLAG_DEPTH", 5)
    monkeypatch.setattr(sparse_launch, "TAPE_BYTES", tape_bytes)
    monkeypatch.setattr(sparse_launch.Walk, "_float64_trees", 2)
    monkeypatch.setattr(torch, "empty_like", lambda like, **options: torch.full_like(like, torch.nan, **options))
    tensors = make(9, features, outputs, 2, 5, dtype=torch.bfloat16)
    assert_close(run(tensors, "triton_sparse", gamma=gamma), exact(tensors, gamma=gamma), 2**-8)
    assert "flag_touched" in [name for name, *_ in launches]


def test_untouched_sums_cost_nothing(traffic):
    moved = []
    for depth in (sparse_launch.FLAG_DEPTH - 1, sparse_launch.FLAG_DEPTH):
        traffic.update(load=0, store=0)
        tensors = make(2, 32, 32, 1, depth, dtype=torch.bfloat16, bias=False)
        run(tensors, "triton_sparse", gamma=0.1)
        moved.append(traffic["store"] / (tensors[1].nbytes + tensors[2].nbytes))
    assert moved[0] > 3 > 1.1 > moved[1] > 1


def test_many_rows_are_summed_in_float64(monkeypatch):
    monkeypatch.setattr(sparse_launch, "SLAB_ROWS", 16)
    assert_accurate(make(20, 3, 2, 2, 2), "triton_sparse")
    one_leaf, grad_y = [torch.ones(32, 1), torch.ones(1, 1, 1), torch.ones(1, 2, 1)], torch.ones(32, 1)
    grad_y[:16] = 2**21  # a running total of these is too large to notice a 1
    assert run(one_leaf, "triton_sparse", grad_y=grad_y)[-1].flatten().tolist() == [2**25 + 16, 0]


@pytest.mark.parametrize("chunks", [1, 2])
@pytest.mark.emulated
def test_the_deterministic_walk_sums_alike_in_any_order(chunks, deterministic, monkeypatch, launches):
    use_settings(monkeypatch, block_programs=chunks)  # it tells the plans apart
    monkeypatch.setattr(sparse_launch, "SUM_BYTES", 64 * 3 * 8 // chunks)
    (x, *weights), grad_y = make(64, 3, 2, 1, 2, dtype=torch.float64), torch.randn(64, 2).double()
    grad_y[32:] *= 1000  # so a bound from one chunk would be another
    forwards = run([x, *weights], "triton_sparse", grad_y=grad_y)
    backwards = run([x.flip(0), *weights], "triton_sparse", grad_y=grad_y.flip(0))
    assert all(map(torch.equal, forwards[2:], backwards[2:]))
    assert [name for name, *_ in launches].count("walk_forward") == 2 * chunks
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
    leaves = tel.reached_leaves(x, split_weight, split_bias, gamma=0.1, backend="reference").sum().item()
    forks = leaves - rows
    function = torch.compile(forward, backend="aot_eager", fullgraph=True) if is_compiled else forward
    y = function(x, *(tensor.requires_grad_() for tensor in tensors[1:]))
    traffic["load"] = 0
    y.sum().backward()
    assert forks > 0
    assert traffic["atomic"] == 4 * (forks * (features + 1) + leaves * outputs)
    assert traffic["load"] < 4 * features * (rows + 2 * forks)  # one path for each row would be 8 * rows


def test_the_blocks_work_follows_the_blocks_reached(traffic):
    work = []
    for gamma in (1e-6, 100):
        traffic["atomic"] = 0
        run(make(128, 16, 2, 1, 9), "triton_dense", gamma=gamma, wanted=[True, False, False, False])
        work.append(traffic["atomic"])
    assert work == [4 * 16 * 128 * (1 + blocks) for blocks in (1, 8)]


@pytest.mark.parametrize("backend", TRITON)
def test_frozen_parts_cost_less(backend, traffic):
    work = []
    for wanted in ([True] * 4, [False, False, True, False], [False, True, False, True], [True, False, False, False]):
        traffic.update(load=0, atomic=0)
        run(make(4, 8, 2, 1, 2), backend, gamma=9, wanted=wanted)
        work.append(traffic["load"] + traffic["atomic"])
    assert max(work[1:]) < work[0]
