"""Row lists and marks: the results with them, and the work that they save."""

import pytest
from cases import assert_accurate, make, run, use_settings

pytest.importorskip("triton")

from tel_triton.kernels.dense import deterministic, plan
from tel_triton.kernels.dense.tiers import row_lists
from tel_triton.kernels.runtime import device

pytestmark = [
    pytest.mark.kernels,
    # In the interpreter, NumPy warns of NaN.
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
]


@pytest.mark.emulated
def test_a_program_loops_over_several_tiles(sum_trees, monkeypatch):
    use_settings(monkeypatch, block_programs=0)
    trees = 1 if sum_trees else 2
    assert_accurate(make(130, 5, 2, trees, 7), "triton_dense", sum_trees=sum_trees)


def test_a_sum_of_parts_may_end_inside_a_word_of_marks(sum_trees, monkeypatch):
    """Each launch takes 7 of the last tier's 20 blocks, and a word has the marks of 16."""
    round_size = deterministic.RoundSize(blocks=7, tiles=1, program_tiles=1)
    monkeypatch.setattr(plan.Plan, "max_y_parts", 7)
    monkeypatch.setattr(plan.Plan, "round_size", lambda *_: round_size)
    assert_accurate(make(9, 5, 2, 5, 8), "triton_dense", sum_trees=sum_trees, gamma=0.5)


@pytest.mark.emulated
def test_lists_of_several_segments(either_mode, monkeypatch):
    # The interpreter is too slow for whole segments, and has no binary that holds their size.
    if device.INTERPRETED:
        monkeypatch.setattr(row_lists.SEGMENT_TILES, "value", 2)
    segment_tiles = row_lists.SEGMENT_TILES.value
    round_size = deterministic.RoundSize(blocks=2, tiles=4 * segment_tiles, program_tiles=2)
    monkeypatch.setattr(plan.Plan, "round_size", lambda *_: round_size)
    rows = segment_tiles * 64 + 70
    assert_accurate(make(rows, 5, 2, 1, 7), "triton_dense", gamma=0.1)


@pytest.mark.parametrize(("gamma", "last_tier_blocks"), [(1e-6, 1), (100, 8)], ids=["hard", "soft"])
def test_the_work_follows_the_blocks_that_a_row_reaches(gamma, last_tier_blocks, traffic):
    rows = 128
    features = 16
    only_x = [True, False, False, False]
    run(make(rows, features, 2, 1, 9), "triton_dense", gamma=gamma, needs_grad=only_x)

    # The top block adds to grad_x, and so does each block of the last tier that the row reaches.
    grad_x_bytes = 4 * rows * features
    assert traffic["atomic"] == grad_x_bytes * (1 + last_tier_blocks)
