"""The deterministic backward pass, which goes in rounds."""

from collections import defaultdict

import pytest
import torch
from cases import assert_close, exact, make, run, use_settings

pytest.importorskip("triton")

from tel_triton.kernels.dense import plan
from tel_triton.kernels.dense.deterministic import RoundSize
from tel_triton.kernels.runtime import device

pytestmark = [
    pytest.mark.kernels,
    # In the interpreter, NumPy warns of NaN.
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
]


@pytest.mark.parametrize(
    "round_size",
    [RoundSize(blocks=3, tiles=2, program_tiles=1), RoundSize(blocks=1, tiles=4, program_tiles=2)],
    ids=str,
)
@pytest.mark.parametrize(
    ("shape", "sum_trees", "dtype"),
    [
        pytest.param((270, 5, 2, 2, 7), True, torch.float32, id="row lists"),
        pytest.param((270, 5, 2, 19, 3), False, torch.float32, id="groups"),
        pytest.param((270, 131, 3, 1, 7), True, torch.bfloat16, id="streamed"),
    ],
)
@pytest.mark.emulated
def test_rounds_need_not_divide_the_blocks_or_the_tiles(
    shape, sum_trees, dtype, round_size, deterministic, monkeypatch, arguments_of
):
    use_settings(monkeypatch, stream_depth=7, dense_share=0)
    monkeypatch.setattr(plan.Plan, "round_size", lambda *_: round_size)
    tensors = make(*shape, dtype=dtype)

    found = run(tensors, "triton", sum_trees=sum_trees)

    tolerance = max(1e-4, torch.finfo(dtype).eps)
    assert_close(found, exact(tensors, sum_trees=sum_trees), tolerance)
    # 270 rows are five tiles.
    first_tiles = {each["first_tile"] for each in arguments_of("dense_backward_kernel")}
    assert first_tiles == set(range(0, 5, round_size.tiles))


@pytest.fixture
def programs_by_address(monkeypatch, launches):
    """For each launch and address, the programs that have added to it atomically."""
    if not device.INTERPRETED:
        pytest.skip("it watches the interpreter")
    from triton.runtime.interpreter import InterpreterBuilder

    programs = defaultdict(set)
    atomic = InterpreterBuilder.create_atomic_rmw

    def watched_atomic(builder, operation, pointers, values, mask, *rest):
        for address in pointers.data[mask.data].tolist():
            programs[len(launches), address].add(builder.grid_idx)
        return atomic(builder, operation, pointers, values, mask, *rest)

    monkeypatch.setattr(InterpreterBuilder, "create_atomic_rmw", watched_atomic)
    return programs


def test_no_two_programs_of_a_round_add_to_one_address(programs_by_address, deterministic):
    run(make(130, 5, 2, 1, 7), "triton_dense")
    assert max(map(len, programs_by_address.values())) == 1


def test_programs_do_share_addresses_outside_deterministic_mode(programs_by_address):
    run(make(130, 5, 2, 1, 7), "triton_dense")
    assert max(map(len, programs_by_address.values())) > 1
