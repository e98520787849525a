"""The wide algorithm, and its chunks of rows."""

import pytest
import torch
from cases import ROUTINGS, assert_accurate, make, run

from tel_triton.bench.timing import peak_bytes
from tel_triton.cpu import wide
from tel_triton.problem import WORKSPACE_BYTES


@pytest.mark.parametrize("sum_trees", [True, False])
@pytest.mark.parametrize("routing", ROUTINGS)
@pytest.mark.parametrize("chunks", [1, 3])
def test_it_is_accurate_in_one_chunk_or_several(
    chunks, routing, sum_trees, kernel_log, monkeypatch
):
    if chunks == 3:
        monkeypatch.setattr(wide, "_chunk_rows", lambda shape, item_size: 70)
    tensors = make(200, 260, 7, 9, 5, bias=sum_trees)
    assert_accurate(tensors, "cpu_dense", routing=routing, sum_trees=sum_trees)
    # Forward and backward each route every chunk.
    assert kernel_log.names == ["route_trees"] * (2 * chunks)


def test_it_stays_within_the_workspace(kernel_log):
    # One float32 for each row and leaf would be 268 MB.
    tensors = make(4096, 192, 1, 32, 9)
    peak = peak_bytes(lambda: run(tensors, "cpu_dense"), torch.device("cpu"))
    assert peak < WORKSPACE_BYTES * 0.6
    assert set(kernel_log.names) == {"route_trees"}
