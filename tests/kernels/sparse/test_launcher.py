"""The sparse algorithm in chunks and groups, and its sums in float64."""

import pytest
import torch
from cases import assert_accurate, error, exact, make, run, use_settings

pytest.importorskip("triton")

from tel_triton.kernels.sparse import launcher, plan

# NumPy warns of NaN in the interpreter.
pytestmark = [pytest.mark.kernels, pytest.mark.filterwarnings("ignore::RuntimeWarning")]


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("sum_bytes", "rows"), [(1, 40), (400, 9)], ids=["no saved tape", "saved tape"]
)
def test_chunks_of_rows_and_trees(sum_bytes, rows, sum_trees, monkeypatch):
    monkeypatch.setattr(launcher, "SUM_BYTES", sum_bytes)
    monkeypatch.setattr(launcher, "FLAG_DEPTH", 2)
    monkeypatch.setattr(plan, "WORKSPACE_BYTES", 1)
    assert_accurate(make(rows, 3, 2, 3, 2), "triton_sparse", sum_trees=sum_trees)


@pytest.mark.emulated
def test_a_group_whose_sums_have_no_room_is_walked_again_in_smaller_groups(
    sum_trees, deterministic, monkeypatch, launches
):
    use_settings(monkeypatch, walk_programs=0)
    monkeypatch.setattr(plan.SparsePlan, "float64_trees", 2)
    # This holds the parts of one warp: 32 rows of 3 float32s.
    monkeypatch.setattr(launcher, "SUM_BYTES", 32 * 3 * 4)
    assert_accurate(make(9, 3, 2, 5, 2), "triton_sparse", sum_trees=sum_trees)

    forwards = [named for name, _, named in launches if name == "sparse_forward_kernel"]
    backwards = [named for name, _, named in launches if name == "sparse_backward_kernel"]
    assert [named["group_trees"] for named in forwards] == [5]
    # One launch finds the bounds, and three sum two trees each at most.
    assert [named["group_trees"] for named in backwards] == [2] * 4
    assert not any(named["has_tape"] for named in backwards)


def test_many_rows_are_summed_in_float64(monkeypatch):
    monkeypatch.setattr(plan, "SUM_CHUNK_ROWS", 16)
    assert_accurate(make(20, 3, 2, 2, 2), "triton_sparse")

    # Every row reaches the left leaf. In float32, the total of the first 16 would absorb each 1.
    tensors = [torch.ones(32, 1), torch.ones(1, 1, 1), torch.ones(1, 2, 1)]
    grad_y = torch.ones(32, 1)
    grad_y[:16] = 2**21
    _, _, _, grad_leaf = run(tensors, "triton_sparse", grad_y=grad_y)
    assert grad_leaf.flatten().tolist() == [2**25 + 16, 0]


@pytest.mark.emulated
@pytest.mark.parametrize("chunks", [1, 2])
def test_deterministic_sums_are_the_same_in_any_order(chunks, deterministic, monkeypatch, launches):
    # The parts of all the rows are 64 rows of 3 float64s.
    monkeypatch.setattr(launcher, "SUM_BYTES", 64 * 3 * 8 // chunks)
    tensors = make(64, 3, 2, 1, 2, dtype=torch.float64)
    grad_y = torch.randn(64, 2).double()
    # A bound that came from only one chunk would now depend on which.
    grad_y[32:] *= 1000

    in_order = run(tensors, "triton_sparse", grad_y=grad_y)
    reversed_tensors = [tensors[0].flip(0), *tensors[1:]]
    in_reverse = run(reversed_tensors, "triton_sparse", grad_y=grad_y.flip(0))

    for first, second in zip(in_order[2:], in_reverse[2:], strict=True):
        assert torch.equal(first, second)
    assert [name for name, _, _ in launches].count("sparse_forward_kernel") == 2 * chunks
    for found, expected in zip(in_order, exact(tensors, grad_y=grad_y), strict=True):
        assert error(found, expected) < 1e-12
