"""Plans for jobs that do not fit: sides that are unfused or streamed, and chunks."""

import pytest
from cases import assert_accurate, make, use_settings

pytest.importorskip("triton")

from tel_triton.kernels.dense import plan

pytestmark = [
    pytest.mark.kernels,
    # In the interpreter, NumPy warns of NaN.
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
]


# The second layer is held on a GPU with much shared memory, and unfused on others.
@pytest.mark.parametrize(("features", "outputs"), [(131, 70), (70, 40)])
@pytest.mark.emulated
def test_wide_sides(features, outputs):
    assert_accurate(make(70, features, outputs, 5, 4), "triton_dense")


@pytest.mark.parametrize(("features", "outputs"), [(5, 70), (131, 131), (5, 257)])
@pytest.mark.emulated
def test_backward_streams_up_to_256_outputs(features, outputs, arguments_of):
    assert_accurate(make(70, features, outputs, 2, 4), "triton_dense", sum_trees=False)

    (backward,) = arguments_of("dense_backward_kernel")
    assert backward["STREAMS_LEAVES"] == (outputs <= 256)


@pytest.mark.parametrize(("features", "outputs"), [(131, 3), (5, 70)])
@pytest.mark.emulated
def test_deep_trees_with_a_wide_side_are_streamed(
    features, outputs, sum_trees, monkeypatch, arguments_of
):
    use_settings(monkeypatch, stream_depth=7, dense_share=0, block_programs=0)
    trees = 1 if sum_trees else 2
    assert_accurate(make(70, features, outputs, trees, 7), "triton", sum_trees=sum_trees)

    assert [tier["STREAMS"] for tier in arguments_of("dense_forward_kernel")] == [True, True]


@pytest.mark.parametrize(
    "sides", ["held", pytest.param("unfused", marks=pytest.mark.wide("kernels"))]
)
def test_chunks_of_rows_and_trees(sides, sum_trees, monkeypatch, arguments_of):
    monkeypatch.setattr(plan, "CHUNK_BYTES", 1)
    monkeypatch.setattr(plan, "WORKSPACE_BYTES", 1)
    assert_accurate(make(70, 5, 2, 2, 7), "triton_dense", sum_trees=sum_trees)

    # Each of the two tiles goes through each of the two trees as a chunk of its own.
    assert len(arguments_of("pack_grad_y")) == 4
